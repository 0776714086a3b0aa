//! Options that are numbers, or short lists of them.

use pyo3::exceptions::{PyMemoryError, PyOverflowError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyRange, PyTuple};
use smallvec::SmallVec;

use crate::Object;
use crate::array::{Shape, helpers, refuse_masked};
use crate::error::{wrong_type, wrong_value};
use crate::once::intern;

/// NumPy's limit. It also ends the descent into a list that holds itself.
const MAX_RANK: usize = 64;

fn is_number(value: &Object<'_>) -> bool {
    value.is_instance_of::<PyInt>() || value.is_instance_of::<PyFloat>()
}

/// A masked array of one element converts to a number, masked or not.
fn check_unmasked(name: &str, value: &Object<'_>) -> PyResult<()> {
    if is_number(value) { Ok(()) } else { refuse_masked(name, value) }
}

pub fn flag(name: &str, value: &Object<'_>) -> PyResult<bool> {
    value.extract().map_err(|_| wrong_type(name, value, "a bool"))
}

pub fn float(name: &str, value: &Object<'_>) -> PyResult<f64> {
    check_unmasked(name, value)?;
    value.extract().map_err(|_| wrong_type(name, value, "a number"))
}

pub fn integer(name: &str, value: &Object<'_>) -> PyResult<i64> {
    check_unmasked(name, value)?;
    match value.extract::<i64>() {
        Ok(integer) if !value.is_instance_of::<PyBool>() => Ok(integer),
        Err(error) if error.is_instance_of::<PyOverflowError>(value.py()) => {
            Err(wrong_value(name, value, "within the range of int64"))
        }
        _ => Err(wrong_type(name, value, "an integer")),
    }
}

/// Any 64 bits, signed or not.
pub fn bits(name: &str, value: &Object<'_>) -> PyResult<u64> {
    check_unmasked(name, value)?;
    value.extract().or_else(|_| integer(name, value).map(i64::cast_unsigned))
}

pub fn count(name: &str, value: &Object<'_>) -> PyResult<usize> {
    integer(name, value)?.try_into().map_err(|_| wrong_value(name, value, "a count that is not negative"))
}

/// A number, a nested sequence or an array, flattened in row-major order.
pub struct Numbers<T> {
    name: &'static str,
    values: SmallVec<[T; 4]>,
    shape: Shape,
}

type Reader<T> = fn(&str, &Object<'_>) -> PyResult<T>;

impl<T: Copy> Numbers<T> {
    pub fn read(name: &'static str, value: &Object<'_>, reader: Reader<T>) -> PyResult<Self> {
        let mut numbers = Self { name, values: SmallVec::new(), shape: Shape::new() };
        numbers.gather(value, 0, reader)?;
        Ok(numbers)
    }

    /// As [`read`](Self::read), for an option with at most one axis.
    pub fn read_flat(name: &'static str, value: &Object<'_>, reader: Reader<T>) -> PyResult<Self> {
        let numbers = Self::read(name, value, reader)?;
        if numbers.shape.len() > 1 { Err(numbers.misshapen("at most one axis")) } else { Ok(numbers) }
    }

    fn gather(&mut self, value: &Object<'_>, depth: usize, reader: Reader<T>) -> PyResult<()> {
        let py = value.py();
        let ragged = |name| PyValueError::new_err(format!("{name} is ragged; its rows must be equally long"));
        if value.is_instance_of::<PyList>()
            || value.is_instance_of::<PyTuple>()
            || value.is_instance_of::<PyRange>()
        {
            let length = value.len().map_err(|_| wrong_value(self.name, value, "short enough to count"))?;
            if depth == self.shape.len() && self.values.is_empty() && depth < MAX_RANK {
                self.shape.push(length);
            }
            if self.shape.get(depth) != Some(&length) {
                return Err(ragged(self.name));
            }
            return value.try_iter()?.try_for_each(|item| self.gather(&item?, depth + 1, reader));
        }
        if !is_number(value) && value.hasattr(intern!(py, "__dlpack__"))? {
            return self.gather(&helpers(py)?.call_method1("as_list", (self.name, value))?, depth, reader);
        }
        if depth != self.shape.len() {
            return Err(ragged(self.name));
        }
        if self.values.is_empty() {
            // The first number settles the shape. A range, or a list that repeats a row, may be far larger than memory.
            let count = self.shape.iter().fold(1_usize, |count, &size| count.saturating_mul(size));
            let too_many =
                |_| PyMemoryError::new_err(format!("could not allocate the {count} values of {}", self.name));
            self.values.try_reserve_exact(count).map_err(too_many)?;
        }
        self.values.push(reader(self.name, value)?);
        Ok(())
    }

    pub fn values(&self) -> &[T] {
        &self.values
    }

    /// The core sees only the count, so it could not tell `[2, 3]` from `[3, 2]`.
    pub fn check_batch(&self, batch: &[usize]) -> PyResult<()> {
        let stepped = |size: &&usize| **size != 1;
        let fits = self.shape.len() < 2
            || self.values.len() <= 1
            || self.shape.iter().filter(stepped).eq(batch.iter().filter(stepped));
        if fits { Ok(()) } else { Err(self.misshapen(&format!("the batch's shape, {batch:?}"))) }
    }

    fn misshapen(&self, needs: &str) -> PyErr {
        PyValueError::new_err(format!("{} has shape {:?}; it must have {needs}", self.name, self.shape))
    }
}
