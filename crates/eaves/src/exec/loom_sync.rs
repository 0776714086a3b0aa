//! `sync` on loom's primitives, with what loom lacks: `SeqCst` accesses, and threads that never end.

use std::cell::Cell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::LockResult;
use std::sync::atomic::Ordering::{self, SeqCst};

use std::time::Duration;

pub(super) use loom::sync::Mutex;
use loom::sync::{MutexGuard, atomic};

pub(super) const MOST_THREADS: usize = 3;

// Loom runs all the threads of a model on one real thread, so they share this and tests do not.
std::thread_local!(static ENDED: Cell<bool> = const { Cell::new(false) });
loom::thread_local!(static WROTE_SEQ_CST: Cell<bool> = Cell::new(false));

/// Unwinds a worker out of its endless loop.
struct Ended;

/// Runs `test` in every interleaving that has at most so many preemptions.
pub(super) fn explore(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.check(move || {
        ENDED.set(false);
        test();
    });
}

/// From now on a thread that would sleep ends instead. Loom would call the idle workers a deadlock.
pub(super) fn end_threads() {
    loom::stop_exploring();
    ENDED.set(true);
}

pub(super) fn spawn(serve: impl FnOnce() + Send + 'static) -> io::Result<()> {
    loom::thread::spawn(|| match catch_unwind(AssertUnwindSafe(serve)) {
        Err(payload) if !payload.is::<Ended>() => resume_unwind(payload),
        _ => (),
    });
    Ok(())
}

pub(super) fn publish(word: &AtomicUsize, value: usize) {
    word.store(value, SeqCst);
}

/// One look covers both outcomes of spinning.
pub(super) fn spin_until(_: Duration, ready: &mut impl FnMut() -> bool) -> bool {
    ready()
}

#[derive(Default)]
pub(super) struct Condvar(loom::sync::Condvar);

impl Condvar {
    pub fn wait<'a, T>(&self, guard: MutexGuard<'a, T>) -> LockResult<MutexGuard<'a, T>> {
        if ENDED.get() {
            drop(guard);
            resume_unwind(Box::new(Ended));
        }
        self.0.wait(guard)
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// Loom treats a `SeqCst` access as acquire-release, which lets a load overtake the thread's last write.
/// So a fence goes between the two, but only if both are `SeqCst`: weakening either still fails the check.
fn before_load(order: Ordering) {
    if order == SeqCst && WROTE_SEQ_CST.with(Cell::take) {
        atomic::fence(SeqCst);
    }
}

fn after_write(order: Ordering) {
    WROTE_SEQ_CST.with(|wrote| wrote.set(order == SeqCst));
}

macro_rules! atomic {
    ($name:ident $(<$pointee:ident>)?, $value:ty) => {
        pub(super) struct $name$(<$pointee>)?(atomic::$name$(<$pointee>)?);

        impl$(<$pointee>)? Default for $name$(<$pointee>)? {
            fn default() -> Self {
                Self(Default::default())
            }
        }

        impl$(<$pointee>)? $name$(<$pointee>)? {
            pub fn load(&self, order: Ordering) -> $value {
                before_load(order);
                self.0.load(order)
            }

            pub fn store(&self, value: $value, order: Ordering) {
                self.0.store(value, order);
                after_write(order);
            }
        }
    };
}

atomic!(AtomicPtr<T>, *mut T);
atomic!(AtomicUsize, usize);

impl<T> AtomicPtr<T> {
    pub fn compare_exchange(
        &self,
        current: *mut T,
        new: *mut T,
        success: Ordering,
        failure: Ordering,
    ) -> Result<*mut T, *mut T> {
        self.0.compare_exchange(current, new, success, failure).inspect(|_| after_write(success))
    }
}

impl AtomicUsize {
    pub fn new(value: usize) -> Self {
        Self(atomic::AtomicUsize::new(value))
    }

    pub fn fetch_add(&self, step: usize, order: Ordering) -> usize {
        let before = self.0.fetch_add(step, order);
        after_write(order);
        before
    }

    pub fn fetch_update(
        &self,
        write: Ordering,
        read: Ordering,
        update: impl FnMut(usize) -> Option<usize>,
    ) -> Result<usize, usize> {
        before_load(read);
        self.0.fetch_update(write, read, update).inspect(|_| after_write(write))
    }
}
