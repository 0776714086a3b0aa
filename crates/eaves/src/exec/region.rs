//! What each thread does between a fork and a join.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::interrupt::Interrupt;
use super::queue::{Next, Queue};
use super::sync::spin_until;
use super::{Scratch, TaskBody, with_float_state};
use crate::base::{Error, Result};

/// A worker that has waited this long for another's task lets others have its core.
const SPIN: Duration = Duration::from_micros(20);

enum Failure {
    Error(Error),
    Panic(Box<dyn Any + Send>),
}

pub(super) struct Region<'a> {
    queue: Queue<'a>,
    task: &'a TaskBody<'a>,
    flush_denormals: bool,
    /// With the thread that may poll it.
    interrupt: Option<(Interrupt<'a>, usize)>,
    /// Whether that thread is one of the workers. A host's executor may only have it wait.
    caller_works: AtomicBool,
    has_failed: AtomicBool,
    failure: Mutex<Option<Failure>>,
}

/// A number that no other living thread has. Unlike `thread::current`, it allocates nothing on a host's thread.
fn this_thread() -> usize {
    thread_local!(static PLACE: u8 = const { 0 });
    PLACE.with(|place| std::ptr::from_ref(place).addr())
}

impl<'a> Region<'a> {
    #[inline]
    pub fn new(
        queue: Queue<'a>,
        task: &'a TaskBody<'a>,
        flush_denormals: bool,
        interrupt: Option<Interrupt<'a>>,
    ) -> Self {
        Self {
            queue,
            task,
            flush_denormals,
            interrupt: interrupt.map(|interrupt| (interrupt, this_thread())),
            caller_works: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
            failure: Mutex::new(None),
        }
    }

    /// Runs tasks until none is left. When a poll is `due`, the calling thread makes it between two of its tasks, while
    /// the others go on. Only if it is no worker do they return, so that it can poll.
    pub fn work(&self, worker: usize, mut due: Option<Instant>) {
        let interrupt = self.interrupt.filter(|&(_, caller)| caller == this_thread());
        if interrupt.is_some() {
            self.caller_works.store(true, Relaxed);
        }
        let mut scratch = Scratch::borrow();
        loop {
            let mut is_due = false;
            with_float_state(self.flush_denormals, &mut || {
                is_due = self.work_until(worker, due, &mut scratch)
            });
            due = match interrupt {
                Some((interrupt, _)) if is_due => {
                    self.attempt(&mut || interrupt.poll());
                    Some(Interrupt::next_due())
                }
                None if is_due && self.caller_works.load(Relaxed) => None,
                _ => return,
            };
        }
    }

    /// Returns whether it stopped for the time.
    fn work_until(&self, worker: usize, due: Option<Instant>, scratch: &mut Scratch) -> bool {
        while !self.has_failed.load(Relaxed) {
            let mut next = Next::Wait;
            spin_until(SPIN, &mut || {
                next = self.queue.take(worker);
                !matches!(next, Next::Wait)
            });
            match next {
                Next::Run(task) => {
                    self.attempt(&mut || (self.task)(task, scratch).map(|()| self.queue.end(task)))
                }
                Next::Wait => std::thread::yield_now(),
                Next::Leave => break,
            }
            if due.is_some_and(|due| Instant::now() > due) {
                return true;
            }
        }
        false
    }

    /// The first error or panic is kept, and stops all workers: a host's threads may be unable to unwind.
    fn attempt(&self, step: &mut dyn FnMut() -> Result<()>) {
        let failure = match catch_unwind(AssertUnwindSafe(step)) {
            Ok(Ok(())) => return,
            Ok(Err(error)) => Failure::Error(error),
            Err(panic) => Failure::Panic(panic),
        };
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(failure);
        self.has_failed.store(true, Relaxed);
    }

    pub fn is_over(&self) -> bool {
        self.has_failed.load(Relaxed) || self.queue.is_empty()
    }

    #[inline]
    pub fn outcome(self) -> Result<()> {
        match self.failure.into_inner().unwrap_or_else(PoisonError::into_inner) {
            None => Ok(()),
            Some(Failure::Error(error)) => Err(error),
            Some(Failure::Panic(panic)) => resume_unwind(panic),
        }
    }
}
