//! The GEMM behind every product of prefill and backward, in vector registers or on a matrix unit.

#[cfg_attr(not(any(target_arch = "x86_64", test)), allow(dead_code, reason = "no matrix unit"))]
pub(crate) mod matrix;
pub(crate) mod vector;

use super::{Lanes, MAX_STRIP};
use crate::base::{Matrix, fault};
use crate::simd::Simd;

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
    /// The place of the first step of depth in a longer sum, of which the rest is zero.
    pub first_step: usize,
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
            first_step: 0,
        }
    }
}

/// `C = sums * scales + C * rescale` for one tile. The scales count only if `scaled` is set.
///
/// # Safety
/// `VECTORS` vectors from `lane` must lie within the width, and `ROWS` rows from `row` within A.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "indices unroll into registers")]
unsafe fn finish<S: Simd, const VECTORS: usize, const ROWS: usize>(
    simd: S,
    gemm: &mut Gemm<'_, S::Real>,
    mut sums: [[S::Vector; VECTORS]; ROWS],
    scaled: bool,
    [row, lane]: [usize; 2],
) {
    let width = gemm.width;
    // SAFETY: the caller's promise, and `Gemm::strided` checked that C is long enough.
    unsafe {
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
        if scaled {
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
}
