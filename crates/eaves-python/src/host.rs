//! Running the core inside a Python process: whose threads, the GIL, Ctrl-C and panics.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use eaves::Options;
use pyo3::prelude::*;

use crate::error::{from_panic, to_python};
use crate::torch::Torch;

/// Below this many multiplications a call takes microseconds, while winning back a contended GIL
/// takes milliseconds.
const TINY_WORK: usize = 1 << 18;

static IS_TIMED: AtomicBool = AtomicBool::new(false);
static NANOSECONDS: AtomicU64 = AtomicU64::new(0);

/// The time that calls have taken since this was first asked. Until then they do not read the clock.
#[pyfunction]
pub fn seconds_spent() -> f64 {
    IS_TIMED.store(true, Relaxed);
    NANOSECONDS.load(Relaxed) as f64 * 1e-9
}

pub fn is_tiny(work: usize) -> bool {
    work < TINY_WORK
}

/// Runs `call`, and turns a panic into an exception. The core resumes a worker's panic on this thread.
pub fn catching<T>(call: impl FnOnce() -> T) -> PyResult<T> {
    catch_unwind(AssertUnwindSafe(call)).map_err(from_panic)
}

/// Runs `call`, of about `work` multiplications, as [`catching`] does and without the GIL unless it is tiny.
pub fn detached<T: Send>(py: Python<'_>, work: usize, call: impl FnOnce() -> T + Send) -> PyResult<T> {
    catching(|| if is_tiny(work) { call() } else { py.detach(call) })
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
    let start = IS_TIMED.load(Relaxed).then(Instant::now);
    let result = detached(py, work, || call(&options))?;
    if let Some(start) = start {
        NANOSECONDS.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
    }
    raised.into_inner().map_or_else(|| result.map_err(to_python), Err)
}

/// Chooses torch's threads where they work. The count defaults to torch's whenever torch is loaded.
#[inline(never)]
pub fn with_threads<'a>(
    py: Python<'_>,
    options: Options<'a>,
    threads: Option<usize>,
) -> PyResult<Options<'a>> {
    let (options, threads) = match Torch::loaded(py)? {
        Some(torch) => match torch.executor() {
            Some(executor) => (options.executor(executor), threads),
            None => (options, Some(threads.map_or_else(|| torch.thread_count(py), Ok)?)),
        },
        None => (options, threads),
    };
    Ok(match threads {
        Some(threads) => options.threads(threads),
        None => options,
    })
}

/// For the tests, as no input makes the core panic: panics where a call of `work` multiplications would run.
#[pyfunction]
pub fn rehearse_panic(py: Python<'_>, message: String, work: usize) -> PyResult<()> {
    run(py, Options::new(), None, work, |_| std::panic::resume_unwind(Box::new(message)))
}
