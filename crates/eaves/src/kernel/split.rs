//! Where the tasks of a split over keys leave their softmax states, for whichever ends last to merge.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use crate::base::{Result, reserve};
use crate::plan::Split;

pub(super) struct Slots<T>(Vec<Slot<T>>);

struct Slot<T> {
    states: Mutex<Vec<T>>,
    /// In the first sibling's slot: how many have ended.
    ended: AtomicUsize,
}

impl<T> Slot<T> {
    fn swap(&self, new: Vec<T>) -> Vec<T> {
        std::mem::replace(&mut *self.states.lock().unwrap_or_else(PoisonError::into_inner), new)
    }
}

impl<T> Slots<T> {
    pub fn new(count: usize) -> Result<Self> {
        let mut slots = Vec::new();
        reserve(&mut slots, count)?;
        slots.resize_with(count, || Slot { states: Mutex::default(), ended: AtomicUsize::new(0) });
        Ok(Self(slots))
    }

    /// Leaves a task's states. The last sibling to do so gets those of all, in order.
    pub fn deposit(&self, split: &Split, states: Vec<T>) -> Option<impl Iterator<Item = Vec<T>>> {
        let siblings = &self.0[split.siblings.clone()];
        self.0[split.own].swap(states);
        let is_last = siblings[0].ended.fetch_add(1, Ordering::AcqRel) + 1 == siblings.len();
        is_last.then(|| siblings.iter().map(|slot| slot.swap(Vec::new())))
    }
}
