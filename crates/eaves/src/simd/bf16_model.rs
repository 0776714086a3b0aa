//! A software model of `vdpbf16ps`, so that the paired kernel is tested on CPUs and emulators without it.

use super::portable::Portable;
use super::{Multiply, Pairs};
use crate::base::dtype::f32_to_bf16;

pub(crate) struct Model;

impl Multiply<Portable<f32>> for Model {
    /// Two fused multiply-adds, of the high halves and then of the low ones.
    unsafe fn mul_add(_: Portable<f32>, a: [f32; 4], b: [f32; 4], sum: [f32; 4]) -> [f32; 4] {
        let high = |pair: f32| f32::from_bits(pair.to_bits() & 0xffff_0000);
        let low = |pair: f32| f32::from_bits(pair.to_bits() << 16);
        std::array::from_fn(|i| low(a[i]).mul_add(low(b[i]), high(a[i]).mul_add(high(b[i]), sum[i])))
    }
}

/// The eight bf16 numbers of a vector, as they lie in memory.
fn halves(vector: [f32; 4]) -> [u32; 8] {
    std::array::from_fn(|i| vector[i / 2].to_bits() >> (i % 2 * 16) & 0xffff)
}

impl Pairs<Portable<f32>> for Model {
    const INTEGER: bool = false;

    unsafe fn round(simd: Portable<f32>, [a, b, c, d]: [f32; 4], [e, f, g, h]: [f32; 4]) -> [f32; 4] {
        // SAFETY: the model needs no instructions.
        unsafe { Self::pair(simd, [a, c, e, g], [b, d, f, h]) }
    }

    fn interleave(_: Portable<f32>, low: [f32; 4], high: [f32; 4]) -> [[f32; 4]; 2] {
        let (low, high) = (halves(low), halves(high));
        [0, 4].map(|first| std::array::from_fn(|i| f32::from_bits(high[first + i] << 16 | low[first + i])))
    }

    fn in_order(_: Portable<f32>, first: [f32; 4], second: [f32; 4]) -> [[f32; 4]; 2] {
        [first, second]
    }

    unsafe fn pair(_: Portable<f32>, low: [f32; 4], high: [f32; 4]) -> [f32; 4] {
        let bits = |value| u32::from(f32_to_bf16(value));
        std::array::from_fn(|i| f32::from_bits(bits(high[i]) << 16 | bits(low[i])))
    }
}
