//! The GEMM on Arm's `bfmmla`, which multiplies two lines of two pairs with two others.
//!
//! ```text
//! for each panel of lanes of B:  pack it
//!     for each 8 rows of A:      pack them
//!         for each 8 lanes:      sums[2 rows][2 lanes] += A B, two pairs of depth at a time
//! ```
//!
//! It takes the operands of the GEMM on vectors, and packs them on the stack. Each sum runs in order of depth, as there.

#![expect(clippy::needless_range_loop, reason = "indices unroll into registers")]

use std::mem::MaybeUninit;

use super::{Gemm, finish, raise_max, vector};
use crate::base::{Matrix, Real, fault};
use crate::micro::lookahead::Lookahead;
use crate::simd::neon::bf16::{Bf16, TwoByTwo};
use crate::simd::neon::{Neon, Vector};
use crate::simd::{Multiply, Simd, opaque};

const LANES: usize = Neon::LANES;
/// The rows of a register tile, and its lanes.
const SIDE: usize = 8;
/// The steps that the stack holds: for a key of 128, those of A and of a strip of B.
const ROOM: usize = 5 * 32;

/// Two pairs of depth of each of a tile's lines, with two lines in a vector.
type Step = [Vector; SIDE / 2];

/// # Safety
/// The CPU must have Arm BF16.
#[inline(always)]
pub(crate) unsafe fn multiply(simd: Neon, gemm: &mut Gemm<'_, f32>, ahead: &mut Lookahead<'_>) {
    let ([rows, depth], width) = (gemm.a.shape(), gemm.width);
    let steps = depth.div_ceil(2);
    if 2 * steps > ROOM {
        // SAFETY: the caller's promise.
        return unsafe { vector::multiply::<Neon, Bf16>(simd, gemm, ahead) };
    }
    if !width.is_multiple_of(LANES) {
        fault();
    }
    let (mut room, panel, ahead) =
        (MaybeUninit::<[Step; ROOM]>::uninit(), (ROOM / steps.max(1) - 1) * SIDE, &mut ahead.pace());
    let (a, mut first) = (room.as_mut_ptr().cast::<Step>(), 0);
    // SAFETY: the caller's promise. The room has `steps` for A and for each tile of a panel, which are packed before
    // their use, and the tiles start within the shapes that `Gemm::strided` checked.
    unsafe {
        while first < width {
            let tiles = panel.min(width - first).div_ceil(SIDE);
            for tile in 0..tiles {
                pack(simd, &gemm.b.transposed(), first + tile * SIDE, a.add((1 + tile) * steps));
            }
            for row in (0..rows.div_ceil(SIDE)).map(|tile| tile * SIDE) {
                pack(simd, &gemm.a, row, a);
                for tile in 0..tiles {
                    multiply_tile(
                        simd,
                        gemm,
                        [a, a.add((1 + tile) * steps)],
                        steps,
                        [row, first + tile * SIDE],
                    );
                }
                ahead.advance(simd, SIDE * SIDE * tiles * depth);
            }
            first += panel;
        }
    }
    ahead.finish();
}

