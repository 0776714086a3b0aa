use std::mem::offset_of;

use super::rounding::{around_zero, fifth_bits, nibbles};
use super::{BLOCK, BlockFormat, BlockLayout};
use crate::base::scalar::Levels;

/// 32 numbers as ggml's `q5_0`: each is `scale * (code - 16)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Q5_0 {
    /// An f16, little-endian.
    pub scale: [u8; 2],
    /// Bit `i` of this little-endian u32 is the highest of code `i`.
    pub fifth_bits: [u8; 4],
    /// The low four bits. Byte `i` has number `i` in its low half, and number `i + 16` in its high half.
    pub codes: [u8; BLOCK / 2],
}

impl BlockFormat for Q5_0 {
    const NAME: &str = "q5_0";
    const LAYOUT: BlockLayout = BlockLayout {
        minimum: None,
        fifth_bits: Some(offset_of!(Self, fifth_bits)),
        codes: offset_of!(Self, codes),
        nibbles: Some(Levels::counting_from(-16)),
    };
    const RANGE: f64 = 16.0;

    #[inline(always)]
    fn quantise(values: &[f32; BLOCK]) -> Self {
        let (scale, codes) = around_zero(values, 31);
        Self { scale, fifth_bits: fifth_bits(&codes), codes: nibbles(&codes) }
    }
}
