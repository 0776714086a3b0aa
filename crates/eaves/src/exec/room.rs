//! Room for a task's large local values. A host may call from a thread with 48 KB of stack, so they cannot lie there.

use std::mem::{MaybeUninit, needs_drop};

use crate::base::{Line, Rows};

/// Uninitialised memory, which is handed out from its start.
pub(crate) struct Room<'s>(pub(super) &'s mut [MaybeUninit<Line>]);

impl<'s> Room<'s> {
    /// The bytes that this many values take.
    pub const fn bytes<U>(count: usize) -> usize {
        (count * size_of::<U>()).next_multiple_of(size_of::<Line>())
    }

    /// What is placed in the result is given back when that ends.
    #[inline]
    pub fn lend(&mut self) -> Room<'_> {
        Room(self.0)
    }

    /// Panics if they do not fit.
    #[inline(always)]
    fn take<U>(&mut self, count: usize) -> &'s mut [MaybeUninit<U>] {
        const { assert!(!needs_drop::<U>() && align_of::<U>() <= align_of::<Line>()) };
        let lines = count.saturating_mul(size_of::<U>()).div_ceil(size_of::<Line>());
        let taken = self.0.split_off_mut(..lines).expect("room for each value");
        // SAFETY: those lines are ours alone, and large and aligned enough.
        unsafe { std::slice::from_raw_parts_mut(taken.as_mut_ptr().cast(), count) }
    }

    /// Places `count` values.
    #[inline(always)]
    pub fn place<U>(&mut self, count: usize, mut value: impl FnMut() -> U) -> &'s mut [U] {
        let slots = self.take::<U>(count);
        slots.iter_mut().for_each(|slot| _ = slot.write(value()));
        // SAFETY: each was just written.
        unsafe { std::slice::from_raw_parts_mut(slots.as_mut_ptr().cast(), count) }
    }

    /// Places an option, as `None`.
    #[inline(always)]
    pub fn none<U>(&mut self) -> &'s mut Option<U> {
        self.take(1)[0].write(None)
    }

    /// Places empty lists of rows.
    #[inline(always)]
    pub fn lists<'a, const N: usize>(&mut self) -> &'s mut [Rows<'a>; N] {
        Rows::empty_in(&mut self.take(1)[0])
    }
}
