//! Cutting a forward call into tasks.
//!
//! A [`KvGroup`] is one item's query heads that share keys and values. A task is a block of its rows against
//! the keys that they reach, as in FlashAttention-2 (Dao, 2023). Where a block would cost more than a thread's
//! fair share, its keys are split too, as in Flash-Decoding (Dao et al., 2023), into runs of chunks. Neither cut
//! changes a bit of the result, so both may follow the thread count.
//!
//! Each thread gets a run of tasks with an equal share of the work, so it has the same heads and keys from call to call.
//! A task takes a part of what is left of that share, as in guided self-scheduling (Polychronopoulos and Kuck, 1987):
//! tasks shrink towards the end, where threads steal from each other, and so they end together.

use std::ops::Range;

use smallvec::SmallVec;

use super::cost::{Budget, RowCosts, nearest, pair_work, task_limit};
use super::method::{BLOCK_STRIPS, Method, Phase};
use crate::base::{MOST_ROWS, Result, cut, out_of_memory, push, reserve};
use crate::exec::threads_worth_waking;
use crate::isa::{Geometry, KEY_TILE};
use crate::kv::Format;
use crate::mask::{ItemMask, Mask, Queries};
use crate::micro::MAX_STRIP;

/// The least L2 that a core of today has.
const L2_BYTES: usize = 1 << 19;
/// Bounds on the groups that one task takes one after another, and on their multiply-adds: enough that the first, which nothing prefetched,
/// hardly matters.
const MOST_REPEATS: usize = 256;
const REPEATS_WORK: f64 = (1 << 25) as f64;
/// In a token-major cache, decode takes up to this much of each token at once. Memory is slow to give less.
const TOKEN_RUN_BYTES: usize = 4096;
/// The most elements of queries and sums in the key heads that prefill takes together: a part of L1.
const SMALL_HEADS_ELEMENTS: usize = 1 << 14;
/// Half strips are slower by about one part in this many.
const HALF_STRIP_COST: usize = 16;
/// With more strips than this for each thread, one strip more or less hardly matters.
const FEW_STRIPS: usize = 4;
/// A run with this many times its share holds the call up.
const LUMPY: f64 = 1.08;

#[derive(Clone)]
pub(crate) struct Task {
    pub item: usize,
    pub queries: Queries,
    pub keys: Range<usize>,
    pub method: Method,
    /// For a task that has only some of its block's keys.
    pub branch: Option<Branch>,
    /// It does the same for this many groups, one after another, so that small ones share its fixed cost and prefetch each other.
    pub repeats: usize,
    /// An estimate of its multiply-adds.
    work: f64,
}

impl Task {
    /// The indices of its first chunk and its last.
    #[inline]
    pub fn chunks(&self) -> [usize; 2] {
        let last = self.keys.end.saturating_sub(1).max(self.keys.start);
        [self.keys.start, last].map(|key| key >> self.method.chunk.trailing_zeros())
    }

    /// The item and the queries of each repeat. Heads follow each other, and then items.
    #[inline]
    pub fn each_repeat(&self, heads: usize) -> impl Iterator<Item = (usize, Queries)> {
        let (mut item, mut queries) = (self.item, self.queries.clone());
        (0..self.repeats).map(move |_| {
            let current = (item, queries.clone());
            queries.first_head = queries.heads().end;
            if queries.first_head == heads {
                (item, queries.first_head) = (item + 1, 0);
            }
            current
        })
    }
}

/// What the planner knows of how keys and values are stored.
#[derive(Clone, Copy)]
pub(crate) struct Storage {
    pub formats: [Format; 2],
    /// Whether a token's heads lie side by side, so that one head's rows are far apart.
    pub token_major: bool,
}

/// One of the two sides that meet in a join, where their softmax states are merged.
#[derive(Clone, Copy)]
pub(crate) struct Branch {
    pub join: usize,
    /// Whether its keys come before the other's.
    pub is_first: bool,
}

