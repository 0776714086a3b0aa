//! The two products of decode, which read each key and value once, in its stored type.
//!
//! Here a row's elements fill the lanes. Rows must be dense and in whole vectors.

#![expect(clippy::needless_range_loop, reason = "indices unroll into registers")]

use super::lookahead::{Lookahead, Pace};
use super::with_type;
use crate::base::block::BLOCK;
use crate::base::{DType, Real, Rows, fault};
use crate::simd::Simd;

/// Keys in a decode tile, and the stride of its scores.
pub(crate) const DECODE_TILE: usize = 64;

/// A tile's keys or values, which stand for `factor` times what they hold.
pub(crate) struct Stream<'a, T> {
    pub rows: &'a Rows<'a>,
    pub factor: T,
}

impl<T> Stream<'_, T> {
    /// Checks that the loops below stay within these buffers: `[queries][width]` and `[queries][DECODE_TILE]`.
    #[inline(always)]
    fn check<S: Simd>(&self, queries: usize, wide: &[T], scores: &[T]) {
        let suits = self.rows.is_dense()
            && self.rows.numbers().is_multiple_of(S::LANES)
            && (1..=DECODE_TILE).contains(&self.rows.starts().len())
            && queries * self.rows.numbers() <= wide.len()
            && queries * DECODE_TILE <= scores.len();
        if !suits {
            fault();
        }
    }
}

/// [`with_type`] for the types that decode reads where they lie.
macro_rules! with_stored_type {
    ($simd:ident, $value:expr, |$dtype:ident| $body:expr) => {
        if $simd::CONVERTS_ON_LOAD {
            with_type!($value, [F32, BF16, F16, Q8_0, Q4_0], |$dtype| $body, [F64, F8E4M3, F8E5M2, Bool, I32, I64] => fault())
        } else if $simd::Real::is($value) {
            let $dtype = <$simd::Real as crate::base::Element>::DTYPE;
            $body
        } else {
            fault()
        }
    };
}

/// Calls `$body::<S, N>` for groups of up to four queries.
macro_rules! in_groups {
    ($queries:expr, $first:ident => $body:ident($($argument:expr),*)) => {{
        let mut $first = 0;
        loop {
            $first += match $queries - $first {
                0 => break,
                1 => $body::<S, 1>($($argument),*),
                2 => $body::<S, 2>($($argument),*),
                // Five go as three and two, because one alone would wait on loads.
                3 | 5 => $body::<S, 3>($($argument),*),
                _ => $body::<S, 4>($($argument),*),
            };
        }
    }};
}

/// `$sums[r][c] += $of_query * $of_part`, holding the shorter side in registers.
macro_rules! outer_product {
    ($simd:ident, $sums:ident, $r:ident in $queries:expr => $of_query:expr, $c:ident in $parts:expr => $of_part:expr) => {{
        let mut held = [$simd.zero(); 4];
        if $queries <= $parts {
            for $r in 0..$queries {
                held[$r] = $of_query;
            }
            for $c in 0..$parts {
                let part = $of_part;
                for $r in 0..$queries {
                    // A part that is used once can be loaded by the multiplication itself.
                    let sum = $sums[$r][$c];
                    $sums[$r][$c] = if $queries == 1 {
                        $simd.mul_add(held[$r], part, sum)
                    } else {
                        $simd.accumulate(held[$r], part, sum)
                    };
                }
            }
        } else {
            for $c in 0..$parts {
                held[$c] = $of_part;
            }
            for $r in 0..$queries {
                let query = $of_query;
                for $c in 0..$parts {
                    $sums[$r][$c] = $simd.accumulate(query, held[$c], $sums[$r][$c]);
                }
            }
        }
    }};
}

/// The scale of the block at `from`, if rows are blocks.
///
/// # Safety
/// An element of `dtype` must be readable.
#[inline(always)]
unsafe fn scale<S: Simd>(simd: S, dtype: DType, from: *const u8) -> S::Vector {
    // SAFETY: the caller's promise.
    if dtype.is_block() { unsafe { simd.block_scale(from) } } else { simd.zero() }
}

/// The vector that starts `first` numbers after `from`. A block's are dequantised exactly, with its `scale`.
///
/// # Safety
/// - That vector must be readable, and for blocks lie within the one at `from`.
/// - `first` must be a multiple of the lanes.
#[inline(always)]
unsafe fn load<S: Simd>(simd: S, dtype: DType, from: *const u8, first: usize, scale: S::Vector) -> S::Vector {
    // SAFETY: the caller's promise.
    unsafe {
        match dtype.is_block() {
            true => simd.mul(simd.block_codes(dtype, from, first), scale),
            false => simd.load_as(dtype, from.add(first * dtype.size())),
        }
    }
}

