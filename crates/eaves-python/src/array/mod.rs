//! Python arrays of any kind, borrowed in place.

mod dlpack;
mod numpy;
mod tensor;

use eaves::{DType, View, ViewMut, row_major_strides};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyModule;
use smallvec::SmallVec;

pub use self::numpy::refuse_masked;
use crate::Object;
use crate::error::{wrong_result, wrong_value};
use crate::once::Once;
use crate::torch::{Hooks, Torch};

pub type Shape = SmallVec<[usize; 5]>;
type Strides = SmallVec<[isize; 5]>;

/// The package's `_arrays` module, which does what is rare or is easier in Python.
pub fn helpers(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: Once<Py<PyModule>> = Once::new();
    Ok(MODULE.get_or(py, || py.import("eaves._arrays").map(Bound::unbind))?.bind(py))
}

/// Reads a torch dtype, a NumPy dtype or a name.
pub fn read_dtype(name: &str, dtype: &Object<'_>) -> PyResult<DType> {
    let short: String = helpers(dtype.py())?.call_method1("dtype_name", (name, dtype))?.extract()?;
    let floats = [DType::F32, DType::F64, DType::BF16, DType::F16, DType::F8E4M3, DType::F8E5M2];
    let known = floats.into_iter().find(|known| known.name() == short);
    known.ok_or_else(|| wrong_value(name, dtype, "a float type"))
}

/// Whether queries and results may have this type.
pub fn is_wide_float(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F64 | DType::BF16 | DType::F16)
}

/// Where an array's elements lie. Strides count elements.
struct Layout {
    origin: *mut u8,
    dtype: DType,
    shape: Shape,
    strides: Strides,
}

impl Layout {
    fn is_misaligned(&self) -> bool {
        self.origin.addr() & (self.dtype.size() - 1) != 0 && !self.shape.contains(&0)
    }
}

/// Who made an array, with whatever keeps its memory alive beside the object itself.
enum Source {
    Torch(&'static Torch),
    NumPy,
    DLPack { _lease: dlpark::python::ImportedDlpack },
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
}

/// An array whose memory stays valid for as long as this value lives.
pub struct Array<'py> {
    name: &'static str,
    object: Object<'py>,
    layout: Layout,
    source: Source,
    access: Access,
}

impl<'py> Array<'py> {
    /// Borrows an input. One that is misaligned, byte-swapped or lazily negated is copied.
    pub fn input(name: &'static str, object: &Object<'py>) -> PyResult<Self> {
        Self::borrow(name, object, Access::Read)
    }

    /// Borrows an array to write into.
    pub fn output(name: &'static str, object: &Object<'py>) -> PyResult<Self> {
        Self::borrow(name, object, Access::Write)
    }

    fn borrow(name: &'static str, object: &Object<'py>, access: Access) -> PyResult<Self> {
        match Torch::loaded(object.py())? {
            Some(torch) if torch.is_tensor(object) => tensor::borrow(torch, name, object, access),
            _ if numpy::is_array(object)? => numpy::borrow(name, object, access),
            _ => dlpack::borrow(name, object, access),
        }
    }

    /// A new row-major array: a tensor if this is one, else NumPy's.
    pub fn new_dense(&self, name: &'static str, shape: &[usize], dtype: DType) -> PyResult<Self> {
        self.allocate(name, shape, &(0..shape.len()).collect::<Shape>(), dtype)
    }

    /// As [`new_dense`](Self::new_dense), but with this array's axis order in memory.
    pub fn new_alike(&self, name: &'static str, shape: &[usize], dtype: DType) -> PyResult<Self> {
        let Layout { shape: sizes, strides, .. } = &self.layout;
        let mut order: Shape = (0..shape.len()).collect();
        if sizes.len() == shape.len() && !sizes.contains(&0) {
            // The last axis stays innermost, and an axis that is never stepped along stays in its place.
            let stepped = |&axis: &usize| axis + 1 < sizes.len() && sizes[axis] > 1 && strides[axis] != 0;
            let places: Shape = (0..sizes.len()).filter(stepped).collect();
            let mut axes = places.clone();
            axes.sort_by_key(|&axis| std::cmp::Reverse(strides[axis].unsigned_abs()));
            places.iter().zip(axes).for_each(|(&place, axis)| order[place] = axis);
        }
        self.allocate(name, shape, &order, dtype)
    }

