//! Where numbered threads sleep, to be woken all at once.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::exec::sync::{AtomicUsize, Condvar, Mutex, publish};

#[repr(align(128))]
pub(super) struct Bell {
    /// The lowest number among the sleepers. It changes only under the lock.
    lowest: AtomicUsize,
    lock: Mutex<()>,
    rung: Condvar,
}

impl Default for Bell {
    fn default() -> Self {
        Self { lowest: AtomicUsize::new(usize::MAX), lock: Mutex::default(), rung: Condvar::default() }
    }
}

impl Bell {
    /// Sleeps unless it is ready, and may return before it is. `ready` must read with `SeqCst`.
    pub fn sleep(&self, number: usize, ready: &mut dyn FnMut() -> bool) {
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        // Either `ring` sees this sleeper, or `ready` sees what was written before the ring.
        publish(&self.lowest, self.lowest.load(Relaxed).min(number));
        if !ready() {
            drop(self.rung.wait(guard));
        }
    }

    /// Wakes all sleepers, if any has a number below `end`. What they wait for must have been written with `SeqCst`.
    #[inline]
    pub fn ring(&self, end: usize) {
        if self.lowest.load(SeqCst) < end {
            self.wake_all();
        }
    }

    pub fn wake_all(&self) {
        let guard = self.lock.lock();
        self.lowest.store(usize::MAX, SeqCst);
        drop(guard);
        self.rung.notify_all();
    }
}