/// The registers for sums. Blocks need some for their scales and codes.
#[inline(always)]
const fn accumulators<S: Simd>(dtype: DType) -> usize {
    if dtype.is_block() { S::ACCUMULATORS * 2 / 3 } else { S::ACCUMULATORS }
}

/// `scores[query][key] = q[query] · key`. Scores past the last key, up to the fourth, are junk.
#[inline(always)]
pub(crate) fn gemv_qk<S: Simd>(
    simd: S,
    keys: &Stream<'_, S::Real>,
    queries: usize,
    q: &[S::Real],
    scores: &mut [S::Real],
    ahead: &mut Lookahead<'_>,
) {
    let ahead = &mut ahead.pace();
    keys.check::<S>(queries, q, scores);
    let (q, scores, width) = (q.as_ptr(), scores.as_mut_ptr(), keys.rows.numbers());
    // SAFETY: `check` covered the buffers for all queries.
    with_stored_type!(S, keys.rows.dtype(), |dtype| unsafe {
        in_groups!(queries, first => qk_group(simd, dtype, keys, q.add(first * width), scores.add(first * DECODE_TILE), ahead))
    });
    ahead.finish();
}

/// [`gemv_qk`] for `QUERIES` queries; returns how many.
///
/// # Safety
/// - `keys` must have passed [`Stream::check`], and hold `dtype`.
/// - `q` and `scores` must have room for that many queries.
#[inline(always)]
unsafe fn qk_group<S: Simd, const QUERIES: usize>(
    simd: S,
    dtype: DType,
    keys: &Stream<'_, S::Real>,
    q: *const S::Real,
    scores: *mut S::Real,
    ahead: &mut Pace<'_, '_>,
) -> usize {
    let (starts, width, factor) = (keys.rows.starts(), keys.rows.numbers(), keys.factor);
    let together = (accumulators::<S>(dtype) / QUERIES).min(4);
    let mut few = [std::ptr::null(); 4];
    for (index, row) in few.iter_mut().enumerate() {
        *row = *starts.get(index).or(starts.first()).unwrap_or(row);
    }
    let (starts, mut first) = (if starts.len() < together { &few[..together] } else { starts }, 0);
    // SAFETY: `check` covered the buffers, and that there are rows, each dense and in whole vectors.
    unsafe {
        while first < starts.len() {
            // The last keys overlap the ones before, and stay within the scores.
            first = first.min(starts.len() - together);
            let mut rows = [std::ptr::null(); 4];
            for k in 0..together {
                rows[k] = *starts.get_unchecked(first + k);
            }
            let (mut sums, mut column, mut at) = ([[simd.zero(); 4]; QUERIES], 0, 0);
            // One vector at a time, or one block.
            let step = dtype.numbers().max(S::LANES);
            while column < width {
                let mut scales = [simd.zero(); 4];
                for k in 0..together {
                    scales[k] = scale(simd, dtype, rows[k].add(at));
                }
                for first in (0..step / S::LANES).map(|vector| vector * S::LANES) {
                    outer_product!(simd, sums,
                        r in QUERIES => simd.load(q.add(r * width + column + first)),
                        k in together => load(simd, dtype, rows[k].add(at), first, scales[k]));
                }
                (column, at) = (column + step, at + step / dtype.numbers() * dtype.size());
                ahead.advance(simd, QUERIES * together * step);
            }
            for r in 0..QUERIES {
                for k in together..4 {
                    sums[r][k] = sums[r][together - 1];
                }
                let dots = simd.sum4(sums[r]);
                for k in 0..together {
                    *scores.add(r * DECODE_TILE + first + k) = dots[k];
                }
            }
            first += together;
        }
        for at in (0..QUERIES * DECODE_TILE / S::LANES).filter(|_| factor != S::Real::ONE) {
            let at = scores.add(at * S::LANES);
            simd.store(at, simd.mul(simd.load(at), simd.splat(factor)));
        }
    }
    QUERIES
}

