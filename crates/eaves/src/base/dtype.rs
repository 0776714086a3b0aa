//! Element types, and their exact scalar conversions.

use std::fmt;

use half::{bf16, f16};

use super::block::{BLOCK, BlockFormat, any_block, with_block_format};

/// The type of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// bfloat16.
    BF16,
    /// IEEE half precision.
    F16,
    /// 8-bit float with no infinities and a maximum of 448, for keys and values.
    F8E4M3,
    /// 8-bit float that is the high byte of an f16, for keys and values.
    F8E5M2,
    /// One byte, true unless zero, for masks.
    Bool,
    /// For page tables.
    I32,
    /// For page tables.
    I64,
    /// A [`Q8_0`](crate::Q8_0) block of 32 numbers, for keys and values. Shapes and strides count whole blocks.
    Q8_0,
    /// A [`Q4_0`](crate::Q4_0) block, likewise.
    Q4_0,
    /// A [`Q4_1`](crate::Q4_1) block, likewise.
    Q4_1,
    /// A [`Q5_0`](crate::Q5_0) block, likewise.
    Q5_0,
    /// A [`Q5_1`](crate::Q5_1) block, likewise.
    Q5_1,
    /// An [`IQ4_NL`](crate::IQ4_NL) block, likewise.
    #[allow(non_camel_case_types, reason = "it is ggml's name")]
    IQ4_NL,
}

impl DType {
    /// Bytes per element. A view must be aligned to that, unless it holds blocks.
    pub const fn size(self) -> usize {
        with_block_format!(self, |B| size_of::<B>(),
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::BF16 | Self::F16 => 2,
            Self::F8E4M3 | Self::F8E5M2 | Self::Bool => 1,
        )
    }

    /// The numbers in an element: 32 in a block, and else one.
    pub const fn numbers(self) -> usize {
        if self.is_block() { BLOCK } else { 1 }
    }

    pub(crate) const fn is_block(self) -> bool {
        matches!(self, any_block!())
    }

    /// The short name used in messages and plans, such as `bf16`.
    pub const fn name(self) -> &'static str {
        with_block_format!(self, |B| B::NAME,
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::BF16 => "bf16",
            Self::F16 => "f16",
            Self::F8E4M3 => "fp8-e4m3fn",
            Self::F8E5M2 => "fp8-e5m2",
            Self::Bool => "bool",
            Self::I32 => "i32",
            Self::I64 => "i64",
        )
    }

    /// Whether queries, outputs and biases may have this type.
    pub(crate) const fn is_wide_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::BF16 | Self::F16)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The bits of an fp8 e4m3fn number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct F8E4M3(pub u8);

/// The bits of an fp8 e5m2 number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct F8E5M2(pub u8);

impl F8E4M3 {
    /// The exact value.
    #[inline(always)]
    pub fn to_f32(self) -> f32 {
        let magnitude = u16::from(self.0 & 0x7f);
        let sign = u16::from(self.0 & 0x80) << 8;
        if magnitude == 0x7f { f32::NAN } else { f16_to_f32(sign | magnitude << 7) * 256.0 }
    }

    /// The nearest value, ties to even. The format has no infinity, so what rounds beyond ±448 is NaN.
    #[inline(always)]
    pub fn from_f32(value: f32) -> Self {
        Self(round_to_fp8(value, 3, 7, 480.0))
    }
}

impl F8E5M2 {
    /// The exact value.
    #[inline(always)]
    pub fn to_f32(self) -> f32 {
        f16_to_f32(u16::from(self.0) << 8)
    }

    /// The nearest value, ties to even. What rounds beyond ±57,344 is infinite.
    #[inline(always)]
    pub fn from_f32(value: f32) -> Self {
        Self(round_to_fp8(value, 2, 15, 65536.0))
    }
}

/// `overflow` is the number that the code after the largest one would stand for.
#[inline(always)]
fn round_to_fp8(value: f32, fraction_bits: u32, bias: u32, overflow: f32) -> u8 {
    let sign = (value.to_bits() >> 24) as u8 & 0x80;
    if value.is_nan() {
        return sign | 0x7f;
    }
    sign | round_magnitude(value.abs().min(overflow), fraction_bits, bias) as u8
}

