//! Planning a forward call.
//!
//! A group is one item's query heads that share keys and values. A task is a block of its rows against
//! the keys that they reach, as in FlashAttention-2 (Dao, 2023). Where a block would cost more than a thread's
//! fair share, its keys are split too, as in Flash-Decoding (Dao et al., 2023), into subtrees of chunks. Neither cut
//! changes a bit of the result, so both may follow the thread count.
//!
//! Each thread gets a run of tasks with an equal share of the work, so it has the same heads and keys from call to call.
//! A task takes a part of what is left of that share, as in guided self-scheduling (Polychronopoulos and Kuck, 1987):
//! tasks shrink towards the end, where threads steal from each other, and so they end together.

use super::cost::{Budget, pair_work, task_limit};
use super::cutter::{Cutter, MOST_REPEATS};
use super::groups::{KvGroup, KvGroups};
use super::method::Method;
use super::schedule::Schedule;
use crate::base::{Result, out_of_memory, reserve};
use crate::exec::threads_worth_waking;
use crate::isa::{Geometry, KEY_TILE};
use crate::kv::Format;
use crate::mask::Mask;

/// The least L2 that a core of today has.
const L2_BYTES: usize = 1 << 19;
/// Room is made for this many tasks in each run, to save growing the list.
const USUAL_RUN: usize = 8;

/// What the planner knows of how keys and values are stored.
#[derive(Clone, Copy)]
pub(crate) struct Storage {
    pub formats: [Format; 2],
    /// Whether a token's heads lie side by side, so that one head's rows are far apart.
    pub token_major: bool,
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
        let size = |kv_group: &KvGroup<'_>, count: usize| {
            let (rows, keys) = (kv_group.rows as f64, kv_group.keys.len() as f64);
            let terms = bias.as_ref().map_or(0.0, |bias| rows * keys * bias.dtype().size() as f64);
            let bytes =
                (rows + keys) * (k.row_bytes(spec.k.width) + v.row_bytes(spec.v.width)) as f64 + terms;
            [kv_group.work / kv_group.kv_heads as f64, bytes].map(|each| each * count as f64)
        };
        let ([mut all_work, mut all_bytes], limit) = ([0.0; 2], task_limit(spec, geometry));
        let start = |schedule: &mut Self, [work, bytes]: [f64; 2], alike: usize| {
            let threads = threads.min(threads_worth_waking(work));
            (schedule.work, schedule.prefetches) = (work, bytes > (threads * L2_BYTES) as f64);
            schedule.runs.try_reserve(threads).map_err(|_| out_of_memory(threads * size_of::<usize>()))?;
            reserve(&mut schedule.tasks, if threads > 2 { USUAL_RUN * threads } else { 0 })?;
            let copies = common_divisor(threads, alike);
            Ok((Budget::new(work, [threads / copies, threads], pair, limit), copies))
        };
        if !kv_groups.are_alike() {
            kv_groups.visit(&mut |kv_group, items, groups| {
                let [work, bytes] = size(kv_group, items.len() * groups.len());
                (all_work, all_bytes) = (all_work + work, all_bytes + bytes);
                Ok(())
            })?;
            let (budget, _) = start(&mut schedule, [all_work, all_bytes], 1)?;
            let mut cutter = Cutter { schedule: &mut schedule, budget, lanes: geometry.lanes };
            kv_groups.visit(&mut |kv_group, items, groups| cutter.cut_all(kv_group, items, groups, 1))?;
            schedule.end_runs();
            return Ok(schedule);
        }
        // All threads wait for the plan. So where the groups go round them evenly, a few are planned and the rest copied.
        kv_groups.visit(&mut |kv_group, items, groups| {
            let count = items.len() * groups.len();
            let (budget, copies) = start(&mut schedule, size(kv_group, count), count / kv_group.kv_heads)?;
            let mut cutter = Cutter { schedule: &mut schedule, budget, lanes: geometry.lanes };
            cutter.cut_all(kv_group, items, groups, copies)?;
            schedule.end_runs();
            schedule.copy(copies, count / copies * spec.group, spec.heads)
        })?;
        Ok(schedule)
    }
}

fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}
