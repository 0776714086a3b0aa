//! NEON, with a module for each product that only some CPUs have.
//!
//! `asm!` stands in where the intrinsics are not stable in our oldest Rust.

pub(crate) mod bf16;
pub(crate) mod bytes;
pub(crate) mod f16;

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use super::{Simd, intrinsics, lanewise};
use crate::base::DType;
use crate::base::scalar::Levels;

pub(crate) type Vector = float32x4_t;

#[derive(Clone, Copy)]
pub(crate) struct Neon(());

impl Simd for Neon {
    type Real = f32;
    type Vector = float32x4_t;
    type Mask = uint32x4_t;
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 4;
    const ACCUMULATORS: usize = 24;
    const FOURS: [usize; 4] = [0, 1, 2, 3];

    #[inline(always)]
    unsafe fn new() -> Self {
        Self(())
    }

    intrinsics! {
        fn splat(value: f32) -> float32x4_t = vdupq_n_f32(value);
        // Hiding the load keeps it a plain `ldr` for `fmla` to take by element. Otherwise it becomes an
        // `ld1r`, which occupies a vector pipe and waits for the previous one's address.
        fn splat_factor(value: f32) -> float32x4_t = {
            let mut value = value;
            asm!("/* {:s} */", inlateout(vreg) value, options(pure, nomem, nostack, preserves_flags));
            vdupq_n_f32(value)
        };
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t = vaddq_f32(a, b);
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t = vsubq_f32(a, b);
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmulq_f32(a, b);
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t = vdivq_f32(a, b);
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmaq_f32(c, a, b);
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmaxq_f32(a, b);
        fn min(a: float32x4_t, b: float32x4_t) -> float32x4_t = vminq_f32(a, b);
        fn abs(a: float32x4_t) -> float32x4_t = vabsq_f32(a);
        fn less(a: float32x4_t, b: float32x4_t) -> uint32x4_t = vcltq_f32(a, b);
        fn equal(a: float32x4_t, b: float32x4_t) -> uint32x4_t = vceqq_f32(a, b);
        fn select(mask: uint32x4_t, yes: float32x4_t, no: float32x4_t) -> float32x4_t = vbslq_f32(mask, yes, no);
        fn times_pow2(x: float32x4_t, whole: float32x4_t) -> float32x4_t =
            vmulq_f32(x, vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(whole))));
        fn prefetch(address: *const u8) -> () =
            asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        fn nonzero_bits(bytes: &[u8; 64]) -> u64 = {
            let places = vreinterpretq_u8_u64(vdupq_n_u64(0x8040_2010_0804_0201));
            let mut parts = transmute::<[u8; 64], [uint8x16_t; 4]>(*bytes);
            for part in &mut parts {
                *part = vandq_u8(vtstq_u8(*part, *part), places);
            }
            let nibbles = vpaddq_u8(vpaddq_u8(parts[0], parts[1]), vpaddq_u8(parts[2], parts[3]));
            vgetq_lane_u64::<0>(vreinterpretq_u64_u8(vpaddq_u8(nibbles, nibbles)))
        };
        fn add_where(vector: float32x4_t, bits: u32, first: usize, term: f32) -> float32x4_t = {
            let own = transmute::<[u32; 4], uint32x4_t>([1 << first, 2 << first, 4 << first, 8 << first]);
            let is_set = vtstq_u32(vdupq_n_u32(bits), own);
            vaddq_f32(vector, vreinterpretq_f32_u32(vandq_u32(is_set, vdupq_n_u32(term.to_bits()))))
        };
        fn largest(vector: float32x4_t) -> f32 = vmaxnmvq_f32(vector);
        fn sum(vector: float32x4_t) -> f32 = vaddvq_f32(vector);
        fn sum_fours(vectors: [float32x4_t; 4]) -> float32x4_t = {
            let [a, b, c, d] = vectors;
            vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d))
        };
    }

    #[inline(always)]
    unsafe fn load_as(self, dtype: DType, from: *const u8) -> float32x4_t {
        // SAFETY: `self` proves the instructions, and each arm reads 4 elements.
        unsafe {
            match dtype {
                DType::BF16 => vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from.cast()))),
                DType::F16 => self.widen_f16(vld1_u16(from.cast())),
                DType::F8E5M2 => self.widen_f16(vget_low_u16(vshll_n_u8::<8>(four_bytes(from)))),
                DType::F8E4M3 => {
                    // As an f16 of 1/256 the value. The top exponent bit holds a copy of the sign, and only
                    // the NaN code carries into it, so the exclusive or clears it for all other codes.
                    let shifted =
                        vreinterpretq_u16_s16(vshll_n_s8::<7>(vreinterpret_s8_u8(four_bytes(from))));
                    let carried = vandq_u16(vaddq_u16(shifted, vdupq_n_u16(0x80)), vdupq_n_u16(0x4000));
                    vmulq_n_f32(self.widen_f16(vget_low_u16(veorq_u16(shifted, carried))), 256.0)
                }
                DType::Bool => {
                    let hidden = vceqzq_u32(vmovl_u16(vget_low_u16(vmovl_u8(four_bytes(from)))));
                    self.select(hidden, self.splat(f32::NEG_INFINITY), self.zero())
                }
                _ => lanewise::load(self, dtype, from),
            }
        }
    }

    #[inline(always)]
    unsafe fn store_as(self, dtype: DType, to: *mut u8, vector: float32x4_t) {
        // SAFETY: `self` proves the instructions, and each arm writes 4 elements.
        unsafe {
            match dtype {
                DType::F16 => vst1_u16(to.cast(), self.narrow_to_f16(vector)),
                DType::BF16 => {
                    let bits = vreinterpretq_u32_f32(vector);
                    let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
                    let rounded = vaddq_u32(vaddq_u32(bits, vdupq_n_u32(0x7fff)), odd);
                    let quiet = vorrq_u32(bits, vdupq_n_u32(0x40_0000));
                    vst1_u16(
                        to.cast(),
                        vshrn_n_u32::<16>(vbslq_u32(vceqq_f32(vector, vector), rounded, quiet)),
                    );
                }
                _ => lanewise::store(self, dtype, to, vector),
            }
        }
    }

    #[inline(always)]
    unsafe fn splat_f16(self, from: *const u8) -> float32x4_t {
        // SAFETY: `self` proves the instructions, and the caller's promise covers the bytes.
        unsafe { self.widen_f16(vdup_n_u16(from.cast::<u16>().read_unaligned())) }
    }

    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8) -> float32x4_t {
        // SAFETY: `self` proves the instructions, and this reads 4 bytes.
        unsafe { self.widen_bytes(vreinterpret_s8_u8(four_bytes(from))) }
    }

    #[inline(always)]
    unsafe fn load_nibbles(self, from: *const u8, high: bool, levels: &Levels) -> float32x4_t {
        // SAFETY: `self` proves the instructions, and this reads 4 bytes.
        unsafe {
            let bytes = four_bytes(from);
            let nibbles = if high { vshr_n_u8::<4>(bytes) } else { vand_u8(bytes, vdup_n_u8(15)) };
            self.widen_bytes(vqtbl1_s8(transmute::<[i8; 16], int8x16_t>(levels.all), nibbles))
        }
    }

    #[inline(always)]
    unsafe fn columns(self, mut row: impl FnMut(usize) -> *const f32) -> [float32x4_t; 4] {
        // SAFETY: `self` proves the instructions, and the caller's promise covers the rows.
        unsafe {
            let ac = vzipq_f32(self.load(row(0)), self.load(row(2)));
            let bd = vzipq_f32(self.load(row(1)), self.load(row(3)));
            let (low, high) = (vzipq_f32(ac.0, bd.0), vzipq_f32(ac.1, bd.1));
            [low.0, low.1, high.0, high.1]
        }
    }
}

