//! Cutting a backward call into rounds of blocks, of which no two in a round add to the same gradients.
//!
//! Where heads alone keep the threads busy, a block is large, and covers many cells of the [`Grid`]. Else it is one cell. Both ways
//! sum in the same order, so the choice may follow the thread count. Blocks that the mask hides get no task.

use std::cmp::Reverse;
use std::ops::Range;

use super::cost::{pair_work, task_limit};
use super::grid::Grid;
use crate::base::{Result, Tensor, cut, overlap, push};
use crate::isa::{Geometry, KEY_TILE};
use crate::mask::{ItemMask, Mask, Queries};
use crate::spec::{Spec, Variant};

/// The most tiles of keys in a block.
const BLOCK_TILES: usize = 8;
/// The most elements of its keys and values, but for one cell's. Packed and with their gradients, they fill L2.
const LARGE_BLOCK_ELEMENTS: usize = 1 << 17;
/// Large blocks may leave one thread in this many idle, which is about what they save.
const IDLE_ONE_IN: usize = 8;
/// Large blocks may have this many rounds that a window hides for each that it shows.
const HIDDEN_ROUNDS: usize = 256;

/// Over what a wanted gradient is summed, because its input is broadcast. One task then takes those one after another.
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
    /// Whether it is one cell, whose gradients no block has added to before.
    pub is_first: bool,
    pub(super) grid: Grid,
    /// Which of the grid's two passes over the rows it makes.
    passes: Range<usize>,
}

impl Block {
    /// Its rows and the keys that they meet, in the order of the sums.
    pub fn parts(&self) -> impl Iterator<Item = [Range<usize>; 2]> {
        let (grid, step) = (&self.grid, self.grid.rows.step);
        let rows = self.rows.start / step..self.rows.end.div_ceil(step);
        let steps = self.passes.start * rows.len()..self.passes.end * rows.len();
        steps.filter_map(move |index| {
            let row = grid.nth_row(&rows, index % rows.len());
            let first = grid.first_key(row);
            let keys = overlap(&self.keys, &if index < rows.len() { first..usize::MAX } else { 0..first });
            (!keys.is_empty()).then(|| [grid.rows.span(row, 1), keys])
        })
    }

    /// The keys in a tile, which never reaches into two cells.
    pub fn tile(&self) -> usize {
        self.grid.keys.step.min(KEY_TILE)
    }
}

pub(crate) struct Rounds<'a> {
    pub mask: Mask<'a>,
    pub geometry: &'a Geometry,
    pub sharing: Sharing,
    /// If the blocks may not depend on the threads, this is `None` and every block is a cell.
    pub threads: Option<usize>,
}

/// How large blocks cover a grid: the cells in a block and the blocks, along the rows and along the keys.
struct LargeBlocks {
    cells: [usize; 2],
    blocks: [usize; 2],
}

impl LargeBlocks {
    /// A block that is the whole grid makes both passes at once.
    fn rounds(&self) -> usize {
        if self.blocks == [1, 1] { 1 } else { self.blocks[0].saturating_mul(2 * self.blocks[1]) }
    }
}

impl<'a> Rounds<'a> {
    fn grids_differ(&self) -> bool {
        self.mask.spec.variant.varlen.is_some()
    }

    /// Each item's grid, with how many items have one of its size.
    pub(super) fn grids(&self) -> impl Iterator<Item = (Grid, usize)> {
        let items = self.mask.spec.busy_items();
        let alike = if self.grids_differ() { 1 } else { items.max(1) };
        (0..items / alike).map(move |item| (Grid::new(self.mask, item), alike))
    }

    fn work_per_pair(&self) -> f64 {
        let spec = self.mask.spec;
        pair_work(spec, 3 * spec.k.width + 2 * spec.v.width)
    }

    /// How many times this many scores fit one task, so that an interrupt is seen soon.
    fn per_task(&self, scores: f64) -> usize {
        ((task_limit(self.mask.spec, self.geometry) / 4.0 / (scores * self.work_per_pair())) as usize).max(1)
    }

    /// The items of one task. Those that share a gradient run one after another.
    fn items_per_task(&self) -> usize {
        if !self.sharing.items {
            return 1;
        }
        let Grid { rows, keys, .. } = Grid::new(self.mask, 0);
        let groups = if self.sharing.groups { self.mask.spec.groups() } else { 1 };
        self.per_task((rows.step * keys.step) as f64 * groups.max(1) as f64)
    }

