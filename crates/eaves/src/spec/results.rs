//! Checks of the arrays that hold results: outputs, gradients, and the parts of a merge.

use super::WIDEST;
use super::variant::check_per_head;
use crate::base::{DType, Form, Result, ensure, error};

/// Checks that an array of floats has exactly this shape.
#[inline(never)]
pub(crate) fn check_like(name: &str, form: Form<'_>, shape: &[usize]) -> Result<()> {
    ensure!(form.dtype.is_wide_float(), Type, "{name} is {}, but must be f32, bf16, f16 or f64", form.dtype);
    ensure!(form.shape == shape, Value, "{name} has shape {:?}, but needs {shape:?}", form.shape);
    Ok(())
}

/// Checks that two arrays hold the same numbers, whether or not in blocks.
#[inline(never)]
pub(crate) fn check_conversion(from: Form<'_>, to: Form<'_>) -> Result<()> {
    let [from_numbers, to_numbers] = [from, to].map(|Form { shape, dtype }| {
        let (width, rows) = shape.split_last().unwrap_or((&1, &[]));
        (rows, width.saturating_mul(dtype.numbers()))
    });
    let ((_, width), per_block) = (from_numbers, to.dtype.numbers());
    ensure!(width <= WIDEST, Value, "the width is {width}, but the limit is {WIDEST}");
    ensure!(
        width.is_multiple_of(per_block),
        Value,
        "the width is {width}, but {} needs a multiple of {per_block}",
        to.dtype
    );
    ensure!(
        from_numbers == to_numbers,
        Value,
        "{:?} in {} and {:?} in {} do not hold the same numbers",
        from.shape,
        from.dtype,
        to.shape,
        to.dtype
    );
    Ok(())
}

/// Checks the type of lse or stats, which is the type computed in.
#[inline(never)]
pub(crate) fn check_per_row_type(name: &str, dtype: DType, double: bool) -> Result<()> {
    let needed = if double { DType::F64 } else { DType::F32 };
    ensure!(dtype == needed, Type, "{name} is {dtype}, but must be {needed}");
    Ok(())
}

/// Checks the shape that a merge's outputs share, and gives its batch axes and its heads, rows and width.
pub(crate) fn check_merge<'s>(
    shape: &'s [usize],
    sinks: Option<&[f64]>,
) -> Result<(&'s [usize], [usize; 3])> {
    let (batch, last) = match *shape {
        [ref batch @ .., heads, rows, width @ ..=WIDEST] => (batch, [heads, rows, width]),
        [rows, width @ ..=WIDEST] => (&[][..], [1, rows, width]),
        _ => {
            return Err(error!(
                Value,
                "outs have shape {shape:?}, but need [..., length, width], at most {WIDEST} wide"
            ));
        }
    };
    if let Some(sinks) = sinks {
        check_per_head("sinks", sinks, last[0])?;
    }
    Ok((batch, last))
}
