//! The two products of decode, which read each key and value where it lies, in its stored type.
//!
//! A row's elements fill the lanes, so they are full at any count of queries, and up to four queries share each
//! conversion. The loops over a tile are here; [`Keys`] and [`Values`] supply the innermost steps for one stored type.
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
mod blocks;
pub(crate) mod float;
#[cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    allow(dead_code, reason = "no paired products")
)]
pub(crate) mod paired;

use std::mem::MaybeUninit;

use super::lookahead::{Lookahead, Pace};
use crate::base::{DType, Real, Rows, fault};
use crate::simd::{MAX_LANES, Simd, opaque};

/// Keys in a decode tile, and the stride of its scores.
pub(crate) const DECODE_TILE: usize = 128;
/// The most queries, and keys, in a register tile.
const TOGETHER: usize = 4;
/// The most keys whose sums wait to be added across: three times AVX2's lanes.
const WAITING: usize = 32;
/// The keys of `V' P` from one turn of prefetching to the next.
const PACE_KEYS: usize = 8;

/// A tile's keys or values, which stand for `factor` times what they hold.
pub(crate) struct Stream<'a, T> {
    pub rows: &'a Rows<'a>,
    pub factor: T,
    /// Whether integer products take a block whose scale is not finite as zeros.
    pub finite_only: bool,
}

/// Queries in rows of whole vectors, as the product packed them, and a factor on the scores of each.
pub(crate) struct PackedQueries<'a, T> {
    pub data: &'a [T],
    pub factors: &'a [T],
}

/// `out[query] = out[query] * rescale[query] + sum of weights[query][key] * value`. The rows of `out` are whole
/// vectors, and the weights past the last key are zero. The product may overwrite them.
pub(crate) struct Weighing<'a, T> {
    pub weights: &'a mut [T],
    pub rescale: &'a [T],
    pub out: &'a mut [T],
}

/// One stored type under one product, as keys.
trait Keys<S: Simd> {
    const DTYPE: DType;
    /// The numbers that a lane multiplies at once.
    const PER_LANE: usize;
    /// The numbers in a step of `K Q`.
    const STEP: usize = Self::PER_LANE * S::LANES;

    /// The keys in a tile of `K Q`.
    fn keys(queries: usize) -> usize;

    /// Adds the products of one step, over the `fresh` lanes if those are given.
    ///
    /// # Safety
    /// - The CPU must have the product's instructions.
    /// - A step must be readable at each of `q`, and at the first [`keys`](Self::keys) of `keys`.
    unsafe fn qk_step<const QUERIES: usize>(
        simd: S,
        sums: &mut [[S::Vector; TOGETHER]; QUERIES],
        q: [*const S::Real; QUERIES],
        keys: [*const u8; TOGETHER],
        fresh: Option<S::Mask>,
    );
}

/// The same, as values.
trait Values<S: Simd> {
    const DTYPE: DType;
    /// The fewest vectors across a tile of `V' P`.
    const NARROWEST: usize;

    /// The most vectors across a tile of `V' P`.
    fn widest(queries: usize) -> usize;

    /// Weighs `VECTORS` vectors of all the values, from `sums.column` on.
    ///
    /// # Safety
    /// - The CPU must have the product's instructions.
    /// - `values` must have passed [`Stream::check`], and those vectors must lie within their width. For blocks,
    ///   the column must be a multiple of the tile's numbers or of a block's.
    /// - `sums` must have room for that many queries.
    unsafe fn pv_tile<const QUERIES: usize, const VECTORS: usize>(
        simd: S,
        values: &Stream<'_, S::Real>,
        sums: &Sums<S::Real>,
        ahead: &mut Pace<'_, '_>,
    );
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

