//! Cutting a forward call into tasks.
//!
//! A unit is one item's group of heads that share keys and values. A task is a block of a unit's rows
//! against the keys that they reach or, where units are too few to go round, all its rows against a run of chunks of keys.
//! Neither cut changes a bit of the result, so both may follow the thread count.

#[cfg(test)]
mod balance;
mod explain;
mod method;
mod rounds;

use std::ops::Range;

pub use explain::{Plan, Step, explain};
pub(crate) use method::{Kernel, Method};
pub(crate) use rounds::{Block, Rounds, Sharing};

use crate::exec::{Team, reserve};
use crate::micro::STRIP;
use crate::problem::{Item, Problem};
use crate::visibility::{Queries, cut};
use crate::{Compute, Result};

/// The most strips in a block. More would spread the cost of fetching keys no further to speak of.
pub(crate) const BLOCK_STRIPS: usize = 24;
/// Elements of a block's queries and sums, which should stay within a quarter of a megabyte of L2.
const BLOCK_ELEMENTS: usize = 1 << 16;
/// What a unit costs however small it is, in multiply-adds.
const UNIT_WORK: f64 = 15_000.0;
/// Multiply-adds below which a finer cut costs more than its better balance gains.
const SMALL_TASK_WORK: usize = 1 << 18;
/// The least L2 that a core of today has.
const L2_BYTES: usize = 1 << 19;
/// Multiply-adds in one task, so that an interrupt is seen soon.
const TASK_WORK: usize = 1 << 32;
/// However narrow the heads, a score costs about this many multiply-adds.
const SOFTMAX_WORK: usize = 64;
/// Fetching a key from memory takes as long as multiplying it with this many rows.
const FETCH_ROWS: usize = 8;
/// How many of the last units for each thread are split by keys, so that the threads end together.
const SPLIT_UNITS: usize = 2;
/// For each thread, a bound on the partial results that wait to be folded.
const SPLIT_ELEMENTS: usize = 1 << 20;
/// With more strips than this for each thread, one strip more or less hardly matters.
const FEW_TURNS: usize = 4;

pub(crate) struct Task {
    pub item: usize,
    pub queries: Queries,
    pub keys: Range<usize>,
    pub method: Method,
    pub split: Option<Split>,
}

impl Task {
    pub fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        cut(self.keys.clone(), self.method.chunk)
    }
}

/// Where a task that has only some of a unit's keys leaves the result of each chunk.
#[derive(Clone)]
pub(crate) struct Split {
    /// The slots of all the unit's chunks, in order.
    pub slots: Range<usize>,
    pub first_own: usize,
}

/// The tasks of a call, and who runs them.
pub(crate) struct Schedule<'a> {
    pub tasks: Vec<Task>,
    /// Tasks that would keep an interrupt waiting. They follow the rest, one at a time and
    /// [`by_chunks`](Self::by_chunks), so that only one's partial results are ever held.
    pub long_tasks: Vec<Task>,
    pub team: Team<'a>,
    /// The chunks of all split units.
    pub slots: usize,
    /// Whether the arrays are too large to be in L2 already, where prefetching would only cost time.
    pub prefetches: bool,
}

/// The keys that structure leaves to any of these rows of an item.
fn reach(problem: &Problem<'_>, item: &Item, rows: Range<usize>) -> Range<usize> {
    let [first, last] = [rows.start, rows.end - 1].map(|row| problem.reach(item, row / problem.group));
    first.start..last.end
}

impl<'a> Schedule<'a> {
    /// Without long tasks, so `tasks` is the whole call.
    pub fn new(problem: &Problem<'a>) -> Result<Self> {
        Self::cut(problem, false)
    }

    /// With long tasks set apart, if the caller may interrupt.
    pub fn interruptible(problem: &Problem<'a>) -> Result<Self> {
        Self::cut(problem, true)
    }

