//! What the options do to a tile of scores, for every kernel.

use super::Context;
use crate::micro::{DECODE_TILE, Pattern, Ramp, STRIP};
use crate::real::Real;
use crate::tensor::Rows;
use crate::visibility::{Queries, Tile, overlap};

/// How a tile of scores lies in memory.
#[derive(Clone, Copy)]
pub(super) enum Lying {
    /// `[key][query]`, with lines this wide.
    QueriesInLanes(usize),
    /// `[query][DECODE_TILE]`
    KeysInLanes,
}

/// The queries and keys of a tile of scores.
pub(super) struct Scores<'s, T: 'static> {
    pub context: &'s Context<'s, T>,
    pub queries: &'s Queries,
    pub tile: &'s Tile,
    pub lying: Lying,
}

/// Buffers that [`Scores::shape`] needs where there is a dense mask or bias, each as large as a tile.
pub(super) type Spare<'s, T> = [&'s mut [T]; 2];

impl<T: Real> Scores<'_, T> {
    /// Whether the products are the final scores.
    pub fn are_plain(&self) -> bool {
        let options = self.context.problem().options;
        !self.tile.ragged
            && self.tile.dense == [false; 2]
            && options.softcap.is_none()
            && options.alibi_slopes.is_none()
    }

    pub fn cap(&self, scores: &mut [T]) {
        if let Some(cap) = self.context.problem().options.softcap {
            self.context.routines.soft_cap(scores, T::of(cap));
        }
    }

    /// Applies ALiBi, bias and every way of hiding a key.
    pub fn shape(&self, scores: &mut [T], spare: &mut Spare<'_, T>) {
        let Context { routines, scene, .. } = self.context;
        if let Some(slopes) = scene.problem.options.alibi_slopes {
            let (mut lane_slopes, mut distance) =
                ([T::ZERO; STRIP], Ramp { start: [T::ZERO; STRIP], step: T::of(self.key_step() as f64) });
            self.in_parts(scores, &mut |part, width, lanes| {
                for (lane, (head, query, key)) in lanes.enumerate() {
                    lane_slopes[lane] = T::of(slopes[head]);
                    distance.start[lane] = T::of((key as i64 - scene.item.offset - query as i64) as f64);
                }
                routines.alibi(part, width, &lane_slopes, &distance);
            });
        }
        for terms in scene.terms(self.tile) {
            let (mut list, [by_query, by_key]) = (Rows::new(), &mut *spare);
            self.queries.list(&terms, &mut list);
            if let Lying::QueriesInLanes(width) = self.lying {
                let keys = routines.padded(self.tile.keys.len());
                routines.widen(&list, T::ONE, by_query, keys);
                by_query[self.queries.len() * keys..width * keys].fill(T::ZERO);
                routines.transpose(by_query, width, keys, by_key);
            } else {
                routines.widen(&list, T::ONE, by_key, DECODE_TILE);
            }
            routines.add_bias(scores, by_key);
        }
        self.hide_beyond_spans(scores);
    }

    fn hide_beyond_spans(&self, scores: &mut [T]) {
        let keys = &self.tile.keys;
        let spans = self.queries.iter().map(|(head, query)| {
            let span = if self.tile.ragged {
                overlap(&self.context.scene.span(head, query), keys)
            } else {
                keys.clone()
            };
            if span.is_empty() { 0..0 } else { span.start - keys.start..span.end - keys.start }
        });
        match self.lying {
            Lying::QueriesInLanes(width) if self.tile.ragged => {
                let (mut first, mut end) = ([0; STRIP], [keys.len() as i32; STRIP]);
                for ((span, first), end) in spans.zip(&mut first).zip(&mut end) {
                    (*first, *end) = (span.start as i32, span.end as i32);
                }
                self.context.routines.hide_outside(scores, width, &first, &end);
            }
            Lying::KeysInLanes
                if self.tile.ragged || self.context.routines.padded(keys.len()) > keys.len() =>
            {
                for (span, row) in spans.zip(scores.chunks_mut(DECODE_TILE)) {
                    row[..span.start].fill(T::HIDDEN);
                    row[span.end..self.context.routines.padded(keys.len())].fill(T::HIDDEN);
                }
            }
            _ => {}
        }
    }

    /// Zeroes what dropout drops. The pattern depends on seed, item, head, query and key alone.
    #[inline]
    pub fn drop_out(&self, weights: &mut [T]) {
        if self.context.problem().options.dropout.0 != 0.0 {
            self.apply_pattern(weights);
        }
    }

    fn apply_pattern(&self, weights: &mut [T]) {
        let (probability, seed) = self.context.problem().options.dropout;
        let item = scramble(scramble(seed) ^ self.context.scene.item.index as u64);
        let key = Ramp { start: [0; STRIP], step: self.key_step() as u32 };
        let mut pattern =
            Pattern { words: [[0; STRIP]; 2], key, threshold: (probability * 2_f64.powi(32)) as u32 };
        self.in_parts(weights, &mut |part, width, lanes| {
            for (lane, (head, query, key)) in lanes.enumerate() {
                let words = scramble(scramble(item ^ head as u64) ^ query as u64);
                (pattern.words[0][lane], pattern.words[1][lane]) = (words as u32, (words >> 32) as u32);
                pattern.key.start[lane] = key as u32;
            }
            self.context.routines.drop_out(part, width, &pattern);
        });
    }

    /// Keys from one line of a part to the next.
    fn key_step(&self) -> usize {
        match self.lying {
            Lying::QueriesInLanes(_) => 1,
            Lying::KeysInLanes => self.context.routines.lanes,
        }
    }

    /// Visits parts in which each lane has one query, with their width and the first line's places.
    fn in_parts(&self, scores: &mut [T], visit: &mut dyn FnMut(&mut [T], usize, &mut Places<'_>)) {
        let (first, lanes) = (self.tile.keys.start, self.context.routines.lanes);
        if let Lying::QueriesInLanes(width) = self.lying {
            return visit(scores, width, &mut self.queries.iter().map(|(head, query)| (head, query, first)));
        }
        for ((head, query), row) in self.queries.iter().zip(scores.chunks_mut(DECODE_TILE)) {
            visit(row, lanes, &mut (first..first + lanes).map(|key| (head, query, key)));
        }
    }
}

/// The head, query and key of each lane.
type Places<'p> = dyn Iterator<Item = (usize, usize, usize)> + 'p;

/// SplitMix64's output function.
fn scramble(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}
