//! The two products of decode, which read each key and value where it lies, in its stored type.
//!
//! A row's elements fill the lanes, so they are full at any count of queries, and up to four queries share each
//! conversion. The loops over a tile are in `keys` and `values`; [`Keys`] and [`Values`] supply
//! the innermost steps for one stored type.
//!
//! ```text
//! K Q:   for each few keys:     sums[query][key] += q[query][vector] * key[vector], across the width
//!        for each LANES keys:   scores[query] = the sum of each one's lanes
//! V' P:  for each few vectors:  sums[query][vector] += splat(weight[query][key]) * value[vector], down the keys
//! ```
//!
//! Where the width is not whole vectors, the last vector overlaps the one before, and the lanes that they share are
//! left out.

#![expect(clippy::needless_range_loop, reason = "indices unroll into registers")]

#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "no integer products"))]
pub(crate) mod blocks;
#[cfg(target_arch = "aarch64")]
pub(crate) mod bytes;
#[cfg(target_arch = "aarch64")]
pub(crate) mod f16;
pub(crate) mod float;
mod keys;
#[cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    allow(dead_code, reason = "no paired products")
)]
pub(crate) mod paired;
mod scales;
mod transposed;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "no integer products"))]
pub(super) mod unpack;
mod values;

use self::keys::{Keys, qk};
pub(crate) use self::transposed::TRANSPOSED_VECTORS;
use self::values::{Sums, Values, pv};
use crate::base::{DType, Real, Rows, fault};
use crate::simd::{MAX_LANES, Simd};

/// Keys in a decode tile, and the stride of its scores.
pub(crate) const DECODE_TILE: usize = 128;
/// The most queries, and keys, in a register tile.
const TOGETHER: usize = 4;
/// The keys of `V' P` from one prefetch to the next.
const PACE_KEYS: usize = 8;

/// A tile's keys or values, which stand for `factor` times what they hold.
pub(crate) struct Stream<'a, T> {
    pub rows: &'a Rows<'a>,
    pub factor: T,
    /// Whether integer products take a block whose scale or minimum is not finite as zeros.
    pub finite_only: bool,
}

/// Queries in rows of whole vectors, as the product packed them, and a factor on the scores of each.
pub(crate) struct PackedQueries<'a, T> {
    pub data: &'a [T],
    pub factors: &'a [T],
}

/// `out[query] = sum of weights[query][key] * value`. The rows of `out` are whole vectors, whose spare lanes
/// are left alone, and the weights lie from 0 to 1, with zeros past the last key. The product may overwrite them.
pub(crate) struct Weighing<'a, T> {
    pub weights: &'a mut [T],
    pub queries: usize,
    pub out: &'a mut [T],
}

impl<T> Stream<'_, T> {
    /// Checks that the loops below stay within the rows, and within buffers of `[queries][width]` and
    /// `[queries][DECODE_TILE]`, if they read `dtype` in steps of `step` numbers. Returns that width, in whole vectors.
    #[inline(always)]
    fn check<S: Simd>(
        &self,
        (dtype, step): (DType, usize),
        queries: usize,
        wide: usize,
        scores: usize,
    ) -> usize {
        let (rows, stride) = (self.rows, self.rows.numbers().next_multiple_of(S::LANES));
        let suits = rows.dtype() == dtype
            && (rows.is_dense() || dtype.is_block())
            && (rows.numbers() >= step || rows.numbers() == 0)
            && rows.numbers().is_multiple_of(step / S::LANES)
            && (1..=DECODE_TILE).contains(&rows.starts().len())
            && queries * stride <= wide
            && queries * DECODE_TILE <= scores;
        if suits { stride } else { fault() }
    }
}

/// The lanes from `first` on.
#[inline(always)]
fn lanes_from<S: Simd>(simd: S, first: isize) -> S::Mask {
    const PLACES: [f32; MAX_LANES] = [1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15., 16.];
    // SAFETY: no back end has more lanes.
    let places = unsafe { simd.load_as(DType::F32, PLACES.as_ptr().cast()) };
    simd.less(simd.splat(S::Real::of_f32(first as f32)), places)
}

/// Zeroes all but these lanes, if there are any.
#[inline(always)]
fn only<S: Simd>(simd: S, lanes: Option<S::Mask>, vector: S::Vector) -> S::Vector {
    match lanes {
        Some(lanes) => simd.select(lanes, vector, simd.zero()),
        None => vector,
    }
}

/// Calls `$body::<S, O, N>` for groups of up to four queries.
macro_rules! in_groups {
    ($queries:expr, $first:ident => $body:ident($($argument:expr),*)) => {{
        let mut $first = 0;
        loop {
            $first += match $queries - $first {
                0 => break,
                1 => $body::<S, O, 1>($($argument),*),
                2 => $body::<S, O, 2>($($argument),*),
                // Five go as three and two, and six as two threes, because fewer wait on loads.
                3 | 5 | 6 | 9 => $body::<S, O, 3>($($argument),*),
                _ => $body::<S, O, 4>($($argument),*),
            };
        }
    }};
}
use in_groups;
