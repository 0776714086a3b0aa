//! The tasks of a forward call, in a run for each thread.

use std::ops::Range;

use smallvec::SmallVec;

use super::cost::FETCH_ROWS;
use super::method::Method;
use crate::base::{Result, reserve};
use crate::mask::Queries;

/// A run with this many times the average work holds the call up.
const LUMPY: f64 = 1.08;
/// What sorting costs for each task, in multiply-adds.
const SORTING_WORK: f64 = 5000.0;
/// How many lighter tasks a run's last one may go before. Earlier ones keep their order, since neighbours share keys.
const LIGHT_END: usize = 3;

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
    pub(super) work: f64,
}

impl Task {
    /// Its work counts on a large block, among whose rows the fetching of keys is spread thin.
    fn work_with_fetch(&self) -> f64 {
        self.work * (1.0 + FETCH_ROWS as f64 / self.queries.rows.len() as f64)
    }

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
    /// Ends the last run. Where blocks of rows are too coarse to fill the runs evenly, threads share one, heaviest first.
    pub(super) fn end_runs(&mut self) {
        self.runs.push(self.tasks.len());
        if self.runs.len() == 1 {
            return;
        }
        if self.is_lumpy() {
            self.tasks.sort_unstable_by(|a, b| b.work_with_fetch().total_cmp(&a.work_with_fetch()));
            self.runs.drain(..self.runs.len() - 1);
            return;
        }
        // A run's last block takes what is left of its share. A slow core must not begin that while others are ending.
        let mut start = 0;
        for &end in &self.runs {
            let run = &mut self.tasks[std::mem::replace(&mut start, end)..end];
            for at in (1..run.len()).rev().take(LIGHT_END) {
                if run[at].method.decodes() || run[at].work <= run[at - 1].work {
                    break;
                }
                run.swap(at - 1, at);
            }
        }
    }

    /// Repeats all tasks, runs and joins until there are this many copies, each for the heads `step` further on.
    pub(super) fn copy(&mut self, copies: usize, step: usize, heads: usize) -> Result<()> {
        let [tasks, runs, joins] = [self.tasks.len(), self.runs.len(), self.joins.len()];
        reserve(&mut self.tasks, (copies - 1).saturating_mul(tasks))?;
        reserve(&mut self.joins, (copies - 1).saturating_mul(joins))?;
        for copy in 1..copies {
            let (items, further) = (copy * step / heads, copy * step % heads);
            let moved = |branch: &mut Option<Branch>| {
                branch.iter_mut().for_each(|branch| branch.join += copy * joins)
            };
            self.tasks.extend_from_within(..tasks);
            for task in &mut self.tasks[copy * tasks..] {
                let head = task.queries.first_head + further;
                task.item += items + usize::from(head >= heads);
                task.queries.first_head = if head >= heads { head - heads } else { head };
                moved(&mut task.branch);
            }
            self.joins.extend_from_within(..joins);
            self.joins[copy * joins..].iter_mut().for_each(moved);
            (0..runs).for_each(|run| self.runs.push(self.runs[run] + copy * tasks));
        }
        Ok(())
    }

    fn is_lumpy(&self) -> bool {
        let (mut start, mut total, mut heaviest) = (0, 0.0, 0.0_f64);
        for &end in &self.runs {
            let run = &self.tasks[std::mem::replace(&mut start, end)..end];
            let work = run.iter().map(Task::work_with_fetch).sum();
            total += work;
            if run.iter().any(|task| !task.method.decodes()) {
                heaviest = heaviest.max(work);
            }
        }
        heaviest > LUMPY * total / self.runs.len() as f64 + self.tasks.len() as f64 * SORTING_WORK
    }

    /// Whether no other task has earlier keys of the same rows.
    pub fn has_first_keys(&self, task: &Task) -> bool {
        std::iter::successors(task.branch, |branch| self.joins[branch.join]).all(|branch| branch.is_first)
    }
}
