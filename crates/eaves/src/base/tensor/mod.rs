//! Checked addressing of the caller's arrays: the only place that turns indices into pointers.

mod lookup;
mod matrix;
mod rows;

use std::marker::PhantomData;
use std::ops::Range;

use smallvec::SmallVec;

pub(crate) use lookup::Reading;
pub(crate) use matrix::{Matrix, MatrixMut};
pub(crate) use rows::{MOST_ROWS, Rows, RowsMut};

use super::{DType, Line, Real, View, ViewMut, scalar};

/// The size and byte stride of an axis. A broadcast axis has its full size and no stride.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    stride: isize,
}

impl Axis {
    #[inline]
    fn offset(self, index: usize) -> isize {
        assert!(index < self.size);
        index as isize * self.stride
    }
}

/// How an array's axes are ordered.
#[derive(Clone, Copy)]
pub(crate) enum Layout<'a> {
    /// `[..., heads, rows, columns]`
    Batched,
    /// `[tokens, heads, columns]`, where an item's rows run from its boundary to the next.
    Varlen(&'a [i64]),
}

impl Layout<'_> {
    /// These sizes in the order of the layout's last three axes.
    pub fn order(self, heads: usize, rows: usize, width: usize) -> [usize; 3] {
        if matches!(self, Self::Batched) { [heads, rows, width] } else { [rows, heads, width] }
    }
}

/// An array seen as `[item, head, row, column]`.
#[derive(Clone)]
pub(crate) struct Tensor<'a> {
    batch: SmallVec<[Axis; 2]>,
    layout: Layout<'a>,
    whole: Plane<'a>,
}

impl<'a> Tensor<'a> {
    /// Broadcasts `view` to `batch` and three more axes, which the caller has checked it allows. With `columns` false, the
    /// view lacks the last axis. The three are in the layout's own order.
    pub fn new(
        view: &View<'a>,
        batch: &[usize],
        [outer, inner, width]: [usize; 3],
        layout: Layout<'a>,
        columns: bool,
    ) -> Self {
        let mut given = view.shape().iter().zip(view.strides()).rev();
        let mut take = |size: usize| match given.next() {
            None | Some((1, _)) => Axis { size, stride: 0 },
            Some((&own, &stride)) => {
                assert!(own == size);
                Axis { size, stride: stride * view.dtype().size() as isize }
            }
        };
        let columns = if columns { take(width) } else { Axis { size: width, stride: 0 } };
        let (inner, outer) = (take(inner), take(outer));
        let batch = batch.iter().rev().map(|&size| take(size)).collect();
        let (heads, rows) = if matches!(layout, Layout::Batched) { (outer, inner) } else { (inner, outer) };
        let whole =
            Plane { origin: view.origin(), dtype: view.dtype(), heads, rows, columns, borrow: PhantomData };
        assert!(given.next().is_none());
        Self { batch, layout, whole }
    }

    /// An array in its own shape, with ones for any of the last three axes that it lacks.
    pub fn whole(view: &View<'a>) -> Self {
        let (batch, own) = view.shape().split_at(view.shape().len().saturating_sub(3));
        let mut last = [1; 3];
        last[3 - own.len()..].copy_from_slice(own);
        Self::new(view, batch, last, Layout::Batched, true)
    }

    /// A single item.
    pub fn of(whole: Plane<'a>) -> Self {
        Self { batch: SmallVec::new(), layout: Layout::Batched, whole }
    }

    /// An array of three axes as a batch of matrices, which each are one head.
    pub fn of_matrices(view: &View<'a>) -> Self {
        let Self { layout, mut whole, .. } = Self::whole(view);
        let items = std::mem::replace(&mut whole.heads, Axis { size: 1, stride: 0 });
        Self { batch: std::iter::once(items).collect(), layout, whole }
    }

