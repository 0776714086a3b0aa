//! The two types that sums are kept in.

use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};

use super::{DType, Element};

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
    /// `c` in `2^x = 1 + c[0] x + c[1] x^2 + ...` on [-0.5, 0.5].
    const EXP2: &'static [Self];
    const TANH: Tanh<Self>;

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
    /// A whole number below `1 / EPSILON` as it is. A negative one or NaN gives more than that.
    fn to_index(self) -> usize;
    fn tagged(data: &mut [Self]) -> Reals<'_>;
    fn untagged<'s>(data: &'s mut Reals<'_>) -> Option<&'s mut [Self]>;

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

/// A slice of either type, for code that is not generic.
pub(crate) enum Reals<'a> {
    Single(&'a mut [f32]),
    Double(&'a mut [f64]),
}

/// `tanh(x) = x P(x^2) / Q(x^2)`, with the coefficients from the constant one up.
pub(crate) struct Tanh<T: 'static> {
    pub p: &'static [T],
    pub q: &'static [T],
    /// Whether the ratio is taken at `x / 2` and the angle then doubled, which shrinks its rounding errors.
    pub by_halves: bool,
    /// Where the result is exactly one.
    pub limit: T,
}

macro_rules! real {
    ($real:ident, $tag:ident, $exp2:expr, $tanh:expr) => {
        impl Real for $real {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const INFINITY: Self = $real::INFINITY;
            const HIDDEN: Self = $real::NEG_INFINITY;
            const EXPONENT_BIAS: Self = ($real::MAX_EXP - 1) as $real;
            const ROUNDER: Self = 1.5 / $real::EPSILON;
            const EXP2: &'static [Self] = $exp2;
            const TANH: Tanh<Self> = $tanh;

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
            #[inline(always)]
            fn to_index(self) -> usize {
                let whole = 1.0 / $real::EPSILON;
                (self + whole).to_bits().wrapping_sub(whole.to_bits()).try_into().unwrap_or(usize::MAX)
            }
            fn tagged(data: &mut [Self]) -> Reals<'_> {
                Reals::$tag(data)
            }
            fn untagged<'s>(data: &'s mut Reals<'_>) -> Option<&'s mut [Self]> {
                if let Reals::$tag(data) = data { Some(data) } else { None }
            }
        }
    };
}

/// A minimax fit, within 1e-7.
#[expect(clippy::approx_constant, reason = "a fitted coefficient")]
const EXP2_F32: [f32; 5] = [0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727];

/// A minimax fit, within 1.3e-8.
const TANH_F32: Tanh<f32> = Tanh {
    p: &[1.0, 0.1341586, 0.0035370789, 2.129939e-5, 1.433303e-8],
    q: &[1.0, 0.46749187, 0.026034493, 0.0003353773, 8.1718906e-7],
    by_halves: false,
    limit: 8.499991,
};

/// Taylor's series, cut where a term falls under f64's precision.
const EXP2_F64: [f64; 13] = {
    let mut terms = [std::f64::consts::LN_2; 13];
    let mut power = 1;
    while power < terms.len() {
        terms[power] *= terms[power - 1] / (power + 1) as f64;
        power += 1;
    }
    terms
};

/// The numerator and denominator of Lambert's continued fraction, `1 / (1 + u / (3 + u / (5 + ...)))`.
const LAMBERT: [[f64; 11]; 2] = {
    let (mut p, mut q) = ([0.0; 11], [0.0; 11]);
    q[0] = 1.0;
    // From the innermost level out: `p / q` becomes `q / (odd q + u p)`, scaled by `odd` to keep `q[0]` at one.
    let mut level = 2 * p.len() - 1;
    while level > 0 {
        let (odd, mut power) = ((2 * level - 1) as f64, p.len());
        while power > 0 {
            power -= 1;
            let lower = if power == 0 { 0.0 } else { p[power - 1] };
            (p[power], q[power]) = (q[power] / odd, q[power] + lower / odd);
        }
        level -= 1;
    }
    [p, q]
};
const TANH_F64: Tanh<f64> = Tanh { p: &LAMBERT[0], q: &LAMBERT[1], by_halves: true, limit: 20.0 };

real!(f32, Single, &EXP2_F32, TANH_F32);
real!(f64, Double, &EXP2_F64, TANH_F64);
