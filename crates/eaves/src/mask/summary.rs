//! A dense mask or bias, read once and kept as a few words for each distinct row.
//!
//! A row's keys are grouped into granules of whole tiles, with two bits each, and [`GRANULES`] granules make a
//! segment. A granule is one tile where that takes no more segments than an item has rows or tiles, as for a mask of
//! keys alone. Else granules are larger, so that the summary never grows with L x S. Those of a block mask, which
//! has a row only for each row of blocks, are always one tile.

use std::ops::Range;

use super::blocks::Blocks;
use crate::base::{Plane, Result, Rows, Tensor, cut, hull};
use crate::exec::Team;
use crate::isa::{AnyIsa, KEY_TILE, with_isa};
use crate::micro::{GRANULES, RowSummary};
use crate::spec::Spec;

pub(crate) struct Summary {
    /// `[item][head][row][segment]`. Each segment has its whole row's first and last visible key.
    segments: Vec<RowSummary>,
    shape: SummaryShape,
    /// Whether a granule starts with a [low bias](crate::micro::low_bias_limit).
    pub has_low_bias: bool,
}

/// How a [`Summary`] covers its array.
#[derive(Clone, Copy)]
pub(crate) struct SummaryShape {
    /// The distinct heads and rows of an item.
    heads: usize,
    rows: usize,
    pub segments_per_row: usize,
    /// The log of the keys in a granule.
    pub(super) shift: u32,
    /// The queries and keys of a block, for a block mask.
    pub(super) block_size: Option<[usize; 2]>,
}

/// The summary of one item's rows.
#[derive(Clone, Copy)]
pub(super) struct ItemSummary<'a> {
    segments: &'a [RowSummary],
    pub shape: &'a SummaryShape,
}

impl Summary {
    /// One that has yet to be [read](SummaryShape::read). `distinct` is the array without its broadcast items, heads and rows.
    pub fn blank(distinct: &Tensor<'_>, team: Team<'_>) -> Result<Self> {
        let (rows, keys) = (distinct.rows(), distinct.width());
        let most = if distinct.repeats_along_rows() { 1 } else { (keys / KEY_TILE / rows.max(1)).max(1) };
        let granule = keys.div_ceil(most).div_ceil(GRANULES).next_power_of_two().max(KEY_TILE);
        Self::sized(distinct, keys, granule, None, team)
    }

    /// The same for the call's block mask, which has yet to be [read](SummaryShape::read_blocks).
    pub fn blank_for_blocks(distinct: &Tensor<'_>, spec: &Spec<'_>, team: Team<'_>) -> Result<Self> {
        Self::sized(distinct, spec.keys, KEY_TILE, spec.variant.block_size, team)
    }

    fn sized(
        distinct: &Tensor<'_>,
        keys: usize,
        granule: usize,
        block_size: Option<[usize; 2]>,
        team: Team<'_>,
    ) -> Result<Self> {
        let (heads, rows) = (distinct.heads(), distinct.rows());
        let segments_per_row = keys.div_ceil(granule * GRANULES).max(1);
        let count = (distinct.items() * heads * rows).saturating_mul(segments_per_row);
        let shape =
            SummaryShape { heads, rows, segments_per_row, shift: granule.trailing_zeros(), block_size };
        Ok(Self { segments: team.filled(count, RowSummary::default())?, shape, has_low_bias: false })
    }

    /// What is to be filled in, which threads may share by rows.
    pub fn parts_mut(&mut self) -> (SummaryShape, &mut [RowSummary]) {
        (self.shape, &mut self.segments)
    }

    /// Keeps one row for each head if all of its rows say the same, as in a padding mask that was written out. Within each
    /// part of this many rows, they must be [known to](SummaryShape::rows_repeat).
    pub fn drop_repeated_rows(&mut self, part: usize) {
        let SummaryShape { rows, segments_per_row: row, .. } = self.shape;
        let mut seams = (part..self.segments.len() / row).step_by(part);
        if rows > 1
            && seams.all(|at| self.shape.rows_repeat(at - 1, &self.segments[(at - 1) * row..][..2 * row]))
        {
            let heads = self.segments.len() / (rows * row);
            (0..heads * row)
                .for_each(|at| self.segments[at] = self.segments[at / row * rows * row + at % row]);
            self.segments.truncate(heads * row);
            self.shape.rows = 1;
        }
    }

    /// `item` counts the distinct ones.
    pub(super) fn item(&self, item: usize) -> ItemSummary<'_> {
        let SummaryShape { heads, rows, segments_per_row, .. } = self.shape;
        ItemSummary { segments: &self.segments[item * heads * rows * segments_per_row..], shape: &self.shape }
    }

    pub(super) fn differs_by_head(&self) -> bool {
        self.shape.heads > 1
    }

    pub(super) fn differs_by_item(&self) -> bool {
        self.segments.len() > self.shape.heads * self.shape.rows * self.shape.segments_per_row
    }

    pub fn bytes(&self) -> usize {
        self.segments.capacity() * size_of::<RowSummary>()
    }
}

impl SummaryShape {
    pub(super) fn segment_keys(&self) -> usize {
        GRANULES << self.shift
    }

    /// Whether each of the rows from `first` on is like the one before it, if that is of the same head.
    pub fn rows_repeat(&self, first: usize, part: &[RowSummary]) -> bool {
        let (rows, each) = (part.chunks(self.segments_per_row), self.rows);
        rows.clone()
            .zip(rows.skip(1))
            .zip(first + 1..)
            .all(|((before, own), at)| before == own || at % each == 0)
    }