/// The bits of the nearest number in a narrower format, for a magnitude within its range.
#[inline(always)]
fn round_magnitude(magnitude: f32, fraction_bits: u32, bias: u32) -> u32 {
    let dropped = 23 - fraction_bits;
    let bits = magnitude.to_bits();
    if bits < (128 - bias) << 23 {
        // Beside this power of two, f32's last place is the narrow format's subnormal step.
        let anchor = f32::from_bits((128 - bias + dropped) << 23);
        (magnitude + anchor).to_bits() - anchor.to_bits()
    } else {
        (bits - ((127 - bias) << 23) + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped
    }
}

/// Unlike `half`'s conversion this one vectorises, and it forms no f32 denormal for the CPU to flush.
#[inline(always)]
pub(crate) fn f16_to_f32(bits: u16) -> f32 {
    let magnitude = u32::from(bits & 0x7fff);
    let wide = match magnitude {
        0..0x400 => (magnitude as i32 as f32 / 16_777_216.0).to_bits(),
        0x7c00.. => magnitude << 13 | 0x7f80_0000,
        _ => (magnitude << 13) + (112 << 23),
    };
    f32::from_bits(wide | u32::from(bits & 0x8000) << 16)
}

/// Rounds to nearest even, in a form that vectorises.
#[inline(always)]
pub(crate) fn f32_to_f16(value: f32) -> u16 {
    let magnitude = if value.is_nan() { 0x7e00 } else { round_magnitude(value.abs().min(65536.0), 10, 15) };
    (value.to_bits() >> 16 & 0x8000 | magnitude) as u16
}

/// Rounds to nearest even, in a form that vectorises.
#[inline(always)]
pub(crate) fn f32_to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded =
        if value.is_nan() { bits | 0x40_0000 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
    (rounded >> 16) as u16
}

pub(super) mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a [`View`](crate::View) can hold.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The matching [`DType`].
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f32 => F32, f64 => F64, bf16 => BF16, f16 => F16, F8E4M3 => F8E4M3, F8E5M2 => F8E5M2);
elements!(bool => Bool, i32 => I32, i64 => I64);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sixteen_bit_conversions_agree_with_half() {
        for bits in 0..=u16::MAX {
            let (ours, theirs) = (f16_to_f32(bits), f16::from_bits(bits).to_f32());
            assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(), "{bits:#x}");
        }
        let ties = (0..1 << 20).map(|high| high << 12);
        for value in (0..=u32::MAX).step_by(4099).chain(ties).map(f32::from_bits) {
            if value.is_nan() {
                assert!(f16::from_bits(f32_to_f16(value)).is_nan());
                assert!(bf16::from_bits(f32_to_bf16(value)).is_nan());
            } else {
                assert_eq!(f32_to_f16(value), f16::from_f32(value).to_bits(), "{value}");
                assert_eq!(f32_to_bf16(value), bf16::from_f32(value).to_bits(), "{value}");
            }
        }
    }

    #[test]
    fn fp8_round_trips_rounds_to_even_and_overflows() {
        for bits in 0..=u8::MAX {
            if F8E4M3(bits).to_f32().is_finite() {
                assert_eq!(F8E4M3::from_f32(F8E4M3(bits).to_f32()).0, bits);
            }
            if F8E5M2(bits).to_f32().is_finite() {
                assert_eq!(F8E5M2::from_f32(F8E5M2(bits).to_f32()).0, bits);
            }
        }
        assert_eq!([17.0, 19.0, -464.0].map(|x| F8E4M3::from_f32(x).to_f32()), [16.0, 20.0, -448.0]);
        assert!([464.1, -1e9, f32::INFINITY].iter().all(|&x| F8E4M3::from_f32(x).to_f32().is_nan()));
        assert_eq!([9.0, 11.0, 61439.0].map(|x| F8E5M2::from_f32(x).to_f32()), [8.0, 12.0, 57344.0]);
        assert!(
            [61440.0, -1e9, f32::INFINITY].iter().all(|&x| F8E5M2::from_f32(x).to_f32() == x * f32::INFINITY)
        );
    }
}
