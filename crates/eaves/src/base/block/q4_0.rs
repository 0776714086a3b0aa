use std::mem::offset_of;

use super::rounding::{around_zero, nibbles};
use super::{BLOCK, BlockFormat, BlockLayout};
use crate::base::scalar::Levels;

/// 32 numbers as ggml's `q4_0`: each is `scale * (code - 8)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Q4_0 {
    /// An f16, little-endian.
    pub scale: [u8; 2],
    /// Byte `i` has number `i` in its low half, and number `i + 16` in its high half.
    pub codes: [u8; BLOCK / 2],
}

impl BlockFormat for Q4_0 {
    const NAME: &str = "q4_0";
    const LAYOUT: BlockLayout = BlockLayout {
        minimum: None,
        fifth_bits: None,
        codes: offset_of!(Self, codes),
        nibbles: Some(Levels::counting_from(-8)),
    };
    const RANGE: f64 = 8.0;

    #[inline(always)]
    fn quantise(values: &[f32; BLOCK]) -> Self {
        let (scale, codes) = around_zero(values, 15);
        Self { scale, codes: nibbles(&codes) }
    }
}
