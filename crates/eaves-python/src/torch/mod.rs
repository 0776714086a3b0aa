//! What this module needs of torch, looked up once the program has imported it.

mod exchange;
mod hooks;
mod library;
mod storage;
mod threads;

use eaves::Executor;
use pyo3::exceptions::{PyAttributeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};

use self::exchange::Exchange;
pub use self::hooks::Hooks;
use self::storage::{Storage, StorageReader};
use self::threads::TorchThreads;
use crate::Object;
use crate::once::{Once, intern};

/// What every call may use. It comes from torch's public names, or is optional.
pub struct Torch {
    tensor: Py<PyType>,
    parameter: Py<PyType>,
    get_num_threads: Py<PyAny>,
    exchange: Option<Exchange>,
    storage: Option<StorageReader>,
    threads: Option<TorchThreads>,
}

impl Torch {
    /// torch, if the program has imported it. This never imports it.
    pub fn loaded(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        static TORCH: Once<Torch> = Once::new();
        static MODULES: Once<Py<PyDict>> = Once::new();
        if let Some(torch) = TORCH.get() {
            return Ok(Some(torch));
        }
        match MODULES.import(py, "sys", "modules")?.get_item(intern!(py, "torch"))? {
            // Importing it again waits for a thread that is still running its first import.
            Some(module) if !module.is_none() => {
                match TORCH.get_or(py, || Self::look_up(py.import("torch")?.as_any())) {
                    // A stub or a mock has torch's name, and no tensors.
                    Err(error) if error.is_instance_of::<PyAttributeError>(py) => Ok(None),
                    Err(error) if error.is_instance_of::<PyTypeError>(py) => Ok(None),
                    torch => torch.map(Some),
                }
            }
            _ => Ok(None),
        }
    }

    fn look_up(module: &Object<'_>) -> PyResult<Self> {
        let find = |path: &str| path.split('.').try_fold(module.clone(), |object, name| object.getattr(name));
        let tensor = find("Tensor")?.cast_into::<PyType>()?;
        let file = find("__file__").and_then(|file| file.extract::<std::path::PathBuf>());
        let library = library::find(&file.unwrap_or_default());
        Ok(Self {
            parameter: find("nn.Parameter")?.cast_into::<PyType>()?.unbind(),
            get_num_threads: find("get_num_threads")?.unbind(),
            exchange: Exchange::look_up(&tensor),
            storage: library.and_then(StorageReader::look_up),
            threads: library.and_then(TorchThreads::look_up),
            tensor: tensor.unbind(),
        })
    }

    pub fn exchange(&self) -> Option<&Exchange> {
        self.exchange.as_ref()
    }

    /// Runs `describe`, and also reads the storage of `tensor`.
    pub fn with_storage<T>(
        &self,
        tensor: &Object<'_>,
        describe: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<(T, Storage)> {
        let (description, storage) = match &self.storage {
            Some(reader) => reader.read_after(tensor, describe)?,
            None => (describe()?, None),
        };
        Ok((description, storage.map_or_else(|| Storage::through_python(tensor), Ok)?))
    }

    /// torch's threads, where it lends them and they have not been lost to a fork.
    pub fn executor(&self) -> Option<&TorchThreads> {
        self.threads.as_ref().filter(|threads| !threads.are_lost())
    }

    /// What `torch.set_num_threads` has set.
    pub fn thread_count(&self, py: Python<'_>) -> PyResult<usize> {
        match &self.threads {
            Some(threads) => Ok(threads.threads()),
            None => self.get_num_threads.bind(py).call0()?.extract(),
        }
    }

    /// Whether the object is a tensor, and not of a subclass with behaviour of its own.
    fn is_plain(&self, object: &Object<'_>) -> bool {
        [self.tensor.as_ptr(), self.parameter.as_ptr()].contains(&object.get_type_ptr().cast())
    }

    /// Goes by the real type: `isinstance` believes whatever `__class__` says.
    pub fn is_tensor(&self, object: &Object<'_>) -> bool {
        self.is_plain(object) || object.get_type().is_subclass(self.tensor.bind(object.py())).unwrap_or(false)
    }
}

/// Why torch must see a call.
#[derive(Clone, Copy, PartialEq)]
pub enum Interest {
    None,
    /// Only to differentiate it, and all the arguments are plain tensors.
    Gradient,
    /// To cast, record or redirect it.
    Other,
}

pub fn interest<'a, 'py: 'a>(
    py: Python<'py>,
    arguments: impl IntoIterator<Item = &'a Object<'py>>,
) -> PyResult<Interest> {
    let Some(torch) = Torch::loaded(py)? else { return Ok(Interest::None) };
    let (mut hooks, mut is_differentiated, mut has_others) = (None, false, false);
    for argument in arguments.into_iter().filter(|argument| !argument.is_none()) {
        if !torch.is_tensor(argument) {
            has_others = true;
            continue;
        }
        let hooks = hooks.insert(Hooks::get(py)?);
        if !torch.is_plain(argument) {
            return Ok(Interest::Other);
        }
        is_differentiated = is_differentiated || hooks.is_differentiated(argument)?;
    }
    let Some(hooks) = hooks else { return Ok(Interest::None) };
    if is_differentiated && has_others
        || hooks.is_autocasting(py)?
        || hooks.has_dual_level(py)?
        || hooks.is_tracing(py)?
    {
        return Ok(Interest::Other);
    }
    Ok(if is_differentiated { Interest::Gradient } else { Interest::None })
}

/// Whether torch must see a call on these arguments.
pub fn intercepts<'a, 'py: 'a>(
    py: Python<'py>,
    arguments: impl IntoIterator<Item = &'a Object<'py>>,
) -> PyResult<bool> {
    Ok(interest(py, arguments)? != Interest::None)
}

/// [`intercepts`], for Python.
#[pyfunction]
pub fn is_intercepted<'py>(py: Python<'py>, arguments: Vec<Object<'py>>) -> PyResult<bool> {
    intercepts(py, &arguments)
}

/// Whether a call on these arguments must be an operator: a subclass is among them, or a tracer is active.
#[pyfunction]
pub fn is_traced(py: Python<'_>, arguments: Vec<Object<'_>>) -> PyResult<bool> {
    let Some(torch) = Torch::loaded(py)? else { return Ok(false) };
    Ok(arguments.iter().any(|object| torch.is_tensor(object) && !torch.is_plain(object))
        || Hooks::get(py)?.is_tracing(py)?)
}
