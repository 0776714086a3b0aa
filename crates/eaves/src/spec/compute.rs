//! The caller's choice of products.

use std::fmt;
use std::str::FromStr;

use crate::base::{Error, error};

/// The type of the multiplications. Softmax and sums are f32, or f64 for f64 inputs, in any case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compute {
    /// Where they are faster: int16 for block formats, and bf16 or f16 where q, k and v all have that type. Else f32.
    #[default]
    Auto,
    /// f32 products.
    F32,
    /// The CPU's own bf16 products. An error where it has none.
    BF16,
    /// Permits scaled 16-bit integer products where they pay.
    Int16,
    /// Permits the CPU's own f16 products where they pay, which is in decode from f16 keys and values. An error where it
    /// has none.
    F16,
    /// Permits 8-bit products of queries with keys in blocks, where they pay. Queries are rounded as ggml rounds them for
    /// such keys. Otherwise it means [`Int16`](Self::Int16).
    Int8,
    /// Permits products of numbers that are split into two bf16 parts, which keep 16 bits, where a matrix unit makes them pay.
    BF16x2,
    /// The same with three parts, which are as exact as f32.
    BF16x3,
}

impl Compute {
    pub(crate) const ALL: [Self; 8] =
        [Self::Auto, Self::F32, Self::BF16, Self::F16, Self::Int16, Self::Int8, Self::BF16x2, Self::BF16x3];

    /// The name that [`FromStr`] reads.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::F32 => "f32",
            Self::BF16 => "bf16",
            Self::F16 => "f16",
            Self::Int16 => "int16",
            Self::Int8 => "int8",
            Self::BF16x2 => "bf16x2",
            Self::BF16x3 => "bf16x3",
        }
    }
}

impl fmt::Display for Compute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Compute {
    type Err = Error;

    #[inline(never)]
    fn from_str(name: &str) -> Result<Self, Error> {
        let known = Self::ALL.into_iter().find(|compute| compute.name() == name);
        known.ok_or_else(|| {
            error!(
                Value,
                "compute is {name:?}; the choices are auto, f32, bf16, f16, int16, int8, bf16x2 and bf16x3"
            )
        })
    }
}
