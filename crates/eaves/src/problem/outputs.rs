//! Checks of the arrays that a call writes.

use smallvec::SmallVec;

use super::Problem;
use crate::error::{ensure, error};
use crate::tensor::{Tensor, TensorMut};
use crate::{DType, Result, View, ViewMut};

/// Checks that an array of floats has exactly this shape.
#[inline(never)]
pub(crate) fn check_like(name: &str, view: &View<'_>, shape: &[usize]) -> Result<()> {
    ensure!(
        view.dtype().is_wide_float(),
        Type,
        "{name} is {}, but must be f32, bf16, f16 or f64",
        view.dtype()
    );
    ensure!(view.shape() == shape, Value, "{name} has shape {:?}, but needs {shape:?}", view.shape());
    Ok(())
}

/// Checks the type of lse or stats, which is the type computed in.
#[inline(never)]
pub(crate) fn check_per_row_type(name: &str, view: &View<'_>, double: bool) -> Result<()> {
    let needed = if double { DType::F64 } else { DType::F32 };
    ensure!(view.dtype() == needed, Type, "{name} is {}, but must be {needed}", view.dtype());
    Ok(())
}

/// The size and absolute byte stride of each axis that is stepped.
fn steps<'v>(view: &'v View<'_>) -> impl Iterator<Item = (usize, usize)> + 'v {
    let axes = view.shape().iter().zip(view.strides()).filter(|(size, _)| **size > 1);
    axes.map(|(&size, stride)| (size, stride.unsigned_abs() * view.dtype().size()))
}

/// False only where each axis steps over everything that the finer ones reach.
fn may_overlap_itself(view: &View<'_>) -> bool {
    let mut axes: SmallVec<[(usize, usize); 5]> = steps(view).collect();
    let mut reach = view.dtype().size();
    while let Some(finest) = (0..axes.len()).min_by_key(|&axis| axes[axis].1) {
        let (size, stride) = axes.swap_remove(finest);
        if stride < reach {
            return true;
        }
        reach += (size - 1) * stride;
    }
    false
}

/// False where the arrays lie apart, or interleave as slices of one buffer do.
fn may_overlap(a: &View<'_>, b: &View<'_>) -> bool {
    let (first, second) = (a.bytes(), b.bytes());
    let interleave = |period: usize| {
        let reach = |view: &View<'_>| {
            let within = steps(view).filter(|(_, stride)| stride % period != 0);
            within.map(|(size, stride)| (size - 1) * stride).sum::<usize>() + view.dtype().size()
        };
        let distance = (second.start % period + period - first.start % period) % period;
        reach(a) <= distance && reach(b) <= period - distance
    };
    first.start < second.end
        && second.start < first.end
        && !steps(a).any(|(_, stride)| stride > 0 && interleave(stride))
}

/// Checks that no output shares memory with itself, another output or an input.
#[inline(never)]
pub(crate) fn check_apart(
    outputs: &[Option<(&str, &View<'_>)>],
    inputs: &[Option<(&str, &View<'_>)>],
) -> Result<()> {
    for (index, output) in outputs.iter().enumerate() {
        let Some((name, view)) = output.filter(|(_, view)| !view.is_empty()) else { continue };
        ensure!(
            !may_overlap_itself(view),
            Value,
            "{name} overlaps itself: it has shape {:?} and strides {:?}",
            view.shape(),
            view.strides()
        );
        for (other, input) in inputs.iter().flatten() {
            ensure!(!may_overlap(view, input), Value, "{name} overlaps {other}, but needs memory of its own");
        }
        for (other, earlier) in outputs[..index].iter().flatten() {
            ensure!(
                !may_overlap(view, earlier),
                Value,
                "{name} overlaps {other}, but needs memory of its own"
            );
        }
    }
    Ok(())
}

impl<'a> Problem<'a> {
    /// Checks an input with a row for each query, `width` wide or without that axis.
    #[inline(never)]
    pub fn per_query(&self, name: &str, view: &View<'a>, width: Option<usize>) -> Result<Tensor<'a>> {
        check_like(name, view, &self.shape_per_query(width))?;
        let layout = self.query_layout();
        let last = layout.order(self.heads(), self.q.rows(), width.unwrap_or(1));
        Tensor::new(view, &self.batch, last, layout, width.is_some())
            .ok_or_else(|| error!(Value, "{name} does not fit the queries"))
    }

    /// The same for an output.
    pub fn per_query_mut(
        &self,
        name: &str,
        view: &'a ViewMut<'_>,
        width: Option<usize>,
    ) -> Result<TensorMut<'a>> {
        Ok(TensorMut::new(view, self.per_query(name, view.view(), width)?))
    }

    /// [`check_apart`], with the problem's own inputs.
    pub fn check_outputs_apart(&self, outputs: &[Option<(&str, &View<'_>)>]) -> Result<()> {
        check_apart(outputs, &self.inputs)
    }
}
