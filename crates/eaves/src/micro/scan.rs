//! Summarising a row of a dense mask or bias.

use super::convert::with_type;
use crate::DType;
use crate::real::Real;
use crate::simd::{Simd, scalar};
use crate::tensor::Rows;

/// What one row lets a query see. Keys are grouped into at most 128 granules, one bit each, so that the
/// summary's size does not grow with the row.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sight {
    /// Every key outside `first..end` is hidden.
    pub first: usize,
    pub end: usize,
    /// Granules that may have a visible key.
    pub visible: u128,
    /// Granules where the row must be read: they hide or bias a key within `first..end`.
    pub mixed: u128,
}

/// Summarises each row. `granule` is a multiple of 64.
#[inline(always)]
pub(super) fn summarise<S: Simd>(simd: S, rows: &Rows<'_>, granule: usize, sights: &mut [Sight]) {
    // SAFETY: each row comes from `rows`, in its type.
    with_type!(rows.dtype(), [F32, F64, BF16, F16, Bool], |dtype| for (&row, sight) in rows.starts().iter().zip(sights) {
        *sight = unsafe { summarise_row(simd, dtype, rows, row, granule) };
    }, else ())
}

#[inline(always)]
unsafe fn summarise_row<S: Simd>(
    simd: S,
    dtype: DType,
    rows: &Rows<'_>,
    row: *const u8,
    granule: usize,
) -> Sight {
    let mut sight = Sight { first: usize::MAX, ..Sight::default() };
    // Granules with keys hidden since the last visible one: mixed only if another visible one follows.
    let mut gap = 0;
    let (mut start, mut bit) = (0, 1_u128);
    while start < rows.width() {
        let stop = rows.width().min(start + granule);
        // SAFETY: `start` is within the row.
        let leading: S::Real = unsafe { scalar::read(dtype, row.offset(start as isize * rows.step())) };
        let (mut first, mut end, mut plain) = (usize::MAX, 0, 0);
        if leading != S::Real::ZERO && leading != S::Real::HIDDEN {
            // A real bias must be read anyway, so the rest of its granule is not worth scanning.
            (first, end) = (start, stop);
        } else {
            let mut key = start;
            while key < stop {
                // SAFETY: `key` is within the row.
                let (visible, zero) = unsafe { flags(simd, dtype, rows, row, key) };
                if visible != 0 {
                    first = first.min(key + visible.trailing_zeros() as usize);
                    end = key + 64 - visible.leading_zeros() as usize;
                    plain += zero.count_ones() as usize;
                }
                key += 64;
            }
        }
        if end == 0 {
            gap |= bit;
        } else {
            let resumes = sight.end != 0;
            sight.mixed |= if resumes { gap } else { 0 }
                | if plain != end - first || resumes && first != start { bit } else { 0 };
            sight = Sight { first: sight.first.min(first), end, visible: sight.visible | bit, ..sight };
            gap = if end == stop { 0 } else { bit };
        }
        (start, bit) = (stop, bit << 1);
    }
    Sight { first: sight.first.min(sight.end), ..sight }
}

/// For up to 64 keys from `key`: which are visible, and which of those have no bias.
#[inline(always)]
unsafe fn flags<S: Simd>(simd: S, dtype: DType, rows: &Rows<'_>, row: *const u8, key: usize) -> (u64, u64) {
    let (mut visible, mut zero) = ([0; 64], [0; 64]);
    // SAFETY: every index read is below the row's width.
    unsafe {
        if rows.is_dense() && rows.width() >= 64 {
            // A short last part is read overlapping the one before.
            let from = key.min(rows.width() - 64);
            if dtype == DType::Bool {
                let bits = simd.nonzero_bits(&*row.add(from).cast()) >> (key - from);
                return (bits, bits);
            }
            for (index, (visible, zero)) in visible.iter_mut().zip(&mut zero).enumerate() {
                let term: S::Real = scalar::read(dtype, row.add((from + index) * dtype.size()));
                (*visible, *zero) = (u8::from(term != S::Real::HIDDEN), u8::from(term == S::Real::ZERO));
            }
            return (simd.nonzero_bits(&visible) >> (key - from), simd.nonzero_bits(&zero) >> (key - from));
        }
        let (mut visible, mut zero) = (0, 0);
        for index in 0..(rows.width() - key).min(64) {
            let term: S::Real = scalar::read(dtype, row.offset((key + index) as isize * rows.step()));
            visible |= u64::from(term != S::Real::HIDDEN) << index;
            zero |= u64::from(term == S::Real::ZERO) << index;
        }
        (visible, zero)
    }
}
