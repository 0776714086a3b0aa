//! Preparing operands for paired 16-bit products: quantising, and packing two numbers in a lane.

use super::{Lanes, across, down};
use crate::base::{Real, Rows, fault};
use crate::simd::{Pairs, Simd};

/// The largest integer that a value is scaled to. It shares 31 bits with the sum of a tile's weights.
const VALUE_LIMIT: f64 = 16383.0;
/// Leaves room for rounding half a step up on each of a tile's keys.
const WEIGHT_SUM_LIMIT: f64 = 130_900.0;
pub(super) const INT16_LIMIT: f64 = 32766.0;
/// Magnitudes below this are scaled as if they were this, so that factors stay finite.
pub(super) const SMALLEST_SCALED: f64 = 1e-30;

/// Which numbers to pair: `from[line * stride + lane]` with the one `apart` further on.
#[derive(Clone, Copy)]
pub(crate) struct Pairing<'a, T> {
    pub from: &'a [T],
    pub stride: usize,
    pub apart: usize,
    /// A factor for each half of each line, and one for each lane.
    pub scales: Option<(&'a [T], &'a Lanes<T>)>,
}

/// Fills `to`, in lines of `width`.
///
/// # Safety
/// The CPU must have `P`'s instructions.
#[inline(always)]
pub(crate) unsafe fn pack_pairs<S: Simd, P: Pairs<S>>(
    simd: S,
    pairing: &Pairing<'_, S::Real>,
    to: &mut [S::Real],
    width: usize,
) {
    let &Pairing { from, stride, apart, scales } = pairing;
    for lane in (0..width / S::LANES).map(|vector| vector * S::LANES) {
        let mut source = lane;
        if let Some((halves, lanes)) = scales {
            let (scale, mut at) = (simd.get(lanes, lane), lane);
            for &[first, second] in halves.as_chunks::<2>().0 {
                let low = simd.mul(simd.mul(simd.get(from, source), simd.splat(first)), scale);
                let high = simd.mul(simd.mul(simd.get(from, source + apart), simd.splat(second)), scale);
                // SAFETY: the caller's promise.
                simd.set(to, at, unsafe { P::pair(simd, low, high) });
                (source, at) = (source + stride, at + width);
            }
        } else {
            down!(at in to, from lane, by width, {
                // SAFETY: the caller's promise.
                simd.set(to, at, unsafe { P::pair(simd, simd.get(from, source), simd.get(from, source + apart)) });
                source += stride;
            });
        }
    }
}

/// Fills `to` with lines of whole vectors, each from two dense rows of 16-bit numbers, which must fill a vector. There
/// are `lead` rows of zeros before the first, and more after the last.
#[inline(always)]
pub(crate) fn pair_rows<S: Simd, P: Pairs<S>>(simd: S, rows: &Rows<'_>, lead: usize, to: &mut [S::Real]) {
    let (width, stride) = (rows.width(), rows.width().next_multiple_of(S::LANES));
    if !rows.is_dense() || rows.dtype().size() != 2 || size_of::<S::Real>() != 4 || width < 2 * S::LANES {
        fault();
    }
    for index in 0.. {
        let Some(line) = to.get_mut(index * stride..(index + 1) * stride) else { return };
        let (starts, mut next) =
            ([0, 1].map(|half| rows.starts().get((2 * index + half).wrapping_sub(lead))), 0);
        if width < stride {
            simd.set(line, stride - S::LANES, simd.zero());
        }
        while next < width {
            // The last vector may overlap the one before.
            let (first, mut halves) = (next.min(width - 2 * S::LANES), [simd.zero(); 2]);
            for (half, start) in halves.iter_mut().zip(starts) {
                if let Some(start) = start {
                    // SAFETY: `Rows` holds readable rows, and the vector ends within this one.
                    *half = unsafe { simd.load(start.add(2 * first).cast()) };
                }
            }
            let [low, high] = P::interleave(simd, halves[0], halves[1]);
            let [low, high] = P::in_order(simd, low, high);
            simd.set(line, first, low);
            simd.set(line, first + S::LANES, high);
            next += 2 * S::LANES;
        }
    }
}

