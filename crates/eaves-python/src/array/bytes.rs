//! Arrays of uint8 that hold elements of another type: the blocks of an `eaves.Quantized`, or a cache's stored rows.

use eaves::DType;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::{Access, Array, Layout, ensure_input, helpers, storage_named};
use crate::Object;
use crate::once::intern;
use crate::package::Package;

/// Borrows an `eaves.Quantized`, or gives `None` for any other object.
pub(super) fn borrow_quantized<'py>(
    name: &'static str,
    object: &Object<'py>,
    access: Access,
) -> PyResult<Option<Array<'py>>> {
    let py = object.py();
    if !object.get_type().is_subclass(Package::get()?.quantized.bind(py))? {
        return Ok(None);
    }
    let dtype = storage_named(name, object.getattr(intern!(py, "_format"))?.cast::<PyString>()?)?;
    borrow(name, &object.getattr(intern!(py, "_data"))?, dtype, access).map(Some)
}

/// Borrows an array that must be uint8, with its own shape.
pub(super) fn borrow_plain<'py>(
    name: &'static str,
    object: &Object<'py>,
    access: Access,
) -> PyResult<Array<'py>> {
    let array = Array::borrow(name, object, access)?;
    if !array.layout.is_bytes {
        return Err(PyTypeError::new_err(format!("{name} is {}, but must be uint8", array.dtype())));
    }
    Ok(array)
}

/// Reads the last axis as elements of `dtype`. An input whose strides split them is copied.
pub(super) fn borrow<'py>(
    name: &'static str,
    object: &Object<'py>,
    dtype: DType,
    access: Access,
) -> PyResult<Array<'py>> {
    let mut array = borrow_plain(name, object, access)?;
    let (Layout { origin, mut shape, mut strides, .. }, size) = (array.layout, dtype.size());
    let Some(last) = shape.len().checked_sub(1).filter(|&last| shape[last].is_multiple_of(size)) else {
        let message =
            format!("{name} has shape {shape:?}, but a row of {dtype} takes a multiple of {size} bytes");
        return Err(PyValueError::new_err(message));
    };
    let whole = (0..last).all(|axis| shape[axis] == 1 || strides[axis] % size as isize == 0)
        && (shape[last] == 1 || strides[last] == 1);
    let is_empty = shape.contains(&0);
    strides.iter_mut().for_each(|stride| *stride /= size as isize);
    (shape[last], strides[last]) = (shape[last] / size, 1);
    array.layout = Layout { origin, dtype, shape, strides, is_bytes: false };
    if !(whole || is_empty) || array.layout.is_misaligned() {
        ensure_input(name, access, "misaligned or strided within its elements")?;
        return borrow(name, &helpers(object.py())?.call_method1("dense_rows", (object,))?, dtype, access);
    }
    Ok(array)
}
