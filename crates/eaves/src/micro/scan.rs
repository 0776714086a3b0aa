//! Summarising a row of a dense mask or bias.

use std::cmp::Ordering;
use std::hint::select_unpredictable;
use std::ops::Shl;

use half::{bf16, f16};

use super::with_type;
use crate::base::block::any_block;
use crate::base::{DType, Real, Rows, fault, scalar};
use crate::simd::Simd;

/// The granules of a [`RowSummary`]: runs of keys that have one bit each.
pub(crate) const GRANULES: usize = u128::BITS as usize;

/// How far ahead a mask is prefetched. The CPU itself stops at the end of each page.
const BYTES_AHEAD: usize = 4096;

/// What one row of a mask or bias lets a query see.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct RowSummary {
    /// Every key outside `first..end` is hidden.
    pub first: usize,
    pub end: usize,
    /// Granules that may have a visible key.
    pub visible: u128,
    /// Granules where the row must be read: they hide or bias a key within `first..end`.
    pub mixed: u128,
    /// Granules in which more than a third of the keys may be visible.
    pub crowded: u128,
}

/// A bias of this or less counts as low. Each is exact in every type that it is for.
#[inline(always)]
pub(crate) const fn low_bias_limit(dtype: DType) -> f64 {
    if matches!(dtype, DType::F16) { -57344.0 } else { -1_073_741_824.0 }
}

/// One of a list's rows, with its form.
#[derive(Clone, Copy)]
struct Row {
    start: *const u8,
    dtype: DType,
    width: usize,
    step: isize,
    is_dense: bool,
}

/// Runs `$body` for one row, in a copy of its own for the usual forms, whose loops then see constants.
macro_rules! with_row {
    ($rows:ident, $start:expr, |$row:ident| $body:expr) => {{
        let (start, width, is_dense) = ($start, $rows.width(), $rows.is_dense());
        match $rows.dtype() {
            DType::Bool if is_dense => {
                let $row = Row { start, dtype: DType::Bool, width, step: 1, is_dense: true };
                $body
            }
            DType::F32 if is_dense => {
                let $row = Row { start, dtype: DType::F32, width, step: 4, is_dense: true };
                $body
            }
            dtype => {
                let $row = Row { start, dtype, width, step: $rows.step(), is_dense };
                $body
            }
        }
    }};
}

/// Summarises each row, and returns whether a granule starts with a [low bias](low_bias_limit). With `hides_low_bias`, such
/// a bias counts as hidden in each row that has a key without bias. `granule` is a multiple of 64, and no row has more
/// than [`GRANULES`] of them.
#[inline(always)]
pub(crate) fn summarise<S: Simd>(
    simd: S,
    rows: &Rows<'_>,
    granule: usize,
    hides_low_bias: bool,
    summaries: &mut [RowSummary],
) -> bool {
    let mut found = Found::default();
    for (&row, summary) in rows.starts().iter().zip(summaries) {
        let mut hides_low_bias = hides_low_bias;
        loop {
            // Without an opaque step, the loop over empty rows becomes a call to `memset`.
            let row = std::hint::black_box(row);
            found.zero = false;
            // SAFETY: the row comes from `rows`.
            *summary = unsafe {
                with_row!(rows, row, |row| summarise_row(simd, row, granule, hides_low_bias, &mut found))
            };
            if found.zero || !std::mem::take(&mut hides_low_bias) {
                break;
            }
        }
    }
    found.low_bias
}

/// Clears the bit of each key that any of the rows hides, up to the end of their last word.
#[inline(always)]
pub(crate) fn clear_hidden<S: Simd>(simd: S, rows: &Rows<'_>, bits: &mut [u64]) {
    for &row in rows.starts() {
        with_row!(rows, row, |row| for (word, bits) in
            bits.iter_mut().enumerate().take(row.width.div_ceil(64))
        {
            // SAFETY: the row comes from `rows`, and the key is within it.
            *bits &= unsafe { flags(simd, row, word * 64, S::Real::HIDDEN) }.0;
        });
    }
}

#[derive(Default)]
struct Found {
    zero: bool,
    low_bias: bool,
}

/// # Safety
/// `row` must come from a list of rows.
#[inline(always)]
unsafe fn summarise_row<S: Simd>(
    simd: S,
    row: Row,
    granule: usize,
    hides_low_bias: bool,
    found: &mut Found,
) -> RowSummary {
    let low = S::Real::of(low_bias_limit(row.dtype));
    let floor = if hides_low_bias { low } else { S::Real::HIDDEN };
    let mut summary = RowSummary { first: usize::MAX, ..RowSummary::default() };
    // Granules with keys hidden since the last visible one: mixed only if another visible one follows.
    let mut gap = 0;
    let (mut start, mut bit) = (0, 1_u128);
    // The keys before this have the same bias as the granule's first.
    let (mut leading, mut run_end) = (S::Real::ZERO, 0);
    while start < row.width {
        let stop = row.width.min(start + granule);
        if start >= run_end {
            // SAFETY: `start` is within the row.
            leading = unsafe { term(row, start) };
            found.low_bias |= leading <= low && leading != S::Real::HIDDEN;
            if leading == S::Real::ZERO || leading <= floor {
                // SAFETY: likewise.
                run_end = unsafe { end_of_run(simd, row, start) };
            }
        }
        let (mut first, mut end, mut plain, mut shown) = (usize::MAX, 0, 0, 0);
        if stop <= run_end {
            if leading == S::Real::ZERO {
                (first, end, plain, shown) = (start, stop, stop - start, stop - start);
            }
        } else if !(leading == S::Real::ZERO || leading <= floor) {
            // A real bias must be read anyway, so the rest of its granule is not worth scanning.
            (first, end, shown) = (start, stop, stop - start);
        } else {
            let mut key = start;
            while key < stop {
                // SAFETY: `key` is within the row.
                let (visible, zero) = unsafe { flags(simd, row, key, floor) };
                // Without a branch, which scattered keys would mispredict.
                let own =
                    [key + visible.trailing_zeros() as usize, key + 64 - visible.leading_zeros() as usize];
                first = select_unpredictable(visible != 0, first.min(own[0]), first);
                end = select_unpredictable(visible != 0, own[1], end);
                plain += zero.count_ones() as usize;
                shown += visible.count_ones() as usize;
                key += 64;
            }
        }
        found.zero |= plain > 0;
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
                crowded: summary.crowded | if 3 * shown > granule { bit } else { 0 },
                ..summary
            };
            gap = if end == stop { 0 } else { bit };
        }
        (start, bit) = (stop, bit << 1);
    }
    RowSummary { first: summary.first.min(summary.end), ..summary }
}

