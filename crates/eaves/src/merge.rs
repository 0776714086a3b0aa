//! Joining results over disjoint sets of keys.

use crate::error::{ensure, error};
use crate::exec::{Team, collected};
use crate::kernel::relative;
use crate::micro::compiled::DOUBLE;
use crate::micro::{Routines, STRIP};
use crate::problem::{WIDEST, check_apart, check_like, check_per_row_type};
use crate::real::Real;
use crate::tensor::{Layout, Rows, Tensor, TensorMut};
use crate::{DType, Options, Result, View, ViewMut, default_backend};

/// Joins the outputs `[..., H, L, Ev]` and lses `[..., H, L]` of calls that shared their queries and had no
/// key in common. Sinks are set in these options, and not in those of the parts. Beside them, only the
/// back end, the threads, the executor, the interrupt check and the flushing of denormals apply.
///
/// A row whose every bias is near the lowest float has lost its weights in its lse, so its parts count
/// equally.
pub fn merge(
    outs: &[View<'_>],
    lses: &[View<'_>],
    out: ViewMut<'_>,
    lse: ViewMut<'_>,
    options: &Options<'_>,
) -> Result<()> {
    let sinks = options.sinks;
    ensure!(
        !outs.is_empty() && outs.len() == lses.len(),
        Value,
        "there are {} outs and {} lses, but merge needs equally many, and at least one",
        outs.len(),
        lses.len()
    );
    let shape = outs[0].shape();
    let (batch, last) = match *shape {
        [ref batch @ .., heads, rows, width @ ..=WIDEST] => (batch, [heads, rows, width]),
        [rows, width @ ..=WIDEST] => (&[][..], [1, rows, width]),
        _ => {
            return Err(error!(
                Value,
                "outs have shape {shape:?}, but need [..., length, width], at most {WIDEST} wide"
            ));
        }
    };
    let (heads, double) = (last[0], lses[0].dtype() == DType::F64);
    let sink_count = sinks.map_or(heads, <[_]>::len);
    ensure!(
        sink_count == heads,
        Value,
        "sinks has {sink_count} values, but needs one for each of {heads} heads"
    );
    let tensor = |name: &str, view, columns: bool| {
        check_like(name, view, &shape[..shape.len() - usize::from(!columns)])?;
        if !columns {
            check_per_row_type(name, view, double)?;
        }
        let last = [heads, last[1], if columns { last[2] } else { 1 }];
        Tensor::new(view, batch, last, Layout::Batched, columns)
            .ok_or_else(|| error!(Value, "{name} does not fit the outs"))
    };
    let parts = outs
        .iter()
        .zip(lses)
        .map(|(out, lse)| Ok((tensor("one of outs", out, true)?, tensor("one of lses", lse, false)?)));
    let merging = Merging {
        parts: collected(parts)?,
        sinks,
        team: Team::new(options)?,
        out: TensorMut::new(&out, tensor("out", out.view(), true)?),
        lse: TensorMut::new(&lse, tensor("lse", lse.view(), false)?),
    };
    for (part, part_lse) in outs.iter().zip(lses) {
        let inputs = [Some(("one of outs", part)), Some(("one of lses", part_lse))];
        check_apart(&[Some(("out", out.view())), Some(("lse", lse.view()))], &inputs)?;
    }
    let single = options.backend.map_or_else(default_backend, Ok)?.tables()?.routines;
    if double { merging.run(DOUBLE) } else { merging.run(single) }
}

struct Merging<'a> {
    parts: Vec<(Tensor<'a>, Tensor<'a>)>,
    sinks: Option<&'a [f64]>,
    team: Team<'a>,
    out: TensorMut<'a>,
    lse: TensorMut<'a>,
}

impl Merging<'_> {
    fn run<T: Real>(&self, routines: &Routines<T>) -> Result<()> {
        let shape = self.out.layout();
        let (heads, strips, stride) =
            (shape.heads(), shape.rows().div_ceil(STRIP), routines.padded(shape.width()));
        let tasks = shape.items() * heads * strips;
        let elements = tasks as f64 * (shape.rows().min(STRIP) * stride) as f64 * self.parts.len() as f64;
        self.team.sized_for(elements).for_each(tasks, &|task, scratch| {
            let (item, head, first) = (task / strips / heads, task / strips % heads, task % strips * STRIP);
            let rows = first..shape.rows().min(first + STRIP);
            let [total, part] = scratch.carve::<T, _>([rows.len() * stride; 2])?;
            total.fill(T::ZERO);
            let sink = self.sinks.map_or(T::HIDDEN, |sinks| T::of(sinks[head]));
            let (mut max, mut sum) =
                ([sink; STRIP], [if sink == T::HIDDEN { T::ZERO } else { T::ONE }; STRIP]);
            let mut list = Rows::new();
            for (out, lse) in &self.parts {
                routines.widen(list.clear().run(&out.item(item), head, rows.clone()), T::ONE, part, stride);
                let lse = lse.item(item);
                for (index, row) in rows.clone().enumerate() {
                    let own: T = lse.get(head, row, 0);
                    // A part that saw no key has no effect, whatever its output holds.
                    if own != T::HIDDEN {
                        let (joint, at) = (own.max(max[index]), index * stride..(index + 1) * stride);
                        let (keep, weight) = (relative(max[index], joint), relative(own, joint));
                        routines.blend(&mut total[at.clone()], keep, &part[at], weight);
                        (max[index], sum[index]) = (joint, sum[index] * keep + weight);
                    }
                }
            }
            // SAFETY: each task has rows of its own.
            let (mut out, mut lse) = unsafe { (self.out.claim(item), self.lse.claim(item)) };
            let factors = sum.map(|sum| if sum == T::ZERO { T::ZERO } else { T::ONE / sum });
            routines.narrow(total, stride, &factors, &out.list(&mut list, head..head + 1, rows.clone()));
            rows.enumerate().for_each(|(index, row)| lse.set(head, row, 0, max[index] + sum[index].ln()));
            Ok(())
        })
    }
}
