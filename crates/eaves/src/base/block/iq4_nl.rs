use std::mem::offset_of;

use super::rounding::{f16_bytes, nibbles, peak};
use super::{BLOCK, BlockFormat, BlockLayout};
use crate::base::scalar::Levels;

const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// A block of smaller numbers is zeros. The squares in the fit would vanish.
const SMALLEST_PEAK: f32 = 1e-15;

/// 32 numbers as ggml's `iq4_nl`: each is `scale` times one of 16 levels, which lie closer together near zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
#[allow(non_camel_case_types, reason = "it is ggml's name")]
pub struct IQ4_NL {
    /// An f16, little-endian.
    pub scale: [u8; 2],
    /// Byte `i` has number `i` in its low half, and number `i + 16` in its high half.
    pub codes: [u8; BLOCK / 2],
}

impl BlockFormat for IQ4_NL {
    const NAME: &str = "iq4_nl";
    const LAYOUT: BlockLayout = BlockLayout {
        minimum: None,
        fifth_bits: None,
        codes: offset_of!(Self, codes),
        nibbles: Some(Levels::listed(LEVELS)),
    };
    /// The fit makes the scale less than 1.15 times the peak's share of 127.
    const RANGE: f64 = 110.0;

    /// As ggml fills a cache: the peak takes the lowest level and each number the nearest. The scale is then fitted by
    /// least squares, with each number's square as its weight.
    #[inline(always)]
    fn quantise(values: &[f32; BLOCK]) -> Self {
        let peak = peak(values);
        if peak.abs() < SMALLEST_PEAK {
            return Self::default();
        }
        let inverse = 1.0 / (peak / f32::from(LEVELS[0]));
        let (mut codes, mut levels) = ([15; BLOCK], [f32::from(LEVELS[15]); BLOCK]);
        for code in (0..15).rev() {
            let (below, above) = (f32::from(LEVELS[code]), f32::from(LEVELS[code + 1]));
            for index in 0..BLOCK {
                let is_lower = inverse * values[index] < 0.5 * (below + above);
                codes[index] -= u8::from(is_lower);
                levels[index] = if is_lower { below } else { levels[index] };
            }
        }
        let (mut products, mut squares) = (0.0, 0.0);
        for (value, level) in values.iter().zip(levels) {
            let weighted = value * value * level;
            (products, squares) = (products + weighted * value, squares + weighted * level);
        }
        Self { scale: f16_bytes(products / squares), codes: nibbles(&codes) }
    }
}
