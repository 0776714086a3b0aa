//! Runs work on the host's thread pool.

use std::ffi::c_void;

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

unsafe extern "C" fn do_share(job: *mut c_void, worker: usize) {
    // SAFETY: the host passes back the pointer that `run` gave it, before `run` returns.
    let work = unsafe { *job.cast::<&(dyn Fn(usize) + Sync)>() };
    work(worker);
}

impl eaves::Executor for Executor {
    fn threads(&self) -> usize {
        self.threads
    }

    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
        let run = self.run.expect("an executor without `run` is refused with the options");
        // SAFETY: the host promises to use the job only until it returns.
        unsafe { run(self.context, workers, do_share, (&raw const work).cast_mut().cast()) };
    }
}
