//! Borrowed, strided arrays.

use std::marker::PhantomData;
use std::ops::Range;

use super::shape::Strides;
use super::{DType, Element, Form, MOST_AXES, Result, Shape, ensure, error, row_major_strides};

/// A read-only array that borrows its elements. Strides count elements and may be zero or negative.
///
/// ```
/// use eaves::View;
///
/// // A fused projection, [token, q k or v, head, width], and its keys as [head, token, width].
/// let (tokens, heads, width) = (5, 4, 8);
/// let qkv = vec![0.0_f32; tokens * 3 * heads * width];
/// let strides = [width as isize, (3 * heads * width) as isize, 1];
/// let k = View::strided(&qkv, heads * width, &[heads, tokens, width], &strides)?;
/// assert_eq!(k.shape(), [4, 5, 8]);
/// assert!(View::strided(&qkv, heads * width, &[heads, tokens + 1, width], &strides).is_err());
/// # Ok::<(), eaves::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct View<'a> {
    origin: *const u8,
    dtype: DType,
    shape: Shape,
    strides: Strides,
    bytes: Range<usize>,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: a view is a shared borrow of plain numbers.
unsafe impl Send for View<'_> {}
// SAFETY: as above.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    /// Views all of `data` as a row-major array.
    pub fn new<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::dense(data.as_ptr().cast(), T::DTYPE, data.len(), shape)
    }

    /// Views the array whose first element is `data[offset]`. Every element must lie within `data`.
    pub fn strided<T: Element>(
        data: &'a [T],
        offset: usize,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        Self::within(data.as_ptr().cast(), T::DTYPE, data.len(), offset, shape, strides)
    }

    /// Views memory that Rust does not own. Null, misaligned and overflowing layouts are refused.
    ///
    /// # Safety
    /// Every element that `shape` and `strides` reach from `origin` must be readable, and must not be
    /// written, for `'a`.
    #[inline(never)]
    pub unsafe fn from_raw(
        origin: *const u8,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        ensure!(
            shape.len() <= MOST_AXES,
            Value,
            "there are {} axes, but the limit is {MOST_AXES}",
            shape.len()
        );
        ensure!(
            shape.len() == strides.len(),
            Value,
            "shape {shape:?} and strides {strides:?} differ in rank"
        );
        let count = shape.iter().try_fold(1_isize, |n, &size| n.checked_mul(size.max(1).try_into().ok()?));
        ensure!(count.is_some(), Value, "shape {shape:?} has more elements than an isize can count");
        let empty = shape.contains(&0);
        // A stride that is never stepped may hold anything, so it must not reach later arithmetic.
        let given = Strides::from_slice(strides);
        let mut view = Self {
            origin,
            dtype,
            shape: Shape::from_slice(shape),
            strides: given,
            bytes: 0..0,
            borrow: PhantomData,
        };
        view.strides
            .iter_mut()
            .zip(shape)
            .for_each(|(stride, &n)| *stride = if n > 1 && !empty { *stride } else { 0 });
        if !empty {
            ensure!(!origin.is_null(), Value, "the data pointer of a {shape:?} array is null");
            let size = dtype.size();
            ensure!(
                dtype.is_block() || origin.addr() & (size - 1) == 0,
                Value,
                "{dtype} data must be aligned to {size} bytes"
            );
            let strides = view.strides();
            let span = view.span().ok_or_else(|| {
                error!(Value, "strides {strides:?} of a {shape:?} array overflow an address")
            })?;
            view.bytes = span;
        }
        Ok(view)
    }

    #[inline(never)]
    fn dense(data: *const u8, dtype: DType, len: usize, shape: &[usize]) -> Result<Self> {
        let view = Self::within(data, dtype, len, 0, shape, &row_major_strides(shape))?;
        let count: usize = shape.iter().product();
        ensure!(count == len, Value, "shape {shape:?} needs {count} elements, but the slice has {len}");
        Ok(view)
    }

    #[inline(never)]
    fn within(
        data: *const u8,
        dtype: DType,
        len: usize,
        offset: usize,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        let outside = || {
            error!(
                Value,
                "shape {shape:?} with strides {strides:?} at offset {offset} leaves a slice of {len} elements"
            )
        };
        if offset > len {
            return Err(outside());
        }
        // SAFETY: the view is dropped unread unless its bytes pass the bounds check below.
        let view =
            unsafe { Self::from_raw(data.wrapping_add(offset * dtype.size()), dtype, shape, strides) }?;
        let bytes = view.bytes();
        let inside = bytes.start >= data.addr() && bytes.end <= data.addr() + len * dtype.size();
        if view.is_empty() || inside { Ok(view) } else { Err(outside()) }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The stride of each axis, in elements; zero for an axis of size one.
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    pub(crate) fn form(&self) -> Form<'_> {
        Form { shape: &self.shape, dtype: self.dtype }
    }

    pub(crate) fn origin(&self) -> *const u8 {
        self.origin
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The same elements along one axis, if they are dense and row-major.
    pub(crate) fn flattened(&self) -> Option<Self> {
        let dense = row_major_strides(&self.shape);
        let mut axes = self.shape.iter().zip(self.strides.iter().zip(dense.iter()));
        (self.is_empty() || axes.all(|(&size, (own, dense))| size == 1 || own == dense)).then(|| Self {
            shape: Shape::from_elem(self.shape.iter().product(), 1),
            strides: Strides::from_elem(1, 1),
            ..self.clone()
        })
    }

    /// The addresses from the lowest element to the end of the highest.
    pub(crate) fn bytes(&self) -> Range<usize> {
        self.bytes.clone()
    }

    fn span(&self) -> Option<Range<usize>> {
        let size = self.dtype.size();
        let (mut low, mut high) = (self.origin.addr(), self.origin.addr().checked_add(size)?);
        for (&n, &stride) in self.shape.iter().zip(&self.strides) {
            let reach = (n - 1).checked_mul(stride.unsigned_abs())?.checked_mul(size)?;
            if stride < 0 { low = low.checked_sub(reach)? } else { high = high.checked_add(reach)? }
        }
        isize::try_from(high - low).ok().map(|_| low..high)
    }
}

