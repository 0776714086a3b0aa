//! What each block of backward must wait for.
//!
//! Rounds give the order of the sums, but a block need not wait for all of the round before: only for the last block that
//! had its rows, and the last that had its keys. Many rounds make a stage, whose blocks start as soon as those two have
//! ended. Threads meet only between stages, which keep the list of blocks short.

use super::backward::{Block, RoundPlan};
use crate::base::{Result, filled, push, reserve};
use crate::exec::{After, Tasks};

/// A stage takes rounds until it has this many blocks for each thread, or this many rounds.
const STAGE_BLOCKS: usize = 64;
const STAGE_ROUNDS: usize = 256;
/// With more rows and columns of cells than this, each round is a stage, which needs no table of them.
const MOST_LINES: usize = 1 << 20;

pub(crate) struct Stage {
    pub blocks: Vec<Block>,
    /// Empty if no block has to wait.
    after: Vec<After>,
    /// The most blocks in one of its rounds, and so about the most that can run at once.
    pub width: usize,
}

impl Stage {
    pub fn tasks(&self) -> Tasks<'_> {
        if self.after.is_empty() { Tasks::Even(self.blocks.len()) } else { Tasks::Dependent(&self.after) }
    }
}

pub(crate) struct Stages<'a> {
    plan: &'a RoundPlan<'a>,
    threads: usize,
    stage_rounds: usize,
    round: usize,
    /// The blocks of the stages so far.
    blocks: usize,
    /// For each item, group, and row or column of cells: one more than the number of the last block there. It is empty
    /// where one round or one thread keeps the order anyway.
    last: Vec<usize>,
    /// Where each item starts in that, if their grids differ.
    starts: Vec<usize>,
}

impl<'a> Stages<'a> {
    pub fn new(plan: &'a RoundPlan<'a>, threads: usize) -> Result<Self> {
        let (rounds, mut starts, mut cells) = (&plan.rounds, Vec::new(), 0_usize);
        for (grid, items) in rounds.grids().filter(|_| plan.count > 1 && threads > 1) {
            push(&mut starts, cells)?;
            cells = cells.saturating_add(grid.lines().saturating_mul(if rounds.sharing.items {
                1
            } else {
                items
            }));
        }
        let lines = cells.saturating_mul(Self::groups(plan));
        let (last, stage_rounds) =
            if lines <= MOST_LINES { (filled(lines, 0)?, STAGE_ROUNDS) } else { (Vec::new(), 1) };
        Ok(Self { plan, threads, stage_rounds, round: 0, blocks: 0, last, starts })
    }

    /// Those that add to gradients of their own.
    fn groups(plan: &RoundPlan<'_>) -> usize {
        if plan.rounds.sharing.groups { 1 } else { plan.rounds.mask.spec.groups() }
    }

    pub fn is_finished(&self) -> bool {
        self.round == self.plan.count
    }

    pub fn next_stage(&mut self) -> Result<Stage> {
        let (mut blocks, mut after, mut width) = (Vec::new(), Vec::new(), 0);
        let end = self.plan.count.min(self.round.saturating_add(self.stage_rounds));
        while self.round < end && blocks.len() < STAGE_BLOCKS * self.threads {
            let before = blocks.len();
            self.plan.add_blocks(self.round, &mut blocks)?;
            (width, self.round) = (width.max(blocks.len() - before), self.round + 1);
        }
        if !self.last.is_empty() {
            reserve(&mut after, blocks.len())?;
            for (block, number) in blocks.iter().zip(self.blocks + 1..) {
                // Those of earlier stages wrap around to numbers past the last.
                let mut replace =
                    |at: usize| std::mem::replace(&mut self.last[at], number).wrapping_sub(self.blocks + 1);
                after.push(Self::places(self.plan, &self.starts, block).map(&mut replace));
            }
        }
        self.blocks += blocks.len();
        Ok(Stage { blocks, after, width })
    }

    /// Where a block's rows and its keys are in `last`. An item's blocks overlap along an axis only if they start together.
    fn places(plan: &RoundPlan<'_>, starts: &[usize], block: &Block) -> [usize; 2] {
        let (grid, item) = (&block.grid, if plan.rounds.sharing.items { 0 } else { block.items.start });
        let start = if starts.len() > 1 { starts[item] } else { item * grid.lines() };
        let cells =
            [block.rows.start / grid.rows.step, grid.rows.cells() + block.keys.start / grid.keys.step];
        cells.map(|cell| (start + cell) * Self::groups(plan) + block.groups.start)
    }
}
