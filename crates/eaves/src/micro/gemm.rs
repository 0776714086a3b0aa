//! The register-tiled GEMM behind every product of prefill and backward.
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

use super::lookahead::{Lookahead, Pace};
use super::{Lanes, MAX_STRIP};
use crate::base::{Matrix, fault};
use crate::simd::{Multiply, Simd, opaque};

/// `C = A B`, with B and C `width` wide. Lanes beyond a strip reuse its last factors.
pub(crate) struct Gemm<'a, T> {
    a: Matrix<'a, T>,
    /// Its rows are dense.
    b: Matrix<'a, T>,
    c: &'a mut [T],
    width: usize,

    /// Adds to what C holds, times this factor for each lane, or for each row.
    pub rescale: Option<&'a Lanes<T>>,
    pub rescales_rows: bool,
    /// Multiplies each lane of the product.
    pub lane_scale: Option<&'a Lanes<T>>,
    /// Multiplies each row of the product.
    pub row_scale: Option<&'a [T]>,
    /// Raised to the largest result in each lane.
    pub max: Option<&'a mut Lanes<T>>,
}

impl<'a, T: Copy> Gemm<'a, T> {
    #[inline]
    pub fn new(a: Matrix<'a, T>, b: &'a [T], c: &'a mut [T], width: usize) -> Self {
        Self::strided(a, Matrix::new(b, a.shape()[1], width, width), c)
    }

    #[inline]
    pub fn strided(a: Matrix<'a, T>, b: Matrix<'a, T>, c: &'a mut [T]) -> Self {
        let ([rows, depth], [lines, width]) = (a.shape(), b.shape());
        assert!(depth == lines && b.strides()[1] == 1 && rows * width <= c.len());
        Self {
            a,
            b,
            c,
            width,
            rescale: None,
            rescales_rows: false,
            lane_scale: None,
            row_scale: None,
            max: None,
        }
    }
}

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
    let ([row_stride, depth_stride], width) = (gemm.a.strides(), gemm.width);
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

        let c = gemm.c.as_mut_ptr().add(row * width + lane);
        let first = lane.min(MAX_STRIP - VECTORS * S::LANES);
        macro_rules! update {
            (|$r:ident, $v:ident, $sum:ident| $new:expr) => {
                for $r in 0..ROWS {
                    for $v in 0..VECTORS {
                        let $sum = sums[$r][$v];
                        sums[$r][$v] = $new;
                    }
                }
            };
        }
        update!(|r, v, sum| M::total(simd, sum));
        if M::SCALED {
            if let Some(scale) = gemm.lane_scale {
                update!(|r, v, sum| simd.mul(sum, simd.get(scale, first + v * S::LANES)));
            }
            if let Some(scale) = gemm.row_scale {
                let Some(scale) = scale.get(row..).and_then(<[_]>::first_chunk::<ROWS>) else { fault() };
                update!(|r, v, sum| simd.mul(sum, simd.splat(scale[r])));
            }
        }
        macro_rules! add_rescaled {
            (|$r:ident, $v:ident| $factor:expr) => {
                update!(|$r, $v, sum| simd.mul_add(
                    simd.load(c.add($r * width + $v * S::LANES)),
                    $factor,
                    sum
                ))
            };
        }
        match gemm.rescale {
            Some(rescale) if gemm.rescales_rows => {
                let Some(rescale) = rescale.get(row..).and_then(<[_]>::first_chunk::<ROWS>) else { fault() };
                add_rescaled!(|r, v| simd.splat(rescale[r]));
            }
            Some(rescale) => add_rescaled!(|r, v| simd.get(rescale, first + v * S::LANES)),
            None => {}
        }
        for r in 0..ROWS {
            for v in 0..VECTORS {
                simd.store(c.add(r * width + v * S::LANES), sums[r][v]);
            }
        }
        if let Some(max) = &mut gemm.max {
            for v in 0..VECTORS {
                let mut largest = simd.get(*max, first + v * S::LANES);
                for r in 0..ROWS {
                    largest = simd.max(sums[r][v], largest);
                }
                simd.set(*max, first + v * S::LANES, largest);
            }
        }
    }
    ROWS
}
