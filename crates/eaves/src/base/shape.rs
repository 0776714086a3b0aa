//! Shapes, strides and broadcasting.

use std::ops::Deref;

use smallvec::SmallVec;

use super::DType;

pub(crate) type Shape = SmallVec<[usize; 5]>;
pub(super) type Strides = SmallVec<[isize; 5]>;

/// The most axes that an array may have, as in NumPy and torch.
pub const MOST_AXES: usize = 64;

/// An array's shape and type, without its elements.
#[derive(Clone, Copy)]
pub(crate) struct Form<'a> {
    pub shape: &'a [usize],
    pub dtype: DType,
}

/// The strides, in elements, of a dense array whose last axis is innermost. They saturate for a shape that is
/// too large, which a view then refuses.
pub fn row_major_strides(shape: &[usize]) -> impl Deref<Target = [isize]> + use<> {
    let mut strides = Strides::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis].try_into().unwrap_or(isize::MAX));
    }
    strides
}

/// The shape that all of these broadcast to.
pub(crate) fn broadcast(shapes: &[&[usize]]) -> Option<Shape> {
    let mut joint = Shape::from_elem(1, shapes.iter().map(|shape| shape.len()).max()?);
    for shape in shapes {
        for (joint, &size) in joint.iter_mut().rev().zip(shape.iter().rev()) {
            if *joint == 1 {
                *joint = size;
            } else if size != 1 && size != *joint {
                return None;
            }
        }
    }
    Some(joint)
}

/// Whether `shape` broadcasts to the axes of `batch` followed by those of `last`.
pub(crate) fn broadcasts_to(shape: &[usize], batch: &[usize], last: &[usize]) -> bool {
    let whole = batch.iter().chain(last).rev();
    shape.len() <= batch.len() + last.len()
        && shape.iter().rev().zip(whole).all(|(&own, &whole)| own == 1 || own == whole)
}
