//! Adding the bias to a tile of scores, and hiding keys in it.

use std::ops::Range;

use super::Context;
use super::tile::{ScoreLayout, TileIndex};
use crate::base::{Real, Rows, overlap};
use crate::isa::KEY_TILE;
use crate::mask::{Queries, Terms, Tile};
use crate::micro::{DECODE_TILE, MAX_STRIP};
use crate::spec::TileIndices;

/// One bit for each key of a tile.
pub(super) type KeyBits = u128;
const _: () = assert!(KEY_TILE <= KeyBits::BITS as usize && KEY_TILE == DECODE_TILE);
const _: () = assert!(KEY_TILE <= TileIndices::MOST_KEYS);

impl<T: Real> TileIndex<'_, T> {
    /// Where there is a dense mask or bias, `by_query` and `by_key` must each be as large as a tile.
    pub fn apply_mask(&self, scores: &mut [T], by_query: &mut [T], by_key: &mut [T]) {
        let (context, routines) = (self.context, self.context.routines);
        for terms in context.mask.terms(self.tile) {
            let mut list = Rows::new();
            self.queries.list(&terms, &mut list);
            if let ScoreLayout::QueriesInLanes(width) = self.layout {
                let keys = context.padded(self.tile.keys.len());
                routines.widen(&list, T::ONE, by_query, keys);
                by_query[self.queries.len() * keys..width * keys].fill(T::ZERO);
                routines.transpose(by_query, width, keys, by_key);
            } else {
                routines.widen(&list, T::ONE, by_key, DECODE_TILE);
            }
            routines.add_bias(scores, by_key);
        }
        if let Some(visible) = self.visible {
            routines.hide_unless(scores, visible);
        }
        self.hide_beyond_spans(scores);
    }

    fn hide_beyond_spans(&self, scores: &mut [T]) {
        let keys = &self.tile.keys;
        let spans = self.queries.iter().map(|(head, query)| {
            let span = if self.tile.ragged {
                overlap(&self.context.mask.span(head, query), keys)
            } else {
                keys.clone()
            };
            if span.is_empty() { 0..0 } else { span.start - keys.start..span.end - keys.start }
        });
        match self.layout {
            ScoreLayout::QueriesInLanes(width) if self.tile.ragged => {
                let (mut first, mut end) = ([0; MAX_STRIP], [keys.len() as i32; MAX_STRIP]);
                for ((span, first), end) in spans.zip(&mut first).zip(&mut end) {
                    (*first, *end) = (span.start as i32, span.end as i32);
                }
                self.context.routines.hide_outside(scores, width, &first, &end);
            }
            ScoreLayout::KeysInLanes if self.tile.ragged || self.context.padded(keys.len()) > keys.len() => {
                for (span, row) in spans.zip(scores.chunks_mut(DECODE_TILE)) {
                    row[..span.start].fill(T::HIDDEN);
                    row[span.end..self.context.padded(keys.len())].fill(T::HIDDEN);
                }
            }
            _ => {}
        }
    }
}

/// Those of a tile's `candidates` that one query sees.
pub(super) fn seen_among<T: Real>(
    context: &Context<'_, T>,
    (head, query): (usize, usize),
    keys: &Range<usize>,
    candidates: KeyBits,
) -> KeyBits {
    let span = overlap(&context.mask.span(head, query), keys);
    if span.is_empty() {
        return 0;
    }
    let mut seen =
        candidates & KeyBits::MAX >> (KeyBits::BITS as usize - span.len()) << (span.start - keys.start);
    let tile = &Tile { keys: keys.clone(), ragged: true, dense: Terms { mask: seen != 0, bias: seen != 0 } };
    let (queries, mut room) = (&Queries::new(head, 1, query..query + 1), None::<[bool; KEY_TILE]>);
    if let Some(visible) =
        context.read_blocks(queries, &mut tile.clone(), ScoreLayout::KeysInLanes, &mut room)
    {
        seen &=
            visible[..keys.len()].iter().rev().fold(0, |shown, &visible| shown << 1 | KeyBits::from(visible));
    }
    for terms in context.mask.terms(tile) {
        let mut row = [T::ZERO; KEY_TILE];
        context.routines.widen(Rows::new().run(&terms, head, query..query + 1), T::ONE, &mut row, KEY_TILE);
        seen &= row.iter().rev().fold(0, |shown, &term| shown << 1 | KeyBits::from(term != T::HIDDEN));
    }
    seen
}
