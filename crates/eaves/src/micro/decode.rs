//! The two products of decode, which read each key and value once, in its stored type.
//!
//! Here a row's elements fill the lanes. While one list of rows is multiplied, the same part of the list
//! that comes next is prefetched, so that memory stays busy throughout.

#![expect(clippy::needless_range_loop, reason = "indices unroll into registers")]

use super::convert::with_stored_type;
use crate::DType;
use crate::simd::Simd;
use crate::tensor::Rows;

/// Keys in a decode tile, and the stride of its scores.
pub(crate) const DECODE_TILE: usize = 64;

/// Dense rows of keys or values in whole vectors, and the rows to prefetch meanwhile.
pub(crate) struct Stream<'a> {
    pub rows: &'a Rows<'a>,
    pub next: &'a Rows<'a>,
}

impl Stream<'_> {
    /// Whether the loops below stay within these buffers: `[queries][width]` and `[queries][DECODE_TILE]`.
    #[inline(always)]
    fn suits<S: Simd>(&self, queries: usize, wide: &[S::Real], scores: &[S::Real]) -> bool {
        let (width, count) = (self.rows.width(), self.rows.starts().len());
        let suits = self.rows.is_dense()
            && width % S::LANES == 0
            && (1..=DECODE_TILE).contains(&count)
            && queries * width <= wide.len()
            && queries * DECODE_TILE <= scores.len();
        debug_assert!(suits);
        suits
    }

    /// The rows to prefetch: as many as `rows`, or else `rows` themselves.
    #[inline(always)]
    fn ahead(&self) -> &[*const u8] {
        self.next.starts().get(..self.rows.starts().len()).unwrap_or(self.rows.starts())
    }
}

/// Calls `$body::<S, N>` for groups of N queries, as many at a time as the registers allow.
macro_rules! in_groups {
    ($queries:expr, $most:expr, $first:ident => $body:ident($($argument:expr),*)) => {{
        let mut $first = 0;
        loop {
            $first += match ($queries - $first).min($most) {
                0 => break,
                1 => $body::<S, 1>($($argument),*),
                2 => $body::<S, 2>($($argument),*),
                3 => $body::<S, 3>($($argument),*),
                _ => $body::<S, 4>($($argument),*),
            };
        }
    }};
}

/// `scores[query][key] = q[query] · key`. Scores past the last key, up to a multiple of 4, are junk.
#[inline(always)]
pub(super) fn dot_keys<S: Simd>(
    simd: S,
    keys: &Stream<'_>,
    queries: usize,
    q: &[S::Real],
    scores: &mut [S::Real],
) {
    if keys.suits::<S>(queries, q, scores) {
        let (q, scores, width) = (q.as_ptr(), scores.as_mut_ptr(), keys.rows.width());
        // SAFETY: `suits` checked the buffers for all queries.
        with_stored_type!(S, keys.rows.dtype(), |dtype| unsafe {
            in_groups!(queries, (S::ACCUMULATORS - 1).max(4) / 4, first => dot_group(simd, dtype, keys, q.add(first * width), scores.add(first * DECODE_TILE)))
        })
    }
}

#[inline(always)]
unsafe fn dot_group<S: Simd, const QUERIES: usize>(
    simd: S,
    dtype: DType,
    keys: &Stream<'_>,
    q: *const S::Real,
    scores: *mut S::Real,
) -> usize {
    let (starts, ahead, width) = (keys.rows.starts(), keys.ahead(), keys.rows.width());
    let mut first = 0;
    // SAFETY: `suits` checked the buffers, and that each row is dense, whole vectors.
    unsafe {
        while first < starts.len() {
            let (mut rows, mut later) = ([std::ptr::null(); 4], [std::ptr::null(); 4]);
            for k in 0..4 {
                let key = (first + k).min(starts.len() - 1);
                (rows[k], later[k]) = (*starts.get_unchecked(key), *ahead.get_unchecked(key));
            }
            let mut sums = [[simd.zero(); 4]; QUERIES];
            let mut column = 0;
            while column < width {
                let mut parts = [simd.zero(); 4];
                for k in 0..4 {
                    parts[k] = simd.load_as(dtype, rows[k].add(column * dtype.size()));
                    simd.prefetch(later[k].wrapping_add(column * dtype.size()));
                }
                for r in 0..QUERIES {
                    let query = simd.load(q.add(r * width + column));
                    for k in 0..4 {
                        sums[r][k] = simd.mul_add(query, parts[k], sums[r][k]);
                    }
                }
                column += S::LANES;
            }
            for r in 0..QUERIES {
                scores.add(r * DECODE_TILE + first).cast::<[S::Real; 4]>().write(simd.sum4(sums[r]));
            }
            first += 4;
        }
    }
    QUERIES
}

