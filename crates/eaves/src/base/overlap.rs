//! Whether arrays share memory.

use smallvec::SmallVec;

use super::{Result, View, ensure};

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
