//! The GEMM on a [`MatrixUnit`].
//!
//! ```text
//! for each block of up to 2 x 2 squares of C:
//!     sums = 0
//!     for each run of depth:
//!         for each part of A and of B whose product counts:
//!             sums += A[rows][run] B[run][lanes]
//!             while the unit is busy, do some of the work beside
//!         and finish some rows of the block before
//!     store the sums
//! ```
//!
//! The rows of A must be dense. The unit sums each run from zero, so runs are cut at fixed multiples of the longer
//! sum that [`Gemm::first_step`] counts in. Then zeros at either end change no bit.

use std::hint::black_box;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::{Gemm, finish, raise_max};
use crate::base::{Matrix, Real, fault};
use crate::micro::lookahead::{Lookahead, Pace};
use crate::simd::{MAX_LANES, MatrixUnit, Simd, Squares};

/// Room for 2 x 2 squares, in lines of two vectors.
type Block<S> = MaybeUninit<[[<S as Simd>::Vector; 2]; 2 * MAX_LANES]>;
/// Room for two squares, one above the other or side by side.
type Edge<S> = MaybeUninit<[<S as Simd>::Vector; 2 * MAX_LANES]>;

/// The parts of A and of B after the first, which the [`Gemm`] itself has. See [`parts`](crate::micro::parts).
pub(crate) type LowerParts<'p, T> = &'p [[Matrix<'p, T>; 2]];

/// Work for the vector units, which a GEMM takes up between its products.
pub(crate) trait Beside<S: Simd> {
    /// Whether the GEMM may have lower parts.
    const HAS_PARTS: bool = false;

    /// Comes after each product, and after the last one for these lanes, of which the first `rows` of `c` are final.
    ///
    /// # Safety
    /// The CPU must have the instructions that the implementation names.
    #[inline(always)]
    unsafe fn advance(&mut self, _: S, _c: &mut [S::Real], _rows: usize, _lanes: Range<usize>) {}
}

impl<S: Simd> Beside<S> for () {}

/// About how often [`multiply`] will call [`Beside::advance`].
#[inline(always)]
pub(crate) fn products<S: Simd>(gemm: &Gemm<'_, S::Real>, parts: usize) -> usize {
    let ([rows, depth], side) = (gemm.a.shape(), S::LANES);
    gemm.width.div_ceil(2 * side) * rows.div_ceil(2 * side) * depth.div_ceil(side) * parts * (parts + 1) / 2
}

/// # Safety
/// The CPU must have `U` and `B`'s instructions, and the process be allowed to use `U`.
#[inline(always)]
pub(crate) unsafe fn multiply<S: Simd, U: MatrixUnit<S>, B: Beside<S>>(
    simd: S,
    (gemm, lower): (&mut Gemm<'_, S::Real>, LowerParts<'_, S::Real>),
    beside: &mut B,
    ahead: &mut Lookahead<'_>,
) {
    for [a, b] in lower {
        let are_alike = a.is_like(&gemm.a) && b.is_like(&gemm.b) && gemm.readable_rows == a.shape()[0];
        if !(B::HAS_PARTS && are_alike) {
            fault();
        }
    }
    if gemm.a.strides()[1] != 1 || !gemm.width.is_multiple_of(S::LANES) {
        fault();
    }
    let (mut lane, ahead) = (0, &mut ahead.pace());
    // SAFETY: the caller's promise. The unit is configured before its use, and each arm takes no more vectors than
    // the width has left.
    unsafe {
        let host = U::configure(&U::CONFIG);
        loop {
            lane += match (gemm.width - lane) / S::LANES {
                0 => break,
                1 => columns::<S, U, B, 1>(simd, (gemm, lower), lane, beside, ahead),
                _ => columns::<S, U, B, 2>(simd, (gemm, lower), lane, beside, ahead),
            };
        }
        U::configure(&host);
    }
    ahead.finish();
}

/// All rows of `VECTORS` vectors from `lane` on; returns how many lanes that was.
///
/// # Safety
/// - The unit must be ready for use, the rows of A dense, and the lower parts like the first.
/// - Those vectors must lie within the width.
#[inline(always)]
unsafe fn columns<S: Simd, U: MatrixUnit<S>, B: Beside<S>, const VECTORS: usize>(
    simd: S,
    (gemm, lower): (&mut Gemm<'_, S::Real>, LowerParts<'_, S::Real>),
    lane: usize,
    beside: &mut B,
    ahead: &mut Pace<'_, '_>,
) -> usize {
    let (a, b, side, lanes) = (gemm.a, gemm.b, S::LANES, VECTORS * S::LANES);
    let ([rows, depth], first_step) = (a.shape(), gemm.first_step);
    let (mut a_edge, mut b_edge, mut sums) = (Edge::<S>::uninit(), Edge::<S>::uninit(), Block::<S>::uninit());
    let (mut unit, mut largest) = (U::default(), [simd.splat(S::Real::HIDDEN); VECTORS]);
    // The first rows that are not yet multiplied, and not yet finished.
    let (mut row, mut done, parts) = (0, 0, if B::HAS_PARTS { 1 + lower.len() } else { 1 });
    // SAFETY: the caller's promise. Each block and run is cut to the shapes that `Gemm::strided` checked, and rows are
    // finished only from the block that was stored last.
    unsafe {
        macro_rules! finish_rows {
            ($rows:literal) => {{
                let (mut tile, stored) =
                    ([[simd.zero(); VECTORS]; $rows], sums.as_ptr().cast::<[S::Vector; 2]>());
                for (index, line) in tile.iter_mut().enumerate() {
                    *line = stored.add(done % (2 * side) + index).cast::<[S::Vector; VECTORS]>().read();
                }
                finish(simd, gemm, tile, true, [done, lane], &mut largest);
                done += $rows;
            }};
        }
        while done < rows {
            let (count, mut step) = ((rows - row).min(2 * side), 0);
            let height = count.next_multiple_of(side).min(gemm.readable_rows - row);
            unit.clear();
            while step < depth && count > 0 {
                let run = (side - (first_step + step) % side).min(depth - step);
                // The smallest first. A comes from further away than B, so each of its parts is loaded once.
                for a_part in (0..parts).rev() {
                    let a = if a_part == 0 { &a } else { &lower.get_unchecked(a_part - 1)[0] };
                    let a = squares::<S, U>(simd, a, [row, step], [height, run], &mut a_edge);
                    for b_part in (0..parts - a_part).rev() {
                        let b = if b_part == 0 { &b } else { &lower.get_unchecked(b_part - 1)[1] };
                        let b = squares::<S, U>(simd, b, [step, lane], [run, lanes], &mut b_edge);
                        match a_part + b_part + 1 == parts {
                            true => unit.accumulate(a, b, [count > side, VECTORS == 2]),
                            false => unit.accumulate_again(b, [count > side, VECTORS == 2]),
                        }
                        beside.advance(simd, gemm.c, done, lane..lane + lanes);
                    }
                }
                ahead.advance(simd, count * lanes * run);
                step += run;
                if row - done >= 8 {
                    finish_rows!(8);
                }
            }
            while row - done >= 8 {
                finish_rows!(8);
            }
            while row > done {
                finish_rows!(1);
            }
            if count > 0 {
                unit.store(sums.as_mut_ptr().cast());
            }
            row += count;
        }
        beside.advance(simd, gemm.c, rows, lane..lane + lanes);
    }
    raise_max(simd, gemm, lane, &largest);
    lanes
}

/// A part of a matrix where it lies if it is whole squares, and else a copy that zeros fill up.
///
/// # Safety
/// - The part must lie within the matrix, whose rows are dense, and have at most two squares.
/// - The CPU must have `U`.
#[inline(always)]
unsafe fn squares<S: Simd, U: MatrixUnit<S>>(
    simd: S,
    matrix: &Matrix<'_, S::Real>,
    [row, column]: [usize; 2],
    [rows, columns]: [usize; 2],
    copy: &mut Edge<S>,
) -> Squares<S::Real> {
    let (side, stride) = (S::LANES, matrix.strides()[0]);
    let origin = matrix.origin().wrapping_offset(row as isize * stride).wrapping_add(column);
    if (rows | columns).is_multiple_of(side) {
        return Squares { origin, stride };
    }
    let (copy, width) = (copy.as_mut_ptr().cast::<S::Real>(), if columns > side { 2 * side } else { side });
    for line in 0..rows.next_multiple_of(side) {
        let (from, count) =
            (origin.wrapping_offset(line as isize * stride), if line < rows { columns } else { 0 });
        // SAFETY: the caller's promise covers the first `count` elements, and the edge has room for the line.
        unsafe {
            simd.store(copy.add(line * width), U::load_first(simd, from, count.min(side)));
            if columns > side {
                let rest = U::load_first(simd, from.wrapping_add(side), count.saturating_sub(side));
                simd.store(copy.add(line * width + side), rest);
            }
        }
    }
    Squares { origin: copy, stride: width as isize }
}

/// [`probe::burst`](crate::micro::probe::burst) for the unit.
///
/// # Safety
/// As for [`multiply`].
#[inline(always)]
pub(crate) unsafe fn burst<S: Simd, U: MatrixUnit<S>>(simd: S, rounds: u64) -> f64 {
    let (line, mut unit) = (black_box([simd.splat(S::Real::of(0.7)); 2]), U::default());
    let squares = Squares { origin: line.as_ptr().cast(), stride: 0 };
    // SAFETY: the caller's promise. The unit is configured before its use, and each line of a square is that one.
    unsafe {
        let host = U::configure(&U::CONFIG);
        unit.clear();
        unit.accumulate(squares, squares, [true; 2]);
        (0..rounds).for_each(|_| unit.repeat());
        U::configure(&host);
    }
    (rounds + 1) as f64 * (4 * S::LANES.pow(3)) as f64
}
