//! Normalising a softmax state, and writing it out.

use super::state::{RowState, State};
use crate::base::{MOST_ROWS, Real, Rows, TensorMut};
use crate::isa::Routines;
use crate::mask::Queries;

/// Where a call's results go.
pub(crate) struct Targets<'a> {
    pub out: TensorMut<'a>,
    pub lse: Option<TensorMut<'a>>,
    pub stats: Option<TensorMut<'a>>,
}

impl Targets<'_> {
    /// Merges in the sinks, and writes each row's results, its output times `factor`.
    ///
    /// # Safety
    /// No other task may use these queries' rows of the item meanwhile.
    pub(super) unsafe fn write<T: Real>(
        &self,
        routines: &Routines<T>,
        state: &mut State<'_, T>,
        (item, queries): (usize, &Queries),
        factor: T,
        sinks: Option<&[f64]>,
    ) {
        // SAFETY: the caller's promise.
        let (mut out, mut lse, mut stats) = unsafe {
            (
                self.out.claim(item),
                self.lse.as_ref().map(|lse| lse.claim(item)),
                self.stats.as_ref().map(|stats| stats.claim(item)),
            )
        };
        let (mut list, mut end) = (Rows::new(), 0);
        for strip in queries.parts(MOST_ROWS) {
            let first = end;
            end += strip.len();
            let (mut factors, rows) = ([factor; MOST_ROWS], || (first..).zip(strip.iter()));
            if let Some(sinks) = sinks {
                for (row, (head, _)) in rows() {
                    let (joint, [rescale, _]) = state.get(row).merge(RowState::single(T::of(sinks[head])));
                    state.set(row, joint);
                    factors[row - first] = factor * rescale;
                }
            }
            for (factor, &sum) in factors.iter_mut().zip(state.sums(first, strip.len())) {
                *factor = if sum == T::ZERO { T::ZERO } else { *factor / sum };
            }
            for (row, group) in (0..).step_by(strip.rows.len()).zip(strip.groups()) {
                let to = out.list(&mut list, group.heads(), group.rows);
                routines.narrow(
                    &state.weighted[(first + row) * state.stride..],
                    state.stride,
                    &factors[row..],
                    &to,
                );
            }
            if let Some(lse) = &mut lse {
                rows().for_each(|(row, (head, query))| lse.set(head, query, 0, state.get(row).lse()));
            }
            if let Some(stats) = &mut stats {
                for (row, (head, query)) in rows() {
                    // A maximum over NaN depends on the order of the comparisons, and so on the threads.
                    let RowState { max, sum } = state.get(row);
                    stats.set(head, query, 0, if sum.to_f64().is_nan() { sum } else { max });
                    stats.set(head, query, 1, sum);
                }
            }
        }
    }
}
