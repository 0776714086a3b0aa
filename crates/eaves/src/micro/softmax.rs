//! Element-wise steps on a tile of scores, which is lines of `width` lanes.
//!
//! In prefill a lane is a query and a line is a key. In decode the tile is one query's scores, so that
//! keys run along the lanes too; [`Ramp`] describes both.

use super::{DECODE_TILE, Lanes, STRIP};
use crate::real::Real;
use crate::simd::{MAX_LANES, Simd, math};

/// Runs `$body` for the first lane of each vector across a tile.
macro_rules! across {
    ($lane:ident in $width:expr, $body:block) => {
        let mut $lane = 0;
        while $lane < $width {
            $body
            $lane += S::LANES;
        }
    };
}

/// Runs `$body` for the index of each vector down one column of a tile.
macro_rules! down {
    ($at:ident in $tile:expr, from $lane:expr, by $width:expr, $body:block) => {
        let mut $at = $lane;
        while S::fits($tile, $at) {
            $body
            $at += $width;
        }
    };
}

pub(super) use {across, down};

/// The running maximum and sum of each lane's softmax.
#[derive(Clone, Copy)]
pub(crate) struct Running<T> {
    pub max: Lanes<T>,
    pub sum: Lanes<T>,
}

impl<T: Real> Running<T> {
    pub const EMPTY: Self = Self { max: [T::HIDDEN; STRIP], sum: [T::ZERO; STRIP] };
}

/// A quantity that is `start[lane] + step * line`.
pub(crate) struct Ramp<T> {
    pub start: Lanes<T>,
    pub step: T,
}