    /// Fills `part` with the summaries of the distinct rows from `first` on, counted over items and heads.
    /// Returns [`Summary::has_low_bias`] for them.
    pub fn read(
        &self,
        isa: AnyIsa,
        (distinct, hides_low_bias): (&Tensor<'_>, bool),
        mut first: usize,
        mut part: &mut [RowSummary],
    ) -> bool {
        let (keys, mut list, mut has_low_bias) = (distinct.width(), Rows::new(), false);
        // An f64 bias may hold values that are zero or infinite only once narrowed, so the type computed in matters.
        let mut summarise = |rows: &Rows<'_>, to: &mut [RowSummary]| {
            has_low_bias |=
                with_isa!(isa, |isa| isa.routines.summarise(rows, 1 << self.shift, hides_low_bias, to));
        };
        while !part.is_empty() {
            let (plane, row) = (first / self.rows, first % self.rows);
            let (item, head) = (distinct.item(plane / self.heads), plane % self.heads);
            let count =
                if self.segments_per_row > 1 { 1 } else { part.len().min(self.rows - row).min(KEY_TILE) };
            let (now, later) = part.split_at_mut(count * self.segments_per_row);
            let mut read = |keys: Range<usize>, to: &mut [RowSummary]| {
                summarise(list.clear().run(&item.slice_columns(keys), head, row..row + count), to);
            };
            if distinct.repeats_along_rows() && keys > 1 {
                read(0..1, now);
                for summary in now.iter_mut().filter(|summary| summary.end > 0) {
                    let mixed = if summary.mixed == 0 { 0 } else { !0 };
                    *summary = RowSummary { first: 0, end: keys, visible: !0, mixed, crowded: !0 };
                }
            } else if self.segments_per_row == 1 {
                read(0..keys, now);
            } else {
                cut(0..keys, self.segment_keys())
                    .zip(now.chunks_mut(1))
                    .for_each(|(keys, to)| read(keys, to));
                self.join(now);
            }
            (first, part) = (first + count, later);
        }
        has_low_bias
    }

    /// [`read`](Self::read) for a block mask, whose entries it checks.
    pub fn read_blocks(
        &self,
        (distinct, spec): (&Tensor<'_>, &Spec<'_>),
        first: usize,
        part: &mut [RowSummary],
    ) -> Result<()> {
        for (index, segments) in (first..).zip(part.chunks_mut(self.segments_per_row)) {
            let (plane, row) = (index / self.rows, index % self.rows);
            let blocks = self.blocks(distinct.item(plane / self.heads)).expect("a block mask's shape");
            let has_function = spec.variant.mask_function.is_some();
            blocks.summarise_row((plane % self.heads, row), (spec.keys, has_function), self, segments)?;
        }
        Ok(())
    }

    pub(super) fn blocks<'a>(&self, states: Plane<'a>) -> Option<Blocks<'a>> {
        Some(Blocks { states, size: self.block_size?, differs_by_head: self.heads > 1 })
    }

    /// The row of the array that a query has, unless that is broadcast.
    #[inline]
    pub(super) fn row_of(&self, query: usize) -> usize {
        self.block_size.map_or(query, |[queries, _]| query / queries)
    }

    /// Makes one row of segments that were each read as a row of their own.
    fn join(&self, segments: &mut [RowSummary]) {
        let size = self.segment_keys();
        let seen = segments.iter().zip((0..).step_by(size)).map(|(own, at)| at + own.first..at + own.end);
        let row = seen.fold(0..0, |row, own| hull(&row, &own));
        for (segment, at) in segments.iter_mut().zip((0..).step_by(size)) {
            // What a segment hides at its ends is a hole, if the row goes on beyond it.
            let (before, after) = (row.start < at, row.end > at + size);
            let holes = match segment.end {
                0 => {
                    if before && after {
                        !0
                    } else {
                        0
                    }
                }
                end => {
                    let (leading, trailing) = (self.granules(0..segment.first), self.granules(end..size));
                    (if before { leading } else { 0 }) | if after { trailing } else { 0 }
                }
            };
            *segment =
                RowSummary { first: row.start, end: row.end, mixed: segment.mixed | holes, ..*segment };
        }
    }

    /// The bits of the granules that these keys touch, which must lie in one segment.
    #[inline]
    pub(super) fn granules(&self, keys: Range<usize>) -> u128 {
        if keys.is_empty() {
            return 0;
        }
        let [first, last] = [keys.start, keys.end - 1].map(|key| (key >> self.shift) % GRANULES);
        !0 << first & !0 >> (GRANULES - 1 - last)
    }
}

impl<'a> ItemSummary<'a> {
    /// The segment that has `key`, of one head's row.
    #[inline]
    pub fn at(&self, head: usize, row: usize, key: usize) -> &'a RowSummary {
        let SummaryShape { heads, rows, segments_per_row, shift, .. } = *self.shape;
        let row = head.min(heads - 1) * rows + row.min(rows - 1);
        &self.segments[row * segments_per_row + ((key >> shift) / GRANULES).min(segments_per_row - 1)]
    }

    /// The distinct heads and rows of these heads and queries, of which there must be one.
    #[inline]
    pub fn distinct(&self, heads: Range<usize>, queries: Range<usize>) -> [Range<usize>; 2] {
        let rows = self.shape.row_of(queries.start)..self.shape.row_of(queries.end - 1) + 1;
        [if self.shape.heads > 1 { heads } else { 0..1 }, if self.shape.rows > 1 { rows } else { 0..1 }]
    }
}
