//! Element-wise operations on a tile of scores, which is lines of `width` lanes.
//!
//! In prefill a lane is a query and a line is a key. In decode the tile is one query's scores, so that
//! keys run along the lanes too; [`Ramp`] describes both.

use super::{Lanes, MAX_STRIP, across, down};
use crate::base::{DType, Real, fault};
use crate::simd::{MAX_LANES, Simd, math};

/// A quantity that is `start[lane] + step * line`.
pub(crate) struct Ramp<T> {
    pub start: Lanes<T>,
    pub step: T,
}

/// Hides the lines outside `first[lane]..end[lane]`.
#[inline(always)]
pub(crate) fn hide_outside<S: Simd>(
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
            let at = lane.min(MAX_STRIP - S::LANES) + index;
            (firsts[index], ends[index]) = (S::Real::of_f32(first[at] as f32), S::Real::of_f32(end[at] as f32));
            (last_first, first_end) = (last_first.max(first[at]), first_end.min(end[at]));
        }
        // The lines in between are visible in every lane.
        for lines in [0..last_first, first_end.max(last_first)..i32::from(i16::MAX)] {
            let (mut line, stop) = (simd.splat(S::Real::of_f32(lines.start as f32)), scores.len().min(lines.end as usize * width));
            let Some(scores) = scores.get_mut(..stop) else { fault() };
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
pub(crate) fn add_bias<S: Simd>(simd: S, scores: &mut [S::Real], bias: &[S::Real]) {
    down!(at in scores, from 0, by S::LANES, {
        let term = simd.get(bias, at);
        let hidden = simd.equal(term, simd.splat(S::Real::HIDDEN));
        simd.set(scores, at, simd.select(hidden, term, simd.add(simd.get(scores, at), term)));
    });
}

/// Hides the scores that are not visible, even a NaN.
#[inline(always)]
pub(crate) fn hide_unless<S: Simd>(simd: S, scores: &mut [S::Real], visible: &[bool]) {
    if visible.len() < scores.len() {
        fault();
    }
    down!(at in scores, from 0, by S::LANES, {
        // SAFETY: a vector fits in `scores`, and `visible` is no shorter.
        let term = unsafe { simd.load_as(DType::Bool, visible.as_ptr().add(at).cast()) };
        simd.set(scores, at, simd.select(simd.equal(term, simd.zero()), simd.get(scores, at), term));
    });
}

/// `score = cap * tanh(score / cap)`
#[inline(always)]
pub(crate) fn softcap<S: Simd>(simd: S, scores: &mut [S::Real], cap: S::Real) {
    let inverse = S::Real::ONE / cap;
    down!(at in scores, from 0, by S::LANES, {
        simd.set(scores, at, simd.mul(math::tanh(simd, simd.get(scores, at), inverse), simd.splat(cap)));
    });
}

/// Carries a gradient back through [`softcap`], given its results. Zeros stay zeros.
#[inline(always)]
pub(crate) fn softcap_backward<S: Simd>(simd: S, gradient: &mut [S::Real], capped: &[S::Real], cap: S::Real) {
    let (inverse, one) = (simd.splat(S::Real::ONE / cap), simd.splat(S::Real::ONE));
    down!(at in gradient, from 0, by S::LANES, {
        let (outer, tanh) = (simd.get(gradient, at), simd.mul(simd.get(capped, at), inverse));
        let inner = simd.mul(outer, simd.sub(one, simd.mul(tanh, tanh)));
        simd.set(gradient, at, simd.select(simd.equal(outer, simd.zero()), outer, inner));
    });
}

/// `score -= slope * |distance|`
#[inline(always)]
pub(crate) fn alibi<S: Simd>(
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
pub(crate) struct DropoutPattern {
    pub words: [Lanes<u32>; 2],
    pub key: Ramp<u32>,
    /// A weight is dropped where its hash is below this.
    pub threshold: u32,
}

/// Zeroes the dropped weights.
#[inline(always)]
pub(crate) fn dropout<S: Simd>(simd: S, weights: &mut [S::Real], width: usize, pattern: &DropoutPattern) {
    across!(lane in width, {
        let from_lane = |words: &Lanes<u32>| {
            let mut part = [0; MAX_LANES];
            part[..S::LANES].copy_from_slice(&words[lane.min(MAX_STRIP - S::LANES)..][..S::LANES]);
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
