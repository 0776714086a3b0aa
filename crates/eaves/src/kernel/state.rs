//! The softmax state: attention over some of the keys, before it is normalised.
//!
//! States over disjoint keys merge into the state over all of them (Milakov and Gimelshein, 2018). That
//! joins the chunks of keys, a sink, and the parts that a caller merges.

use crate::base::Real;
use crate::micro::OnlineSoftmax;
pub(super) use crate::micro::State;
use crate::simd::MAX_LANES;

/// A row's largest score, and its sum of `exp(score - max)`.
#[derive(Clone, Copy)]
pub(super) struct RowState<T> {
    pub max: T,
    pub sum: T,
}

impl<T: Real> RowState<T> {
    /// Of a single score, such as a sink, or of normalised values with this lse. At -inf there is none.
    pub(super) fn single(score: T) -> Self {
        Self { max: score, sum: if score == T::HIDDEN { T::ZERO } else { T::ONE } }
    }

    /// The joint state, and the factors that rescale each one's weighted values to it.
    #[inline]
    pub(super) fn merge(self, other: Self) -> (Self, [T; 2]) {
        let max = self.max.max(other.max);
        let [own, theirs] = [relative(self.max, max), relative(other.max, max)];
        (Self { max, sum: self.sum * own + other.sum * theirs }, [own, theirs])
    }

    pub(super) fn lse(self) -> T {
        self.max + self.sum.ln()
    }
}

/// `exp(score - max)`, which is 1 where both are -inf.
pub(super) fn relative<T: Real>(score: T, max: T) -> T {
    if score == max { T::ONE } else { (score - max).exp() }
}

/// The rows and the stride of a [`State`].
#[derive(Clone, Copy)]
pub(super) struct StateShape {
    pub rows: usize,
    pub stride: usize,
}

impl StateShape {
    /// The length of the buffer behind one.
    pub(super) fn len(self) -> usize {
        self.rows * self.stride + 2 * self.rows.next_multiple_of(MAX_LANES)
    }

    #[inline]
    pub(super) fn over<T>(self, buffer: &mut [T]) -> State<'_, T> {
        let (weighted, rest) = buffer.split_at_mut(self.rows * self.stride);
        let lanes = self.rows.next_multiple_of(MAX_LANES);
        let (max, sum) = rest[..2 * lanes].split_at_mut(lanes);
        State { weighted, max, sum, stride: self.stride }
    }
}

impl<T: Real> State<'_, T> {
    /// One of the same shape in another buffer.
    pub(super) fn alike<'b>(&self, buffer: &'b mut [T]) -> State<'b, T> {
        let (weighted, rest) = buffer.split_at_mut(self.weighted.len());
        let (max, sum) = rest[..2 * self.max.len()].split_at_mut(self.max.len());
        State { weighted, max, sum, stride: self.stride }
    }

    /// Makes it the state over no keys.
    pub(super) fn clear(&mut self) {
        self.weighted.fill(T::ZERO);
        self.max.fill(T::HIDDEN);
        self.sum.fill(T::ZERO);
    }

    pub(super) fn values(&mut self, row: usize) -> &mut [T] {
        &mut self.weighted[row * self.stride..][..self.stride]
    }

    #[inline]
    pub(super) fn get(&self, row: usize) -> RowState<T> {
        RowState { max: self.max[row], sum: self.sum[row] }
    }

    #[inline]
    pub(super) fn set(&mut self, row: usize, state: RowState<T>) {
        (self.max[row], self.sum[row]) = (state.max, state.sum);
    }

    /// The sums of `count` rows from `first` on.
    pub(super) fn sums(&self, first: usize, count: usize) -> &[T] {
        &self.sum[first..first + count]
    }

    /// Takes the maxima and sums of `count` rows from `first` on.
    pub(super) fn record(&mut self, first: usize, count: usize, softmax: &OnlineSoftmax<T>) {
        self.max[first..first + count].copy_from_slice(&softmax.max[..count]);
        self.sum[first..first + count].copy_from_slice(&softmax.sum[..count]);
    }
}
