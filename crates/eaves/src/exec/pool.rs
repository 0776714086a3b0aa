//! The threads that a call uses when its host brings none.
//!
//! Workers form a list that only grows, and each has one slot:
//!
//! ```text
//! null --caller offers--> job --worker accepts--> job | RUNNING --worker ends--> null
//!                          '---caller withdraws--> null
//! ```
//!
//! A caller only ever waits for a worker that is inside its job, so one that is busy, slow to wake
//! or never started costs parallelism and nothing else. Concurrent callers share the same workers.

#[cfg(all(test, loom))]
mod loom_sync;
#[cfg(all(test, loom))]
mod loom_tests;
#[cfg(not(all(test, loom)))]
mod sync;

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{PoisonError, atomic};
use std::{iter, ptr, thread};

#[cfg(all(test, loom))]
use loom_sync as sync;
use sync::{AtomicPtr, AtomicUsize, Condvar, FIRST_WORKER, Mutex, WORKER_COUNT, spawn, spin_until};

/// Set in a slot's pointer while the worker is inside the job.
const RUNNING: usize = 1;

/// Zero until first asked for.
static AVAILABLE: atomic::AtomicUsize = atomic::AtomicUsize::new(0);

/// How many threads can run at once, given the process's affinity and cgroup quota.
pub(crate) fn available_threads() -> usize {
    let mut threads = AVAILABLE.load(Relaxed);
    if threads == 0 {
        reset_after_fork();
        threads = thread::available_parallelism().map_or(1, usize::from);
        AVAILABLE.store(threads, Relaxed);
    }
    threads
}

/// Calls `work(0)` here and offers `work(1)` to `work(workers - 1)` to the pool.
///
/// Offers still open when `work(0)` returns are withdrawn, so `work` must draw its tasks from a shared
/// counter. Returns, or passes on a panic, once every call that started has ended.
pub(crate) fn run(workers: usize, work: &(dyn Fn(usize) + Sync)) {
    if workers <= 1 {
        return work(0);
    }
    grow_to(workers - 1);
    let job = Job { work, next_index: AtomicUsize::new(1), panic: Mutex::new(None) };
    let offer: *mut () = ptr::from_ref(&job).cast_mut().cast();
    let offered = all_workers().filter(|worker| worker.try_offer(offer)).take(workers - 1).count();
    job.call(0);
    if offered > 0 {
        all_workers().for_each(|worker| worker.withdraw(offer));
        all_workers().for_each(|worker| worker.wait_until(|slot| slot.addr() != offer.addr() | RUNNING));
    }
    if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        resume_unwind(payload);
    }
}

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    next_index: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    fn call(&self, index: usize) {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| (self.work)(index))) {
            let mut first = self.panic.lock().unwrap_or_else(PoisonError::into_inner);
            // Dropping a payload could panic in turn, while workers still borrow the job.
            std::mem::forget(first.replace(payload));
        }
    }
}

/// Aligned so that no two spinning workers share a cache line, or a prefetched pair of them.
#[derive(Default)]
#[repr(align(128))]
struct Worker {
    slot: AtomicPtr<()>,
    next: AtomicPtr<Worker>,
    sleepers: AtomicUsize,
    sleep: Mutex<()>,
    slot_changed: Condvar,
}

impl Worker {
    fn serve(&self) {
        loop {
            self.wait_until(|slot| !slot.is_null());
            let accept = |offer: *mut ()| (!offer.is_null()).then(|| offer.map_addr(|job| job | RUNNING));
            if let Ok(offer) = self.slot.fetch_update(SeqCst, SeqCst, accept) {
                // SAFETY: `run` keeps its job alive until no slot holds it, offered or running.
                let job = unsafe { &*offer.cast::<Job<'_>>() };
                job.call(job.next_index.fetch_add(1, Relaxed));
                self.slot.store(ptr::null_mut(), SeqCst);
                self.wake();
            }
        }
    }

    fn try_offer(&self, offer: *mut ()) -> bool {
        let was_idle = self.slot.compare_exchange(ptr::null_mut(), offer, SeqCst, Relaxed).is_ok();
        if was_idle {
            self.wake();
        }
        was_idle
    }

    fn withdraw(&self, offer: *mut ()) {
        if self.slot.load(Relaxed) == offer {
            let _ = self.slot.compare_exchange(offer, ptr::null_mut(), SeqCst, Relaxed);
        }
    }

    fn wait_until(&self, accepts: impl Fn(*mut ()) -> bool) {
        let ready = || accepts(self.slot.load(SeqCst));
        if spin_until(ready) {
            return;
        }
        // With SeqCst on both sides, either `wake` sees this sleeper or `ready` sees the new slot.
        self.sleepers.fetch_add(1, SeqCst);
        let guard = self.sleep.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.slot_changed.wait_while(guard, |()| !ready()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn wake(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.sleep.lock());
            self.slot_changed.notify_all();
        }
    }
}

fn all_workers() -> impl Iterator<Item = &'static Worker> {
    // SAFETY: every link is null or points to a worker that `start_worker` leaked.
    let follow = |link: &AtomicPtr<Worker>| unsafe { link.load(Acquire).as_ref() };
    iter::successors(follow(&FIRST_WORKER), move |worker| follow(&worker.next))
}

