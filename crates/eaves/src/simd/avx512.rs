//! AVX-512 F, DQ, BW and VL, with the products of VNNI and BF16.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::avx2::{Avx2, e4m3_as_f16, e5m2_as_f16};
use super::{
    Integers, Multiply, Pairs, Quads, Round, Simd, Unpair, integer_intrinsics, intrinsics, lanewise,
};
use crate::base::DType;
use crate::base::scalar::Levels;

#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

impl Simd for Avx512 {
    type Real = f32;
    type Vector = __m512;
    type Mask = __mmask16;
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const ACCUMULATORS: usize = 24;

    #[inline(always)]
    unsafe fn new() -> Self {
        Self(())
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn abs(a: __m512) -> __m512 = _mm512_abs_ps(a);
        fn less(a: __m512, b: __m512) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b);
        fn equal(a: __m512, b: __m512) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b);
        fn select(mask: __mmask16, yes: __m512, no: __m512) -> __m512 = _mm512_mask_blend_ps(mask, no, yes);
        // `vreduceps` gives zero for an infinity.
        fn split_log2(x: __m512) -> (__m512, __m512) = {
            let x = _mm512_mul_ps(x, _mm512_set1_ps(std::f32::consts::LOG2_E));
            let rest = _mm512_reduce_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(x);
            (_mm512_sub_ps(x, rest), rest)
        };
        fn times_pow2(x: __m512, whole: __m512) -> __m512 = _mm512_scalef_ps(x, whole);
        fn prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T1>(address.cast());
        fn nonzero_bits(bytes: &[u8; 64]) -> u64 = {
            let bytes = transmute::<[u8; 64], __m512i>(*bytes);
            _mm512_test_epi8_mask(bytes, bytes)
        };
        fn add_where(vector: __m512, bits: u32, first: usize, term: f32) -> __m512 =
            _mm512_mask_add_ps(vector, (bits >> first) as u16, vector, _mm512_set1_ps(term));
        fn largest(vector: __m512) -> f32 = {
            let (low, high) = (_mm512_castps512_ps256(vector), _mm512_extractf32x8_ps::<1>(vector));
            Avx2::new().largest(_mm256_max_ps(low, high))
        };
        fn sum(vector: __m512) -> f32 = {
            let (low, high) = (_mm512_castps512_ps256(vector), _mm512_extractf32x8_ps::<1>(vector));
            Avx2::new().sum(_mm256_add_ps(low, high))
        };
        fn sum_fours(vectors: [__m512; 4]) -> __m512 = {
            let [a, b, c, d] = vectors;
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd))
        };
        fn sum_rest(fours: [__m512; 4]) -> __m512 = {
            let [a, b, c, d] = fours;
            let ab = _mm512_add_ps(_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xdd>(a, b));
            let cd = _mm512_add_ps(_mm512_shuffle_f32x4::<0x88>(c, d), _mm512_shuffle_f32x4::<0xdd>(c, d));
            _mm512_add_ps(_mm512_shuffle_f32x4::<0x88>(ab, cd), _mm512_shuffle_f32x4::<0xdd>(ab, cd))
        };
    }

    #[inline(always)]
    unsafe fn load_as(self, dtype: DType, from: *const u8) -> __m512 {
        // SAFETY: `self` proves the instructions, and each arm reads 16 elements.
        unsafe {
            match dtype {
                DType::BF16 => {
                    let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
                    _mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide))
                }
                DType::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
                DType::F8E5M2 => _mm512_cvtph_ps(e5m2_as_f16(_mm_loadu_si128(from.cast()))),
                DType::F8E4M3 => {
                    self.mul(_mm512_cvtph_ps(e4m3_as_f16(_mm_loadu_si128(from.cast()))), self.splat(256.0))
                }
                DType::Bool => {
                    let hidden = _mm_cmpeq_epi8_mask(_mm_loadu_si128(from.cast()), _mm_setzero_si128());
                    _mm512_maskz_mov_ps(hidden, self.splat(f32::NEG_INFINITY))
                }
                _ => lanewise::load(self, dtype, from),
            }
        }
    }

    #[inline(always)]
    unsafe fn store_as(self, dtype: DType, to: *mut u8, vector: __m512) {
        // SAFETY: `self` proves the instructions, and each arm writes 16 elements.
        unsafe {
            match dtype {
                DType::BF16 => {
                    let bits = _mm512_castps_si512(vector);
                    let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
                    let rounded = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
                    let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(vector, vector);
                    let chosen = _mm512_mask_or_epi32(rounded, is_nan, bits, _mm512_set1_epi32(0x40_0000));
                    _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(chosen)))
                }
                DType::F16 => {
                    _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector))
                }
                _ => lanewise::store(self, dtype, to, vector),
            }
        }
    }

    #[inline(always)]
    unsafe fn splat_f16(self, from: *const u8) -> __m512 {
        // SAFETY: `self` proves the instructions, and the caller's promise covers the bytes.
        unsafe { _mm512_cvtph_ps(_mm256_set1_epi16(from.cast::<i16>().read_unaligned())) }
    }

    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8) -> __m512 {
        // SAFETY: `self` proves the instructions, and this reads 16 bytes.
        unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn load_nibbles(self, from: *const u8, high: bool, levels: &Levels) -> __m512 {
        // SAFETY: `self` proves the instructions, and this reads 16 bytes.
        unsafe {
            let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
            let table = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(transmute::<[i8; 16], __m128i>(levels.all)));
            // A permute reads only the low four bits of each index.
            _mm512_permutexvar_ps(if high { _mm512_srli_epi32::<4>(bytes) } else { bytes }, table)
        }
    }

    #[inline(always)]
    unsafe fn columns(self, mut row: impl FnMut(usize) -> *const f32) -> [__m512; 4] {
        // SAFETY: `self` proves the instructions, and the caller's promise covers the rows.
        unsafe {
            // The loads move the 128-bit quarters, which leaves only cheap shuffles within them.
            let mut lines = [self.zero(); 4];
            for (first, line) in lines.iter_mut().enumerate() {
                *line = _mm512_castps128_ps512(_mm_loadu_ps(row(first)));
                *line = _mm512_insertf32x4::<1>(*line, _mm_loadu_ps(row(first + 4)));
                *line = _mm512_insertf32x4::<2>(*line, _mm_loadu_ps(row(first + 8)));
                *line = _mm512_insertf32x4::<3>(*line, _mm_loadu_ps(row(first + 12)));
            }
            self.transpose_quarters(lines)
        }
    }

    #[inline(always)]
    unsafe fn eight_columns(self, mut row: impl FnMut(usize) -> *const f32) -> [[__m512; 4]; 2] {
        // SAFETY: `self` proves the instructions, and the caller's promise covers the rows.
        unsafe {
            let mut halves = [[self.zero(); 4]; 2];
            for (half, lines) in halves.iter_mut().enumerate() {
                for (index, line) in lines.iter_mut().enumerate() {
                    *line = _mm512_castps256_ps512(_mm256_loadu_ps(row(8 * half + index)));
                    *line = _mm512_insertf32x8::<1>(*line, _mm256_loadu_ps(row(8 * half + index + 4)));
                }
                *lines = self.transpose_quarters(*lines);
            }
            let mut columns = halves;
            for index in 0..4 {
                columns[0][index] = _mm512_shuffle_f32x4::<0x88>(halves[0][index], halves[1][index]);
                columns[1][index] = _mm512_shuffle_f32x4::<0xdd>(halves[0][index], halves[1][index]);
            }
            columns
        }
    }
}

