//! NumPy arrays, through `__array_struct__`: unlike NumPy's DLPack it describes every dtype and stride.

use std::ffi::{c_char, c_int};

use eaves::{DType, row_major_strides};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

use super::{Access, Array, Layout, Shape, Source, Strides, ensure_input, helpers};
use crate::Object;
use crate::error::wrong_dtype;
use crate::once::{Once, intern};

/// The leading fields of NumPy's `PyArrayInterface`.
#[repr(C)]
struct Interface {
    _two: c_int,
    rank: c_int,
    kind: c_char,
    item_size: c_int,
    flags: c_int,
    shape: *const usize,
    byte_strides: *const isize,
    data: *mut u8,
}

const NOT_SWAPPED: c_int = 0x200;
const WRITEABLE: c_int = 0x400;

fn ndarray(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static NDARRAY: Once<Py<PyType>> = Once::new();
    NDARRAY.import(py, "numpy", "ndarray")
}

/// Whether the object is an array or one of NumPy's scalars.
pub(super) fn is_array(object: &Object<'_>) -> PyResult<bool> {
    static SCALAR: Once<Py<PyType>> = Once::new();
    let py = object.py();
    Ok(object.is_instance(ndarray(py)?)? || object.is_instance(SCALAR.import(py, "numpy", "generic")?)?)
}

/// Refuses an array with masked elements, which would be read as if they had values.
pub fn refuse_masked(name: &str, object: &Object<'_>) -> PyResult<()> {
    let py = object.py();
    if object.get_type().is_subclass(ndarray(py)?)? {
        helpers(py)?.call_method1("refuse_masked", (name, object))?;
    }
    Ok(())
}

pub(super) fn borrow<'py>(name: &'static str, object: &Object<'py>, access: Access) -> PyResult<Array<'py>> {
    let py = object.py();
    let through = |helper: &str| borrow(name, &helpers(py)?.call_method1(helper, (object,))?, access);
    if !object.is_exact_instance(ndarray(py)?) {
        if !object.is_instance(ndarray(py)?)? {
            ensure_input(name, access, "a scalar")?;
        }
        refuse_masked(name, object)?;
        return through("as_numpy");
    }

    let capsule = object.getattr(intern!(py, "__array_struct__"))?.cast_into::<PyCapsule>()?;
    // SAFETY: the object is exactly an `ndarray`, so the capsule owns a `PyArrayInterface`, and `capsule`
    // outlives the last use of `interface`.
    let interface = unsafe { capsule.pointer_checked(None)?.cast::<Interface>().as_ref() };
    let dtype = dtype(name, object, interface)?;
    // SAFETY: `shape` has `rank` entries.
    let shape: Shape =
        (0..interface.rank as usize).map(|axis| unsafe { *interface.shape.add(axis) }).collect();
    let mut strides = Strides::from_slice(&row_major_strides(&shape));
    let mut odd_strides = false;
    if !interface.byte_strides.is_null() {
        for (axis, stride) in strides.iter_mut().enumerate() {
            // SAFETY: `byte_strides` is not null, so it has `rank` entries.
            let bytes = unsafe { *interface.byte_strides.add(axis) };
            *stride = bytes / dtype.size() as isize;
            odd_strides |= shape[axis] > 1 && bytes % dtype.size() as isize != 0;
        }
    }
    let is_bytes = (interface.kind.to_ne_bytes(), interface.item_size) == ([b'u'], 1);
    let layout = Layout { origin: interface.data, dtype, shape, strides, is_bytes };

    if interface.flags & WRITEABLE == 0 {
        ensure_input(name, access, "read-only")?;
    }
    if odd_strides || layout.is_misaligned() || interface.flags & NOT_SWAPPED == 0 {
        ensure_input(name, access, "misaligned or byte-swapped")?;
        return through("native_copy");
    }
    Ok(Array { name, object: object.clone(), layout, source: Source::NumPy, access })
}

fn dtype(name: &str, array: &Object<'_>, interface: &Interface) -> PyResult<DType> {
    Ok(match (interface.kind.to_ne_bytes(), interface.item_size) {
        ([b'f'], 4) => DType::F32,
        ([b'f'], 8) => DType::F64,
        ([b'b' | b'u'], 1) => DType::Bool,
        ([b'i'], 4) => DType::I32,
        ([b'i'], 8) => DType::I64,
        // Kind and size do not tell the types of ml_dtypes apart.
        (_, size) => {
            let py = array.py();
            let dtype = array.getattr(intern!(py, "dtype"))?;
            let scalar = dtype.getattr(intern!(py, "type"))?.cast_into::<PyType>()?.name()?;
            match (scalar.to_str()?, size) {
                ("float16", 2) => DType::F16,
                ("bfloat16", 2) => DType::BF16,
                ("float8_e4m3fn", 1) => DType::F8E4M3,
                ("float8_e5m2", 1) => DType::F8E5M2,
                _ => return Err(wrong_dtype(name, &dtype.to_string())),
            }
        }
    })
}
