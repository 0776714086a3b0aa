//! The softmax state: attention over some of the keys, before it is normalised.
//!
//! States over disjoint keys merge into the state over all of them (Milakov and Gimelshein, 2018). That one merge
//! joins the chunks of a task, the tasks of a split, a sink, and the parts that a caller merges.

use crate::base::Real;
use crate::isa::Routines;
use crate::micro::OnlineSoftmax;

/// A row's largest score, and its sum of `exp(score - max)`.
#[derive(Clone, Copy)]
pub(super) struct RowState<T> {
    pub max: T,
    pub sum: T,
}

impl<T: Real> RowState<T> {
    /// Of a single score, such as a sink, or of normalised values with this lse. At -inf there is none.
    pub fn single(score: T) -> Self {
        Self { max: score, sum: if score == T::HIDDEN { T::ZERO } else { T::ONE } }
    }

    /// The joint state, and the factors that rescale each one's weighted values to it.
    #[inline]
    pub fn merge(self, other: Self) -> (Self, [T; 2]) {
        let max = self.max.max(other.max);
        let [own, theirs] = [relative(self.max, max), relative(other.max, max)];
        (Self { max, sum: self.sum * own + other.sum * theirs }, [own, theirs])
    }

    pub fn lse(self) -> T {
        self.max + self.sum.ln()
    }
}

/// `exp(score - max)`, which is 1 where both are -inf.
pub(super) fn relative<T: Real>(score: T, max: T) -> T {
    if score == max { T::ONE } else { (score - max).exp() }
}

/// A [`RowState`] for each row, with the values weighted by `exp(score - max)`.
pub(super) struct State<'s, T> {
    /// `[row][stride]`
    pub weighted: &'s mut [T],
    max: &'s mut [T],
    sum: &'s mut [T],
    pub stride: usize,
}

/// The rows and the stride of a [`State`].
#[derive(Clone, Copy)]
pub(super) struct StateShape {
    pub rows: usize,
    pub stride: usize,
}

impl StateShape {
    /// The length of the buffer behind one.
    pub fn len(self) -> usize {
        self.rows * (self.stride + 2)
    }

    pub fn over<T>(self, buffer: &mut [T]) -> State<'_, T> {
        let (weighted, rest) = buffer.split_at_mut(self.rows * self.stride);
        let (max, sum) = rest[..2 * self.rows].split_at_mut(self.rows);
        State { weighted, max, sum, stride: self.stride }
    }
}

impl<T: Real> State<'_, T> {
    pub fn shape(&self) -> StateShape {
        StateShape { rows: self.max.len(), stride: self.stride }
    }

    pub fn values(&mut self, row: usize) -> &mut [T] {
        &mut self.weighted[row * self.stride..][..self.stride]
    }

    #[inline]
    pub fn get(&self, row: usize) -> RowState<T> {
        RowState { max: self.max[row], sum: self.sum[row] }
    }

    #[inline]
    pub fn set(&mut self, row: usize, state: RowState<T>) {
        (self.max[row], self.sum[row]) = (state.max, state.sum);
    }

    /// The sums of `count` rows from `first` on.
    pub fn sums(&self, first: usize, count: usize) -> &[T] {
        &self.sum[first..first + count]
    }

    /// Takes the maxima and sums of `count` rows from `first` on.
    pub fn record(&mut self, first: usize, count: usize, softmax: &OnlineSoftmax<T>) {
        self.max[first..first + count].copy_from_slice(&softmax.max[..count]);
        self.sum[first..first + count].copy_from_slice(&softmax.sum[..count]);
    }

    /// Takes in the first `rows` rows of a state over other keys. One over no keys changes no bit.
    pub fn merge(&mut self, routines: &Routines<T>, rows: usize, other: &mut State<'_, T>) {
        for row in 0..rows {
            let (joint, [own, theirs]) = self.get(row).merge(other.get(row));
            routines.axpby(self.values(row), own, other.values(row), theirs);
            self.set(row, joint);
        }
    }
}
