//! The functions of torch that a call on tensors needs. The package knows where each release keeps them.

use eaves::DType;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::Object;
use crate::error::wrong_result;
use crate::once::{Once, intern};
use crate::package::Package;

pub struct Hooks {
    empty_strided: Py<PyAny>,
    result_dtypes: [(DType, Py<PyAny>); 4],
    is_grad_enabled: Py<PyAny>,
    is_autocasting: Py<PyAny>,
    dual_level: Py<PyAny>,
    tracers: Vec<Py<PyAny>>,
    increment_version: Py<PyAny>,
}

impl Hooks {
    /// Fails if torch is too old. Only a call that has met a tensor may ask, as others work with any torch.
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static HOOKS: Once<Hooks> = Once::new();
        HOOKS.get_or(py, || {
            let (hooks, torch) = (Package::get()?.load_torch_versions.bind(py).call0()?, py.import("torch")?);
            let hook = |name| hooks.getattr(name).map(Bound::unbind);
            let public = |name| torch.getattr(name).map(Bound::unbind);
            Ok(Self {
                empty_strided: hook("empty_strided")?,
                result_dtypes: [
                    (DType::F32, public("float32")?),
                    (DType::BF16, public("bfloat16")?),
                    (DType::F16, public("float16")?),
                    (DType::F64, public("float64")?),
                ],
                is_grad_enabled: public("is_grad_enabled")?,
                is_autocasting: hook("is_autocasting")?,
                dual_level: hook("dual_level")?,
                tracers: hooks.getattr("TRACERS")?.extract()?,
                increment_version: hook("increment_version")?,
            })
        })
    }

    /// Whether operators are being recorded or transformed.
    pub(super) fn is_tracing(&self, py: Python<'_>) -> PyResult<bool> {
        for tracer in &self.tracers {
            if tracer.bind(py).call0()?.is_truthy()? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn is_differentiated(&self, tensor: &Object<'_>) -> PyResult<bool> {
        let py = tensor.py();
        Ok(tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
            && self.is_grad_enabled.bind(py).call0()?.is_truthy()?)
    }

    pub(super) fn is_autocasting(&self, py: Python<'_>) -> PyResult<bool> {
        self.is_autocasting.bind(py).call0()?.is_truthy()
    }

    /// Whether any tensor may carry a forward-mode tangent.
    pub(super) fn has_dual_level(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.dual_level.bind(py).call0()?.extract::<i64>()? >= 0)
    }

    pub fn empty<'py>(
        &self,
        py: Python<'py>,
        shape: &[usize],
        strides: &[isize],
        dtype: DType,
    ) -> PyResult<Object<'py>> {
        let known = self.result_dtypes.iter().find(|(known, _)| *known == dtype);
        let (_, dtype) = known.ok_or_else(|| wrong_result(dtype))?;
        self.empty_strided.bind(py).call1((PyTuple::new(py, shape)?, PyTuple::new(py, strides)?, dtype))
    }

    pub fn increment_version(&self, tensor: &Object<'_>) -> PyResult<()> {
        self.increment_version.bind(tensor.py()).call1((tensor,)).map(drop)
    }
}
