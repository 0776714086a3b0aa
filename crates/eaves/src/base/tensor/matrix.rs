//! The strided operand of a GEMM.

use std::marker::PhantomData;
use std::ops::Range;

use super::{Plane, PlaneMut};
use crate::base::{DType, Real};

/// A two-dimensional array of `T` with any strides, all of whose elements are readable.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, T> {
    origin: *const T,
    shape: [usize; 2],
    strides: [isize; 2],
    borrow: PhantomData<&'a [T]>,
}

impl<'a, T> Matrix<'a, T> {
    #[inline]
    pub fn new(data: &'a [T], rows: usize, columns: usize, stride: usize) -> Self {
        assert!(rows == 0 || (rows - 1) * stride + columns <= data.len());
        Self {
            origin: data.as_ptr(),
            shape: [rows, columns],
            strides: [stride as isize, 1],
            borrow: PhantomData,
        }
    }

    #[inline]
    pub fn slice_rows(mut self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.shape[0]);
        self.origin = self.origin.wrapping_offset((rows.start as isize).wrapping_mul(self.strides[0]));
        self.shape[0] = rows.len();
        self
    }

    #[inline]
    pub fn slice_columns(self, columns: Range<usize>) -> Self {
        self.transposed().slice_rows(columns).transposed()
    }

    #[inline]
    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// Whether the other has the same shape and strides.
    #[inline(always)]
    pub fn is_like(&self, other: &Self) -> bool {
        let ([rows, columns], [down, across]) = (self.shape, self.strides);
        (rows, columns, down, across) == (other.shape[0], other.shape[1], other.strides[0], other.strides[1])
    }

    #[inline(always)]
    pub fn origin(&self) -> *const T {
        self.origin
    }

    #[inline(always)]
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    #[inline(always)]
    pub fn strides(&self) -> [isize; 2] {
        self.strides
    }
}

/// A [`Matrix`] whose elements may be written.
pub(crate) struct MatrixMut<'a, T>(Matrix<'a, T>);

impl<'a, T> MatrixMut<'a, T> {
    /// Rows that follow each other.
    pub fn new(data: &'a mut [T], rows: usize, columns: usize) -> Self {
        let matrix = Matrix::new(data, rows, columns, columns);
        let (shape, strides) = (matrix.shape, matrix.strides);
        Self(Matrix { origin: data.as_mut_ptr(), shape, strides, borrow: PhantomData })
    }

    pub fn slice_columns(&mut self, columns: Range<usize>) -> MatrixMut<'_, T> {
        MatrixMut(Matrix { ..self.0 }.slice_columns(columns))
    }

    #[inline(always)]
    pub fn matrix(&self) -> &Matrix<'_, T> {
        &self.0
    }
}

impl<'a> PlaneMut<'a> {
    /// A head's rows, as [`Plane::matrix`].
    pub fn matrix(self, head: usize) -> Option<MatrixMut<'a, f32>> {
        self.0.matrix(head, 0..self.0.rows(), DType::F32).map(MatrixMut)
    }
}

impl<'a> Plane<'a> {
    /// Some rows where they lie, if they are dense rows of `dtype` that make whole, aligned elements of `T`.
    pub fn matrix<T: Real>(&self, head: usize, rows: Range<usize>, dtype: DType) -> Option<Matrix<'a, T>> {
        let (part, bytes) = (self.slice_rows(rows), self.columns.size * dtype.size());
        let origin = part.origin.wrapping_offset(self.heads.offset(head));
        let is_whole = (origin.addr() | bytes | self.rows.stride as usize).is_multiple_of(size_of::<T>());
        (self.dtype == dtype && self.has_dense_rows() && is_whole).then(|| Matrix {
            origin: origin.cast(),
            shape: [part.rows.size, bytes / size_of::<T>()],
            strides: [self.rows.stride / size_of::<T>() as isize, 1],
            borrow: PhantomData,
        })
    }
}
