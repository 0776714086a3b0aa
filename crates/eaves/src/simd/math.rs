//! Functions built from the vector operations.

use super::Simd;
use crate::base::{Real, Tanh, fault};

/// `c[0] + c[1] x + c[2] x^2 + ...`
#[inline(always)]
fn polynomial<S: Simd>(simd: S, coefficients: &[S::Real], x: S::Vector) -> S::Vector {
    let Some((&highest, rest)) = coefficients.split_last() else { return simd.zero() };
    let mut sum = simd.splat(highest);
    for &coefficient in rest.iter().rev() {
        sum = simd.mul_add(sum, x, simd.splat(coefficient));
    }
    sum
}

/// `e^x` for `x` up to about zero, within `2 + 1.5 |x|` ULPs. Exact at 0 and -inf; NaN stays NaN.
#[inline(always)]
pub(crate) fn exp<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    exp_each(simd, S::Real::EXP2, [x])[0]
}

/// [`exp`] of any `x`. It may be infinite from half a power of two below the largest number on.
#[inline(always)]
pub(crate) fn exp_of_any<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // Its power of two is infinite, and a larger one's would wrap around.
    let limit = (S::Real::EXPONENT_BIAS + S::Real::of(1.25)) * S::Real::of(std::f64::consts::LN_2);
    exp(simd, simd.min(simd.splat(limit), x))
}

/// [`exp`] by this series for `2^x`. It goes step by step through all the vectors, because each one's steps depend on
/// each other, and a CPU does not look far enough ahead to overlap them by itself.
#[inline(always)]
pub(crate) fn exp_each<S: Simd, const N: usize>(
    simd: S,
    series: &[S::Real],
    x: [S::Vector; N],
) -> [S::Vector; N] {
    let Some((&highest, lower)) = series.split_last() else { fault() };
    let (mut whole, mut rest, mut power) = (x, x, [simd.splat(highest); N]);
    for index in 0..N {
        (whole[index], rest[index]) = simd.split_log2(x[index]);
    }
    for &coefficient in lower.iter().rev() {
        for index in 0..N {
            power[index] = simd.mul_add(power[index], rest[index], simd.splat(coefficient));
        }
    }
    for index in 0..N {
        power[index] = simd.mul_add(power[index], rest[index], simd.splat(S::Real::ONE));
    }
    for index in 0..N {
        power[index] = simd.times_pow2(power[index], whole[index]);
    }
    power
}

/// `tanh(x * factor)`, within 4 ULPs. NaN stays NaN.
#[inline(always)]
pub(crate) fn tanh<S: Simd>(simd: S, x: S::Vector, factor: S::Real) -> S::Vector {
    let Tanh { p, q, by_halves, limit } = S::Real::TANH;
    let part = S::Real::of(if by_halves { 0.5 } else { 1.0 });
    let x = simd.mul(x, simd.splat(factor * part));
    let x = simd.min(simd.splat(limit * part), simd.max(simd.splat(-limit * part), x));
    let square = simd.mul(x, x);
    let ratio = simd.div(simd.mul(x, polynomial(simd, p, square)), polynomial(simd, q, square));
    if by_halves {
        simd.div(simd.add(ratio, ratio), simd.mul_add(ratio, ratio, simd.splat(S::Real::ONE)))
    } else {
        ratio
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::portable::Portable;

    fn check<T: Real>(epsilon: f64) {
        let simd = Portable::<T>::default();
        let exp = |x: f64| exp(simd, [T::of(x); 4])[0].to_f64();
        let tanh = |x: f64| tanh(simd, [T::of(x); 4], T::ONE)[0].to_f64();
        for x in (1..80_000).map(|step| f64::from(step) / 1024.0) {
            assert!((exp(-x) / (-x).exp() - 1.0).abs() < (2.0 + 1.5 * x) * epsilon, "exp(-{x})");
            for x in [x, -x / 16.0, x / 65536.0] {
                assert!((tanh(x) / x.tanh() - 1.0).abs() < 4.0 * epsilon, "tanh({x})");
            }
        }
        assert_eq!([exp(0.0), exp(f64::NEG_INFINITY), exp(-3e38), tanh(f64::INFINITY)], [1.0, 0.0, 0.0, 1.0]);
        assert!(exp(f64::NAN).is_nan() && tanh(f64::NAN).is_nan());
    }

    #[test]
    fn errors_are_within_the_stated_ulps() {
        check::<f32>(f32::EPSILON.into());
        check::<f64>(f64::EPSILON);
    }
}
