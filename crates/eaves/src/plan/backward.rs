//! Cutting a backward call into rounds of blocks.
//!
//! A block of rows against a block of keys adds to the gradients of both. In round `r`, row block `i` meets
//! key block `(i + r) mod n`, so no two blocks of a round touch the same gradients. Every score is thus
//! recomputed only once, one head can occupy `n` threads, and the order of each sum follows from the
//! item's shape alone. Blocks that the mask hides get no task.
//!
//! Under a causal mask, those diagonals would range from full to empty. There `i` meets `(r - i) mod n`, which gives
//! each round half of its blocks.

use std::ops::Range;

use super::cost::{pair_work, task_limit};
use crate::base::{MOST_ROWS, Result, Tensor, cut, push};
use crate::isa::Geometry;
use crate::mask::{Band, ItemMask, Mask, Queries};
use crate::micro::MAX_STRIP;
use crate::spec::Spec;

/// Over what a wanted gradient is summed, because its input is broadcast. One task then takes those in turn.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sharing {
    pub items: bool,
    pub groups: bool,
}

impl Sharing {
    /// Of these gradients, each broadcast like its input.
    pub fn of<'t>(spec: &Spec<'_>, gradients: impl Iterator<Item = &'t Tensor<'t>>) -> Self {
        gradients.map(Tensor::distinct).fold(Self::default(), |sharing, distinct| Self {
            items: sharing.items || distinct.items() < spec.items,
            groups: sharing.groups || distinct.heads() < spec.groups(),
        })
    }
}

/// Rows against keys, in each of these items and groups of heads.
pub(crate) struct Block {
    pub items: Range<usize>,
    pub groups: Range<usize>,
    pub rows: Range<usize>,
    pub keys: Range<usize>,
}

pub(crate) struct Rounds<'a> {
    pub mask: Mask<'a>,
    pub geometry: &'a Geometry,
    pub sharing: Sharing,
}

/// One axis of an item's scores, cut into blocks.
#[derive(Clone, Copy)]
struct BlockAxis {
    length: usize,
    step: usize,
}

