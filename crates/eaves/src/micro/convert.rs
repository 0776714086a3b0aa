//! Moving rows between the caller's arrays and scratch memory.

use std::mem::MaybeUninit;

use super::lookahead::LINE;
use super::{blocks, with_type};
use crate::base::block::with_block_format;
use crate::base::{DType, Real, Rows, RowsMut, fault, scalar};
use crate::simd::{self, MAX_LANES, Simd};

/// How far ahead a transposed array is prefetched.
const KEYS_AHEAD: usize = 128;

/// Runs `$body` for each vector of a row at least one vector wide. The last may overlap the one before.
macro_rules! for_vectors {
    ($column:ident in $width:expr, $body:block) => {{
        let mut $column = 0;
        loop {
            $body
            $column += S::LANES;
            if $column + S::LANES > $width {
                if $column == $width {
                    break;
                }
                $column = $width - S::LANES;
            }
        }
    }};
}

/// `to[row * stride..] = row * factor`, with zeros from the row's end to the stride.
#[inline(always)]
pub(crate) fn widen<S: Simd>(simd: S, rows: &Rows<'_>, factor: S::Real, to: &mut [S::Real], stride: usize) {
    let (width, starts) = (rows.numbers(), rows.starts());
    let suits = stride.is_multiple_of(S::LANES) && width <= stride && starts.len() * stride <= to.len();
    if !suits {
        fault();
    }
    let (to, factors) = (to.as_mut_ptr(), simd.splat(factor));
    // SAFETY: `Rows` holds readable rows of this width, and the room in `to` was just checked.
    unsafe {
        let mut column = width - width % S::LANES;
        while column < stride {
            for row in 0..starts.len() {
                simd.store(to.add(row * stride + column), simd.zero());
            }
            column += S::LANES;
        }
        if rows.dtype().is_block() {
            with_block_format!(rows.dtype(), |B| blocks::widen::<S, B>(simd, rows, factors, to, stride), _ => fault())
        } else if rows.is_dense() && width >= S::LANES {
            with_type!(rows.dtype(), [F32, F64, BF16, F16, F8E4M3, F8E5M2, Bool], |dtype| {
                for (row, &from) in starts.iter().enumerate() {
                    macro_rules! convert {
                        ($column:expr) => {
                            simd.store(to.add(row * stride + $column), simd.mul(simd.load_as(dtype, from.add($column * dtype.size())), factors))
                        };
                    }
                    // One narrow vector is less work than the loop's own.
                    if S::LANES == 4 && S::CONVERTS_ON_LOAD && width.is_multiple_of(16) {
                        for first in (0..width / 16).map(|part| 16 * part) {
                            for vector in 0..4 {
                                convert!(first + 4 * vector);
                            }
                        }
                    } else {
                        for_vectors!(column in width, { convert!(column) });
                    }
                }
            }, [I32, I64] => fault())
        } else {
            let mut row = 0;
            while row < starts.len() {
                row += widen_apart(simd, rows, row, factor, to.add(row * stride), stride);
            }
        }
    }
}

