//! AVX2 with FMA and F16C.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::{MaybeUninit, transmute};

use super::{Integers, Multiply, Pairs, Round, Simd, integer_intrinsics, intrinsics, lanewise};
use crate::base::DType;
use crate::base::scalar::Levels;

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Simd for Avx2 {
    type Real = f32;
    type Vector = __m256;
    type Mask = __m256;
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 3;
    const ACCUMULATORS: usize = 12;
    const UNROLL: usize = 4;

    #[inline(always)]
    unsafe fn new() -> Self {
        Self(())
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn accumulate(a: __m256, b: __m256, sum: __m256) -> __m256 = fma_in_place(a, b, sum);
        fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn min(a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);
        fn abs(a: __m256) -> __m256 = _mm256_andnot_ps(_mm256_set1_ps(-0.0), a);
        fn less(a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_LT_OQ>(a, b);
        fn equal(a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_EQ_OQ>(a, b);
        fn select(mask: __m256, yes: __m256, no: __m256) -> __m256 = _mm256_blendv_ps(no, yes, mask);
        fn times_pow2(x: __m256, whole: __m256) -> __m256 =
            _mm256_mul_ps(x, _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(whole))));
        fn prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T0>(address.cast());
        fn nonzero_bits(bytes: &[u8; 64]) -> u64 = {
            let [low, high] = transmute::<[u8; 64], [__m256i; 2]>(*bytes);
            let low = _mm256_movemask_epi8(_mm256_cmpeq_epi8(low, _mm256_setzero_si256())) as u32;
            let high = _mm256_movemask_epi8(_mm256_cmpeq_epi8(high, _mm256_setzero_si256())) as u32;
            !(u64::from(low) | u64::from(high) << 32)
        };
        fn add_where(vector: __m256, bits: u32, first: usize, term: f32) -> __m256 = {
            let own = _mm256_sll_epi32(_mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128), _mm_cvtsi32_si128(first as i32));
            let is_set = _mm256_cmpeq_epi32(_mm256_and_si256(_mm256_set1_epi32(bits.cast_signed()), own), own);
            _mm256_add_ps(vector, _mm256_and_ps(_mm256_castsi256_ps(is_set), _mm256_set1_ps(term)))
        };
        fn largest(vector: __m256) -> f32 = {
            let four = _mm_max_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps::<1>(vector));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        };
        fn sum(vector: __m256) -> f32 = {
            let four = _mm_add_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps::<1>(vector));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        };
        fn sum_fours(vectors: [__m256; 4]) -> __m256 = {
            let [a, b, c, d] = vectors;
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            // A blend, unlike a second shuffle, can run on any port.
            _mm256_add_ps(_mm256_blend_ps::<0xcc>(ab, cd), _mm256_shuffle_ps::<0x4e>(ab, cd))
        };
        fn sum_rest(fours: [__m256; 4]) -> __m256 = {
            let [low, high, ..] = fours;
            _mm256_add_ps(_mm256_blend_ps::<0xf0>(low, high), _mm256_permute2f128_ps::<0x21>(low, high))
        };
    }

    #[inline(always)]
    fn align_stack(self) {
        std::hint::black_box(&MaybeUninit::<__m256>::uninit());
    }

    #[inline(always)]
    unsafe fn load_as(self, dtype: DType, from: *const u8) -> __m256 {
        // SAFETY: `self` proves the instructions, and each arm reads 8 elements.
        unsafe {
            match dtype {
                DType::BF16 => widen_bf16(_mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast()))),
                DType::F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
                DType::F8E5M2 => _mm256_cvtph_ps(_mm256_castsi256_si128(e5m2_as_f16(_mm_loadu_si64(from)))),
                DType::F8E4M3 => {
                    let halves = _mm256_castsi256_si128(e4m3_as_f16(_mm_loadu_si64(from)));
                    self.mul(_mm256_cvtph_ps(halves), self.splat(256.0))
                }
                DType::Bool => {
                    let hidden = _mm256_cmpeq_epi32(
                        _mm256_cvtepu8_epi32(_mm_loadu_si64(from)),
                        _mm256_setzero_si256(),
                    );
                    _mm256_and_ps(_mm256_castsi256_ps(hidden), self.splat(f32::NEG_INFINITY))
                }
                _ => lanewise::load(self, dtype, from),
            }
        }
    }

    #[inline(always)]
    unsafe fn store_as(self, dtype: DType, to: *mut u8, vector: __m256) {
        // SAFETY: `self` proves the instructions, and each arm writes 8 elements.
        unsafe {
            match dtype {
                DType::BF16 => {
                    let bits = _mm256_castps_si256(vector);
                    let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
                    let rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
                    let quiet = _mm256_or_ps(vector, _mm256_castsi256_ps(_mm256_set1_epi32(0x40_0000)));
                    let chosen = self.select(self.equal(vector, vector), _mm256_castsi256_ps(rounded), quiet);
                    let high = _mm256_srli_epi32::<16>(_mm256_castps_si256(chosen));
                    let halves =
                        _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256::<1>(high));
                    _mm_storeu_si128(to.cast(), halves)
                }
                DType::F16 => {
                    _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector))
                }
                _ => lanewise::store(self, dtype, to, vector),
            }
        }
    }

    #[inline(always)]
    unsafe fn splat_f16(self, from: *const u8) -> __m256 {
        // SAFETY: `self` proves the instructions, and the caller's promise covers the bytes.
        unsafe { _mm256_cvtph_ps(_mm_set1_epi16(from.cast::<i16>().read_unaligned())) }
    }

    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8) -> __m256 {
        // SAFETY: `self` proves the instructions, and this reads 8 bytes.
        unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))) }
    }

    #[inline(always)]
    unsafe fn load_nibbles(self, from: *const u8, high: bool, levels: &Levels) -> __m256 {
        // SAFETY: `self` proves the instructions, and this reads 8 bytes.
        unsafe {
            let bytes = _mm_loadu_si64(from);
            let Some(first) = levels.first else {
                return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(look_up_nibbles(bytes, high, levels)));
            };
            let bytes = _mm256_cvtepu8_epi32(bytes);
            let nibbles = if high {
                _mm256_srli_epi32::<4>(bytes)
            } else {
                _mm256_and_si256(bytes, _mm256_set1_epi32(15))
            };
            _mm256_cvtepi32_ps(_mm256_add_epi32(nibbles, _mm256_set1_epi32(first.into())))
        }
    }

    #[inline(always)]
    unsafe fn columns(self, mut row: impl FnMut(usize) -> *const f32) -> [__m256; 4] {
        // SAFETY: `self` proves the instructions, and the caller's promise covers the rows.
        unsafe {
            let mut lines = [self.zero(); 4];
            for (first, line) in lines.iter_mut().enumerate() {
                *line = _mm256_loadu2_m128(row(first + 4), row(first));
            }
            let [a, b, c, d] = lines;
            let (low, high) = (
                [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)],
                [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)],
            );
            [
                _mm256_shuffle_ps::<0x44>(low[0], low[1]),
                _mm256_shuffle_ps::<0xee>(low[0], low[1]),
                _mm256_shuffle_ps::<0x44>(high[0], high[1]),
                _mm256_shuffle_ps::<0xee>(high[0], high[1]),
            ]
        }
    }
}

