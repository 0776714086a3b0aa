//! The threads of one call: how many, and whose.

use std::mem::MaybeUninit;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Instant;

use super::interrupt::Interrupt;
use super::queue::Queue;
use super::region::Region;
use super::sync::MOST_THREADS;
use super::{Executor, Scratch, TaskBody, Tasks, Trace, pool};
use crate::base::{Result, collected, ensure, error, filled, reserve};

/// Starting and joining a thread that spins costs about a microsecond, in which a core does a quarter of these multiply-adds.
const WORK_PER_THREAD: f64 = 200_000.0;
/// Less work than this ends well within a poll interval on any CPU, so the clock is not read.
const WORK_WORTH_POLLING: f64 = 2e7;
/// Filling a byte of fresh memory takes as long as this many multiply-adds.
const FILLING_WORK: f64 = 8.0;

fn thread_cap() -> Result<usize> {
    static CAP: OnceLock<Result<usize>> = OnceLock::new();
    let read = || match std::env::var_os("EAVES_NUM_THREADS").filter(|text| !text.is_empty()) {
        None => Ok(MOST_THREADS),
        Some(text) => match text.to_str().and_then(|text| text.trim().parse::<usize>().ok()) {
            Some(cap @ 1..) => Ok(cap.min(MOST_THREADS)),
            _ => Err(error!(Value, "EAVES_NUM_THREADS is {text:?}, but must be a positive integer")),
        },
    };
    CAP.get_or_init(read).clone()
}

/// The size of eaves's own pool: the cores that affinity and cgroup quota allow, capped by
/// `EAVES_NUM_THREADS`. The variable is read once.
pub fn default_threads() -> Result<usize> {
    Ok(pool::available_threads().min(thread_cap()?))
}

/// How many threads this many multiply-adds can keep busy.
pub(crate) fn threads_worth_waking(work: f64) -> usize {
    ((work / WORK_PER_THREAD) as usize).max(1)
}

/// What the caller asks of threads. [`Options`](crate::Options) documents each field.
#[derive(Clone, Copy, Default)]
pub(crate) struct Threading<'a> {
    pub threads: Option<usize>,
    pub executor: Option<&'a dyn Executor>,
    pub interrupt: Option<&'a (dyn Fn() -> bool + Sync)>,
    pub trace: Option<&'a Trace>,
}

/// The threads of one call, and how they are to behave.
#[derive(Clone, Copy)]
pub(crate) struct Team<'a> {
    pub threads: usize,
    executor: Option<&'a dyn Executor>,
    flush_denormals: bool,
    trace: Option<&'a Trace>,
    interrupt: Option<Interrupt<'a>>,
}

impl<'a> Team<'a> {
    pub fn new(asked: Threading<'a>, flush_denormals: bool) -> Result<Self> {
        ensure!(asked.threads != Some(0), Value, "threads is 0, but must be at least 1");
        let offered =
            asked.executor.map_or_else(pool::available_threads, |executor| executor.threads().max(1));
        let threads = asked.threads.unwrap_or(offered).min(thread_cap()?);
        let executor = asked.executor.filter(|_| threads <= offered);
        Ok(Self {
            threads,
            executor,
            flush_denormals,
            trace: asked.trace,
            interrupt: asked.interrupt.map(Interrupt),
        })
    }

    /// The part of the team that is worth waking for this many multiply-adds.
    pub fn sized_for(self, work: f64) -> Self {
        let threads = self.threads.min(threads_worth_waking(work));
        Self { threads, interrupt: self.interrupt.filter(|_| work > WORK_WORTH_POLLING), ..self }
    }

    /// No more than this many threads, and at least the calling one.
    pub fn at_most(self, threads: usize) -> Self {
        Self { threads: self.threads.min(threads).max(1), ..self }
    }

    /// Runs steps until one returns false, and polls between them as [`run`](Self::run) does between tasks.
    pub fn repeat(&self, step: &mut dyn FnMut() -> Result<bool>) -> Result<()> {
        let mut due = self.next_due();
        while step()? {
            if let Some(interrupt) = self.interrupt.filter(|_| Some(Instant::now()) > due) {
                interrupt.poll()?;
                due = self.next_due();
            }
        }
        Ok(())
    }

    fn next_due(&self) -> Option<Instant> {
        self.interrupt.map(|_| Interrupt::next_due())
    }

    /// [`run`](Self::run) for tasks that cost about the same.
    pub fn for_each(&self, count: usize, task: &TaskBody<'_>) -> Result<()> {
        self.run(Tasks::Even(count), task)
    }