/// [`widen`] for some rows from `first` on, whose elements are apart; returns how many. Such rows usually lie
/// side by side, as in a transposed array, and then a vector of them is loaded at once.
///
/// # Safety
/// `to` must have room for the rows from `first` on, `stride` apart.
#[inline(always)]
unsafe fn widen_apart<S: Simd>(
    simd: S,
    rows: &Rows<'_>,
    first: usize,
    factor: S::Real,
    to: *mut S::Real,
    stride: usize,
) -> usize {
    let (dtype, width, step) = (rows.dtype(), rows.width(), rows.step());
    let Some(&from) = rows.starts().get(first) else { fault() };
    let side_by_side = rows.side_by_side(first);
    // SAFETY: `Rows` holds readable rows of this width, and a vector is loaded only across that many of them.
    unsafe {
        if side_by_side < S::LANES || width < S::LANES {
            macro_rules! one_by_one {
                ($dtype:expr) => {
                    for column in 0..width {
                        let number = scalar::read::<S::Real>($dtype, from.offset(column as isize * step));
                        // Volatile, or the compiler would gather, which is slower.
                        to.add(column).write_volatile(number * factor);
                    }
                };
            }
            with_type!(dtype, [F32, BF16, Bool], |dtype| one_by_one!(dtype), [F64, F16, F8E4M3, F8E5M2, I32, I64] => one_by_one!(opaque(dtype)));
            return 1;
        }
        // Each column is read in one run, since columns a power of two apart push each other out of the cache. They are
        // too many streams for the CPU's own prefetcher.
        macro_rules! for_squares {
            (|$from:ident, $to:ident| $body:block) => {
                for_vectors!(column in width, {
                    for_vectors!(row in side_by_side, {
                        let $from = from.offset(column as isize * step).add(row * dtype.size());
                        let $to = to.add(row * stride + column);
                        if (row * dtype.size()).is_multiple_of(LINE) {
                            for line in 0..S::LANES as isize {
                                simd.prefetch($from.wrapping_offset(line * step).wrapping_add(KEYS_AHEAD * dtype.size()));
                            }
                        }
                        $body
                    });
                })
            };
        }
        if S::Real::is(dtype) && factor == S::Real::ONE {
            for_squares!(|from, to| {
                simd.transpose(|line| from.offset(line as isize * step).cast(), to, stride);
            });
            return side_by_side;
        }
        let mut square = MaybeUninit::<[S::Vector; MAX_LANES]>::uninit();
        let square = square.as_mut_ptr().cast::<S::Real>();
        for_squares!(|from, to| {
            for line in 0..simd::opaque(S::LANES) {
                let from = from.offset(line as isize * step);
                let vector = with_type!(opaque(dtype), [F32, F64, BF16, F16, F8E4M3, F8E5M2, Bool], |dtype| simd.load_as(dtype, from), [I32, I64] => fault());
                simd.store(square.add(line * S::LANES), simd.mul(vector, simd.splat(factor)));
            }
            simd.transpose(|line| square.add(line * S::LANES), to, stride);
        });
    }
    side_by_side
}

/// Widens dense fp8 rows to f16 at the start of `to`, and returns the factor that their values lost.
#[inline(always)]
pub(crate) fn fp8_to_f16<S: Simd>(_: S, rows: &Rows<'_>, to: &mut [S::Real]) -> S::Real {
    let width = rows.width();
    let is_e4m3 = with_type!(rows.dtype(), [F8E4M3, F8E5M2], |dtype| dtype == DType::F8E4M3, [F32, F64, BF16, F16, Bool, I32, I64] => fault());
    // SAFETY: any bits are both a `Real` and a `u16`.
    let to = unsafe { to.align_to_mut::<u16>().1 };
    if !(S::CONVERTS_ON_LOAD && rows.is_dense()) {
        fault();
    }
    for (row, &from) in rows.starts().iter().enumerate() {
        let Some(halves) = to.get_mut(row * width..(row + 1) * width) else { fault() };
        // SAFETY: `Rows` holds readable rows, and these are dense.
        let codes = unsafe { std::slice::from_raw_parts(from, width) };
        if is_e4m3 {
            halves.iter_mut().zip(codes).for_each(|(half, &code)| *half = scalar::e4m3_as_f16(code));
        } else {
            halves.iter_mut().zip(codes).for_each(|(half, &code)| *half = u16::from(code) << 8);
        }
    }
    S::Real::of(if is_e4m3 { 256.0 } else { 1.0 })
}

/// Keeps the compiler from copying a rarely used loop for each type.
#[inline(always)]
fn opaque(dtype: DType) -> DType {
    std::hint::black_box(dtype)
}