/// Sets `max` to the largest score of each lane.
#[inline(always)]
pub(super) fn column_max<S: Simd>(simd: S, scores: &[S::Real], width: usize, max: &mut Lanes<S::Real>) {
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

/// One step of the online softmax: scores become weights, and `max_then_keep` turns from the tile's
/// maximum into the factor on everything summed before.
#[inline(always)]
pub(super) fn exponentiate<S: Simd>(
    simd: S,
    scores: &mut [S::Real],
    width: usize,
    running: &mut Running<S::Real>,
    max_then_keep: &mut Lanes<S::Real>,
) {
    across!(lane in width, {
        let max = simd.max(simd.get(max_then_keep, lane), simd.get(&running.max, lane));
        let sums = to_weights(simd, scores, lane, width, shift(simd, max));
        simd.set(max_then_keep, lane, advance(simd, running, lane, max, sums));
    });
}

/// Turns one column's scores into weights, and returns their sum.
#[inline(always)]
fn to_weights<S: Simd>(
    simd: S,
    scores: &mut [S::Real],
    lane: usize,
    width: usize,
    shift: S::Vector,
) -> S::Vector {
    let mut sum = simd.zero();
    down!(at in scores, from lane, by width, {
        let weight = math::exp(simd, simd.sub(simd.get(scores, at), shift));
        simd.set(scores, at, weight);
        sum = simd.add(sum, weight);
    });
    sum
}

/// Raises the running maxima of one vector of lanes, adds `sums`, and returns the factor on what came before.
#[inline(always)]
fn advance<S: Simd>(
    simd: S,
    running: &mut Running<S::Real>,
    lane: usize,
    max: S::Vector,
    sums: S::Vector,
) -> S::Vector {
    let keep = math::exp(simd, simd.sub(simd.get(&running.max, lane), shift(simd, max)));
    let sum = simd.mul_add(simd.get(&running.sum, lane), keep, sums);
    simd.set(&mut running.max, lane, max);
    simd.set(&mut running.sum, lane, sum);
    keep
}

/// [`exponentiate`] for decode, where each query has a row of `DECODE_TILE` scores. It takes the
/// vectors that hold the first `keys`.
#[inline(always)]
pub(super) fn exponentiate_rows<S: Simd>(
    simd: S,
    scores: &mut [S::Real],
    keys: usize,
    running: &mut Running<S::Real>,
    keep: &mut Lanes<S::Real>,
) {
    // Step by step through all rows, so that their long chains of dependent steps overlap.
    let rows = scores.as_chunks_mut::<DECODE_TILE>().0;
    let (mut sums, used) = ([S::Real::ZERO; MAX_LANES], keys.min(DECODE_TILE).next_multiple_of(S::LANES));
    for (vector, rows) in rows.chunks_mut(S::LANES).enumerate() {
        let lane = vector * S::LANES;
        let mut maxima = simd.to_array(simd.get(&running.max, lane));
        for (row, max) in rows.iter().zip(&mut maxima) {
            let (row, mut largest) = (&row[..used.min(DECODE_TILE)], simd.splat(*max));
            down!(at in row, from 0, by S::LANES, {
                largest = simd.max(simd.get(row, at), largest);
            });
            *max = simd.largest(largest);
        }
        for ((row, &max), sum) in rows.iter_mut().zip(&maxima).zip(&mut sums) {
            *sum = simd.sum4(
                [to_weights(
                    simd,
                    &mut row[..used.min(DECODE_TILE)],
                    0,
                    S::LANES,
                    shift(simd, simd.splat(max)),
                ); 4],
            )[0];
        }
        simd.set(keep, lane, advance(simd, running, lane, simd.get(&maxima, 0), simd.get(&sums, 0)));
    }
}

/// Hides the lines outside `first[lane]..end[lane]`.
#[inline(always)]
pub(super) fn hide_outside<S: Simd>(
    simd: S,
    scores: &mut [S::Real],
    width: usize,
    first: &Lanes<i32>,
    end: &Lanes<i32>,
) {
    let hidden = simd.splat(S::Real::HIDDEN);
    across!(lane in width, {
        let (mut firsts, mut ends) = ([S::Real::ZERO; MAX_LANES], [S::Real::ZERO; MAX_LANES]);
        let (mut last_first, mut first_end) = (0, i32::from(i16::MAX));
        for index in 0..S::LANES {
            let at = lane.min(STRIP - S::LANES) + index;
            (firsts[index], ends[index]) = (S::Real::of_f32(first[at] as f32), S::Real::of_f32(end[at] as f32));
            (last_first, first_end) = (last_first.max(first[at]), first_end.min(end[at]));
        }
        // The lines in between are visible in every lane.
        for lines in [0..last_first, first_end.max(last_first)..i32::from(i16::MAX)] {
            let (mut line, stop) = (simd.splat(S::Real::of_f32(lines.start as f32)), scores.len().min(lines.end as usize * width));
            let Some(scores) = scores.get_mut(..stop) else { return };
            down!(at in scores, from lane + lines.start as usize * width, by width, {
                let score = simd.select(simd.less(line, simd.get(&ends, 0)), simd.get(scores, at), hidden);
                simd.set(scores, at, simd.select(simd.less(line, simd.get(&firsts, 0)), hidden, score));
                line = simd.add(line, simd.splat(S::Real::ONE));
            });
        }
    });
}

/// Adds a bias. Where it is -inf the score is hidden, even a NaN.
#[inline(always)]
pub(super) fn add_bias<S: Simd>(simd: S, scores: &mut [S::Real], bias: &[S::Real]) {
    down!(at in scores, from 0, by S::LANES, {
        let term = simd.get(bias, at);
        let hidden = simd.equal(term, simd.splat(S::Real::HIDDEN));
        simd.set(scores, at, simd.select(hidden, term, simd.add(simd.get(scores, at), term)));
    });
}

/// `score = cap * tanh(score / cap)`
#[inline(always)]
pub(super) fn soft_cap<S: Simd>(simd: S, scores: &mut [S::Real], cap: S::Real) {
    let inverse = S::Real::ONE / cap;
    down!(at in scores, from 0, by S::LANES, {
        simd.set(scores, at, simd.mul(math::tanh(simd, simd.get(scores, at), inverse), simd.splat(cap)));
    });
}

/// `score -= slope * |distance|`
#[inline(always)]
pub(super) fn alibi<S: Simd>(
    simd: S,
    scores: &mut [S::Real],
    width: usize,
    slopes: &Lanes<S::Real>,
    distance: &Ramp<S::Real>,
) {
    across!(lane in width, {
        let slope = simd.sub(simd.zero(), simd.get(slopes, lane));
        let (start, mut offset) = (simd.get(&distance.start, lane), simd.zero());
        down!(at in scores, from lane, by width, {
            simd.set(scores, at, simd.mul_add(slope, simd.abs(simd.add(start, offset)), simd.get(scores, at)));
            offset = simd.add(offset, simd.splat(distance.step));
        });
    });
}

/// Which weights dropout keeps: a hash of the key's index, keyed by two words for each query.
pub(crate) struct Pattern {
    pub words: [Lanes<u32>; 2],
    pub key: Ramp<u32>,
    /// A weight is dropped where its hash is below this.
    pub threshold: u32,
}

/// Zeroes the dropped weights.
#[inline(always)]
pub(super) fn drop_out<S: Simd>(simd: S, weights: &mut [S::Real], width: usize, pattern: &Pattern) {
    across!(lane in width, {
        let from_lane = |words: &Lanes<u32>| {
            let mut part = [0; MAX_LANES];
            part[..S::LANES].copy_from_slice(&words[lane.min(STRIP - S::LANES)..][..S::LANES]);
            part
        };
        let (mut keys, first, second) = (from_lane(&pattern.key.start), from_lane(&pattern.words[0]), from_lane(&pattern.words[1]));
        down!(at in weights, from lane, by width, {
            let mut kept = [S::Real::ZERO; MAX_LANES];
            for index in 0..S::LANES {
                let mut hash = (keys[index] ^ first[index]).wrapping_mul(0x9e37_79b1);
                hash = (hash ^ hash >> 16).wrapping_add(second[index]).wrapping_mul(0x85eb_ca6b);
                hash = (hash ^ hash >> 15).wrapping_mul(0xc2b2_ae35);
                kept[index] = if hash < pattern.threshold { S::Real::ZERO } else { S::Real::ONE };
                keys[index] = keys[index].wrapping_add(pattern.key.step);
            }
            // A select would become a masked store, which is very slow on Zen.
            simd.set(weights, at, simd.mul(simd.get(weights, at), simd.get(&kept, 0)));
        });
    });
}

/// What backward knows of each query.
pub(crate) struct Finished<T> {
    pub max: Lanes<T>,
    /// One over the sum of the weights.
    pub inverse: Lanes<T>,
    /// `d_out · out - d_lse`
    pub delta: Lanes<T>,
}

/// Turns scores into probabilities, and the gradient of those into the gradient of the scores.
/// Both are exactly zero for a hidden key.
#[inline(always)]
pub(super) fn differentiate<S: Simd>(
    simd: S,
    scores: &mut [S::Real],
    gradient: &mut [S::Real],
    width: usize,
    rows: &Finished<S::Real>,
) {
    across!(lane in width, {
        let shift = shift(simd, simd.get(&rows.max, lane));
        let (inverse, delta) = (simd.get(&rows.inverse, lane), simd.get(&rows.delta, lane));
        down!(at in scores, from lane, by width, {
            let score = simd.get(scores, at);
            let hidden = simd.equal(score, simd.splat(S::Real::HIDDEN));
            let probability = simd.mul(math::exp(simd, simd.sub(score, shift)), inverse);
            let slope = simd.mul(probability, simd.sub(simd.get(gradient, at), delta));
            simd.set(scores, at, simd.select(hidden, simd.zero(), probability));
            simd.set(gradient, at, simd.select(hidden, simd.zero(), slope));
        });
    });
}

/// Carries a gradient back through [`soft_cap`], given its results. Zeros stay zeros.
#[inline(always)]
pub(super) fn uncap<S: Simd>(simd: S, gradient: &mut [S::Real], capped: &[S::Real], cap: S::Real) {
    let (inverse, one) = (simd.splat(S::Real::ONE / cap), simd.splat(S::Real::ONE));
    down!(at in gradient, from 0, by S::LANES, {
        let (outer, tanh) = (simd.get(gradient, at), simd.mul(simd.get(capped, at), inverse));
        let inner = simd.mul(outer, simd.sub(one, simd.mul(tanh, tanh)));
        simd.set(gradient, at, simd.select(simd.equal(outer, simd.zero()), outer, inner));
    });
}