    fn allocate(&self, name: &'static str, shape: &[usize], order: &[usize], dtype: DType) -> PyResult<Self> {
        match self.source {
            Source::Torch(torch) => tensor::allocate(torch, self.object.py(), name, shape, order, dtype),
            _ if !is_wide_float(dtype) => Err(wrong_result(dtype)),
            _ => {
                let array = helpers(self.object.py())?.call_method1("empty", (shape, order, dtype.name()))?;
                numpy::borrow(name, &array, Access::Write)
            }
        }
    }

    /// A result that was allocated for this array, as an object of this array's kind where possible.
    pub fn adopt(&self, result: Self) -> PyResult<Object<'py>> {
        match self.source {
            Source::DLPack { .. } => {
                helpers(self.object.py())?.call_method1("as_kind_of", (&self.object, result.object))
            }
            _ => Ok(result.object),
        }
    }

    /// Tells autograd that the array was written.
    pub fn mark_written(&self) -> PyResult<()> {
        match self.source {
            Source::Torch(_) => Hooks::get(self.object.py())?.increment_version(&self.object),
            _ => Ok(()),
        }
    }

    pub fn object(&self) -> &Object<'py> {
        &self.object
    }

    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// The size of the `n`th axis from the end, or 1 if the array has fewer axes.
    pub fn size_from_end(&self, n: usize) -> usize {
        self.shape().iter().rev().nth(n - 1).copied().unwrap_or(1)
    }

    pub fn elements(&self) -> usize {
        self.shape().iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    pub fn view(&self) -> PyResult<View<'_>> {
        let Layout { origin, dtype, shape, strides } = &self.layout;
        // SAFETY: the layout is the producer's own account of memory that `object` and `source` keep
        // alive; for tensors, whose account can be stale, `tensor::borrow` checks it against the storage.
        unsafe { View::from_raw(*origin, *dtype, shape, strides) }.map_err(|error| self.refuse(error))
    }

    pub fn view_mut(&mut self) -> PyResult<ViewMut<'_>> {
        assert!(self.access == Access::Write, "{} was borrowed as an input", self.name);
        let Layout { origin, dtype, shape, strides } = &self.layout;
        // SAFETY: as in `view`. Borrowing with `Access::Write` refuses read-only memory, and the core
        // refuses an output that overlaps itself or another array of the call.
        unsafe { ViewMut::from_raw(*origin, *dtype, shape, strides) }.map_err(|error| self.refuse(error))
    }

    fn refuse(&self, error: eaves::Error) -> PyErr {
        PyValueError::new_err(format!("{}: {error}", self.name))
    }
}

/// Refuses an output that could only be used through a copy.
fn ensure_input(name: &str, access: Access, defect: &str) -> PyResult<()> {
    match access {
        Access::Read => Ok(()),
        Access::Write => {
            Err(PyValueError::new_err(format!("{name} is {defect}; it must be writable in place")))
        }
    }
}

/// The strides of a dense array whose axes lie in `order`, outermost first.
fn dense_strides(shape: &[usize], order: &[usize]) -> Strides {
    // torch strides an empty axis as if it had one element.
    let sizes: Shape = order.iter().map(|&axis| shape[axis].max(1)).collect();
    let mut strides = Strides::from_elem(0, shape.len());
    order.iter().zip(row_major_strides(&sizes).iter()).for_each(|(&axis, &stride)| strides[axis] = stride);
    strides
}
