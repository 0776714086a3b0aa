//! What the queries of one item see.

use std::ops::Range;

use super::blocks::Blocks;
use super::strip::Granules;
use super::summary::ItemSummary;
use super::{Band, Queries, StripMask, Terms, Tile};
use crate::base::{Plane, cut, hull, overlap};
use crate::isa::KEY_TILE;
use crate::micro::GRANULES;

pub(crate) struct ItemMask<'a> {
    pub band: Band,
    pub(super) dense: Terms<Option<(Plane<'a>, ItemSummary<'a>)>>,
}

impl<'a> ItemMask<'a> {
    /// The query sees no key outside this.
    #[inline]
    pub fn span(&self, head: usize, query: usize) -> Range<usize> {
        self.summaries().fold(self.band.span(query), |span, summary| {
            let row = summary.at(head, summary.shape.row_of(query), 0);
            overlap(&span, &(row.first..row.end))
        })
    }

    /// The mask and the bias, where this tile needs them.
    pub fn terms(&self, tile: &Tile) -> impl Iterator<Item = Plane<'a>> {
        let needed = self
            .dense
            .iter()
            .zip(tile.dense.iter())
            .filter_map(|(dense, &needed)| dense.as_ref().filter(|_| needed));
        let dense = needed.filter(|(_, summary)| summary.shape.block_size.is_none());
        dense.map(|(plane, _)| plane.slice_columns(tile.keys.clone()))
    }

    /// The block mask, where this tile needs it.
    #[inline]
    pub fn blocks(&self, tile: &Tile) -> Option<Blocks<'a>> {
        let (states, summary) = self.dense.mask.as_ref().filter(|_| tile.dense.mask)?;
        summary.shape.blocks(*states)
    }

    /// The mask of these queries, over the segment that has `key`. Segments are whole chunks and blocks of keys.
    #[inline]
    pub fn strip(&self, queries: &Queries, key: usize) -> StripMask<'a> {
        self.sample(queries, key, 1)
    }

    /// [`strip`](Self::strip), from only every `step`th row of a dense array.
    fn sample(&self, queries: &Queries, key: usize, step: usize) -> StripMask<'a> {
        let indices = queries.indices();
        let (first, last) = (self.band.span(indices.start), self.band.span(indices.end - 1));
        let mut strip =
            StripMask { keys: first.start..last.end, common: last.start..first.end, dense: Terms::NONE };
        for (dense, granules) in self.dense.iter().zip(strip.dense.iter_mut()) {
            let Some((_, summary)) = dense else { continue };
            let [heads, rows] = summary.distinct(queries.heads(), indices.clone());
            let (mut keys, mut visible, mut mixed) = (0..0, 0, 0);
            for head in heads {
                for row in rows.clone().step_by(step).map(|row| summary.at(head, row, key)) {
                    (visible, mixed) = (visible | row.visible, mixed | row.mixed);
                    keys = hull(&keys, &(row.first..row.end));
                    strip.common = overlap(&strip.common, &(row.first..row.end));
                }
            }
            strip.keys = overlap(&strip.keys, &keys);
            *granules = Some(Granules { shape: summary.shape, visible, mixed });
        }
        strip
    }

    /// Cuts `keys` at the multiples of `chunk`, and gives the parts that any of these queries may see, each with
    /// its [count](StripMask::count). What is hidden takes next to no time.
    pub fn chunks<'s>(
        &'s self,
        queries: &'s Queries,
        keys: Range<usize>,
        chunk: usize,
    ) -> impl Iterator<Item = (Range<usize>, usize)> + 's {
        cut(keys, self.segment_keys()).flat_map(move |segment| {
            let strip = self.strip(queries, segment.start);
            let chunks = cut(strip.narrow(&segment).unwrap_or_default(), chunk);
            chunks
                .map(move |keys| (strip.count(&keys), keys))
                .filter(|(count, _)| *count > 0)
                .map(|(count, keys)| (keys, count))
        })
    }

    /// How many keys lie in tiles that any of these queries may see.
    pub fn count(&self, queries: &Queries) -> usize {
        self.count_among(queries, 0..usize::MAX)
    }

    /// [`count`](Self::count), of only these keys.
    pub fn count_among(&self, queries: &Queries, keys: Range<usize>) -> usize {
        self.count_sample(queries, keys, 1)
    }

    /// [`count`](Self::count), judged by the first and last query alone.
    #[inline]
    pub fn estimate(&self, queries: &Queries) -> usize {
        self.count_sample(queries, 0..usize::MAX, (queries.indices().len() - 1).max(1))
    }

    #[inline]
    fn count_sample(&self, queries: &Queries, keys: Range<usize>, step: usize) -> usize {
        let reach = overlap(&self.band.reach(queries.indices()), &keys);
        if self.summaries().next().is_none() {
            return reach.len();
        }
        cut(reach, self.segment_keys()).map(|keys| self.sample(queries, keys.start, step).count(&keys)).sum()
    }

    /// Of the whole tiles in these queries' band: how many any of them may see, and in how many one may see many keys.
    /// What lies beyond the band has no say, so neither has the padding of a batch.
    pub(super) fn visible_and_crowded(&self, queries: &Queries) -> [usize; 2] {
        let reach = self.band.reach(queries.indices());
        let whole = reach.start.next_multiple_of(KEY_TILE)..reach.end / KEY_TILE * KEY_TILE;
        let (mut all_visible, mut all_crowded) = (0, 0);
        for keys in cut(whole, GRANULES * KEY_TILE) {
            let tiles = !0 >> (GRANULES - keys.len() / KEY_TILE) << (keys.start / KEY_TILE % GRANULES);
            let (first, mut visible, mut crowded): (_, u128, u128) = (keys.start, tiles, tiles);
            for summary in self.summaries().filter(|summary| 1 << summary.shape.shift == KEY_TILE) {
                let [heads, rows] = summary.distinct(queries.heads(), queries.indices());
                let all = heads.flat_map(|head| rows.clone().map(move |row| summary.at(head, row, first)));
                visible &= all.clone().fold(0, |any, row| any | row.visible);
                crowded &= all.fold(0, |any, row| any | row.crowded);
            }
            all_visible += visible.count_ones() as usize;
            all_crowded += crowded.count_ones() as usize;
        }
        [all_visible, all_crowded]
    }

    /// False only if none of these heads' queries sees any of the keys. It stops at the first row that may.
    pub fn may_see(&self, heads: Range<usize>, queries: Range<usize>, keys: &Range<usize>) -> bool {
        let keys = overlap(&self.band.reach(queries.clone()), keys);
        !keys.is_empty()
            && self.summaries().all(|summary| {
                let [mut heads, rows] = summary.distinct(heads.clone(), queries.clone());
                let shows = |head, row| {
                    let span = summary.at(head, row, 0);
                    cut(overlap(&keys, &(span.first..span.end)), summary.shape.segment_keys()).any(|keys| {
                        summary.at(head, row, keys.start).visible & summary.shape.granules(keys) != 0
                    })
                };
                heads.any(|head| rows.clone().any(|row| shows(head, row)))
            })
    }

    fn summaries(&self) -> impl Iterator<Item = &ItemSummary<'a>> {
        self.dense.present().map(|(_, summary)| summary)
    }

    /// The keys over which one [`StripMask`] holds: a power of two.
    pub fn segment_keys(&self) -> usize {
        self.summaries().map(|summary| summary.shape.segment_keys()).fold(1 << (usize::BITS - 2), usize::min)
    }
}
