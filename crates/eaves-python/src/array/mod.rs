//! Python arrays of any kind, borrowed in place.

mod bytes;
mod dlpack;
mod numpy;
mod tensor;

use eaves::{DType, View, ViewMut, row_major_strides};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;
use smallvec::SmallVec;

pub use self::numpy::refuse_masked;
use crate::Object;
use crate::error::{wrong_dtype, wrong_result, wrong_value};
use crate::package::Package;
use crate::torch::{Hooks, Torch};

pub type Shape = SmallVec<[usize; 5]>;
type Strides = SmallVec<[isize; 5]>;

/// The package's functions on NumPy arrays.
pub fn helpers(py: Python<'_>) -> PyResult<&Object<'_>> {
    Ok(Package::get()?.array_helpers.bind(py))
}

/// The types that keys and values may have. Python takes its list of block formats from here.
pub fn storage_types() -> impl Iterator<Item = DType> {
    let floats = [DType::F32, DType::F64, DType::BF16, DType::F16, DType::F8E4M3, DType::F8E5M2];
    floats.into_iter().chain(DType::BLOCKS.iter().copied())
}

/// The type of keys and values that has this short name.
pub fn storage_named(name: &str, short: &Bound<'_, PyString>) -> PyResult<DType> {
    let text = short.to_str()?;
    let known = storage_types().find(|known| known.name() == text);
    known.ok_or_else(|| wrong_value(name, short, "a float type or a block format"))
}

/// Reads a float type: a torch dtype, a NumPy dtype or a name.
pub fn read_dtype(name: &str, dtype: &Object<'_>) -> PyResult<DType> {
    storage_named(name, helpers(dtype.py())?.call_method1("dtype_name", (name, dtype))?.cast()?)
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
    /// The array is uint8, for which the core has no type. `dtype` is then bool, which has its size.
    is_bytes: bool,
}

impl Layout {
    fn is_misaligned(&self) -> bool {
        let alignment = if self.dtype.numbers() > 1 { 1 } else { self.dtype.size() };
        self.origin.addr() & (alignment - 1) != 0 && !self.shape.contains(&0)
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

/// An array that is kept alive for as long as this value is.
///
/// Python cannot lock an array. As with any extension that releases the GIL, the program must not write,
/// resize or free the arrays of a running call from another thread or a signal handler.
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
        Self::borrow(name, object, Access::Read)?.refuse_bytes()
    }

    /// Borrows an array to write into.
    pub fn output(name: &'static str, object: &Object<'py>) -> PyResult<Self> {
        Self::borrow(name, object, Access::Write)?.refuse_bytes()
    }

    /// As [`input`](Self::input), for keys or values, which may be an `eaves.Quantized`.
    pub fn stored_input(name: &'static str, object: &Object<'py>) -> PyResult<Self> {
        bytes::borrow_quantized(name, object, Access::Read)?.map_or_else(|| Self::input(name, object), Ok)
    }

    /// The same for [`output`](Self::output).
    pub fn stored_output(name: &'static str, object: &Object<'py>) -> PyResult<Self> {
        bytes::borrow_quantized(name, object, Access::Write)?.map_or_else(|| Self::output(name, object), Ok)
    }

    /// Borrows a uint8 input whose rows hold elements of `dtype`.
    pub fn input_as(name: &'static str, object: &Object<'py>, dtype: DType) -> PyResult<Self> {
        bytes::borrow(name, object, dtype, Access::Read)
    }

    /// The same for an output.
    pub fn output_as(name: &'static str, object: &Object<'py>, dtype: DType) -> PyResult<Self> {
        bytes::borrow(name, object, dtype, Access::Write)
    }

    /// The shape of an array that must be uint8.
    pub fn byte_shape(name: &'static str, object: &Object<'py>) -> PyResult<Shape> {
        Ok(bytes::borrow_plain(name, object, Access::Read)?.layout.shape)
    }

    fn refuse_bytes(self) -> PyResult<Self> {
        if self.layout.is_bytes { Err(wrong_dtype(self.name, "uint8")) } else { Ok(self) }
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

    /// A new row-major `[B, L, H, width]`, which the core is to see as `[B, H, L, width]`.
    pub fn new_tokens_first(&self, name: &'static str, [b, h, l, width]: [usize; 4]) -> PyResult<Self> {
        let mut array = self.allocate(name, &[b, l, h, width], &[0, 1, 2, 3], self.dtype())?;
        array.layout.shape.swap(1, 2);
        array.layout.strides.swap(1, 2);
        Ok(array)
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
        let Layout { origin, dtype, shape, strides, .. } = &self.layout;
        // SAFETY: the layout is the producer's own account of memory that `object` and `source` keep
        // alive; for tensors, whose account can be stale, `tensor::borrow` checks it against the storage.
        // The core refuses an output that overlaps an input, and other writers are ruled out on `Array`.
        unsafe { View::from_raw(*origin, *dtype, shape, strides) }.map_err(|error| self.refuse(error))
    }

    pub fn view_mut(&mut self) -> PyResult<ViewMut<'_>> {
        assert!(self.access == Access::Write, "{} was borrowed as an input", self.name);
        let Layout { origin, dtype, shape, strides, .. } = &self.layout;
        // SAFETY: as in `view`. Borrowing with `Access::Write` refuses read-only memory, and the core
        // refuses an output that overlaps itself or another array of the call.
        unsafe { ViewMut::from_raw(*origin, *dtype, shape, strides) }.map_err(|error| self.refuse(error))
    }

    /// An output of one dense axis of f64, set to zero.
    ///
    /// # Safety
    /// - No other array of the call shares its memory. The core checks that for views, but not for slices.
    pub unsafe fn zeroed_doubles(&mut self) -> PyResult<&mut [f64]> {
        self.view_mut()?;
        let (DType::F64, &[len @ (1..)], [1]) = (self.dtype(), self.shape(), &self.layout.strides[..]) else {
            return Err(PyValueError::new_err(format!("{} must be one dense axis of f64", self.name)));
        };
        // SAFETY: `view_mut` found the elements writable and aligned, their stride is one, and the caller
        // rules out other references. They are initialised before the slice is made.
        Ok(unsafe {
            let first = self.layout.origin.cast::<f64>();
            first.write_bytes(0, len);
            std::slice::from_raw_parts_mut(first, len)
        })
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
