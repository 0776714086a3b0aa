//! Where the elements of an array lie.
//!
//! A layout lists nested loops that reach the elements in row-major order. They need not match the axes, so reshaping is
//! always free: heads that are merged with the batch after a transpose, or repeated for their group, stay where they are.

use smallvec::{SmallVec, smallvec};

use crate::{Result, ensure};

pub type Shape = SmallVec<[usize; 6]>;
pub type Strides = SmallVec<[isize; 6]>;
type Loops = SmallVec<[Loop; 6]>;

#[derive(Clone, Copy, PartialEq)]
pub struct Loop {
    pub size: usize,
    pub stride: isize,
}

#[derive(PartialEq)]
pub struct Layout {
    pub offset: usize,
    pub shape: Shape,
    /// Outermost first. None has size one, and no two could be merged. An empty array has none.
    loops: Loops,
}

/// A `SmallVec` clones element by element.
impl Clone for Layout {
    fn clone(&self) -> Self {
        self.reshaped(&self.shape)
    }
}

/// The number of elements, of a shape that has passed [`checked`].
#[inline(never)]
pub fn count(shape: &[usize]) -> usize {
    shape.iter().product()
}

pub fn checked(shape: Shape) -> Result<Shape> {
    let count = shape.iter().try_fold(1_isize, |n, &size| n.checked_mul(size.max(1).try_into().ok()?));
    ensure!(count.is_some(), "shape {shape:?} has too many elements");
    Ok(shape)
}

pub fn joined(first: &[usize], last: &[usize]) -> Shape {
    first.iter().chain(last).copied().collect()
}

/// The shape that both broadcast to.
pub fn broadcast(a: &[usize], b: &[usize]) -> Result<Shape> {
    let (long, short) = if a.len() < b.len() { (b, a) } else { (a, b) };
    let mut shape = Shape::from_slice(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        ensure!(*size == other || *size == 1 || other == 1, "shapes {a:?} and {b:?} do not broadcast");
        *size = if *size == 1 { other } else { *size };
    }
    checked(shape)
}

/// The numbers of elements after which each axis steps, and the count of all.
pub fn periods(shape: &[usize]) -> impl Iterator<Item = usize> {
    shape.iter().rev().scan(1, |period, size| {
        *period *= size;
        Some(*period)
    })
}

/// The fewest axes that have all these periods, if each divides the next.
pub fn axes_with(periods: impl Iterator<Item = usize>) -> Option<Shape> {
    let mut periods: SmallVec<[usize; 32]> = periods.chain([1]).collect();
    periods.sort_unstable();
    periods.dedup();
    periods
        .windows(2)
        .rev()
        .map(|pair| (pair[1].checked_rem(pair[0])? == 0).then(|| pair[1] / pair[0]))
        .collect()
}

impl Layout {
    pub fn new(offset: usize, shape: &[usize], loops: impl IntoIterator<Item = Loop>) -> Self {
        let mut merged = Loops::new();
        for Loop { size, stride } in loops.into_iter().filter(|each| each.size > 1 && !shape.contains(&0)) {
            match merged.last_mut() {
                Some(outer) if Some(outer.stride) == stride.checked_mul(size as isize) => {
                    *outer = Loop { size: outer.size * size, stride };
                }
                _ => merged.push(Loop { size, stride }),
            }
        }
        Self { offset, shape: Shape::from_slice(shape), loops: merged }
    }

    pub fn dense(shape: &[usize]) -> Self {
        Self::new(0, shape, [Loop { size: count(shape), stride: 1 }])
    }

    pub fn loops(&self) -> &[Loop] {
        &self.loops
    }

    #[inline(never)]
    pub fn count(&self) -> usize {
        count(&self.shape)
    }

    pub fn periods(&self) -> impl Iterator<Item = usize> {
        self.loops.iter().rev().scan(1, |period, each| {
            *period *= each.size;
            Some(*period)
        })
    }

    /// The place of the element with this row-major index.
    pub fn at(&self, mut index: usize) -> usize {
        self.loops.iter().rev().fold(self.offset, |place, each| {
            let steps = index % each.size;
            index /= each.size;
            place.wrapping_add_signed(steps as isize * each.stride)
        })
    }

    /// From the first place that is reached to the last.
    #[inline(never)]
    pub fn span(&self) -> std::ops::Range<usize> {
        let reach = self.loops.iter().map(|each| (each.size - 1) as isize * each.stride);
        let (below, above) = reach.fold((0, 0), |(below, above), x| (below + x.min(0), above + x.max(0)));
        self.offset.wrapping_add_signed(below)..self.offset.wrapping_add_signed(above) + 1
    }