impl Avx512 {
    intrinsics! {
        // Transposes the four squares that the quarters make.
        fn transpose_quarters(lines: [__m512; 4]) -> [__m512; 4] = {
            let [a, b, c, d] = lines;
            let (low_ab, low_cd) = (_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d));
            let (high_ab, high_cd) = (_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d));
            [
                _mm512_shuffle_ps::<0x44>(low_ab, low_cd),
                _mm512_shuffle_ps::<0xee>(low_ab, low_cd),
                _mm512_shuffle_ps::<0x44>(high_ab, high_cd),
                _mm512_shuffle_ps::<0xee>(high_ab, high_cd),
            ]
        };
    }
}

/// The methods of [`Pairs`] that only move 16-bit numbers, whatever their type.
macro_rules! shuffles {
    () => {
        #[inline(always)]
        fn interleave(_: Avx512, low: __m512, high: __m512) -> [__m512; 2] {
            // SAFETY: the token proves the instructions.
            unsafe {
                let (low, high) = (_mm512_castps_si512(low), _mm512_castps_si512(high));
                transmute([_mm512_unpacklo_epi16(low, high), _mm512_unpackhi_epi16(low, high)])
            }
        }

        #[inline(always)]
        fn in_order(_: Avx512, first: __m512, second: __m512) -> [__m512; 2] {
            // SAFETY: the token proves the instructions.
            unsafe {
                let (first, second) = (_mm512_castps_pd(first), _mm512_castps_pd(second));
                transmute([
                    _mm512_permutex2var_pd(first, _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), second),
                    _mm512_permutex2var_pd(first, _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15), second),
                ])
            }
        }
    };
}