/// `out[query] = out[query] * rescale[query] + sum of weights[query][key] * value`, for `rescale.len()` queries.
#[inline(always)]
pub(crate) fn gemv_pv<S: Simd>(
    simd: S,
    values: &Stream<'_, S::Real>,
    weights: &[S::Real],
    rescale: &[S::Real],
    out: &mut [S::Real],
    ahead: &mut Lookahead<'_>,
) {
    let ahead = &mut ahead.pace();
    values.check::<S>(rescale.len(), out, weights);
    let (out, weights, width) = (out.as_mut_ptr(), weights.as_ptr(), values.rows.numbers());
    // SAFETY: `check` covered the buffers for all queries.
    with_stored_type!(S, values.rows.dtype(), |dtype| unsafe {
        in_groups!(rescale.len(), first => pv_group(simd, dtype, values, (weights.add(first * DECODE_TILE), rescale.as_ptr().add(first), out.add(first * width)), ahead))
    });
    ahead.finish();
}

/// A group's weights, factors and sums.
type Group<T> = (*const T, *const T, *mut T);

/// [`gemv_pv`] for `QUERIES` queries; returns how many.
///
/// # Safety
/// - `values` must have passed [`Stream::check`], and hold `dtype`.
/// - Each of the group's pointers must have room for that many queries.
#[inline(always)]
unsafe fn pv_group<S: Simd, const QUERIES: usize>(
    simd: S,
    dtype: DType,
    values: &Stream<'_, S::Real>,
    group: Group<S::Real>,
    ahead: &mut Pace<'_, '_>,
) -> usize {
    let widest = (accumulators::<S>(dtype) / QUERIES).min(4);
    let mut column = 0;
    loop {
        // SAFETY: each arm takes no more vectors than the width has left.
        column += unsafe {
            match (values.rows.numbers() - column) / S::LANES {
                0 => return QUERIES,
                4.. if widest == 4 => pv_columns::<S, QUERIES, 4>(simd, dtype, values, group, column, ahead),
                // Three vectors would straddle blocks.
                3 | 5.. if (widest == 3 || QUERIES == 1) && !dtype.is_block() => {
                    pv_columns::<S, QUERIES, 3>(simd, dtype, values, group, column, ahead)
                }
                2.. if widest >= 2 => pv_columns::<S, QUERIES, 2>(simd, dtype, values, group, column, ahead),
                _ if dtype.is_block() => fault(),
                _ => pv_columns::<S, QUERIES, 1>(simd, dtype, values, group, column, ahead),
            }
        };
    }
}

/// `VECTORS` vectors of the group's sums, from `column` on; returns how many columns that was.
///
/// # Safety
/// As for [`pv_group`], and those vectors must lie within the width. For blocks, `column` must be a multiple of
/// their numbers.
#[inline(always)]
unsafe fn pv_columns<S: Simd, const QUERIES: usize, const VECTORS: usize>(
    simd: S,
    dtype: DType,
    values: &Stream<'_, S::Real>,
    (mut weights, rescale, out): Group<S::Real>,
    column: usize,
    ahead: &mut Pace<'_, '_>,
) -> usize {
    let (width, factor) = (values.rows.numbers(), simd.splat(values.factor));
    let mut sums = [[simd.zero(); VECTORS]; QUERIES];
    // SAFETY: `check` covered the buffers, and that each row is dense, whole vectors.
    unsafe {
        // The vectors are a part of one block, or whole blocks.
        let (at, first) = (column / dtype.numbers() * dtype.size(), column % dtype.numbers());
        let per_block = if dtype.is_block() { BLOCK / S::LANES } else { VECTORS };
        for row in values.rows.starts() {
            ahead.advance(simd, QUERIES * VECTORS * S::LANES);
            let (row, mut scales) = (row.add(at), [simd.zero(); VECTORS]);
            for block in 0..VECTORS.div_ceil(per_block) {
                scales[block] = scale(simd, dtype, row.add(block * dtype.size()));
            }
            outer_product!(simd, sums,
                    r in QUERIES => simd.splat_factor(*weights.add(r * DECODE_TILE)),
                    v in VECTORS => load(simd, dtype, row.add(v / per_block * dtype.size()), first + v % per_block * S::LANES, scales[v / per_block]));
            weights = weights.add(1);
        }
        for r in 0..QUERIES {
            for v in 0..VECTORS {
                let at = out.add(r * width + column + v * S::LANES);
                simd.store(
                    at,
                    simd.mul_add(simd.load(at), simd.splat(*rescale.add(r)), simd.mul(sums[r][v], factor)),
                );
            }
        }
    }
    VECTORS * S::LANES
}
