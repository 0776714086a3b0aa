//! Shared state, threads and waiting: all that `loom_sync` replaces for model checking.

use std::sync::atomic::Ordering::SeqCst;
pub(super) use std::sync::atomic::{AtomicPtr, AtomicUsize};
pub(super) use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};
use std::{hint, io, thread};

pub(super) const MOST_THREADS: usize = 1024;
const STACK_BYTES: usize = 2 << 20;

pub(super) fn spawn(serve: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name("eaves".into()).stack_size(STACK_BYTES).spawn(serve).map(drop)
}

/// A `SeqCst` store that a `SeqCst` load follows. QEMU on x86 lets Arm's load overtake a plain one, though no Arm CPU
/// may. On x86 both are the same instruction.
#[inline]
pub(super) fn publish(word: &AtomicUsize, value: usize) {
    word.swap(value, SeqCst);
}

/// Gives up, with `false`, after about this long.
#[inline]
pub(super) fn spin_until(patience: Duration, ready: &mut impl FnMut() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return true;
            }
            hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() >= patience {
            return false;
        }
    }
}
