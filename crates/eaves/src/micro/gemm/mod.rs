//! The GEMM behind every product of prefill and backward, in vector registers or on a matrix unit.

#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "no matrix unit"))]
pub(crate) mod matrix;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "no product of four bytes"))]
pub(crate) mod quads;
#[cfg(target_arch = "aarch64")]
pub(crate) mod two_by_two;
pub(crate) mod vector;

use super::{Lanes, MAX_STRIP};
use crate::base::{Matrix, fault};
use crate::simd::Simd;

/// `C = A B`, with B and C `width` wide. Lanes beyond a strip reuse its last factors.
pub(crate) struct Gemm<'a, T> {
    a: Matrix<'a, T>,
    /// The rows of A that may be read, which are at least those that count.
    readable_rows: usize,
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

    /// The product of only the first `rows` rows of `a`.
    #[inline]
    pub fn of_rows(a: Matrix<'a, T>, rows: usize, b: Matrix<'a, T>, c: &'a mut [T]) -> Self {
        Self { readable_rows: a.shape()[0], ..Self::strided(a.slice_rows(0..rows), b, c) }
    }

    #[inline]
    pub fn strided(a: Matrix<'a, T>, b: Matrix<'a, T>, c: &'a mut [T]) -> Self {
        let ([rows, depth], [lines, width]) = (a.shape(), b.shape());
        assert!(depth == lines && b.strides()[1] == 1 && rows * width <= c.len());
        Self {
            a,
            readable_rows: rows,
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

/// `C = sums * scales + C * rescale` for one tile. The scales count only if `scaled` is set. If the maximum is
/// wanted, `largest` is raised to it.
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
    largest: &mut [S::Vector],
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
        if gemm.max.is_some() {
            for v in 0..VECTORS {
                // In a chain of its own, so that one tile does not wait for another.
                let mut own = sums[0][v];
                for r in 1..ROWS {
                    own = simd.max(sums[r][v], own);
                }
                largest[v] = simd.max(own, largest[v]);
            }
        }
    }
}

/// Raises [`Gemm::max`], if there is one, for the vectors from `lane` on.
#[inline(always)]
fn raise_max<S: Simd>(simd: S, gemm: &mut Gemm<'_, S::Real>, lane: usize, largest: &[S::Vector]) {
    let Some(max) = &mut gemm.max else { return };
    for (v, &largest) in largest.iter().enumerate() {
        let at = lane + v * S::LANES;
        let raised = simd.max(largest, simd.get(*max, at));
        simd.set(*max, at, raised);
    }
}