    /// Dense runs that hold just the elements, in any order: the layout of their starts, and their length.
    pub fn runs(&self) -> (Self, usize) {
        let forwards = self.loops.iter().map(|each| Loop { stride: each.stride.abs(), ..*each });
        let (mut loops, mut run): (Loops, _) = (forwards.filter(|each| each.stride != 0).collect(), 1);
        loops.sort_unstable_by_key(|each| -each.stride);
        while let Some(inner) = loops.last().copied().filter(|inner| inner.stride as usize <= run) {
            run += (inner.size - 1) * inner.stride as usize;
            loops.pop();
        }
        (Self::new(self.span().start, &loops.iter().map(|each| each.size).collect::<Shape>(), loops), run)
    }

    /// One stride for each of these axes, which have as many elements, if that can describe the layout.
    pub fn strides(&self, axes: &[usize]) -> Option<Strides> {
        let mut strides: Strides = smallvec![0; axes.len()];
        let (mut loops, mut rest) = (self.loops.iter().rev(), Loop { size: 1, stride: 0 });
        for (stride, &size) in strides.iter_mut().zip(axes).rev() {
            if size > 1 && !axes.contains(&0) {
                rest = if rest.size == 1 { *loops.next()? } else { rest };
                rest.size.is_multiple_of(size).then_some(())?;
                *stride = rest.stride;
                rest = Loop { size: rest.size / size, stride: rest.stride.wrapping_mul(size as isize) };
            }
        }
        Some(strides)
    }

    /// The loops of each axis, unless one straddles two axes.
    fn by_axis(&self) -> Option<Vec<Loops>> {
        let mut axes: Vec<Loops> = self.shape.iter().map(|_| Loops::new()).collect();
        let (mut loops, mut rest) = (self.loops.iter().rev(), Loop { size: 1, stride: 0 });
        for (own, &(mut left)) in axes.iter_mut().zip(&self.shape).rev().filter(|_| self.count() > 0) {
            while left > 1 {
                rest = if rest.size == 1 { *loops.next()? } else { rest };
                let size = left.min(rest.size);
                left.max(rest.size).is_multiple_of(size).then_some(())?;
                own.insert(0, Loop { size, stride: rest.stride });
                (left, rest) = (
                    left / size,
                    Loop { size: rest.size / size, stride: rest.stride.wrapping_mul(size as isize) },
                );
            }
        }
        Some(axes)
    }

    /// `shape` has as many elements.
    #[inline(never)]
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        Self { offset: self.offset, shape: Shape::from_slice(shape), loops: Loops::from_slice(&self.loops) }
    }

    pub fn transposed(&self, order: &[usize]) -> Option<Self> {
        let (axes, shape) = (self.by_axis()?, order.iter().map(|&axis| self.shape[axis]).collect::<Shape>());
        Some(Self::new(self.offset, &shape, order.iter().flat_map(|&axis| axes[axis].iter().copied())))
    }

    /// Repeats each element along each axis, so that it has that of `shape`. New axes go in front.
    pub fn repeated(&self, shape: &[usize]) -> Option<Self> {
        if self.count() == count(shape) || count(shape) == 0 {
            return Some(Self::new(self.offset, shape, self.loops.iter().copied()));
        }
        let (new, own) = shape.split_at(shape.len() - self.shape.len());
        let repeats = own.iter().zip(&self.shape).map(|(size, own)| Loop { size: size / own, stride: 0 });
        let loops =
            self.by_axis()?.into_iter().zip(repeats).flat_map(|(own, more)| own.into_iter().chain([more]));
        Some(Self::new(self.offset, shape, [Loop { size: count(new), stride: 0 }].into_iter().chain(loops)))
    }

    /// Takes `size` indices of an axis, which must all exist.
    pub fn sliced(&self, axis: usize, start: usize, size: usize, step: isize) -> Option<Self> {
        if size == self.shape[axis] && step == 1 {
            return Some(self.clone());
        }
        let (mut axes, mut shape) = (self.by_axis()?, self.shape.clone());
        let stride = match axes[axis][..] {
            [] => 0,
            [only] => only.stride,
            _ => return None,
        };
        (axes[axis], shape[axis]) = (smallvec![Loop { size, stride: stride.wrapping_mul(step) }], size);
        let offset = if size == 0 { 0 } else { self.offset.wrapping_add_signed(start as isize * stride) };
        Some(Self::new(offset, &shape, axes.into_iter().flatten()))
    }

    /// For a layout that permutes a dense array: where that array's elements go when this one is stored densely.
    pub fn inverse(&self, shape: &[usize]) -> Self {
        let stored = self.loops.iter().rev().zip([1].into_iter().chain(self.periods()));
        let mut loops: SmallVec<[_; 6]> = stored.collect();
        loops.sort_unstable_by_key(|(each, _)| -each.stride);
        Self::new(
            0,
            shape,
            loops.into_iter().map(|(each, period)| Loop { size: each.size, stride: period as isize }),
        )
    }
}
