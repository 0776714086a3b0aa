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
