//! AVX-VNNI, which gives AVX2 the integer products of AVX-512. Intel's laptops have it, from Alder Lake on.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::avx2::{self, Avx2};
use super::{Multiply, Quads, Simd, integer_intrinsics};

/// Defines a product by its instruction. In assembly, the compiler neither splits it in two nor regroups the sums.
macro_rules! product {
    ($(#[$doc:meta])* $name:ident = $instruction:literal, $depth:literal) => {
        $(#[$doc])*
        pub(crate) struct $name;

        impl Multiply<Avx2> for $name {
            const DEPTH: usize = $depth;

            #[inline(always)]
            unsafe fn mul_add(_: Avx2, a: __m256, b: __m256, sum: __m256) -> __m256 {
                #[inline]
                #[target_feature(enable = "avxvnni")]
                fn in_place(a: __m256, b: __m256, mut sum: __m256) -> __m256 {
                    // SAFETY: the instruction is enabled, and touches only these registers.
                    unsafe {
                        asm!(
                            concat!("{{vex}} ", $instruction, " {}, {}, {}"),
                            inout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b,
                            options(nomem, nostack, preserves_flags)
                        );
                    }
                    sum
                }
                // SAFETY: the caller's promise.
                unsafe { in_place(a, b, sum) }
            }

            #[inline(always)]
            unsafe fn total(simd: Avx2, sum: __m256) -> __m256 {
                // SAFETY: the token proves the instruction.
                unsafe { avx2::Int16::total(simd, sum) }
            }
        }
    };
}

product! {
    /// It has the sums of [`avx2::Int16`], in half as many instructions.
    Int16 = "vpdpwssd", 1
}
product! { Int8 = "vpdpbusd", 2 }

impl Quads<Avx2> for Int8 {
    type Wide = avx2::Int16;

    integer_intrinsics! {
        Avx2, __m256i;
        fn round(vector: __m256) = | | _mm256_cvtps_epi32(vector);
    }

    #[inline(always)]
    unsafe fn store_bytes(_: Avx2, to: *mut u8, integers: __m256) {
        // SAFETY: the token proves the instructions, and this writes 16 bytes.
        unsafe {
            let low = _mm256_and_si256(_mm256_castps_si256(integers), _mm256_set1_epi16(0xff));
            let bytes = _mm_packus_epi16(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low));
            _mm_storeu_si128(to.cast(), bytes)
        }
    }
}
