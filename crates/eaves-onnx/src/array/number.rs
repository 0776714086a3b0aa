//! ONNX's element-wise operators, on single numbers.

use std::cmp::Ordering;

use crate::Result;

#[derive(Clone, Copy, Debug)]
pub enum Number {
    Float(f32),
    Integer(i64),
    Bool(bool),
}

/// The types that a cast can have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Float,
    Int64,
    Int32,
    Bool,
}

/// Gives a macro the operations that have no attribute, by their names in recipes. `NanToZero` is `Where(IsNaN(x), 0, x)`.
macro_rules! with_plain_operations {
    ($user:ident) => {
        $user! {
            Abs, Add, And, Div, Equal, Greater, GreaterOrEqual, Less, LessOrEqual, Max, Min, Mul, NanToZero, Neg, Not, Or, Sqrt,
            Sub, Tanh, Where, Xor
        }
    };
}
pub(super) use with_plain_operations;

macro_rules! declare {
    ($($name:ident),*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Operation {
            Cast(Type),
            $($name,)*
        }

        impl Operation {
            /// The one of this name, if it has no attribute.
            pub fn plain(name: &str) -> Option<Self> {
                [$((stringify!($name), Self::$name)),*].into_iter().find(|(own, _)| *own == name).map(|(_, found)| found)
            }
        }
    };
}
with_plain_operations!(declare);

use Number::{Bool, Float, Integer};

impl Number {
    pub fn float(self) -> f32 {
        match self {
            Float(x) => x,
            Integer(x) => x as f32,
            Bool(x) => x.into(),
        }
    }

    pub fn integer(self) -> i64 {
        match self {
            Float(x) => x as i64,
            Integer(x) => x,
            Bool(x) => x.into(),
        }
    }

    /// Of the same type.
    pub fn zero(self) -> Self {
        match self {
            Float(_) => Float(0.0),
            Integer(_) => Integer(0),
            Bool(_) => Bool(false),
        }
    }

    pub fn is_true(self) -> bool {
        match self {
            Float(x) => x != 0.0,
            _ => self.integer() != 0,
        }
    }
}

/// Whether one can stand for the other, so NaN equals itself.
impl PartialEq for Number {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Float(a), Float(b)) => a.to_bits() == b.to_bits(),
            _ => self.integer() == other.integer(),
        }
    }
}

impl Operation {
    /// Whether adding the same integer to both operands changes nothing.
    pub fn depends_on_difference(self) -> bool {
        use Operation::*;
        matches!(self, Sub | Equal | Greater | GreaterOrEqual | Less | LessOrEqual)
    }

    pub fn apply(self, operands: &[Number]) -> Result<Number> {
        self.result(operands).ok_or_else(|| format!("{self:?} cannot take {operands:?}").into())
    }

    #[inline(always)]
    pub(super) fn result(self, operands: &[Number]) -> Option<Number> {
        use Operation::*;
        let compare = |holds: fn(Ordering) -> bool, a: Number, b: Number| match (a, b) {
            (Float(a), Float(b)) => Bool(a.partial_cmp(&b).is_some_and(holds)),
            _ => Bool(holds(a.integer().cmp(&b.integer()))),
        };
        Some(match (self, operands) {
            (Abs, &[Float(x)]) => Float(x.abs()),
            (Abs, &[Integer(x)]) => Integer(x.wrapping_abs()),
            (Add, &[Float(a), Float(b)]) => Float(a + b),
            (Add, &[Integer(a), Integer(b)]) => Integer(a.wrapping_add(b)),
            (And, &[Bool(a), Bool(b)]) => Bool(a & b),
            (Cast(Type::Float), &[x]) => Float(x.float()),
            (Cast(Type::Int64), &[x]) => Integer(x.integer()),
            (Cast(Type::Int32), &[x]) => Integer((x.integer() as i32).into()),
            (Cast(Type::Bool), &[x]) => Bool(x.is_true()),
            (Div, &[Float(a), Float(b)]) => Float(a / b),
            (Equal, &[a, b]) => compare(Ordering::is_eq, a, b),
            (Greater, &[a, b]) => compare(Ordering::is_gt, a, b),
            (GreaterOrEqual, &[a, b]) => compare(Ordering::is_ge, a, b),
            (Less, &[a, b]) => compare(Ordering::is_lt, a, b),
            (LessOrEqual, &[a, b]) => compare(Ordering::is_le, a, b),
            (Max | Min, &[Float(a), Float(b)]) if a.is_nan() || b.is_nan() => Float(f32::NAN),
            (Max, &[Float(a), Float(b)]) => Float(a.max(b)),
            (Max, &[Integer(a), Integer(b)]) => Integer(a.max(b)),
            (Min, &[Float(a), Float(b)]) => Float(a.min(b)),
            (Min, &[Integer(a), Integer(b)]) => Integer(a.min(b)),
            (Mul, &[Float(a), Float(b)]) => Float(a * b),
            (Mul, &[Integer(a), Integer(b)]) => Integer(a.wrapping_mul(b)),
            (NanToZero, &[Float(x)]) => Float(if x.is_nan() { 0.0 } else { x }),
            (Neg, &[Float(x)]) => Float(-x),
            (Neg, &[Integer(x)]) => Integer(x.wrapping_neg()),
            (Not, &[Bool(x)]) => Bool(!x),
            (Or, &[Bool(a), Bool(b)]) => Bool(a | b),
            (Sqrt, &[Float(x)]) => Float(x.sqrt()),
            (Sub, &[Float(a), Float(b)]) => Float(a - b),
            (Sub, &[Integer(a), Integer(b)]) => Integer(a.wrapping_sub(b)),
            (Tanh, &[Float(x)]) => Float(x.tanh()),
            (Where, &[Bool(condition), a, b]) => {
                if condition {
                    a
                } else {
                    b
                }
            }
            (Xor, &[Bool(a), Bool(b)]) => Bool(a ^ b),
            _ => return None,
        })
    }
}
