//! Checks of a backward call's own arguments.

use super::{Problem, check_apart, check_like, check_per_row_type};
use crate::error::{ensure, error};
use crate::kernel::Recorded;
use crate::{Gradients, Result, Saved};

impl<'a> Problem<'a> {
    #[inline(never)]
    pub fn check_backward(&self, saved: &Saved<'a>, gradients: &Gradients<'_>) -> Result<Recorded<'a>> {
        ensure!(
            self.options.page_table.is_none(),
            Value,
            "paged keys have no gradients; pass k and v without page_table"
        );
        ensure!(
            !self.k.dtype.is_fp8(),
            Type,
            "k and v are {}, which has no gradients; use bf16, f16 or f32",
            self.k.dtype
        );
        check_per_row_type("stats", saved.stats, self.is_double())?;
        let recorded = Recorded {
            out: self.per_query("out", saved.out, Some(self.v.width))?,
            stats: self.per_query("stats", saved.stats, Some(2))?,
            d_out: self.per_query("d_out", saved.d_out, Some(self.v.width))?,
            d_lse: saved.d_lse.map(|d_lse| self.per_query("d_lse", d_lse, None)).transpose()?,
        };

        let names = ["the gradient of q", "the gradient of k", "the gradient of v", "the gradient of bias"];
        let inputs = [Some(saved.q), Some(saved.k), Some(saved.v), self.options.bias];
        let mut written = [None; 4];
        for (index, gradient) in gradients.arrays.iter().enumerate() {
            let Some(gradient) = gradient else { continue };
            let input = inputs[index]
                .ok_or_else(|| error!(Value, "{} is wanted, but there is no bias", names[index]))?;
            check_like(names[index], gradient.view(), input.shape())?;
            written[index] = Some((names[index], gradient.view()));
        }
        if let Some(gradient) = &gradients.sinks {
            let sinks = self.options.sinks.map_or(0, <[_]>::len);
            ensure!(
                gradient.len() == sinks,
                Value,
                "the gradient of sinks has {} values, but there are {sinks} sinks",
                gradient.len()
            );
        }
        self.check_outputs_apart(&written)?;
        let d_lse = saved.d_lse.map(|d_lse| ("d_lse", d_lse));
        check_apart(
            &written,
            &[Some(("out", saved.out)), Some(("stats", saved.stats)), Some(("d_out", saved.d_out)), d_lse],
        )?;
        Ok(recorded)
    }
}
