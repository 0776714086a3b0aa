//! Which worker takes which task.
//!
//! Each worker has a range of tasks, so it writes a cache line that no other does, and meets the same keys as in the call
//! before. Once its own are gone it steals from the others, its neighbours first. That is what keeps a slow or late core
//! from holding up the call. Owner and thief both take a range's next task, since planners put the largest first.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use smallvec::SmallVec;

use super::sync::AtomicUsize;
use crate::base::{Result, collected, out_of_memory};

/// Two cursors share a cache line, since a small call loses more by fetching a second than by sharing one. More lie this
/// many bytes apart.
const APART_BYTES: usize = 128;

/// The earlier tasks that must end before one starts. An index past the last task names none.
pub(crate) type After = [usize; 2];

/// A region's tasks, which are numbered from zero.
#[derive(Clone, Copy)]
pub(crate) enum Tasks<'a> {
    /// This many, which cost about the same.
    Even(usize),
    /// Runs that cost about the same, by where each ends. There need not be one for each worker.
    Runs(&'a [usize]),
    /// Tasks that depend on others. They are dealt out in turn, so that all workers start near the first.
    Dependent(&'a [After]),
}

impl Tasks<'_> {
    pub fn count(self) -> usize {
        match self {
            Self::Even(count) => count,
            Self::Runs(ends) => ends.last().copied().unwrap_or(0),
            Self::Dependent(after) => after.len(),
        }
    }

    /// The ranges for this many workers, and the step from one task of a range to the next.
    pub(super) fn ranges(self, workers: usize) -> (impl ExactSizeIterator<Item = Range<usize>>, usize) {
        let (each, more) = (self.count() / workers, self.count() % workers);
        let range = move |index: usize| match self {
            Self::Even(_) => index * each + index.min(more)..(index + 1) * each + (index + 1).min(more),
            Self::Runs(ends) => index.checked_sub(1).map_or(0, |before| ends[before])..ends[index],
            Self::Dependent(after) => index..after.len(),
        };
        match self {
            Self::Even(_) => ((0..workers).map(range), 1),
            Self::Runs(ends) => ((0..ends.len()).map(range), 1),
            Self::Dependent(_) => ((0..workers).map(range), workers),
        }
    }
}

/// What a worker is to do.
pub(crate) enum Next {
    Run(usize),
    /// Tasks are left, but they depend on some that other workers are running.
    Wait,
    Leave,
}

pub(crate) struct Queue<'a> {
    /// Every `spacing`th is in use.
    cursors: SmallVec<[Cursor; 2]>,
    spacing: usize,
    step: usize,
    workers: usize,
    after: &'a [After],
    /// Not zero once a task has ended. Empty unless tasks depend on others.
    ended: Vec<AtomicUsize>,
}

struct Cursor {
    next: AtomicUsize,
    end: usize,
}

impl<'a> Queue<'a> {
    /// There must be a worker.
    #[inline]
    pub fn new(tasks: Tasks<'a>, workers: usize) -> Result<Self> {
        let ((ranges, step), mut cursors) = (tasks.ranges(workers), SmallVec::new());
        let spacing = if ranges.len() <= 2 { 1 } else { APART_BYTES / size_of::<Cursor>() };
        cursors.try_reserve(ranges.len() * spacing).map_err(|_| out_of_memory(ranges.len() * APART_BYTES))?;
        for Range { start, end } in ranges {
            (0..spacing).for_each(|_| cursors.push(Cursor { next: AtomicUsize::new(start), end }));
        }
        let after = if let Tasks::Dependent(after) = tasks { after } else { &[] };
        let ended = collected(after.iter().map(|_| Ok(AtomicUsize::new(0))))?;
        Ok(Self { cursors, spacing, step, workers, after, ended })
    }

    /// A task is taken only once it can start. The first of those that are left heads its range, and depends only on tasks
    /// that have been taken. So no worker waits for one that has yet to come, and a single worker runs them all.
    pub fn take(&self, worker: usize) -> Next {
        let ranges = self.cursors.len() >> self.spacing.trailing_zeros();
        let own = if ranges == self.workers && worker < ranges {
            worker
        } else {
            worker % self.workers * ranges / self.workers
        };
        let (before, from_own) = self.cursors.split_at(own * self.spacing);
        // Adding at once fetches the cache line only once.
        if let ([Cursor { next, end }, ..], []) = (from_own, self.after) {
            let task = next.fetch_add(1, Relaxed);
            if task < *end {
                return Next::Run(task);
            }
        }
        let mut otherwise = Next::Leave;
        for Cursor { next, end } in
            from_own.iter().step_by(self.spacing).chain(before.iter().step_by(self.spacing))
        {
            let advance = |task: usize| (task < *end && self.can_start(task)).then_some(task + self.step);
            match next.fetch_update(Relaxed, Relaxed, advance) {
                Ok(task) => return Next::Run(task),
                Err(task) if task < *end => otherwise = Next::Wait,
                Err(_) => {}
            }
        }
        otherwise
    }

    fn can_start(&self, task: usize) -> bool {
        let has_ended =
            |&earlier: &usize| self.ended.get(earlier).is_none_or(|ended| ended.load(Acquire) != 0);
        self.after.get(task).is_none_or(|after| after.iter().all(has_ended))
    }

    /// Lets the tasks start that depend on this one, and shows them what it wrote.
    pub fn end(&self, task: usize) {
        if let Some(ended) = self.ended.get(task) {
            ended.store(1, Release);
        }
    }

    /// Whether all tasks have been taken.
    pub fn is_empty(&self) -> bool {
        self.cursors.iter().step_by(self.spacing).all(|Cursor { next, end }| next.load(Relaxed) >= *end)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// Each task that a worker takes, until there is none that it can start.
    fn taken(queue: &Queue<'_>, worker: usize, most: usize) -> Vec<usize> {
        let take = || if let Next::Run(task) = queue.take(worker) { Some(task) } else { None };
        std::iter::from_fn(take).take(most).collect()
    }

    #[test]
    fn a_worker_takes_its_own_range_and_then_its_neighbours() {
        let queue = Queue::new(Tasks::Even(8), 3).unwrap();
        assert_eq!(taken(&queue, 2, 1), [6]);
        assert_eq!(taken(&queue, 1, 5), [3, 4, 5, 7, 0]);
        assert!(!queue.is_empty());
        assert_eq!(taken(&queue, 0, 9), [1, 2]);
        assert!(queue.is_empty() && matches!(queue.take(2), Next::Leave));
    }

    #[test]
    fn runs_that_were_planned_for_other_workers_are_spread_over_these() {
        for (workers, firsts) in [(2, vec![0, 5]), (4, vec![0, 1, 5, 7]), (5, vec![0, 1, 2, 5, 7])] {
            let queue = Queue::new(Tasks::Runs(&[1, 5, 7, 9]), workers).unwrap();
            assert_eq!((0..workers).flat_map(|worker| taken(&queue, worker, 1)).collect::<Vec<_>>(), firsts);
        }
    }

    #[test]
    fn a_task_waits_for_those_that_it_names_and_no_others() {
        const NONE: usize = usize::MAX;
        let queue = Queue::new(Tasks::Dependent(&[[NONE; 2], [NONE; 2], [0, 1], [1, NONE]]), 2).unwrap();
        assert_eq!(taken(&queue, 0, 9), [0, 1]);
        assert!(matches!(queue.take(0), Next::Wait));
        queue.end(1);
        assert_eq!(taken(&queue, 0, 9), [3]);
        queue.end(0);
        assert_eq!(taken(&queue, 1, 9), [2]);
    }
}
