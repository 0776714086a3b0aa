//! The pool under loom, which tries the interleavings and the stale reads that the memory model allows.
//!
//! `tools/test-threads loom` runs these. `LOOM_MAX_PREEMPTIONS` replaces their bounds.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::Cell;
use loom::sync::atomic::AtomicUsize;
use loom::sync::{Condvar, Mutex};
use loom::thread;

use super::loom_sync::explore;
use super::{all_workers, run};

/// Plain memory, so loom fails any two accesses that the pool has not put in order.
#[derive(Default)]
struct Count(Cell<usize>);

// SAFETY: loom's threads take turns on one real thread, and it checks each access before making it.
unsafe impl Sync for Count {}

impl Count {
    fn add_one(&self) {
        self.0.set(self.0.get() + 1);
    }
}

/// Draws tasks from a counter as `Team` does, and checks what `run` promises when it returns.
fn run_tasks(workers: usize) {
    let tasks: Vec<Count> = (0..workers).map(|_| Count::default()).collect();
    let calls: Vec<Count> = (0..workers).map(|_| Count::default()).collect();
    let next = AtomicUsize::new(0);
    run(workers, &|index| {
        while let Some(task) = tasks.get(next.fetch_add(1, Relaxed)) {
            task.add_one();
        }
        calls[index].add_one();
    });
    assert!(tasks.iter().all(|runs| runs.0.get() == 1), "a task was lost or repeated");
    assert!(calls.iter().all(|calls| calls.0.get() <= 1), "an index was given twice");
}

/// The caller stays in the job until a worker has joined it, so a lost wake-up is a deadlock.
fn meet(then: &(dyn Fn(usize) + Sync)) {
    let (joined, changed) = (Mutex::new(false), Condvar::new());
    run(2, &|index| {
        let mut has_joined = joined.lock().unwrap();
        if index > 0 {
            *has_joined = true;
            changed.notify_one();
        }
        while !*has_joined {
            has_joined = changed.wait(has_joined).unwrap();
        }
        drop(has_joined);
        then(index);
    });
}

#[test]
fn each_task_runs_once_and_before_the_return() {
    explore(4, || (0..2).for_each(|_| run_tasks(2)));
}

#[test]
fn two_workers_get_their_own_indices_and_are_both_awaited() {
    explore(2, || run_tasks(3));
}

#[test]
fn every_offer_wakes_an_idle_worker() {
    explore(4, || (0..2).for_each(|_| meet(&|_| ())));
}

#[test]
fn concurrent_callers_share_one_worker() {
    explore(2, || {
        let other = thread::spawn(|| run_tasks(2));
        run_tasks(2);
        other.join().unwrap();
        assert_eq!(all_workers().count(), 1);
    });
}

#[test]
fn concurrent_callers_both_add_their_workers_to_the_list() {
    explore(1, || {
        let other = thread::spawn(|| run_tasks(2));
        run_tasks(3);
        other.join().unwrap();
        assert_eq!(all_workers().count(), 2);
    });
}

#[test]
fn a_task_may_call_the_pool_again() {
    explore(3, || run(2, &|_| run_tasks(2)));
}

#[test]
fn a_panic_on_either_thread_waits_for_the_other_and_reaches_the_caller() {
    for culprit in 0..2_usize {
        explore(3, move || {
            let ended = Count::default();
            let then =
                |index| if index == culprit { resume_unwind(Box::new(index)) } else { ended.add_one() };
            let outcome = catch_unwind(AssertUnwindSafe(|| meet(&then)));
            assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&culprit));
            assert_eq!(ended.0.get(), 1);
        });
    }
}
