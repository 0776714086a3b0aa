//! Software models of `vdpbf16ps`, AMX and `vpdpbusd`, so that their kernels are tested on CPUs without them. They follow
//! the pseudocode of Intel's manual, and only tests have them.

use std::array::from_fn;
use std::cell::Cell;

use super::portable::Portable;
use super::{MatrixUnit, Multiply, Pairs, Round, Squares, UnitConfig, Unpair};
use crate::base::dtype::f32_to_bf16;

fn high(pair: f32) -> f32 {
    f32::from_bits(pair.to_bits() & 0xffff_0000)
}

fn low(pair: f32) -> f32 {
    f32::from_bits(pair.to_bits() << 16)
}

/// These instructions take and give denormals as zero, whatever the thread's setting.
fn flush(number: f32) -> f32 {
    if number.abs() < f32::MIN_POSITIVE { 0.0 } else { number }
}

/// The product of two bf16 numbers is exact in f32, so this rounds once.
fn mul_add(a: f32, b: f32, sum: f32) -> f32 {
    flush(flush(a) * flush(b) + sum)
}

pub(crate) struct Model;

impl Multiply<Portable<f32>> for Model {
    /// Two fused multiply-adds, of the high halves and then of the low ones.
    unsafe fn mul_add(_: Portable<f32>, a: [f32; 4], b: [f32; 4], sum: [f32; 4]) -> [f32; 4] {
        from_fn(|i| mul_add(low(a[i]), low(b[i]), mul_add(high(a[i]), high(b[i]), sum[i])))
    }
}

/// The eight bf16 numbers of a vector, as they lie in memory.
fn halves(vector: [f32; 4]) -> [u32; 8] {
    from_fn(|i| vector[i / 2].to_bits() >> (i % 2 * 16) & 0xffff)
}

impl Round<Portable<f32>> for Model {
    unsafe fn round(simd: Portable<f32>, [a, b, c, d]: [f32; 4], [e, f, g, h]: [f32; 4]) -> [f32; 4] {
        // SAFETY: the model needs no instructions.
        unsafe { Self::pair(simd, [a, c, e, g], [b, d, f, h]) }
    }
}

impl Pairs<Portable<f32>> for Model {
    const INTEGER: bool = false;

    fn interleave(_: Portable<f32>, low: [f32; 4], high: [f32; 4]) -> [[f32; 4]; 2] {
        let (low, high) = (halves(low), halves(high));
        [0, 4].map(|first| from_fn(|i| f32::from_bits(high[first + i] << 16 | low[first + i])))
    }

    fn in_order(_: Portable<f32>, first: [f32; 4], second: [f32; 4]) -> [[f32; 4]; 2] {
        [first, second]
    }

    unsafe fn pair(_: Portable<f32>, low: [f32; 4], high: [f32; 4]) -> [f32; 4] {
        let bits = |value| u32::from(f32_to_bf16(flush(value)));
        from_fn(|i| f32::from_bits(bits(high[i]) << 16 | bits(low[i])))
    }
}

impl Unpair<Portable<f32>> for Model {
    fn unpair(_: Portable<f32>, pairs: [f32; 4]) -> [[f32; 4]; 2] {
        [pairs.map(low), pairs.map(high)]
    }
}

/// Some lines of squares. What is not loaded is NaN.
///
/// # Safety
/// That many lines and columns must be readable.
unsafe fn load<const LINES: usize, const COLUMNS: usize>(
    from: Squares<f32>,
    [lines, columns]: [usize; 2],
) -> [[f32; COLUMNS]; LINES] {
    let mut loaded = [[f32::NAN; COLUMNS]; LINES];
    for (index, line) in loaded[..lines].iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        line[..columns].copy_from_slice(unsafe {
            std::slice::from_raw_parts(from.origin.offset(index as isize * from.stride), columns)
        });
    }
    loaded
}

/// AMX with squares of four lines.
#[derive(Default)]
pub(crate) struct MatrixModel {
    a: [[f32; 4]; 8],
    b: [[f32; 8]; 4],
    sums: [[f32; 8]; 8],
}

