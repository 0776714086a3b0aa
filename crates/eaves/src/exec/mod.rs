//! Running tasks on threads. Nothing here knows of attention.

mod float_state;
mod pool;
mod scratch;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub(crate) use float_state::with_float_state;
pub(crate) use scratch::{Line, Scratch, check_room, collected, filled, out_of_memory, reserve};

use crate::error::{ensure, error};
use crate::{Error, Options, Result};

/// A host's thread pool. eaves's tasks never wait for each other, so any schedule works.
pub trait Executor: Sync {
    /// How many workers can run at once.
    fn threads(&self) -> usize;

    /// Calls `work(i)` for each `i` in `0..workers`, on any threads, at once or one after another, and
    /// returns when all have ended.
    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync));
}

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

/// The threads of one call, and how they are to behave.
#[derive(Clone, Copy)]
pub(crate) struct Team<'a> {
    pub threads: usize,
    executor: Option<&'a dyn Executor>,
    flush_denormals: bool,
    interrupt: Option<&'a (dyn Fn() -> bool + Sync)>,
}

impl<'a> Team<'a> {
    pub fn new(options: &Options<'a>) -> Result<Self> {
        ensure!(options.threads != Some(0), Value, "threads is 0, but must be at least 1");
        let offered =
            options.executor.map_or_else(pool::available_threads, |executor| executor.threads().max(1));
        let threads = options.threads.unwrap_or(offered).min(thread_cap()?);
        let executor = options.executor.filter(|_| threads <= offered);
        Ok(Self { threads, executor, flush_denormals: !options.keep_denormals, interrupt: options.interrupt })
    }

    /// The part of the team that is worth waking for this many multiply-adds.
    pub fn sized_for(self, work: f64) -> Self {
        let threads = self.threads.min((work / WORK_PER_THREAD) as usize).max(1);
        Self { threads, interrupt: self.interrupt.filter(|_| work > WORK_WORTH_POLLING), ..self }
    }

    pub fn is_interruptible(&self) -> bool {
        self.interrupt.is_some()
    }

    /// Runs steps in turn, and polls between them as [`for_each`](Self::for_each) does between tasks.
    pub fn in_turn(&self, steps: usize, step: &dyn Fn(usize) -> Result<()>) -> Result<()> {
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

    /// Runs each task once, starting them in order, in the call's floating-point state.
    pub fn for_each(
        &self,
        tasks: usize,
        task: &(dyn Fn(usize, &mut Scratch) -> Result<()> + Sync),
    ) -> Result<()> {
        let next = AtomicUsize::new(0);
        let failure = OnceLock::<Error>::new();
        while next.load(Relaxed) < tasks {
            let pause = self.next_pause();
            let worker = |_| {
                let mut scratch = Scratch::borrow();
                with_float_state(self.flush_denormals, &mut || {
                    while let Some(index) = Some(next.fetch_add(1, Relaxed)).filter(|&index| index < tasks) {
                        if let Err(error) = task(index, &mut scratch) {
                            failure.get_or_init(|| error);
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
        failure.into_inner().map_or(Ok(()), Err)
    }
}
