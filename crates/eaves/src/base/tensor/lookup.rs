//! Reading a table at indices that come from data.

use std::cell::Cell;

use super::Plane;
use crate::base::{DType, Real, scalar};

impl Plane<'_> {
    /// The row-major index of an element of the first head, if there is such an element.
    #[inline]
    pub fn position<T: Real>(&self, row: T, column: T) -> Option<usize> {
        let (row, column) = (row.to_index(), column.to_index());
        (row < self.rows.size && column < self.columns.size).then(|| row * self.columns.size + column)
    }

    /// Reads the first head at each row and column, with a bool as 0 or 1. Returns whether all are in range; the others
    /// give zero.
    #[inline(never)]
    pub fn look_up<T: Real>(&self, [rows, columns, to]: [&[Cell<T>]; 3]) -> bool {
        let mut are_inside = true;
        macro_rules! each {
            ($dtype:expr, |$value:ident| $number:expr) => {
                for ((row, column), to) in rows.iter().zip(columns).zip(to) {
                    let (row, column) = (row.get().to_index(), column.get().to_index());
                    if row < self.rows.size && column < self.columns.size {
                        let offset = self.rows.offset(row) + self.columns.offset(column);
                        // SAFETY: both indices are in range, and there is a first head.
                        let $value: T = unsafe { scalar::read($dtype, self.origin.offset(offset)) };
                        to.set($number);
                    } else {
                        to.set(T::ZERO);
                        are_inside = false;
                    }
                }
            };
        }
        assert!(self.heads.size > 0);
        match self.dtype {
            DType::F32 => each!(DType::F32, |value| value),
            DType::Bool => each!(DType::Bool, |bias| if bias == T::ZERO { T::ONE } else { T::ZERO }),
            other => each!(other, |value| value),
        }
        are_inside
    }
}
