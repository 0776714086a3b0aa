//! Cutting a backward call into rounds of blocks.
//!
//! A block of rows against a block of keys adds to the gradients of both. In round `r`, row block `i` meets
//! key block `(i + r) mod n`, so no two blocks of a round touch the same gradients. Every score is thus
//! recomputed only once, one head can occupy `n` threads, and the order of each sum follows from the
//! item's shape alone.

use std::ops::Range;

use crate::Result;
use crate::exec::reserve;
use crate::micro::STRIP;
use crate::problem::Problem;

/// Over what a wanted gradient is summed, because its input is broadcast. One task then takes those in turn.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sharing {
    pub items: bool,
    pub groups: bool,
}

/// Rows against keys, in each of these items and groups of heads.
pub(crate) struct Block {
    pub items: Range<usize>,
    pub groups: Range<usize>,
    pub rows: Range<usize>,
    pub keys: Range<usize>,
}

pub(crate) struct Rounds<'a> {
    pub problem: &'a Problem<'a>,
    pub sharing: Sharing,
}

/// One side of an item's scores, cut into blocks.
#[derive(Clone, Copy)]
struct Side {
    length: usize,
    step: usize,
}

impl Side {
    /// Large blocks repay their packing better, and small ones feed more threads.
    fn new(length: usize, groups: usize) -> Self {
        let step = match length {
            _ if groups * length >= 16 * 4 * STRIP => 4 * STRIP,
            ..=256 if groups == 1 => STRIP,
            _ => 2 * STRIP,
        };
        Self { length, step }
    }

    fn blocks(self) -> usize {
        self.length.div_ceil(self.step)
    }

    fn block(self, index: usize) -> Range<usize> {
        index * self.step..self.length.min((index + 1) * self.step)
    }
}

impl Rounds<'_> {
    fn sides(&self, index: usize) -> (Side, Side) {
        let (problem, item) = (self.problem, self.problem.item(index));
        let keys = if problem.options.varlen.is_some() { item.keys } else { problem.keys };
        (Side::new(item.queries * problem.group, problem.groups()), Side::new(keys, problem.groups()))
    }

    fn all_sides(&self) -> impl Iterator<Item = (Side, Side)> {
        (0..self.problem.items()).map(|item| self.sides(item))
    }

    pub fn count(&self) -> usize {
        self.all_sides().map(|(rows, keys)| rows.blocks().max(keys.blocks())).max().unwrap_or(0)
    }

    /// The multiply-adds of all rounds, at most.
    pub fn work(&self) -> f64 {
        let per_pair =
            self.problem.groups() as f64 * (3 * self.problem.k.width + 2 * self.problem.v.width + 1) as f64;
        self.all_sides().map(|(rows, keys)| rows.length as f64 * keys.length as f64 * per_pair).sum()
    }

    pub fn blocks(&self, round: usize) -> Result<Vec<Block>> {
        let shares = |count: usize, shared: bool| {
            let step = if shared { count.max(1) } else { 1 };
            (0..count).step_by(step).map(move |first| first..first + step)
        };
        let mut blocks = Vec::new();
        for items in shares(self.problem.items(), self.sharing.items) {
            let (rows, keys) = self.sides(items.start);
            let (fewer, more) = (rows.blocks().min(keys.blocks()), rows.blocks().max(keys.blocks()));
            for groups in shares(self.problem.groups(), self.sharing.groups).filter(|_| round < more) {
                reserve(&mut blocks, fewer)?;
                blocks.extend((0..fewer).map(|fixed| {
                    let turning = (fixed + round) % more;
                    let (row, key) = if rows.blocks() == fewer { (fixed, turning) } else { (turning, fixed) };
                    Block {
                        items: items.clone(),
                        groups: groups.clone(),
                        rows: rows.block(row),
                        keys: keys.block(key),
                    }
                }));
            }
        }
        Ok(blocks)
    }
}
