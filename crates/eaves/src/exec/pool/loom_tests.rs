//! The pool and the queue under loom, which tries the interleavings and the stale reads that the memory model allows.
//!
//! `tools/test-threads loom` runs these. `LOOM_MAX_PREEMPTIONS` replaces their bounds.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::Cell;
use loom::sync::{Condvar, Mutex};
use loom::thread;

use super::Pool;
use crate::exec::queue::{Next, Queue, Tasks};
use crate::exec::sync;

/// Runs `test` on a new pool, in every interleaving that has at most so many preemptions.
fn explore(preemptions: usize, test: impl Fn(&'static Pool) + Send + Sync + 'static) {
    sync::explore(preemptions, move || {
        let pool = &*Box::leak(Pool::new().unwrap());
        test(pool);
        sync::end_threads();
        pool.regulars.wake_all();
        pool.spares.wake_all();
    });
}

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

/// Takes tasks as a region does.
fn drain(queue: &Queue<'_>, worker: usize, task: impl Fn(usize)) {
    loop {
        match queue.take(worker) {
            Next::Run(index) => {
                task(index);
                queue.end(index);
            }
            Next::Wait => thread::yield_now(),
            Next::Leave => return,
        }
    }
}

/// Checks what `run` promises when it returns.
fn run_tasks(pool: &'static Pool, workers: usize, cores: usize) {
    let tasks: Vec<Count> = (0..workers).map(|_| Count::default()).collect();
    let calls: Vec<Count> = (0..workers).map(|_| Count::default()).collect();
    let queue = Queue::new(Tasks::Even(workers), workers).unwrap();
    pool.run(workers, cores, &|index| {
        drain(&queue, index, |task| tasks[task].add_one());
        calls[index].add_one();
    });
    assert!(tasks.iter().all(|runs| runs.0.get() == 1), "a task was lost or repeated");
    assert!(calls.iter().all(|calls| calls.0.get() <= 1), "an index was given twice");
}

/// The caller stays in the job until the last worker has joined it, so a lost wake-up is a deadlock.
fn meet(pool: &'static Pool, workers: usize, then: &(dyn Fn(usize) + Sync)) {
    let (joined, changed) = (Mutex::new(false), Condvar::new());
    pool.run(workers, workers, &|index| {
        let mut has_joined = joined.lock().unwrap();
        if index == workers - 1 {
            *has_joined = true;
            changed.notify_one();
        }
        while index == 0 && !*has_joined {
            has_joined = changed.wait(has_joined).unwrap();
        }
        drop(has_joined);
        then(index);
    });
}

#[test]
fn each_task_runs_once_and_before_the_return() {
    explore(3, |pool| (0..2).for_each(|_| run_tasks(pool, 2, 2)));
}

#[test]
fn two_workers_get_their_own_indices_and_are_both_awaited() {
    explore(2, |pool| run_tasks(pool, 3, 3));
}

#[test]
fn every_job_wakes_an_idle_worker() {
    explore(3, |pool| (0..2).for_each(|_| meet(pool, 2, &|_| ())));
}

#[test]
fn a_worker_that_one_job_left_out_wakes_for_the_next() {
    explore(1, |pool| [3, 2, 3].into_iter().for_each(|workers| meet(pool, workers, &|_| ())));
}

#[test]
fn concurrent_callers_share_a_worker_or_have_one_each() {
    for (preemptions, cores) in [(2, 2), (1, 3)] {
        explore(preemptions, move |pool| {
            let other = thread::spawn(move || run_tasks(pool, 2, cores));
            run_tasks(pool, 2, cores);
            other.join().unwrap();
            assert!((1..cores).contains(&pool.started.load(Relaxed)));
        });
    }
}

#[test]
fn a_task_may_call_the_pool_again() {
    explore(2, |pool| pool.run(2, 2, &|_| run_tasks(pool, 2, 2)));
}

#[test]
fn a_task_sees_what_those_before_it_wrote() {
    const NONE: usize = usize::MAX;
    // Two rows by two columns, in two rounds.
    static AFTER: [[usize; 2]; 4] = [[NONE; 2], [NONE; 2], [0, 1], [1, 0]];
    explore(3, |pool| {
        let (queue, sums) = (Queue::new(Tasks::Dependent(&AFTER), 2).unwrap(), <[Count; 4]>::default());
        let add = |task: usize| {
            [[0, 2], [1, 3], [0, 3], [1, 2]][task].iter().for_each(|&sum: &usize| sums[sum].add_one())
        };
        pool.run(2, 2, &|index| drain(&queue, index, add));
        assert!(sums.iter().all(|sum| sum.0.get() == 2));
    });
}

#[test]
fn a_panic_on_either_thread_waits_for_the_other_and_reaches_the_caller() {
    for culprit in 0..2_usize {
        explore(3, move |pool| {
            let ended = Count::default();
            let then =
                |index| if index == culprit { resume_unwind(Box::new(index)) } else { ended.add_one() };
            let outcome = catch_unwind(AssertUnwindSafe(|| meet(pool, 2, &then)));
            assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&culprit));
            assert_eq!(ended.0.get(), 1);
        });
    }
}