/// A tile takes all 16 registers. Free to reorder the steps and pick their forms, the compiler spills.
#[inline]
#[target_feature(enable = "avx,fma")]
fn fma_in_place(a: __m256, b: __m256, mut sum: __m256) -> __m256 {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        asm!("vfmadd231ps {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b, options(nomem, nostack, preserves_flags));
    }
    sum
}

/// The same for integers, whose sums the compiler would regroup as well.
#[inline]
#[target_feature(enable = "avx2")]
fn add_in_place(products: __m256i, mut sum: __m256) -> __m256 {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        asm!("vpaddd {0}, {0}, {1}", inout(ymm_reg) sum, in(ymm_reg) products, options(nomem, nostack, preserves_flags));
    }
    sum
}

/// Eight bf16 numbers, which are in both halves. That takes a load and one shuffle, where the compiler would extend
/// and shift. The pattern stays in memory, because a tile has no register to spare.
#[inline]
#[target_feature(enable = "avx2")]
fn widen_bf16(numbers: __m256i) -> __m256 {
    const ZERO: u16 = 0x8080;
    // SAFETY: any bits are a vector.
    static PATTERN: __m256i = unsafe {
        transmute::<[u16; 16], __m256i>([
            ZERO, 0x0100, ZERO, 0x0302, ZERO, 0x0504, ZERO, 0x0706, ZERO, 0x0908, ZERO, 0x0b0a, ZERO, 0x0d0c,
            ZERO, 0x0f0e,
        ])
    };
    let wide;
    // SAFETY: the instruction is enabled, and reads only the constant pattern.
    unsafe {
        asm!("vpshufb {}, {}, [{}]", lateout(ymm_reg) wide, in(ymm_reg) numbers, in(reg) &PATTERN, options(pure, readonly, nostack, preserves_flags));
    }
    wide
}

