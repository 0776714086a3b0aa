use std::mem::offset_of;

use super::rounding::{f16_bytes, inverse, largest_magnitude, truncate};
use super::{BLOCK, BlockFormat, BlockLayout};

/// 32 numbers as ggml's `q8_0`: each is `scale * code`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Q8_0 {
    /// An f16, little-endian.
    pub scale: [u8; 2],
    /// One for each number.
    pub codes: [i8; BLOCK],
}

impl BlockFormat for Q8_0 {
    const NAME: &str = "q8_0";
    const LAYOUT: BlockLayout =
        BlockLayout { minimum: None, fifth_bits: None, codes: offset_of!(Self, codes), nibbles: None };
    const RANGE: f64 = 127.0;

    /// Scales the largest magnitude to 127, and rounds halves away from zero.
    #[inline(always)]
    fn quantise(values: &[f32; BLOCK]) -> Self {
        let scale = largest_magnitude(values) / 127.0;
        let (inverse, mut codes) = (inverse(scale), [0; BLOCK]);
        for (code, value) in codes.iter_mut().zip(values) {
            // Adding a whole half would carry the number just under it up to one.
            let scaled = value * inverse;
            *code = truncate(scaled + 0.5_f32.next_down().copysign(scaled), 127) as i8;
        }
        Self { scale: f16_bytes(scale), codes }
    }
}
