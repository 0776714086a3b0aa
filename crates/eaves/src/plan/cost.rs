//! What work costs, in multiply-adds, counting only the keys that the mask leaves.

use std::ops::Range;

use smallvec::SmallVec;

use crate::base::{Result, out_of_memory};
use crate::isa::Geometry;
use crate::mask::{ItemMask, Queries};
use crate::spec::Spec;

/// Fetching a key from memory takes as long as multiplying it with this many rows.
pub(super) const FETCH_ROWS: usize = 8;
/// Packing a query and writing its result take as long as this many keys.
const ROW_KEYS: usize = 16;
/// However narrow the heads, a score costs about this much.
const SOFTMAX_WORK: usize = 64;
/// What a group of heads costs however small it is.
const GROUP_WORK: f64 = 15_000.0;
/// Below this, a finer cut costs more than its better balance gains.
const SMALL_TASK_WORK: f64 = (1 << 19) as f64;
/// All threads wait while a task is planned, so the more there are, the larger the smallest task.
const PLANNING_WORK: f64 = (1 << 14) as f64;
/// A task takes one part in this many of what is left of its thread's share. A core that is this much slower than the
/// others still ends with them.
const SHRINKING: f64 = 3.0;
const MOST_SPLITS: f64 = (1 << 18) as f64;
/// The most points at which a group's cost is sampled.
const SAMPLES: usize = 4096;

/// What a pair of a query and a key costs, where its products have this depth in all.
pub(super) fn pair_work(spec: &Spec<'_>, depth: usize) -> f64 {
    (depth.max(SOFTMAX_WORK) + spec.variant.cost()) as f64
}

/// The most work in one task, so that an interrupt is seen soon: about a tenth of a second.
pub(super) fn task_limit(spec: &Spec<'_>, geometry: &Geometry) -> f64 {
    let lanes = if spec.is_double() { 2 } else { geometry.lanes.min(8) };
    lanes as f64 * f64::from(1 << 29)
}

/// The nearest count. `f64::round` would be a call into the C library.
fn nearest(count: f64) -> usize {
    (count + 0.5) as usize
}

/// A call's work, as it is handed out: one thread's share after another.
pub(super) struct Budget {
    pub threads: usize,
    /// See [`pair_work`] and [`task_limit`].
    pub pair: f64,
    pub limit: f64,
    /// The limit for a part of a block's keys. In a call of days it is higher, so that the tasks fit in memory.
    pub split_limit: f64,
    /// Each thread's part of the whole call.
    pub share: f64,
    /// The work of a task that is not worth cutting.
    small: f64,
    /// What the present thread has yet to get, and the threads after it.
    left: f64,
    later_threads: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Fair {
    pub work: f64,
    /// Whether that is all that the thread has left.
    pub ends_share: bool,
}

impl Budget {
    /// Only the shares of the first `planned` threads are handed out.
    pub fn new(total: f64, [planned, threads]: [usize; 2], pair: f64, limit: f64) -> Self {
        let share = total / threads as f64;
        let small = SMALL_TASK_WORK.max(planned as f64 * PLANNING_WORK).min(share);
        let split_limit = limit.max(total / MOST_SPLITS);
        Self { threads, pair, limit, split_limit, share, small, left: share, later_threads: planned - 1 }
    }

    /// What the next task should cost, for balance, if one is no use below `least`.
    pub fn fair(&self, least: f64) -> Fair {
        let small = self.small.max(least);
        match self.left {
            _ if self.threads == 1 => Fair { work: f64::INFINITY, ends_share: false },
            left if left < 2.0 * small => Fair { work: left.max(0.0), ends_share: true },
            left => Fair { work: (left / SHRINKING).max(small), ends_share: false },
        }
    }

    /// The most that a task should cost, where cutting it to size would leave a crumb.
    pub fn most(&self) -> f64 {
        self.fair(0.0).work + self.small / 4.0
    }

    /// Goes on to the next thread, if most of a task of this work would lie in its share.
    pub fn moves_on_before(&mut self, work: f64) -> bool {
        let moves_on = self.later_threads > 0 && self.left < (work / 2.0).max(self.small / 4.0);
        if moves_on {
            (self.left, self.later_threads) = (self.left + self.share, self.later_threads - 1);
        }
        moves_on
    }

    pub fn spend(&mut self, work: f64) {
        self.left -= work;
    }

    /// What rows cost if each meets each of these keys.
    pub fn full_cost(&self, queries: &Queries, keys: usize) -> f64 {
        (queries.len() + queries.kv_heads * FETCH_ROWS) as f64 * keys as f64 * self.pair
    }
}

/// The cost of any range of a group's rows.
#[derive(Default)]
pub(super) struct RowCosts {
    /// Rows from one sample to the next.
    step: usize,
    /// For each step: the cost of all rows before it, and of each of its own.
    samples: SmallVec<[(f64, f64); 8]>,
}

impl RowCosts {
    /// `strip` and `block` are the rows that share a tile of scores, and a fetch of the keys.
    pub fn measure(
        &mut self,
        mask: &ItemMask<'_>,
        queries: &Queries,
        [strip, block]: [usize; 2],
        pair: f64,
    ) -> Result<()> {
        let rows = queries.len();
        self.step = strip * rows.div_ceil(strip * SAMPLES);
        self.samples.clear();
        let count = rows.div_ceil(self.step);
        self.samples.try_reserve(count).map_err(|_| out_of_memory(count * size_of::<(f64, f64)>()))?;
        let per_key = pair * (1.0 + FETCH_ROWS as f64 / rows.min(block) as f64);
        let (fixed, mut before) = (GROUP_WORK / rows as f64, 0.0);
        for first in (0..count).map(|index| index * self.step) {
            let keys = mask.estimate(&Queries { rows: first..rows.min(first + strip), ..*queries });
            let each = (keys + ROW_KEYS) as f64 * per_key + fixed;
            self.samples.push((before, each));
            before += each * self.step as f64;
        }
        Ok(())
    }

    /// `rows` must not be empty.
    pub fn of(&self, rows: Range<usize>) -> f64 {
        let up_to = |end: usize| {
            let index = end.saturating_sub(1) / self.step;
            let (before, each) = self.samples[index];
            before + each * (end - index * self.step) as f64
        };
        up_to(rows.end) - up_to(rows.start)
    }

    /// About the most rows before `end` that cost no more than `budget`: at least one, and at most `most`.
    pub fn rows_within(&self, end: usize, budget: f64, most: usize) -> usize {
        let mut rows = most.min(end);
        loop {
            let fitting = nearest(rows as f64 * budget / self.of(end - rows..end));
            if fitting >= rows || rows == 1 {
                return rows;
            }
            rows = fitting.max(1);
        }
    }
}