/// A writable array that borrows its elements. A call refuses one that overlaps itself or an input.
///
/// ```
/// use eaves::{Options, View, ViewMut};
///
/// // Two heads of two tokens, written token by token, as the output projection takes them.
/// let (qk, v) = (View::new(&[0.0_f32; 4], &[2, 2, 1])?, View::new(&[1.0_f32, 1.0, 2.0, 2.0], &[2, 2, 1])?);
/// let mut out = [0.0_f32; 4];
/// eaves::attention(&qk, &qk, &v, ViewMut::strided(&mut out, 0, &[2, 2, 1], &[1, 2, 1])?, &Options::new())?;
/// assert_eq!(out, [1.0, 2.0, 1.0, 2.0]);
/// # Ok::<(), eaves::Error>(())
/// ```
#[derive(Debug)]
pub struct ViewMut<'a> {
    view: View<'a>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> ViewMut<'a> {
    /// Views all of `data` as a row-major array.
    pub fn new<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        View::dense(data.as_mut_ptr().cast(), T::DTYPE, data.len(), shape).map(Self::wrap)
    }

    /// Views the array whose first element is `data[offset]`. Every element must lie within `data`.
    pub fn strided<T: Element>(
        data: &'a mut [T],
        offset: usize,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        View::within(data.as_mut_ptr().cast(), T::DTYPE, data.len(), offset, shape, strides).map(Self::wrap)
    }

    /// Views memory that Rust does not own, which need not be initialised.
    ///
    /// # Safety
    /// Every element that `shape` and `strides` reach from `origin` must be writable for `'a`, and
    /// nothing outside the call that receives the view may use it meanwhile.
    pub unsafe fn from_raw(
        origin: *mut u8,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        // SAFETY: the caller's promise covers reading too.
        unsafe { View::from_raw(origin, dtype, shape, strides) }.map(Self::wrap)
    }

    fn wrap(view: View<'a>) -> Self {
        Self { view, borrow: PhantomData }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.view.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.view.shape
    }

    pub(crate) fn view(&self) -> &View<'_> {
        &self.view
    }
}