/// The tasks of a call.
#[derive(Default)]
pub(crate) struct Schedule {
    pub tasks: Vec<Task>,
    /// Where each thread's run of them ends.
    pub runs: SmallVec<[usize; 4]>,
    /// For each join, the one that its result goes on to.
    pub joins: Vec<Option<Branch>>,
    /// The multiply-adds of all tasks.
    pub work: f64,
    /// Whether the arrays are too large to be in L2 already, where prefetching would only cost time.
    pub prefetches: bool,
}

impl Schedule {
    /// Plans for at most this many threads.
    pub fn new(mask: Mask<'_>, storage: Storage, geometry: &Geometry, threads: usize) -> Result<Self> {
        let (spec, [k, v]) = (mask.spec, storage.formats);
        let (width, bias) = ((spec.k.width + spec.v.width).max(geometry.lanes), &mask.arrays.bias);
        let pair = pair_work(spec, width);
        // Room for the fewest tasks there can be, so that a batch too large to plan is refused before it is counted.
        let mut schedule = Self::default();
        let alike = if spec.variant.varlen.is_some() { 1 } else { spec.busy_items() };
        let largest = Method::choose(spec, geometry, spec.queries).block_rows(width) + geometry.lanes;
        let blocks = alike * spec.groups() * (spec.queries * spec.group).div_ceil(largest);
        reserve(&mut schedule.tasks, blocks.div_ceil(MOST_REPEATS))?;

        let kv_groups = KvGroups {
            // Over a single tile of keys, a dense mask has too little to hide to repay a look at it.
            mask: if spec.keys > KEY_TILE { mask } else { mask.band_only() },
            geometry,
            width,
            pair,
            heads_are_alike: spec.groups_differ_only_in_data() && !mask.differs_by_head(),
            key_bytes: storage.token_major.then(|| k.row_bytes(spec.k.width).max(1)),
            threads,
        };
        let (mut work, mut bytes) = (0.0, 0.0);
        kv_groups.visit(&mut |kv_group, items, groups| {
            let (count, rows, keys) =
                ((items.len() * groups.len()) as f64, kv_group.rows as f64, kv_group.keys.len() as f64);
            let terms = bias.as_ref().map_or(0.0, |bias| rows * keys * bias.dtype().size() as f64);
            work += count * kv_group.work / kv_group.kv_heads as f64;
            bytes += count
                * ((rows + keys) * (k.row_bytes(spec.k.width) + v.row_bytes(spec.v.width)) as f64 + terms);
            Ok(())
        })?;
        let threads = threads.min(threads_worth_waking(work));
        (schedule.work, schedule.prefetches) = (work, bytes > (threads * L2_BYTES) as f64);

        schedule.runs.try_reserve(threads).map_err(|_| out_of_memory(threads * size_of::<usize>()))?;
        let budget = Budget::new(work, threads, pair, task_limit(spec, geometry));
        let mut cutter = Cutter { schedule, budget, lanes: geometry.lanes };
        kv_groups.visit(&mut |kv_group, items, groups| {
            let per_item = groups.len() / kv_group.kv_heads;
            let (mut done, all) = (0, items.len() * per_item);
            while done < all {
                let first_head = (groups.start + done % per_item * kv_group.kv_heads) * spec.group;
                let whole = Task {
                    item: items.start + done / per_item,
                    queries: Queries {
                        first_head,
                        group: spec.group,
                        rows: 0..kv_group.rows,
                        kv_heads: kv_group.kv_heads,
                    },
                    keys: kv_group.keys.clone(),
                    method: kv_group.method,
                    branch: None,
                    repeats: 1,
                    work: kv_group.work,
                };
                done += cutter.cut(kv_group, whole, all - done)?;
            }
            Ok(())
        })?;
        let mut schedule = cutter.schedule;
        schedule.runs.push(schedule.tasks.len());
        if threads > 1 && schedule.is_lumpy(cutter.budget.share) {
            schedule.tasks.sort_unstable_by(|a, b| b.work.total_cmp(&a.work));
            schedule.runs.drain(..schedule.runs.len() - 1);
        }
        Ok(schedule)
    }

