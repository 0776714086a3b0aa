//! Merging the outputs of calls over disjoint keys.

use super::Targets;
use super::state::{RowState, StateShape};
use crate::base::{DType, Real, Result, Rows, Tensor, ensure};
use crate::exec::Team;
use crate::isa::Isa;
use crate::mask::Queries;
use crate::micro::MAX_STRIP;

/// Lses this far apart from one float to the next have lost their sums. In f32 that is from 2^20 on.
const COARSE: f64 = 0.125;
/// A part whose lse is this far below another's has no weight to speak of.
const NEGLIGIBLE: f64 = 40.0;

/// A merge that is ready to run.
pub(crate) struct Merge<'a> {
    /// The output and the lse of each part.
    pub parts: Vec<(Tensor<'a>, Tensor<'a>)>,
    pub sinks: Option<&'a [f64]>,
    pub targets: Targets<'a>,
}

impl Merge<'_> {
    /// Refuses a row in which two parts have weight, but their lses are too coarse to say how much.
    fn check_weights<T: Real>(&self, item: usize, queries: &Queries) -> Result<()> {
        let epsilon = if T::is(DType::F64) { f64::EPSILON } else { f32::EPSILON.into() };
        let head = queries.first_head;
        let sink = self.sinks.map_or(f64::NEG_INFINITY, |sinks| sinks[head]);
        let mut leading = [[sink, f64::NEG_INFINITY]; MAX_STRIP];
        for lse in self.parts.iter().map(|(_, lse)| lse.item(item)) {
            for ([first, second], query) in leading.iter_mut().zip(queries.rows.clone()) {
                let own: f64 = lse.get(head, query, 0);
                if own > *second {
                    (*first, *second) = (first.max(own), first.min(own));
                }
            }
        }
        for ([largest, second], query) in leading.into_iter().zip(queries.rows.clone()) {
            let spacing = largest.abs() * epsilon;
            ensure!(
                !((COARSE..f64::INFINITY).contains(&spacing) && second >= largest - spacing - NEGLIGIBLE),
                Value,
                "the lses of head {head} and query {query} are too coarse to weigh the parts; hide keys with a mask \
                 or -inf, not with a large finite bias"
            );
        }
        Ok(())
    }

    pub fn run<T: Real>(&self, isa: &Isa<T>, team: Team<'_>) -> Result<()> {
        let (routines, whole) = (isa.routines, self.targets.out.layout());
        let (heads, strips) = (whole.heads(), whole.rows().div_ceil(MAX_STRIP));
        let (tasks, stride) = (whole.items() * heads * strips, isa.geometry.padded(whole.width()));
        let elements = tasks as f64 * (whole.rows().min(MAX_STRIP) * stride) as f64 * self.parts.len() as f64;
        let rows_of = |task: usize| {
            let (head, first) = (task / strips % heads, task % strips * MAX_STRIP);
            (task / strips / heads, Queries::new(head, 1, first..whole.rows().min(first + MAX_STRIP)))
        };
        team.sized_for(elements / stride.max(1) as f64).for_each(tasks, &|task, _| {
            let (item, queries) = rows_of(task);
            self.check_weights::<T>(item, &queries)
        })?;
        team.sized_for(elements).for_each(tasks, &|task, scratch| {
            let (item, queries) = rows_of(task);
            let head = queries.first_head;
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
