//! Biases that all but hide a key, such as the `finfo.min` that transformers fills its masks with.
//!
//! Beside a key without bias, such a key's weight is exactly zero, unless a score is huge or something is not finite.
//! Where one look at the inputs rules that out, the key counts as hidden, which changes no result.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::call::{Call, Summaries};
use crate::base::{Real, Result, Rows, Tensor, View};
use crate::isa::{Isa, with_isa};
use crate::mask::Band;
use crate::micro::{MAX_STRIP, low_bias_limit};
use crate::plan::summarise;
use crate::spec::ScoreOp;

/// `exp` of minus this is zero, in f64 too.
const UNDERFLOW: f64 = 1000.0;
/// Values and their gradients below this overflow no product or sum.
const SAFE_MAGNITUDE: f64 = 1e12;

impl Call<'_> {
    /// Sharpens the summaries for these very inputs. `others` are what else meets the weights.
    #[inline]
    pub fn hide_low_bias(&self, mut summaries: Summaries, others: &[Option<&View<'_>>]) -> Result<Summaries> {
        if let (None, Some(bias), Some(summary)) = (&self.dense.mask, &self.dense.bias, &summaries.bias)
            && summary.has_low_bias
            && self.may_hide_low_bias(bias, others)?
        {
            summaries.bias = Some(summarise(bias, true, self.isa, self.team)?);
        }
        Ok(summaries)
    }

    #[cold]
    fn may_hide_low_bias(&self, bias: &Tensor<'_>, others: &[Option<&View<'_>>]) -> Result<bool> {
        let (spec, q, [k, v]) = (&self.spec, Some(self.given_q), self.given_kv.arrays());
        let keeps_bounds = |op| match op {
            ScoreOp::Softcap(_) => true,
            ScoreOp::Alibi(_) | ScoreOp::Function(_) => false,
        };
        // With few rows, the look would cost as much as the keys that it saves.
        let pays = spec.queries * spec.group >= MAX_STRIP;
        if !(pays && Band::is_absent(spec) && spec.variant.score_ops.iter().all(keeps_bounds)) {
            return Ok(false);
        }
        let factor = (0..spec.heads).map(|head| spec.score_factor(head).abs()).fold(0.0, f64::max);
        let largest_score = -low_bias_limit(bias.dtype()) / 2.0 - UNDERFLOW;
        let largest = (largest_score / (factor * spec.k.width as f64)).sqrt().min(SAFE_MAGNITUDE);
        let arrays = [(q, largest), (k, largest), (v, SAFE_MAGNITUDE)]
            .into_iter()
            .chain(others.iter().map(|&view| (view, SAFE_MAGNITUDE)));
        for (view, limit) in arrays.filter_map(|(view, limit)| Some((view?, limit))) {
            if !with_isa!(self.isa, |isa| self.is_below(isa, view, limit))? {
                return Ok(false);
            }
        }
        Ok((0..spec.heads).all(|head| spec.value_factor(head) <= SAFE_MAGNITUDE.sqrt()))
    }

    /// Whether every magnitude is below the limit, and none is NaN.
    fn is_below<T: Real>(&self, isa: &Isa<T>, view: &View<'_>, limit: f64) -> Result<bool> {
        let (array, holds) = (Tensor::whole(view).distinct(), AtomicBool::new(true));
        // This makes whatever is beyond the limit infinite.
        let factor = T::of(if self.spec.is_double() { f64::MAX } else { f32::MAX.into() } / limit);
        let (stride, parts) = (isa.geometry.padded(array.numbers()), array.rows().div_ceil(MAX_STRIP));
        let tasks = if view.is_empty() { 0 } else { array.items() * array.heads() * parts };
        self.team.sized_for((tasks * MAX_STRIP) as f64 * stride as f64 * 8.0).for_each(
            tasks,
            &|task, scratch| {
                let (plane, first) = (task / parts, task % parts * MAX_STRIP);
                let (item, rows) =
                    (array.item(plane / array.heads()), first..array.rows().min(first + MAX_STRIP));
                let [buffer] = scratch.carve::<T, _>([rows.len() * stride])?;
                isa.routines.widen(
                    Rows::new().run(&item, plane % array.heads(), rows),
                    factor,
                    buffer,
                    stride,
                );
                if !isa.routines.all_finite(buffer) {
                    holds.store(false, Relaxed);
                }
                Ok(())
            },
        )?;
        Ok(holds.into_inner())
    }
}
