//! The steps that several formats' quantisers share. They are written to vectorise, and to call nothing.

use super::BLOCK;
use crate::base::dtype::f32_to_f16;

/// The codes of a block, one in each byte.
pub(super) type Codes = [u8; BLOCK];

#[inline(always)]
pub(super) fn f16_bytes(value: f32) -> [u8; 2] {
    f32_to_f16(value).to_le_bytes()
}

/// NaN if any number is.
#[inline(always)]
pub(super) fn largest_magnitude(values: &[f32; BLOCK]) -> f32 {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    f32::from_bits(largest)
}

/// The first number of the largest magnitude.
#[inline(always)]
pub(super) fn peak(values: &[f32; BLOCK]) -> f32 {
    let (largest, mut peak) = (largest_magnitude(values).to_bits(), 0.0);
    for value in values.iter().rev() {
        peak = if value.abs().to_bits() == largest { *value } else { peak };
    }
    peak
}

#[inline(always)]
pub(super) fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// Rounds towards zero, to within `±limit`.
#[inline(always)]
pub(super) fn truncate(value: f32, limit: u8) -> i32 {
    let limit = f32::from(limit);
    let value = if value < limit { value } else { limit };
    // SAFETY: both comparisons leave a small, finite number, even of a NaN.
    unsafe { (if value > -limit { value } else { -limit }).to_int_unchecked() }
}

/// The scale, and codes up to `last` whose middle stands for zero. The peak becomes code 0, and halves round up.
#[inline(always)]
pub(super) fn around_zero(values: &[f32; BLOCK], last: u8) -> ([u8; 2], Codes) {
    let middle = f32::from(last / 2 + 1);
    let scale = peak(values) / -middle;
    let (inverse, mut codes) = (inverse(scale), [0; BLOCK]);
    for (code, value) in codes.iter_mut().zip(values) {
        *code = truncate(value * inverse + (middle + 0.5), last) as u8;
    }
    (f16_bytes(scale), codes)
}

/// The scale, the minimum, and codes that run from 0 at the least number to `last` at the greatest.
#[inline(always)]
pub(super) fn from_minimum(values: &[f32; BLOCK], last: u8) -> ([u8; 2], [u8; 2], Codes) {
    let (mut least, mut greatest) = (f32::MAX, f32::MIN);
    for &value in values {
        least = if value < least { value } else { least };
        greatest = if value > greatest { value } else { greatest };
    }
    let is_finite = largest_magnitude(values).is_finite();
    let scale = if is_finite { (greatest - least) / f32::from(last) } else { f32::NAN };
    let (inverse, mut codes) = (inverse(scale), [0; BLOCK]);
    for (code, value) in codes.iter_mut().zip(values) {
        *code = truncate((value - least) * inverse + 0.5, last) as u8;
    }
    (f16_bytes(scale), f16_bytes(least), codes)
}

/// The low four bits of each code, as [`BlockLayout::nibbles`](super::BlockLayout::nibbles) has them.
#[inline(always)]
pub(super) fn nibbles(codes: &Codes) -> [u8; BLOCK / 2] {
    let mut bytes = [0; BLOCK / 2];
    for (index, byte) in bytes.iter_mut().enumerate() {
        *byte = codes[index] & 15 | codes[index + BLOCK / 2] << 4;
    }
    bytes
}

#[inline(always)]
pub(super) fn fifth_bits(codes: &Codes) -> [u8; 4] {
    let mut bits = 0;
    for (index, &code) in codes.iter().enumerate() {
        bits |= u32::from(code >> 4 & 1) << index;
    }
    bits.to_le_bytes()
}
