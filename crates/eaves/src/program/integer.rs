//! The operations on integers that floats cannot do: those on bits, and all of them past 2^52.
//!
//! Such large integers are *packed*: an f64 register holds the bits of an i64. The meanings are torch's, so
//! results wrap around.

use std::cell::Cell;

use crate::base::Real;

#[derive(Clone, Copy)]
enum Kind {
    Copy,
    /// The nearest f32. Going through an f64 would round twice.
    ToSingle,
    Add,
    Sub,
    Mul,
    FloorDivide,
    Remainder,
    Pow,
    Abs,
    Min,
    Max,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    Less,
    LessOrEqual,
    Equal,
}

#[derive(Clone, Copy)]
pub(super) struct IntegerOp {
    kind: Kind,
    reads_packed: bool,
    writes_packed: bool,
}

impl IntegerOp {
    /// With how many operands it takes. A comparison's result is never packed.
    pub fn named(name: &str) -> Option<(Self, usize)> {
        let (name, packed) = name.strip_prefix("packed_").map_or((name, false), |rest| (rest, true));
        let (kind, reads_packed, writes_packed) = match name {
            "pack" => (Kind::Copy, false, true),
            "unpack" => (Kind::Copy, true, false),
            "unpack_f32" => (Kind::ToSingle, true, false),
            "lt" => (Kind::Less, packed, false),
            "le" => (Kind::LessOrEqual, packed, false),
            "eq" => (Kind::Equal, packed, false),
            "add" => (Kind::Add, packed, packed),
            "sub" => (Kind::Sub, packed, packed),
            "mul" => (Kind::Mul, packed, packed),
            "floor_divide" => (Kind::FloorDivide, packed, packed),
            "remainder" => (Kind::Remainder, packed, packed),
            "whole_pow" => (Kind::Pow, packed, packed),
            "abs" => (Kind::Abs, packed, packed),
            "min" => (Kind::Min, packed, packed),
            "max" => (Kind::Max, packed, packed),
            "and" => (Kind::And, packed, packed),
            "or" => (Kind::Or, packed, packed),
            "xor" => (Kind::Xor, packed, packed),
            "shift_left" => (Kind::ShiftLeft, packed, packed),
            "shift_right" => (Kind::ShiftRight, packed, packed),
            _ => return None,
        };
        let arity = if matches!(kind, Kind::Copy | Kind::ToSingle | Kind::Abs) { 1 } else { 2 };
        Some((Self { kind, reads_packed, writes_packed }, arity))
    }

    /// Runs over the lanes of the operands and the result. A division by zero gives zero.
    #[inline(never)]
    pub fn run<T: Real>(self, [a, b, to]: [&[Cell<T>]; 3]) {
        let read = |lane: &Cell<T>| {
            let held = lane.get().to_f64();
            if self.reads_packed { held.to_bits().cast_signed() } else { held as i64 }
        };
        let held = |x: i64| if self.writes_packed { f64::from_bits(x.cast_unsigned()) } else { x as f64 };
        macro_rules! each {
            (|$a:pat_param, $b:pat_param| $result:expr) => {
                for ((a, b), to) in a.iter().zip(b).zip(to) {
                    let ($a, $b) = (read(a), read(b));
                    to.set(T::of(held($result)));
                }
            };
        }
        match self.kind {
            Kind::Copy => each!(|a, _| a),
            Kind::ToSingle => a.iter().zip(to).for_each(|(a, to)| to.set(T::of_f32(read(a) as f32))),
            Kind::Add => each!(|a, b| a.wrapping_add(b)),
            Kind::Sub => each!(|a, b| a.wrapping_sub(b)),
            Kind::Mul => each!(|a, b| a.wrapping_mul(b)),
            Kind::FloorDivide => each!(|a, b| divide(a, b).0),
            Kind::Remainder => each!(|a, b| divide(a, b).1),
            Kind::Pow => each!(|a, b| power(a, b)),
            Kind::Abs => each!(|a, _| a.wrapping_abs()),
            Kind::Min => each!(|a, b| a.min(b)),
            Kind::Max => each!(|a, b| a.max(b)),
            Kind::And => each!(|a, b| a & b),
            Kind::Or => each!(|a, b| a | b),
            Kind::Xor => each!(|a, b| a ^ b),
            Kind::ShiftLeft => each!(|a, b| if (0..64).contains(&b) { a << b } else { 0 }),
            Kind::ShiftRight => each!(|a, b| a >> b.cast_unsigned().min(63)),
            Kind::Less => each!(|a, b| (a < b).into()),
            Kind::LessOrEqual => each!(|a, b| (a <= b).into()),
            Kind::Equal => each!(|a, b| (a == b).into()),
        }
    }
}

/// The quotient rounded down, and the remainder, which has the sign of `b`.
fn divide(a: i64, b: i64) -> (i64, i64) {
    if b == 0 {
        return (0, 0);
    }
    let (quotient, rest) = (a.wrapping_div(b), a.wrapping_rem(b));
    if rest != 0 && (rest < 0) != (b < 0) { (quotient - 1, rest + b) } else { (quotient, rest) }
}

/// A negative exponent gives the whole part of the fraction.
fn power(base: i64, exponent: i64) -> i64 {
    if exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    // `wrapping_pow` takes no exponent past 2^32.
    let (low, high) = (exponent.unsigned_abs() as u32, (exponent.unsigned_abs() >> 32) as u32);
    base.wrapping_pow(low).wrapping_mul(base.wrapping_pow(high).wrapping_pow(1 << 16).wrapping_pow(1 << 16))
}
