//! The order in which backward sums, which follows from an item's shape alone.
//!
//! An item's scores are a grid of cells. A cell adds to the gradients of its rows and of its keys. In round `r`, row
//! `i` of the grid meets column `(i + r) mod n`, so no two cells of a round touch the same gradients, and one head can
//! occupy `n` threads. Under a causal mask, those diagonals would range from full to empty. There `i` meets
//! `(r - i) mod n`, which gives each round half of its cells.
//!
//! Either way, a row meets the columns from its first to the grid's end, and then those before it. So one thread can
//! keep the same order in two passes over the rows, and has to pack each row only twice.

use std::ops::Range;

use crate::base::MOST_ROWS;
use crate::isa::KEY_TILE;
use crate::mask::{Band, Mask};
use crate::micro::MAX_STRIP;

/// One axis of an item's scores, cut into cells.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub length: usize,
    pub step: usize,
}

impl Axis {
    /// Large cells repay their packing better, and small ones feed more threads.
    fn new(length: usize, groups: usize) -> Self {
        // Calls with several heads mostly have several items too, which the cut may not depend on.
        let plenty = if groups < 4 { 64 } else { 32 };
        let step = match length {
            _ if groups * length >= plenty * MOST_ROWS => MOST_ROWS,
            ..=256 if groups == 1 => MAX_STRIP,
            _ => KEY_TILE,
        };
        Self { length, step }
    }

    pub fn cells(self) -> usize {
        self.length.div_ceil(self.step)
    }

    /// What `count` cells cover, from cell `first` on.
    pub fn span(self, first: usize, count: usize) -> Range<usize> {
        first * self.step..self.length.min((first + count) * self.step)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub rows: Axis,
    pub keys: Axis,
    pub is_triangle: bool,
}

impl Grid {
    pub fn new(mask: Mask<'_>, item: usize) -> Self {
        let (spec, band) = (mask.spec, Band::new(mask.spec, item));
        let keys = if spec.variant.varlen.is_some() { band.keys } else { spec.keys };
        Self {
            rows: Axis::new(band.queries * spec.group, spec.groups()),
            keys: Axis::new(keys, spec.groups()),
            is_triangle: band.is_triangle() && !mask.is_dense(),
        }
    }

    pub fn rounds(&self) -> usize {
        self.rows.cells().max(self.keys.cells())
    }

    /// Its rows and its columns.
    pub fn lines(&self) -> usize {
        self.rows.cells() + self.keys.cells()
    }

    /// The cells in one round.
    pub fn cells(&self) -> usize {
        self.rows.cells().min(self.keys.cells())
    }

    fn is_wide(&self) -> bool {
        self.rows.cells() <= self.keys.cells()
    }

    /// Where an index on the shorter axis lies on the longer.
    fn level(&self, index: usize) -> usize {
        (index as u64 * self.rounds() as u64 / self.cells() as u64) as usize
    }

    /// The row and column of a round's cell.
    pub fn cell(&self, round: usize, index: usize) -> [usize; 2] {
        let rounds = self.rounds();
        let other = match (self.is_triangle, self.is_wide()) {
            (true, _) => rounds + round - self.level(index),
            (false, true) => index + round,
            (false, false) => rounds + index - round,
        };
        if self.is_wide() { [index, other % rounds] } else { [other % rounds, index] }
    }

    /// The first key of the column that a row meets before any to its left. It may be past the last.
    pub fn first_key(&self, row: usize) -> usize {
        let column = match (self.is_triangle, self.is_wide()) {
            (true, true) => self.rounds() - self.level(row),
            (true, false) => {
                ((self.rounds() - row) as u64 * self.cells() as u64).div_ceil(self.rounds() as u64) as usize
            }
            (false, _) => row,
        };
        column * self.keys.step
    }

    /// The `index`th of these rows that a column meets within a pass.
    pub fn nth_row(&self, rows: &Range<usize>, index: usize) -> usize {
        if self.is_triangle { rows.start + index } else { rows.end - 1 - index }
    }
}
