//! The threads of one call: how many, whose, and when they pause for an interrupt.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::{Executor, Scratch, Trace, pool, with_float_state};
use crate::base::{Result, ensure, error};

const MOST_THREADS: usize = 1024;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Waking a thread costs about a microsecond, in which a core does a quarter of these multiply-adds.
const WORK_PER_THREAD: f64 = 200_000.0;
/// Less work than this ends well within a poll interval on any CPU, so the clock is not read.
const WORK_WORTH_POLLING: f64 = 2e7;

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
    interrupt: Option<&'a (dyn Fn() -> bool + Sync)>,
}

impl<'a> Team<'a> {
    pub fn new(asked: Threading<'a>, flush_denormals: bool) -> Result<Self> {
        ensure!(asked.threads != Some(0), Value, "threads is 0, but must be at least 1");
        let offered =
            asked.executor.map_or_else(pool::available_threads, |executor| executor.threads().max(1));
        let threads = asked.threads.unwrap_or(offered).min(thread_cap()?);
        let executor = asked.executor.filter(|_| threads <= offered);
        Ok(Self { threads, executor, flush_denormals, trace: asked.trace, interrupt: asked.interrupt })
    }

    /// The part of the team that is worth waking for this many multiply-adds.
    pub fn sized_for(self, work: f64) -> Self {
        let threads = self.threads.min(threads_worth_waking(work));
        Self { threads, interrupt: self.interrupt.filter(|_| work > WORK_WORTH_POLLING), ..self }
    }

    /// The calling thread by itself.
    pub fn alone(self) -> Self {
        Self { threads: 1, ..self }
    }

    pub fn is_interruptible(&self) -> bool {
        self.interrupt.is_some()
    }

    /// Runs steps one after another, and polls between them as [`for_each`](Self::for_each) does between tasks.
    pub fn sequentially(&self, steps: usize, step: &dyn Fn(usize) -> Result<()>) -> Result<()> {
        let mut pause = self.next_pause();
        for index in 0..steps {
            step(index)?;
            if pause.is_some_and(|pause| Instant::now() > pause) {
                self.poll()?;
                pause = self.next_pause();
            }
        }
        Ok(())
    }

    fn next_pause(&self) -> Option<Instant> {
        self.interrupt.map(|_| Instant::now() + POLL_INTERVAL)
    }

    /// Asks the caller whether to go on.
    fn poll(&self) -> Result<()> {
        ensure!(
            !self.interrupt.is_some_and(|should_stop| should_stop()),
            Interrupted,
            "the call was interrupted"
        );
        Ok(())
    }

    /// Runs each task once, starting them in order, in the call's floating-point state. The first error or
    /// panic ends the run, and comes out on the calling thread: a host's threads may be unable to unwind.
    pub fn for_each(
        &self,
        tasks: usize,
        task: &(dyn Fn(usize, &mut Scratch) -> Result<()> + Sync),
    ) -> Result<()> {
        if let Some(trace) = self.trace {
            return trace.run(tasks, self.threads.min(tasks), self.flush_denormals, task);
        }
        let next = AtomicUsize::new(0);
        let failure = Mutex::new(None);
        while next.load(Relaxed) < tasks {
            let pause = self.next_pause();
            let worker = |_| {
                let mut scratch = Scratch::borrow();
                with_float_state(self.flush_denormals, &mut || {
                    while let Some(index) = Some(next.fetch_add(1, Relaxed)).filter(|&index| index < tasks) {
                        let outcome = catch_unwind(AssertUnwindSafe(|| task(index, &mut scratch)));
                        if !matches!(outcome, Ok(Ok(()))) {
                            failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(outcome);
                            next.store(tasks, Relaxed);
                        }
                        if pause.is_some_and(|pause| Instant::now() > pause) {
                            break;
                        }
                    }
                });
            };
            let before = next.load(Relaxed);
            match (self.threads.min(tasks - before), self.executor) {
                (1, _) => {}
                (workers, Some(executor)) => executor.run(workers, &worker),
                (workers, None) => pool::run(workers, &worker),
            }
            // One thread was enough, or the host's executor ran nothing.
            if next.load(Relaxed) == before {
                worker(0);
            }
            if next.load(Relaxed) < tasks {
                self.poll()?;
            }
        }
        let failure = failure.into_inner().unwrap_or_else(PoisonError::into_inner);
        failure.map_or(Ok(()), |outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stands for a host whose threads must not unwind.
    struct Host;

    impl Executor for Host {
        fn threads(&self) -> usize {
            2
        }

        fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
            std::thread::scope(|scope| {
                let threads: Vec<_> = (0..workers).map(|index| scope.spawn(move || work(index))).collect();
                assert!(threads.into_iter().all(|thread| thread.join().is_ok()), "a worker unwound");
            });
        }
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
