//! What each loop computes and moves, for a [`Profile`](crate::probe::Profile).

use super::Context;
use crate::problem::Store;
use crate::profile::Loop;
use crate::real::Real;

/// For each score: the maximum, a shift, a degree-5 exponential with its range reduction, and the sum.
const SOFTMAX_OPERATIONS: usize = 21;
const SOFTCAP_OPERATIONS: usize = 23;
const DROPOUT_OPERATIONS: usize = 13;

impl<T: Real> Context<'_, T> {
    /// After converting `rows` rows of an input into scratch memory.
    #[inline(always)]
    pub(super) fn packed(&self, rows: usize, width: usize, stored_size: usize) {
        self.watch.lap(Loop::Pack, || [1, stored_size, size_of::<T>()].map(|each| each * rows * width));
    }

    /// After `rows` by `keys` of QK or PV. `fetched` of those keys were read where they lie, for the
    /// first time in this task.
    #[inline(always)]
    pub(super) fn multiplied(&self, product: Loop, store: &Store<'_>, [rows, keys, fetched]: [usize; 3]) {
        self.watch.lap(product, || {
            let cached = (rows + keys - fetched) * store.width + rows * keys;
            [
                2 * rows * keys * store.width,
                fetched * store.width * store.dtype.size(),
                cached * size_of::<T>(),
            ]
        });
    }

    /// After turning this many scores into weights, with this many bytes of mask and bias for each.
    #[inline(always)]
    pub(super) fn exponentiated(&self, scores: usize, dense: [bool; 2]) {
        self.watch.lap(Loop::Softmax, || {
            let terms = [&self.problem().mask, &self.problem().bias].into_iter().zip(dense);
            let read = terms.filter_map(|(term, read)| Some(term.as_ref().filter(|_| read)?.dtype().size()));
            let options = self.problem().options;
            let extras = [
                (options.softcap.is_some(), SOFTCAP_OPERATIONS),
                (options.dropout.0 > 0.0, DROPOUT_OPERATIONS),
            ];
            let operations = extras.map(|(used, count)| usize::from(used) * count).iter().sum::<usize>()
                + SOFTMAX_OPERATIONS;
            [operations, read.sum(), 2 * size_of::<T>()].map(|each| each * scores)
        });
    }

    /// After folding two partial results of `rows` rows.
    #[inline(always)]
    pub(super) fn merged(&self, rows: usize) {
        self.watch
            .lap(Loop::Merge, || [3, 0, 3 * size_of::<T>()].map(|each| each * rows * self.v.store.width));
    }

    /// After a pass over `rows` rows of sums, which wrote `stored_size` bytes of output for each element.
    #[inline(always)]
    pub(super) fn wrote(&self, rows: usize, stored_size: usize) {
        self.watch.lap(Loop::WriteOut, || {
            [1, stored_size, size_of::<T>()].map(|each| each * rows * self.v.store.width)
        });
    }
}