    /// Whether blocks of rows are too coarse to fill the runs evenly. All threads then share one run, heaviest first.
    fn is_lumpy(&self, share: f64) -> bool {
        let mut start = 0;
        self.runs.iter().any(|&end| {
            let run = &self.tasks[std::mem::replace(&mut start, end)..end];
            run.iter().map(|task| task.work).sum::<f64>() > share * LUMPY
                && run.iter().any(|task| !task.method.decodes())
        })
    }

    /// Whether no other task has earlier keys of the same rows.
    pub fn has_first_keys(&self, task: &Task) -> bool {
        std::iter::successors(task.branch, |branch| self.joins[branch.join]).all(|branch| branch.is_first)
    }
}

/// One item's query heads that share a key head. It stands for all groups that have its shape and mask.
struct KvGroup<'u> {
    mask: &'u ItemMask<'u>,
    method: Method,
    rows: usize,
    /// As in [`Queries`]. The costs are of that many.
    kv_heads: usize,
    /// What its band reaches.
    keys: Range<usize>,
    /// The most rows in a block.
    largest: usize,
    costs: &'u RowCosts,
    work: f64,
}

/// The groups of a call.
struct KvGroups<'a> {
    mask: Mask<'a>,
    geometry: &'a Geometry,
    /// The width of a key and a value together.
    width: usize,
    pair: f64,
    /// Whether groups of heads differ only in their queries, keys and values.
    heads_are_alike: bool,
    /// The size of one key, if the cache is token-major.
    key_bytes: Option<usize>,
    threads: usize,
}

/// Takes a group, and the items and groups of heads that it stands for.
type Visitor<'v> = dyn FnMut(&KvGroup<'_>, Range<usize>, Range<usize>) -> Result<()> + 'v;

impl KvGroups<'_> {
    fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()> {
        let (spec, by_head) = (self.mask.spec, self.mask.differs_by_head());
        let alike = |count: usize, differ: bool| cut(0..count, if differ { 1 } else { count.max(1) });
        let mut costs = RowCosts::default();
        for items in alike(spec.busy_items(), by_head || self.mask.differs_by_item()) {
            let mask = &self.mask.item(items.start);
            let (queries, rows) = (mask.band.queries, mask.band.queries * spec.group);
            if queries == 0 {
                continue;
            }
            let method = self.with_fitting_strip(Method::choose(spec, self.geometry, queries), mask, rows);
            let (keys, largest) = (mask.band.reach(0..queries), method.block_rows(self.width));
            let kv_heads = self.kv_heads_together(&method, rows, keys.len());
            for groups in alike(spec.groups(), by_head) {
                let all = Queries::new(groups.start * spec.group, spec.group, 0..rows);
                costs.measure(mask, &all, [method.strip, largest], self.pair * kv_heads as f64)?;
                let (keys, work) = (keys.clone(), costs.of(0..rows));
                visitor(
                    &KvGroup { mask, method, rows, kv_heads, keys, largest, costs: &costs, work },
                    items.clone(),
                    groups,
                )?;
            }
        }
        Ok(())
    }

    /// A strip computes all keys that any of its rows sees. Along a narrow band, a shorter one saves more than it costs.
    fn with_fitting_strip(&self, method: Method, mask: &ItemMask<'_>, rows: usize) -> Method {
        let half = (method.strip / 2).next_multiple_of(self.geometry.lanes);
        if method.decodes() || rows < 4 * method.strip || half < 2 * self.geometry.lanes {
            return method;
        }
        let [whole, part] = [method.strip, half]
            .map(|strip| mask.estimate(&Queries::new(0, self.mask.spec.group, rows / 2..rows / 2 + strip)));
        if whole - part.min(whole) > whole / HALF_STRIP_COST {
            Method { strip: half, ..method }
        } else {
            method
        }
    }

    /// The key heads that go through a tile together: as many as fit, divide an item's evenly and leave each thread a few chunks of keys.
    fn kv_heads_together(&self, method: &Method, rows: usize, keys: usize) -> usize {
        let fitting = match method.phase {
            _ if !self.heads_are_alike => 1,
            Phase::Decode => {
                self.key_bytes.map_or(1, |bytes| (TOKEN_RUN_BYTES / bytes).min(MAX_STRIP / rows))
            }
            Phase::Prefill if rows > method.strip || keys > KEY_TILE => 1,
            Phase::Prefill => (SMALL_HEADS_ELEMENTS / self.width / self.geometry.padded(rows))
                .min(MOST_ROWS / rows.max(keys))
                .min(BLOCK_STRIPS),
        };
        let (groups, items) = (self.mask.spec.groups(), self.mask.spec.items);
        let shared_out =
            groups.saturating_mul(items).saturating_mul(keys.div_ceil(method.chunk)) / self.threads;
        let most = fitting.min(shared_out.div_ceil(FEW_STRIPS));
        (2..=most).rev().find(|&count| groups.is_multiple_of(count)).unwrap_or(1)
    }
}