/// `vpdpwssd`, which needs VNNI. Without it, `vpmaddwd` and its add would compete for the ports of one FMA.
pub(crate) struct Int16;

impl Multiply<Avx512> for Int16 {
    #[inline(always)]
    unsafe fn mul_add(_: Avx512, a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: the caller's promise.
        unsafe {
            let (a, b, sum) = (_mm512_castps_si512(a), _mm512_castps_si512(b), _mm512_castps_si512(sum));
            _mm512_castsi512_ps(_mm512_dpwssd_epi32(sum, a, b))
        }
    }

    #[inline(always)]
    unsafe fn accumulate(_: Avx512, a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: the caller's promise.
        unsafe { dot_in_place(a, b, sum) }
    }

    #[inline(always)]
    unsafe fn total(_: Avx512, sum: __m512) -> __m512 {
        // SAFETY: the token proves the instructions.
        unsafe { _mm512_cvtepi32_ps(_mm512_castps_si512(sum)) }
    }
}

/// In an unrolled loop, the compiler would split the instruction in two, to shorten a chain that is not the limit.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn dot_in_place(a: __m512, b: __m512, mut sum: __m512) -> __m512 {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

impl Round<Avx512> for Int16 {
    #[inline(always)]
    unsafe fn round(_: Avx512, first: __m512, second: __m512) -> __m512 {
        // SAFETY: the token proves the instructions.
        unsafe {
            let by_quarters = _mm512_packs_epi32(_mm512_cvtps_epi32(first), _mm512_cvtps_epi32(second));
            _mm512_castsi512_ps(_mm512_permutexvar_epi64(
                _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7),
                by_quarters,
            ))
        }
    }
}

impl Pairs<Avx512> for Int16 {
    const INTEGER: bool = true;

    shuffles!();

    #[inline(always)]
    unsafe fn pair(_: Avx512, low: __m512, high: __m512) -> __m512 {
        // SAFETY: the token proves the instructions.
        unsafe {
            let high = _mm512_slli_epi32::<16>(_mm512_cvtps_epi32(high));
            _mm512_castsi512_ps(_mm512_mask_blend_epi16(0xaaaa_aaaa, _mm512_cvtps_epi32(low), high))
        }
    }
}

impl Integers<Avx512> for Int16 {
    integer_intrinsics! {
        Avx512, __m512i;
        fn splat(pair: [i16; 2]) = | | _mm512_set1_epi32(transmute::<[i16; 2], i32>(pair));
        fn and(a: __m512, b: __m512) = |a, b| _mm512_and_si512(a, b);
        fn xor(a: __m512, b: __m512) = |a, b| _mm512_xor_si512(a, b);
        fn add(a: __m512, b: __m512) = |a, b| _mm512_add_epi16(a, b);
        fn shift_left(a: __m512, count: i32) = |a| _mm512_sll_epi16(a, _mm_cvtsi32_si128(count));
        fn shift_right(a: __m512, count: i32) = |a| _mm512_sra_epi16(a, _mm_cvtsi32_si128(count));
        fn shift_lanes(a: __m512, count: i32) = |a| match count {
            0.. => _mm512_sll_epi32(a, _mm_cvtsi32_si128(count)),
            _ => _mm512_srl_epi32(a, _mm_cvtsi32_si128(-count)),
        };
        fn look_up(table: &[i8; 16], bytes: __m512) = |bytes|
            _mm512_shuffle_epi8(transmute::<[[i8; 16]; 4], __m512i>([*table; 4]), bytes);
        fn add_where(a: __m512, bits: u32, first: usize, term: i16) = |a|
            _mm512_mask_add_epi16(a, bits >> first, a, _mm512_set1_epi16(term));
    }

