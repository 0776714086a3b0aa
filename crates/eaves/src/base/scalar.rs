//! Conversions of one element.

use super::block::any_block;
use super::dtype::{f16_to_f32, f32_to_bf16, f32_to_f16};
use super::{DType, F8E4M3, F8E5M2, Real, fault};

/// Reads one element. A bool reads as the bias that means the same: 0 or -inf.
///
/// # Safety
/// `from` must point to a readable, aligned element of `dtype`.
#[inline(always)]
pub(crate) unsafe fn read<T: Real>(dtype: DType, from: *const u8) -> T {
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            DType::F32 => T::of_f32(*from.cast()),
            DType::F64 => T::of(*from.cast()),
            DType::BF16 => T::of_f32(f32::from_bits(u32::from(*from.cast::<u16>()) << 16)),
            DType::F16 => T::of_f32(f16_to_f32(*from.cast())),
            DType::F8E4M3 => T::of_f32(F8E4M3(*from).to_f32()),
            DType::F8E5M2 => T::of_f32(F8E5M2(*from).to_f32()),
            DType::Bool => [T::HIDDEN, T::ZERO][usize::from(*from != 0)],
            DType::I32 => T::of(f64::from(*from.cast::<i32>())),
            DType::I64 => T::of(*from.cast::<i64>() as f64),
            any_block!() => fault(),
        }
    }
}

/// Writes one element of a float type, rounded to nearest even.
///
/// # Safety
/// `to` must point to a writable, aligned element of `dtype`.
#[inline(always)]
pub(crate) unsafe fn write<T: Real>(dtype: DType, to: *mut u8, value: T) {
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            DType::F32 => *to.cast() = value.to_f32(),
            DType::F64 => *to.cast() = value.to_f64(),
            DType::BF16 => *to.cast() = f32_to_bf16(value.to_f32()),
            DType::F16 => *to.cast() = f32_to_f16(value.to_f32()),
            DType::F8E4M3 => *to = F8E4M3::from_f32(value.to_f32()).0,
            DType::F8E5M2 => *to = F8E5M2::from_f32(value.to_f32()).0,
            DType::Bool | DType::I32 | DType::I64 | any_block!() => fault(),
        }
    }
}

/// The bits of an f16 that is 1/256 of an e4m3fn number.
#[inline(always)]
pub(crate) fn e4m3_as_f16(code: u8) -> u16 {
    // The top exponent bit holds a copy of the sign. Only the NaN code carries into it on adding one,
    // so the exclusive or clears it for numbers and sets it for NaN.
    let shifted = (code as i8 as u16) << 7;
    shifted ^ (shifted.wrapping_add(0x80) & 0x4000)
}

/// The numbers that the 16 values of half a byte stand for.
pub(crate) struct Levels {
    pub all: [i8; 16],
    /// The first, if the others count up from it. Those need no lookup.
    pub first: Option<i8>,
}

impl Levels {
    pub const fn listed(all: [i8; 16]) -> Self {
        Self { all, first: None }
    }

    pub const fn counting_from(first: i8) -> Self {
        let (mut all, mut index) = ([first; 16], 0);
        while index < all.len() {
            all[index] += index as i8;
            index += 1;
        }
        Self { all, first: Some(first) }
    }

    /// What the low or the high half of a byte stands for.
    #[inline(always)]
    pub fn of(&self, byte: u8, high: bool) -> i8 {
        let nibble = if high { byte >> 4 } else { byte & 15 };
        match self.first {
            Some(first) => first.wrapping_add_unsigned(nibble),
            None => self.all[usize::from(nibble)],
        }
    }
}
