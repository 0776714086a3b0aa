//! The pool's shared state, threads and waiting: all that `loom_sync` replaces for model checking.

pub(super) use std::sync::atomic::{AtomicPtr, AtomicUsize};
pub(super) use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};
use std::{hint, io, ptr, thread};

use super::Worker;

/// Long enough to bridge the gap between a model's operators, short enough to leave a core to others.
const SPIN: Duration = Duration::from_micros(50);
const STACK_BYTES: usize = 2 << 20;

pub(super) static FIRST_WORKER: AtomicPtr<Worker> = AtomicPtr::new(ptr::null_mut());
pub(super) static WORKER_COUNT: AtomicUsize = AtomicUsize::new(0);

pub(super) fn spawn(serve: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name("eaves".into()).stack_size(STACK_BYTES).spawn(serve).map(drop)
}

/// Gives up, with `false`, when it is time to sleep instead.
pub(super) fn spin_until(ready: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return true;
            }
            hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > SPIN {
            return false;
        }
    }
}
