//! A small vector trait, and one thin file for each instruction set. Nothing here knows of attention.

#[cfg(target_arch = "x86_64")]
pub(crate) mod amx;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx_vnni;
mod lanewise;
pub(crate) mod math;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "no CPU has one"))]
mod matrix_unit;
#[cfg(any(test, feature = "models"))]
pub(crate) mod model;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;

use std::f64::consts::{LN_2, LOG2_E};

pub(crate) use matrix_unit::{MatrixUnit, Squares, UnitConfig};

use crate::base::dtype::f16_to_f32;
use crate::base::scalar::Levels;
use crate::base::{DType, Real, fault};

/// The most lanes that any back end has.
pub(crate) const MAX_LANES: usize = 16;

/// The same number, about which the compiler now knows nothing. Unlike `black_box`, it stays in its register.
#[inline(always)]
pub(crate) fn opaque(number: usize) -> usize {
    #[allow(unused_mut, reason = "other architectures leave it as it is")]
    let mut number = number;
    // SAFETY: there is no instruction.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) number, options(nomem, nostack, preserves_flags));
    }
    number
}

/// Vector operations. Holding a value proves that the CPU has the instructions, so arithmetic is safe.
///
/// Every method must be `#[inline(always)]`, to take on the target features of its caller.
pub(crate) trait Simd: Copy {
    type Real: Real;
    type Vector: Copy;
    type Mask: Copy;
    const LANES: usize;
    /// The most vectors across a register tile, up to 4.
    const TILE_VECTORS: usize;
    /// How many registers a tile may fill with sums, leaving room for its operands.
    const ACCUMULATORS: usize;
    /// Whether `load_as` is quick enough to earn a copy of decode's loops for each stored type.
    const CONVERTS_ON_LOAD: bool = true;
    /// The most steps that decode writes out in one iteration of a loop. Wide vectors hide the loop's own cost without.
    const UNROLL: usize = 1;
    /// Whether the CPU has a fused multiply-add.
    const FUSED: bool = true;
    /// [`sum_fours`](Self::sum_fours) adds the first two of these lanes, the other two, and then both sums.
    const FOURS: [usize; 4] = [0, 2, 1, 3];

    /// # Safety
    /// The CPU must have this instruction set.
    unsafe fn new() -> Self;