thread_local!(static CONFIGURED: Cell<UnitConfig> = const { Cell::new([0; 8]) });

impl MatrixUnit<Portable<f32>> for MatrixModel {
    const CONFIG: UnitConfig = [1; 8];

    unsafe fn configure(config: &UnitConfig) -> UnitConfig {
        CONFIGURED.replace(*config)
    }

    unsafe fn clear(&mut self) {
        self.sums = Default::default();
    }

    unsafe fn accumulate(&mut self, a: Squares<f32>, b: Squares<f32>, two: [bool; 2]) {
        // SAFETY: the caller's promise.
        unsafe {
            self.a = load(a, [if two[0] { 8 } else { 4 }, 4]);
            self.accumulate_again(b, two);
        }
    }

    unsafe fn accumulate_again(&mut self, b: Squares<f32>, two: [bool; 2]) {
        // SAFETY: the caller's promise.
        unsafe {
            self.b = load(b, [4, if two[1] { 8 } else { 4 }]);
            self.repeat();
        }
    }

    /// The low and the high halves are each summed from zero.
    unsafe fn repeat(&mut self) {
        assert!(CONFIGURED.get() == Self::CONFIG);
        for (a, sums) in self.a.iter().zip(&mut self.sums) {
            let (mut lows, mut highs) = ([0.0; 8], [0.0; 8]);
            for (&a, b) in a.iter().zip(&self.b) {
                for lane in 0..8 {
                    lows[lane] = mul_add(low(a), low(b[lane]), lows[lane]);
                    highs[lane] = mul_add(high(a), high(b[lane]), highs[lane]);
                }
            }
            for lane in 0..8 {
                sums[lane] = flush(sums[lane] + flush(lows[lane] + highs[lane]));
            }
        }
    }

    unsafe fn store(&mut self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<[[f32; 8]; 8]>().write(self.sums) }
    }

    unsafe fn load_first(_: Portable<f32>, from: *const f32, count: usize) -> [f32; 4] {
        // SAFETY: the caller's promise.
        from_fn(|lane| if lane < count { unsafe { *from.add(lane) } } else { 0.0 })
    }
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod bytes {
    use std::arch::x86_64::__m256;

    use crate::simd::avx2::{Avx2, Int16};
    use crate::simd::{Integers, Multiply, Quads, avx_vnni};

    /// `vpdpbusd` as two products of 16-bit integers: of the even bytes, and of the odd ones.
    pub(crate) struct Int8;

    impl Multiply<Avx2> for Int8 {
        const DEPTH: usize = 2;

        #[inline(always)]
        unsafe fn mul_add(simd: Avx2, a: __m256, b: __m256, mut sum: __m256) -> __m256 {
            for shift in [0, 8] {
                let unsigned =
                    Int16::and(simd, Int16::shift_right(simd, a, shift), Int16::splat(simd, [0xff; 2]));
                let signed = Int16::shift_right(simd, Int16::shift_left(simd, b, 8 - shift), 8);
                // SAFETY: the token proves the instructions.
                sum = unsafe { Int16::mul_add(simd, unsigned, signed, sum) };
            }
            sum
        }

        #[inline(always)]
        unsafe fn total(simd: Avx2, sum: __m256) -> __m256 {
            // SAFETY: the token proves the instruction.
            unsafe { Int16::total(simd, sum) }
        }
    }

    impl Quads<Avx2> for Int8 {
        type Wide = Int16;

        #[inline(always)]
        fn round(simd: Avx2, vector: __m256) -> __m256 {
            avx_vnni::Int8::round(simd, vector)
        }

        #[inline(always)]
        unsafe fn store_bytes(simd: Avx2, to: *mut u8, integers: __m256) {
            // SAFETY: the caller's promise; this one needs only AVX2.
            unsafe { avx_vnni::Int8::store_bytes(simd, to, integers) }
        }
    }
}
