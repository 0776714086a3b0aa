//! Block masks: one state for each block of queries and keys, as in FlexAttention (Dong et al., 2024).

use std::ops::Range;

use super::summary::SummaryShape;
use crate::base::{DType, Plane, Result, cut, ensure, error, hull};
use crate::micro::RowSummary;
use crate::spec::{MaskFunction, TileIndices};

/// What the queries of a block see of its keys. An i32 [block mask](crate::Options::block_mask) holds these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum BlockState {
    /// None. The block costs nothing.
    Hidden = 0,
    /// All.
    Full = 1,
    /// Those that the [`MaskFunction`](crate::MaskFunction) says.
    Partial = 2,
}

/// One item's block mask.
#[derive(Clone, Copy)]
pub(crate) struct Blocks<'a> {
    pub(super) states: Plane<'a>,
    /// The queries and keys of a block.
    pub(super) size: [usize; 2],
    pub(super) differs_by_head: bool,
}

impl Blocks<'_> {
    fn state(&self, head: usize, row: usize, column: usize) -> Option<BlockState> {
        match (self.states.dtype(), self.states.get::<f32>(head, row, column)) {
            (DType::Bool, bias) => Some(if bias == 0.0 { BlockState::Full } else { BlockState::Hidden }),
            (_, 0.0) => Some(BlockState::Hidden),
            (_, 1.0) => Some(BlockState::Full),
            (_, 2.0) => Some(BlockState::Partial),
            _ => None,
        }
    }

    /// Sets which of a tile's scores are visible.
    #[inline(never)]
    pub fn fill(&self, tile: &TileIndices<'_>, function: Option<&dyn MaskFunction>, visible: &mut [bool]) {
        let mut has_partial = false;
        self.visit(tile.rows, &tile.keys, &mut |_, state| has_partial |= state == BlockState::Partial);
        if let Some(function) = function.filter(|_| has_partial) {
            function.fill(tile, visible);
        }
        self.visit(tile.rows, &tile.keys, &mut |[rows, keys], state| {
            let (lines, lanes, stride) = match tile.strides {
                [1, stride] => (keys, rows, stride),
                [stride, _] => (rows, keys, stride),
            };
            for line in lines.filter(|_| state != BlockState::Partial) {
                visible[line * stride..][lanes.clone()].fill(state == BlockState::Full);
            }
        });
    }

    /// Visits the parts of a tile that lie in one block each, as rows and columns of the tile.
    #[inline(never)]
    fn visit(
        &self,
        rows: &[(usize, usize)],
        keys: &Range<usize>,
        visit: &mut dyn FnMut([Range<usize>; 2], BlockState),
    ) {
        let ([height, width], mut first) = (self.size, 0);
        while let Some(&(head, query)) = rows.get(first) {
            let (row, rest) = (query / height, &rows[first..]);
            let queries = row * height..(row * height).saturating_add(height);
            let alike = |&&(own_head, own_query): &&(usize, usize)| {
                queries.contains(&own_query) && (own_head == head || !self.differs_by_head)
            };
            let run = first..first + rest.iter().take_while(alike).count();
            for part in cut(keys.clone(), width.min(keys.end)) {
                let state = self.state(head, row, part.start / width).unwrap_or(BlockState::Hidden);
                visit([run.clone(), part.start - keys.start..part.end - keys.start], state);
            }
            first = run.end;
        }
    }

    /// Checks one row of blocks over this many keys, and fills its segments.
    pub(super) fn summarise_row(
        &self,
        (head, row): (usize, usize),
        (keys, has_function): (usize, bool),
        shape: &SummaryShape,
        segments: &mut [RowSummary],
    ) -> Result<()> {
        let blocks = cut(0..keys, self.size[1].min(keys).max(1)).enumerate();
        let mut span = 0..0;
        for (column, keys) in blocks.clone() {
            let state = self.state(head, row, column).ok_or_else(|| {
                let value: f64 = self.states.get(head, row, column);
                error!(Value, "block_mask holds {value}, but a block is 0 (hidden), 1 (full) or 2 (partial)")
            })?;
            ensure!(
                has_function || state != BlockState::Partial,
                Value,
                "block_mask has a partial block, which needs a mask_function"
            );
            if state != BlockState::Hidden {
                span = hull(&span, &keys);
            }
        }
        segments.fill(RowSummary { first: span.start, end: span.end, ..RowSummary::default() });
        for (column, keys) in blocks.filter(|(_, keys)| span.contains(&keys.start)) {
            let state = self.state(head, row, column);
            for keys in cut(keys, shape.segment_keys()) {
                let (segment, bits) =
                    (&mut segments[keys.start / shape.segment_keys()], shape.granules(keys));
                segment.visible |= if state == Some(BlockState::Hidden) { 0 } else { bits };
                segment.mixed |= if state == Some(BlockState::Full) { 0 } else { bits };
            }
        }
        Ok(())
    }
}