/// A key up to which all from `key` on have the same bytes. It may be short of the last.
///
/// # Safety
/// As for [`term`].
#[inline(always)]
unsafe fn end_of_run<S: Simd>(simd: S, row: Row, key: usize) -> usize {
    let size = row.dtype.size();
    let (mut at, end) = (key * size, if row.is_dense { row.width * size } else { 0 });
    while at + size + 64 <= end {
        // SAFETY: both lie within the dense row.
        let [own, next] = [at, at + size].map(|at| unsafe { &*row.start.add(at).cast::<[u8; 64]>() });
        if simd.nonzero_bits(&std::array::from_fn(|byte| own[byte] ^ next[byte])) != 0 {
            break;
        }
        simd.prefetch(row.start.wrapping_add(at + BYTES_AHEAD));
        at += 64;
    }
    (at >> size.trailing_zeros()) + 1
}

/// # Safety
/// `row` must come from a list of rows, and `key` be below its width.
#[inline(always)]
unsafe fn term<T: Real>(row: Row, key: usize) -> T {
    let from = row.start.wrapping_offset(key as isize * row.step);
    // SAFETY: the caller's promise.
    with_type!(row.dtype, [Bool, F32, BF16, F16, F64], |dtype| unsafe { scalar::read(dtype, from) }, [F8E4M3, F8E5M2, I32, I64] => fault())
}

/// For up to 64 keys from `key`: which have a bias above the floor, which is -inf or the low limit, and which have none.
///
/// # Safety
/// As for [`term`].
#[inline(always)]
unsafe fn flags<S: Simd>(simd: S, row: Row, key: usize, floor: S::Real) -> (u64, u64) {
    let (mut visible, mut zero) = (0, 0);
    macro_rules! hidden_bits {
        ($float:ty, $dtype:ident, $convert:expr) => {{
            let (low, infinite) = const {
                ($convert(low_bias_limit(DType::$dtype)).to_bits(), <$float>::NEG_INFINITY.to_bits())
            };
            [if floor == S::Real::HIDDEN { infinite } else { low }, infinite]
        }};
    }
    // SAFETY: every index read is below the row's width.
    unsafe {
        if row.is_dense && row.width >= 64 && row.dtype != DType::F64 {
            // A short last part is read overlapping the one before.
            let first = key.min(row.width - 64);
            let from = row.start.add(first * row.dtype.size());
            (visible, zero) = match row.dtype {
                DType::F32 => compare(simd, from.cast(), hidden_bits!(f32, F32, narrow)),
                DType::Bool => [simd.nonzero_bits(&*from.cast()); 2].into(),
                DType::BF16 => compare(simd, from.cast(), hidden_bits!(bf16, BF16, bf16::from_f64_const)),
                DType::F16 => compare(simd, from.cast(), hidden_bits!(f16, F16, f16::from_f64_const)),
                DType::F64 | DType::F8E4M3 | DType::F8E5M2 | DType::I32 | DType::I64 | any_block!() => {
                    fault()
                }
            };
            return (visible >> (key - first), zero >> (key - first));
        }
        for index in 0..(row.width - key).min(64) {
            let term: S::Real = term(row, key + index);
            visible |= u64::from(term.partial_cmp(&floor).is_none_or(Ordering::is_gt)) << index;
            zero |= u64::from(term == S::Real::ZERO) << index;
        }
    }
    (visible, zero)
}

const fn narrow(value: f64) -> f32 {
    value as f32
}

/// Which of 64 floats, read as their bits, are not from `first` to `last`, and which are zero of either sign.
///
/// # Safety
/// 64 elements must be readable.
#[inline(always)]
unsafe fn compare<S: Simd, B: Copy + Default + PartialOrd + Shl<u32, Output = B>>(
    simd: S,
    from: *const [B; 64],
    [first, last]: [B; 2],
) -> (u64, u64) {
    let (mut visible, mut zero) = ([0; 64], [0; 64]);
    // SAFETY: the caller's promise.
    for ((&bits, visible), zero) in unsafe { &*from }.iter().zip(&mut visible).zip(&mut zero) {
        (*visible, *zero) = (u8::from((bits < first) | (bits > last)), u8::from(bits << 1 == B::default()));
    }
    (simd.nonzero_bits(&visible), simd.nonzero_bits(&zero))
}
