//! Intel's AMX, with bf16 products. Rust has no stable intrinsics for it, and never touches its registers.
//!
//! `tmm0` to `tmm3` hold the sums, `tmm4` and `tmm5` the squares of A, and `tmm6` and `tmm7` those of B.

use std::arch::asm;
use std::arch::x86_64::{__m512, _mm512_maskz_loadu_ps};

use super::avx512::Avx512;
use super::{MatrixUnit, Squares, UnitConfig};

#[derive(Default)]
pub(crate) struct Amx;

/// Instructions whose only other operands are these registers.
macro_rules! tiles {
    ($($instruction:literal),* $(; $($register:expr),*)?) => {
        asm!($($instruction,)* $($(in(reg) $register,)*)? options(nostack, preserves_flags))
    };
}

impl MatrixUnit<Avx512> for Amx {
    /// Palette 1, then each register's 64 bytes in a line, then each one's 16 lines.
    const CONFIG: UnitConfig =
        [1, 0, 0x40_0040_0040_0040, 0x40_0040_0040_0040, 0, 0, 0x1010_1010_1010_1010, 0];

    #[inline(always)]
    unsafe fn configure(config: &UnitConfig) -> UnitConfig {
        let mut found = [0; 8];
        // SAFETY: the caller's promise, and both arrays have the 64 bytes of a configuration.
        unsafe {
            tiles!("sttilecfg [{0}]"; &raw mut found);
            // Loading one takes over a hundred cycles.
            if found.iter().zip(config).fold(0, |differences, (a, b)| differences | a ^ b) != 0 {
                tiles!("ldtilecfg [{0}]"; config);
            }
        }
        found
    }

    #[inline(always)]
    unsafe fn clear(&mut self) {
        // SAFETY: the caller's promise.
        unsafe { tiles!("tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3") }
    }

    #[inline(always)]
    unsafe fn accumulate(&mut self, a: Squares<f32>, b: Squares<f32>, [below, beside]: [bool; 2]) {
        let (a_stride, b_stride) = (4 * a.stride, 4 * b.stride);
        // A is read once, and its hint keeps it from pushing B and the scores out of L1.
        // SAFETY: the caller's promise.
        unsafe {
            tiles!("tileloaddt1 tmm4, [{0} + {1}]"; a.origin, a_stride);
            tiles!("tileloadd tmm6, [{0} + {1}]", "tdpbf16ps tmm0, tmm4, tmm6"; b.origin, b_stride);
            if beside {
                tiles!("tileloadd tmm7, [{0} + {1} + 64]", "tdpbf16ps tmm1, tmm4, tmm7"; b.origin, b_stride);
            }
            if below {
                let second = a.origin.wrapping_offset(16 * a.stride);
                tiles!("tileloaddt1 tmm5, [{0} + {1}]", "tdpbf16ps tmm2, tmm5, tmm6"; second, a_stride);
                if beside {
                    tiles!("tdpbf16ps tmm3, tmm5, tmm7");
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn accumulate_again(&mut self, b: Squares<f32>, [below, beside]: [bool; 2]) {
        let stride = 4 * b.stride;
        // A load waits for the products that read its register, so each square is finished while the other loads.
        // SAFETY: the caller's promise.
        unsafe {
            tiles!("tileloadd tmm6, [{0} + {1}]", "tdpbf16ps tmm0, tmm4, tmm6"; b.origin, stride);
            if below {
                tiles!("tdpbf16ps tmm2, tmm5, tmm6");
            }
            if beside {
                tiles!("tileloadd tmm7, [{0} + {1} + 64]", "tdpbf16ps tmm1, tmm4, tmm7"; b.origin, stride);
                if below {
                    tiles!("tdpbf16ps tmm3, tmm5, tmm7");
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn repeat(&mut self) {
        // SAFETY: the caller's promise.
        unsafe {
            tiles!("tdpbf16ps tmm0, tmm4, tmm6", "tdpbf16ps tmm1, tmm4, tmm7");
            tiles!("tdpbf16ps tmm2, tmm5, tmm6", "tdpbf16ps tmm3, tmm5, tmm7");
        }
    }

    #[inline(always)]
    unsafe fn store(&mut self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe {
            tiles!("tilestored [{0} + {1}], tmm0", "tilestored [{0} + {1} + 64], tmm1"; to, 128_usize);
            tiles!("tilestored [{0} + {1} + 2048], tmm2", "tilestored [{0} + {1} + 2112], tmm3"; to, 128_usize);
        }
    }

    #[inline(always)]
    unsafe fn load_first(_: Avx512, from: *const f32, count: usize) -> __m512 {
        // SAFETY: the token proves the instruction, which reads only the lanes of its mask.
        unsafe { _mm512_maskz_loadu_ps(((1_u32 << count) - 1) as u16, from) }
    }
}