    /// Gives each of `parts` to one task.
    pub fn share_out<P: Send>(
        &self,
        parts: impl Iterator<Item = P>,
        task: &(dyn Fn(usize, &mut P, &mut Scratch) -> Result<()> + Sync),
    ) -> Result<()> {
        let parts = collected(parts.map(|part| Ok(Mutex::new(part))))?;
        self.for_each(parts.len(), &|index, scratch| {
            task(index, &mut parts[index].lock().unwrap_or_else(PoisonError::into_inner), scratch)
        })
    }

    /// Copies of a value that many threads have written, so that their pages are faulted in at once and lie on all NUMA nodes.
    pub fn filled<T: Copy + Send + Sync>(&self, len: usize, value: T) -> Result<Vec<T>> {
        let team = self.sized_for(len as f64 * size_of::<T>() as f64 * FILLING_WORK);
        if team.threads == 1 {
            return filled(len, value);
        }
        let mut copies = Vec::new();
        reserve(&mut copies, len)?;
        let parts = copies.spare_capacity_mut()[..len].chunks_mut(len.div_ceil(4 * team.threads));
        team.share_out(parts, &|_, part, _| {
            part.fill(MaybeUninit::new(value));
            Ok(())
        })?;
        // SAFETY: every task has run, or there would have been an error.
        unsafe { copies.set_len(len) };
        Ok(copies)
    }

    /// Runs each task once, in the call's floating-point state. The first error or panic ends the run, and comes out
    /// on the calling thread.
    #[inline(never)]
    pub fn run(&self, tasks: Tasks<'_>, task: &TaskBody<'_>) -> Result<()> {
        let workers = self.at_most(tasks.count()).threads;
        if let Some(trace) = self.trace {
            return trace.run(tasks, workers, self.flush_denormals, task);
        }
        let region = Region::new(Queue::new(tasks, workers)?, task, self.flush_denormals, self.interrupt);
        while !region.is_over() {
            let due = self.next_due();
            let region = &region;
            let work = move |worker| region.work(worker, due);
            match (workers, self.executor) {
                (1, _) => work(0),
                (_, Some(executor)) => executor.run(workers, &work),
                (_, None) => pool::run(workers, &work),
            }
            match self.interrupt {
                _ if region.is_over() => break,
                Some(interrupt) if Some(Instant::now()) > due => interrupt.poll()?,
                // The host's executor ran nothing.
                _ => work(0),
            }
        }
        region.outcome()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::thread;
    use std::time::Duration;

    use super::*;
    use crate::base::ErrorKind;

    /// Stands for a host whose threads must not unwind.
    struct Host;

    impl Executor for Host {
        fn threads(&self) -> usize {
            2
        }

        fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
            thread::scope(|scope| {
                let threads: Vec<_> = (0..workers).map(|index| scope.spawn(move || work(index))).collect();
                assert!(threads.into_iter().all(|thread| thread.join().is_ok()), "a worker unwound");
            });
        }
    }

    /// Runs worker 0 on the calling thread, as OpenMP does.
    struct Pair;

    impl Executor for Pair {
        fn threads(&self) -> usize {
            2
        }

        fn run(&self, _: usize, work: &(dyn Fn(usize) + Sync)) {
            thread::scope(|scope| {
                scope.spawn(|| work(1));
                work(0);
            });
        }
    }

    #[test]
    fn the_other_threads_go_on_while_the_caller_polls() {
        let (ended, caller) = (AtomicUsize::new(0), thread::current().id());
        let waits_for_others = || {
            let (before, start) = (ended.load(Relaxed), Instant::now());
            while ended.load(Relaxed) < before + 3 {
                assert!(thread::current().id() == caller && start.elapsed().as_secs() < 60);
                thread::yield_now();
            }
            true
        };
        let threading =
            Threading { executor: Some(&Pair), interrupt: Some(&waits_for_others), ..Threading::default() };
        let team = Team { threads: 2, ..Team::new(threading, true).unwrap() };
        let outcome = team.for_each(1_000_000, &|_, _| {
            thread::sleep(Duration::from_millis(1));
            ended.fetch_add(1, Relaxed);
            Ok(())
        });
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Interrupted);
    }

    #[test]
    fn a_panic_in_a_task_comes_out_on_the_calling_thread() {
        for executor in [None, Some(&Host as &dyn Executor)] {
            let team = Team { threads: 2, executor, flush_denormals: true, trace: None, interrupt: None };
            let task = |index, _: &mut Scratch| if index == 3 { panic!("in a task") } else { Ok(()) };
            let panic = catch_unwind(AssertUnwindSafe(|| team.for_each(8, &task))).unwrap_err();
            assert_eq!(panic.downcast_ref(), Some(&"in a task"));
            team.for_each(3, &task).unwrap();
        }
    }
}
