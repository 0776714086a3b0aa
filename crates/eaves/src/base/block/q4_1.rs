use std::mem::offset_of;

use super::rounding::{from_minimum, nibbles};
use super::{BLOCK, BlockFormat, BlockLayout};
use crate::base::scalar::Levels;

/// 32 numbers as ggml's `q4_1`: each is `scale * code + minimum`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Q4_1 {
    /// An f16, little-endian.
    pub scale: [u8; 2],
    /// An f16, little-endian.
    pub minimum: [u8; 2],
    /// Byte `i` has number `i` in its low half, and number `i + 16` in its high half.
    pub codes: [u8; BLOCK / 2],
}

impl BlockFormat for Q4_1 {
    const NAME: &str = "q4_1";
    const LAYOUT: BlockLayout = BlockLayout {
        minimum: Some(offset_of!(Self, minimum)),
        fifth_bits: None,
        codes: offset_of!(Self, codes),
        nibbles: Some(Levels::counting_from(0)),
    };
    /// Any number may become the minimum.
    const RANGE: f64 = 1.0;

    #[inline(always)]
    fn quantise(values: &[f32; BLOCK]) -> Self {
        let (scale, minimum, codes) = from_minimum(values, 15);
        Self { scale, minimum, codes: nibbles(&codes) }
    }
}
