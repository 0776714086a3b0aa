//! Running the core inside a Python process: whose threads, the GIL, and Ctrl-C.

use std::ffi::c_void;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use eaves::{Executor, Options};
use pyo3::prelude::*;

use crate::error::to_python;
use crate::torch::Torch;

/// Below this many multiplications a call takes microseconds, while winning back a contended GIL
/// takes milliseconds.
const TINY_WORK: usize = 1 << 18;

/// Runs `call`, of about `work` multiplications, without the GIL unless it is tiny.
pub fn detached<T: Send>(py: Python<'_>, work: usize, call: impl FnOnce() -> T + Send) -> T {
    if work < TINY_WORK { call() } else { py.detach(call) }
}

/// Runs `call` as [`detached`] does, on the host's threads and with Python's signal handlers polled.
pub fn run<T: Send>(
    py: Python<'_>,
    options: Options<'_>,
    threads: Option<usize>,
    work: usize,
    call: impl FnOnce(&Options<'_>) -> eaves::Result<T> + Send,
) -> PyResult<T> {
    let raised = OnceLock::new();
    // `attach` would abort a daemon thread that polls while the interpreter exits.
    let interrupt = || match Python::try_attach(|py| py.check_signals()) {
        Some(Err(error)) => raised.set(error).is_ok(),
        _ => raised.get().is_some(),
    };
    let options = with_threads(py, options, threads)?.interrupt(&interrupt);
    let result = detached(py, work, || call(&options));
    raised.into_inner().map_or_else(|| result.map_err(to_python), Err)
}

/// Chooses torch's threads where they work. The count defaults to torch's whenever torch is loaded.
fn with_threads<'a>(py: Python<'_>, options: Options<'a>, threads: Option<usize>) -> PyResult<Options<'a>> {
    let (options, threads) = match Torch::loaded(py)?.and_then(Torch::threads) {
        Some(torch) if FORKED.load(Ordering::Relaxed) => (options, threads.or_else(|| Some(torch.threads()))),
        Some(torch) => (options.executor(torch), threads),
        None => (options, threads),
    };
    Ok(match threads {
        Some(threads) => options.threads(threads),
        None => options,
    })
}

/// A forked child inherits OpenMP's state but not its workers, so a parallel region would hang.
static FORKED: AtomicBool = AtomicBool::new(false);

type Range = unsafe extern "C" fn(begin: i64, end: i64, context: *mut c_void);
type ParallelFor = unsafe extern "C" fn(begin: i64, end: i64, grain: i64, Range, context: *mut c_void) -> i32;
type GetThreads = unsafe extern "C" fn(count: *mut u32) -> i32;

/// torch's intra-op threads, through its stable C interface (`torch/csrc/stable/c/shim.h`).
pub struct TorchThreads {
    parallel_for: ParallelFor,
    get_threads: GetThreads,
}

impl TorchThreads {
    /// Finds the functions in the already loaded library beside torch's `__init__.py`.
    #[cfg(unix)]
    pub fn look_up(torch_init: &Path) -> Option<Self> {
        use std::mem::transmute;
        use std::os::unix::ffi::OsStrExt;

        extern "C" fn mark_forked() {
            FORKED.store(true, Ordering::Relaxed);
        }

        let file = format!("libtorch_cpu{}", std::env::consts::DLL_SUFFIX);
        let places = [torch_init.with_file_name("lib").join(&file), file.into()];
        let library = places.iter().find_map(|path| {
            let path = std::ffi::CString::new(path.as_os_str().as_bytes()).ok()?;
            // SAFETY: the path is a C string, and RTLD_NOLOAD runs no library's code.
            std::ptr::NonNull::new(unsafe {
                libc::dlopen(path.as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_LAZY)
            })
        })?;
        let [parallel_for, get_threads] = [c"torch_parallel_for", c"torch_get_num_threads"].map(|symbol| {
            // SAFETY: the handle is open, and is never closed.
            unsafe { libc::dlsym(library.as_ptr(), symbol.as_ptr()) }
        });
        FORKED.store(was_forked(), Ordering::Relaxed);
        // SAFETY: the handler only stores to an atomic, and Python never unloads an extension module.
        let watching = unsafe { libc::pthread_atfork(None, None, Some(mark_forked)) } == 0;
        (watching && !parallel_for.is_null() && !get_threads.is_null()).then(|| Self {
            // SAFETY: it is not null, and torch's stable interface fixes the signature.
            parallel_for: unsafe { transmute::<*mut c_void, ParallelFor>(parallel_for) },
            // SAFETY: as above.
            get_threads: unsafe { transmute::<*mut c_void, GetThreads>(get_threads) },
        })
    }

    #[cfg(not(unix))]
    pub fn look_up(_: &Path) -> Option<Self> {
        None
    }
}

/// Whether Linux marks this process as forked without an exec, perhaps before eaves was imported.
#[cfg(unix)]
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
        unsafe extern "C" fn range(begin: i64, end: i64, context: *mut c_void) {
            // SAFETY: `context` points at `work`, which outlives the parallel region.
            let work = unsafe { *context.cast::<&(dyn Fn(usize) + Sync)>() };
            (begin..end).for_each(|worker| work(worker as usize));
        }
        // SAFETY: `range` reads the context as the type it has here, and torch returns once all calls have.
        let status = unsafe { (self.parallel_for)(0, workers as i64, 1, range, (&raw mut work).cast()) };
        assert!(status == 0, "torch_parallel_for failed");
    }
}
