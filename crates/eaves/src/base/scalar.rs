//! Conversions of one element.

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
            DType::Q8_0 | DType::Q4_0 => fault(),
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
            DType::Bool | DType::I32 | DType::I64 | DType::Q8_0 | DType::Q4_0 => fault(),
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
