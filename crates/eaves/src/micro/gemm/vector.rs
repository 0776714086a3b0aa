//! The GEMM in vector registers.
//!
//! ```text
//! for each tile of rows of A, and of vectors across B:
//!     sums = 0
//!     for d in depth: sums[row][vector] += splat(A[row][d]) * B[d][vector]
//!     C = sums * scales + C * rescale
//! ```
//!
//! A is read one element at a time, so it may have any strides. Each sum starts from zero and runs in
//! order of depth, so a lane's bits do not depend on the tile that it falls in.

use super::{Gemm, finish, raise_max};
use crate::base::Real;
use crate::micro::lookahead::{Lookahead, Pace};
use crate::simd::{Multiply, Simd, opaque};

/// # Safety
/// The CPU must have `M`'s instructions.
#[inline(always)]
pub(crate) unsafe fn multiply<S: Simd, M: Multiply<S>>(
    simd: S,
    gemm: &mut Gemm<'_, S::Real>,
    ahead: &mut Lookahead<'_>,
) {
    let (mut lane, ahead) = (0, &mut ahead.pace());
    loop {
        // SAFETY: each arm takes no more vectors than the width has left.
        lane += unsafe {
            match match (gemm.width - lane) / S::LANES {
                // Two and two, because a single vector across waits on loads.
                4 if M::TILE_VECTORS == 3 => 2,
                left => left.min(M::TILE_VECTORS),
            } {
                0 => return ahead.finish(),
                1 => columns::<S, M, 1>(simd, gemm, lane, ahead),
                2 => columns::<S, M, 2>(simd, gemm, lane, ahead),
                3 => columns::<S, M, 3>(simd, gemm, lane, ahead),
                _ => columns::<S, M, 4>(simd, gemm, lane, ahead),
            }
        };
    }
}

/// All rows of `VECTORS` vectors from `lane` on; returns how many lanes that was.
///
/// # Safety
/// - The CPU must have `M`'s instructions.
/// - Those vectors must lie within the width.
#[inline(always)]
unsafe fn columns<S: Simd, M: Multiply<S>, const VECTORS: usize>(
    simd: S,
    gemm: &mut Gemm<'_, S::Real>,
    lane: usize,
    ahead: &mut Pace<'_, '_>,
) -> usize {
    let tallest = S::ACCUMULATORS / VECTORS;
    let mut row = 0;
    loop {
        // SAFETY: each arm takes no more rows than A has left.
        let height = unsafe {
            match gemm.a.shape()[0] - row {
                0 => return VECTORS * S::LANES,
                8.. if tallest >= 8 => tile::<S, M, VECTORS, 8>(simd, gemm, row, lane),
                // Eight rows go as two fours, because two rows alone would wait on latency.
                6 | 7 | 9.. if tallest == 6 => tile::<S, M, VECTORS, 6>(simd, gemm, row, lane),
                4.. => tile::<S, M, VECTORS, 4>(simd, gemm, row, lane),
                2.. => tile::<S, M, VECTORS, 2>(simd, gemm, row, lane),
                1 => tile::<S, M, VECTORS, 1>(simd, gemm, row, lane),
            }
        };
        row += height;
        ahead.advance(simd, height * VECTORS * S::LANES * gemm.a.shape()[1]);
    }
}

/// One register tile; returns its height.
///
/// # Safety
/// - The CPU must have `M`'s instructions.
/// - `VECTORS` vectors from `lane` must lie within the width, and `ROWS` rows from `row` within A.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "indices mirror the pseudocode, and unroll into registers")]
unsafe fn tile<S: Simd, M: Multiply<S>, const VECTORS: usize, const ROWS: usize>(
    simd: S,
    gemm: &mut Gemm<'_, S::Real>,
    row: usize,
    lane: usize,
) -> usize {
    let [row_stride, depth_stride] = gemm.a.strides();
    // Each row's offset is an odd multiple of the stride times 1, 2 or 4, which an x86 address can scale by.
    // Hiding those and A's pointer keeps the compiler from adding them up in each step, or spilling them.
    let odd =
        [1, 3, 5, 7].map(|rows| opaque((row_stride as usize).wrapping_mul(rows * size_of::<S::Real>())));
    let row_offset = |r: usize| {
        if r == 0 { 0 } else { (odd[r >> r.trailing_zeros() >> 1] << r.trailing_zeros()) as isize }
    };
    let mut sums = [[simd.zero(); VECTORS]; ROWS];
    // SAFETY: the callers keep the tile within A's rows and the width, and `Gemm::strided` checked that B
    // and C are long enough for those.
    unsafe {
        let mut a = gemm.a.origin().wrapping_offset(row as isize * row_stride);
        let (mut b, b_stride) = (gemm.b.origin().wrapping_add(lane), gemm.b.strides()[0]);
        macro_rules! step {
            () => {
                let mut across = [simd.zero(); VECTORS];
                for v in 0..VECTORS {
                    across[v] = simd.load(b.add(v * S::LANES));
                }
                for r in 0..ROWS {
                    let element = simd.splat_factor(*a.byte_offset(row_offset(r)));
                    for v in 0..VECTORS {
                        sums[r][v] = M::accumulate(simd, element, across[v], sums[r][v]);
                    }
                }
                (a, b) = (a.wrapping_offset(depth_stride).map_addr(opaque), b.wrapping_offset(b_stride));
            };
        }
        // With few sums, the loop's own instructions are a large share.
        let mut left = gemm.a.shape()[1];
        while ROWS * VECTORS == S::ACCUMULATORS && S::ACCUMULATORS < 24 && left >= 2 {
            step!();
            step!();
            left -= 2;
        }
        for _ in 0..left {
            step!();
        }

        for r in 0..ROWS {
            for v in 0..VECTORS {
                sums[r][v] = M::total(simd, sums[r][v]);
            }
        }
        let mut largest = [simd.splat(S::Real::HIDDEN); VECTORS];
        finish(simd, gemm, sums, M::SCALED, [row, lane], &mut largest);
        raise_max(simd, gemm, lane, &largest);
    }
    ROWS
}
