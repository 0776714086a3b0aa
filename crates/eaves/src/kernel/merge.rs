//! Merging the outputs of calls over disjoint keys.

use super::Targets;
use super::state::{RowState, StateShape};
use crate::base::{Real, Result, Rows, Tensor};
use crate::exec::Team;
use crate::isa::Isa;
use crate::mask::Queries;
use crate::micro::MAX_STRIP;

/// A merge that is ready to run.
pub(crate) struct Merge<'a> {
    /// The output and the lse of each part.
    pub parts: Vec<(Tensor<'a>, Tensor<'a>)>,
    pub sinks: Option<&'a [f64]>,
    pub targets: Targets<'a>,
}

impl Merge<'_> {
    pub fn run<T: Real>(&self, isa: &Isa<T>, team: Team<'_>) -> Result<()> {
        let (routines, whole) = (isa.routines, self.targets.out.layout());
        let (heads, strips) = (whole.heads(), whole.rows().div_ceil(MAX_STRIP));
        let (tasks, stride) = (whole.items() * heads * strips, isa.geometry.padded(whole.width()));
        let elements = tasks as f64 * (whole.rows().min(MAX_STRIP) * stride) as f64 * self.parts.len() as f64;
        team.sized_for(elements).for_each(tasks, &|task, scratch| {
            let (item, head, first) =
                (task / strips / heads, task / strips % heads, task % strips * MAX_STRIP);
            let queries = Queries::new(head, 1, first..whole.rows().min(first + MAX_STRIP));
            let shape = StateShape { rows: queries.len(), stride };
            let [mut total, mut part] =
                scratch.carve::<T, _>([shape.len(); 2])?.map(|buffer| shape.over(buffer));
            let sink = RowState::single(self.sinks.map_or(T::HIDDEN, |sinks| T::of(sinks[head])));
            total.weighted.fill(T::ZERO);
            (0..shape.rows).for_each(|row| total.set(row, sink));
            for (out, lse) in &self.parts {
                routines.widen(
                    queries.list(&out.item(item), &mut Rows::new()),
                    T::ONE,
                    part.weighted,
                    stride,
                );
                let lse = lse.item(item);
                for (row, query) in queries.rows.clone().enumerate() {
                    let state = RowState::single(lse.get(head, query, 0));
                    part.set(row, state);
                    // A part that saw no key has no effect, whatever its output holds.
                    if state.sum == T::ZERO {
                        part.values(row).fill(T::ZERO);
                    }
                }
                routines.merge(&mut total, &part, shape.rows);
            }
            // SAFETY: each task has rows of its own, and `for_each` runs each once.
            unsafe { self.targets.write(routines, &mut total, (item, &queries), T::ONE, None) };
            Ok(())
        })
    }
}
