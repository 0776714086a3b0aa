//! Quantising and dequantising, for `eaves.quantize` and `eaves.Quantized`.

use eaves::Options;
use pyo3::prelude::*;

use crate::array::Array;
use crate::{Object, host};

/// Writes the numbers of `x` to `out`. Either may be an `eaves.Quantized`.
#[pyfunction]
pub fn convert(x: &Object<'_>, out: &Object<'_>) -> PyResult<()> {
    let (from, mut to) = (Array::stored_input("x", x)?, Array::stored_output("out", out)?);
    let work = from.elements().max(to.elements());
    let (from, to) = (from.view()?, to.view_mut()?);
    host::run(x.py(), Options::new(), None, work, |options| eaves::convert(&from, to, options))
}

/// The shape of an array of any kind, which must be uint8.
#[pyfunction]
pub fn byte_shape(data: &Object<'_>) -> PyResult<Vec<usize>> {
    Ok(Array::byte_shape("data", data)?.into_vec())
}
