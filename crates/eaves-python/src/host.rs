//! Running the core inside a Python process: whose threads, the GIL, and Ctrl-C.

use std::sync::OnceLock;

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
        Some(torch) if torch.are_lost() => (options, threads.or_else(|| Some(torch.threads()))),
        Some(torch) => (options.executor(torch), threads),
        None => (options, threads),
    };
    Ok(match threads {
        Some(threads) => options.threads(threads),
        None => options,
    })
}