    /// The bytes from the start of a row to the element that holds this number.
    #[inline(always)]
    fn offset(&self, dtype: DType, column: usize) -> isize {
        match dtype.is_block() {
            true => (column / dtype.numbers()) as isize * self.rows.step(),
            false => (column * dtype.size()) as isize,
        }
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

/// `scores[query][key] = q[query] · key`. The last key's score fills the rest of its vector.
///
/// # Safety
/// The CPU must have `O`'s instructions.
#[inline(always)]
unsafe fn qk<S: Simd, O: Keys<S>>(
    simd: S,
    keys: &Stream<'_, S::Real>,
    q: &PackedQueries<'_, S::Real>,
    scores: &mut [S::Real],
    ahead: &mut Lookahead<'_>,
) {
    let (queries, ahead) = (q.factors.len(), &mut ahead.pace());
    let stride = keys.check::<S>((O::DTYPE, O::STEP), queries, q.data.len(), scores.len()) / O::PER_LANE;
    let (data, factors, scores) = (q.data.as_ptr(), q.factors.as_ptr(), scores.as_mut_ptr());
    // SAFETY: `check` covered the buffers for all queries.
    unsafe {
        in_groups!(queries, first => qk_group(simd, keys, (data.add(first * stride), stride, factors.add(first)), scores.add(first * DECODE_TILE), ahead));
    }
    ahead.finish();
}

/// [`qk`] for `QUERIES` queries; returns how many.
///
/// # Safety
/// - The CPU must have `O`'s instructions, and `keys` must have passed [`Stream::check`].
/// - `q`, `factors` and `scores` must have room for that many queries.
#[inline(always)]
unsafe fn qk_group<S: Simd, O: Keys<S>, const QUERIES: usize>(
    simd: S,
    keys: &Stream<'_, S::Real>,
    (q, stride, factors): (*const S::Real, usize, *const S::Real),
    scores: *mut S::Real,
    ahead: &mut Pace<'_, '_>,
) -> usize {
    let (starts, width, together) = (keys.rows.starts(), keys.rows.numbers(), O::keys(QUERIES));
    let (last, used) = (starts.len() - 1, starts.len().next_multiple_of(S::LANES));
    // Four keys' sums are half added across at once, beside the next products. Fewer wait as they are.
    let (folded, span) = match together {
        TOGETHER => (TOGETHER, DECODE_TILE),
        3 => (1, 3 * S::LANES),
        _ => (1, S::LANES),
    };
    if span / folded > WAITING {
        fault();
    }
    let mut waiting = MaybeUninit::<[[S::Vector; WAITING]; QUERIES]>::uninit();
    let waiting = waiting.as_mut_ptr().cast::<S::Vector>();
    let whole_steps = q.wrapping_add((width - width % O::STEP) / O::PER_LANE);
    let [once, thrice] = [1, 3].map(|rows| opaque(rows * stride * size_of::<S::Real>()));
    let advance = keys.offset(O::DTYPE, O::STEP);
    let mut first = 0;
    // SAFETY: `check` covered the buffers, and that there are rows, of no step or at least one. Each sum that is added
    // across was written before, because the tiles cover all of `first..end`.
    unsafe {
        while first < used {
            let (end, mut key) = (used.min(first + span), first);
            while key < end {
                let (mut sums, mut rows) = ([[simd.zero(); TOGETHER]; QUERIES], [std::ptr::null(); TOGETHER]);
                if key + together <= starts.len() {
                    rows[..together].copy_from_slice(starts.get_unchecked(key..key + together));
                } else {
                    for k in 0..together {
                        rows[k] = *starts.get_unchecked(last.min(key + k));
                    }
                }
                macro_rules! step {
                    ($q:expr, $at:expr, $fresh:expr) => {{
                        let (mut queries, mut keys) = ([$q; QUERIES], rows);
                        for r in 1..QUERIES {
                            queries[r] = queries[0].byte_add(if r == 3 { thrice } else { r * once });
                        }
                        for k in 0..together {
                            keys[k] = rows[k].offset($at);
                        }
                        O::qk_step(simd, &mut sums, queries, keys, $fresh);
                    }};
                }
                // Hiding what moves keeps the compiler from deriving more pointers than there are registers.
                let (mut query, mut at) = (q, 0);
                while query != whole_steps {
                    step!(query, at, None);
                    if QUERIES > 1 {
                        ahead.advance(simd, QUERIES * together * O::STEP);
                    }
                    query = query.add(O::STEP / O::PER_LANE).map_addr(opaque);
                    at = opaque((at + advance) as usize) as isize;
                }
                if !width.is_multiple_of(O::STEP) {
                    let column = width - O::STEP;
                    let fresh = lanes_from(simd, ((O::STEP - width % O::STEP) / O::PER_LANE) as isize);
                    step!(q.add(column / O::PER_LANE), keys.offset(O::DTYPE, column), Some(fresh));
                }
                for r in 0..QUERIES {
                    let to = waiting.add(r * WAITING + (key - first) / folded);
                    if folded == TOGETHER {
                        to.write(simd.sum_fours(sums[r]));
                    } else {
                        for k in 0..together {
                            to.add(k).write(sums[r][k]);
                        }
                    }
                }
                key += together;
                // A single query has so little to do that it prefetches only here.
                ahead.advance(simd, QUERIES * together * if QUERIES > 1 { width % O::STEP } else { width });
            }
            for r in 0..opaque(QUERIES) {
                let (factor, mut key) = (simd.splat(*factors.add(r) * keys.factor), first);
                while key < end {
                    let from = waiting.add(r * WAITING + (key - first) / folded);
                    let mut fours = [simd.zero(); MAX_LANES / 4];
                    for four in 0..S::LANES / 4 {
                        fours[four] = match folded {
                            TOGETHER => *from.add(four),
                            _ => simd.sum_fours(*from.add(4 * four).cast()),
                        };
                    }
                    let dots = simd.sum_rest(fours);
                    simd.store(scores.add(r * DECODE_TILE + key), simd.mul(dots, factor));
                    key += S::LANES;
                }
            }
            first = end;
        }
    }
    QUERIES
}

/// A group of queries' part of a [`Weighing`], from one column on.
struct Sums<T> {
    weights: *const T,
    rescale: *const T,
    out: *mut T,
    stride: usize,
    column: usize,
    /// How many columns from there the tile before has already added.
    done: usize,
}

impl<T: Real> Sums<T> {
    /// Adds one vector of a query's sums. Only the narrowest tile `may_overlap`.
    ///
    /// # Safety
    /// The query must be of the group, and the vector within the width.
    #[inline(always)]
    unsafe fn add<S: Simd<Real = T>>(
        &self,
        simd: S,
        (query, vector): (usize, usize),
        sum: S::Vector,
        may_overlap: bool,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let at = self.out.add(query * self.stride + self.column + vector * S::LANES);
            let before = simd.load(at);
            let mut after = simd.mul_add(before, simd.splat(*self.rescale.add(query)), sum);
            if may_overlap {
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
unsafe fn pv<S: Simd, O: Values<S>>(
    simd: S,
    values: &Stream<'_, S::Real>,
    Weighing { weights, rescale, out }: &mut Weighing<'_, S::Real>,
    per_query: usize,
    ahead: &mut Lookahead<'_>,
) {
    let (stride, ahead) = (
        values.check::<S>((O::DTYPE, O::NARROWEST * S::LANES), rescale.len(), out.len(), weights.len()),
        &mut ahead.pace(),
    );
    let (weights, out) = (weights.as_ptr(), out.as_mut_ptr());
    // SAFETY: `check` covered the buffers for all queries.
    unsafe {
        in_groups!(rescale.len(), first => pv_group(simd, values, Sums {
            weights: weights.add(first * per_query),
            rescale: rescale.as_ptr().add(first),
            out: out.add(first * stride),
            stride,
            column: 0,
            done: 0,
        }, ahead));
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
            // found room for, and which was just moved back to fit. Blocks fill whole tiles.
            unsafe { O::pv_tile::<QUERIES, $vectors>(simd, values, &sums, ahead) };
            $vectors * S::LANES
        }};
    }
    while sums.column < width {
        let taken = match (width - sums.column) / S::LANES {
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
