//! torch tensors, through DLPack's C exchange interface.
//!
//! That interface reports a pointer and strides whatever state the tensor is in, so the states in which
//! they mislead are checked here. Gradients are the concern of [`crate::torch::intercepts`].

use dlpark::TensorRef;
use eaves::DType;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::{Access, Array, Layout, Source, dense_strides, dlpack, ensure_input};
use crate::Object;
use crate::once::intern;
use crate::torch::{Hooks, Torch};

pub(super) fn borrow<'py>(
    torch: &'static Torch,
    name: &'static str,
    tensor: &Object<'py>,
    access: Access,
) -> PyResult<Array<'py>> {
    Hooks::get(tensor.py())?; // Refuses a torch that is too old.
    let (layout, storage) = torch.with_storage(tensor, || layout(torch, name, tensor))?;
    if !layout.shape.contains(&0) {
        let (held, offset, size) = (storage.bytes, storage.offset, layout.dtype.size());
        if layout.origin.is_null() || layout.origin.addr() == offset.wrapping_mul(size) {
            if access == Access::Read && tensor.call_method0("_is_zerotensor")?.is_truthy()? {
                return Array::borrow(name, &tensor.call_method0("clone")?, access);
            }
            let message =
                format!("{name} has no data (it is fake, a wrapper or freed); it must be in CPU memory");
            return Err(PyValueError::new_err(message));
        }
        let reach = |end: usize, (&n, &stride): (&usize, &isize)| {
            end.saturating_add((n - 1).saturating_mul(stride as usize))
        };
        let needed = layout.shape.iter().zip(&layout.strides).fold(offset + 1, reach).saturating_mul(size);
        if held < needed {
            let message =
                format!("{name}'s storage has {held} bytes, but its shape and strides need {needed}");
            return Err(PyValueError::new_err(message));
        }
    }
    if layout.is_misaligned() || storage.negated {
        ensure_input(name, access, "misaligned or lazily negated")?;
        return Array::borrow(name, &tensor.call_method0("clone")?, access);
    }
    let source = Source::Torch(torch);
    Ok(Array { name, object: tensor.clone(), layout, source, access })
}

/// Allocates with torch, as a tensor imported through DLPack could not be resized.
pub(super) fn allocate<'py>(
    torch: &'static Torch,
    py: Python<'py>,
    name: &'static str,
    shape: &[usize],
    order: &[usize],
    dtype: DType,
) -> PyResult<Array<'py>> {
    let object = Hooks::get(py)?.empty(py, shape, &dense_strides(shape, order), dtype)?;
    let layout = layout(torch, name, &object)?;
    Ok(Array { name, object, layout, source: Source::Torch(torch), access: Access::Write })
}

fn layout(torch: &Torch, name: &str, tensor: &Object<'_>) -> PyResult<Layout> {
    let Some(exchange) = torch.exchange() else {
        return exported_layout(name, tensor);
    };
    // SAFETY: both callers pass a tensor: `Array::borrow` checked its type, or torch has just made it.
    let description = unsafe { exchange.describe(tensor) };
    let description = description.map_err(|error| dlpack::unreadable(tensor.py(), name, error))?;
    // SAFETY: the description points at the live tensor's shape and strides. Only Python code could change
    // them, and none runs before `dlpack::layout` has copied them.
    dlpack::layout(name, unsafe { TensorRef::from_raw(&description) })
}

/// The layout by way of a capsule, before torch 2.10. Those versions export no fp8, so it goes as bytes.
fn exported_layout(name: &str, tensor: &Object<'_>) -> PyResult<Layout> {
    let py = tensor.py();
    let (tensor, dtype) =
        (tensor.call_method0(intern!(py, "detach"))?, tensor.getattr(intern!(py, "dtype"))?);
    let dtype = match dtype.str()?.to_str()? {
        "torch.float8_e4m3fn" => DType::F8E4M3,
        "torch.float8_e5m2" => DType::F8E5M2,
        _ => return Ok(dlpack::import(name, &tensor)?.0),
    };
    let bytes = tensor.call_method1("view", (py.import("torch")?.getattr("bool")?,));
    let (layout, _) = dlpack::import(name, &bytes.map_err(|error| dlpack::unreadable(py, name, error))?)?;
    Ok(Layout { dtype, ..layout })
}