    fn splat(self, value: Self::Real) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, fused where the CPU can.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// NaN where `b` is NaN; unspecified where only `a` is.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// As for `max`.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn abs(self, a: Self::Vector) -> Self::Vector;
    fn less(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    fn equal(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    fn select(self, mask: Self::Mask, yes: Self::Vector, no: Self::Vector) -> Self::Vector;

    /// For `x` up to about zero, `x log2(e)` as a handle on the nearest integer for `times_pow2`, and the
    /// rest, in [-0.5, 0.5]. For -inf the rest is finite, and for NaN it is NaN.
    #[inline(always)]
    fn split_log2(self, x: Self::Vector) -> (Self::Vector, Self::Vector) {
        // The low bits of the sum are the exponent field, which at the lower limit is that of zero.
        let (bias, log2_e) = (Self::Real::EXPONENT_BIAS, self.splat(Self::Real::of(LOG2_E)));
        let x = self.max(self.splat(-bias * Self::Real::of(LN_2)), x);
        let rounder = self.splat(Self::Real::ROUNDER + bias);
        let whole = self.mul_add(x, log2_e, rounder);
        (whole, self.mul_add(x, log2_e, self.sub(rounder, whole)))
    }
    /// `x * 2^whole`. May be zero where the power is below the normal range, and is for -inf.
    fn times_pow2(self, x: Self::Vector, whole: Self::Vector) -> Self::Vector;

    /// In each four lanes, the sum of each vector's four there.
    fn sum_fours(self, vectors: [Self::Vector; 4]) -> Self::Vector;

    /// Completes [`sum_fours`](Self::sum_fours) for `LANES` vectors, given its first `LANES / 4` results: lane `i` is
    /// the sum of the lanes of vector `i`.
    #[inline(always)]
    fn sum_rest(self, fours: [Self::Vector; MAX_LANES / 4]) -> Self::Vector {
        const { assert!(Self::LANES == 4, "wider vectors have more to add") };
        fours[0]
    }

    /// The sum of the lanes.
    fn sum(self, vector: Self::Vector) -> Self::Real;

    /// The largest lane. A NaN may or may not count.
    fn largest(self, vector: Self::Vector) -> Self::Real;

    /// # Safety
    /// `LANES` elements must be readable.
    #[inline(always)]
    unsafe fn load(self, from: *const Self::Real) -> Self::Vector {
        // SAFETY: the caller's promise; a vector is its lanes in order.
        unsafe { from.cast::<Self::Vector>().read_unaligned() }
    }

    /// # Safety
    /// `LANES` elements must be writable.
    #[inline(always)]
    unsafe fn store(self, to: *mut Self::Real, vector: Self::Vector) {
        // SAFETY: as for `load`.
        unsafe { to.cast::<Self::Vector>().write_unaligned(vector) }
    }

    /// Loads and converts as [`read`](crate::base::scalar::read) does. Callers pass a constant `dtype`.
    ///
    /// # Safety
    /// `LANES` elements of `dtype` must be readable.
    #[inline(always)]
    unsafe fn load_as(self, dtype: DType, from: *const u8) -> Self::Vector {
        // SAFETY: the caller's promise.
        unsafe { lanewise::load(self, dtype, from) }
    }

    /// Converts and stores as [`write`](crate::base::scalar::write) does. Callers pass a constant `dtype`.
    ///
    /// # Safety
    /// `LANES` elements of `dtype` must be writable.
    #[inline(always)]
    unsafe fn store_as(self, dtype: DType, to: *mut u8, vector: Self::Vector) {
        // SAFETY: the caller's promise.
        unsafe { lanewise::store(self, dtype, to, vector) }
    }

    /// A little-endian f16 in every lane.
    ///
    /// # Safety
    /// Two bytes must be readable. They need not be aligned.
    #[inline(always)]
    unsafe fn splat_f16(self, from: *const u8) -> Self::Vector {
        // SAFETY: the caller's promise.
        self.splat(Self::Real::of_f32(f16_to_f32(u16::from_le_bytes(unsafe { *from.cast() }))))
    }

    /// Signed bytes as numbers.
    ///
    /// # Safety
    /// `LANES` bytes must be readable.
    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8) -> Self::Vector {
        // SAFETY: the caller's promise.
        lanewise::from_fn(self, |lane| unsafe { *from.add(lane) }.cast_signed())
    }

    /// The levels that the low or the high halves of bytes stand for. Callers pass constant `levels`.
    ///
    /// # Safety
    /// `LANES` bytes must be readable.
    #[inline(always)]
    unsafe fn load_nibbles(self, from: *const u8, high: bool, levels: &Levels) -> Self::Vector {
        // SAFETY: the caller's promise.
        lanewise::from_fn(self, |lane| levels.of(unsafe { *from.add(lane) }, high))
    }

    /// Adds `term` to each lane `i` for which bit `first + i` is set.
    #[inline(always)]
    fn add_where(self, vector: Self::Vector, bits: u32, first: usize, term: Self::Real) -> Self::Vector {
        let ones = lanewise::from_fn(self, |lane| i8::from(bits & 1 << (first + lane) != 0));
        self.mul_add(ones, self.splat(term), vector)
    }

    /// Four columns of `LANES` rows: the lanes of result `i` are element `i` of each row.
    ///
    /// # Safety
    /// Four elements must be readable at each row. They need not be aligned.
    unsafe fn columns(self, row: impl FnMut(usize) -> *const Self::Real) -> [Self::Vector; 4];

    /// [`columns`](Self::columns) of eight elements.
    ///
    /// # Safety
    /// Eight elements must be readable at each row.
    #[inline(always)]
    unsafe fn eight_columns(self, mut row: impl FnMut(usize) -> *const Self::Real) -> [[Self::Vector; 4]; 2] {
        let mut rows = [std::ptr::null(); MAX_LANES];
        // SAFETY: the caller's promise.
        unsafe {
            let first = self.columns(|lane| {
                rows[lane] = row(lane);
                rows[lane]
            });
            [first, self.columns(|lane| rows[lane].add(4))]
        }
    }

    /// Transposes a square of `LANES` lines.
    ///
    /// # Safety
    /// Both squares must be valid, and apart.
    #[inline(always)]
    unsafe fn transpose(
        self,
        line: impl Fn(usize) -> *const Self::Real,
        to: *mut Self::Real,
        to_stride: usize,
    ) {
        // SAFETY: the caller's promise covers both squares.
        unsafe {
            if Self::LANES == 4 {
                for (column, vector) in self.columns(&line).into_iter().enumerate() {
                    self.store(to.add(column * to_stride), vector);
                }
            }
            for first in (0..Self::LANES / 8).map(|eight| 8 * eight) {
                let columns = self.eight_columns(|row| line(row).add(first));
                for column in 0..8 {
                    self.store(to.add((first + column) * to_stride), columns[column / 4][column % 4]);
                }
            }
        }
    }

    /// One bit for each byte that is not zero.
    #[inline(always)]
    fn nonzero_bits(self, bytes: &[u8; 64]) -> u64 {
        const LOW_SEVEN: u64 = 0x7f7f_7f7f_7f7f_7f7f;
        const GATHER_HIGH_BITS: u64 = 0x0002_0408_1020_4081;
        let mut bits = 0;
        for (index, word) in bytes.as_chunks::<8>().0.iter().enumerate() {
            let word = u64::from_le_bytes(*word);
            let high_bits = (((word & LOW_SEVEN) + LOW_SEVEN) | word) & !LOW_SEVEN;
            bits |= high_bits.wrapping_mul(GATHER_HIGH_BITS) >> 56 << (8 * index);
        }
        bits
    }

    /// Asks for a cache line ahead of its use. Any address is allowed.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// [`splat`](Self::splat) for a value that was just loaded and will only be multiplied.
    #[inline(always)]
    fn splat_factor(self, value: Self::Real) -> Self::Vector {
        self.splat(value)
    }

    /// [`mul_add`](Self::mul_add) onto a sum that a loop keeps in a register.
    #[inline(always)]
    fn accumulate(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        self.mul_add(a, b, sum)
    }

    /// For a loop that spills vectors. Unasked, the compiler aligns them to only 16 bytes, and one that straddles two pages
    /// halves the loop's speed. A worker's stack lies alike in every run, so it would do so always.
    #[inline(always)]
    fn align_stack(self) {}

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(Self::Real::ZERO)
    }

