//! Reading a table at indices that come from data.

use std::cell::Cell;

use super::Plane;
use crate::base::{DType, Real, scalar};

/// How a table's elements are read. Integers that no [`DType`] names come as another type of their size.
#[derive(Clone, Copy)]
pub(crate) enum Reading {
    /// As the table's type says, with a bool as 0 or 1.
    Plain,
    U8,
    I8,
    I16,
    /// An i64's bits, as those of an f64.
    Bits,
}

impl Plane<'_> {
    /// The row-major index of an element of the first head, if there is such an element.
    #[inline]
    pub fn position<T: Real>(&self, row: T, column: T) -> Option<usize> {
        let (row, column) = (row.to_index(), column.to_index());
        (row < self.rows.size && column < self.columns.size).then(|| row * self.columns.size + column)
    }

    /// Reads the first head at each row and column. Returns whether all are in range; the others give zero.
    #[inline(never)]
    pub fn look_up<T: Real>(&self, reading: Reading, [rows, columns, to]: [&[Cell<T>]; 3]) -> bool {
        let mut are_inside = true;
        macro_rules! each {
            (|$at:ident| $read:expr) => {
                for ((row, column), to) in rows.iter().zip(columns).zip(to) {
                    let (row, column) = (row.get().to_index(), column.get().to_index());
                    if row < self.rows.size && column < self.columns.size {
                        let offset = self.rows.offset(row) + self.columns.offset(column);
                        let $at = self.origin.wrapping_offset(offset);
                        // SAFETY: both indices are in range, there is a first head, and the match below reads no more
                        // than an element's size.
                        to.set(unsafe { $read });
                    } else {
                        to.set(T::ZERO);
                        are_inside = false;
                    }
                }
            };
        }
        assert!(self.heads.size > 0);
        match (reading, self.dtype) {
            (Reading::U8, _) => each!(|at| T::of_f32(at.read().into())),
            (Reading::I8, _) => each!(|at| T::of_f32(at.cast::<i8>().read().into())),
            (Reading::I16, DType::F16) => each!(|at| T::of_f32(at.cast::<i16>().read().into())),
            (Reading::Bits, DType::I64) => each!(|at| scalar::read(DType::F64, at)),
            (_, DType::F32) => each!(|at| scalar::read(DType::F32, at)),
            (_, DType::Bool) => each!(|at| if at.read() == 0 { T::ZERO } else { T::ONE }),
            (_, other) => each!(|at| scalar::read(other, at)),
        }
        are_inside
    }
}
