//! Which head, query and key each score of a tile belongs to. `score`, `masking` and `dropout` work through this,
//! so prefill, decode and backward share them.

use super::Context;
use crate::base::Real;
use crate::mask::{Queries, Tile};
use crate::micro::{DECODE_TILE, MAX_STRIP};
use crate::spec::TileIndices;

/// How a tile of scores lies in memory.
#[derive(Clone, Copy)]
pub(super) enum ScoreLayout {
    /// `[key][query]`, with lines this wide.
    QueriesInLanes(usize),
    /// `[query][DECODE_TILE]`
    KeysInLanes,
}

pub(super) struct TileIndex<'s, T: 'static> {
    pub context: &'s Context<'s, T>,
    pub queries: &'s Queries,
    pub tile: &'s Tile,
    pub layout: ScoreLayout,
    /// See [`Context::read_blocks`].
    pub visible: Option<&'s [bool]>,
}

/// The head, query and key of each lane.
pub(super) type Places<'p> = dyn Iterator<Item = (usize, usize, usize)> + 'p;

impl<T: Real> TileIndex<'_, T> {
    /// Whether the products are the final scores.
    #[inline]
    pub fn is_plain(&self) -> bool {
        !self.tile.ragged
            && !self.tile.dense.mask
            && !self.tile.dense.bias
            && self.context.spec.variant.score_ops.is_empty()
    }

    /// Keys from one line of a part to the next.
    pub fn key_step(&self) -> usize {
        match self.layout {
            ScoreLayout::QueriesInLanes(_) => 1,
            ScoreLayout::KeysInLanes => self.context.geometry.lanes,
        }
    }

    /// Describes the tile for a caller's function. `seen` tells which keys a head's query sees.
    #[inline(never)]
    pub fn with_indices(
        &self,
        seen: &dyn Fn((usize, usize)) -> u128,
        call: &mut dyn FnMut(&TileIndices<'_>),
    ) {
        let mut rows = [(0, 0); MAX_STRIP];
        rows.iter_mut().zip(self.queries.iter()).for_each(|(to, row)| *to = row);
        call(&TileIndices {
            item: self.context.item,
            rows: &rows[..self.queries.len()],
            keys: self.tile.keys.clone(),
            strides: match self.layout {
                ScoreLayout::QueriesInLanes(width) => [1, width],
                ScoreLayout::KeysInLanes => [DECODE_TILE, 1],
            },
            group: self.queries.group,
            seen: &|row| seen(rows[row]),
        });
    }

    /// Visits parts in which each lane has one query, with their width and the first line's places.
    pub fn in_parts(&self, scores: &mut [T], visit: &mut dyn FnMut(&mut [T], usize, &mut Places<'_>)) {
        let (first, lanes) = (self.tile.keys.start, self.context.geometry.lanes);
        if let ScoreLayout::QueriesInLanes(width) = self.layout {
            return visit(scores, width, &mut self.queries.iter().map(|(head, query)| (head, query, first)));
        }
        for ((head, query), row) in self.queries.iter().zip(scores.chunks_mut(DECODE_TILE)) {
            visit(row, lanes, &mut (first..first + lanes).map(|key| (head, query, key)));
        }
    }
}