/// `row = from[row * stride..] * factors[row]`, rounded once.
#[inline(always)]
pub(crate) fn narrow<S: Simd>(
    simd: S,
    from: &[S::Real],
    stride: usize,
    factors: &[S::Real],
    to: &RowsMut<'_>,
) {
    let (rows, width) = (to.rows(), to.rows().numbers());
    let suits = width <= stride && rows.starts().len() * stride <= from.len();
    if !suits || rows.starts().len() > factors.len() {
        fault();
    }
    let vectors = rows.is_dense() && width >= S::LANES;
    if !vectors && narrow_transposed(simd, from, stride, factors, to) {
        return;
    }
    for (index, (&row, &factor)) in rows.starts().iter().zip(factors).enumerate() {
        let (from, row) = (from.as_ptr().wrapping_add(index * stride), row.cast_mut());
        if rows.dtype().is_block() {
            // SAFETY: `RowsMut` holds writable rows of this many blocks, and `from` was just checked.
            unsafe { blocks::narrow(from, factor, rows, row) };
            continue;
        }
        // SAFETY: `RowsMut` holds writable rows of this width, and `from` was just checked.
        unsafe {
            with_type!(if vectors { rows.dtype() } else { DType::Bool }, [F32, BF16, F16], |dtype| for_vectors!(column in width, {
                simd.store_as(dtype, row.add(column * dtype.size()), simd.mul(simd.load(from.add(column)), simd.splat(factor)));
            }), [F64, F8E4M3, F8E5M2, Bool, I32, I64] => for column in 0..width {
                scalar::write(opaque(rows.dtype()), row.offset(column as isize * rows.step()), *from.add(column) * factor);
            })
        }
    }
}

/// [`narrow`] in whole squares, if the rows lie side by side and their numbers do not change. Returns whether they do.
#[inline(always)]
fn narrow_transposed<S: Simd>(
    simd: S,
    from: &[S::Real],
    stride: usize,
    factors: &[S::Real],
    to: &RowsMut<'_>,
) -> bool {
    let (rows, count, width) = (to.rows(), to.rows().starts().len(), to.rows().width());
    let (Some(&first), Ok(step)) = (rows.starts().first(), usize::try_from(rows.step())) else {
        return false;
    };
    let suits = S::Real::is(rows.dtype())
        && count.min(width) >= S::LANES
        && width <= stride
        && count * stride <= from.len()
        && rows.side_by_side(0) == count
        && factors.iter().take(count).all(|&factor| factor == S::Real::ONE);
    if suits {
        let (to, step) = (first.cast::<S::Real>().cast_mut(), step / size_of::<S::Real>());
        for_vectors!(column in width, {
            for_vectors!(row in count, {
                // SAFETY: `RowsMut` holds writable rows of this width, which adjoin, and `from` was just checked.
                unsafe { simd.transpose(|line| from.as_ptr().add((row + line) * stride + column), to.add(column * step + row), step) };
            });
        });
    }
    suits
}

/// Transposes `from`, `lines` by `width`, into `to`. Both are in whole vectors.
#[inline(always)]
pub(crate) fn transpose<S: Simd>(simd: S, from: &[S::Real], lines: usize, width: usize, to: &mut [S::Real]) {
    if lines * width > from.len().min(to.len()) || !(lines | width).is_multiple_of(S::LANES) {
        fault();
    }
    for line in (0..lines / S::LANES).map(|square| square * S::LANES) {
        for column in (0..width / S::LANES).map(|square| square * S::LANES) {
            // SAFETY: the square lies within `lines * width`, which both slices hold.
            unsafe {
                let (from, to) =
                    (from.as_ptr().add(line * width + column), to.as_mut_ptr().add(column * lines + line));
                simd.transpose(|line| from.add(line * width), to, lines);
            }
        }
    }
}

/// The fewest elements in a row that [`transpose_rows`] takes.
pub(crate) const TRANSPOSED_AT_ONCE: usize = 8;