    /// The vector at `data[at..]`.
    #[inline(always)]
    fn get(self, data: &[Self::Real], at: usize) -> Self::Vector {
        // SAFETY: `fits` is the bounds check.
        if Self::fits(data, at) { unsafe { self.load(data.as_ptr().add(at)) } } else { fault() }
    }

    /// Stores at `data[at..]`.
    #[inline(always)]
    fn set(self, data: &mut [Self::Real], at: usize, vector: Self::Vector) {
        // SAFETY: `fits` is the bounds check.
        if Self::fits(data, at) { unsafe { self.store(data.as_mut_ptr().add(at), vector) } } else { fault() }
    }

    /// Whether a whole vector lies at `data[at..]`.
    #[inline(always)]
    fn fits(data: &[Self::Real], at: usize) -> bool {
        at < data.len().saturating_sub(Self::LANES - 1)
    }

    /// The lanes, then zeros.
    #[inline(always)]
    fn to_array(self, vector: Self::Vector) -> [Self::Real; MAX_LANES] {
        let mut lanes = [Self::Real::ZERO; MAX_LANES];
        self.set(&mut lanes, 0, vector);
        lanes
    }
}

/// A way to multiply and accumulate: plain floats, or two 16-bit products into each 32-bit lane.
pub(crate) trait Multiply<S: Simd> {
    /// Whether results may need scaling. Floats are scaled beforehand, which keeps their code short.
    const SCALED: bool = true;
    /// The most vectors across a register tile.
    const TILE_VECTORS: usize = S::TILE_VECTORS;
    /// The steps of depth that one [`mul_add`](Self::mul_add) takes for each lane.
    const DEPTH: usize = 1;

    /// `a` must be the same in every lane, unless the implementation gives its own meaning.
    ///
    /// # Safety
    /// The CPU must have the instructions that the implementation names, which may be more than `S` proves.
    unsafe fn mul_add(simd: S, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector;

    /// As [`Simd::accumulate`].
    ///
    /// # Safety
    /// As for [`mul_add`](Self::mul_add).
    #[inline(always)]
    unsafe fn accumulate(simd: S, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector {
        // SAFETY: the caller's promise.
        unsafe { Self::mul_add(simd, a, b, sum) }
    }

    /// An accumulated sum as floats.
    ///
    /// # Safety
    /// As for [`mul_add`](Self::mul_add).
    #[inline(always)]
    unsafe fn total(_simd: S, sum: S::Vector) -> S::Vector {
        sum
    }
}

/// A [`Multiply`] of numbers that take 16 bits each.
#[cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    allow(dead_code, reason = "no CPU has one")
)]
pub(crate) trait Round<S: Simd>: Multiply<S> {
    /// Rounds both to nearest even, and puts the second after the first, unless the implementation gives another order.
    ///
    /// # Safety
    /// As for [`Multiply::mul_add`].
    unsafe fn round(simd: S, first: S::Vector, second: S::Vector) -> S::Vector;
}

/// A [`Multiply`] whose operands hold two 16-bit numbers in each lane.
#[cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    allow(dead_code, reason = "no CPU has one")
)]
pub(crate) trait Pairs<S: Simd>: Round<S> {
    /// Whether the numbers are integers, and not bf16.
    const INTEGER: bool;

    /// Rounds both to nearest even and joins them lane by lane.
    ///
    /// # Safety
    /// As for [`Multiply::mul_add`].
    unsafe fn pair(simd: S, low: S::Vector, high: S::Vector) -> S::Vector;

