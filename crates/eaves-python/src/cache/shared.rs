//! A cache that threads, signal handlers and forked children can all use without waiting for ever.
//!
//! A reader takes a snapshot and holds no lock while it works. A writer that finds a snapshot in use
//! changes a copy, which shares its pages. So whoever has the lock runs no Python code and does not wait
//! for the GIL, and nothing can come back to the cache in the meantime.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use eaves::KvCache;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::error::to_python;
use crate::host;

pub struct Shared {
    current: Mutex<Arc<KvCache>>,
    /// The last process in which a thread took the lock without the GIL. The GIL guards it.
    process: AtomicU32,
}

impl Shared {
    pub fn new(cache: KvCache) -> Self {
        Self { current: Mutex::new(Arc::new(cache)), process: AtomicU32::new(0) }
    }

    /// The cache as it is now, which later changes leave alone.
    pub fn snapshot(&self, py: Python<'_>) -> PyResult<Arc<KvCache>> {
        self.locked(py, 0, |current| current.clone())
    }

    /// Runs `change`, which copies about `work` elements.
    pub fn change(
        &self,
        py: Python<'_>,
        work: usize,
        change: impl FnOnce(&mut KvCache) -> eaves::Result<()> + Send,
    ) -> PyResult<()> {
        let outcome = self.locked(py, work, |current| match Arc::get_mut(current) {
            Some(cache) => change(cache),
            None => {
                let mut copy = current.try_clone()?;
                change(&mut copy).map(|()| *current = Arc::new(copy))
            }
        });
        outcome?.map_err(to_python)
    }

    fn locked<T: Send>(
        &self,
        py: Python<'_>,
        work: usize,
        call: impl FnOnce(&mut Arc<KvCache>) -> T + Send,
    ) -> PyResult<T> {
        if host::is_tiny(work)
            && let Some(mut current) = self.try_lock()
        {
            return host::catching(|| call(&mut current));
        }
        // If no thread of this process has taken the lock, its holder did not survive a fork.
        let process = std::process::id();
        if self.process.load(Relaxed) != process && self.try_lock().is_none() {
            return Err(PyRuntimeError::new_err(
                "this KVCache is lost, as another thread was changing it when the process forked",
            ));
        }
        self.process.store(process, Relaxed);
        host::detached(py, usize::MAX, || {
            call(&mut self.current.lock().unwrap_or_else(PoisonError::into_inner))
        })
    }

    fn try_lock(&self) -> Option<MutexGuard<'_, Arc<KvCache>>> {
        match self.current.try_lock() {
            Ok(current) => Some(current),
            Err(TryLockError::Poisoned(error)) => Some(error.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}