/// `to[element][row] = row[element] * factor`, in lines of `width`, taking the bytes of dense rows as elements of the
/// real type. The last row fills the lanes that are left.
#[inline(always)]
pub(crate) fn transpose_rows<S: Simd>(
    simd: S,
    rows: &Rows<'_>,
    factor: Option<S::Real>,
    to: &mut [S::Real],
    width: usize,
) {
    simd.align_stack();
    let (starts, elements) = (rows.starts(), rows.width() * rows.dtype().size() / size_of::<S::Real>());
    let Some(&last) = starts.last() else { fault() };
    if !rows.is_dense() || elements < TRANSPOSED_AT_ONCE || elements * width > to.len() {
        fault();
    }
    for lane in (0..width / S::LANES).map(|vector| vector * S::LANES) {
        let mut own = [last; MAX_LANES];
        let own = match starts.get(lane..lane + S::LANES) {
            Some(whole) => whole.as_ptr(),
            None => {
                for (index, row) in own[..S::LANES].iter_mut().enumerate() {
                    *row = starts.get(simd::opaque(lane + index)).copied().unwrap_or(last);
                }
                own.as_ptr()
            }
        };
        let mut next = 0;
        while next < elements {
            // The last eight may overlap those before.
            let first = next.min(elements - TRANSPOSED_AT_ONCE);
            // SAFETY: `Rows` holds readable rows, which have those elements, and the room in `to` was just checked.
            unsafe {
                let own = own.map_addr(simd::opaque);
                let mut columns = simd.eight_columns(|row| (*own.add(row)).cast::<S::Real>().add(first));
                if let Some(factor) = factor {
                    for column in columns.as_flattened_mut() {
                        *column = simd.mul(*column, simd.splat(factor));
                    }
                }
                for (element, &column) in (first..).zip(columns.as_flattened()) {
                    simd.store(to.as_mut_ptr().add(element * width + lane), column);
                }
            }
            next += TRANSPOSED_AT_ONCE;
        }
    }
}

/// `sum = sum * rescale + part * weight`
#[inline(always)]
pub(crate) fn axpby<S: Simd>(_: S, sum: &mut [S::Real], rescale: S::Real, part: &[S::Real], weight: S::Real) {
    for (sum, &part) in sum.iter_mut().zip(part) {
        *sum = *sum * rescale + part * weight;
    }
}

/// `dots[row] = a[row] · b[row]`, for rows of `stride` in whole vectors.
#[inline(always)]
pub(crate) fn dot_rows<S: Simd>(simd: S, a: &[S::Real], b: &[S::Real], stride: usize, dots: &mut [S::Real]) {
    for (row, dot) in dots.iter_mut().enumerate() {
        let mut sum = simd.zero();
        // Seeing the count, the compiler would call `memset` for rows of no width.
        for at in (0..simd::opaque(stride / S::LANES)).map(|vector| row * stride + vector * S::LANES) {
            sum = simd.mul_add(simd.get(a, at), simd.get(b, at), sum);
        }
        *dot = simd.sum(sum);
    }
}

#[inline(always)]
pub(crate) fn all_finite<S: Simd>(simd: S, data: &[S::Real]) -> bool {
    // `x - x` is zero for a finite number, and NaN for any other.
    let (mut residues, mut at) = ([simd.zero(); 4], 0);
    while S::fits(data, at + 3 * S::LANES) {
        for residue in &mut residues {
            let vector = simd.get(data, at);
            (*residue, at) = (simd.add(*residue, simd.sub(vector, vector)), at + S::LANES);
        }
    }
    let [mut a, b, c, d] = residues;
    while S::fits(data, at) {
        let vector = simd.get(data, at);
        (a, at) = (simd.add(a, simd.sub(vector, vector)), at + S::LANES);
    }
    let mut residue = simd.sum(simd.add(simd.add(a, b), simd.add(c, d)));
    // Not `is_finite`, which compiles to a comparison that valgrind gets wrong for NaN.
    for &value in data.get(at..).unwrap_or_default() {
        residue += value * S::Real::ZERO;
    }
    residue == S::Real::ZERO
}
