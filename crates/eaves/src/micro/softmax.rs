//! Element-wise steps on a tile of scores, which is lines of `width` lanes.
//!
//! In prefill a lane is a query and a line is a key. In decode the tile is one query's scores, so that
//! keys run along the lanes too; [`Ramp`] describes both.

use super::{DECODE_TILE, Lanes, STRIP};
use crate::real::Real;
use crate::simd::{Simd, math};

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
        let mut largest = simd.splat(S::Real::HIDDEN);
        down!(at in scores, from lane, by width, {
            largest = simd.max(simd.get(scores, at), largest);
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
        let before = simd.get(&running.max, lane);
        let max = simd.max(simd.get(max_then_keep, lane), before);
        let shift = shift(simd, max);
        let keep = math::exp(simd, simd.sub(before, shift));
        let mut sum = simd.zero();
        down!(at in scores, from lane, by width, {
            let weight = math::exp(simd, simd.sub(simd.get(scores, at), shift));
            simd.set(scores, at, weight);
            sum = simd.add(sum, weight);
        });
        let sum = simd.mul_add(simd.get(&running.sum, lane), keep, sum);
        simd.set(&mut running.max, lane, max);
        simd.set(&mut running.sum, lane, sum);
        simd.set(max_then_keep, lane, keep);
    });
}

/// [`exponentiate`] for decode, where each query has a row of `DECODE_TILE` scores.
#[inline(always)]
pub(super) fn exponentiate_rows<S: Simd>(
    simd: S,
    scores: &mut [S::Real],
    running: &mut Running<S::Real>,
    keep: &mut Lanes<S::Real>,
) {
    let rows = scores.as_chunks_mut::<DECODE_TILE>().0;
    for (((row, max), sum), keep) in rows.iter_mut().zip(&mut running.max).zip(&mut running.sum).zip(keep) {
        let before = simd.splat(*max);
        let mut largest = before;
        down!(at in row, from 0, by S::LANES, {
            largest = simd.max(simd.get(row, at), largest);
        });
        *max = math::largest(simd, largest);
        let (shift, mut sums) = (shift(simd, simd.splat(*max)), simd.zero());
        down!(at in row, from 0, by S::LANES, {
            let weight = math::exp(simd, simd.sub(simd.get(row, at), shift));
            simd.set(row, at, weight);
            sums = simd.add(sums, weight);
        });
        *keep = simd.to_array(math::exp(simd, simd.sub(before, shift)))[0];
        *sum = *sum * *keep + simd.sum4([sums; 4])[0];
    }
}

/// Hides the lines outside `first[lane]..end[lane]`.
#[inline(always)]
pub(super) fn hide_outside<S: Simd>(
    simd: S,
    scores: &mut [S::Real],
    width: usize,
    first: &Lanes<S::Real>,
    end: &Lanes<S::Real>,
) {
    let (hidden, one) = (simd.splat(S::Real::HIDDEN), simd.splat(S::Real::ONE));
    across!(lane in width, {
        let (first, end, mut line) = (simd.get(first, lane), simd.get(end, lane), simd.zero());
        down!(at in scores, from lane, by width, {
            let score = simd.select(simd.less(line, end), simd.get(scores, at), hidden);
            simd.set(scores, at, simd.select(simd.less(line, first), hidden, score));
            line = simd.add(line, one);
        });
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
pub(super) fn drop_out<S: Simd>(_: S, weights: &mut [S::Real], width: usize, pattern: &Pattern) {
    across!(lane in width, {
        let mut offset = 0_u32;
        down!(at in weights, from lane, by width, {
            let Some(vector) = weights.get_mut(at..at + S::LANES) else { break };
            for (index, weight) in vector.iter_mut().enumerate() {
                let lane = (lane + index).min(STRIP - 1);
                let mut hash = pattern.key.start[lane].wrapping_add(offset) ^ pattern.words[0][lane];
                hash = hash.wrapping_mul(0x9e37_79b1);
                hash = (hash ^ hash >> 16).wrapping_add(pattern.words[1][lane]).wrapping_mul(0x85eb_ca6b);
                hash = (hash ^ hash >> 15).wrapping_mul(0xc2b2_ae35);
                *weight = if hash < pattern.threshold { S::Real::ZERO } else { *weight };
            }
            offset = offset.wrapping_add(pattern.key.step);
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
