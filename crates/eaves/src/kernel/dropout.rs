//! Dropout on a tile of weights. The pattern depends on seed, item, head, query and key alone.

use super::tile::TileIndex;
use crate::base::Real;
use crate::micro::{DropoutPattern, MAX_STRIP, Ramp};

impl<T: Real> TileIndex<'_, T> {
    /// Zeroes what dropout drops.
    #[inline]
    pub fn apply_dropout(&self, weights: &mut [T]) {
        if self.context.spec.variant.dropout.0 != 0.0 {
            self.apply_pattern(weights);
        }
    }

    fn apply_pattern(&self, weights: &mut [T]) {
        let (probability, seed) = self.context.spec.variant.dropout;
        let item = scramble(scramble(seed) ^ self.context.item as u64);
        let key = Ramp { start: [0; MAX_STRIP], step: self.key_step() as u32 };
        let mut pattern = DropoutPattern {
            words: [[0; MAX_STRIP]; 2],
            key,
            threshold: (probability * 2_f64.powi(32)) as u32,
        };
        self.in_parts(weights, &mut |part, width, lanes| {
            for (lane, (head, query, key)) in lanes.enumerate() {
                let words = scramble(scramble(item ^ head as u64) ^ query as u64);
                (pattern.words[0][lane], pattern.words[1][lane]) = (words as u32, (words >> 32) as u32);
                pattern.key.start[lane] = key as u32;
            }
            self.context.routines.dropout(part, width, &pattern);
        });
    }
}

/// SplitMix64's output function.
fn scramble(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}
