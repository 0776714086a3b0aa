//! A tensor, or a part of one, in eaves's order of axes.

use std::ops::Range;

use eaves::{DType, View, ViewMut};

use super::require;
use crate::host::abi::Tensor;

/// The outermost axis is first. An element of a block type is a block.
#[derive(Clone, Copy)]
pub struct Array {
    /// Null until ggml has allocated the tensor.
    origin: *mut u8,
    pub dtype: DType,
    pub shape: [usize; 4],
    strides: [isize; 4],
    /// The axes that a view has. The others have one element.
    axes: [usize; 2],
}

impl Array {
    /// The error says why eaves cannot address the tensor.
    pub fn new(tensor: &Tensor, dtype: DType) -> Result<Self, String> {
        require(tensor.sizes.iter().all(|&size| size > 0), "a tensor is empty")?;
        let [width, rows, heads, items] = tensor.sizes.map(|size| size as usize);
        let is_whole = width.is_multiple_of(dtype.numbers())
            && tensor.strides.iter().all(|stride| stride.is_multiple_of(dtype.size()))
            && tensor.strides[0] == dtype.size();
        require(is_whole, "a tensor's rows are not runs of whole elements")?;
        // A block is only bytes.
        let alignment = if dtype.numbers() == 1 { dtype.size() } else { 1 };
        require(tensor.data.addr().is_multiple_of(alignment), "a tensor is not aligned")?;
        let shape = [items, heads, rows, width / dtype.numbers()];
        let bytes = (0..4).try_fold(dtype.size(), |sum, axis| {
            sum.checked_add(shape[axis].checked_mul(tensor.strides[3 - axis].max(1))?)
        });
        let elements = shape.iter().try_fold(dtype.size(), |product, &size| product.checked_mul(size));
        let fits = |count: Option<usize>| count.is_some_and(|count| count <= isize::MAX as usize);
        require(fits(bytes) && fits(elements), "a tensor is larger than memory")?;
        let strides = [3, 2, 1, 0].map(|axis| (tensor.strides[axis] / dtype.size()) as isize);
        Ok(Self { origin: tensor.data, dtype, shape, strides, axes: [0, 4] })
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The elements from `first` on in another shape, if the array is dense and has that many.
    pub fn reshape(self, first: usize, shape: [usize; 4]) -> Option<Self> {
        let dense =
            |shape: [usize; 4]| [1, 2, 3, 4].map(|next| shape[next..].iter().product::<usize>() as isize);
        let count = shape.iter().try_fold(1_usize, |product, &size| product.checked_mul(size))?;
        let is_dense =
            (0..4).all(|axis| self.shape[axis] == 1 || self.strides[axis] == dense(self.shape)[axis]);
        (is_dense && count > 0 && count <= self.elements().checked_sub(first)?).then(|| Self {
            origin: self.origin.wrapping_add(first * self.dtype.size()),
            shape,
            strides: dense(shape),
            ..self
        })
    }

    /// Panics if the range is not within the axis.
    pub fn slice(mut self, axis: usize, range: Range<usize>) -> Self {
        assert!(range.start < range.end && range.end <= self.shape[axis]);
        self.origin = self
            .origin
            .wrapping_offset(range.start as isize * self.strides[axis] * self.dtype.size() as isize);
        self.shape[axis] = range.len();
        self
    }

    pub fn swap(mut self, a: usize, b: usize) -> Self {
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        self
    }

    /// Leaves the other axes out of its views, if each has one element.
    pub fn only_axes(self, axes: Range<usize>) -> Option<Self> {
        (0..4)
            .all(|axis| axes.contains(&axis) || self.shape[axis] == 1)
            .then_some(Self { axes: [axes.start, axes.end], ..self })
    }

    fn visible<'a, T>(&self, all: &'a [T; 4]) -> &'a [T] {
        &all[self.axes[0]..self.axes[1]]
    }

    /// The same shape and type over one zero, for checks that must not depend on memory.
    pub fn placeholder(&self) -> eaves::Result<View<'static>> {
        static ZERO: [u64; 8] = [0; 8];
        // SAFETY: with strides of zero, only the first element is reached, and none is larger than `ZERO`.
        unsafe {
            View::from_raw(ZERO.as_ptr().cast(), self.dtype, self.visible(&self.shape), self.visible(&[0; 4]))
        }
    }

    /// # Safety
    /// The tensor must have memory, and nothing may write these elements, for all of `'a`.
    pub unsafe fn view<'a>(&self) -> eaves::Result<View<'a>> {
        // SAFETY: the caller's promise, and `slice` and `reshape` keep within the tensor.
        unsafe {
            View::from_raw(self.origin, self.dtype, self.visible(&self.shape), self.visible(&self.strides))
        }
    }

    /// # Safety
    /// The tensor must have memory, and nothing else may use these elements, for all of `'a`.
    pub unsafe fn view_mut<'a>(&self) -> eaves::Result<ViewMut<'a>> {
        // SAFETY: as in `view`.
        unsafe {
            ViewMut::from_raw(self.origin, self.dtype, self.visible(&self.shape), self.visible(&self.strides))
        }
    }

    /// One row's elements. Panics if there is no such row, or if it is not a run of `T`.
    ///
    /// # Safety
    /// As for [`view`](Self::view).
    pub unsafe fn row<'a, T: eaves::Element>(&self, index: [usize; 3]) -> &'a [T] {
        let row = (0..3).fold(*self, |array, axis| array.slice(axis, index[axis]..index[axis] + 1));
        assert!(T::DTYPE == self.dtype && self.strides[3] == 1);
        // SAFETY: as in `view`, with the checks above. `new` checked the alignment.
        unsafe { std::slice::from_raw_parts(row.origin.cast(), self.shape[3]) }
    }
}
