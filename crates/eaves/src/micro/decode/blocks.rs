//! Decode's integer products on blocks.
//!
//! Each block has its own scale. With a key's elements in the lanes, every query would apply it to every lane. So
//! for `K Q`, the codes are transposed first, which puts keys in the lanes and leaves nothing to add across. For
//! `V' P`, the scales go into the weights before those are quantised. A block's minimum adds one term to each product,
//! since it is the same for all of its numbers.
//!
//! Only the loops that unpack are compiled for each format, which keeps the library small.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::paired::{WEIGHT_PAIRS, weigh_pairs};
use super::scales::{BlockSums, add_minimums, checked, copy_half, gather_halves, load_finite, minimum_of};
use super::unpack::{self, Across};
use super::{DECODE_TILE, PACE_KEYS, PackedQueries, Stream, Sums, Values, Weighing, in_groups};
use crate::base::block::{BLOCK, BlockFormat, with_block_format};
use crate::base::{DType, Real, fault};
use crate::micro::lookahead::{Lookahead, Pace};
use crate::micro::pairs::{INT16_LIMIT, SMALLEST_SCALED};
use crate::simd::{Integers, MAX_LANES, Pairs, Simd, opaque};

const BLOCK_PAIRS: usize = BLOCK / 2;

/// No vector of it straddles two cache lines.
#[repr(align(64))]
struct Aligned<T>(T);

/// One block of each of a few vectors of keys.
struct Transposed<S: Simd> {
    /// Of each four codes, the first and third make a pair, and then the second and fourth.
    pairs: [[S::Vector; 4]; BLOCK_PAIRS],
    scales: [u16; 4 * MAX_LANES],
}

/// [`super::qk`] for blocks. The queries' numbers must be paired as in [`Transposed`].
///
/// # Safety
/// The CPU must have `O`'s instructions.
#[inline(always)]
pub(crate) unsafe fn qk<S: Simd, O: Integers<S>>(
    simd: S,
    keys: &Stream<'_, S::Real>,
    q: &PackedQueries<'_, S::Real>,
    scores: &mut [S::Real],
    ahead: &mut Lookahead<'_>,
) {
    let dtype = keys.rows.dtype();
    let (queries, ahead, span) = (q.factors.len(), &mut ahead.pace(), O::TILE_VECTORS * S::LANES);
    let stride = keys.check::<S>((checked(dtype), BLOCK), queries, q.data.len(), scores.len()) / 2;
    let (starts, scores) = (keys.rows.starts(), scores.as_mut_ptr());
    let mut block = MaybeUninit::<Transposed<S>>::uninit();
    let mut last_rows = MaybeUninit::<[*const u8; 4 * MAX_LANES]>::uninit();
    let (block, last_rows, mut key) = (block.as_mut_ptr(), last_rows.as_mut_ptr().cast::<*const u8>(), 0);
    // SAFETY: `check` covered the buffers, whose rows of scores are whole spans, and there is a row for each lane.
    unsafe {
        while key < starts.len() {
            let mut rows = starts.as_ptr().add(key);
            if key + span > starts.len() {
                for lane in 0..opaque(span) {
                    last_rows.add(lane).write(*starts.get_unchecked((key + lane).min(starts.len() - 1)));
                }
                rows = last_rows;
            }
            if S::UNROLL > 1 && (1..=2).contains(&queries) {
                for v in (0..opaque(O::TILE_VECTORS)).map(|vector| vector * S::LANES) {
                    let (rows, to) = (rows.add(v), scores.add(key + v));
                    with_block_format!(dtype, |B| match queries {
                        1 => qk_in_registers::<S, O, B, 1>(simd, (keys, rows), (q, stride), to, ahead),
                        _ => qk_in_registers::<S, O, B, 2>(simd, (keys, rows), (q, stride), to, ahead),
                    }, _ => fault());
                }
                key += span;
                continue;
            }
            macro_rules! update {
                (|$r:ident, $score:ident| $new:expr) => {
                    for $r in 0..queries {
                        for v in 0..O::TILE_VECTORS {
                            let $score = scores.add($r * DECODE_TILE + key + v * S::LANES);
                            simd.store($score, $new);
                        }
                    }
                };
            }
            update!(|r, score| simd.zero());
            for index in 0..keys.rows.width() {
                for v in 0..opaque(O::TILE_VECTORS) {
                    let from = (rows.add(v * S::LANES), index as isize * keys.rows.step());
                    with_block_format!(dtype, |B| transpose::<S, O, B>(simd, from, block, v), _ => fault());
                    ahead.advance(simd, queries * S::LANES * BLOCK);
                }
                let q = q.data.as_ptr().add(index * BLOCK_PAIRS);
                in_groups!(queries, first => add_products(simd, block, (q.add(first * stride), stride), scores.add(first * DECODE_TILE + key)));
            }
            update!(
                |r, score| simd.mul(simd.load(score), simd.splat(*q.factors.get_unchecked(r) * keys.factor))
            );
            key += span;
        }
        if let Some(field) = minimum_of(dtype) {
            add_minimums::<S, Codes<O>>(simd, (keys, field), (q, stride), scores);
        }
    }
    ahead.finish();
}

