//! The GEMM on a [`MatrixUnit`].
//!
//! ```text
//! for each block of up to 2 x 2 squares of C:
//!     sums = 0
//!     for each run of depth:
//!         sums += A[rows][run] B[run][lanes]
//!         while the unit is busy, finish some rows of the block before
//!     store the sums
//! ```
//!
//! The rows of A must be dense. The unit sums each run from zero, so runs are cut at fixed multiples of the longer
//! sum that [`Gemm::first_step`] counts in. Then zeros at either end change no bit.

use std::hint::black_box;
use std::mem::MaybeUninit;

use super::{Gemm, finish, raise_max};
use crate::base::{Matrix, Real, fault};
use crate::micro::lookahead::{Lookahead, Pace};
use crate::simd::{MAX_LANES, MatrixUnit, Simd, Squares};

/// Room for 2 x 2 squares, in lines of two vectors.
type Block<S> = MaybeUninit<[[<S as Simd>::Vector; 2]; 2 * MAX_LANES]>;
/// Room for two squares, one above the other or side by side.
type Edge<S> = MaybeUninit<[<S as Simd>::Vector; 2 * MAX_LANES]>;

/// # Safety
/// The CPU must have `U`, and the process be allowed to use it.
#[inline(always)]
pub(crate) unsafe fn multiply<S: Simd, U: MatrixUnit<S>>(
    simd: S,
    gemm: &mut Gemm<'_, S::Real>,
    ahead: &mut Lookahead<'_>,
) {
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
                1 => columns::<S, U, 1>(simd, gemm, lane, ahead),
                _ => columns::<S, U, 2>(simd, gemm, lane, ahead),
            };
        }
        U::configure(&host);
    }
    ahead.finish();
}

/// All rows of `VECTORS` vectors from `lane` on; returns how many lanes that was.
///
/// # Safety
/// - The unit must be ready for use, and the rows of A dense.
/// - Those vectors must lie within the width.
#[inline(always)]
unsafe fn columns<S: Simd, U: MatrixUnit<S>, const VECTORS: usize>(
    simd: S,
    gemm: &mut Gemm<'_, S::Real>,
    lane: usize,
    ahead: &mut Pace<'_, '_>,
) -> usize {
    let (a, b, side, lanes) = (gemm.a, gemm.b, S::LANES, VECTORS * S::LANES);
    let ([rows, depth], first_step) = (a.shape(), gemm.first_step);
    let (mut a_edge, mut b_edge, mut sums) = (Edge::<S>::uninit(), Edge::<S>::uninit(), Block::<S>::uninit());
    let (mut unit, mut largest) = (U::default(), [simd.splat(S::Real::HIDDEN); VECTORS]);
    // The first rows that are not yet multiplied, and not yet finished.
    let (mut row, mut done) = (0, 0);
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
                let a = squares::<S, U>(simd, &a, [row, step], [height, run], &mut a_edge);
                let b = squares::<S, U>(simd, &b, [step, lane], [run, lanes], &mut b_edge);
                unit.accumulate(a, b, [count > side, VECTORS == 2]);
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
