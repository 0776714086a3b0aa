//! The loops of `V' P` over a tile.

use std::ops::Range;

use super::{DECODE_TILE, Stream, Weighing, in_groups, lanes_from};
use crate::base::{DType, Real, fault};
use crate::micro::lookahead::{Lookahead, Pace};
use crate::simd::Simd;

/// One stored type under one product, as values.
pub(super) trait Values<S: Simd> {
    /// The fewest vectors across a tile of `V' P`.
    const NARROWEST: usize;

    /// The type that it reads, given rows of this one. They must be the same.
    fn reads(stored: DType) -> DType;

    /// The most vectors across a tile of `V' P`.
    fn widest(queries: usize) -> usize;

    /// The most keys that it takes at once. Only if that is less than a tile need `pv_tile` heed `sums.keys`.
    #[inline(always)]
    fn keys_together(_queries: usize, _width: usize) -> usize {
        DECODE_TILE
    }

    /// Weighs `VECTORS` vectors of the values of `sums.keys`, from `sums.column` on.
    ///
    /// # Safety
    /// - The CPU must have the product's instructions.
    /// - `values` must have passed [`Stream::check`], and those vectors must lie within their width, but for a part
    ///   of the last of five or nine. For blocks, the column must be a multiple of the tile's numbers or of a block's.
    /// - `sums` must have room for that many queries.
    unsafe fn pv_tile<const QUERIES: usize, const VECTORS: usize>(
        simd: S,
        values: &Stream<'_, S::Real>,
        sums: &Sums<S::Real>,
        ahead: &mut Pace<'_, '_>,
    );
}

/// A group of queries' part of a [`Weighing`], from one column on.
pub(super) struct Sums<T> {
    pub keys: Range<usize>,
    pub weights: *const T,
    out: *mut T,
    stride: usize,
    pub column: usize,
    /// How many columns from there the tile before has already added.
    done: usize,
}

impl<T: Real> Sums<T> {
    /// Those of a tile's last vector, moved back as far as it would pass the width.
    #[inline(always)]
    pub fn last_vector<S: Simd>(&self, vectors: usize, width: usize) -> Self {
        let unmoved = self.column + (vectors - 1) * S::LANES;
        let column = unmoved.min(width - S::LANES);
        Self { keys: self.keys.clone(), column, done: unmoved - column, ..*self }
    }

    /// Adds one vector of a query's sums to those of any earlier keys. Only one that was moved back `may_overlap`.
    ///
    /// # Safety
    /// The query must be of the group, and the vector within the width.
    #[inline(always)]
    pub unsafe fn add<S: Simd<Real = T>>(
        &self,
        simd: S,
        (query, vector): (usize, usize),
        sum: S::Vector,
        may_overlap: bool,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let at = self.out.add(query * self.stride + self.column + vector * S::LANES);
            let mut after = if self.keys.start == 0 { sum } else { simd.add(simd.load(at), sum) };
            if may_overlap {
                let before = simd.load(at);
                let fresh = lanes_from(simd, self.done as isize - (vector * S::LANES) as isize);
                after = simd.select(fresh, after, before);
            }
            simd.store(at, after);
        }
    }
}

/// Does a [`Weighing`] whose weights take `per_query` of the buffer each.
///
/// # Safety
/// The CPU must have `O`'s instructions, and `per_query` may be at most [`DECODE_TILE`].
#[inline(always)]
pub(super) unsafe fn pv<S: Simd, O: Values<S>>(
    simd: S,
    values: &Stream<'_, S::Real>,
    Weighing { weights, queries, out }: &mut Weighing<'_, S::Real>,
    per_query: usize,
    ahead: &mut Lookahead<'_>,
) {
    let (stride, ahead) = (
        values.check::<S>(
            (O::reads(values.rows.dtype()), O::NARROWEST * S::LANES),
            *queries,
            out.len(),
            weights.len(),
        ),
        &mut ahead.pace(),
    );
    let (weights, out) = (weights.as_ptr(), out.as_mut_ptr());
    let (count, together) = (values.rows.starts().len(), O::keys_together(*queries, stride));
    let mut keys = 0..count.min(together);
    loop {
        // SAFETY: `check` covered the buffers for all queries.
        unsafe {
            in_groups!(*queries, first => pv_group(simd, values, Sums {
                keys: keys.clone(),
                weights: weights.add(first * per_query),
                out: out.add(first * stride),
                stride,
                column: 0,
                done: 0,
            }, ahead));
        }
        // The first test is often a constant, and then there is no loop.
        if together == DECODE_TILE || keys.end == count {
            break;
        }
        keys = keys.end..count.min(keys.end + together);
    }
    ahead.finish();
}

/// [`pv`] for `QUERIES` queries; returns how many.
///
/// # Safety
/// - The CPU must have `O`'s instructions, and `values` must have passed [`Stream::check`].
/// - `sums` must have room for that many queries.
#[inline(always)]
unsafe fn pv_group<S: Simd, O: Values<S>, const QUERIES: usize>(
    simd: S,
    values: &Stream<'_, S::Real>,
    mut sums: Sums<S::Real>,
    ahead: &mut Pace<'_, '_>,
) -> usize {
    let (width, widest) = (values.rows.numbers(), O::widest(QUERIES));
    macro_rules! tile {
        ($vectors:literal) => {{
            if $vectors == O::NARROWEST {
                let column = sums.column.min(width - $vectors * S::LANES);
                (sums.column, sums.done) = (column, sums.column - column);
            }
            // SAFETY: each arm takes no more vectors than the width has left, but for the narrowest, which `check`
            // found room for, and which was just moved back to fit, and those of five and nine. Blocks fill whole tiles.
            unsafe { O::pv_tile::<QUERIES, $vectors>(simd, values, &sums, ahead) };
            $vectors * S::LANES
        }};
    }
    while sums.column < width {
        let begun = (width - sums.column).div_ceil(S::LANES);
        let taken = match (width - sums.column) / S::LANES {
            // A last vector by itself would wait on its own sum at every key.
            _ if begun == 9 && widest >= 8 && O::NARROWEST == 1 => tile!(9),
            _ if begun == 5 && widest >= 8 && O::NARROWEST == 1 => tile!(5),
            8.. if widest >= 8 => tile!(8),
            left if widest >= 4 && (left >= 4 || O::NARROWEST == 4) => tile!(4),
            // Four go as two and two.
            3 | 5.. if widest == 3 && O::NARROWEST == 1 => tile!(3),
            left if widest >= 2 && O::NARROWEST <= 2 && (left >= 2 || O::NARROWEST == 2) => tile!(2),
            _ if O::NARROWEST == 1 => tile!(1),
            _ => fault(),
        };
        sums.column += taken;
    }
    QUERIES
}