/// `out[query] = out[query] * keep[query] + sum of weights[query][key] * value`, for `keep.len()` queries.
#[inline(always)]
pub(super) fn weigh_values<S: Simd>(
    simd: S,
    values: &Stream<'_>,
    weights: &[S::Real],
    keep: &[S::Real],
    out: &mut [S::Real],
) {
    if values.suits::<S>(keep.len(), out, weights) {
        let (out, weights, width) = (out.as_mut_ptr(), weights.as_ptr(), values.rows.width());
        // SAFETY: `suits` checked the buffers for all queries.
        with_stored_type!(S, values.rows.dtype(), |dtype| unsafe {
            in_groups!(keep.len(), 4, first => weigh_group(simd, dtype, values, weights.add(first * DECODE_TILE), keep.as_ptr().add(first), out.add(first * width)))
        })
    }
}

#[inline(always)]
unsafe fn weigh_group<S: Simd, const QUERIES: usize>(
    simd: S,
    dtype: DType,
    values: &Stream<'_>,
    weights: *const S::Real,
    keep: *const S::Real,
    out: *mut S::Real,
) -> usize {
    let mut column = 0;
    loop {
        // SAFETY: each arm takes no more vectors than the width has left.
        column += unsafe {
            match ((values.rows.width() - column) / S::LANES).min(S::ACCUMULATORS / QUERIES) {
                0 => return QUERIES,
                1 => weigh_columns::<S, QUERIES, 1>(simd, dtype, values, weights, keep, out, column),
                2 | 3 => weigh_columns::<S, QUERIES, 2>(simd, dtype, values, weights, keep, out, column),
                _ => weigh_columns::<S, QUERIES, 4>(simd, dtype, values, weights, keep, out, column),
            }
        };
    }
}

#[inline(always)]
unsafe fn weigh_columns<S: Simd, const QUERIES: usize, const VECTORS: usize>(
    simd: S,
    dtype: DType,
    values: &Stream<'_>,
    weights: *const S::Real,
    keep: *const S::Real,
    out: *mut S::Real,
    column: usize,
) -> usize {
    let mut sums = [[simd.zero(); VECTORS]; QUERIES];
    // SAFETY: `suits` checked the buffers, and that each row is dense, whole vectors.
    unsafe {
        for (key, (row, later)) in values.rows.starts().iter().zip(values.ahead()).enumerate() {
            let mut parts = [simd.zero(); VECTORS];
            for v in 0..VECTORS {
                let offset = (column + v * S::LANES) * dtype.size();
                parts[v] = simd.load_as(dtype, row.add(offset));
                if (v * S::LANES * dtype.size()).is_multiple_of(64) {
                    simd.prefetch(later.wrapping_add(offset));
                }
            }
            for r in 0..QUERIES {
                let weight = simd.splat(*weights.add(r * DECODE_TILE + key));
                for v in 0..VECTORS {
                    sums[r][v] = simd.mul_add(weight, parts[v], sums[r][v]);
                }
            }
        }
        for r in 0..QUERIES {
            for v in 0..VECTORS {
                let at = out.add(r * values.rows.width() + column + v * S::LANES);
                simd.store(at, simd.mul_add(simd.load(at), simd.splat(*keep.add(r)), sums[r][v]));
            }
        }
    }
    VECTORS * S::LANES
}
