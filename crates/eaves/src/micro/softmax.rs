//! The online softmax (Milakov and Gimelshein, 2018) on a tile of scores, and its derivative.
//!
//! A tile is lines of `width` lanes. In prefill a lane is a query and a line is a key.

use std::marker::PhantomData;
use std::ops::Range;

use super::{DECODE_TILE, Lanes, MAX_STRIP, across, down};
use crate::base::{Real, fault};
use crate::simd::{MAX_LANES, Pairs, Simd, math, opaque};

/// The running maximum and sum of each lane's softmax.
#[derive(Clone, Copy)]
pub(crate) struct OnlineSoftmax<T> {
    pub max: Lanes<T>,
    pub sum: Lanes<T>,
}

impl<T: Real> OnlineSoftmax<T> {
    pub const EMPTY: Self = Self { max: [T::HIDDEN; MAX_STRIP], sum: [T::ZERO; MAX_STRIP] };
}

/// Attention over some of the keys, before it is normalised.
pub(crate) struct State<'s, T> {
    /// `[row][stride]`: the values, weighted by `exp(score - max)`.
    pub weighted: &'s mut [T],
    /// Each row's largest score and its sum of weights, in whole vectors.
    pub max: &'s mut [T],
    pub sum: &'s mut [T],
    pub stride: usize,
}

/// Takes in the first `rows` rows of a state over other keys. One over no keys changes no bit.
#[inline(always)]
pub(crate) fn merge<S: Simd>(
    simd: S,
    into: &mut State<'_, S::Real>,
    other: &State<'_, S::Real>,
    rows: usize,
) {
    simd.align_stack();
    let stride = into.stride;
    across!(lane in rows, {
        let maxima = [simd.get(into.max, lane), simd.get(other.max, lane)];
        let max = simd.max(maxima[0], maxima[1]);
        // Infinite maxima that are equal have no difference.
        let mut gaps = maxima;
        for gap in &mut gaps {
            *gap = simd.select(simd.equal(*gap, max), simd.zero(), simd.sub(*gap, max));
        }
        let [own, theirs] = math::exp_each(simd, S::Real::EXP2, gaps);
        let sum = simd.mul_add(simd.get(into.sum, lane), own, simd.mul(simd.get(other.sum, lane), theirs));
        simd.set(into.max, lane, max);
        simd.set(into.sum, lane, sum);
        let (own, theirs) = (simd.to_array(own), simd.to_array(theirs));
        for ((row, own), theirs) in (lane..rows.min(lane + S::LANES)).zip(own).zip(theirs) {
            let (own, theirs, columns) = (simd.splat(own), simd.splat(theirs), row * stride..(row + 1) * stride);
            let (Some(sums), Some(parts)) = (into.weighted.get_mut(columns.clone()), other.weighted.get(columns)) else { fault() };
            let done = blend::<S, 4>(simd, sums, parts, [own, theirs]);
            let (Some(sums), Some(parts)) = (sums.get_mut(done..), parts.get(done..)) else { fault() };
            blend::<S, 1>(simd, sums, parts, [own, theirs]);
        }
    });
}

/// Weighs two rows together, `N` vectors at a time. Returns how many numbers it took.
#[inline(always)]
fn blend<S: Simd, const N: usize>(
    simd: S,
    sums: &mut [S::Real],
    parts: &[S::Real],
    [own, theirs]: [S::Vector; 2],
) -> usize {
    for (sums, part) in sums.chunks_exact_mut(N * S::LANES).zip(parts.chunks_exact(N * S::LANES)) {
        for at in (0..N).map(|vector| vector * S::LANES) {
            simd.set(sums, at, simd.mul_add(simd.get(sums, at), own, simd.mul(simd.get(part, at), theirs)));
        }
    }
    sums.len() - sums.len() % (N * S::LANES)
}

/// Sets `max` to the largest score of each lane.
#[inline(always)]
pub(crate) fn column_max<S: Simd>(simd: S, scores: &[S::Real], width: usize, max: &mut Lanes<S::Real>) {
    across!(lane in width, {
        let (mut largest, mut at) = ([simd.splat(S::Real::HIDDEN); 4], lane);
        while S::fits(scores, at + 3 * width) {
            for largest in &mut largest {
                // SAFETY: the last of the four lines fits.
                (*largest, at) = (simd.max(unsafe { simd.load(scores.as_ptr().add(at)) }, *largest), at + width);
            }
        }
        let mut largest = simd.max(simd.max(largest[0], largest[1]), simd.max(largest[2], largest[3]));
        down!(rest in scores, from at, by width, {
            largest = simd.max(simd.get(scores, rest), largest);
        });
        simd.set(max, lane, largest);
    });
}

