//! Preparing operands for paired 16-bit products: quantising, and packing two numbers in a lane.

use super::{Lanes, across, down};
use crate::base::{Real, Rows, fault};
use crate::simd::{MAX_LANES, Pairs, Round, Simd, opaque};

/// The largest integer that a value is scaled to. It shares 31 bits with the sum of a tile's weights.
const VALUE_LIMIT: f64 = 16383.0;
/// Leaves room for rounding half a step up on each of a tile's keys.
const WEIGHT_SUM_LIMIT: f64 = 130_900.0;
/// Within 32,639, the largest that is `256 high + low` in two signed bytes. f32 holds its inverse to 30 bits, so a lone key's
/// weight of one comes back exactly.
pub(super) const INT16_LIMIT: f64 = 32627.0;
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

/// Rounds whole vectors of numbers to 16 bits each, which then fill the first half of `data` in the product's order.
///
/// # Safety
/// The CPU must have `P`'s instructions.
#[inline(always)]
pub(crate) unsafe fn round_in_place<S: Simd, P: Round<S>>(simd: S, data: &mut [S::Real]) {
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
    if !stride.is_multiple_of(S::LANES) || steps.len().saturating_mul(stride) > rows.len() {
        fault();
    }
    // A vector of rows at a time, so that they share the steps across lanes, the divisions and the root.
    for (first, steps) in (0..).step_by(S::LANES).zip(steps.chunks_mut(S::LANES)) {
        let (last, rows) = (steps.len() - 1, rows.as_mut_ptr().wrapping_add(first * stride));
        let mut by_row = [simd.zero(); MAX_LANES];
        // Leaves one vector for each row in `by_row`. The last row stands in for those that are missing.
        macro_rules! fold_rows {
            ($start:expr, |$total:ident, $vector:ident, $row:ident| $step:expr) => {
                for four in (0..opaque(S::LANES / 4)).map(|four| 4 * four % S::LANES) {
                    let mut totals = [$start; 4];
                    for at in (0..stride / S::LANES).map(|vector| vector * S::LANES) {
                        for (index, total) in totals.iter_mut().enumerate() {
                            let ($total, $row) = (*total, four + index);
                            // SAFETY: the rows were checked to hold `stride` numbers for each step.
                            let $vector = unsafe { simd.load(rows.add($row.min(last) * stride + at)) };
                            *total = $step;
                        }
                    }
                    by_row[four..four + 4].copy_from_slice(&totals);
                }
            };
        }
        fold_rows!(simd.splat(of(SMALLEST_SCALED)), |peak, vector, _row| simd.max(simd.abs(vector), peak));
        let mut peaks = simd.zero();
        for first in (0..S::LANES / 4).map(|four| 4 * four) {
            // SAFETY: four lanes from a multiple of four lie within a vector.
            let [a, b, c, d] =
                unsafe { simd.columns(|row| by_row.as_ptr().add(row).cast::<S::Real>().add(first)) };
            peaks = simd.max(simd.max(simd.max(a, b), simd.max(c, d)), peaks);
        }
        let inverses = simd.to_array(simd.div(simd.splat(S::Real::ONE), peaks));
        fold_rows!(simd.zero(), |squares, vector, row| {
            let unit = simd.mul(vector, simd.splat(inverses[row]));
            simd.mul_add(unit, unit, squares)
        });
        let mut fours = [simd.zero(); MAX_LANES / 4];
        for (sums, four) in fours.iter_mut().zip(by_row[..S::LANES].as_chunks().0) {
            *sums = simd.sum_fours(*four);
        }
        let squares = simd.sum_rest(fours);
        let [nan, tiny] = [f64::NAN, SMALLEST_SCALED].map(of);
        let mut limits = simd.splat(of(VALUE_LIMIT));
        if for_dot {
            let mut lengths = simd.to_array(squares);
            lengths[..S::LANES].iter_mut().for_each(|length| *length = length.sqrt());
            limits = simd
                .min(simd.splat(of(INT16_LIMIT)), simd.div(simd.splat(norm_limit), simd.get(&lengths, 0)));
            let unless_zero = simd.select(simd.equal(squares, simd.zero()), limits, simd.splat(nan));
            limits = simd.select(simd.less(simd.splat(tiny), peaks), limits, unless_zero);
        }
        // Adding `squares * 0` passes on a NaN or an infinity in the row.
        let factors = simd.add(simd.mul(limits, simd.get(&inverses, 0)), simd.mul(squares, simd.zero()));
        let sizes = simd.div(simd.splat(S::Real::ONE), factors);
        let sizes = simd.to_array(simd.select(simd.less(simd.zero(), factors), sizes, simd.splat(nan)));
        for (row, (step, factor)) in steps.iter_mut().zip(simd.to_array(factors)).enumerate() {
            *step = sizes[row];
            for at in (0..stride / S::LANES).map(|vector| row * stride + vector * S::LANES) {
                // SAFETY: as above.
                unsafe { simd.store(rows.add(at), simd.mul(simd.load(rows.add(at)), simd.splat(factor))) };
            }
        }
    }
}

/// For whole pairs of weights, times their value's step: the factor that scales each lane to integers whose products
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
        let (mut peaks, mut sums, mut at) = ([simd.splat(S::Real::of(SMALLEST_SCALED)); 2], [simd.zero(); 2], lane);
        // Even and odd keys have a chain each, since one would wait on latency.
        for steps in value_steps.as_chunks::<2>().0 {
            for (half, &step) in steps.iter().enumerate() {
                let weight = simd.mul(simd.get(weights, at), simd.splat(step));
                (peaks[half], sums[half], at) = (simd.max(weight, peaks[half]), simd.add(sums[half], weight), at + width);
            }
        }
        let (peak, sum) = (simd.max(peaks[0], peaks[1]), simd.add(sums[0], sums[1]));
        let by_peak = simd.mul(peak, simd.splat(S::Real::of(1.0 / INT16_LIMIT)));
        let step = simd.max(by_peak, simd.mul(sum, simd.splat(S::Real::of(1.0 / WEIGHT_SUM_LIMIT))));
        simd.set(&mut factors[0], lane, simd.div(simd.splat(S::Real::ONE), step));
        simd.set(&mut factors[1], lane, step);
    });
}