/// Adds each group's tasks to a schedule.
struct Cutter {
    schedule: Schedule,
    budget: Budget,
    lanes: usize,
}

impl Cutter {
    #[inline]
    fn add(&mut self, task: Task) -> Result<()> {
        let work = task.work;
        self.end_runs_before(work);
        push(&mut self.schedule.tasks, task)?;
        self.budget.spend(work);
        self.end_runs_before(0.0);
        Ok(())
    }

    fn end_runs_before(&mut self, work: f64) {
        while self.budget.moves_on_before(work) {
            self.schedule.runs.push(self.schedule.tasks.len());
        }
    }

    /// Adds the tasks of one or more of the `alike` groups that start with `whole`, and returns how many.
    #[inline]
    fn cut(&mut self, kv_group: &KvGroup<'_>, whole: Task, alike: usize) -> Result<usize> {
        let (cost, fair) = (self.budget.full_cost(&whole.queries, kv_group.keys.len()), self.budget.fair());
        if cost <= self.budget.limit && kv_group.rows <= kv_group.largest && kv_group.work <= fair {
            let repeats =
                ((fair / kv_group.work).min(REPEATS_WORK / cost) as usize).clamp(1, alike.min(MOST_REPEATS));
            self.add(Task { repeats, work: kv_group.work * repeats as f64, ..whole })?;
            return Ok(repeats);
        }
        // From the last rows to the first, which under a causal mask leaves the light ones for the end.
        let (mut end, least) = (kv_group.rows, self.least_rows(kv_group));
        while end > 0 {
            end = self.cut_block(kv_group, &whole, end, least)?;
        }
        Ok(1)
    }

    /// Adds the tasks of one block of the rows before `end`, and returns where it starts.
    #[inline(never)]
    fn cut_block(&mut self, kv_group: &KvGroup<'_>, whole: &Task, end: usize, least: usize) -> Result<usize> {
        let (strip, chunk, fair) = (kv_group.method.strip, kv_group.method.chunk, self.budget.fair());
        let block = |rows: usize| {
            let (step, spare) =
                if rows > 2 * strip || least == strip { (strip, self.lanes) } else { (least, 0) };
            let start = match kv_group.method.phase {
                Phase::Decode => 0,
                Phase::Prefill => block_start(end, rows.max(step), step, spare),
            };
            let queries = Queries { rows: start..end, ..whole.queries };
            Task {
                keys: kv_group.mask.band.reach(queries.indices()),
                work: kv_group.costs.of(start..end),
                queries,
                ..whole.clone()
            }
        };
        let widest = block(kv_group.largest);

        // Few rows do not repay fetching their keys, so there the keys are split before the rows are.
        if kv_group.costs.of(end.saturating_sub(MAX_STRIP.min(kv_group.largest))..end) > fair {
            let count_chunks = |task: &Task| {
                let spanned = cut(task.keys.clone(), chunk).size_hint().0;
                spanned.min(kv_group.mask.count(&task.queries).div_ceil(KEY_TILE))
            };
            let for_each_chunk = fair.min(self.budget.limit);
            let task = block(kv_group.costs.rows_within(
                end,
                for_each_chunk * count_chunks(&widest) as f64,
                kv_group.largest,
            ));
            if count_chunks(&task) > 1 {
                return self.split_block(kv_group, task);
            }
        }

        // An estimate will do for balance, but the wait for an interrupt needs a bound.
        let visible = |task: &Task| match self.budget.full_cost(&task.queries, task.keys.len()) {
            cost if cost <= self.budget.limit => task.keys.len(),
            _ => kv_group.mask.count(&task.queries),
        };
        let prompt_rows = (self.budget.limit / self.budget.pair / visible(&widest).max(1) as f64) as usize;
        let fair_rows = kv_group.costs.rows_within(end, fair, kv_group.largest) + least / 2;
        let task = block(fair_rows.min(kv_group.largest).min(prompt_rows.max(strip)));
        if self.budget.full_cost(&task.queries, visible(&task)) > 2.0 * self.budget.limit {
            return self.split_block(kv_group, task);
        }
        let start = task.queries.rows.start;
        self.add(task).map(|()| start)
    }