/// What to subtract from scores: their maximum, unless all are hidden, where that would give NaN.
#[inline(always)]
fn shift<S: Simd>(simd: S, max: S::Vector) -> S::Vector {
    simd.select(simd.equal(max, simd.splat(S::Real::HIDDEN)), simd.zero(), max)
}

/// One step of the online softmax: scores become weights, and `max_then_rescale` turns from the tile's
/// maximum into the factor on everything summed before.
#[inline(always)]
pub(crate) fn exponentiate<S: Simd>(
    simd: S,
    scores: &mut [S::Real],
    width: usize,
    state: &mut OnlineSoftmax<S::Real>,
    max_then_rescale: &mut Lanes<S::Real>,
) {
    // SAFETY: floats need no instructions that `simd` does not prove.
    unsafe { exponentiate_as(simd, InPlace, scores, width, state, max_then_rescale) }
}

/// [`exponentiate`] for a product of bf16: each two lines of scores become one of pairs, from the tile's start on.
///
/// # Safety
/// The CPU must have `P`'s instructions.
#[inline(always)]
#[cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    allow(dead_code, reason = "no paired products")
)]
pub(crate) unsafe fn exponentiate_pairs<S: Simd, P: Pairs<S>>(
    simd: S,
    scores: &mut [S::Real],
    width: usize,
    state: &mut OnlineSoftmax<S::Real>,
    max_then_rescale: &mut Lanes<S::Real>,
) {
    if P::INTEGER || width == 0 || !scores.len().is_multiple_of(2 * width) {
        fault();
    }
    // SAFETY: the caller's promise.
    unsafe { exponentiate_as(simd, Paired::<P>(PhantomData), scores, width, state, max_then_rescale) }
}

/// How weights are stored.
pub(super) trait Weights<S: Simd> {
    /// The lines that make one.
    const LINES: usize;

    /// A series for `2^x` that is exact enough for them.
    fn series() -> impl AsRef<[S::Real]>;

    /// # Safety
    /// The CPU must have the instructions, and `to` must have room for what the implementation stores.
    unsafe fn store(&self, simd: S, lines: &[S::Vector], to: *mut S::Real);
}

struct InPlace;

impl<S: Simd> Weights<S> for InPlace {
    const LINES: usize = 1;

    #[inline(always)]
    fn series() -> impl AsRef<[S::Real]> {
        S::Real::EXP2
    }

    #[inline(always)]
    unsafe fn store(&self, simd: S, lines: &[S::Vector], to: *mut S::Real) {
        // SAFETY: the caller's promise.
        unsafe { simd.store(to, lines[0]) }
    }
}

/// Rounded to bf16, two keys' in a lane.
pub(super) struct Paired<P>(pub PhantomData<P>);

impl<S: Simd, P: Pairs<S>> Weights<S> for Paired<P> {
    const LINES: usize = 2;

    /// A minimax fit within 1.1e-4, which is a fortieth of what rounding to bf16 may lose.
    #[inline(always)]
    fn series() -> impl AsRef<[S::Real]> {
        [S::Real::of(0.693_282_9), S::Real::of(0.242_211), S::Real::of(0.055_008_9)]
    }

    #[inline(always)]
    unsafe fn store(&self, simd: S, lines: &[S::Vector], to: *mut S::Real) {
        // SAFETY: the caller's promise.
        unsafe { simd.store(to, P::pair(simd, lines[0], lines[1])) }
    }
}

/// One vector of lanes on its way down a tile.
pub(super) struct Column<S: Simd> {
    max: S::Vector,
    shift: S::Vector,
    sums: [S::Vector; 4],
    /// Where its next scores lie, and where their weights go.
    at: usize,
    to: usize,
}

impl<S: Simd> Column<S> {
    #[inline(always)]
    pub fn start(simd: S, state: &OnlineSoftmax<S::Real>, tile_max: &Lanes<S::Real>, lane: usize) -> Self {
        let max = simd.max(simd.get(tile_max, lane), simd.get(&state.max, lane));
        Self { max, shift: shift(simd, max), sums: [simd.zero(); 4], at: lane, to: lane }
    }

    /// Whether the tile has this many more lines.
    #[inline(always)]
    pub fn has(&self, scores: &[S::Real], width: usize, lines: usize) -> bool {
        S::fits(scores, self.at + (lines - 1) * width)
    }