    /// [`Multiply::mul_add`] for an `a` whose lanes may differ.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    unsafe fn dot(simd: S, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector {
        // SAFETY: the caller's promise.
        unsafe { Self::mul_add(simd, a, b, sum) }
    }

    /// Pairs each 16-bit number of `low` with the same one of `high`, in whichever order is cheapest.
    fn interleave(simd: S, low: S::Vector, high: S::Vector) -> [S::Vector; 2];

    /// Takes lanes from the order that [`interleave`](Self::interleave) gives to that of its operands.
    fn in_order(simd: S, first: S::Vector, second: S::Vector) -> [S::Vector; 2];
}

/// [`Pairs`] of 16-bit integers, with the operations that make them from bytes. Callers pass constant counts and levels.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "no CPU has one"))]
pub(crate) trait Integers<S: Simd>: Pairs<S> {
    /// This pair in every lane.
    fn splat(simd: S, pair: [i16; 2]) -> S::Vector;
    fn and(simd: S, a: S::Vector, b: S::Vector) -> S::Vector;
    fn xor(simd: S, a: S::Vector, b: S::Vector) -> S::Vector;
    fn add(simd: S, a: S::Vector, b: S::Vector) -> S::Vector;
    fn shift_left(simd: S, vector: S::Vector, count: i32) -> S::Vector;
    /// Keeps the sign.
    fn shift_right(simd: S, vector: S::Vector, count: i32) -> S::Vector;
    /// Shifts each 32-bit lane as a whole, with zeros: to the left, or to the right for a negative count.
    fn shift_lanes(simd: S, vector: S::Vector, count: i32) -> S::Vector;
    /// Replaces each byte, which must be below 16, by its entry in the table.
    fn look_up(simd: S, table: &[i8; 16], bytes: S::Vector) -> S::Vector;
    /// Adds `term` to each integer `i` for which bit `first + i` is set.
    fn add_where(simd: S, vector: S::Vector, bits: u32, first: usize, term: i16) -> S::Vector;

    /// Signed bytes as integers.
    ///
    /// # Safety
    /// `2 * LANES` bytes must be readable.
    unsafe fn load_bytes(simd: S, from: *const u8) -> S::Vector;

    /// Of 16 bytes, the levels that the low halves stand for and then the high ones, from the `first` of those 32 on.
    ///
    /// # Safety
    /// 16 bytes must be readable, and `first` must be a multiple of `2 * LANES`.
    unsafe fn load_nibbles(simd: S, from: *const u8, first: usize, levels: &Levels) -> S::Vector;
}

/// [`Pairs`] of bf16 that can be taken apart again.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "no CPU splits numbers"))]
pub(crate) trait Unpair<S: Simd>: Pairs<S> {
    /// The two numbers that [`pair`](Pairs::pair) joined, as it rounded them.
    fn unpair(simd: S, pairs: S::Vector) -> [S::Vector; 2];
}

/// A [`Multiply`] of four bytes in each lane, summed in 32 bits. Those of `a` are unsigned, and those of `b` signed.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "no CPU has one"))]
pub(crate) trait Quads<S: Simd>: Multiply<S> {
    /// What unpacks blocks for it.
    type Wide: Integers<S>;

    /// Rounds to nearest even, as sums are held.
    fn round(simd: S, vector: S::Vector) -> S::Vector;

    /// Stores the low byte of each 16-bit integer.
    ///
    /// # Safety
    /// `2 * LANES` bytes must be writable.
    unsafe fn store_bytes(simd: S, to: *mut u8, integers: S::Vector);
}

/// Plain floating-point products.
pub(crate) struct Floats;

impl<S: Simd> Multiply<S> for Floats {
    const SCALED: bool = false;

    #[inline(always)]
    unsafe fn mul_add(simd: S, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector {
        simd.mul_add(a, b, sum)
    }

    #[inline(always)]
    unsafe fn accumulate(simd: S, a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector {
        simd.accumulate(a, b, sum)
    }
}

/// Defines the safe functions of [`Integers`] from intrinsics on vectors of integers, `$bits`.
#[cfg(target_arch = "x86_64")]
macro_rules! integer_intrinsics {
    ($simd:ty, $bits:ty; $(fn $name:ident($($argument:ident: $kind:ty),*) = |$($vector:ident),*| $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(_: $simd, $($argument: $kind),*) -> <$simd as Simd>::Vector {
            // SAFETY: the token proves the instructions, and any bits are a vector of either type.
            unsafe {
                $(let $vector = transmute::<<$simd as Simd>::Vector, $bits>($vector);)*
                transmute::<$bits, <$simd as Simd>::Vector>($body)
            }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use integer_intrinsics;

/// Defines methods that are one expression of intrinsics each.
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), expect(unused_macros))]
macro_rules! intrinsics {
    ($($visibility:vis fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        $visibility fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` proves that the CPU has the instructions.
            unsafe { $body }
        }
    )*};
}
#[allow(unused_imports, reason = "the portable back end has no intrinsics")]
use intrinsics;