    fn cut(problem: &Problem<'a>, sets_apart: bool) -> Result<Self> {
        let (groups, group, lanes, strip) =
            (problem.groups(), problem.group, problem.lanes(), problem.strip());
        let width = (problem.k.width + problem.v.width).max(lanes);
        // Scaling keys to integers costs more than a block's overflow from L2 does.
        let elements = BLOCK_ELEMENTS << usize::from(problem.options.compute == Compute::Int16);
        let largest = (elements / width).next_multiple_of(strip).clamp(strip, (BLOCK_STRIPS - 1) * strip);
        let task_pairs =
            (if problem.is_double() { TASK_WORK / 4 } else { TASK_WORK }) / width.max(SOFTMAX_WORK);
        // Room for the fewest tasks there can be, so that a batch too large to plan is refused before it is counted.
        let mut tasks = Vec::new();
        let alike = if problem.options.varlen.is_some() { 1 } else { problem.busy_items() };
        reserve(&mut tasks, alike * groups * (problem.q.rows() * group).div_ceil(largest + lanes))?;

        let items =
            || (0..problem.busy_items()).map(|index| problem.item(index)).filter(|item| item.queries > 0);
        let (mut units_left, mut rows_left, mut work, mut bytes) = (0, 0, 0.0, 0.0);
        for item in items() {
            let rows = item.queries * group;
            (units_left, rows_left) = (units_left + groups, rows_left + groups * rows);
            let keys = reach(problem, &item, 0..rows).len() as f64;
            work += groups as f64 * ((rows + FETCH_ROWS) as f64 * (keys + 1.0) * width as f64 + UNIT_WORK);
            bytes += groups as f64 * (rows as f64 + keys) * (width * problem.k.dtype.size()) as f64;
            bytes += problem.bias.as_ref().map_or(0.0, |bias| (rows * bias.dtype().size()) as f64 * keys);
        }
        let team = problem.team.sized_for(work);
        let threads = team.threads;
        // Blocks shrink towards the end, down to a strip, or to less where whole strips would not go round evenly.
        let share = rows_left.div_ceil(threads).max(1);
        let turns = share.div_ceil(strip);
        let least = if threads > 1 && turns <= FEW_TURNS {
            share.div_ceil(turns).next_multiple_of(lanes)
        } else {
            strip
        };
        let mut schedule = Self {
            tasks,
            long_tasks: Vec::new(),
            team,
            slots: 0,
            prefetches: bytes > (threads * L2_BYTES) as f64,
        };
        let mut split_room = SPLIT_ELEMENTS * threads;

        for item in items() {
            let (rows, method) = (item.queries * group, Method::choose(problem, &item));
            let keys = reach(problem, &item, 0..rows);
            let (chunks, _) = cut(keys.clone(), method.chunk).size_hint();
            let partials = chunks.saturating_mul(rows.min(largest) * (problem.v.width + 2));
            let worthwhile =
                (SMALL_TASK_WORK / (width * keys.len().max(1))).min(share).next_multiple_of(least);
            let has_few_rows = rows <= STRIP || turns == 1 && rows <= largest && chunks * least > rows;
            for first_head in (0..groups).map(|index| index * group) {
                let task = |rows, keys| Task {
                    item: item.index,
                    queries: Queries { first_head, group, rows },
                    keys,
                    method,
                    split: None,
                };

                let splits = threads > 1
                    && has_few_rows
                    && chunks > 1
                    && units_left <= SPLIT_UNITS * threads
                    && partials <= split_room;
                if splits {
                    split_room -= partials;
                    let (later, most) =
                        ((units_left - 1) * chunks, task_pairs / (rows + FETCH_ROWS) / method.chunk);
                    schedule.push_runs(&task(0..rows, keys.clone()), &|left| {
                        ((left + later) / (2 * threads)).min(most)
                    })?;
                    rows_left -= rows;
                } else {
                    // From the last rows to the first, which under a causal mask leaves the light ones for the end.
                    let mut end = rows;
                    while end > 0 {
                        let ahead = reach(problem, &item, end.saturating_sub(largest)..end);
                        let most = (task_pairs / ahead.len().max(1)).clamp(strip, largest);
                        let fair = if threads == 1 {
                            most
                        } else {
                            (rows_left / (2 * threads)).max(worthwhile).clamp(least, most)
                        };
                        let start = if method.kernel == Kernel::Decode {
                            0
                        } else {
                            block_start(end, fair, least, if least == strip { lanes } else { 0 })
                        };
                        let seen = reach(problem, &item, start..end);
                        let is_long = (end - start + FETCH_ROWS) * seen.len() > 2 * task_pairs;
                        let list = match is_long && sets_apart && team.is_interruptible() {
                            true => &mut schedule.long_tasks,
                            false => &mut schedule.tasks,
                        };
                        reserve(list, 1)?;
                        list.push(task(start..end, seen));
                        (rows_left, end) = (rows_left - (end - start), start);
                    }
                }

                units_left -= 1;
            }
        }
        Ok(schedule)
    }

    /// One of the long tasks, as a task for each of its chunks.
    pub fn by_chunks(&self, index: usize) -> Result<Self> {
        let mut part =
            Self { tasks: Vec::new(), long_tasks: Vec::new(), team: self.team, slots: 0, prefetches: true };
        part.push_runs(&self.long_tasks[index], &|_| 1)?;

        Ok(part)
    }

    /// Splits a task into runs of chunks, as long as `run` says for the chunks that are left. Within a
    /// run, keys are prefetched without a break.
    #[inline(never)]
    fn push_runs(&mut self, whole: &Task, run: &dyn Fn(usize) -> usize) -> Result<()> {
        let (chunk, mut keys) = (whole.method.chunk, whole.keys.clone());
        let slots = self.slots..self.slots + cut(keys.clone(), chunk).size_hint().0;
        while !keys.is_empty() {
            let left = slots.end - self.slots;
            let chunks = run(left).clamp(1, left);
            let end = keys.end.min((keys.start / chunk + chunks) * chunk);
            let split = Some(Split { slots: slots.clone(), first_own: self.slots });
            reserve(&mut self.tasks, 1)?;
            self.tasks.push(Task { queries: whole.queries.clone(), keys: keys.start..end, split, ..*whole });
            (keys.start, self.slots) = (end, self.slots + chunks);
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
