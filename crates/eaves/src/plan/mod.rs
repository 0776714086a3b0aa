//! Cutting a forward call into tasks.
//!
//! A unit is one item's group of heads that share keys and values. A task is a block of a unit's rows
//! against the keys that they reach or, where units are too few to go round, all its rows against one chunk of keys.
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

use crate::Result;
use crate::exec::{Team, reserve};
use crate::micro::STRIP;
use crate::problem::{Item, Problem};
use crate::visibility::{Queries, cut};

/// The most strips in a block. More would spread the cost of fetching keys no further to speak of.
pub(crate) const BLOCK_STRIPS: usize = 16;
/// Elements of a block's queries and sums, which should stay within a quarter of a megabyte of L2.
const BLOCK_ELEMENTS: usize = 1 << 16;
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
    /// For one chunk of a split unit: all the unit's tasks, as distances back and forward from this one.
    pub siblings: Option<(usize, usize)>,
}

/// The tasks of a call, and who runs them.
pub(crate) struct Schedule<'a> {
    pub tasks: Vec<Task>,
    /// Tasks that would keep an interrupt waiting. They follow the rest, one at a time and
    /// [`by_chunks`](Self::by_chunks), so that only one's partial results are ever held.
    pub long_tasks: Vec<Task>,
    pub team: Team<'a>,
    /// How many of the last tasks may be chunks of split units.
    pub split_tasks: usize,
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
        let largest = (BLOCK_ELEMENTS / width).clamp(strip, BLOCK_STRIPS * strip);
        let task_pairs =
            (if problem.is_double() { TASK_WORK / 4 } else { TASK_WORK }) / width.max(SOFTMAX_WORK);
        // Room for the fewest tasks there can be, so that a batch too large to plan is refused before it is counted.
        let mut tasks = Vec::new();
        let alike = if problem.options.varlen.is_some() { 1 } else { problem.busy_items() };
        reserve(&mut tasks, alike * groups * (problem.q.rows() * group).div_ceil(largest))?;

        let items =
            || (0..problem.busy_items()).map(|index| problem.item(index)).filter(|item| item.queries > 0);
        let (mut units_left, mut rows_left, mut work) = (0, 0, 0.0);
        for item in items() {
            let rows = item.queries * group;
            (units_left, rows_left) = (units_left + groups, rows_left + groups * rows);
            work += (groups * (rows + FETCH_ROWS)) as f64
                * (reach(problem, &item, 0..rows).len() + 1) as f64
                * width as f64;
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
        let mut schedule = Self { tasks, long_tasks: Vec::new(), team, split_tasks: 0 };
        let mut split_room = SPLIT_ELEMENTS * threads;

        for item in items() {
            let (rows, method) = (item.queries * group, Method::choose(problem, &item));
            let keys = reach(problem, &item, 0..rows);
            let (chunks, _) = cut(keys.clone(), method.chunk).size_hint();
            let partials = chunks.saturating_mul(rows.min(largest) * (problem.v.width + 2));
            let has_few_rows = rows <= STRIP || turns == 1 && rows <= largest && chunks * least > rows;
            for first_head in (0..groups).map(|index| index * group) {
                let task = |rows, keys| Task {
                    item: item.index,
                    queries: Queries { first_head, group, rows },
                    keys,
                    method,
                    siblings: None,
                };
                let before = schedule.tasks.len();
                let splits = threads > 1
                    && has_few_rows
                    && chunks > 1
                    && units_left <= SPLIT_UNITS * threads
                    && partials <= split_room;
                if splits {
                    split_room -= partials;
                    schedule.push_chunks(&task(0..rows, keys.clone()))?;
                    rows_left -= rows;
                } else {
                    // From the last rows to the first, which under a causal mask leaves the light ones for the end.
                    let mut end = rows;
                    while end > 0 {
                        let ahead = reach(problem, &item, end.saturating_sub(largest)..end);
                        let most = (task_pairs / ahead.len().max(1)).clamp(strip, largest);
                        let fair =
                            if threads == 1 { most } else { (rows_left / (2 * threads)).clamp(least, most) };
                        let start =
                            if method.kernel == Kernel::Decode { 0 } else { block_start(end, fair, least) };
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
                if splits || schedule.split_tasks > 0 {
                    schedule.split_tasks += schedule.tasks.len() - before;
                }
                units_left -= 1;
            }
        }
        Ok(schedule)
    }

    /// One of the long tasks, as a task for each of its chunks.
    pub fn by_chunks(&self, index: usize) -> Result<Self> {
        let mut part = Self { tasks: Vec::new(), long_tasks: Vec::new(), team: self.team, split_tasks: 0 };
        part.push_chunks(&self.long_tasks[index])?;
        part.split_tasks = part.tasks.len();
        Ok(part)
    }

    #[inline(never)]
    fn push_chunks(&mut self, whole: &Task) -> Result<()> {
        let chunks = cut(whole.keys.clone(), whole.method.chunk);
        let (count, _) = chunks.size_hint();
        reserve(&mut self.tasks, count)?;
        self.tasks.extend(chunks.enumerate().map(|(index, keys)| Task {
            queries: whole.queries.clone(),
            keys,
            siblings: Some((index, count - index)),
            ..*whole
        }));
        Ok(())
    }
}

/// Where the last of several even blocks of at most `most` rows starts: at a multiple of `step`.
fn block_start(end: usize, most: usize, step: usize) -> usize {
    let steps = end.div_ceil(step);
    let blocks = steps.div_ceil(most / step);
    (steps - steps.div_ceil(blocks)) * step
}
