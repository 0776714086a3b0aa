//! Converting rows of blocks to and from floats, in any [`BlockLayout`](crate::base::block::BlockLayout).

use crate::base::block::{BLOCK, BlockFormat, FIFTH_BIT, with_block_format};
use crate::base::{Real, Rows, fault};
use crate::simd::Simd;

/// `to[row * stride..] = row * factor`
///
/// # Safety
/// The rows must hold blocks of `B`, and `to` must have room for their numbers.
#[inline(always)]
pub(super) unsafe fn widen<S: Simd, B: BlockFormat>(
    simd: S,
    rows: &Rows<'_>,
    factor: S::Vector,
    to: *mut S::Real,
    stride: usize,
) {
    for (row, &start) in rows.starts().iter().enumerate() {
        for index in 0..rows.width() {
            // SAFETY: the caller's promise, and each field of a layout lies within its block.
            unsafe {
                let (block, to) =
                    (start.offset(index as isize * rows.step()), to.add(row * stride + index * BLOCK));
                let scale = simd.mul(simd.splat_f16(block), factor);
                for first in (0..BLOCK / S::LANES).map(|vector| vector * S::LANES) {
                    let levels = levels::<S, B>(simd, block, first);
                    // The product is exact, so it makes no difference whether the addition is fused.
                    let numbers = match B::LAYOUT.minimum {
                        Some(at) => {
                            simd.mul_add(levels, scale, simd.mul(simd.splat_f16(block.add(at)), factor))
                        }
                        None => simd.mul(levels, scale),
                    };
                    simd.store(to.add(first), numbers);
                }
            }
        }
    }
}

/// The levels of a vector of a block's numbers, from `first` on.
///
/// # Safety
/// The block must be readable, and `first` a multiple of the lanes within it.
#[inline(always)]
unsafe fn levels<S: Simd, B: BlockFormat>(simd: S, block: *const u8, first: usize) -> S::Vector {
    // SAFETY: the caller's promise, and each field of a layout lies within its block.
    unsafe {
        let codes = block.add(B::LAYOUT.codes);
        let Some(levels) = &B::LAYOUT.nibbles else { return simd.load_bytes(codes.add(first)) };
        let low = simd.load_nibbles(codes.add(first % (BLOCK / 2)), first >= BLOCK / 2, levels);
        let Some(at) = B::LAYOUT.fifth_bits else { return low };
        let bits = u32::from_le_bytes(*block.add(at).cast());
        simd.add_where(low, bits, first, S::Real::of_f32(FIFTH_BIT.into()))
    }
}

/// `row = from * factor`, quantised.
///
/// # Safety
/// `row` must be one of `rows`, and writable. `from` must hold as many numbers.
#[inline(always)]
pub(super) unsafe fn narrow<T: Real>(from: *const T, factor: T, rows: &Rows<'_>, row: *mut u8) {
    for block in 0..rows.width() {
        let mut values = [0.0; BLOCK];
        // SAFETY: the caller's promise, and blocks need no alignment.
        unsafe {
            for (index, value) in values.iter_mut().enumerate() {
                *value = (*from.add(block * BLOCK + index) * factor).to_f32();
            }
            let to = row.offset(block as isize * rows.step());
            with_block_format!(rows.dtype(), |B| *to.cast() = B::quantise(&values), _ => fault())
        }
    }
}