    #[inline(always)]
    unsafe fn load_bytes(_: Avx512, from: *const u8) -> __m512 {
        // SAFETY: the token proves the instructions, and this reads 32 bytes.
        unsafe { _mm512_castsi512_ps(_mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn load_nibbles(_: Avx512, from: *const u8, _: usize, levels: &Levels) -> __m512 {
        // SAFETY: the token proves the instructions, and this reads 16 bytes.
        unsafe {
            let twice = _mm512_cvtepu8_epi16(_mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast())));
            let shifted = _mm512_mask_srli_epi16::<4>(twice, 0xffff_0000, twice);
            // A permute reads only the low five bits of each index.
            let table = _mm512_cvtepi8_epi16(transmute::<[[i8; 16]; 2], __m256i>([levels.all; 2]));
            _mm512_castsi512_ps(_mm512_permutexvar_epi16(shifted, table))
        }
    }
}

/// `vpdpbusd`, which needs VNNI.
pub(crate) struct Int8;

impl Multiply<Avx512> for Int8 {
    const DEPTH: usize = 2;

    #[inline(always)]
    unsafe fn mul_add(_: Avx512, a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: the caller's promise.
        unsafe {
            let (a, b, sum) = (_mm512_castps_si512(a), _mm512_castps_si512(b), _mm512_castps_si512(sum));
            _mm512_castsi512_ps(_mm512_dpbusd_epi32(sum, a, b))
        }
    }

    #[inline(always)]
    unsafe fn total(simd: Avx512, sum: __m512) -> __m512 {
        // SAFETY: the caller's promise.
        unsafe { Int16::total(simd, sum) }
    }
}

impl Quads<Avx512> for Int8 {
    type Wide = Int16;

    integer_intrinsics! {
        Avx512, __m512i;
        fn round(vector: __m512) = | | _mm512_cvtps_epi32(vector);
    }

    #[inline(always)]
    unsafe fn store_bytes(_: Avx512, to: *mut u8, integers: __m512) {
        // SAFETY: the token proves the instructions, and this writes 32 bytes.
        unsafe { _mm256_storeu_si256(to.cast(), _mm512_cvtepi16_epi8(_mm512_castps_si512(integers))) }
    }
}

/// `vdpbf16ps`, which needs AVX-512 BF16.
pub(crate) struct Bf16;

impl Multiply<Avx512> for Bf16 {
    #[inline(always)]
    unsafe fn mul_add(_: Avx512, a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: the caller's promise.
        unsafe { _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b)) }
    }
}

impl Round<Avx512> for Bf16 {
    #[inline(always)]
    unsafe fn round(_: Avx512, first: __m512, second: __m512) -> __m512 {
        // SAFETY: the caller's promise.
        unsafe { transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(second, first)) }
    }
}

impl Pairs<Avx512> for Bf16 {
    const INTEGER: bool = false;

    shuffles!();

    #[inline(always)]
    unsafe fn pair(_: Avx512, low: __m512, high: __m512) -> __m512 {
        const INTERLEAVE: [u16; 32] = [
            0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13,
            29, 14, 30, 15, 31,
        ];
        // SAFETY: the caller's promise.
        unsafe {
            let halves = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low));
            _mm512_castsi512_ps(_mm512_permutexvar_epi16(transmute::<[u16; 32], __m512i>(INTERLEAVE), halves))
        }
    }
}

impl Unpair<Avx512> for Bf16 {
    #[inline(always)]
    fn unpair(simd: Avx512, pairs: __m512) -> [__m512; 2] {
        [Int16::shift_lanes(simd, pairs, 16), Int16::and(simd, pairs, Int16::splat(simd, [0, -1]))]
    }
}