/// See [`Weighing`].
///
/// # Safety
/// The CPU must have `P`'s instructions.
#[inline(always)]
pub(crate) unsafe fn pv<S: Simd, P: Integers<S>>(
    simd: S,
    values: &Stream<'_, S::Real>,
    weighing: &mut Weighing<'_, S::Real>,
    ahead: &mut Lookahead<'_>,
) {
    // SAFETY: the caller's promise.
    unsafe { super::pv::<S, Codes<P>>(simd, values, weighing, DECODE_TILE, ahead) }
}

/// Where the `part`th codes that are split from a block's `four`th four bytes lie among its pairs.
#[inline(always)]
fn pair_of(four: usize, part: usize) -> usize {
    2 * four + part % 2 + part / 2 * (BLOCK_PAIRS / 2)
}

/// One vector of [`qk`]'s scores, for so few queries that the transposing is most of the work. Multiplying them as they are
/// transposed keeps the shuffling and the multiplying units busy at once. The bits are the same.
///
/// # Safety
/// - The CPU must have `P`'s instructions, and `keys` must have passed [`Stream::check`].
/// - There must be `LANES` of its `rows`, `QUERIES` queries, and room for that vector in each row of `scores`.
#[inline(always)]
unsafe fn qk_in_registers<S: Simd, P: Integers<S>, B: BlockFormat, const QUERIES: usize>(
    simd: S,
    (keys, rows): (&Stream<'_, S::Real>, *const *const u8),
    (q, stride): (&PackedQueries<'_, S::Real>, usize),
    scores: *mut S::Real,
    ahead: &mut Pace<'_, '_>,
) {
    let (mut dots, mut scales) = ([simd.zero(); QUERIES], [0_u16; MAX_LANES]);
    let (halves, parts) = if B::LAYOUT.nibbles.is_some() { (1, 4) } else { (2, 2) };
    // SAFETY: the caller's promise; each half is 16 bytes of a block's codes.
    unsafe {
        for index in 0..keys.rows.width() {
            let (at, mut sums) = (index as isize * keys.rows.step(), [simd.zero(); QUERIES]);
            for lane in 0..S::LANES {
                copy_half((*rows.add(lane)).offset(at), scales.as_mut_ptr().add(lane));
            }
            let across = Across::new::<P, B>(simd, rows, at);
            for half in 0..opaque(halves) {
                let q = q.data.as_ptr().add(index * BLOCK_PAIRS + pair_of(4 * half, 0));
                let at = at + (B::LAYOUT.codes + 16 * half) as isize;
                let columns = simd.columns(|lane| (*rows.add(lane)).offset(at).cast());
                for four in 0..4 {
                    let codes = across.pairs::<P, B>(simd, columns[four], four);
                    for part in 0..parts {
                        for r in 0..QUERIES {
                            let query = simd.splat_factor(*q.add(r * stride + pair_of(four, part)));
                            sums[r] = P::accumulate(simd, query, codes[part], sums[r]);
                        }
                    }
                }
                ahead.advance(simd, QUERIES * S::LANES * BLOCK / halves);
            }
            let scales = simd.load_as(DType::F16, scales.as_ptr().cast());
            for r in 0..QUERIES {
                dots[r] = simd.mul_add(P::total(simd, sums[r]), scales, dots[r]);
            }
        }
        for r in 0..QUERIES {
            let factor = simd.splat(*q.factors.get_unchecked(r) * keys.factor);
            simd.store(scores.add(r * DECODE_TILE), simd.mul(dots[r], factor));
        }
    }
}

/// Fills one vector of `to` from the blocks `at` bytes into `LANES` rows.
///
/// # Safety
/// Those blocks must be readable, and `to` writable. The vector must be one of its four.
#[inline(always)]
unsafe fn transpose<S: Simd, P: Integers<S>, B: BlockFormat>(
    simd: S,
    (rows, at): (*const *const u8, isize),
    to: *mut Transposed<S>,
    vector: usize,
) {
    // SAFETY: the caller's promise; each arm reads just the blocks' codes.
    unsafe {
        let pairs = (&raw mut (*to).pairs).cast::<S::Vector>().add(vector);
        let scales = (&raw mut (*to).scales).cast::<u16>().add(vector * S::LANES);
        // Gathering the scales here loads each row's address only once.
        let codes_of = |lane: usize| {
            let block = (*rows.add(lane)).offset(at);
            copy_half(block, scales.add(lane));
            block.add(B::LAYOUT.codes).cast::<S::Real>()
        };
        let across = Across::new::<P, B>(simd, rows, at);
        if B::LAYOUT.nibbles.is_none() {
            for (four, &bytes) in simd.eight_columns(codes_of).as_flattened().iter().enumerate() {
                let codes = across.pairs::<P, B>(simd, bytes, four);
                for part in 0..2 {
                    pairs.add(4 * pair_of(four, part)).write(codes[part]);
                }
            }
        } else {
            for (four, bytes) in simd.columns(codes_of).into_iter().enumerate() {
                let codes = across.pairs::<P, B>(simd, bytes, four);
                for part in 0..4 {
                    pairs.add(4 * pair_of(four, part)).write(codes[part]);
                }
            }
        }
    }
}

/// Adds one block's products with `QUERIES` queries to their scores; returns how many.
///
/// # Safety
/// - The CPU must have `P`'s instructions.
/// - `keys` must be filled for a tile's vectors. For each query, `q` must have a block and `scores` those vectors.
#[inline(always)]
unsafe fn add_products<S: Simd, P: Pairs<S>, const QUERIES: usize>(
    simd: S,
    keys: *const Transposed<S>,
    (q, stride): (*const S::Real, usize),
    scores: *mut S::Real,
) -> usize {
    let mut sums = [[simd.zero(); 4]; QUERIES];
    // SAFETY: the caller's promise. The sums stay within 32 bits: there are 2^5 codes of 8 bits.
    unsafe {
        let (pairs, scales) =
            ((&raw const (*keys).pairs).cast::<S::Vector>(), (&raw const (*keys).scales).cast::<u16>());
        for four in 0..opaque(BLOCK_PAIRS / 4) {
            for pair in (0..4).map(|pair| 4 * four + pair) {
                for r in 0..QUERIES {
                    let query = simd.splat_factor(*q.add(r * stride + pair));
                    for v in 0..P::TILE_VECTORS {
                        sums[r][v] = P::accumulate(simd, query, *pairs.add(4 * pair + v), sums[r][v]);
                    }
                }
            }
        }
        for v in 0..P::TILE_VECTORS {
            let scales = simd.load_as(DType::F16, scales.add(v * S::LANES).cast());
            for r in 0..QUERIES {
                let to = scores.add(r * DECODE_TILE + v * S::LANES);
                simd.store(to, simd.mul_add(P::total(simd, sums[r][v]), scales, simd.load(to)));
            }
        }
    }
    QUERIES
}

/// Blocks under a product of pairs.
struct Codes<P>(PhantomData<P>);

impl<S: Simd, P: Integers<S>> BlockSums<S> for Codes<P> {
    #[inline(always)]
    unsafe fn sum_of_block(simd: S, integers: *const S::Real) -> S::Real {
        let (ones, mut sums) = (P::splat(simd, [1; 2]), simd.zero());
        // SAFETY: the caller's promise.
        unsafe {
            for vector in 0..BLOCK_PAIRS / S::LANES {
                sums = P::mul_add(simd, ones, simd.load(integers.add(vector * S::LANES)), sums);
            }
            simd.sum(P::total(simd, sums))
        }
    }
}

impl<S: Simd, P: Integers<S>> Values<S> for Codes<P> {
    const NARROWEST: usize = BLOCK / S::LANES;

    #[inline(always)]
    fn reads(stored: DType) -> DType {
        checked(stored)
    }

    #[inline(always)]
    fn widest(_: usize) -> usize {
        BLOCK / S::LANES
    }

    #[inline(always)]
    unsafe fn pv_tile<const QUERIES: usize, const VECTORS: usize>(
        simd: S,
        values: &Stream<'_, S::Real>,
        to: &Sums<S::Real>,
        ahead: &mut Pace<'_, '_>,
    ) {
        let (dtype, at) = (values.rows.dtype(), (to.column / BLOCK) as isize * values.rows.step());
        let mut weights = MaybeUninit::<Aligned<[[S::Real; WEIGHT_PAIRS]; QUERIES]>>::uninit();
        let weights = weights.as_mut_ptr().cast::<S::Real>();
        // SAFETY: the caller's promise. The sums stay within 32 bits: a tile has 2^7 keys, with codes of 8 bits.
        unsafe {
            let steps = quantise_weights::<S, P, QUERIES>(simd, values, at, to.weights, weights);
            let terms = match minimum_of(dtype) {
                Some(field) => weigh_minimums::<S, QUERIES>(simd, values, at + field as isize, to.weights),
                // Adding this zero changes no bit.
                None => [-S::Real::ZERO; QUERIES],
            };
            for first in (0..VECTORS / 2).map(|part| 2 * part) {
                macro_rules! weigh {
                    ($format:ty, $first:expr) => {
                        weigh_pairs!(simd, values, weights, 2, ahead, |row, part| {
                            unpack::along::<S, P, $format>(
                                simd,
                                row.offset(at),
                                ($first + 2 * part) * S::LANES,
                            )
                        })
                    };
                }
                // Each half of a byte gets a loop of its own, or the compiler would leave the branch inside.
                let sums = with_block_format!(dtype, |B| match first {
                    _ if B::LAYOUT.nibbles.is_none() || VECTORS != 4 => weigh!(B, first),
                    0 => weigh!(B, 0),
                    _ => weigh!(B, 2),
                }, _ => fault());
                for r in 0..QUERIES {
                    for v in 0..2 {
                        let sum = simd.mul_add(sums[r][v], simd.splat(steps[r]), simd.splat(terms[r]));
                        to.add(simd, (r, first + v), sum, false);
                    }
                }
            }
        }
    }
}

/// Each query's weighted sum of the minimums `at` bytes into the rows, which is NaN if one is not finite.
///
/// # Safety
/// Those must be readable, in at most [`DECODE_TILE`] rows. `weights` must have that many for each query.
#[inline(always)]
unsafe fn weigh_minimums<S: Simd, const QUERIES: usize>(
    simd: S,
    values: &Stream<'_, S::Real>,
    at: isize,
    weights: *const S::Real,
) -> [S::Real; QUERIES] {
    let (starts, mut halves) = (values.rows.starts(), [0_u16; DECODE_TILE]);
    let (mut sums, mut residue) = ([simd.zero(); QUERIES], simd.zero());
    // SAFETY: the caller's promise.
    unsafe {
        gather_halves(starts, at, &mut halves);
        for key in (0..starts.len().div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
            let minimums = load_finite(simd, halves.as_ptr().add(key), &mut residue);
            for r in 0..QUERIES {
                sums[r] = simd.mul_add(simd.load(weights.add(r * DECODE_TILE + key)), minimums, sums[r]);
            }
        }
    }
    let factor = values.factor + if values.finite_only { S::Real::ZERO } else { simd.sum(residue) };
    let mut terms = [factor; QUERIES];
    for r in 0..QUERIES {
        terms[r] = simd.sum(sums[r]) * factor;
    }
    terms
}

/// Turns each query's weights, times the scales of the blocks `at` bytes into the rows, into pairs of integers.
/// Returns the size of one step of each, which is NaN if a scale is not finite.
///
/// # Safety
/// - The CPU must have `P`'s instructions, and those blocks must be readable.
/// - There must be at most [`DECODE_TILE`] rows. `weights` must have that many for each query, and `to` half.
#[inline(always)]
unsafe fn quantise_weights<S: Simd, P: Pairs<S>, const QUERIES: usize>(
    simd: S,
    values: &Stream<'_, S::Real>,
    at: isize,
    weights: *const S::Real,
    to: *mut S::Real,
) -> [S::Real; QUERIES] {
    let (starts, mut halves) = (values.rows.starts(), [0_u16; DECODE_TILE]);
    let mut scaled = MaybeUninit::<Aligned<[[S::Real; DECODE_TILE]; QUERIES]>>::uninit();
    let (scaled, used) = (scaled.as_mut_ptr().cast::<S::Real>(), starts.len().next_multiple_of(2 * S::LANES));
    let (mut peaks, mut residue) = ([simd.splat(S::Real::of(SMALLEST_SCALED)); QUERIES], simd.zero());
    // SAFETY: the caller's promise; the scale comes first in a block. `scaled` is read only where it was written.
    unsafe {
        gather_halves(starts, at, &mut halves);
        for key in (0..used / S::LANES).map(|vector| vector * S::LANES) {
            let scales = load_finite(simd, halves.as_ptr().add(key), &mut residue);
            for r in 0..QUERIES {
                let weight = simd.mul(simd.load(weights.add(r * DECODE_TILE + key)), scales);
                peaks[r] = simd.max(simd.abs(weight), peaks[r]);
                simd.store(scaled.add(r * DECODE_TILE + key), weight);
            }
        }
        let factor = values.factor + if values.finite_only { S::Real::ZERO } else { simd.sum(residue) };
        let (mut steps, mut inverses) = ([S::Real::ZERO; QUERIES], peaks);
        for r in 0..QUERIES {
            let peak = simd.largest(peaks[r]);
            inverses[r] = simd.splat(S::Real::of(INT16_LIMIT) / peak);
            steps[r] = peak * S::Real::of(1.0 / INT16_LIMIT) * factor;
        }
        for pair in (0..used / (2 * S::LANES)).map(|vector| vector * S::LANES) {
            for r in 0..QUERIES {
                let from = scaled.add(r * DECODE_TILE + 2 * pair);
                let (low, high) = (simd.load(from), simd.load(from.add(S::LANES)));
                let pairs = P::round(simd, simd.mul(low, inverses[r]), simd.mul(high, inverses[r]));
                simd.store(to.add(r * WEIGHT_PAIRS + pair), pairs);
            }
        }
        steps
    }
}
