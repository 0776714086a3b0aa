//! What DLPack does not say about a tensor.

use std::ffi::c_void;

use libloading::Library;
use pyo3::prelude::*;

use crate::Object;
use crate::once::intern;

pub struct Storage {
    pub bytes: usize,
    /// The elements before the tensor's first.
    pub offset: usize,
    /// Whether the tensor's values are those stored, negated.
    pub negated: bool,
}

impl Storage {
    pub(super) fn through_python(tensor: &Object<'_>) -> PyResult<Self> {
        let py = tensor.py();
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        Ok(Self {
            bytes: storage.call_method0(intern!(py, "nbytes"))?.extract()?,
            offset: tensor.call_method0(intern!(py, "storage_offset"))?.extract()?,
            negated: tensor.call_method0(intern!(py, "is_neg"))?.extract()?,
        })
    }
}

type Handle = *mut c_void;
type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> i32;

/// Reads a [`Storage`] through torch's C interface, which saves a small call a microsecond.
pub(super) struct StorageReader {
    open: unsafe extern "C" fn(object: *mut c_void, *mut Handle) -> i32,
    close: unsafe extern "C" fn(Handle) -> i32,
    bytes: Getter<i64>,
    offset: Getter<i64>,
    negated: Getter<bool>,
}

impl StorageReader {
    /// torch has all the functions from 2.16.
    pub fn look_up(library: &'static Library) -> Option<Self> {
        // SAFETY: each field has the type that torch's header declares, and the library stays loaded.
        unsafe {
            Some(Self {
                open: *library.get(c"torch_tensor_from_pyobject").ok()?,
                close: *library.get(c"aoti_torch_delete_tensor_object").ok()?,
                bytes: *library.get(c"aoti_torch_get_storage_size").ok()?,
                offset: *library.get(c"aoti_torch_get_storage_offset").ok()?,
                negated: *library.get(c"torch_is_neg").ok()?,
            })
        }
    }

    /// Runs `describe` and, if that accepts the tensor, reads its storage.
    ///
    /// torch touches the Python object whenever the count of its C++ references passes between one and
    /// two. With the handle already open, `describe` does not cause that a second time.
    pub fn read_after<T>(
        &self,
        tensor: &Object<'_>,
        describe: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<(T, Option<Storage>)> {
        let (mut handle, mut bytes, mut offset, mut negated) = (std::ptr::null_mut(), 0, 0, false);
        // SAFETY: `tensor` is a live object, and proves that the GIL is held. torch checks its type, and
        // writes `handle` only if it returns zero.
        if unsafe { (self.open)(tensor.as_ptr().cast(), &mut handle) } != 0 {
            return Ok((describe()?, None));
        }
        let description = describe();
        // SAFETY: the handle is open, each getter writes one local of its type, and the handle is closed
        // once, after its last use.
        let known = unsafe {
            let known = description.is_ok()
                && (self.bytes)(handle, &mut bytes) == 0
                && (self.offset)(handle, &mut offset) == 0
                && (self.negated)(handle, &mut negated) == 0;
            (self.close)(handle);
            known
        };
        Ok((
            description?,
            known.then_some(Storage { bytes: bytes as usize, offset: offset as usize, negated }),
        ))
    }
}
