//! Runs work on the host's thread pool.

use std::any::Any;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, PoisonError};

use crate::pointer::Descriptor;

/// One worker's share of a call.
pub type Work = unsafe extern "C" fn(job: *mut c_void, worker: usize);

/// The host's thread pool.
#[repr(C)]
pub struct Executor {
    /// `sizeof(eaves_executor)`.
    pub struct_size: usize,
    /// How many threads the pool has; at least one.
    pub threads: usize,
    /// Must call `work(job, i)` once for each `i` below `workers`, on any threads, together or in turn,
    /// and return when all have ended. It must not throw or jump out.
    pub run: Option<unsafe extern "C" fn(context: *mut c_void, workers: usize, work: Work, job: *mut c_void)>,
    /// Passed to `run`.
    pub context: *mut c_void,
}

// SAFETY: the size comes first, and the rest are integers and nullable pointers without padding.
unsafe impl Descriptor for Executor {}
// SAFETY: eaves calls `run` only from the thread that passed the descriptor in.
unsafe impl Sync for Executor {}

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    /// Carried past the host's frames, which cannot be unwound.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

unsafe extern "C" fn do_share(job: *mut c_void, worker: usize) {
    // SAFETY: the host passes back the pointer that `run` gave it, before `run` returns.
    let job = unsafe { &*job.cast::<Job<'_>>() };
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (job.work)(worker))) {
        *job.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
    }
}

impl eaves::Executor for Executor {
    fn threads(&self) -> usize {
        self.threads
    }

    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
        let run = self.run.expect("an executor without `run` is refused with the options");
        let job = Job { work, panic: Mutex::new(None) };
        // SAFETY: the host promises to use `job` only until it returns.
        unsafe { run(self.context, workers, do_share, (&raw const job).cast_mut().cast()) };
        if let Ok(Some(panic)) = job.panic.into_inner() {
            resume_unwind(panic);
        }
    }
}
