//! Cutting a backward call into rounds of blocks.
//!
//! A block of rows against a block of keys adds to the gradients of both. In round `r`, row block `i` meets
//! key block `(i + r) mod n`, so no two blocks of a round touch the same gradients. Every score is thus
//! recomputed only once, one head can occupy `n` threads, and the order of each sum follows from the
//! item's shape alone.

use std::ops::Range;

use super::{SOFTMAX_WORK, TASK_WORK, reach};
use crate::Result;
use crate::exec::reserve;
use crate::micro::STRIP;
use crate::problem::Problem;
use crate::tensor::MOST_ROWS;
use crate::visibility::{cut, overlap};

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
        // Calls with several heads mostly have several items too, which the cut may not depend on.
        let plenty = if groups < 4 { 64 } else { 16 };
        let step = match length {
            _ if groups * length >= plenty * MOST_ROWS => MOST_ROWS,
            ..=256 if groups == 1 => STRIP,
            _ => 2 * STRIP,
        };
        Self { length, step }
    }

    fn blocks(self) -> usize {
        self.length.div_ceil(self.step)
    }

    /// What `count` blocks cover, from block `first` on.
    fn span(self, first: usize, count: usize) -> Range<usize> {
        first * self.step..self.length.min((first + count) * self.step)
    }
}

impl Rounds<'_> {
    fn sides(&self, index: usize) -> (Side, Side) {
        let (problem, item) = (self.problem, self.problem.item(index));
        let keys = if problem.options.varlen.is_some() { item.keys } else { problem.keys };
        (Side::new(item.queries * problem.group, problem.groups()), Side::new(keys, problem.groups()))
    }

    /// Each item's sides, with how many items have them: only packed ones differ.
    fn all_sides(&self) -> impl Iterator<Item = (Side, Side, usize)> {
        let items = self.problem.busy_items();
        let alike = if self.problem.options.varlen.is_some() { 1 } else { items.max(1) };
        (0..items / alike).map(|item| self.sides(item)).map(move |(rows, keys)| (rows, keys, alike))
    }

    fn work_per_pair(&self) -> usize {
        (3 * self.problem.k.width + 2 * self.problem.v.width).max(SOFTMAX_WORK)
    }

    /// The items of one task. Those that share a gradient take turns, so that an interrupt is seen soon.
    fn items_per_task(&self) -> usize {
        if !self.sharing.items {
            return 1;
        }
        let (rows, keys) = self.sides(0);
        let groups = if self.sharing.groups { self.problem.groups() } else { 1 };
        (TASK_WORK / 4 / (rows.step * keys.step) / self.work_per_pair() / groups.max(1)).max(1)
    }

    fn turns(&self) -> usize {
        if self.sharing.items { self.problem.items().div_ceil(self.items_per_task()) } else { 1 }
    }

    /// Each turn of a round counts as a round.
    pub fn count(&self) -> usize {
        let rounds = self.all_sides().map(|(rows, keys, _)| rows.blocks().max(keys.blocks())).max();
        rounds.map_or(0, |rounds| rounds.saturating_mul(self.turns()))
    }

    /// The multiply-adds of all rounds, at most.
    pub fn work(&self) -> f64 {
        let per_pair = self.problem.groups() as f64 * self.work_per_pair() as f64;
        let pairs = self
            .all_sides()
            .map(|(rows, keys, items)| rows.length as f64 * keys.length as f64 * items as f64);
        pairs.sum::<f64>() * per_pair
    }

    pub fn blocks(&self, round: usize) -> Result<Vec<Block>> {
        let (all, per_task, turns) = (self.problem.items(), self.items_per_task(), self.turns());
        let (round, turn) = (round / turns, round % turns);
        let groups_per_task = if self.sharing.groups { self.problem.groups() } else { 1 };
        let mut blocks = Vec::new();
        let first = turn * per_task;
        for items in cut(if self.sharing.items { first..all.min(first + per_task) } else { 0..all }, per_task)
        {
            let (rows, keys) = self.sides(items.start);
            let (fewer, more) = (rows.blocks().min(keys.blocks()), rows.blocks().max(keys.blocks()));
            let (item, options) = (self.problem.item(items.start), self.problem.options);
            let alike = items.len() == 1
                || [options.kv_lens, options.q_offset].iter().flatten().all(|list| list.len() == 1);
            // Hidden blocks are skipped in runs that double, or a narrow window would cost all blocks' worth.
            let (mut fixed, mut run) = (0, 1);
            while fixed < fewer && round < more {
                let turning = (fixed + round) % more;
                run = run.min(fewer - fixed).min(more - turning);
                let (row, key) = if rows.blocks() == fewer { (fixed, turning) } else { (turning, fixed) };
                let (rows, keys) = (rows.span(row, run), keys.span(key, run));
                if alike && overlap(&reach(self.problem, &item, rows.clone()), &keys).is_empty() {
                    (fixed, run) = (fixed + run, 2 * run);
                } else if run > 1 {
                    run /= 2;
                } else {
                    for groups in cut(0..self.problem.groups(), groups_per_task) {
                        reserve(&mut blocks, 1)?;
                        blocks.push(Block {
                            items: items.clone(),
                            groups,
                            rows: rows.clone(),
                            keys: keys.clone(),
                        });
                    }
                    fixed += 1;
                }
            }
        }
        Ok(blocks)
    }
}
