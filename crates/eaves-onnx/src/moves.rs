//! The operators that only move elements, as changes of a layout.

use crate::array::layout::{self, Layout, Shape, broadcast, checked, count};
use crate::{Result, ensure};

pub enum Move {
    Expand,
    /// With a scalar index.
    Gather {
        axis: i64,
    },
    /// Repeats each index of axis 1, until there are as many as the operand says: key heads for their query heads.
    Groups,
    Reshape {
        allow_zero: bool,
    },
    Slice,
    /// One output of ONNX's.
    Split {
        axis: i64,
        part: usize,
        parts: usize,
    },
    Squeeze,
    /// An order with fewer axes than the array applies to the last.
    Transpose {
        order: Shape,
    },
    Unsqueeze,
}

pub struct Cut {
    axis: usize,
    start: usize,
    size: usize,
    step: isize,
}

/// A move, checked against the shape that it applies to.
pub enum Change {
    Reshape(Shape),
    Repeat(Shape),
    Transpose(Shape),
    /// And then the shape.
    Slice(Vec<Cut>, Shape),
}

impl Change {
    pub fn apply(&self, layout: &Layout) -> Option<Layout> {
        match self {
            Self::Reshape(shape) => Some(layout.reshaped(shape)),
            Self::Repeat(shape) => layout.repeated(shape),
            Self::Transpose(order) => layout.transposed(order),
            Self::Slice(cuts, shape) => {
                let slice =
                    |layout: Layout, cut: &Cut| layout.sliced(cut.axis, cut.start, cut.size, cut.step);
                Some(cuts.iter().try_fold(layout.clone(), slice)?.reshaped(shape))
            }
        }
    }

    fn slice(shape: &[usize], cuts: Vec<Cut>) -> Self {
        let mut shape = Shape::from_slice(shape);
        cuts.iter().for_each(|cut| shape[cut.axis] = cut.size);
        Self::Slice(cuts, shape)
    }
}

/// Counts a negative index from the end.
pub fn index(index: i64, size: usize) -> Result<usize> {
    let found =
        if index < 0 { size.checked_sub(index.unsigned_abs() as usize) } else { index.try_into().ok() };
    Ok(found
        .filter(|&found| found < size)
        .ok_or_else(|| format!("there is no index {index} among {size}"))?)
}

fn axes(given: &[i64], rank: usize) -> Result<Shape> {
    let axes: Shape = given.iter().map(|&axis| index(axis, rank)).collect::<Result<_>>()?;
    ensure!((0..axes.len()).all(|i| !axes[..i].contains(&axes[i])), "axes {given:?} repeat");
    Ok(axes)
}

fn sizes(given: &[i64]) -> Result<Shape> {
    ensure!(given.iter().all(|&size| size >= 0), "{given:?} has a negative size");
    checked(given.iter().map(|&size| size as usize).collect())
}

fn reshaped(shape: &[usize], wanted: &[i64], allow_zero: bool) -> Result<Shape> {
    let size = |(axis, &size): (usize, &i64)| match size {
        0 if !allow_zero => shape.get(axis).map_or(-1, |&own| own as i64),
        -1 => 1,
        _ => size,
    };
    let mut new = sizes(&wanted.iter().enumerate().map(size).collect::<Vec<_>>())?;
    if let Some(free) = wanted.iter().position(|&size| size == -1) {
        // As in ONNX Runtime, an empty array keeps the sizes of its other axes.
        let nonzero = |shape: &[usize]| shape.iter().map(|&size| size.max(1)).product::<usize>();
        new[free] =
            if count(&new) == 0 { nonzero(shape) / nonzero(&new) } else { count(shape) / count(&new) };
    }
    ensure!(count(&new) == count(shape), "an array of shape {shape:?} cannot be reshaped to {wanted:?}");
    Ok(new)
}

fn cut(axis: usize, size: usize, [start, end, step]: [i64; 3]) -> Result<Cut> {
    ensure!(step != 0, "a slice has a step of zero");
    let (size, step, backwards) = (size as i128, i128::from(step), i128::from(step < 0));
    let from_start = |index: i64| i128::from(index) + if index < 0 { size } else { 0 };
    let start = from_start(start).min(size - backwards).max(0);
    let end = from_start(end).min(size - backwards).max(-backwards);
    let taken =
        if size == 0 { 0 } else { (((end - start) * step.signum() + step.abs() - 1) / step.abs()).max(0) };
    Ok(Cut {
        axis,
        start: start as usize,
        size: taken as usize,
        step: if taken > 1 { step as isize } else { 1 },
    })
}