    /// The item with this row-major index in the batch.
    #[inline(always)]
    pub fn item(&self, index: usize) -> Plane<'a> {
        let (origin, size) = self.locate(index);
        Plane { origin, rows: Axis { size, ..self.whole.rows }, ..self.whole }
    }

    /// An item's origin and rows. These return in registers, where copying a fresh plane would stall on its stores.
    #[inline(never)]
    fn locate(&self, index: usize) -> (*const u8, usize) {
        if let Layout::Varlen(boundaries) = self.layout {
            let plane = self.whole.slice_rows(boundaries[index] as usize..boundaries[index + 1] as usize);
            return (plane.origin, plane.rows.size);
        }
        let mut plane = self.whole;
        let mut rest = index;
        for axis in &self.batch {
            let position = if rest < axis.size {
                std::mem::take(&mut rest)
            } else {
                let position = rest % axis.size;
                rest /= axis.size;
                position
            };
            plane.origin = plane.origin.wrapping_offset(axis.offset(position));
        }
        (plane.origin, plane.rows.size)
    }

    /// Keeps one of each run of broadcast items, heads and rows.
    pub fn distinct(&self) -> Self {
        let mut tensor = self.clone();
        for axis in tensor.batch.iter_mut().chain([&mut tensor.whole.heads, &mut tensor.whole.rows]) {
            axis.size = if axis.stride == 0 { axis.size.min(1) } else { axis.size };
        }
        tensor
    }

    /// The index in [`distinct`](Self::distinct) of an item.
    pub fn distinct_item(&self, mut index: usize) -> usize {
        let (mut distinct, mut step) = (0, 1);
        for axis in &self.batch {
            if axis.stride != 0 {
                distinct += index % axis.size * step;
                step *= axis.size;
            }
            index /= axis.size;
        }
        distinct
    }

    pub fn items(&self) -> usize {
        match self.layout {
            Layout::Batched => self.batch.iter().map(|axis| axis.size).product(),
            Layout::Varlen(boundaries) => boundaries.len() - 1,
        }
    }

    pub fn dtype(&self) -> DType {
        self.whole.dtype
    }

    pub fn heads(&self) -> usize {
        self.whole.heads.size
    }

    /// The rows of one item, or of all items in the varlen layout.
    pub fn rows(&self) -> usize {
        self.whole.rows.size
    }

    pub fn width(&self) -> usize {
        self.whole.columns.size
    }

    /// In a row, which for blocks is more than its width.
    pub fn numbers(&self) -> usize {
        self.width().saturating_mul(self.dtype().numbers())
    }

    /// Whether each row is one element, broadcast.
    pub fn repeats_along_rows(&self) -> bool {
        self.whole.columns.stride == 0
    }

    /// Whether each head's row follows the same row of the head before.
    pub fn heads_adjoin(&self) -> bool {
        let row = self.width().checked_mul(self.dtype().size());
        self.has_dense_rows() && self.whole.heads.stride.try_into().ok() == row
    }

    /// Whether the elements of a row are adjacent.
    pub fn has_dense_rows(&self) -> bool {
        self.whole.has_dense_rows()
    }
}

/// One item of a [`Tensor`]: `[head, row, column]`.
#[derive(Clone, Copy)]
pub(crate) struct Plane<'a> {
    origin: *const u8,
    dtype: DType,
    heads: Axis,
    rows: Axis,
    columns: Axis,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: a plane is a shared borrow of plain numbers; writing through one takes `unsafe`.
unsafe impl Send for Plane<'_> {}
// SAFETY: as above.
unsafe impl Sync for Plane<'_> {}

impl<'a> Plane<'a> {
    /// A row-major array that lies in `lines`.
    pub fn dense(lines: &'a [Line], dtype: DType, shape: [usize; 3]) -> Self {
        Self::over(lines.as_ptr().cast(), size_of_val(lines), dtype, shape)
    }

    /// A row-major array of one head, in a type no wider than `T`.
    pub fn of<T: Real>(data: &'a [T], dtype: DType, rows: usize, width: usize) -> Self {
        assert!(dtype.size() <= size_of::<T>());
        Self::over(data.as_ptr().cast(), size_of_val(data), dtype, [1, rows, width])
    }

    fn over(origin: *const u8, bytes: usize, dtype: DType, shape: [usize; 3]) -> Self {
        let mut stride = dtype.size();
        let [columns, rows, heads] = [shape[2], shape[1], shape[0]].map(|size| {
            let axis = Axis { size, stride: stride as isize };
            stride = stride.saturating_mul(size);
            axis
        });
        assert!(stride <= bytes);
        Self { origin, dtype, heads, rows, columns, borrow: PhantomData }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn rows(&self) -> usize {
        self.rows.size
    }

    fn has_dense_rows(&self) -> bool {
        self.columns.size <= 1 || self.columns.stride == self.dtype.size() as isize
    }

    fn slice_rows(mut self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows.size);
        self.origin = self.origin.wrapping_offset((rows.start as isize).wrapping_mul(self.rows.stride));
        self.rows.size = rows.len();
        self
    }

