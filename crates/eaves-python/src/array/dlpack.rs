//! Arrays from any DLPack producer.

use dlpark::ffi::{DLDataTypeCode as Code, DLDeviceType};
use dlpark::python::{ImportedDlpack, from_dlpack};
use dlpark::{DlpackFlags, TensorRef};
use eaves::{DType, row_major_strides};
use pyo3::exceptions::{PyException, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use smallvec::SmallVec;

use super::{Access, Array, Layout, Source, Strides, ensure_input, helpers, numpy};
use crate::Object;
use crate::error::{wrong_dtype, wrong_type};
use crate::once::intern;

pub(super) fn borrow<'py>(name: &'static str, object: &Object<'py>, access: Access) -> PyResult<Array<'py>> {
    if !object.hasattr(intern!(object.py(), "__dlpack__"))? && !object.is_instance_of::<PyCapsule>() {
        return Err(wrong_type(name, object, "a torch tensor, a NumPy array or a DLPack producer"));
    }
    let (layout, lease) = import(name, object)?;
    if lease.flags().intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED) {
        ensure_input(name, access, "read-only")?;
    }
    // Before DLPack 1.0 there are no flags, and that is how JAX exports its immutable arrays.
    if matches!(lease, ImportedDlpack::Legacy(_)) {
        ensure_input(name, access, "possibly immutable, as its DLPack export does not say otherwise")?;
    }
    if layout.is_misaligned() {
        ensure_input(name, access, "misaligned")?;
        return numpy::borrow(name, &helpers(object.py())?.call_method1("as_numpy", (object,))?, access);
    }
    Ok(Array { name, object: object.clone(), layout, source: Source::DLPack { _lease: lease }, access })
}

pub(super) fn import(name: &str, object: &Object<'_>) -> PyResult<(Layout, ImportedDlpack)> {
    let py = object.py();
    let lease = from_dlpack(object.as_borrowed(), None, None).or_else(|error| {
        if !error.is_instance_of::<PyTypeError>(py) {
            return Err(error);
        }
        // Before DLPack 1.0, `__dlpack__` did not take `max_version`.
        from_dlpack(object.call_method0("__dlpack__")?.as_borrowed(), None, None)
    });
    let lease = lease.map_err(|error| unreadable(py, name, error))?;
    Ok((layout(name, lease.validate())?, lease))
}

#[cold]
pub(super) fn unreadable(py: Python<'_>, name: &str, error: PyErr) -> PyErr {
    if !error.is_instance_of::<PyException>(py) {
        return error;
    }
    let message = error.value(py).to_string();
    let reason = message.lines().next().unwrap_or_default();
    PyTypeError::new_err(format!(
        "{name} must be a strided array in CPU memory, but reading it failed: {reason}"
    ))
}

pub(super) fn layout(name: &str, tensor: Result<TensorRef<'_>, dlpark::tensor::Error>) -> PyResult<Layout> {
    let tensor = tensor.map_err(|error| PyValueError::new_err(format!("{name}: {error}")))?;
    let device = tensor.device().device_type;
    if ![DLDeviceType::CPU, DLDeviceType::CUDAHOST, DLDeviceType::ROCMHOST].contains(&device) {
        let message = format!("{name} is on DLPack device type {}; it must be on the CPU", device.0);
        return Err(PyValueError::new_err(message));
    }
    let element = tensor.dtype();
    let is_bytes = matches!((element.code, element.bits, element.lanes), (Code::UINT, 8, 1));
    let dtype = match (element.code, element.bits, element.lanes) {
        (Code::FLOAT, 32, 1) => DType::F32,
        (Code::FLOAT, 64, 1) => DType::F64,
        (Code::FLOAT, 16, 1) => DType::F16,
        (Code::BFLOAT, 16, 1) => DType::BF16,
        (Code::FLOAT8_E4M3FN, 8, 1) => DType::F8E4M3,
        (Code::FLOAT8_E5M2, 8, 1) => DType::F8E5M2,
        (Code::BOOL | Code::UINT, 8, 1) => DType::Bool,
        (Code::INT, 32, 1) => DType::I32,
        (Code::INT, 64, 1) => DType::I64,
        (Code::INT, bits, 1) => return Err(wrong_dtype(name, &format!("int{bits}"))),
        (Code::UINT, bits, 1) => return Err(wrong_dtype(name, &format!("uint{bits}"))),
        (Code::COMPLEX, bits, 1) => return Err(wrong_dtype(name, &format!("complex{bits}"))),
        (code, bits, lanes) => {
            return Err(wrong_dtype(name, &format!("DLPack code {} ({lanes} x {bits} bits)", code.0)));
        }
    };
    let shape = converted(tensor.shape(), |size| size as usize);
    let strides = match tensor.strides() {
        Some(strides) => converted(strides, |stride| stride as isize),
        None => Strides::from_slice(&row_major_strides(&shape)),
    };
    let data = tensor.data_ptr().cast::<u8>().cast_mut();
    // A null pointer stays null, so that the core refuses it.
    let origin = if data.is_null() { data } else { data.wrapping_add(tensor.byte_offset() as usize) };
    Ok(Layout { origin, dtype, shape, strides, is_bytes })
}

/// For a few axes, this is quicker than `collect`.
#[inline]
fn converted<A: smallvec::Array<Item: Copy + Default>>(
    numbers: &[i64],
    convert: impl Fn(i64) -> A::Item,
) -> SmallVec<A> {
    let mut list = SmallVec::from_elem(Default::default(), numbers.len());
    list.iter_mut().zip(numbers).for_each(|(to, &number)| *to = convert(number));
    list
}