impl Move {
    /// `lists` are the operands after the first.
    pub fn change(&self, shape: &[usize], lists: &[Option<Vec<i64>>]) -> Result<Change> {
        let optional = |place: usize| lists.get(place).and_then(Option::as_deref);
        let (needed, rank) = (|place| optional(place).ok_or("an operand is missing"), shape.len());
        Ok(match *self {
            Self::Expand => Change::Repeat(broadcast(shape, &sizes(needed(0)?)?)?),
            Self::Gather { axis } => {
                let (axis, &[only]) = (index(axis, rank)?, needed(0)?) else {
                    return Err("Gather needs a single index".into());
                };
                let cut = Cut { axis, start: index(only, shape[axis])?, size: 1, step: 1 };
                Change::Slice(vec![cut], layout::joined(&shape[..axis], &shape[axis + 1..]))
            }
            Self::Groups => match (shape, &sizes(needed(0)?)?[..]) {
                (&[items, own, rows, width], &[heads]) if heads.checked_rem(own) == Some(0) => {
                    Change::Repeat(checked(Shape::from_slice(&[items, heads, rows, width]))?)
                }
                (_, heads) => {
                    return Err(format!("keys of shape {shape:?} cannot serve {heads:?} heads").into());
                }
            },
            Self::Reshape { allow_zero } => Change::Reshape(reshaped(shape, needed(0)?, allow_zero)?),
            Self::Slice => {
                let (starts, ends) = (needed(0)?, needed(1)?);
                let (first, ones) = (Vec::from_iter(0..starts.len() as i64), vec![1; starts.len()]);
                let (axes, steps) =
                    (axes(optional(2).unwrap_or(&first), rank)?, optional(3).unwrap_or(&ones));
                ensure!(
                    [ends.len(), axes.len(), steps.len()] == [starts.len(); 3],
                    "a slice's lists differ in length"
                );
                let cuts =
                    (0..starts.len()).map(|i| cut(axes[i], shape[axes[i]], [starts[i], ends[i], steps[i]]));
                Change::slice(shape, cuts.collect::<Result<_>>()?)
            }
            Self::Split { axis, part, parts } => {
                let axis = index(axis, rank)?;
                let (whole, even) = (shape[axis], shape[axis].div_ceil(parts));
                let mut ends = [part, part + 1].map(|parts| parts.saturating_mul(even).min(whole));
                if let Some(given) = optional(0) {
                    let given = sizes(given)?;
                    ensure!(
                        given.len() == parts && given.iter().sum::<usize>() == whole,
                        "{given:?} is no split of {whole}"
                    );
                    ends = [part, part + 1].map(|parts| given[..parts].iter().sum());
                }
                Change::slice(shape, vec![Cut { axis, start: ends[0], size: ends[1] - ends[0], step: 1 }])
            }
            Self::Squeeze => {
                let gone = match optional(0) {
                    Some(given @ [_, ..]) => axes(given, rank)?,
                    _ => (0..rank).filter(|&axis| shape[axis] == 1).collect(),
                };
                ensure!(
                    gone.iter().all(|&axis| shape[axis] == 1),
                    "axes {gone:?} of {shape:?} cannot be squeezed"
                );
                Change::Reshape(
                    (0..rank).filter(|axis| !gone.contains(axis)).map(|axis| shape[axis]).collect(),
                )
            }
            Self::Transpose { ref order } if order.is_empty() => Change::Transpose((0..rank).rev().collect()),
            Self::Transpose { ref order } => {
                ensure!(order.len() <= rank, "an array of shape {shape:?} cannot be transposed by {order:?}");
                let kept = rank - order.len();
                Change::Transpose((0..kept).chain(order.iter().map(|axis| kept + axis)).collect())
            }
            Self::Unsqueeze => {
                let (mut new, mut shape) =
                    (axes(needed(0)?, rank + needed(0)?.len())?, Shape::from_slice(shape));
                new.sort_unstable();
                new.into_iter().for_each(|axis| shape.insert(axis, 1));
                Change::Reshape(shape)
            }
        })
    }
}
