//! The levels of blocks as 16-bit integers, in any [`BlockLayout`](crate::base::block::BlockLayout).

use crate::base::block::{BlockFormat, FIFTH_BIT};
use crate::simd::{Integers, Simd};

/// A vector of one block's levels, from number `first` on.
///
/// # Safety
/// The block must be readable, and `first` a multiple of `2 * LANES` within it.
#[inline(always)]
pub(in crate::micro) unsafe fn along<S: Simd, P: Integers<S>, B: BlockFormat>(
    simd: S,
    block: *const u8,
    first: usize,
) -> S::Vector {
    // SAFETY: the caller's promise, and each field of a layout lies within its block.
    unsafe {
        let codes = block.add(B::LAYOUT.codes);
        let Some(levels) = &B::LAYOUT.nibbles else { return P::load_bytes(simd, codes.add(first)) };
        let low = P::load_nibbles(simd, codes, first, levels);
        let Some(at) = B::LAYOUT.fifth_bits else { return low };
        P::add_where(simd, low, u32::from_le_bytes(*block.add(at).cast()), first, FIFTH_BIT.into())
    }
}

/// Unpacks `LANES` blocks at once, one in each lane.
pub(super) struct Across<S: Simd> {
    /// The fifth bits of the first 16 numbers, and of the other 16. Each lane has them twice: in its high half, and two
    /// places further left in its low half. So the bits of numbers `n` and `n + 2` are at the same place in each.
    fifth_bits: [S::Vector; 2],
}

impl<S: Simd> Across<S> {
    /// # Safety
    /// A block must be readable `at` bytes into each of `LANES` rows.
    #[inline(always)]
    pub unsafe fn new<P: Integers<S>, B: BlockFormat>(simd: S, rows: *const *const u8, at: isize) -> Self {
        let Some(field) = B::LAYOUT.fifth_bits else { return Self { fifth_bits: [simd.zero(); 2] } };
        // SAFETY: the caller's promise. This reads 16 bytes, and that many bytes of codes follow the field.
        let [bits, ..] = unsafe { simd.columns(|lane| (*rows.add(lane)).offset(at).add(field).cast()) };
        let (low, high) = (P::splat(simd, [-1, 0]), P::splat(simd, [0, -1]));
        let first =
            P::xor(simd, P::and(simd, P::shift_lanes(simd, bits, 2), low), P::shift_lanes(simd, bits, 16));
        let second =
            P::xor(simd, P::and(simd, P::shift_lanes(simd, bits, -14), low), P::and(simd, bits, high));
        Self { fifth_bits: [first, second] }
    }

    /// The levels in the `word`th four bytes of each block's codes, as pairs: those of the first and third byte, and of
    /// the second and fourth. For nibbles, these are the low halves, and two more vectors have the high ones.
    #[inline(always)]
    pub fn pairs<P: Integers<S>, B: BlockFormat>(
        &self,
        simd: S,
        bytes: S::Vector,
        word: usize,
    ) -> [S::Vector; 4] {
        // The signed number in `$count` bits of each integer, from bit `$first` on.
        macro_rules! signed {
            ($vector:expr, $first:literal, $count:literal) => {
                P::shift_right(simd, P::shift_left(simd, $vector, 16 - $first - $count), 16 - $count)
            };
        }
        let Some(levels) = &B::LAYOUT.nibbles else {
            return [signed!(bytes, 0, 8), signed!(bytes, 8, 8), bytes, bytes];
        };
        let mut pairs = match levels.first {
            Some(-8) => {
                // With its top bit flipped, a code is its level in two's complement.
                let bytes = P::xor(simd, bytes, P::splat(simd, [0x8888_u16.cast_signed(); 2]));
                [signed!(bytes, 0, 4), signed!(bytes, 8, 4), signed!(bytes, 4, 4), signed!(bytes, 12, 4)]
            }
            Some(first) => {
                let mut pairs = [bytes; 4];
                for (part, pair) in pairs.iter_mut().enumerate() {
                    let shifted = P::shift_right(simd, bytes, (part % 2 * 8 + part / 2 * 4) as i32);
                    let nibbles = P::and(simd, shifted, P::splat(simd, [15; 2]));
                    *pair = P::add(simd, nibbles, P::splat(simd, [first.into(); 2]));
                }
                pairs
            }
            None => {
                let mask = P::splat(simd, [0x0f0f; 2]);
                let low = P::look_up(simd, &levels.all, P::and(simd, bytes, mask));
                let high = P::look_up(simd, &levels.all, P::and(simd, P::shift_right(simd, bytes, 4), mask));
                [signed!(low, 0, 8), signed!(low, 8, 8), signed!(high, 0, 8), signed!(high, 8, 8)]
            }
        };
        if B::LAYOUT.fifth_bits.is_some() {
            for (part, pair) in pairs.iter_mut().enumerate() {
                let place = (4 * word + part % 2 + 2) as i32;
                let moved = P::shift_lanes(simd, self.fifth_bits[part / 2], FIFTH_BIT.ilog2() as i32 - place);
                *pair = P::add(simd, *pair, P::and(simd, moved, P::splat(simd, [FIFTH_BIT.into(); 2])));
            }
        }
        pairs
    }
}
