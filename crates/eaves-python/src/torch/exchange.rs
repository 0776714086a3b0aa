//! DLPack's C exchange interface, which describes a tensor without making a capsule.
//!
//! dlpark's wrapper also asks for a stream on each call, and needs a tensor to be looked up.

use std::ffi::{c_int, c_void};

use dlpark::ffi::{DLPACK_MAJOR_VERSION, DLPackExchangeAPI, DLPackExchangeAPIHeader, DLTensor};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

use crate::Object;

pub struct Exchange(unsafe extern "C" fn(object: *mut c_void, out: *mut DLTensor) -> c_int);

impl Exchange {
    /// torch has it from 2.10.
    pub(super) fn look_up(tensor_type: &Bound<'_, PyType>) -> Option<Self> {
        let capsule = tensor_type.getattr("__dlpack_c_exchange_api__").ok()?.cast_into::<PyCapsule>().ok()?;
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
        // SAFETY: a capsule of this name holds a static table that starts with the header, and the major
        // version fixes the rest of its layout.
        unsafe {
            if table.cast::<DLPackExchangeAPIHeader>().as_ref().version.major != DLPACK_MAJOR_VERSION {
                return None;
            }
            table.cast::<DLPackExchangeAPI>().as_ref().dltensor_from_py_object_no_sync.map(Self)
        }
    }

    /// The description borrows the tensor's shape and strides, so it is stale once Python code runs.
    ///
    /// # Safety
    /// - `tensor` is a `torch.Tensor` by its real type, as [`Torch::is_tensor`](super::Torch::is_tensor) checks.
    pub unsafe fn describe(&self, tensor: &Object<'_>) -> PyResult<DLTensor> {
        let mut description = DLTensor::default();
        // SAFETY: the caller has checked the type, `tensor` proves that the GIL is held, and torch writes
        // only `description`.
        let status = unsafe { (self.0)(tensor.as_ptr().cast(), &mut description) };
        if status == 0 { Ok(description) } else { Err(PyErr::fetch(tensor.py())) }
    }
}
