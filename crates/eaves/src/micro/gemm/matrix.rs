//! The GEMM on a [`MatrixUnit`].
//!
//! ```text
//! for each block of up to 2 x 2 squares of C:
//!     sums = 0
//!     for each run of depth: sums += A[rows][run] B[run][lanes]
//!     finish the block before, while the unit is busy
//!     store the sums
//! ```
//!
//! The rows of A must be dense. The unit sums each run from zero, so runs are cut at fixed multiples of the longer
//! sum that [`Gemm::first_step`] counts in. Then zeros at either end change no bit.

use std::hint::black_box;
use std::mem::MaybeUninit;

use super::{Gemm, finish};
use crate::base::{Matrix, Real, fault};
use crate::micro::lookahead::Lookahead;
use crate::simd::{MAX_LANES, MatrixUnit, Simd, Squares};

/// Room for 2 x 2 squares, in lines of two vectors.
type Block<S> = MaybeUninit<[[<S as Simd>::Vector; 2]; 2 * MAX_LANES]>;

/// # Safety
/// The CPU must have `U`, and the process be allowed to use it.
#[inline(always)]
pub(crate) unsafe fn multiply<S: Simd, U: MatrixUnit<S>>(
    simd: S,
    gemm: &mut Gemm<'_, S::Real>,
    ahead: &mut Lookahead<'_>,
) {
    let ([rows, depth], side, ahead) = (gemm.a.shape(), S::LANES, &mut ahead.pace());
    if gemm.a.strides()[1] != 1 || !gemm.width.is_multiple_of(side) {
        fault();
    }
    let [mut a_edge, mut b_edge, mut sums] = [const { Block::<S>::uninit() }; 3];
    let (mut unit, mut unfinished, mut at) = (U::default(), None, [0, 0]);
    // SAFETY: the caller's promise. The unit is configured before its use, each block and run is cut to the shapes
    // that `Gemm::strided` checked, and a block is finished only after it was stored.
    unsafe {
        let host = U::configure(&U::CONFIG);
        loop {
            let ([row, lane], is_left) = (at, at[0] < rows && at[1] < gemm.width);
            let size = [rows.wrapping_sub(row).min(2 * side), (gemm.width - lane).min(2 * side)];
            let (two, mut step) = ([size[0] > side, size[1] > side], 0);
            if is_left {
                unit.clear();
            }
            while is_left && step < depth {
                let run = (side - (gemm.first_step + step) % side).min(depth - step);
                let a = squares::<S, U>(simd, &gemm.a, [row, step], [size[0], run], &mut a_edge);
                let b = squares::<S, U>(simd, &gemm.b, [step, lane], [run, size[1]], &mut b_edge);
                unit.accumulate(a, b, two);
                ahead.advance(simd, size[0] * size[1] * run);
                step += run;
            }
            if let Some((at, size)) = unfinished {
                finish_block(simd, gemm, &sums, at, size);
            }
            if !is_left {
                break;
            }
            unit.store(sums.as_mut_ptr().cast());
            unfinished = Some((at, size));
            at = if lane + size[1] < gemm.width { [row, lane + size[1]] } else { [row + size[0], 0] };
        }
        U::configure(&host);
    }
    ahead.finish();
}

/// A part of a matrix where it lies if it is whole squares, and else a copy that zeros fill up.
///
/// # Safety
/// - The part must lie within the matrix, whose rows are dense, and have at most 2 x 2 squares.
/// - The CPU must have `U`.
#[inline(always)]
unsafe fn squares<S: Simd, U: MatrixUnit<S>>(
    simd: S,
    matrix: &Matrix<'_, S::Real>,
    [row, column]: [usize; 2],
    [rows, columns]: [usize; 2],
    copy: &mut Block<S>,
) -> Squares<S::Real> {
    let (side, stride) = (S::LANES, matrix.strides()[0]);
    let origin = matrix.origin().wrapping_offset(row as isize * stride).wrapping_add(column);
    if (rows | columns).is_multiple_of(side) {
        return Squares { origin, stride };
    }
    let copy = copy.as_mut_ptr().cast::<S::Real>();
    for line in 0..rows.next_multiple_of(side) {
        let (from, count) = (origin.wrapping_offset(line as isize * stride), if line < rows { columns } else { 0 });
        // SAFETY: the caller's promise covers the first `count` elements, and the block has room for the line.
        unsafe {
            simd.store(copy.add(2 * line * side), U::load_first(simd, from, count.min(side)));
            if columns > side {
                let rest = U::load_first(simd, from.wrapping_add(side), count.saturating_sub(side));
                simd.store(copy.add((2 * line + 1) * side), rest);
            }
        }
    }
    Squares { origin: copy, stride: 2 * side as isize }
}

/// # Safety
/// The block must lie within C, and `sums` hold it.
#[inline(always)]
unsafe fn finish_block<S: Simd>(
    simd: S,
    gemm: &mut Gemm<'_, S::Real>,
    sums: &Block<S>,
    [row, lane]: [usize; 2],
    [rows, lanes]: [usize; 2],
) {
    let (lines, mut done) = (sums.as_ptr().cast::<[S::Vector; 2]>(), 0);
    macro_rules! in_tiles {
        ($vectors:literal, $rows:literal) => {
            while rows - done >= $rows {
                let mut tile = [[simd.zero(); $vectors]; $rows];
                for (index, line) in tile.iter_mut().enumerate() {
                    // SAFETY: the line is one of the block's.
                    *line = unsafe { lines.add(done + index).cast::<[S::Vector; $vectors]>().read() };
                }
                // SAFETY: the tile lies within the block.
                unsafe { finish(simd, gemm, tile, true, [row + done, lane]) };
                done += $rows;
            }
        };
    }
    if lanes > S::LANES {
        in_tiles!(2, 8);
        in_tiles!(2, 1);
    } else {
        in_tiles!(1, 8);
        in_tiles!(1, 1);
    }
}

/// [`probe::burst`](crate::micro::probe::burst) for the unit.
///
/// # Safety
/// As for [`multiply`].
#[inline(always)]
pub(crate) unsafe fn burst<S: Simd, U: MatrixUnit<S>>(simd: S, rounds: u64) -> f64 {
    let (block, mut unit) = (black_box([[simd.splat(S::Real::of(0.7)); 2]; 2 * MAX_LANES]), U::default());
    let squares = Squares { origin: block.as_ptr().cast(), stride: 2 * S::LANES as isize };
    // SAFETY: the caller's promise. The unit is configured before its use, and the block has 2 x 2 squares.
    unsafe {
        let host = U::configure(&U::CONFIG);
        unit.clear();
        unit.accumulate(squares, squares, [true; 2]);
        (0..rounds).for_each(|_| unit.repeat());
        U::configure(&host);
    }
    (rounds + 1) as f64 * (4 * S::LANES.pow(3)) as f64
}
