//! torch's intra-op threads as an executor. They spin after each operator, so another pool would fight them.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};

use eaves::Executor;
use libloading::Library;

static FORKED: AtomicBool = AtomicBool::new(false);

type Range = unsafe extern "C" fn(begin: i64, end: i64, context: *mut c_void);

pub struct TorchThreads {
    parallel_for: unsafe extern "C" fn(begin: i64, end: i64, grain: i64, Range, context: *mut c_void) -> i32,
    get_threads: unsafe extern "C" fn(count: *mut u32) -> i32,
}

impl TorchThreads {
    /// torch has them from 2.10.
    pub fn look_up(library: &'static Library) -> Option<Self> {
        // SAFETY: each field has the type that torch's header declares, and the library stays loaded.
        let threads = unsafe {
            Self {
                parallel_for: *library.get(c"torch_parallel_for").ok()?,
                get_threads: *library.get(c"torch_get_num_threads").ok()?,
            }
        };
        FORKED.store(was_forked(), Ordering::Relaxed);
        watch_forks().then_some(threads)
    }

    /// A forked child inherits OpenMP's state but not its workers, so a parallel region would hang.
    pub fn are_lost(&self) -> bool {
        FORKED.load(Ordering::Relaxed)
    }
}

#[cfg(unix)]
fn watch_forks() -> bool {
    extern "C" fn mark_forked() {
        FORKED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic, and Python never unloads an extension module.
    unsafe { libc::pthread_atfork(None, None, Some(mark_forked)) == 0 }
}

#[cfg(not(unix))]
fn watch_forks() -> bool {
    true
}

/// Whether Linux marks this process as forked without an exec, perhaps before eaves was imported.
fn was_forked() -> bool {
    const PF_FORKNOEXEC: u64 = 0x40;
    let stat = std::fs::read("/proc/self/stat").unwrap_or_default();
    // The flags are field 9. Field 2, the command's name in brackets, may hold anything.
    let fields = String::from_utf8_lossy(stat.rsplit(|&byte| byte == b')').next().unwrap_or_default());
    let flags = fields.split_whitespace().nth(6).and_then(|flags| flags.parse::<u64>().ok());
    flags.is_some_and(|flags| flags & PF_FORKNOEXEC != 0)
}

impl Executor for TorchThreads {
    fn threads(&self) -> usize {
        let mut count = 1;
        // SAFETY: `count` is writable; a failure leaves it as it is.
        unsafe { (self.get_threads)(&mut count) };
        count.max(1) as usize
    }

    fn run(&self, workers: usize, mut work: &(dyn Fn(usize) + Sync)) {
        /// The core catches a task's panic inside `work`, so nothing unwinds into torch.
        ///
        /// # Safety
        /// - `context` points at a `&(dyn Fn(usize) + Sync)`.
        /// - That reference, and what it borrows, stay valid until this returns.
        unsafe extern "C" fn range(begin: i64, end: i64, context: *mut c_void) {
            // SAFETY: this function's contract.
            let work = unsafe { *context.cast::<&(dyn Fn(usize) + Sync)>() };
            (begin..end).for_each(|worker| work(worker as usize));
        }
        // SAFETY: the context is `work`, of the type that `range` reads, and torch returns once all calls have.
        let status = unsafe { (self.parallel_for)(0, workers as i64, 1, range, (&raw mut work).cast()) };
        assert!(status == 0, "torch_parallel_for failed");
    }
}
