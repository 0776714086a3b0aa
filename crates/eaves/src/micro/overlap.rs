//! The softmax and its derivative between a matrix unit's products, so that it and the vector units work at once.
//!
//! A CPU looks only a few hundred instructions ahead, so the two must alternate in the code. The loops are those of
//! [`softmax`], a few lines at a time, and give the same bits.

use std::marker::PhantomData;
use std::ops::Range;

use super::gemm::matrix::{self, Beside};
use super::parts::LIFT;
use super::softmax::{self, Column, Paired, Weights};
use super::{Gemm, Lanes, Lookahead, LowerParts, OnlineSoftmax, RowStats, Split};
use crate::base::{Real, fault};
use crate::simd::{MatrixUnit, Pairs, Simd, Unpair};

/// The lines of a column that are taken at once. That is about as long as one product of 2 x 2 squares.
const SLICE: usize = 8;

/// The arguments of [`softmax::exponentiate`], for weights that go elsewhere. The tile is whole pairs of lines.
pub(crate) struct Exponentiation<'e, T> {
    pub scores: &'e [T],
    pub width: usize,
    pub weights: Split<'e, T>,
    pub state: &'e mut OnlineSoftmax<T>,
    pub max_then_rescale: &'e mut Lanes<T>,
}

/// A GEMM, an exponentiation, or one beside the other.
pub(crate) type Both<'b, 'g, 'e, T> =
    (Option<(&'b mut Gemm<'g, T>, LowerParts<'b, T>)>, Option<&'b mut Exponentiation<'e, T>>);

/// For weights of one part.
///
/// # Safety
/// The CPU must have `U` and `P`'s instructions, and the process be allowed to use `U`.
#[inline(always)]
pub(crate) unsafe fn in_bf16<S: Simd, U: MatrixUnit<S>, P: Pairs<S>>(
    simd: S,
    both: Both<'_, '_, '_, S::Real>,
    ahead: &mut Lookahead<'_>,
) {
    if let Some(job) = &both.1 {
        job.weights.checked::<P>(job.scores.len() / 2, S::Real::ONE);
    }
    // SAFETY: the caller's promise, and the room was just checked.
    unsafe { run::<S, U, _, false>(simd, both, Some(Paired::<P>(PhantomData)), ahead) }
}

/// For operands and weights of several parts. The weights are stored times [`LIFT`].
///
/// # Safety
/// As for [`in_bf16`].
#[inline(always)]
pub(crate) unsafe fn in_parts<S: Simd, U: MatrixUnit<S>, P: Unpair<S>>(
    simd: S,
    both: Both<'_, '_, '_, S::Real>,
    ahead: &mut Lookahead<'_>,
) {
    let weights =
        both.1.as_ref().map(|job| job.weights.checked::<P>(job.scores.len() / 2, S::Real::of(LIFT)));
    // SAFETY: the caller's promise, and the room was just checked.
    unsafe { run::<S, U, _, true>(simd, both, weights, ahead) }
}

/// # Safety
/// As for [`in_bf16`], and the job must have room for the weights as `W` stores them.
#[inline(always)]
unsafe fn run<S: Simd, U: MatrixUnit<S>, W: Weights<S>, const HAS_PARTS: bool>(
    simd: S,
    (gemm, job): Both<'_, '_, '_, S::Real>,
    weights: Option<W>,
    ahead: &mut Lookahead<'_>,
) {
    let mut slices = 0;
    if let Some(&mut Exponentiation { scores, width, .. }) = job {
        if width == 0 || !width.is_multiple_of(S::LANES) || !scores.len().is_multiple_of(2 * width) {
            fault();
        }
        slices = scores.len().div_ceil(SLICE * S::LANES);
    }
    let (job, column) = (job.zip(weights), None);
    let mut sliced = Sliced::<S, W, HAS_PARTS> { job, column, lane: 0, slices, products: 1, due: 0 };
    // SAFETY: the caller's promise.
    unsafe {
        if let Some((gemm, lower)) = gemm {
            sliced.products = matrix::products::<S>(gemm, 1 + lower.len()).max(1);
            matrix::multiply::<S, U, _>(simd, (gemm, lower), &mut sliced, ahead);
        }
        while sliced.take_slice(simd) {}
    }
}

/// An [`Exponentiation`] in progress, whose `slices` are spread over `products`.
struct Sliced<'s, 'e, S: Simd, W, const HAS_PARTS: bool> {
    job: Option<(&'s mut Exponentiation<'e, S::Real>, W)>,
    column: Option<Column<S>>,
    lane: usize,
    slices: usize,
    products: usize,
    /// The slices that are due, times `products`.
    due: usize,
}

impl<S: Simd, W: Weights<S>, const HAS_PARTS: bool> Sliced<'_, '_, S, W, HAS_PARTS> {
    /// Returns whether there was one.
    ///
    /// # Safety
    /// As for [`run`].
    #[inline(always)]
    unsafe fn take_slice(&mut self, simd: S) -> bool {
        let Some((job, weights)) = &mut self.job else { return false };
        let (scores, width) = (job.scores, job.width);
        if self.lane >= width {
            return false;
        }
        let column = match &mut self.column {
            Some(column) => column,
            none => none.insert(Column::start(simd, job.state, job.max_then_rescale, self.lane)),
        };
        let tiles = (scores.as_ptr(), job.weights.data.as_mut_ptr());
        // SAFETY: the caller's promise, and the lines are checked.
        unsafe {
            if column.has(scores, width, SLICE) {
                column.weigh::<W, SLICE>(simd, weights, tiles, width);
            } else {
                while column.has(scores, width, 2) {
                    column.weigh::<W, 2>(simd, weights, tiles, width);
                }
            }
        }
        if !column.has(scores, width, 2) {
            simd.set(job.max_then_rescale, self.lane, column.end(simd, job.state, self.lane));
            (self.column, self.lane) = (None, self.lane + S::LANES);
        }
        true
    }
}

impl<S: Simd, W: Weights<S>, const HAS_PARTS: bool> Beside<S> for Sliced<'_, '_, S, W, HAS_PARTS> {
    const HAS_PARTS: bool = HAS_PARTS;

    #[inline(always)]
    unsafe fn advance(&mut self, simd: S, _: &mut [S::Real], _: usize, _: Range<usize>) {
        self.due += self.slices;
        while self.due >= self.products {
            self.due -= self.products;
            // SAFETY: the caller's promise, and only `run` makes one.
            unsafe { self.take_slice(simd) };
        }
    }
}

/// The arguments of [`softmax::softmax_backward`], whose gradient is the result of a GEMM.
pub(crate) struct Slopes<'s, T> {
    pub scores: &'s mut [T],
    pub width: usize,
    pub rows: &'s RowStats<T>,
    pub factors: [T; 2],
}

/// The GEMM, with each of its rows taken through the softmax's derivative while the unit multiplies the next.
///
/// # Safety
/// The CPU must have `U`, and the process be allowed to use it.
#[inline(always)]
pub(crate) unsafe fn with_slopes<S: Simd, U: MatrixUnit<S>>(
    simd: S,
    gemm: &mut Gemm<'_, S::Real>,
    slopes: &mut Slopes<'_, S::Real>,
    ahead: &mut Lookahead<'_>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        matrix::multiply::<S, U, _>(simd, (gemm, &[]), &mut Following { slopes, lane: 0, row: 0 }, ahead)
    }
}

/// [`Slopes`] that are done up to this row of the lanes from this one on.
struct Following<'f, 's, T> {
    slopes: &'f mut Slopes<'s, T>,
    lane: usize,
    row: usize,
}

impl<S: Simd> Beside<S> for Following<'_, '_, S::Real> {
    #[inline(always)]
    unsafe fn advance(&mut self, simd: S, c: &mut [S::Real], rows: usize, lanes: Range<usize>) {
        let first = if self.lane == lanes.start { self.row } else { 0 };
        (self.lane, self.row) = (lanes.start, rows);
        if first < rows {
            let Slopes { scores, width, rows: stats, factors } = self.slopes;
            let lines = first * *width..rows * *width;
            let (Some(scores), Some(gradient)) = (scores.get_mut(lines.clone()), c.get_mut(lines)) else {
                fault()
            };
            softmax::backward_of_lanes(simd, [scores, gradient], (lanes, *width), stats, *factors);
        }
    }
}