    pub fn slice_columns(mut self, columns: Range<usize>) -> Self {
        assert!(columns.start <= columns.end && columns.end <= self.columns.size);
        self.origin = self.origin.wrapping_offset((columns.start as isize).wrapping_mul(self.columns.stride));
        self.columns.size = columns.len();
        self
    }

    /// Broadcasts a single head to this many.
    pub fn for_heads(self, size: usize) -> Self {
        if self.heads.size == 1 { Self { heads: Axis { size, stride: 0 }, ..self } } else { self }
    }

    /// The same elements, with the rows as columns.
    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, ..self }
    }

    #[inline]
    fn row(&self, head: usize, row: usize) -> *const u8 {
        self.origin.wrapping_offset(self.heads.offset(head) + self.rows.offset(row))
    }

    /// One element, converted.
    pub fn get<T: Real>(&self, head: usize, row: usize, column: usize) -> T {
        // SAFETY: `Axis::offset` checks each index.
        unsafe { scalar::read(self.dtype, self.row(head, row).offset(self.columns.offset(column))) }
    }

    /// One element of a matrix of integers. A negative one comes out too large to index anything.
    #[inline]
    pub fn index(&self, row: usize, column: usize) -> usize {
        let at = self.row(0, row).wrapping_offset(self.columns.offset(column));
        // SAFETY: `Axis::offset` checks each index, and a view's elements are aligned.
        let value = unsafe {
            match self.dtype {
                DType::I32 => i64::from(*at.cast::<i32>()),
                DType::I64 => *at.cast::<i64>(),
                _ => unreachable!("a matrix of integers"),
            }
        };
        usize::try_from(value).unwrap_or(usize::MAX)
    }
}

/// A writable [`Tensor`], which the tasks of a call share by each taking rows of its own.
pub(crate) struct TensorMut<'a>(Tensor<'a>);

impl<'a> TensorMut<'a> {
    /// `tensor` must have been made from `view`.
    pub fn new(view: &'a ViewMut<'_>, tensor: Tensor<'a>) -> Self {
        assert!(tensor.whole.origin == view.view().origin());
        Self(tensor)
    }

    pub fn layout(&self) -> &Tensor<'a> {
        &self.0
    }

    /// One item, to write. Several claims of an item may live at once, since tasks share it by heads, rows or columns.
    ///
    /// # Safety
    /// While the result lives, nothing else may use the elements that are read or written through it. Those are the
    /// rows that its methods are asked for, within the columns that [`PlaneMut::slice_columns`] has left.
    pub unsafe fn claim(&self, item: usize) -> PlaneMut<'a> {
        PlaneMut(self.0.item(item))
    }
}

/// A [`Plane`] whose holder may write the elements that it uses.
pub(crate) struct PlaneMut<'a>(Plane<'a>);

impl<'a> PlaneMut<'a> {
    /// As [`Plane::dense`].
    pub fn dense(lines: &'a mut [Line], dtype: DType, shape: [usize; 3]) -> Self {
        Self(Plane::over(lines.as_mut_ptr().cast(), size_of_val(lines), dtype, shape))
    }

    pub fn slice_columns(self, columns: Range<usize>) -> Self {
        Self(self.0.slice_columns(columns))
    }

    pub fn set<T: Real>(&mut self, head: usize, row: usize, column: usize, value: T) {
        let plane = &self.0;
        // SAFETY: `Axis::offset` checks each index, and the constructors grant the right to write.
        unsafe {
            scalar::write(
                plane.dtype,
                plane.row(head, row).offset(plane.columns.offset(column)).cast_mut(),
                value,
            )
        }
    }

    /// Part of a row as a slice. The plane must hold initialised, dense rows of `T`.
    #[inline]
    pub fn slice<T: Real>(&mut self, head: usize, row: usize, columns: Range<usize>) -> &mut [T] {
        let plane = self.0.slice_columns(columns);
        assert!(T::is(plane.dtype) && plane.has_dense_rows() && plane.columns.size > 0);
        // SAFETY: the type and the indices were just checked, and the constructors grant the right to write.
        unsafe { std::slice::from_raw_parts_mut(plane.row(head, row).cast_mut().cast(), plane.columns.size) }
    }

    /// Lists rows for writing as [`Rows::interleave`] does, in the room of `list`.
    #[inline]
    pub fn list<'r>(
        &'r mut self,
        list: &'r mut Rows<'a>,
        heads: Range<usize>,
        part: Range<usize>,
    ) -> RowsMut<'r> {
        RowsMut(list.clear().interleave(&self.0, heads, part))
    }
}
