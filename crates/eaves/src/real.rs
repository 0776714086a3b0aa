//! The two types that sums are kept in.

use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};

use crate::{DType, Element};

/// f32 or f64. Every bit pattern is a value, which scratch memory relies on.
pub(crate) trait Real:
    Element
    + PartialOrd
    + AddAssign
    + Neg<Output = Self>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    const ZERO: Self;
    const ONE: Self;
    const INFINITY: Self;
    /// The score of a hidden key.
    const HIDDEN: Self;
    const EXPONENT_BIAS: Self;
    /// Adding this rounds a small number to an integer, which lands in the low bits.
    const ROUNDER: Self;
    /// `c` in `2^x = 1 + c[0] x + c[1] x^2 + ...` on [0, 1], fitted for the relative error of `2^x`.
    const EXP2: &'static [Self];
    /// The same series, fitted for the relative error of `2^x - 1`.
    const EXP2_MINUS_ONE: &'static [Self];

    fn of(value: f64) -> Self;
    fn of_f32(value: f32) -> Self;
    fn to_f64(self) -> f64;
    fn to_f32(self) -> f32;
    fn abs(self) -> Self;
    fn exp(self) -> Self;
    fn ln(self) -> Self;
    fn sqrt(self) -> Self;
    /// Fused, so only for CPUs that have the instruction.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The same number, which the compiler can no longer gather into a vector with others.
    fn in_register(self) -> Self;
    /// Shifts the low bits into the exponent field.
    fn low_bits_as_exponent(self) -> Self;

    #[inline(always)]
    fn is_finite(self) -> bool {
        self.abs() < Self::INFINITY
    }

    /// `other` where either is NaN, as the vector instruction has it.
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        if self > other { self } else { other }
    }

    #[inline(always)]
    fn is(dtype: DType) -> bool {
        dtype == Self::DTYPE
    }
}

macro_rules! real {
    ($real:ident, $exp2:expr, $exp2_minus_one:expr) => {
        impl Real for $real {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const INFINITY: Self = $real::INFINITY;
            const HIDDEN: Self = $real::NEG_INFINITY;
            const EXPONENT_BIAS: Self = ($real::MAX_EXP - 1) as $real;
            const ROUNDER: Self = 1.5 / $real::EPSILON;
            const EXP2: &'static [Self] = $exp2;
            const EXP2_MINUS_ONE: &'static [Self] = $exp2_minus_one;

            #[inline(always)]
            fn of(value: f64) -> Self {
                value as $real
            }
            #[inline(always)]
            fn of_f32(value: f32) -> Self {
                value as $real
            }
            #[inline(always)]
            fn to_f64(self) -> f64 {
                self as f64
            }
            #[inline(always)]
            fn to_f32(self) -> f32 {
                self as f32
            }
            #[inline(always)]
            fn abs(self) -> Self {
                $real::abs(self)
            }
            fn exp(self) -> Self {
                $real::exp(self)
            }
            fn ln(self) -> Self {
                $real::ln(self)
            }
            #[inline(always)]
            fn sqrt(self) -> Self {
                $real::sqrt(self)
            }
            #[inline(always)]
            fn mul_add(self, factor: Self, addend: Self) -> Self {
                $real::mul_add(self, factor, addend)
            }
            #[inline(always)]
            fn in_register(self) -> Self {
                #[allow(unused_mut, reason = "other architectures leave it as it is")]
                let mut value = self;
                // SAFETY: there is no instruction.
                #[cfg(target_arch = "x86_64")]
                unsafe {
                    std::arch::asm!("/* {0} */", inout(xmm_reg) value, options(nomem, nostack, preserves_flags));
                }
                // SAFETY: there is no instruction.
                #[cfg(target_arch = "aarch64")]
                unsafe {
                    std::arch::asm!("/* {0:v} */", inout(vreg) value, options(nomem, nostack, preserves_flags));
                }
                value
            }
            #[inline(always)]
            fn low_bits_as_exponent(self) -> Self {
                $real::from_bits(self.to_bits() << ($real::MANTISSA_DIGITS - 1))
            }
        }
    };
}

/// Minimax fits, within 8.3e-8 and 1.2e-8.
const EXP2_F32: [f32; 5] = [0.6931513, 0.24016444, 0.05579993, 0.009017006, 0.0018671417];
#[expect(clippy::approx_constant, reason = "a fitted coefficient")]
const EXP2_MINUS_ONE_F32: [f32; 6] =
    [0.6931472, 0.24022713, 0.055496566, 0.009650651, 0.0012710046, 0.00020745648];

/// Taylor's series, cut where a term falls under f64's precision.
const EXP2_F64: [f64; 17] = {
    let mut terms = [std::f64::consts::LN_2; 17];
    let mut power = 1;
    while power < terms.len() {
        terms[power] *= terms[power - 1] / (power + 1) as f64;
        power += 1;
    }
    terms
};

real!(f32, &EXP2_F32, &EXP2_MINUS_ONE_F32);
real!(f64, &EXP2_F64, &EXP2_F64);