    /// Turns the next `N` lines into weights.
    ///
    /// # Safety
    /// - The CPU must have `W`'s instructions, and `from` must [have](Self::has) those lines.
    /// - `to` must have room for the weights of all lines so far. It may be `from`.
    #[inline(always)]
    pub unsafe fn weigh<W: Weights<S>, const N: usize>(
        &mut self,
        simd: S,
        weights: &W,
        (from, to): (*const S::Real, *mut S::Real),
        width: usize,
    ) {
        let mut lines = [self.shift; N];
        for line in &mut lines {
            // SAFETY: the caller's promise.
            *line = simd.sub(unsafe { simd.load(from.add(self.at)) }, self.shift);
            self.at += width;
        }
        let lines = math::exp_each(simd, W::series().as_ref(), lines);
        // One long sum of like weights would round the same way at each step. So there are four, which take the keys in
        // turn. Their total is the same whichever is first, so it does not matter where a tile starts.
        for &line in &lines {
            self.sums = [self.sums[1], self.sums[2], self.sums[3], simd.add(self.sums[0], line)];
        }
        for first in (0..N / W::LINES).map(|joined| joined * W::LINES) {
            // SAFETY: the caller's promise, and this line is no further on than those just read.
            unsafe { weights.store(simd, &lines[first..], to.add(self.to)) };
            self.to += width;
        }
    }

    /// Updates the state, and returns the factor on everything summed before.
    #[inline(always)]
    pub fn end(&self, simd: S, state: &mut OnlineSoftmax<S::Real>, lane: usize) -> S::Vector {
        let [a, b, c, d] = self.sums;
        let rescale = math::exp(simd, simd.sub(simd.get(&state.max, lane), self.shift));
        let sum = simd.mul_add(simd.get(&state.sum, lane), rescale, simd.add(simd.add(a, c), simd.add(b, d)));
        simd.set(&mut state.max, lane, self.max);
        simd.set(&mut state.sum, lane, sum);
        rescale
    }
}

/// # Safety
/// The CPU must have `W`'s instructions, and `W` must store one vector at a time.
#[inline(always)]
unsafe fn exponentiate_as<S: Simd, W: Weights<S>>(
    simd: S,
    weights: W,
    scores: &mut [S::Real],
    width: usize,
    state: &mut OnlineSoftmax<S::Real>,
    max_then_rescale: &mut Lanes<S::Real>,
) {
    simd.align_stack();
    across!(lane in width, {
        let mut column = Column::start(simd, state, max_then_rescale, lane);
        macro_rules! steps_of {
            ($lines:literal) => {
                while column.has(scores, width, $lines) {
                    let tile = scores.as_mut_ptr();
                    // SAFETY: the caller's promise, and the lines were just checked.
                    unsafe { column.weigh::<W, $lines>(simd, &weights, (tile, tile), width) };
                }
            };
        }
        if S::ACCUMULATORS >= 24 { steps_of!(8) } else { steps_of!(4) }
        if W::LINES == 2 { steps_of!(2) } else { steps_of!(1) }
        simd.set(max_then_rescale, lane, column.end(simd, state, lane));
    });
}

/// Turns scores into weights, `N` vectors at a time, and adds those to `sums`. Returns how many it took.
#[inline(always)]
fn to_weights<S: Simd, const N: usize>(
    simd: S,
    scores: &mut [S::Real],
    shift: S::Vector,
    sums: &mut S::Vector,
) -> usize {
    let taken = scores.len() - scores.len() % (N * S::LANES);
    for part in scores.chunks_exact_mut(N * S::LANES) {
        let mut vectors = [shift; N];
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = simd.sub(simd.get(part, index * S::LANES), shift);
        }
        for (index, weights) in math::exp_each(simd, S::Real::EXP2, vectors).into_iter().enumerate() {
            simd.set(part, index * S::LANES, weights);
            *sums = simd.add(*sums, weights);
        }
    }
    taken
}

