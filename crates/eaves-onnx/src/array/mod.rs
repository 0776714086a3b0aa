//! Strided arrays, which borrow ONNX Runtime's tensors or share small results.

mod data;
mod elementwise;
pub mod layout;
mod number;

use std::sync::Arc;

pub use data::{Data, collected};
use eaves::{DType, View};
pub use elementwise::Operands;
use layout::{Layout, Loop};
pub use number::{Number, Operation, Type};

use crate::{Result, ensure};

#[derive(Clone)]
pub struct Array<'a> {
    pub data: Arc<Data<'a>>,
    pub layout: Layout,
}

/// A vector that will hold `len` elements, or an error.
pub fn room_for<T>(len: usize) -> Result<Vec<T>> {
    let mut room = Vec::new();
    ensure!(room.try_reserve_exact(len).is_ok(), "there is no memory for {len} numbers");
    Ok(room)
}

pub fn filled<T: Clone>(len: usize, value: T) -> Result<Vec<T>> {
    let mut copies = room_for(len)?;
    copies.resize(len, value);
    Ok(copies)
}

impl<'a> Array<'a> {
    pub fn new(data: Data<'a>, shape: &[usize]) -> Self {
        Self { data: Arc::new(data), layout: Layout::dense(shape) }
    }

    /// One number everywhere.
    pub fn full(number: Number, shape: &[usize]) -> Self {
        let data = match number {
            Number::Float(x) => Data::Floats(vec![x].into()),
            Number::Integer(x) => Data::Integers(vec![x].into()),
            Number::Bool(x) => Data::Bools(vec![x.into()].into()),
        };
        let everywhere = Loop { size: layout::count(shape), stride: 0 };
        Self { data: Arc::new(data), layout: Layout::new(0, shape, [everywhere]) }
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// The element with this row-major index.
    pub fn get(&self, index: usize) -> Number {
        self.data.get(self.layout.at(index))
    }

    pub fn numbers(&self) -> impl ExactSizeIterator<Item = Number> {
        (0..self.layout.count()).map(|index| self.get(index))
    }

    /// The number, if only one is stored.
    #[inline(never)]
    pub fn uniform(&self) -> Option<Number> {
        (self.layout.count() > 0 && self.layout.span().len() == 1).then(|| self.get(0))
    }

    /// The first stored number that is none of these.
    pub fn other_than(&self, numbers: [Number; 2]) -> Option<Number> {
        let (starts, run) = self.layout.runs();
        (0..starts.count()).find_map(|index| self.data.row(starts.at(index), 1, run).other_than(numbers))
    }

    /// At most how many different places it reads.
    pub fn stored(&self) -> usize {
        let loops = self.layout.loops().iter().filter(|each| each.stride != 0);
        loops.map(|each| each.size).product::<usize>().min(self.layout.span().len())
    }

    /// Whether it stores a number for each query and key.
    pub fn is_matrix(&self) -> bool {
        let &[.., rows @ 2..=usize::MAX, columns @ 2..=usize::MAX] = self.shape() else {
            return false;
        };
        let strides = self.layout.strides(&[self.layout.count() / (rows * columns), rows, columns]);
        self.stored() >= rows * columns && !matches!(strides.as_deref(), Some([_, 0, _] | [_, _, 0]))
    }

    pub fn floats(&self) -> Result<&[f32]> {
        match &*self.data {
            Data::Floats(all) => Ok(all),
            _ => Err("an array that must hold floats does not".into()),
        }
    }

    pub fn with_layout(&self, layout: Layout) -> Self {
        Self { data: self.data.clone(), layout }
    }

    pub fn reshaped(&self, shape: &[usize]) -> Self {
        self.with_layout(self.layout.reshaped(shape))
    }

    /// Changes the layout. If `change` cannot, it gets that of a dense copy.
    pub fn moved(&self, change: impl Fn(&Layout) -> Option<Layout>) -> Result<Self> {
        if let Some(layout) = change(&self.layout) {
            return Ok(self.with_layout(layout));
        }
        let copy = self.copied()?;
        Ok(copy.with_layout(change(&copy.layout).ok_or("an array cannot be moved")?))
    }

    /// Broadcasts, or repeats each head for its group.
    pub fn repeated(&self, shape: &[usize]) -> Result<Self> {
        self.moved(|layout| layout.repeated(shape))
    }

    /// The same array, with a single stride for each of its last axes.
    pub fn with_strided_last(&self, axes: usize) -> Result<Self> {
        let last = &self.shape()[self.shape().len() - axes..];
        self.moved(|layout| {
            let is_whole = |period| layout::periods(last).any(|end| period == end);
            let fits = |period: usize| is_whole(period) || period.is_multiple_of(layout::count(last));
            layout.periods().all(fits).then(|| layout.clone())
        })
    }

    fn copied(&self) -> Result<Self> {
        Ok(Self::new(Data::of(self.get(0), self.numbers())?, self.shape()))
    }

    /// Writes floats in row-major order, from this index on.
    pub fn copy_to(&self, mut index: usize, mut out: &mut [f32]) -> Result<()> {
        let run = self.layout.loops().last().filter(|inner| inner.stride == 1).map_or(1, |inner| inner.size);
        while !out.is_empty() {
            let (part, rest) = out.split_at_mut(out.len().min(run - index % run));
            part.copy_from_slice(&self.floats()?[self.layout.at(index)..][..part.len()]);
            (index, out) = (index + part.len(), rest);
        }
        Ok(())
    }

    /// Along an axis of this size, after which come `inner` elements. Attention never comes here.
    pub fn softmax(&self, size: usize, inner: usize, empty_is_zero: bool) -> Result<Self> {
        let mut all = filled(self.layout.count(), 0.0)?;
        self.copy_to(0, &mut all)?;
        for (matrix, column) in
            (0..all.len()).step_by(size * inner).flat_map(|at| (0..inner).map(move |i| (at, i)))
        {
            let row = &mut all[matrix + column..matrix + size * inner];
            if empty_is_zero && row.iter().step_by(inner).all(|&x| x <= f32::MIN) {
                row.iter_mut().step_by(inner).for_each(|x| *x = 0.0);
                continue;
            }
            let largest = row.iter().step_by(inner).fold(f32::NEG_INFINITY, |largest, &x| largest.max(x));
            let sum: f64 = row.iter().step_by(inner).map(|&x| f64::from(x - largest).exp()).sum();
            row.iter_mut().step_by(inner).for_each(|x| *x = (f64::from(*x - largest).exp() / sum) as f32);
        }
        Ok(Self::new(Data::Floats(all.into()), self.shape()))
    }

    /// eaves's view of these floats or bools.
    pub fn view(&self, offset: usize, shape: &[usize], strides: &[isize]) -> Result<View<'_>> {
        let Data::Bools(bytes) = &*self.data else {
            return Ok(View::strided(self.floats()?, offset, shape, strides)?);
        };
        let loops = shape.iter().zip(strides).map(|(&size, &stride)| Loop { size, stride });
        let origin = bytes.get(Layout::new(offset, shape, loops).span()).and(bytes.get(offset..));
        let origin = bytes.as_ptr().wrapping_add(origin.map(|_| offset).ok_or("a mask leaves its data")?);
        // SAFETY: the span that the view reaches was just found within the bytes, which are borrowed with it.
        Ok(unsafe { View::from_raw(origin, DType::Bool, shape, strides) }?)
    }
}
