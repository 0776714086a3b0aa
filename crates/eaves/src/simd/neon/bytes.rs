//! Products of signed bytes with 16-bit integers, each of which is `256 high + low` in two signed bytes.
//!
//! A step multiplies eight integers with eight bytes of each of four lines. The two instructions want those bytes in
//! different orders, and give the same sums.

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use super::{Neon, Vector, product};
use crate::base::scalar::Levels;
use crate::simd::{Multiply, Round, Simd, intrinsics};

/// The bytes of a step, or its sums of the high and the low products, in the instruction's order.
pub(crate) type Step = [Vector; 2];

pub(crate) trait Bytes: Round<Neon> {
    /// The two steps along 16 bytes of four lines.
    fn along(simd: Neon, lines: [Vector; 4]) -> [Step; 2];

    /// The step whose lines are the lanes of two vectors, in turn.
    fn of_lanes(simd: Neon, first: Vector, second: Vector) -> Step;

    /// `integers` come from [`Neon::split`].
    ///
    /// # Safety
    /// The CPU must have the instruction.
    unsafe fn step(integers: Vector, bytes: Step, sums: Step) -> Step;

    /// The sums of each line's high products, and of its low ones.
    fn parts(simd: Neon, sums: Step) -> [Vector; 2];

    /// The sum of each line, as a float.
    #[inline(always)]
    fn join(simd: Neon, sums: Step) -> Vector {
        let [high, low] = Self::parts(simd, sums);
        // SAFETY: the token proves the instructions.
        unsafe {
            vcvtq_f32_s32(vaddq_s32(
                vshlq_n_s32::<8>(vreinterpretq_s32_f32(high)),
                vreinterpretq_s32_f32(low),
            ))
        }
    }
}

/// `sdot`, which needs DotProd.
pub(crate) struct Dot;

impl Bytes for Dot {
    #[inline(always)]
    fn along(simd: Neon, [a, b, c, d]: [Vector; 4]) -> [Step; 2] {
        let (ac, bd) = (simd.zip_lanes(a, c), simd.zip_lanes(b, d));
        [simd.zip_lanes(ac[0], bd[0]), simd.zip_lanes(ac[1], bd[1])]
    }

    #[inline(always)]
    fn of_lanes(_: Neon, first: Vector, second: Vector) -> Step {
        [first, second]
    }

    #[inline(always)]
    unsafe fn step(integers: Vector, [first, second]: Step, [high, low]: Step) -> Step {
        // SAFETY: the caller's promise.
        unsafe {
            let high = product!("sdot {:v}.4s, {:v}.16b, {:v}.4b[0]", high, first, integers);
            let low = product!("sdot {:v}.4s, {:v}.16b, {:v}.4b[2]", low, first, integers);
            [
                product!("sdot {:v}.4s, {:v}.16b, {:v}.4b[1]", high, second, integers),
                product!("sdot {:v}.4s, {:v}.16b, {:v}.4b[3]", low, second, integers),
            ]
        }
    }

    #[inline(always)]
    fn parts(_: Neon, sums: Step) -> [Vector; 2] {
        sums
    }
}

impl Multiply<Neon> for Dot {
    /// Each lane sums four products of bytes, which is the work of a pair of integers.
    #[inline(always)]
    unsafe fn mul_add(_: Neon, a: Vector, b: Vector, sum: Vector) -> Vector {
        // SAFETY: the caller's promise.
        unsafe { product!("sdot {:v}.4s, {:v}.16b, {:v}.16b", sum, a, b) }
    }
}

impl Round<Neon> for Dot {
    #[inline(always)]
    unsafe fn round(simd: Neon, first: Vector, second: Vector) -> Vector {
        simd.split([first, second], simd.splat(1.0))
    }
}

/// `smmla`, which needs I8MM. The high bytes and the low ones are the two lines of its first operand.
pub(crate) struct TwoByTwo;

impl Bytes for TwoByTwo {
    #[inline(always)]
    fn along(simd: Neon, [a, b, c, d]: [Vector; 4]) -> [Step; 2] {
        let (ab, cd) = (simd.zip_halves(a, b), simd.zip_halves(c, d));
        [[ab[0], cd[0]], [ab[1], cd[1]]]
    }

    #[inline(always)]
    fn of_lanes(simd: Neon, first: Vector, second: Vector) -> Step {
        simd.zip_lanes(first, second)
    }

    #[inline(always)]
    unsafe fn step(integers: Vector, bytes: Step, sums: Step) -> Step {
        // SAFETY: the caller's promise, and every such CPU has NEON.
        unsafe {
            let simd = Neon::new();
            [
                Self::mul_add(simd, integers, bytes[0], sums[0]),
                Self::mul_add(simd, integers, bytes[1], sums[1]),
            ]
        }
    }

