//! Cutting a forward call into tasks.
//!
//! A unit is one item's group of heads that share keys and values. A task is a block of a unit's rows
//! against all its keys or, where units are too few to go round, all its rows against one chunk of keys.
//! Neither cut changes a bit of the result, so both may follow the thread count.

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
/// Fetching a key from memory takes as long as multiplying it with this many rows.
const FETCH_ROWS: usize = 8;
/// How many of the last units for each thread are split by keys, so that the threads end together.
const SPLIT_UNITS: usize = 2;
/// A bound on the partial results that wait to be folded.
const SPLIT_ELEMENTS: usize = 1 << 21;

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
    pub team: Team<'a>,
    /// How many of the last tasks may be chunks of split units.
    pub split_tasks: usize,
}

/// The keys that structure leaves to any of an item's queries.
fn reach(problem: &Problem<'_>, item: &Item) -> Range<usize> {
    problem.reach(item, 0).start..problem.reach(item, item.queries.saturating_sub(1)).end
}

impl<'a> Schedule<'a> {
    pub fn new(problem: &Problem<'a>) -> Result<Self> {
        let (groups, group, lanes, strip) =
            (problem.groups(), problem.group, problem.lanes(), problem.strip());
        let width = (problem.k.width + problem.v.width).max(lanes);
        let items = || {
            (0..if groups == 0 { 0 } else { problem.items() })
                .map(|index| problem.item(index))
                .filter(|item| item.queries > 0)
        };
        let (mut units_left, mut rows_left, mut work) = (0, 0, 0.0);
        for item in items() {
            let rows = item.queries * group;
            (units_left, rows_left) = (units_left + groups, rows_left + groups * rows);
            work += (groups * (rows + FETCH_ROWS)) as f64
                * (reach(problem, &item).len() + 1) as f64
                * width as f64;
        }
        let team = problem.team.sized_for(work);
        let threads = team.threads;
        // Blocks shrink towards the end, down to a strip, or to less if threads would stand idle.
        let least = rows_left.div_ceil(threads).next_multiple_of(lanes).min(strip);
        let mut schedule = Self { tasks: Vec::new(), team, split_tasks: 0 };
        let mut split_room = SPLIT_ELEMENTS;

        for item in items() {
            let (rows, keys, method) =
                (item.queries * group, reach(problem, &item), Method::choose(problem, &item));
            let most = (BLOCK_ELEMENTS / width)
                .min(TASK_WORK / width / keys.len().max(1))
                .clamp(strip, BLOCK_STRIPS * strip);
            let chunks = cut(keys.clone(), method.chunk);
            let (chunk_count, _) = chunks.size_hint();
            let partials = chunk_count.saturating_mul(rows.min(STRIP) * (problem.v.width + 2));
            for first_head in (0..groups).map(|index| index * group) {
                let task = |rows, keys, siblings| Task {
                    item: item.index,
                    queries: Queries { first_head, group, rows },
                    keys,
                    method,
                    siblings,
                };
                let before = schedule.tasks.len();
                let splits = threads > 1
                    && rows <= STRIP
                    && chunk_count > 1
                    && units_left <= SPLIT_UNITS * threads
                    && partials <= split_room;
                if splits {
                    split_room -= partials;
                    reserve(&mut schedule.tasks, chunk_count)?;
                    schedule.tasks.extend(
                        chunks
                            .clone()
                            .enumerate()
                            .map(|(index, keys)| task(0..rows, keys, Some((index, chunk_count - index)))),
                    );
                    rows_left -= rows;
                } else {
                    // From the last rows to the first, which under a causal mask leaves the light ones for the end.
                    let mut end = rows;
                    while end > 0 {
                        let fair =
                            if threads == 1 { most } else { (rows_left / (2 * threads)).clamp(least, most) };
                        let start =
                            if method.kernel == Kernel::Decode { 0 } else { block_start(end, fair, least) };
                        reserve(&mut schedule.tasks, 1)?;
                        schedule.tasks.push(task(start..end, keys.clone(), None));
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
}

/// Where the last of several even blocks of at most `most` rows starts: at a multiple of `step`.
fn block_start(end: usize, most: usize, step: usize) -> usize {
    let steps = end.div_ceil(step);
    let blocks = steps.div_ceil(most / step);
    (steps - steps.div_ceil(blocks)) * step
}
