//! The core's errors, and this crate's, as Python exceptions.

use std::any::Any;

use eaves::{DType, ErrorKind};
use pyo3::exceptions::{PyKeyboardInterrupt, PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::Object;

#[cold]
pub fn to_python(error: eaves::Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Type => PyTypeError::new_err(message),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        ErrorKind::Interrupted => PyKeyboardInterrupt::new_err(message),
        _ => PyValueError::new_err(message),
    }
}

/// A panic is a bug in eaves. PyO3 would raise it as a `BaseException`, which servers do not catch.
#[cold]
pub fn from_panic(payload: Box<dyn Any + Send>) -> PyErr {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let message = text.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
    PyRuntimeError::new_err(format!("internal error in eaves: {message}"))
}

/// Whether the error is about an argument, so that nothing was written.
pub fn is_refusal(py: Python<'_>, error: &PyErr) -> bool {
    error.is_instance_of::<PyValueError>(py) || error.is_instance_of::<PyTypeError>(py)
}

#[cold]
pub fn wrong_type(name: &str, got: &Object<'_>, needs: &str) -> PyErr {
    let kind = got.get_type().name().map(|kind| kind.to_string()).unwrap_or_default();
    PyTypeError::new_err(format!("{name} must be {needs}, but got {kind}"))
}

#[cold]
pub fn wrong_value(name: &str, got: &Object<'_>, needs: &str) -> PyErr {
    PyValueError::new_err(format!("{name} must be {needs}, but got {got:?}"))
}

#[cold]
pub fn wrong_dtype(name: &str, got: &str) -> PyErr {
    PyTypeError::new_err(format!(
        "{name} has dtype {got}; arrays must be f32, f64, bf16, f16, fp8 e4m3fn or fp8 e5m2, \
         masks bool, page tables int32 or int64, and blocks wrapped in an eaves.Quantized"
    ))
}

#[cold]
pub fn wrong_result(dtype: DType) -> PyErr {
    PyTypeError::new_err(format!(
        "outs or out_dtype asks for a result in {dtype}, but it must be f32, bf16, f16 or f64"
    ))
}