    #[inline(always)]
    fn parts(simd: Neon, [first, second]: Step) -> [Vector; 2] {
        simd.zip_halves(first, second)
    }
}

impl Multiply<Neon> for TwoByTwo {
    const DEPTH: usize = 2;

    /// Each operand is two lines of eight bytes. Lane `2 i + j` gets line `i` of `a` times line `j` of `b`.
    #[inline(always)]
    unsafe fn mul_add(_: Neon, a: Vector, b: Vector, mut sum: Vector) -> Vector {
        // Not `pure`, or the compiler would load so far ahead that sums spill.
        // SAFETY: the caller's promise.
        unsafe {
            asm!("smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(nomem, nostack, preserves_flags));
        }
        sum
    }
}

impl Round<Neon> for TwoByTwo {
    #[inline(always)]
    unsafe fn round(simd: Neon, first: Vector, second: Vector) -> Vector {
        simd.split([first, second], simd.splat(1.0))
    }
}

/// Adding this rounds a number, and leaves it in the low 16 bits with 128 added. That carries into the high byte just
/// where the low one is negative.
const ROUNDER: f32 = 12_582_912.0 + 128.0;

/// A vector from its bytes.
macro_rules! bytes {
    ($bytes:expr) => {
        transmute::<[u8; 16], uint8x16_t>($bytes)
    };
}

impl Neon {
    /// Rounds eight numbers times a factor to integers of at most 32,639, and gives their high bytes and then their low ones.
    #[inline(always)]
    pub fn split(self, [first, second]: [Vector; 2], factor: Vector) -> Vector {
        let rounder = self.splat(ROUNDER);
        let rounded = [self.mul_add(first, factor, rounder), self.mul_add(second, factor, rounder)];
        // SAFETY: `self` proves the instructions.
        unsafe {
            let order = bytes!([1, 5, 9, 13, 17, 21, 25, 29, 0, 4, 8, 12, 16, 20, 24, 28]);
            let parts = vqtbl2q_u8(transmute::<[Vector; 2], uint8x16x2_t>(rounded), order);
            vreinterpretq_f32_u8(veorq_u8(parts, vcombine_u8(vdup_n_u8(0), vdup_n_u8(128))))
        }
    }

    /// Transposes 16 bytes of four lines: each lane gets one column.
    #[inline(always)]
    pub fn byte_columns(self, lines: [Vector; 4]) -> [Vector; 4] {
        // SAFETY: `self` proves the instructions, and any bits are a vector of either type.
        unsafe {
            let [a, b, c, d] = transmute::<[Vector; 4], [uint8x16_t; 4]>(lines);
            let (ac, bd) = (vzipq_u8(a, c), vzipq_u8(b, d));
            transmute::<[uint8x16x2_t; 2], [Vector; 4]>([vzipq_u8(ac.0, bd.0), vzipq_u8(ac.1, bd.1)])
        }
    }

    /// The levels that the low halves of 16 bytes stand for, and the high ones. Callers pass constant `levels`.
    #[inline(always)]
    pub fn nibbles(self, bytes: Vector, levels: &Levels) -> [Vector; 2] {
        // SAFETY: `self` proves the instructions, and any bits are a vector of either type.
        unsafe {
            let (bytes, table) = (vreinterpretq_u8_f32(bytes), transmute::<[i8; 16], uint8x16_t>(levels.all));
            let (low, high) = (vandq_u8(bytes, vdupq_n_u8(15)), vshrq_n_u8::<4>(bytes));
            transmute::<[uint8x16_t; 2], [Vector; 2]>(match levels.first {
                Some(0) => [low, high],
                Some(first) => {
                    let first = vdupq_n_u8(first.cast_unsigned());
                    [vaddq_u8(low, first), vaddq_u8(high, first)]
                }
                None => [vqtbl1q_u8(table, low), vqtbl1q_u8(table, high)],
            })
        }
    }

    intrinsics! {
        pub fn add_to_bytes_where(bytes: Vector, bits: u32, first: u8, term: i8) -> Vector = {
            let places = vcombine_u8(vdup_n_u8(first / 8), vdup_n_u8(first / 8 + 1));
            let spread = vqtbl1q_u8(vreinterpretq_u8_u32(vdupq_n_u32(bits)), places);
            let is_set = vtstq_u8(spread, vreinterpretq_u8_u64(vdupq_n_u64(0x8040_2010_0804_0201)));
            let terms = vandq_u8(is_set, vdupq_n_u8(term.cast_unsigned()));
            vreinterpretq_f32_u8(vaddq_u8(vreinterpretq_u8_f32(bytes), terms))
        };
    }
}