/// Packs [`SIDE`] rows from `first` on. The last row stands in for those that are missing, and zero for a missing pair.
///
/// # Safety
/// The first must be a row of the matrix, and `to` must have room for half of its columns, rounded up.
#[inline(always)]
unsafe fn pack(simd: Neon, matrix: &Matrix<'_, f32>, first: usize, to: *mut Step) {
    let ([rows, depth], [row_stride, depth_stride]) = (matrix.shape(), matrix.strides());
    let (origin, count, mut step) =
        (matrix.origin().wrapping_offset(first as isize * row_stride), rows - first, 0);
    let line = |row: usize| origin.wrapping_offset(row.min(count - 1) as isize * row_stride);
    // SAFETY: the caller's promise. Each loop reads only the rows and columns that it has tested for.
    unsafe {
        if depth_stride == 1 {
            let lines: [_; SIDE] = std::array::from_fn(line);
            while step < depth / 4 * 2 {
                for two in 0..SIDE / 2 {
                    let (even, odd) = (
                        simd.load(lines[2 * two].add(2 * step)),
                        simd.load(lines[2 * two + 1].add(2 * step)),
                    );
                    for (next, vector) in simd.zip_halves(even, odd).into_iter().enumerate() {
                        to.add(step + next).cast::<Vector>().add(two).write(vector);
                    }
                }
                step += 2;
            }
        } else if row_stride == 1 && (count >= SIDE || count == LANES) {
            let second = if count == LANES { 0 } else { LANES };
            while step < depth / 2 {
                let (even, odd) = (
                    origin.offset(2 * step as isize * depth_stride),
                    origin.offset((2 * step + 1) as isize * depth_stride),
                );
                let [a, b] = simd.zip_lanes(simd.load(even), simd.load(odd));
                let [c, d] = simd.zip_lanes(simd.load(even.add(second)), simd.load(odd.add(second)));
                to.add(step).write([a, b, c, d]);
                step += 1;
            }
        }
        while 2 * step < depth {
            for row in 0..opaque(SIDE) {
                let (even, to) =
                    (line(row).offset(2 * step as isize * depth_stride), to.add(step).cast::<[f32; 2]>());
                to.add(row)
                    .write([*even, if 2 * step + 1 < depth { *even.offset(depth_stride) } else { 0.0 }]);
            }
            step += 1;
        }
    }
}

/// One register tile, of which only the rows and lanes that C has are kept.
///
/// # Safety
/// - The CPU must have Arm BF16, and both operands these steps.
/// - The row and the lane must lie within C, whose width is whole vectors.
#[inline(always)]
unsafe fn multiply_tile(
    simd: Neon,
    gemm: &mut Gemm<'_, f32>,
    [a, b]: [*const Step; 2],
    steps: usize,
    [row, lane]: [usize; 2],
) {
    let (mut squares, mut sums) = ([[simd.zero(); SIDE / 2]; SIDE / 2], [[simd.zero(); 2]; SIDE]);
    let (rows, vectors) = ((gemm.a.shape()[0] - row).min(SIDE), ((gemm.width - lane) / LANES).min(2));
    // SAFETY: the caller's promise, and no more rows and vectors are finished than are left.
    unsafe {
        macro_rules! step {
            ($step:expr) => {{
                let mut lanes = [simd.zero(); SIDE / 2];
                for j in 0..SIDE / 2 {
                    lanes[j] = simd.load_alone(b.add($step).cast::<Vector>().add(j));
                }
                for i in 0..SIDE / 2 {
                    let rows = simd.load_alone(a.add($step).cast::<Vector>().add(i));
                    for j in 0..SIDE / 2 {
                        squares[i][j] = TwoByTwo::mul_add(simd, rows, lanes[j], squares[i][j]);
                    }
                }
            }};
        }
        for first in (0..steps / 2).map(|two| 2 * two) {
            step!(first);
            step!(first + 1);
        }
        if steps % 2 == 1 {
            step!(steps - 1);
        }
        for i in 0..SIDE / 2 {
            for v in 0..2 {
                [sums[2 * i][v], sums[2 * i + 1][v]] =
                    simd.zip_halves(squares[i][2 * v], squares[i][2 * v + 1]);
            }
        }
        if [rows, vectors] == [SIDE, 2] {
            let mut largest = [simd.splat(f32::HIDDEN); 2];
            finish(simd, gemm, sums, true, [row, lane], &mut largest);
            return raise_max(simd, gemm, lane, &largest);
        }
        // A copy, or the loops below would keep the sums of whole tiles in memory too.
        let edge = std::hint::black_box(sums);
        for v in 0..vectors {
            let (lane, mut largest) = (lane + v * LANES, [simd.splat(f32::HIDDEN)]);
            for r in 0..rows {
                finish(simd, gemm, [[edge[r][v]]], true, [row + r, lane], &mut largest);
            }
            raise_max(simd, gemm, lane, &largest);
        }
    }
}
