//! The order in which the softmax states of chunks are merged.
//!
//! It is a binary tree over the chunks' indices: 0 with 1 and 2 with 3, then those two, and so on, without the chunks that
//! are hidden. A task's chunks are a subtree, so any cut into tasks gives the same bits, and tasks merge their states in
//! parallel, as they end.

use std::sync::{Mutex, PoisonError};

use super::Context;
use super::state::{State, StateShape};
use crate::base::{Real, Result, collected, copied};
use crate::plan::Branch;

/// A height above all others.
const ROOT: usize = 1 << (usize::BITS - 1);

/// One task's states that are yet to be merged: a stack, as in a binary counter.
pub(super) struct Tree<'t, T: 'static> {
    context: &'t Context<'t, T>,
    /// The rows that count, which may be fewer than the shape's.
    rows: usize,
    shape: StateShape,
    stack: &'t mut [T],
    /// One bit for each two neighbours on the stack, at the height where they will meet.
    heights: usize,
    last_chunk: Option<usize>,
}

impl<'t, T: Real> Tree<'t, T> {
    /// The most states on the stack for these chunks.
    pub fn depth(first: usize, last: usize) -> usize {
        (first ^ last).checked_ilog2().map_or(1, |height| height as usize + 2).min(last - first + 1)
    }

    #[inline]
    pub fn new(context: &'t Context<'t, T>, rows: usize, shape: StateShape, stack: &'t mut [T]) -> Self {
        Self { context, rows, shape, stack, heights: 0, last_chunk: None }
    }

    /// Where to put the state of a chunk, which must follow those before it.
    #[inline]
    pub fn push(&mut self, chunk: usize) -> State<'_, T> {
        if let Some(last) = self.last_chunk.replace(chunk) {
            let height = 1 << (last ^ chunk).ilog2();
            self.merge_below(height);
            self.heights |= height;
        }
        self.shape.over(&mut self.stack[self.heights.count_ones() as usize * self.shape.len()..])
    }

    #[inline]
    fn merge_below(&mut self, height: usize) {
        while self.heights & (height - 1) != 0 {
            let (lower, top) = self.stack.split_at_mut(self.heights.count_ones() as usize * self.shape.len());
            let below = lower.len() - self.shape.len();
            merge(self.context, (self.rows, self.shape), &mut lower[below..], top);
            self.heights &= self.heights - 1;
        }
    }

    /// Merges all states so far, and says whether their values are finite. No chunk may follow.
    #[inline]
    pub fn is_finite(&mut self) -> bool {
        self.merge_below(ROOT);
        self.last_chunk.is_none()
            || self.context.routines.all_finite(&self.stack[..self.rows * self.shape.stride])
    }

    pub fn clear(&mut self) {
        (self.heights, self.last_chunk) = (0, None);
    }

    /// The state of all chunks of the block, unless another task has yet to end. Then that one gets it.
    #[inline]
    pub fn finish(
        mut self,
        joins: &Joins<'_, T>,
        mut branch: Option<Branch>,
    ) -> Result<Option<State<'t, T>>> {
        self.merge_below(ROOT);
        let own = &mut self.stack[..self.shape.len()];
        if self.last_chunk.is_none() {
            self.shape.over(own).clear();
        }
        while let Some(Branch { join, is_first }) = branch {
            let Some(mut other) = joins.meet(join, own)? else { return Ok(None) };
            if is_first {
                merge(self.context, (self.rows, self.shape), own, &mut other);
            } else {
                merge(self.context, (self.rows, self.shape), &mut other, own);
                own.copy_from_slice(&other);
            }
            branch = joins.above[join];
        }
        Ok(Some(self.shape.over(own)))
    }
}

#[inline]
fn merge<T: Real>(
    context: &Context<'_, T>,
    (rows, shape): (usize, StateShape),
    into: &mut [T],
    later: &mut [T],
) {
    context.routines.merge(&mut shape.over(into), &shape.over(later), rows);
    context.merged(rows);
}

/// Where two subtrees of different tasks meet. The first to arrive leaves its state for the other.
pub(super) struct Joins<'a, T> {
    above: &'a [Option<Branch>],
    waiting: Vec<Mutex<Option<Vec<T>>>>,
}

impl<'a, T: Real> Joins<'a, T> {
    pub fn new(above: &'a [Option<Branch>]) -> Result<Self> {
        Ok(Self { above, waiting: collected(above.iter().map(|_| Ok(Mutex::default())))? })
    }

    /// The other side's state, if it was here first.
    #[inline(never)]
    fn meet(&self, join: usize, state: &[T]) -> Result<Option<Vec<T>>> {
        let mut waiting = self.waiting[join].lock().unwrap_or_else(PoisonError::into_inner);
        let other = waiting.take();
        if other.is_none() {
            *waiting = Some(copied(state)?);
        }
        Ok(other)
    }
}