/// The levels that the low or the high halves of sixteen bytes stand for.
///
/// # Safety
/// Needs AVX2.
#[inline(always)]
unsafe fn look_up_nibbles(bytes: __m128i, high: bool, levels: &Levels) -> __m128i {
    // SAFETY: the caller's promise, and any bits are a vector.
    unsafe {
        let nibbles = _mm_and_si128(if high { _mm_srli_epi16::<4>(bytes) } else { bytes }, _mm_set1_epi8(15));
        _mm_shuffle_epi8(transmute::<[i8; 16], __m128i>(levels.all), nibbles)
    }
}

/// Sixteen e5m2 numbers as f16, whose conversion keeps subnormals whatever the flush setting.
///
/// # Safety
/// Needs AVX2.
#[inline(always)]
pub(super) unsafe fn e5m2_as_f16(bytes: __m128i) -> __m256i {
    // SAFETY: the caller's promise.
    unsafe { _mm256_slli_epi16::<8>(_mm256_cvtepu8_epi16(bytes)) }
}

/// Sixteen e4m3fn numbers as f16, each divided by 256.
///
/// # Safety
/// Needs AVX2.
#[inline(always)]
pub(super) unsafe fn e4m3_as_f16(bytes: __m128i) -> __m256i {
    // SAFETY: the caller's promise.
    unsafe {
        // The top exponent bit holds a copy of the sign. Only the NaN code carries into it on adding one,
        // so the exclusive or clears it for numbers and sets it for NaN.
        let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(bytes));
        let carried = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
        _mm256_xor_si256(shifted, _mm256_and_si256(carried, _mm256_set1_epi16(0x4000)))
    }
}

/// `vpmaddwd` and an add.
pub(crate) struct Int16;

impl Multiply<Avx2> for Int16 {
    // Leaves a register for the products before they are added.
    const TILE_VECTORS: usize = 2;

    #[inline(always)]
    unsafe fn mul_add(_: Avx2, a: __m256, b: __m256, sum: __m256) -> __m256 {
        // SAFETY: the token proves the instructions.
        unsafe {
            let products = _mm256_madd_epi16(_mm256_castps_si256(a), _mm256_castps_si256(b));
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sum), products))
        }
    }

    #[inline(always)]
    unsafe fn accumulate(_: Avx2, a: __m256, b: __m256, sum: __m256) -> __m256 {
        // SAFETY: the token proves the instructions.
        unsafe { add_in_place(_mm256_madd_epi16(_mm256_castps_si256(a), _mm256_castps_si256(b)), sum) }
    }

    #[inline(always)]
    unsafe fn total(_: Avx2, sum: __m256) -> __m256 {
        // SAFETY: the token proves the instructions.
        unsafe { _mm256_cvtepi32_ps(_mm256_castps_si256(sum)) }
    }
}

impl Round<Avx2> for Int16 {
    #[inline(always)]
    unsafe fn round(_: Avx2, first: __m256, second: __m256) -> __m256 {
        // SAFETY: the token proves the instructions.
        unsafe {
            let by_halves = _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
            _mm256_castsi256_ps(_mm256_permute4x64_epi64::<0xd8>(by_halves))
        }
    }
}

