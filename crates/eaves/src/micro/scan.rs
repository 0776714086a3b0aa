//! Summarising a row of a dense mask or bias.

use std::ops::Shl;

use half::{bf16, f16};

use super::with_type;
use crate::base::{DType, Real, Rows, fault, scalar};
use crate::simd::Simd;

/// The granules of a [`RowSummary`]: runs of keys that have one bit each.
pub(crate) const GRANULES: usize = u128::BITS as usize;

/// What one row of a mask or bias lets a query see.
#[derive(Clone, Copy, Default)]
pub(crate) struct RowSummary {
    /// Every key outside `first..end` is hidden.
    pub first: usize,
    pub end: usize,
    /// Granules that may have a visible key.
    pub visible: u128,
    /// Granules where the row must be read: they hide or bias a key within `first..end`.
    pub mixed: u128,
}

/// Summarises each row. `granule` is a multiple of 64, and no row has more than [`GRANULES`] of them.
#[inline(always)]
pub(crate) fn summarise<S: Simd>(simd: S, rows: &Rows<'_>, granule: usize, summaries: &mut [RowSummary]) {
    for (&row, summary) in rows.starts().iter().zip(summaries) {
        // Without an opaque step, the loop over empty rows becomes a call to `memset`.
        let row = std::hint::black_box(row);
        // SAFETY: the row comes from `rows`.
        *summary = unsafe { summarise_row(simd, rows, row, granule) };
    }
}

/// # Safety
/// `row` must come from `rows`.
#[inline(always)]
unsafe fn summarise_row<S: Simd>(simd: S, rows: &Rows<'_>, row: *const u8, granule: usize) -> RowSummary {
    let mut summary = RowSummary { first: usize::MAX, ..RowSummary::default() };
    // Granules with keys hidden since the last visible one: mixed only if another visible one follows.
    let mut gap = 0;
    let (mut start, mut bit) = (0, 1_u128);
    while start < rows.width() {
        let stop = rows.width().min(start + granule);
        // SAFETY: `start` is within the row.
        let leading: S::Real = unsafe { term(rows, row, start) };
        let (mut first, mut end, mut plain) = (usize::MAX, 0, 0);
        if leading != S::Real::ZERO && leading != S::Real::HIDDEN {
            // A real bias must be read anyway, so the rest of its granule is not worth scanning.
            (first, end) = (start, stop);
        } else {
            let mut key = start;
            while key < stop {
                // SAFETY: `key` is within the row.
                let (visible, zero) = unsafe { flags(simd, rows, row, key) };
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
            let resumes = summary.end != 0;
            summary.mixed |= if resumes { gap } else { 0 }
                | if plain != end - first || resumes && first != start { bit } else { 0 };
            summary = RowSummary {
                first: summary.first.min(first),
                end,
                visible: summary.visible | bit,
                ..summary
            };
            gap = if end == stop { 0 } else { bit };
        }
        (start, bit) = (stop, bit << 1);
    }
    RowSummary { first: summary.first.min(summary.end), ..summary }
}

/// # Safety
/// `row` must come from `rows`, and `key` be below their width.
#[inline(always)]
unsafe fn term<T: Real>(rows: &Rows<'_>, row: *const u8, key: usize) -> T {
    let from = row.wrapping_offset(key as isize * rows.step());
    // SAFETY: the caller's promise.
    with_type!(rows.dtype(), [Bool, F32, BF16, F16, F64], |dtype| unsafe { scalar::read(dtype, from) }, [F8E4M3, F8E5M2, I32, I64, Q8_0, Q4_0] => fault())
}

/// For up to 64 keys from `key`: which are visible, and which of those have no bias.
///
/// # Safety
/// As for [`term`].
#[inline(always)]
unsafe fn flags<S: Simd>(simd: S, rows: &Rows<'_>, row: *const u8, key: usize) -> (u64, u64) {
    let (mut visible, mut zero) = (0, 0);
    // SAFETY: every index read is below the row's width.
    unsafe {
        if rows.is_dense() && rows.width() >= 64 && rows.dtype() != DType::F64 {
            // A short last part is read overlapping the one before.
            let first = key.min(rows.width() - 64);
            let from = row.add(first * rows.dtype().size());
            (visible, zero) = match rows.dtype() {
                DType::F32 => compare(simd, from.cast(), f32::NEG_INFINITY.to_bits()),
                DType::Bool => [simd.nonzero_bits(&*from.cast()); 2].into(),
                DType::BF16 => compare(simd, from.cast(), bf16::NEG_INFINITY.to_bits()),
                DType::F16 => compare(simd, from.cast(), f16::NEG_INFINITY.to_bits()),
                DType::F64
                | DType::F8E4M3
                | DType::F8E5M2
                | DType::I32
                | DType::I64
                | DType::Q8_0
                | DType::Q4_0 => fault(),
            };
            return (visible >> (key - first), zero >> (key - first));
        }
        for index in 0..(rows.width() - key).min(64) {
            let term: S::Real = term(rows, row, key + index);
            visible |= u64::from(term != S::Real::HIDDEN) << index;
            zero |= u64::from(term == S::Real::ZERO) << index;
        }
    }
    (visible, zero)
}

/// Which of 64 floats, read as their bits, are not `hidden`, and which are zero of either sign.
///
/// # Safety
/// 64 elements must be readable.
#[inline(always)]
unsafe fn compare<S: Simd, B: Copy + Default + PartialEq + Shl<u32, Output = B>>(
    simd: S,
    from: *const [B; 64],
    hidden: B,
) -> (u64, u64) {
    let (mut visible, mut zero) = ([0; 64], [0; 64]);
    // SAFETY: the caller's promise.
    for ((&bits, visible), zero) in unsafe { &*from }.iter().zip(&mut visible).zip(&mut zero) {
        (*visible, *zero) = (u8::from(bits != hidden), u8::from(bits << 1 == B::default()));
    }
    (simd.nonzero_bits(&visible), simd.nonzero_bits(&zero))
}
