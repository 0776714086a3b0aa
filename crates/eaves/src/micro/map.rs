//! One element-wise operation over columns of vectors: a step of a traced function.

use std::cell::Cell;

use crate::base::dtype::{f16_to_f32, f32_to_bf16, f32_to_f16};
use crate::base::{Real, fault};
use crate::simd::{Simd, math};

/// An operation on up to three numbers `a`, `b` and `c`. Truth is 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MapOp {
    Copy,
    Add,
    Sub,
    Mul,
    Div,
    /// The remainder of integers, with the sign of `b`.
    Remainder,
    /// NaN where either is.
    Min,
    Max,
    Abs,
    Floor,
    /// To nearest even.
    Round,
    /// The whole part. Where an i64 cannot hold that, its lowest value, as x86-64 has it.
    ToInteger,
    /// The nearest number of that type.
    ToSingle,
    ToBf16,
    ToHalf,
    Sqrt,
    Exp,
    Tanh,
    Less,
    LessOrEqual,
    Equal,
    /// `b` where `a` is not zero, else `c`.
    Select,
    /// The index `a` into an axis of size `b`, counted from its end if negative. NaN where it is out of range.
    Wrap,
    /// The first lane of `a` in all lanes.
    Spread,
}

/// Vectors that lie `step` elements apart, from `data[start]` on. Columns may overlap.
#[derive(Clone, Copy)]
pub(crate) struct Column<'a, T> {
    pub data: &'a [Cell<T>],
    pub start: usize,
    pub step: isize,
}

impl<'a, T> Column<'a, T> {
    /// The lanes of one vector.
    #[inline]
    pub fn vector(&self, index: usize, lanes: usize) -> &'a [Cell<T>] {
        &self.data[self.start.wrapping_add_signed(index as isize * self.step)..][..lanes]
    }

    /// Its first vector, if `count` of them fit.
    #[inline(always)]
    fn origin(&self, count: usize, lanes: usize) -> *mut T {
        let last =
            (count as isize - 1).checked_mul(self.step).and_then(|to| self.start.checked_add_signed(to));
        match (last, self.data.len().checked_sub(lanes)) {
            (Some(last), Some(limit)) if last.max(self.start) <= limit => {
                self.data.as_ptr().cast::<T>().cast_mut().wrapping_add(self.start)
            }
            _ => fault(),
        }
    }
}