fn grow_to(count: usize) {
    while WORKER_COUNT.fetch_update(Relaxed, Relaxed, |n| (n < count).then_some(n + 1)).is_ok() {
        if !start_worker() {
            WORKER_COUNT.fetch_sub(1, Relaxed);
            return;
        }
    }
}

#[cold]
fn start_worker() -> bool {
    reset_after_fork();
    let worker: *mut Worker = Box::into_raw(Box::default());
    // SAFETY: the box is freed below only if the thread, the one other holder, never started.
    let shared: &'static Worker = unsafe { &*worker };
    if spawn(|| shared.serve()).is_err() {
        // SAFETY: `spawn` has dropped the closure, and the worker is in no list.
        drop(unsafe { Box::from_raw(worker) });
        return false;
    }
    // Appending keeps the workers that small calls use, and keep warm, at the front.
    let mut link: &AtomicPtr<Worker> = &FIRST_WORKER;
    while let Err(next) = link.compare_exchange(ptr::null_mut(), worker, Release, Acquire) {
        // SAFETY: a link that is not null points to a leaked worker.
        link = unsafe { &(*next).next };
    }
    true
}

/// A forked child has none of the parent's threads, so it abandons their list and starts its own.
#[cfg(unix)]
fn reset_after_fork() {
    type Handler = Option<extern "C" fn()>;
    unsafe extern "C" {
        safe fn pthread_atfork(prepare: Handler, parent: Handler, child: Handler) -> std::ffi::c_int;
    }
    extern "C" fn reset() {
        FIRST_WORKER.store(ptr::null_mut(), Relaxed);
        WORKER_COUNT.store(0, Relaxed);
        AVAILABLE.store(0, Relaxed);
    }
    // Not a `Once`, which a child could inherit half-run. Registering twice is harmless.
    static REGISTERED: atomic::AtomicBool = atomic::AtomicBool::new(false);
    if !REGISTERED.load(Acquire) && pthread_atfork(None, None, Some(reset)) == 0 {
        REGISTERED.store(true, Release);
    }
}

#[cfg(not(unix))]
fn reset_after_fork() {}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    /// Repeats a job until all its workers were inside at once; other tests may be using them.
    fn meet(workers: usize, then: &(dyn Fn(usize) + Sync)) -> bool {
        (0..50).any(|_| {
            let (inside, start) = (AtomicUsize::new(0), Instant::now());
            run(workers, &|index| {
                inside.fetch_or(1 << index, SeqCst);
                while inside.load(SeqCst) != (1 << workers) - 1 {
                    if start.elapsed() > Duration::from_millis(500) {
                        return;
                    }
                    thread::yield_now();
                }
                then(index);
            });
            inside.into_inner() == (1 << workers) - 1
        })
    }

    #[test]
    fn more_workers_than_cores_all_get_their_own_index_and_are_awaited() {
        let (workers, ended) = (available_threads().min(8) + 3, AtomicUsize::new(0));
        assert!(meet(workers, &|index| {
            thread::sleep(Duration::from_millis(index as u64));
            ended.fetch_or(1 << index, SeqCst);
        }));
        assert_eq!(ended.into_inner(), (1 << workers) - 1);
    }

    #[test]
    fn concurrent_and_nested_callers_each_finish_every_task() {
        fn sum_to(tasks: usize, workers: usize, nested: bool) -> usize {
            let (next, sum) = (AtomicUsize::new(0), AtomicUsize::new(0));
            run(workers, &|_| {
                for task in iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&t| t < tasks) {
                    sum.fetch_add(if nested { sum_to(task, 2, false) } else { 1 }, Relaxed);
                }
            });
            sum.into_inner()
        }
        thread::scope(|scope| {
            for workers in 0..6 {
                scope.spawn(move || (0..300).for_each(|_| assert_eq!(sum_to(20, workers, true), 190)));
            }
        });
    }

    #[test]
    fn a_panic_on_any_thread_reaches_the_caller_and_the_pool_lives_on() {
        for culprit in 0..2 {
            let outcome = catch_unwind(|| {
                meet(2, &|index| {
                    if index == culprit {
                        resume_unwind(Box::new(index));
                    }
                })
            });
            assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&culprit));
        }
        assert!(meet(2, &|_| ()));
    }
}
