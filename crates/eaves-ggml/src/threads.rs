//! ggml's threads. They spin between operations, so another pool would fight them for the cores.

use std::ffi::{c_uint, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use eaves::{Executor, Options};

use libloading::os::unix::Library;

use crate::library;

/// `GOMP_parallel`, which the OpenMP libraries of GCC, LLVM and Intel all have.
pub type Parallel =
    unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, threads: c_uint, flags: c_uint);

/// That of ggml's CPU back end, if it was built with OpenMP.
pub fn find_openmp() -> Option<Parallel> {
    // SAFETY: `Parallel` is the function's type.
    let find = |library: &Library| unsafe { library::function::<Parallel>(library, c"GOMP_parallel") };
    match library::loaded("libggml-cpu").first() {
        // The loader binds ggml's own calls to a global one first.
        Some(&cpu) => find(cpu).map(|own| find(&Library::this()).unwrap_or(own)),
        None => find(&Library::this()),
    }
}

#[derive(Clone, Copy)]
pub struct Threads {
    pub count: usize,
    pub openmp: Option<Parallel>,
}

impl Threads {
    /// ggml does not lend the workers that it has without OpenMP, so eaves then uses its own.
    pub fn lend<'a>(&'a self, options: Options<'a>) -> Options<'a> {
        if self.openmp.is_some() { options.executor(self) } else { options.threads(self.count) }
    }
}

struct Region<'a> {
    next: AtomicUsize,
    workers: usize,
    work: &'a (dyn Fn(usize) + Sync),
}

impl Region<'_> {
    fn join(&self) {
        let indices = std::iter::repeat_with(|| self.next.fetch_add(1, Relaxed));
        indices.take_while(|&index| index < self.workers).for_each(self.work);
    }
}

impl Executor for Threads {
    fn threads(&self) -> usize {
        self.count
    }

    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
        unsafe extern "C" fn join(region: *mut c_void) {
            // SAFETY: this is the region below, which outlives the parallel call.
            unsafe { &*region.cast::<Region<'_>>() }.join();
        }
        let region = Region { next: AtomicUsize::new(0), workers, work };
        match self.openmp {
            // Always the whole team: libgomp ends the threads that a smaller one leaves out.
            // SAFETY: `join` is given the region, and the call returns once every thread has.
            Some(parallel) if workers > 1 => unsafe {
                parallel(join, (&raw const region).cast_mut().cast(), self.count as c_uint, 0);
            },
            _ => region.join(),
        }
    }
}