impl BlockAxis {
    /// Large blocks repay their packing better, and small ones feed more threads.
    fn new(length: usize, groups: usize) -> Self {
        // Calls with several heads mostly have several items too, which the cut may not depend on.
        let plenty = if groups < 4 { 64 } else { 16 };
        let step = match length {
            _ if groups * length >= plenty * MOST_ROWS => MOST_ROWS,
            ..=256 if groups == 1 => MAX_STRIP,
            _ => 2 * MAX_STRIP,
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
    fn axes(&self, index: usize) -> (BlockAxis, BlockAxis) {
        let (spec, band) = (self.mask.spec, Band::new(self.mask.spec, index));
        let keys = if spec.variant.varlen.is_some() { band.keys } else { spec.keys };
        (BlockAxis::new(band.queries * spec.group, spec.groups()), BlockAxis::new(keys, spec.groups()))
    }

    /// Each item's axes, with how many items have them: only varlen ones differ.
    fn all_axes(&self) -> impl Iterator<Item = (BlockAxis, BlockAxis, usize)> {
        let items = self.mask.spec.busy_items();
        let alike = if self.mask.spec.variant.varlen.is_some() { 1 } else { items.max(1) };
        (0..items / alike).map(|item| self.axes(item)).map(move |(rows, keys)| (rows, keys, alike))
    }

    fn work_per_pair(&self) -> f64 {
        let spec = self.mask.spec;
        pair_work(spec, 3 * spec.k.width + 2 * spec.v.width)
    }

    /// The items of one task. Those that share a gradient take turns, so that an interrupt is seen soon.
    fn items_per_task(&self) -> usize {
        if !self.sharing.items {
            return 1;
        }
        let (rows, keys) = self.axes(0);
        let groups = if self.sharing.groups { self.mask.spec.groups() } else { 1 };
        let per_item = (rows.step * keys.step) as f64 * groups.max(1) as f64 * self.work_per_pair();
        ((task_limit(self.mask.spec, self.geometry) / 4.0 / per_item) as usize).max(1)
    }

    fn turns(&self) -> usize {
        if self.sharing.items { self.mask.spec.items.div_ceil(self.items_per_task()) } else { 1 }
    }

    /// Each turn of a round counts as a round.
    pub fn count(&self) -> usize {
        let rounds = self.all_axes().map(|(rows, keys, _)| rows.blocks().max(keys.blocks())).max();
        rounds.map_or(0, |rounds| rounds.saturating_mul(self.turns()))
    }

    /// The multiply-adds of all rounds, at most.
    pub fn work(&self) -> f64 {
        let per_pair = self.mask.spec.groups() as f64 * self.work_per_pair();
        let pairs =
            self.all_axes().map(|(rows, keys, items)| rows.length as f64 * keys.length as f64 * items as f64);
        pairs.sum::<f64>() * per_pair
    }

    pub fn blocks(&self, round: usize) -> Result<Vec<Block>> {
        let (spec, per_task, turns) = (self.mask.spec, self.items_per_task(), self.turns());
        let (round, first) = (round / turns, round % turns * per_task);
        let all = if self.sharing.items { first..spec.items.min(first + per_task) } else { 0..spec.items };
        let mut blocks = Vec::new();
        for items in cut(all, per_task) {
            self.add_diagonal(items, round, &mut blocks)?;
        }
        Ok(blocks)
    }

    /// Adds the blocks that these items have in a round.
    fn add_diagonal(&self, items: Range<usize>, round: usize, blocks: &mut Vec<Block>) -> Result<()> {
        let (spec, (rows, keys)) = (self.mask.spec, self.axes(items.start));
        let (fewer, more) = (rows.blocks().min(keys.blocks()), rows.blocks().max(keys.blocks()));
        let first = self.mask.item(items.start);
        let others = if self.mask.differs_by_item() { items.start + 1..items.end } else { 0..0 };
        let may_see = |groups: &Range<usize>, rows: &Range<usize>, keys: &Range<usize>| {
            let queries = Queries::new(0, spec.group, rows.clone()).indices();
            let heads = groups.start * spec.group..groups.end * spec.group;
            let sees = |mask: &ItemMask<'_>| mask.may_see(heads.clone(), queries.clone(), keys);
            sees(&first) || others.clone().any(|item| sees(&self.mask.item(item)))
        };
        let (groups_per_task, by_head) =
            (if self.sharing.groups { spec.groups() } else { 1 }, self.mask.differs_by_head());
        let is_triangle = first.band.is_triangle() && !self.mask.is_dense();
        // Hidden blocks are skipped in runs that double, or a narrow window would cost all blocks' worth.
        let (before, mut fixed, mut run) = (blocks.len(), 0, 1);
        while fixed < fewer && round < more {
            let level = (fixed as u64 * more as u64 / fewer as u64) as usize;
            let turning = if is_triangle { more + round - level } else { fixed + round } % more;
            run = if is_triangle { 1 } else { run.min(fewer - fixed).min(more - turning) };
            let (row, key) = if rows.blocks() == fewer { (fixed, turning) } else { (turning, fixed) };
            let (rows, keys) = (rows.span(row, run), keys.span(key, run));
            if !may_see(&(0..spec.groups()), &rows, &keys) {
                (fixed, run) = (fixed + run, 2 * run);
            } else if run > 1 {
                run /= 2;
            } else {
                for groups in cut(0..spec.groups(), groups_per_task) {
                    if !by_head || may_see(&groups, &rows, &keys) {
                        push(
                            blocks,
                            Block { items: items.clone(), groups, rows: rows.clone(), keys: keys.clone() },
                        )?;
                    }
                }
                fixed += 1;
            }
        }
        if is_triangle {
            // Those that the edge cuts are light, and go last.
            blocks[before..].sort_unstable_by_key(|block| {
                first.band.span(block.rows.start / spec.group).end < block.keys.end
            });
        }
        Ok(())
    }
}
