//! Functions built from the vector operations.

use std::f64::consts::LOG2_E;

use super::Simd;
use crate::real::Real;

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
    let (floor, rest) = simd.split(simd.mul(x, simd.splat(S::Real::of(LOG2_E))));
    let power = simd.mul_add(polynomial(simd, S::Real::EXP2, rest), rest, simd.splat(S::Real::ONE));
    simd.times_pow2(power, floor)
}

/// `tanh(x * factor)` for a positive factor, within 4 ULPs, as `m / (m + 2)` with `m = e^(2|x|) - 1`.
#[inline(always)]
pub(crate) fn tanh<S: Simd>(simd: S, x: S::Vector, factor: S::Real) -> S::Vector {
    let (one, saturated) = (simd.splat(S::Real::ONE), simd.splat(S::Real::of(60.0)));
    let exponent = simd.mul(simd.abs(x), simd.splat(factor * S::Real::of(2.0 * LOG2_E)));
    let (floor, rest) = simd.split(simd.select(simd.less(saturated, exponent), saturated, exponent));
    let power = simd.times_pow2(one, floor);
    let excess = simd.mul(polynomial(simd, S::Real::EXP2_MINUS_ONE, rest), rest);
    let m = simd.mul_add(power, excess, simd.sub(power, one));
    let magnitude = simd.div(m, simd.add(m, simd.add(one, one)));
    simd.select(simd.less(x, simd.zero()), simd.sub(simd.zero(), magnitude), magnitude)
}

/// The largest lane. A NaN may or may not count.
#[inline(always)]
pub(crate) fn largest<S: Simd>(simd: S, vector: S::Vector) -> S::Real {
    let mut lanes = simd.to_array(vector);
    let mut half = S::LANES / 2;
    while half > 0 {
        for lane in 0..half {
            lanes[lane] = lanes[lane].max(lanes[lane + half]);
        }
        half /= 2;
    }
    lanes[0]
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
