//! Element-wise operations whose result is stored as compactly as their operands.
//!
//! An axis along which all operands are broadcast is computed once. A matrix that is constant along its diagonals, as causal
//! masks and windows are, is stored as one number for each diagonal, and read with strides of -1 and 1.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::layout::{Layout, Loop, Shape, Strides, axes_with, count};
use super::{Array, Data, Operation};
use crate::Result;

/// Arrays of one shape, on axes along which each has a single stride.
pub struct Operands<'a> {
    shape: Shape,
    /// At least two.
    axes: Shape,
    arrays: Vec<(Array<'a>, Strides)>,
    /// Whether the result is constant along the diagonals of the last two axes.
    by_diagonal: bool,
}

impl<'a> Operands<'a> {
    /// The shape has elements.
    pub fn new(arrays: &[Array<'a>], shape: &[usize]) -> Result<Self> {
        let mut arrays = arrays.iter().map(|array| array.repeated(shape)).collect::<Result<Vec<_>>>()?;
        let periods = arrays.iter().flat_map(|array| array.layout.periods());
        let mut axes = match axes_with(periods.chain([count(shape)])) {
            Some(axes) => axes,
            None => {
                arrays = arrays.iter().map(Array::copied).collect::<Result<_>>()?;
                smallvec![count(shape)]
            }
        };
        axes.insert_many(0, std::iter::repeat_n(1, 2_usize.saturating_sub(axes.len())));
        let with_strides =
            |array: Array<'a>| Some((array.layout.strides(&axes)?, array)).map(|(a, b)| (b, a));
        let arrays: Vec<_> =
            arrays.into_iter().map(with_strides).collect::<Option<_>>().ok_or("no strides")?;
        let by_diagonal = arrays.iter().all(|(_, strides)| matches!(strides[..], [.., a, b] if a == -b))
            && arrays.iter().any(|(_, strides)| strides.last() != Some(&0));
        Ok(Self { shape: Shape::from_slice(shape), axes, arrays, by_diagonal })
    }

    /// Notices a comparison or difference of the queries' positions with the keys'.
    pub fn for_operation(arrays: &[Array<'a>], shape: &[usize], operation: Operation) -> Result<Self> {
        let mut operands = Self::new(arrays, shape)?;
        if operation.depends_on_difference() && arrays.len() == 2 {
            let along = [operands.counts_along(0), operands.counts_along(1)];
            operands.by_diagonal |= matches!(along, [Some(a), Some(b)] if a != b);
        }
        Ok(operands)
    }

    /// The one of the last two axes along which an operand counts up by one, if it is broadcast along the other.
    fn counts_along(&self, operand: usize) -> Option<usize> {
        let ((array, strides), outer) = (&self.arrays[operand], self.axes.len() - 2);
        let (Data::Integers(all), axis) = (&*array.data, outer + usize::from(strides[outer] == 0)) else {
            return None;
        };
        if strides[axis] == 0 || strides[outer..].iter().all(|&stride| stride != 0) {
            return None;
        }
        let loops = self.axes.iter().zip(strides).filter(|(_, stride)| **stride != 0);
        let loops = loops.map(|(&size, &stride)| Loop { size, stride });
        let sizes: Shape = loops.clone().map(|each| each.size).collect();
        let distinct = Layout::new(array.layout.offset, &sizes, loops);
        let counts_up = |start: usize| {
            let at = |step: usize| all[start.wrapping_add_signed(step as isize * strides[axis])];
            (1..self.axes[axis]).all(|step| at(0).checked_add(step as i64) == Some(at(step)))
        };
        (0..count(&sizes)).step_by(self.axes[axis]).all(|row| counts_up(distinct.at(row))).then_some(axis)
    }

    /// The size of each axis in the result's storage. The diagonals count as the last axis.
    fn stored_axes(&self) -> Shape {
        let varies = |axis: usize| self.arrays.iter().any(|(_, strides)| strides[axis] != 0);
        let mut stored: Shape =
            self.axes.iter().enumerate().map(|(axis, &size)| if varies(axis) { size } else { 1 }).collect();
        if let ([.., rows, columns], true) = (&mut stored[..], self.by_diagonal) {
            (*rows, *columns) = (1, *rows + *columns - 1);
        }
        stored
    }

    /// Whether the result would outgrow the operands, as where padding meets a window.
    pub fn widens(&self) -> bool {
        count(&self.stored_axes()) > self.arrays.iter().map(|(array, _)| array.stored()).sum()
    }

    /// Whether one is a bias with a number for each score, which is better left where it is.
    pub fn has_matrix_of_floats(&self) -> bool {
        self.arrays.iter().any(|(array, _)| matches!(*array.data, Data::Floats(_)) && array.is_matrix())
    }

    pub fn apply(&self, operation: Operation) -> Result<Array<'a>> {
        self.map(|rows| operation.apply_to_rows(rows))
    }

    /// `function` gets a row of each operand, and gives the result's.
    pub fn map(&self, function: impl Fn(&[Data<'_>]) -> Result<Data<'static>>) -> Result<Array<'a>> {
        let (stored, last) = (self.stored_axes(), self.axes.len() - 1);
        // The diagonals are read up the first column, and then along the first row.
        let climb = if self.by_diagonal { self.axes[last - 1] - 1 } else { 0 };
        let mut result: Option<Data<'static>> = None;
        for row in 0..count(&stored[..last]) {
            for (up, len) in
                [(climb, climb), (0, stored[last] - climb)].into_iter().filter(|(_, len)| *len > 0)
            {
                let rows = self.arrays.iter().map(|(array, strides)| {
                    let (mut rest, mut steps) = (row, up as isize * strides[last - 1]);
                    for (size, stride) in stored[..last].iter().zip(strides).rev() {
                        (rest, steps) = (rest / size, steps + (rest % size) as isize * stride);
                    }
                    let step = if up > 0 { -strides[last - 1] } else { strides[last] };
                    array.data.row(array.layout.offset.wrapping_add_signed(steps), step, len)
                });
                let part = function(&rows.collect::<SmallVec<[_; 3]>>())?;
                match &mut result {
                    Some(result) => result.append(&part, count(&stored))?,
                    None => result = Some(part),
                }
            }
        }
        let data = result.ok_or("an operation has no elements")?;
        if data.other_than([data.get(0); 2]).is_none() {
            return Ok(Array::full(data.get(0), &self.shape));
        }
        let mut strides = Layout::dense(&stored).strides(&stored).ok_or("no strides")?;
        if self.by_diagonal {
            strides[last - 1] = -1;
        }
        let loops = self.axes.iter().zip(strides).map(|(&size, stride)| Loop { size, stride });
        Ok(Array { data: Arc::new(data), layout: Layout::new(climb, &self.shape, loops) })
    }
}

impl<'a> Array<'a> {
    /// `shape` is that of the result, and has elements.
    pub fn computed(operation: Operation, operands: &[Self], shape: &[usize]) -> Result<Self> {
        Operands::for_operation(operands, shape, operation)?.apply(operation)
    }

    /// Stores a matrix of bools by its diagonals, if it is constant along them. Older models keep their causal mask so.
    pub fn by_diagonals(&self) -> Self {
        let (&[.., rows, columns], Data::Bools(bytes)) = (self.shape(), &*self.data) else {
            return self.clone();
        };
        let matrices = count(&self.shape()[..self.shape().len() - 2]);
        let Some(&[0, step @ (1..), 1]) = self.layout.strides(&[matrices, rows, columns]).as_deref() else {
            return self.clone();
        };
        let row = |index: usize| &bytes[self.layout.offset + index * step as usize..][..columns];
        if (1..rows).any(|index| row(index)[1..] != row(index - 1)[..columns - 1]) {
            return self.clone();
        }
        let diagonals = (1..rows).rev().map(|index| row(index)[0]).chain(row(0).iter().copied());
        let loops = [(matrices, 0), (rows, -1), (columns, 1)].map(|(size, stride)| Loop { size, stride });
        Self {
            data: Arc::new(Data::Bools(diagonals.collect())),
            layout: Layout::new(rows - 1, self.shape(), loops),
        }
    }
}