/// Writes `count` vectors, in order. There must be at least one, and all three operands must have that many.
#[inline(always)]
pub(crate) fn map<S: Simd>(
    simd: S,
    op: MapOp,
    [a, b, c]: &[Column<'_, S::Real>; 3],
    to: &Column<'_, S::Real>,
    count: usize,
) {
    let (mut at_a, mut at_b) = (a.origin(count, S::LANES), b.origin(count, S::LANES));
    let (mut at_c, mut at_to) = (c.origin(count, S::LANES), to.origin(count, S::LANES));
    let steps = [a.step, b.step, c.step, to.step];
    let (zero, one) = (simd.zero(), simd.splat(S::Real::ONE));
    macro_rules! each {
        (|$a:pat_param, $b:pat_param, $c:pat_param| $result:expr) => {
            for _ in 0..count {
                // SAFETY: `origin` found that the first vector and the last fit, and cells may be written.
                let ($a, $b, $c) = unsafe { (simd.load(at_a), simd.load(at_b), simd.load(at_c)) };
                let result = $result;
                // SAFETY: likewise.
                unsafe { simd.store(at_to, result) };
                (at_a, at_b) = (at_a.wrapping_offset(steps[0]), at_b.wrapping_offset(steps[1]));
                (at_c, at_to) = (at_c.wrapping_offset(steps[2]), at_to.wrapping_offset(steps[3]));
            }
        };
    }
    macro_rules! each_lane {
        (|$lane:ident| $result:expr) => {
            each!(|a, _, _| {
                let mut lanes = simd.to_array(a);
                for $lane in &mut lanes[..S::LANES] {
                    *$lane = $result;
                }
                simd.get(&lanes, 0)
            })
        };
    }
    match op {
        MapOp::Copy => each!(|a, _, _| a),
        MapOp::Add => each!(|a, b, _| simd.add(a, b)),
        MapOp::Sub => each!(|a, b, _| simd.sub(a, b)),
        MapOp::Mul => each!(|a, b, _| simd.mul(a, b)),
        MapOp::Div => each!(|a, b, _| simd.div(a, b)),
        MapOp::Remainder => each!(|a, b, _| simd.sub(a, simd.mul(b, floor(simd, simd.div(a, b))))),
        MapOp::Min => each!(|a, b, _| simd.select(simd.equal(a, a), simd.min(a, b), a)),
        MapOp::Max => each!(|a, b, _| simd.select(simd.equal(a, a), simd.max(a, b), a)),
        MapOp::Abs => each!(|a, _, _| simd.abs(a)),
        MapOp::Floor => each!(|a, _, _| floor(simd, a)),
        MapOp::Round => each!(|a, _, _| round(simd, a)),
        MapOp::ToInteger => each!(|a, _, _| {
            let (whole, lowest) = (floor(simd, simd.abs(a)), S::Real::of(i64::MIN as f64));
            let signed = simd.select(simd.less(a, zero), simd.sub(zero, whole), whole);
            simd.select(simd.less(whole, simd.splat(-lowest)), signed, simd.splat(lowest))
        }),
        MapOp::ToSingle => each_lane!(|lane| S::Real::of_f32(lane.to_f32())),
        MapOp::ToBf16 => {
            each_lane!(|lane| S::Real::of_f32(f32::from_bits(u32::from(f32_to_bf16(to_odd(*lane))) << 16)));
        }
        MapOp::ToHalf => each_lane!(|lane| S::Real::of_f32(f16_to_f32(f32_to_f16(to_odd(*lane))))),
        MapOp::Sqrt => each_lane!(|lane| lane.sqrt()),
        MapOp::Exp => each!(|a, _, _| math::exp_of_any(simd, a)),
        MapOp::Tanh => each!(|a, _, _| math::tanh(simd, a, S::Real::ONE)),
        MapOp::Less => each!(|a, b, _| simd.select(simd.less(a, b), one, zero)),
        MapOp::LessOrEqual => {
            each!(|a, b, _| simd.select(simd.less(a, b), one, simd.select(simd.equal(a, b), one, zero)));
        }
        MapOp::Equal => each!(|a, b, _| simd.select(simd.equal(a, b), one, zero)),
        MapOp::Select => each!(|a, b, c| simd.select(simd.equal(a, zero), c, b)),
        MapOp::Wrap => each!(|a, b, _| {
            let (index, nan) =
                (simd.select(simd.less(a, zero), simd.add(a, b), a), simd.splat(S::Real::of(f64::NAN)));
            simd.select(simd.less(index, zero), nan, simd.select(simd.less(index, b), index, nan))
        }),
        MapOp::Spread => each!(|a, _, _| simd.splat(simd.to_array(a)[0])),
    }
}

/// The f32 on either side whose last bit is set, unless one is exact. Rounding that further is as good as rounding once.
#[inline(always)]
fn to_odd<T: Real>(x: T) -> f32 {
    let near = x.to_f32();
    let (is_past, is_short) = (T::of_f32(near).abs() > x.abs(), T::of_f32(near).abs() < x.abs());
    f32::from_bits(near.to_bits().wrapping_sub(is_past.into()) | u32::from(is_past | is_short))
}

#[inline(always)]
fn round<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // From this magnitude on, every number is whole.
    let whole = S::Real::ROUNDER / S::Real::of(1.5);
    let (size, whole) = (simd.abs(x), simd.splat(whole));
    let rounded = simd.select(simd.less(size, whole), simd.sub(simd.add(size, whole), whole), size);
    // A product keeps the sign of a zero, and so does a zero that is passed on.
    let positive = simd.select(simd.less(simd.zero(), x), rounded, x);
    simd.select(simd.less(x, simd.zero()), simd.mul(rounded, simd.splat(-S::Real::ONE)), positive)
}

#[inline(always)]
fn floor<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let nearest = round(simd, x);
    simd.select(simd.less(x, nearest), simd.sub(nearest, simd.splat(S::Real::ONE)), nearest)
}

#[inline(always)]
pub(crate) fn nonzero<T: Real>(from: &[T], to: &mut [bool]) {
    for (to, &value) in to.iter_mut().zip(from) {
        *to = value != T::ZERO;
    }
}
