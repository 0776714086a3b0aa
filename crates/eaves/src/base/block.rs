//! Block formats, byte for byte as ggml stores them: each 32 numbers are small integers with one f16 scale.

use super::dtype::{f16_to_f32, f32_to_f16};

/// The numbers in a block.
pub(crate) const BLOCK: usize = 32;
/// The bytes of a block's scale, which come first.
pub(crate) const SCALE_BYTES: usize = 2;

/// 32 numbers as ggml's `q8_0`: each is `scale * code`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Q8_0 {
    /// An f16, little-endian.
    pub scale: [u8; SCALE_BYTES],
    /// One for each number.
    pub codes: [i8; BLOCK],
}

/// 32 numbers as ggml's `q4_0`: each is `scale * (code - 8)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Q4_0 {
    /// An f16, little-endian.
    pub scale: [u8; SCALE_BYTES],
    /// Byte `i` has number `i` in its low half, and number `i + 16` in its high half.
    pub codes: [u8; BLOCK / 2],
}

impl Q8_0 {
    /// The exact values.
    pub fn to_f32(&self) -> [f32; BLOCK] {
        std::array::from_fn(|index| scale_of(self.scale) * self.code(index))
    }

    /// Scales the largest magnitude to 127, and rounds halves away from zero. A NaN makes the whole block NaN.
    #[inline(always)]
    pub fn from_f32(values: &[f32; BLOCK]) -> Self {
        let scale = f32::from_bits(largest_magnitude(values)) / 127.0;
        let (inverse, mut codes) = (inverse(scale), [0; BLOCK]);
        for (code, value) in codes.iter_mut().zip(values) {
            // Adding a whole half would carry the number just under it up to one.
            let scaled = value * inverse;
            *code = truncate(scaled + 0.5_f32.next_down().copysign(scaled), 127.0) as i8;
        }
        Self { scale: f32_to_f16(scale).to_le_bytes(), codes }
    }

    #[inline(always)]
    pub(crate) fn code(&self, index: usize) -> f32 {
        self.codes[index % BLOCK].into()
    }
}

impl Q4_0 {
    /// The exact values.
    pub fn to_f32(&self) -> [f32; BLOCK] {
        std::array::from_fn(|index| scale_of(self.scale) * self.code(index))
    }

    /// Scales the first number of the largest magnitude to -8, and rounds halves up. A NaN makes the whole block NaN.
    #[inline(always)]
    pub fn from_f32(values: &[f32; BLOCK]) -> Self {
        let (largest, mut peak) = (largest_magnitude(values), 0.0);
        for value in values.iter().rev() {
            peak = if value.abs().to_bits() == largest { *value } else { peak };
        }
        let scale = peak / -8.0;
        let (inverse, mut codes) = (inverse(scale), [0; BLOCK / 2]);
        for (index, pair) in codes.iter_mut().enumerate() {
            let (low, high) = (values[index] * inverse, values[index + BLOCK / 2] * inverse);
            *pair = (truncate(low + 8.5, 15.0) & 15 | truncate(high + 8.5, 15.0) << 4) as u8;
        }
        Self { scale: f32_to_f16(scale).to_le_bytes(), codes }
    }

    /// Less the offset of 8.
    #[inline(always)]
    pub(crate) fn code(&self, index: usize) -> f32 {
        let pair = self.codes[index % (BLOCK / 2)];
        f32::from(if index < BLOCK / 2 { pair & 15 } else { pair >> 4 }) - 8.0
    }
}

#[inline(always)]
pub(crate) fn scale_of(bytes: [u8; SCALE_BYTES]) -> f32 {
    f16_to_f32(u16::from_le_bytes(bytes))
}

/// As bits, among which a NaN is the largest.
#[inline(always)]
fn largest_magnitude(values: &[f32; BLOCK]) -> u32 {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    largest
}

#[inline(always)]
fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// Towards zero and within `±limit`, in a form that vectorises.
#[inline(always)]
fn truncate(value: f32, limit: f32) -> i32 {
    let value = if value < limit { value } else { limit };
    // SAFETY: both comparisons leave a small, finite number, even of a NaN.
    unsafe { (if value > -limit { value } else { -limit }).to_int_unchecked() }
}
