//! What DLPack does not say about a tensor.

use std::ffi::c_void;

use pyo3::prelude::*;

use super::library::Library;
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
    pub fn look_up(library: &Library) -> Option<Self> {
        // SAFETY: the fields' types are the headers'.
        unsafe {
            Some(Self {
                open: library.function(c"torch_tensor_from_pyobject")?,
                close: library.function(c"aoti_torch_delete_tensor_object")?,
                bytes: library.function(c"aoti_torch_get_storage_size")?,
                offset: library.function(c"aoti_torch_get_storage_offset")?,
                negated: library.function(c"torch_is_neg")?,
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
        // SAFETY: `tensor` proves that the GIL is held.
        if unsafe { (self.open)(tensor.as_ptr().cast(), &mut handle) } != 0 {
            return Ok((describe()?, None));
        }
        let description = describe();
        // SAFETY: the handle is open, and is not used after it is closed.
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