/// One instruction from registers to a register, as an expression.
macro_rules! instruction {
    ($text:literal, $($input:expr),*) => {{
        let output;
        asm!($text, lateout(vreg) output, $(in(vreg) $input,)* options(pure, nomem, nostack, preserves_flags));
        output
    }};
}

/// One instruction that adds the product of two registers to a third, as an expression.
macro_rules! product {
    ($text:literal, $sum:expr, $a:expr, $b:expr) => {{
        let mut sum = $sum;
        asm!($text, inout(vreg) sum, in(vreg) $a, in(vreg) $b, options(pure, nomem, nostack, preserves_flags));
        sum
    }};
}
use {instruction, product};

impl Neon {
    intrinsics! {
        pub fn zip_lanes(a: Vector, b: Vector) -> [Vector; 2] = [vzip1q_f32(a, b), vzip2q_f32(a, b)];
        // Given the intrinsic, the compiler copies a register and inserts into that.
        pub fn zip_halves(a: Vector, b: Vector) -> [Vector; 2] =
            [instruction!("zip1 {:v}.2d, {:v}.2d, {:v}.2d", a, b), instruction!("zip2 {:v}.2d, {:v}.2d, {:v}.2d", a, b)];
    }

    /// A load that is never joined with its neighbour. In LLVM's models of Neoverse cores, `ldp` takes more of the
    /// dispatcher than two `ldr`, and that limits the products of 2 x 2 matrices.
    ///
    /// # Safety
    /// The vector must be readable and aligned.
    #[inline(always)]
    pub unsafe fn load_alone(self, from: *const Vector) -> Vector {
        // SAFETY: the caller's promise.
        unsafe { from.read_volatile() }
    }
}

// Every NEON CPU has these conversions, and they keep f16 subnormals whatever the flush setting.
impl Neon {
    intrinsics! {
        fn widen_f16(halves: uint16x4_t) -> float32x4_t = instruction!("fcvtl {:v}.4s, {:v}.4h", halves);
        fn widen_bytes(bytes: int8x8_t) -> float32x4_t = vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
        fn narrow_to_f16(vector: float32x4_t) -> uint16x4_t = instruction!("fcvtn {:v}.4h, {:v}.4s", vector);
    }
}

/// # Safety
/// Four bytes must be readable.
#[inline(always)]
unsafe fn four_bytes(from: *const u8) -> uint8x8_t {
    // SAFETY: the caller's promise.
    unsafe { vreinterpret_u8_u32(vdup_n_u32(from.cast::<u32>().read_unaligned())) }
}
