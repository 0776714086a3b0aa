//! The scales and minimums of blocks, as decode's integer products apply them.

use super::{DECODE_TILE, PackedQueries, Stream};
use crate::base::block::{BLOCK, BlockFormat, with_block_format};
use crate::base::{DType, fault};
use crate::simd::Simd;

#[inline(always)]
pub(super) fn checked(dtype: DType) -> DType {
    if dtype.is_block() { dtype } else { fault() }
}

/// Where a block of this format has its minimum, if it has one.
#[inline(always)]
pub(super) fn minimum_of(dtype: DType) -> Option<usize> {
    with_block_format!(dtype, |B| B::LAYOUT.minimum, _ => fault())
}

/// An integer product, as it packs its queries.
pub(super) trait BlockSums<S: Simd> {
    /// The sum of the integers that meet one block.
    ///
    /// # Safety
    /// The CPU must have the product's instructions, and those integers must be readable.
    unsafe fn sum_of_block(simd: S, integers: *const S::Real) -> S::Real;
}

/// Adds each block's minimum, which lies `field` bytes into it, times the sum of the query's numbers that meet it.
///
/// # Safety
/// - The CPU must have `P`'s instructions, and `keys` must have passed [`Stream::check`] for `q` and `scores`.
/// - The field must lie within a block.
#[inline(always)]
pub(super) unsafe fn add_minimums<S: Simd, P: BlockSums<S>>(
    simd: S,
    (keys, field): (&Stream<'_, S::Real>, usize),
    (q, stride): (&PackedQueries<'_, S::Real>, usize),
    scores: *mut S::Real,
) {
    let (starts, mut minimums) = (keys.rows.starts(), [0_u16; DECODE_TILE]);
    // SAFETY: the caller's promise.
    unsafe {
        for index in 0..keys.rows.width() {
            gather_halves(starts, index as isize * keys.rows.step() + field as isize, &mut minimums);
            for (r, &factor) in q.factors.iter().enumerate() {
                let sum = P::sum_of_block(simd, q.data.as_ptr().add(r * stride + index * BLOCK / 2));
                let sum = simd.splat(sum * factor * keys.factor);
                for key in (0..starts.len().div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
                    let (to, minimums) =
                        (scores.add(r * DECODE_TILE + key), minimums.as_ptr().add(key).cast());
                    simd.store(to, simd.mul_add(simd.load_as(DType::F16, minimums), sum, simd.load(to)));
                }
            }
        }
    }
}

/// Copies a scale or a minimum.
///
/// # Safety
/// Two bytes must be readable, and `to` writable.
#[inline(always)]
pub(super) unsafe fn copy_half(from: *const u8, to: *mut u16) {
    // SAFETY: the caller's promise. Volatile, or the compiler would take the vector units.
    unsafe { to.write_volatile(from.cast::<u16>().read_unaligned()) }
}

/// Copies the f16 that lies `at` bytes into each row.
///
/// # Safety
/// Those must be readable, and there may be at most [`DECODE_TILE`] rows.
#[inline(always)]
pub(super) unsafe fn gather_halves(rows: &[*const u8], at: isize, to: &mut [u16; DECODE_TILE]) {
    let (eights, rest) = rows.as_chunks::<8>();
    // SAFETY: the caller's promise.
    unsafe {
        for (first, rows) in eights.iter().enumerate() {
            for key in 0..8 {
                copy_half(rows[key].offset(at), to.as_mut_ptr().add(8 * first + key));
            }
        }
        for (key, row) in (8 * eights.len()..).zip(rest) {
            copy_half(row.offset(at), to.as_mut_ptr().add(key));
        }
    }
}

/// A vector of f16 scales or minimums, with zeros for those that are not finite. These make `residue` NaN.
///
/// # Safety
/// `LANES` of them must be readable.
#[inline(always)]
pub(super) unsafe fn load_finite<S: Simd>(simd: S, from: *const u16, residue: &mut S::Vector) -> S::Vector {
    // SAFETY: the caller's promise.
    let numbers = unsafe { simd.load_as(DType::F16, from.cast()) };
    let zero_if_finite = simd.sub(numbers, numbers);
    *residue = simd.add(*residue, zero_if_finite);
    simd.select(simd.equal(zero_if_finite, simd.zero()), numbers, simd.zero())
}
