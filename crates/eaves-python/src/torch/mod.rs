//! What this module needs of torch, looked up once the program has imported it.

mod exchange;
mod library;
mod storage;
mod threads;

use eaves::DType;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple, PyType};

use self::exchange::Exchange;
use self::library::Library;
use self::storage::{Storage, StorageReader};
use self::threads::TorchThreads;
use crate::Object;
use crate::error::wrong_result;

pub struct Torch {
    module: Py<PyAny>,
    tensor: Py<PyType>,
    parameter: Py<PyType>,
    /// What inductor's graphs allocate with. It skips the dispatcher, which is most of `torch.empty`'s time.
    empty_strided: Py<PyAny>,
    result_dtypes: [(DType, Py<PyAny>); 4],
    is_grad_enabled: Py<PyAny>,
    is_autocast_enabled: Py<PyAny>,
    forward_ad: Py<PyAny>,
    /// Each returns something true while operators are being recorded or transformed.
    tracers: [Py<PyAny>; 3],
    exchange: Option<Exchange>,
    storage: Option<StorageReader>,
    threads: Option<TorchThreads>,
}

impl Torch {
    /// torch, if the program has imported it. This never imports it.
    pub fn loaded(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        if let Some(torch) = TORCH.get(py) {
            return Ok(Some(torch));
        }
        match MODULES.import(py, "sys", "modules")?.get_item(intern!(py, "torch"))? {
            // Importing it again waits for a thread that is still running its first import.
            Some(module) if !module.is_none() => {
                TORCH.get_or_try_init(py, || Self::look_up(py.import("torch")?.as_any())).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn look_up(module: &Object<'_>) -> PyResult<Self> {
        let find = |path: &str| path.split('.').try_fold(module.clone(), |object, name| object.getattr(name));
        let tensor = find("Tensor")?.cast_into::<PyType>()?;
        let library = Library::find(&find("__file__")?.extract::<std::path::PathBuf>()?);
        Ok(Self {
            module: module.clone().unbind(),
            parameter: find("nn.Parameter")?.cast_into::<PyType>()?.unbind(),
            empty_strided: find("_C._dynamo.guards._empty_strided_cpu")?.unbind(),
            result_dtypes: [
                (DType::F32, find("float32")?.unbind()),
                (DType::BF16, find("bfloat16")?.unbind()),
                (DType::F16, find("float16")?.unbind()),
                (DType::F64, find("float64")?.unbind()),
            ],
            is_grad_enabled: find("is_grad_enabled")?.unbind(),
            is_autocast_enabled: find("_C._is_any_autocast_enabled")?.unbind(),
            forward_ad: find("autograd.forward_ad")?.unbind(),
            tracers: [
                find("_C._len_torch_dispatch_stack")?.unbind(),
                find("_C._is_tracing")?.unbind(),
                find("_C._are_functorch_transforms_active")?.unbind(),
            ],
            exchange: Exchange::look_up(&tensor),
            storage: library.as_ref().and_then(StorageReader::look_up),
            threads: library.as_ref().and_then(TorchThreads::look_up),
            tensor: tensor.unbind(),
        })
    }

    pub fn exchange(&self) -> Option<&Exchange> {
        self.exchange.as_ref()
    }

    /// What `describe` says of a tensor, and the tensor's storage.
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

    pub fn threads(&self) -> Option<&TorchThreads> {
        self.threads.as_ref()
    }

    /// Whether the object is a tensor, and not of a subclass with behaviour of its own.
    fn is_plain(&self, object: &Object<'_>) -> bool {
        [self.tensor.as_ptr(), self.parameter.as_ptr()].contains(&object.get_type_ptr().cast())
    }

    /// Goes by the real type: `isinstance` believes whatever `__class__` says.
    pub fn is_tensor(&self, object: &Object<'_>) -> bool {
        self.is_plain(object) || object.get_type().is_subclass(self.tensor.bind(object.py())).unwrap_or(false)
    }

    fn is_tracing(&self, py: Python<'_>) -> PyResult<bool> {
        for tracer in &self.tracers {
            if tracer.bind(py).call0()?.is_truthy()? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn is_differentiated(&self, tensor: &Object<'_>) -> PyResult<bool> {
        let py = tensor.py();
        Ok(tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
            && self.is_grad_enabled.bind(py).call0()?.is_truthy()?)
    }

    fn is_autocasting(&self, py: Python<'_>) -> PyResult<bool> {
        self.is_autocast_enabled.bind(py).call0()?.is_truthy()
    }

    /// Whether any tensor may carry a forward-mode tangent.
    fn has_dual_level(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.forward_ad.bind(py).getattr(intern!(py, "_current_level"))?.extract::<i64>()? >= 0)
    }

    pub fn empty<'py>(
        &self,
        py: Python<'py>,
        shape: &[usize],
        strides: &[isize],
        dtype: DType,
    ) -> PyResult<Object<'py>> {
        self.empty_strided.bind(py).call1((
            PyTuple::new(py, shape)?,
            PyTuple::new(py, strides)?,
            self.dtype(dtype)?,
        ))
    }

    pub fn increment_version(&self, tensor: &Object<'_>) -> PyResult<()> {
        let graph = self.module.bind(tensor.py()).getattr("autograd")?.getattr("graph")?;
        graph.call_method1("increment_version", (tensor,)).map(drop)
    }

    fn dtype(&self, dtype: DType) -> PyResult<&Py<PyAny>> {
        let known = self.result_dtypes.iter().find(|(known, _)| *known == dtype);
        known.map(|(_, object)| object).ok_or_else(|| wrong_result(dtype))
    }
}

/// Whether torch must see a call on these arguments, to differentiate, cast, record or redirect it.
pub fn intercepts<'a, 'py: 'a>(
    py: Python<'py>,
    arguments: impl IntoIterator<Item = &'a Object<'py>>,
) -> PyResult<bool> {
    let Some(torch) = Torch::loaded(py)? else { return Ok(false) };
    let mut any_tensor = false;
    for tensor in arguments.into_iter().filter(|argument| !argument.is_none() && torch.is_tensor(argument)) {
        if !torch.is_plain(tensor) || torch.is_differentiated(tensor)? {
            return Ok(true);
        }
        any_tensor = true;
    }
    Ok(any_tensor && (torch.is_autocasting(py)? || torch.has_dual_level(py)? || torch.is_tracing(py)?))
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
        || torch.is_tracing(py)?)
}