impl Pairs<Avx2> for Int16 {
    const INTEGER: bool = true;

    #[inline(always)]
    fn interleave(_: Avx2, low: __m256, high: __m256) -> [__m256; 2] {
        // SAFETY: the token proves the instructions.
        unsafe {
            let (low, high) = (_mm256_castps_si256(low), _mm256_castps_si256(high));
            transmute([_mm256_unpacklo_epi16(low, high), _mm256_unpackhi_epi16(low, high)])
        }
    }

    #[inline(always)]
    fn in_order(_: Avx2, first: __m256, second: __m256) -> [__m256; 2] {
        // SAFETY: the token proves the instructions.
        unsafe {
            [_mm256_permute2f128_ps::<0x20>(first, second), _mm256_permute2f128_ps::<0x31>(first, second)]
        }
    }

    #[inline(always)]
    unsafe fn pair(_: Avx2, low: __m256, high: __m256) -> __m256 {
        // SAFETY: the token proves the instructions.
        unsafe {
            let high = _mm256_slli_epi32::<16>(_mm256_cvtps_epi32(high));
            _mm256_castsi256_ps(_mm256_blend_epi16::<0xaa>(_mm256_cvtps_epi32(low), high))
        }
    }
}

impl Integers<Avx2> for Int16 {
    integer_intrinsics! {
        Avx2, __m256i;
        fn splat(pair: [i16; 2]) = | | _mm256_set1_epi32(transmute::<[i16; 2], i32>(pair));
        fn and(a: __m256, b: __m256) = |a, b| _mm256_and_si256(a, b);
        fn xor(a: __m256, b: __m256) = |a, b| _mm256_xor_si256(a, b);
        fn add(a: __m256, b: __m256) = |a, b| _mm256_add_epi16(a, b);
        fn shift_left(a: __m256, count: i32) = |a| _mm256_sll_epi16(a, _mm_cvtsi32_si128(count));
        fn shift_right(a: __m256, count: i32) = |a| _mm256_sra_epi16(a, _mm_cvtsi32_si128(count));
        fn shift_lanes(a: __m256, count: i32) = |a| match count {
            0.. => _mm256_sll_epi32(a, _mm_cvtsi32_si128(count)),
            _ => _mm256_srl_epi32(a, _mm_cvtsi32_si128(-count)),
        };
        fn look_up(table: &[i8; 16], bytes: __m256) = |bytes|
            _mm256_shuffle_epi8(transmute::<[[i8; 16]; 2], __m256i>([*table; 2]), bytes);
        fn add_where(a: __m256, bits: u32, first: usize, term: i16) = |a| {
            let own = _mm256_setr_epi16(1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, i16::MIN);
            let is_set = _mm256_cmpeq_epi16(_mm256_and_si256(_mm256_set1_epi16((bits >> first) as i16), own), own);
            _mm256_add_epi16(a, _mm256_and_si256(is_set, _mm256_set1_epi16(term)))
        };
    }

    #[inline(always)]
    unsafe fn load_bytes(_: Avx2, from: *const u8) -> __m256 {
        // SAFETY: the token proves the instructions, and this reads 16 bytes.
        unsafe { _mm256_castsi256_ps(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn load_nibbles(_: Avx2, from: *const u8, first: usize, levels: &Levels) -> __m256 {
        // SAFETY: the token proves the instructions, and this reads 16 bytes.
        unsafe {
            let (bytes, high) = (_mm_loadu_si128(from.cast()), first > 0);
            let Some(lowest) = levels.first else {
                return _mm256_castsi256_ps(_mm256_cvtepi8_epi16(look_up_nibbles(bytes, high, levels)));
            };
            let bytes = _mm256_cvtepu8_epi16(bytes);
            let nibbles = if high {
                _mm256_srli_epi16::<4>(bytes)
            } else {
                _mm256_and_si256(bytes, _mm256_set1_epi16(15))
            };
            _mm256_castsi256_ps(_mm256_add_epi16(nibbles, _mm256_set1_epi16(lowest.into())))
        }
    }
}