    /// How often each round is repeated, for further items that share a gradient.
    fn repeats(&self) -> usize {
        if self.sharing.items { self.mask.spec.items.div_ceil(self.items_per_task()) } else { 1 }
    }

    /// Whether groups that cost the same go round the threads evenly, and twice, so that a slow core can take fewer.
    fn allows_large_blocks(&self) -> bool {
        let Some(threads) = self.threads else { return false };
        let alike = |count: usize, differ: bool| if differ { 1 } else { count };
        let groups = alike(self.mask.spec.items, self.mask.differs_by_item())
            .saturating_mul(alike(self.mask.spec.groups(), self.mask.differs_by_head()));
        let idle = (threads - groups % threads) % threads;
        let is_even = threads == 1 || groups >= 2 * threads && idle * (IDLE_ONE_IN - 1) <= groups;
        !self.sharing.items && !self.sharing.groups && is_even
    }

    /// Large blocks have a round each, even the hidden ones, and cells only have one for each diagonal.
    fn hides_most_large_blocks(&self, grid: &Grid) -> bool {
        let Variant { window: (left, right), causal, .. } = *self.mask.spec.variant;
        let width =
            left.zip(if causal { Some(0) } else { right }).map(|(left, right)| left.saturating_add(right));
        width.is_some_and(|width| grid.keys.length / HIDDEN_ROUNDS > width.max(BLOCK_TILES * KEY_TILE))
    }

    fn large_blocks(&self, grid: &Grid) -> LargeBlocks {
        let (spec, step) = (self.mask.spec, grid.keys.step);
        let fitting = LARGE_BLOCK_ELEMENTS / (spec.k.width + spec.v.width).max(1);
        // A power of two, to stay within a segment of the mask.
        let keys = 1 << fitting.clamp(step, BLOCK_TILES * step.min(KEY_TILE)).ilog2();
        let cells = [self.per_task((grid.rows.step * grid.keys.length.clamp(1, keys)) as f64), keys / step];
        LargeBlocks {
            cells,
            blocks: [grid.rows.cells().div_ceil(cells[0]), grid.keys.cells().div_ceil(cells[1])],
        }
    }

    /// The multiply-adds of all rounds, at most.
    pub fn work(&self) -> f64 {
        let per_pair = self.mask.spec.groups() as f64 * self.work_per_pair();
        let pairs = self
            .grids()
            .map(|(grid, items)| grid.rows.length as f64 * grid.keys.length as f64 * items as f64);
        pairs.sum::<f64>() * per_pair
    }

    /// Counts each item's rounds.
    pub fn plan(self) -> Result<RoundPlan<'a>> {
        let (mut count, mut lasting, allows_large_blocks) = (0, Vec::new(), self.allows_large_blocks());
        for (item, (grid, _)) in self.grids().enumerate() {
            let is_large = allows_large_blocks && !self.hides_most_large_blocks(&grid);
            let rounds = if is_large { self.large_blocks(&grid).rounds() } else { grid.rounds() };
            count = count.max(rounds);
            if rounds > 1 && self.grids_differ() {
                push(&mut lasting, (Reverse(rounds), item))?;
            }
        }
        lasting.sort_unstable();
        Ok(RoundPlan { count: count.saturating_mul(self.repeats()), lasting, rounds: self })
    }
}

/// The rounds of a call, whose blocks are made one round at a time.
pub(crate) struct RoundPlan<'a> {
    pub(super) rounds: Rounds<'a>,
    /// Each repeat of a round counts as a round.
    pub count: usize,
    /// Where grids differ: the rounds and the index of each item that has more than one, the longest first. So the many
    /// rounds of a long item do not each visit all the short ones.
    lasting: Vec<(Reverse<usize>, usize)>,
}

impl RoundPlan<'_> {
    /// The items that a round visits, by the tasks that would take them.
    pub(super) fn items(&self, round: usize) -> impl Iterator<Item = Range<usize>> {
        let (rounds, all) = (&self.rounds, self.rounds.mask.spec.items);
        let (per_task, mut lasting) = (rounds.items_per_task(), &self.lasting[..0]);
        let items = if rounds.sharing.items {
            let first = round % rounds.repeats() * per_task;
            first..all.min(first + per_task)
        } else if round > 0 && rounds.grids_differ() {
            lasting = &self.lasting[..self.lasting.partition_point(|(Reverse(own), _)| *own > round)];
            0..0
        } else {
            0..all
        };
        cut(items, per_task).chain(lasting.iter().map(|&(_, item)| item..item + 1))
    }

    pub(super) fn add_blocks(&self, round: usize, blocks: &mut Vec<Block>) -> Result<()> {
        let rounds = &self.rounds;
        let (own, allows_large_blocks) = (round / rounds.repeats(), rounds.allows_large_blocks());
        for items in self.items(round) {
            let (grid, first) = (Grid::new(rounds.mask, items.start), rounds.mask.item(items.start));
            let task = TaskItems { rounds, items, round: own, grid, first };
            let is_large = allows_large_blocks && !rounds.hides_most_large_blocks(&grid);
            if is_large { task.add_large_block(blocks) } else { task.add_cells(blocks) }?;
        }
        Ok(())
    }
}

