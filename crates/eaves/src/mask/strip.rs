//! What a strip of queries sees of each tile of keys: nothing, all of it or a part.

use std::ops::Range;

use super::Terms;
use super::summary::SummaryShape;
use crate::base::overlap;
use crate::micro::GRANULES;

/// The mask of some queries, over the keys of one segment.
#[derive(Clone)]
pub(crate) struct StripMask<'a> {
    /// No query sees a key outside these, in any segment.
    pub keys: Range<usize>,
    /// These are within every query's span.
    pub(super) common: Range<usize>,
    pub(super) dense: Terms<Option<Granules<'a>>>,
}

/// The bits of a strip's rows together.
#[derive(Clone)]
pub(super) struct Granules<'a> {
    pub shape: &'a SummaryShape,
    pub visible: u128,
    pub mixed: u128,
}

/// The keys of a tile that a strip sees any of, and what must be applied to their scores.
#[derive(Clone)]
pub(crate) struct Tile {
    pub keys: Range<usize>,
    /// Whether some query's span ends within the keys.
    pub ragged: bool,
    /// Whether the mask, and the bias, must be read.
    pub dense: Terms<bool>,
}

impl StripMask<'_> {
    /// The part of `keys` from the first that a query may see to the last, if there is one.
    #[inline]
    pub fn narrow(&self, keys: &Range<usize>) -> Option<Range<usize>> {
        let keys = overlap(keys, &self.keys);
        let shows = |dense: &Granules<'_>| dense.visible & dense.shape.granules(keys.clone()) != 0;
        (!keys.is_empty() && self.dense.present().all(shows)).then_some(keys)
    }

    /// How many of `keys` lie in tiles that are computed, or a little more.
    #[inline]
    pub fn count(&self, keys: &Range<usize>) -> usize {
        let keys = overlap(keys, &self.keys);
        let shown = self.dense.present().map(|dense| {
            ((dense.visible & dense.shape.granules(keys.clone())).count_ones() as usize) << dense.shape.shift
        });
        shown.fold(keys.len(), usize::min)
    }

    /// `keys` must lie within one [`KEY_TILE`](crate::isa::KEY_TILE).
    #[inline]
    pub fn tile(&self, keys: &Range<usize>) -> Option<Tile> {
        let keys = overlap(keys, &self.keys);
        let ragged = keys.start < self.common.start || keys.end > self.common.end;
        let mut dense = Terms::default();
        for (granules, is_read) in self.dense.iter().zip(dense.iter_mut()) {
            let Some(Granules { shape, visible, mixed }) = granules else { continue };
            let bit = 1 << ((keys.start >> shape.shift) % GRANULES);
            if visible & bit == 0 {
                return None;
            }
            *is_read = mixed & bit != 0;
        }
        (!keys.is_empty()).then_some(Tile { keys, ragged, dense })
    }
}
