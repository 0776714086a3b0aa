//! `fmlal` and `fmlal2`, which need FHM. They multiply four f16 numbers exactly, and sum in f32.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{Neon, Vector, product};
use crate::simd::{Multiply, Round};

pub(crate) struct F16;

impl Multiply<Neon> for F16 {
    /// Lane `i` gets the products of numbers `i` and `i + 4`. The lanes of `a` may differ.
    #[inline(always)]
    unsafe fn mul_add(_: Neon, a: Vector, b: Vector, sum: Vector) -> Vector {
        // SAFETY: the caller's promise.
        unsafe {
            let sum = product!("fmlal {:v}.4s, {:v}.4h, {:v}.4h", sum, a, b);
            product!("fmlal2 {:v}.4s, {:v}.4h, {:v}.4h", sum, a, b)
        }
    }
}

impl Round<Neon> for F16 {
    #[inline(always)]
    unsafe fn round(simd: Neon, first: Vector, second: Vector) -> Vector {
        // SAFETY: the token proves the instructions.
        unsafe { vreinterpretq_f32_u16(vcombine_u16(simd.narrow_to_f16(first), simd.narrow_to_f16(second))) }
    }
}

impl F16 {
    /// Adds eight numbers, times the first of the two in `weights` or the second, to two vectors of sums.
    ///
    /// # Safety
    /// The CPU must have FHM.
    #[inline(always)]
    pub unsafe fn weigh<const WHICH: usize>(
        weights: f32,
        numbers: Vector,
        mut sums: [Vector; 2],
    ) -> [Vector; 2] {
        macro_rules! weigh {
            ($text:literal, $sum:expr) => {
                // The instruction has room to name only the first 16 registers.
                asm!(
                    $text,
                    inout(vreg) $sum,
                    in(vreg) numbers,
                    in(vreg_low16) weights,
                    const WHICH,
                    options(pure, nomem, nostack, preserves_flags),
                )
            };
        }
        // SAFETY: the caller's promise.
        unsafe {
            weigh!("fmlal {:v}.4s, {:v}.4h, {:v}.h[{}]", sums[0]);
            weigh!("fmlal2 {:v}.4s, {:v}.4h, {:v}.h[{}]", sums[1]);
        }
        sums
    }
}
