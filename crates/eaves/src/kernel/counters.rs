//! Profiling counters: what each loop computes and moves, for a [`Profile`](crate::probe::Profile).

use super::Context;
use super::profile::Loop;
use crate::base::Real;
use crate::kv::Source;
use crate::mask::Tile;

/// For each score: the maximum, a shift, a degree-5 exponential with its range reduction, and the sum.
const SOFTMAX_OPERATIONS: usize = 21;

impl<T: Real> Context<'_, T> {
    /// After converting `rows` rows of an input, each of `stored_bytes`, into scratch memory.
    #[inline(always)]
    pub(super) fn packed(&self, rows: usize, width: usize, stored_bytes: usize) {
        self.watch.lap(Loop::Pack, || [width, stored_bytes, width * size_of::<T>()].map(|each| each * rows));
    }

    /// After `rows` by `keys` of a product. `fetched` of those keys were read where they lie, for the
    /// first time in this task.
    #[inline(always)]
    pub(super) fn multiplied(&self, product: Loop, source: &Source<'_>, [rows, keys, fetched]: [usize; 3]) {
        self.watch.lap(product, || {
            let cached = (rows + keys - fetched) * source.width + rows * keys;
            [
                2 * rows * keys * source.width,
                fetched * source.format.row_bytes(source.width),
                cached * size_of::<T>(),
            ]
        });
    }

    /// After turning this many of a tile's scores into weights.
    #[inline(always)]
    pub(super) fn exponentiated(&self, scores: usize, tile: &Tile) {
        self.watch.lap(Loop::Softmax, || {
            let read = self.mask.terms(tile).map(|terms| terms.dtype().size());
            [SOFTMAX_OPERATIONS + self.spec.variant.cost(), read.sum(), 2 * size_of::<T>()]
                .map(|each| each * scores)
        });
    }

    /// After merging two softmax states of `rows` rows.
    #[inline(always)]
    pub(super) fn merged(&self, rows: usize) {
        self.watch
            .lap(Loop::Merge, || [3, 0, 3 * size_of::<T>()].map(|each| each * rows * self.spec.v.width));
    }

    /// After a pass over `rows` rows of sums, which wrote `stored_size` bytes of output for each element.
    #[inline(always)]
    pub(super) fn wrote(&self, rows: usize, stored_size: usize) {
        self.watch.lap(Loop::WriteOut, || {
            [1, stored_size, size_of::<T>()].map(|each| each * rows * self.spec.v.width)
        });
    }
}