    /// The smallest block: a strip, or less where whole strips would not go round the threads evenly.
    fn least_rows(&self, kv_group: &KvGroup<'_>) -> usize {
        let (strip, share) =
            (kv_group.method.strip, nearest(self.budget.share / kv_group.costs.heaviest()).max(1));
        match share.div_ceil(strip) {
            strips @ ..=FEW_STRIPS if self.budget.threads > 1 => {
                share.div_ceil(strips).next_multiple_of(self.lanes)
            }
            _ => strip,
        }
    }

    /// Adds a block as subtrees of its chunks, each of a fair cost, and returns where its rows start.
    fn split_block(&mut self, kv_group: &KvGroup<'_>, mut block: Task) -> Result<usize> {
        let (keys, visible) = (block.keys.clone(), kv_group.mask.count(&block.queries));
        let work_per_key = block.work / visible.max(1) as f64;
        self.split((kv_group.mask, work_per_key), &mut block, (keys, visible), None)?;
        Ok(block.queries.rows.start)
    }

    /// Adds the tasks of these keys of a block, of which so many are visible. `task` is a pattern for them.
    fn split(
        &mut self,
        (mask, work_per_key): (&ItemMask<'_>, f64),
        task: &mut Task,
        (keys, visible): (Range<usize>, usize),
        branch: Option<Branch>,
    ) -> Result<()> {
        (task.keys, task.work, task.branch) = (keys.clone(), visible as f64 * work_per_key, branch);
        let [first, last] = task.chunks();
        let fits = task.work <= self.budget.fair()
            && self.budget.full_cost(&task.queries, visible) <= self.budget.limit;
        if first == last || fits {
            return self.add(task.clone());
        }
        let height = (first ^ last).ilog2();
        let middle = (last >> height << height) * task.method.chunk;
        let halves = [keys.start..middle, middle..keys.end]
            .map(|keys| (keys.clone(), mask.count_among(&task.queries, keys)));
        let branches = if halves.iter().all(|(_, visible)| *visible > 0) {
            let join = self.schedule.joins.len();
            push(&mut self.schedule.joins, branch)?;
            [true, false].map(|is_first| Some(Some(Branch { join, is_first })))
        } else {
            // A hidden half gets no task, unless both are: rows that see nothing must still be written.
            if halves[1].1 == 0 { [Some(branch), None] } else { [None, Some(branch)] }
        };
        for (half, branch) in halves.into_iter().zip(branches) {
            branch.map_or(Ok(()), |branch| self.split((mask, work_per_key), task, half, branch))?;
        }
        Ok(())
    }
}

/// Where the last of several even blocks of about `most` rows starts: at a multiple of `step`. Up to `spare`
/// rows beyond a multiple get no block of their own.
fn block_start(end: usize, most: usize, step: usize, spare: usize) -> usize {
    let steps = end.saturating_sub(spare.min(step / 2)).div_ceil(step).max(1);
    let blocks = steps.div_ceil(most / step);
    (steps - steps.div_ceil(blocks)) * step
}
