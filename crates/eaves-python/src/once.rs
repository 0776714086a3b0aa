//! Values that are looked up in Python on first use.
//!
//! PyO3's `PyOnceLock` and `intern!` give up the GIL while they hold a lock, so a fork or a signal handler
//! at that moment would wait for ever. Here no lock is held while Python runs, and two threads may both
//! look a value up.

use std::sync::OnceLock;

use pyo3::PyTypeCheck;
use pyo3::prelude::*;

pub struct Once<T>(OnceLock<T>);

impl<T> Once<T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub fn get(&self) -> Option<&T> {
        self.0.get()
    }

    /// The GIL keeps forks and signal handlers away from the moment at which the value is stored.
    #[inline]
    pub fn get_or(&self, _: Python<'_>, look_up: impl FnOnce() -> PyResult<T>) -> PyResult<&T> {
        match self.get() {
            Some(value) => Ok(value),
            None => look_up().map(|value| self.0.get_or_init(|| value)),
        }
    }
}

impl<T: PyTypeCheck> Once<Py<T>> {
    /// `from module import name`.
    pub fn import<'py>(&self, py: Python<'py>, module: &str, name: &str) -> PyResult<&Bound<'py, T>> {
        Ok(self.get_or(py, || Ok(py.import(module)?.getattr(name)?.cast_into::<T>()?.unbind()))?.bind(py))
    }
}

/// An interned Python string, made once.
macro_rules! intern {
    ($py:expr, $text:literal) => {{
        use pyo3::types::PyString;
        static TEXT: std::sync::OnceLock<Py<PyString>> = std::sync::OnceLock::new();
        TEXT.get_or_init(|| PyString::intern($py, $text).unbind()).bind($py)
    }};
}
pub(crate) use intern;
