//! What the Python package hands to this module, which imports nothing of it.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::once::Once;

/// The arguments of [`connect`].
pub struct Package {
    /// A module of functions on NumPy arrays, for what is rare or is easier in Python.
    pub array_helpers: Py<PyAny>,
    /// The class of arrays in a block format.
    pub quantized: Py<PyType>,
    /// Checks a call of the drop-in against torch's contract, and gives its options.
    pub translate: Py<PyAny>,
    /// Imports and returns the module that knows where this release of torch keeps its functions.
    pub load_torch_versions: Py<PyAny>,
    /// Imports and returns the module whose `record` adds a finished call to autograd's graph.
    pub load_torch_layer: Py<PyAny>,
}

static PACKAGE: Once<Package> = Once::new();

impl Package {
    pub fn get() -> PyResult<&'static Self> {
        PACKAGE.get().ok_or_else(|| PyRuntimeError::new_err("eaves has not finished its import"))
    }
}

/// The package calls this as it is imported. A second call, as from a reload, changes nothing.
#[pyfunction]
#[pyo3(signature = (*, array_helpers, quantized, translate, load_torch_versions, load_torch_layer))]
pub fn connect(
    py: Python<'_>,
    array_helpers: Py<PyAny>,
    quantized: Py<PyType>,
    translate: Py<PyAny>,
    load_torch_versions: Py<PyAny>,
    load_torch_layer: Py<PyAny>,
) -> PyResult<()> {
    let package = Package { array_helpers, quantized, translate, load_torch_versions, load_torch_layer };
    PACKAGE.get_or(py, || Ok(package)).map(drop)
}
