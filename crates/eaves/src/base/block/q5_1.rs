use std::mem::offset_of;

use super::rounding::{fifth_bits, from_minimum, nibbles};
use super::{BLOCK, BlockFormat, BlockLayout};
use crate::base::scalar::Levels;

/// 32 numbers as ggml's `q5_1`: each is `scale * code + minimum`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Q5_1 {
    /// An f16, little-endian.
    pub scale: [u8; 2],
    /// An f16, little-endian.
    pub minimum: [u8; 2],
    /// Bit `i` of this little-endian u32 is the highest of code `i`.
    pub fifth_bits: [u8; 4],
    /// The low four bits. Byte `i` has number `i` in its low half, and number `i + 16` in its high half.
    pub codes: [u8; BLOCK / 2],
}

impl BlockFormat for Q5_1 {
    const NAME: &str = "q5_1";
    const LAYOUT: BlockLayout = BlockLayout {
        minimum: Some(offset_of!(Self, minimum)),
        fifth_bits: Some(offset_of!(Self, fifth_bits)),
        codes: offset_of!(Self, codes),
        nibbles: Some(Levels::counting_from(0)),
    };
    /// Any number may become the minimum.
    const RANGE: f64 = 1.0;

    #[inline(always)]
    fn quantise(values: &[f32; BLOCK]) -> Self {
        let (scale, minimum, codes) = from_minimum(values, 31);
        Self { scale, minimum, fifth_bits: fifth_bits(&codes), codes: nibbles(&codes) }
    }
}