/// The items of one task in one round, which is mostly one item.
struct TaskItems<'t> {
    rounds: &'t Rounds<'t>,
    items: Range<usize>,
    round: usize,
    /// These two are the first item's.
    grid: Grid,
    first: ItemMask<'t>,
}

impl TaskItems<'_> {
    fn may_see(&self, groups: &Range<usize>, [rows, keys]: &[Range<usize>; 2]) -> bool {
        let (mask, group) = (self.rounds.mask, self.rounds.mask.spec.group);
        let queries = Queries::new(0, group, rows.clone()).indices();
        let sees = |mask: &ItemMask<'_>| {
            mask.may_see(groups.start * group..groups.end * group, queries.clone(), keys)
        };
        let mut others = if mask.differs_by_item() { self.items.start + 1..self.items.end } else { 0..0 };
        sees(&self.first) || others.any(|item| sees(&mask.item(item)))
    }

    fn all_groups(&self) -> Range<usize> {
        0..self.rounds.mask.spec.groups()
    }

    /// Adds a block for each group that sees any of these rows and keys, as some group does.
    fn add(&self, scores: &[Range<usize>; 2], passes: Range<usize>, blocks: &mut Vec<Block>) -> Result<()> {
        let (grid, sharing) = (self.grid, self.rounds.sharing);
        let per_task = if sharing.groups { self.all_groups().len() } else { 1 };
        let is_cell = scores[0].len() <= grid.rows.step && scores[1].len() <= grid.keys.step;
        let is_first = self.round == 0 && is_cell && !sharing.items && !sharing.groups;
        for groups in cut(self.all_groups(), per_task) {
            if !self.rounds.mask.differs_by_head() || self.may_see(&groups, scores) {
                let ([rows, keys], items) = (scores.clone(), self.items.clone());
                push(blocks, Block { items, groups, rows, keys, is_first, grid, passes: passes.clone() })?;
            }
        }
        Ok(())
    }

    fn add_large_block(&self, blocks: &mut Vec<Block>) -> Result<()> {
        let (round, grid, large) = (self.round, &self.grid, self.rounds.large_blocks(&self.grid));
        if round >= large.rounds() {
            return Ok(());
        }
        let LargeBlocks { cells: [height, width], blocks: [down, across] } = large;
        let (pass, row, column) =
            (round / down / across, grid.nth_row(&(0..down), round % down), round / down % across);
        let scores = [grid.rows.span(row * height, height), grid.keys.span(column * width, width)];
        if !self.may_see(&self.all_groups(), &scores) {
            return Ok(());
        }
        self.add(&scores, if large.rounds() == 1 { 0..2 } else { pass..pass + 1 }, blocks)
    }

    fn add_cells(&self, blocks: &mut Vec<Block>) -> Result<()> {
        let (round, grid) = (self.round, &self.grid);
        // Hidden cells are skipped in runs that double, or a narrow window would cost all cells' worth.
        let (before, mut index, mut run) = (blocks.len(), 0, 1);
        while index < grid.cells() && round < grid.rounds() {
            let [row, column] = grid.cell(round, index);
            run = if grid.is_triangle {
                1
            } else {
                run.min(grid.rows.cells() - row).min(grid.keys.cells() - column)
            };
            let scores = [grid.rows.span(row, run), grid.keys.span(column, run)];
            if !self.may_see(&self.all_groups(), &scores) {
                (index, run) = (index + run, 2 * run);
            } else if run > 1 {
                run /= 2;
            } else {
                self.add(&scores, 0..2, blocks)?;
                index += 1;
            }
        }
        if grid.is_triangle {
            // Those that the edge cuts are light, and go last.
            let (group, mut light) = (self.rounds.mask.spec.group, before);
            for index in before..blocks.len() {
                if self.first.band.span(blocks[index].rows.start / group).end >= blocks[index].keys.end {
                    blocks.swap(light, index);
                    light += 1;
                }
            }
        }
        Ok(())
    }
}
