//! Splitting f32 numbers into bf16 parts, whose products a matrix unit sums (Henry, Tang and Heinecke, 2019).
//!
//! Each part is what the earlier ones left, rounded to nearest. So part `i` is at most `2^(-8 i)` of the number, three hold it
//! exactly, and of `n` parts the product of parts `i` and `j` counts only where `i + j < n`.

use std::marker::PhantomData;

use super::Pairing;
use super::softmax::Weights;
use crate::base::{Real, fault};
use crate::simd::{Simd, Unpair};

pub(crate) const MOST_PARTS: usize = 3;

/// Only smaller magnitudes are split. A sum of their products stays finite, and what the unit flushes from one of them is
/// worth less than `2^-74` in a product.
pub(crate) const SPLIT_LIMIT: f64 = (1_u64 << 52) as f64;

/// Weights and values are split times this, so that the unit flushes no part of even the smallest.
pub(crate) const LIFT: f64 = (1 << 24) as f64;

/// Room for numbers in parts: lines of pairs, all those of one part and then those of the next.
pub(crate) struct Split<'s, T> {
    pub data: &'s mut [T],
    pub parts: usize,
    /// From one part to the next.
    pub apart: usize,
}

impl<T> Split<'_, T> {
    /// How to store numbers times `factor`. Each part must have room for `len`.
    #[inline(always)]
    pub(super) fn checked<P>(&self, len: usize, factor: T) -> InParts<T, P> {
        let (parts, apart) = (self.parts, self.apart);
        let fits =
            (1..=MOST_PARTS).contains(&parts) && len <= apart && apart <= isize::MAX as usize / MOST_PARTS;
        if !fits || (parts - 1) * apart + len > self.data.len() {
            fault();
        }
        InParts { parts, apart, factor, product: PhantomData }
    }
}

pub(super) struct InParts<T, P> {
    parts: usize,
    apart: usize,
    factor: T,
    product: PhantomData<P>,
}

impl<S: Simd, P: Unpair<S>> Weights<S> for InParts<S::Real, P> {
    const LINES: usize = 2;

    #[inline(always)]
    fn series() -> impl AsRef<[S::Real]> {
        S::Real::EXP2
    }

    #[inline(always)]
    unsafe fn store(&self, simd: S, lines: &[S::Vector], to: *mut S::Real) {
        let factor = simd.splat(self.factor);
        let (mut low, mut high) = (simd.mul(lines[0], factor), simd.mul(lines[1], factor));
        for part in 0..MOST_PARTS {
            // SAFETY: the caller's promise covers each part.
            let taken = unsafe {
                let pairs = P::pair(simd, low, high);
                simd.store(to.add(part * self.apart), pairs);
                P::unpair(simd, pairs)
            };
            if part + 1 == self.parts {
                break;
            }
            (low, high) = (simd.sub(low, taken[0]), simd.sub(high, taken[1]));
        }
    }
}

/// Splits `lines` lines of `width` pairs, times `factor`, which is a power of two. A number that is not below
/// [`SPLIT_LIMIT`] becomes NaN. Returns NaN if there was one, and else zero.
///
/// # Safety
/// The CPU must have `P`'s instructions.
#[inline(always)]
pub(crate) unsafe fn split<S: Simd, P: Unpair<S>>(
    simd: S,
    pairing: &Pairing<'_, S::Real>,
    factor: S::Real,
    to: &mut Split<'_, S::Real>,
    [lines, width]: [usize; 2],
) -> S::Real {
    let (&Pairing { from, stride, apart, scales: None }, true) = (pairing, width.is_multiple_of(S::LANES))
    else {
        fault()
    };
    let (parts, mut marks) = (to.checked::<P>(lines.saturating_mul(width), factor), simd.zero());
    // It takes the limit to infinity.
    let overflow = simd.splat(S::Real::of(f64::from_bits((1023 + 128) << 52) / SPLIT_LIMIT));
    for line in 0..lines {
        for lane in (0..width / S::LANES).map(|vector| vector * S::LANES) {
            let mut halves =
                [simd.get(from, line * stride + lane), simd.get(from, line * stride + lane + apart)];
            for half in &mut halves {
                let mark = simd.mul(simd.mul(*half, overflow), simd.zero());
                (*half, marks) = (simd.add(*half, mark), simd.add(marks, mark));
            }
            // SAFETY: the caller's promise, and each part was checked to have room for the lines.
            unsafe { parts.store(simd, &halves, to.data.as_mut_ptr().add(line * width + lane)) };
        }
    }
    simd.sum(marks)
}
