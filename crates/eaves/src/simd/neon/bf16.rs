//! The products of Arm BF16.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{Neon, Vector, instruction, product};
use crate::simd::{Multiply, Pairs, Round};

/// `bfdot`: two products for each lane.
pub(crate) struct Bf16;

impl Multiply<Neon> for Bf16 {
    #[inline(always)]
    unsafe fn mul_add(_: Neon, a: Vector, b: Vector, sum: Vector) -> Vector {
        // SAFETY: the caller's promise.
        unsafe { product!("bfdot {:v}.4s, {:v}.8h, {:v}.2h[0]", sum, b, vgetq_lane_f32::<0>(a)) }
    }
}

impl Round<Neon> for Bf16 {
    #[inline(always)]
    unsafe fn round(_: Neon, first: Vector, second: Vector) -> Vector {
        // SAFETY: the caller's promise.
        unsafe {
            let first: uint16x4_t = instruction!("bfcvtn {:v}.4h, {:v}.4s", first);
            let second: uint16x4_t = instruction!("bfcvtn {:v}.4h, {:v}.4s", second);
            vreinterpretq_f32_u16(vcombine_u16(first, second))
        }
    }
}

impl Pairs<Neon> for Bf16 {
    const INTEGER: bool = false;

    #[inline(always)]
    unsafe fn dot(_: Neon, a: Vector, b: Vector, sum: Vector) -> Vector {
        // SAFETY: the caller's promise.
        unsafe { product!("bfdot {:v}.4s, {:v}.8h, {:v}.8h", sum, a, b) }
    }

    #[inline(always)]
    fn interleave(_: Neon, low: Vector, high: Vector) -> [Vector; 2] {
        // SAFETY: the token proves the instructions.
        unsafe {
            let (low, high) = (vreinterpretq_u16_f32(low), vreinterpretq_u16_f32(high));
            [vreinterpretq_f32_u16(vzip1q_u16(low, high)), vreinterpretq_f32_u16(vzip2q_u16(low, high))]
        }
    }

    #[inline(always)]
    fn in_order(_: Neon, first: Vector, second: Vector) -> [Vector; 2] {
        [first, second]
    }

    #[inline(always)]
    unsafe fn pair(_: Neon, low: Vector, high: Vector) -> Vector {
        // SAFETY: the caller's promise.
        unsafe {
            let low: uint16x8_t = instruction!("bfcvtn {:v}.4h, {:v}.4s", low);
            let high: uint16x8_t = instruction!("bfcvtn {:v}.4h, {:v}.4s", high);
            vreinterpretq_f32_u16(vzip1q_u16(low, high))
        }
    }
}

/// `bfmmla`, which is twice the work of [`Bf16`].
pub(crate) struct TwoByTwo;

impl Multiply<Neon> for TwoByTwo {
    const DEPTH: usize = 2;

    /// Each operand is two lines of two pairs. Lane `2 i + j` gets line `i` of `a` times line `j` of `b`.
    #[inline(always)]
    unsafe fn mul_add(_: Neon, a: Vector, b: Vector, sum: Vector) -> Vector {
        // SAFETY: the caller's promise.
        unsafe { product!("bfmmla {:v}.4s, {:v}.8h, {:v}.8h", sum, a, b) }
    }
}