/// Rounds whole vectors of numbers to 16 bits each, which then fill the first half of `data` in the same order.
///
/// # Safety
/// The CPU must have `P`'s instructions.
#[inline(always)]
pub(crate) unsafe fn round_in_place<S: Simd, P: Pairs<S>>(simd: S, data: &mut [S::Real]) {
    down!(at in data, from 0, by 2 * S::LANES, {
        let high = if S::fits(data, at + S::LANES) { simd.get(data, at + S::LANES) } else { simd.zero() };
        // SAFETY: the caller's promise.
        simd.set(data, at / 2, unsafe { P::round(simd, simd.get(data, at), high) });
    });
}

/// Scales each row to the range of 16-bit integers, and records the size of one step: NaN for a row
/// that cannot be represented. With `for_dot`, the product of any two such rows fits in 32 bits.
#[inline(always)]
pub(crate) fn quantise_rows<S: Simd>(
    simd: S,
    rows: &mut [S::Real],
    stride: usize,
    for_dot: bool,
    steps: &mut [S::Real],
) {
    let of = S::Real::of;
    // The square root of 2^31, less what rounding can add to a row's length.
    let norm_limit = of(46339.0) - of(stride as f64).sqrt() * of(0.5);
    // Each pass goes through all rows, so that their long chains of dependent steps overlap.
    macro_rules! for_rows {
        (|$row:ident, $step:ident| $body:block) => {
            for (index, $step) in steps.iter_mut().enumerate() {
                let Some($row) = rows.get_mut(index * stride..(index + 1) * stride) else { fault() };
                $body
            }
        };
    }
    for_rows!(|row, inverse| {
        let mut peaks = simd.splat(of(SMALLEST_SCALED));
        down!(at in row, from 0, by S::LANES, {
            peaks = simd.max(simd.abs(simd.get(row, at)), peaks);
        });
        *inverse = S::Real::ONE / simd.largest(peaks);
    });
    for_rows!(|row, factor| {
        let (inverse, mut squares) = (*factor, simd.zero());
        down!(at in row, from 0, by S::LANES, {
            let unit = simd.mul(simd.get(row, at), simd.splat(inverse));
            squares = simd.add(simd.mul(unit, unit), squares);
        });
        let squares = simd.sum(squares);
        let limit =
            if for_dot { -(-of(INT16_LIMIT)).max(-norm_limit / squares.sqrt()) } else { of(VALUE_LIMIT) };
        let usable = inverse < S::Real::ONE / of(SMALLEST_SCALED) || squares == S::Real::ZERO || !for_dot;
        // Adding `squares * 0` passes on a NaN or an infinity in the row.
        *factor = if usable { limit * inverse + squares * S::Real::ZERO } else { of(f64::NAN) };
    });
    for_rows!(|row, step| {
        let factor = *step;
        down!(at in row, from 0, by S::LANES, {
            simd.set(row, at, simd.mul(simd.get(row, at), simd.splat(factor)));
        });
        *step = if factor > S::Real::ZERO { S::Real::ONE / factor } else { of(f64::NAN) };
    });
}

/// For weights times their value's step: the factor that scales each lane to integers whose products
/// with the values sum within 32 bits, and its inverse.
#[inline(always)]
pub(crate) fn weight_scales<S: Simd>(
    simd: S,
    weights: &[S::Real],
    width: usize,
    value_steps: &[S::Real],
    factors: &mut [Lanes<S::Real>; 2],
) {
    across!(lane in width, {
        let (mut peak, mut sum, mut at) = (simd.splat(S::Real::of(SMALLEST_SCALED)), simd.zero(), lane);
        for &step in value_steps {
            let weight = simd.mul(simd.get(weights, at), simd.splat(step));
            (peak, sum, at) = (simd.max(weight, peak), simd.add(sum, weight), at + width);
        }
        let by_peak = simd.mul(peak, simd.splat(S::Real::of(1.0 / INT16_LIMIT)));
        let step = simd.max(by_peak, simd.mul(sum, simd.splat(S::Real::of(1.0 / WEIGHT_SUM_LIMIT))));
        simd.set(&mut factors[0], lane, simd.div(simd.splat(S::Real::ONE), step));
        simd.set(&mut factors[1], lane, step);
    });
}