/// Decode's softmax over one tile, in which each query has a row of `DECODE_TILE` scores. It takes the vectors that hold
/// the first `keys`, zeroes the rest, and sets each row's maximum and sum, in whole vectors.
#[inline(always)]
pub(crate) fn exponentiate_rows<S: Simd>(
    simd: S,
    scores: &mut [S::Real],
    keys: usize,
    max: &mut [S::Real],
    sum: &mut [S::Real],
) {
    simd.align_stack();
    // Step by step through all rows, so that their long chains of dependent steps overlap.
    let rows = scores.as_chunks_mut::<DECODE_TILE>().0;
    let (mut sums, used) = ([S::Real::ZERO; MAX_LANES], keys.min(DECODE_TILE).next_multiple_of(S::LANES));
    for (vector, rows) in rows.chunks_mut(S::LANES).enumerate() {
        let lane = vector * S::LANES;
        let mut maxima = [S::Real::HIDDEN; MAX_LANES];
        for (row, max) in rows.iter().zip(&mut maxima) {
            let (row, mut largest, mut at) = (&row[..used.min(DECODE_TILE)], [simd.splat(*max); 2], 0);
            while S::fits(row, at + S::LANES) {
                for largest in &mut largest {
                    (*largest, at) = (simd.max(simd.get(row, at), *largest), at + S::LANES);
                }
            }
            if S::fits(row, at) {
                largest[0] = simd.max(simd.get(row, at), largest[0]);
            }
            *max = simd.largest(simd.max(largest[0], largest[1]));
        }
        for ((row, &max), sum) in rows.iter_mut().zip(&maxima).zip(&mut sums) {
            down!(at in row, from used, by S::LANES, {
                // Seeing the index, the compiler would call `memset`.
                simd.set(row, opaque(at), simd.zero());
            });
            let (row, shift, mut sums) =
                (&mut row[..used.min(DECODE_TILE)], shift(simd, simd.splat(max)), simd.zero());
            let done = match S::LANES == 4 && S::ACCUMULATORS >= 24 {
                // NEON has four pipes to fill, and the registers for it.
                true => to_weights::<S, 8>(simd, row, shift, &mut sums),
                false => to_weights::<S, 4>(simd, row, shift, &mut sums),
            };
            to_weights::<S, 1>(simd, &mut row[done.min(used.min(DECODE_TILE))..], shift, &mut sums);
            *sum = simd.sum(sums);
        }
        simd.set(max, lane, simd.get(&maxima, 0));
        simd.set(sum, lane, simd.get(&sums, 0));
    }
}

/// What backward knows of each query.
pub(crate) struct RowStats<T> {
    pub max: Lanes<T>,
    /// One over the sum of the weights.
    pub inverse: Lanes<T>,
    /// `d_out · out - d_lse`
    pub delta: Lanes<T>,
}

/// Turns scores into probabilities, and the gradient of those into the gradient of the scores, each times its factor.
/// Both are exactly zero for a hidden key.
#[inline(always)]
pub(crate) fn softmax_backward<S: Simd>(
    simd: S,
    scores: &mut [S::Real],
    gradient: &mut [S::Real],
    width: usize,
    rows: &RowStats<S::Real>,
    factors: [S::Real; 2],
) {
    backward_of_lanes(simd, [scores, gradient], (0..width, width), rows, factors);
}

/// [`softmax_backward`] for some whole vectors of the width.
#[inline(always)]
pub(super) fn backward_of_lanes<S: Simd>(
    simd: S,
    [scores, gradient]: [&mut [S::Real]; 2],
    (lanes, width): (Range<usize>, usize),
    rows: &RowStats<S::Real>,
    [probability_factor, slope_factor]: [S::Real; 2],
) {
    simd.align_stack();
    if gradient.len() < scores.len() {
        fault();
    }
    across!(offset in lanes.len(), {
        let lane = lanes.start + offset;
        let shift = shift(simd, simd.get(&rows.max, lane));
        let (inverse, delta) = (simd.get(&rows.inverse, lane), simd.get(&rows.delta, lane));
        let (scaled_inverse, mut at) = (simd.mul(inverse, simd.splat(probability_factor)), lane);
        macro_rules! steps_of {
            ($lines:literal) => {
                while S::fits(scores, at + ($lines - 1) * width) {
                    // SAFETY: the last of the lines fits, and `gradient` is no shorter.
                    unsafe {
                        let mut weights = [shift; $lines];
                        for (line, weight) in weights.iter_mut().enumerate() {
                            *weight = simd.sub(simd.load(scores.as_ptr().add(at + line * width)), shift);
                        }
                        for weight in math::exp_each(simd, S::Real::EXP2, weights) {
                            let (score, gradient) = (scores.as_mut_ptr().add(at), gradient.as_mut_ptr().add(at));
                            let hidden = simd.equal(simd.load(score), simd.splat(S::Real::HIDDEN));
                            let probability = simd.mul(weight, inverse);
                            let slope = simd.mul(probability, simd.sub(simd.load(gradient), delta));
                            let slope = simd.mul(slope, simd.splat(slope_factor));
                            simd.store(score, simd.select(hidden, simd.zero(), simd.mul(weight, scaled_inverse)));
                            simd.store(gradient, simd.select(hidden, simd.zero(), slope));
                            at += width;
                        }
                    }
                }
            };
        }
        steps_of!(4);
        steps_of!(1);
    });
}
