//! The threads that a call uses when its host brings none.
//!
//! A caller posts its job on a board, with a ticket that names the workers it wants. They all watch the same cache line, so
//! one store starts those that spin, and one notification wakes those that sleep. A worker has the same index in each job,
//! which keeps it on the same data from call to call.
//!
//! ```text
//! caller:  claim a board -> open its ticket -> work -> close the ticket -> wait for the marks to go -> free the board
//! worker:  see an open ticket -> mark itself -> see that it is still open -> work -> unmark itself
//! ```
//!
//! Each mark has a line of its own, so no line is written by many workers. A caller only ever waits for a worker that is
//! inside its job, so one that is busy, slow to wake or never started costs parallelism and nothing else.

mod bell;
#[cfg(all(test, loom))]
mod loom_tests;
mod system;

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{PoisonError, atomic};
use std::time::Duration;

use super::sync::{AtomicPtr, AtomicUsize, MOST_THREADS, Mutex, publish, spawn, spin_until};
use crate::base::collected;
use bell::Bell;

/// Calls beyond this many at once run on their own thread.
const BOARDS: usize = if cfg!(loom) { 2 } else { 8 };
/// Long enough to bridge the gap between a model's operators, short enough to leave a core to others.
const SPIN: Duration = Duration::from_micros(50);
/// The system wakes sleepers one after another, so a job's workers spin longer by what that would cost.
const SPIN_FOR_EACH: Duration = Duration::from_micros(5);

/// Null until a call wants a second thread.
static POOL: atomic::AtomicPtr<Pool> = atomic::AtomicPtr::new(ptr::null_mut());
/// Zero until first asked for.
static AVAILABLE: atomic::AtomicUsize = atomic::AtomicUsize::new(0);

/// How many threads can run at once, given the process's affinity and cgroup quota.
pub(crate) fn available_threads() -> usize {
    let mut threads = AVAILABLE.load(Relaxed);
    if threads == 0 {
        reset_after_fork();
        threads = system::cores();
        AVAILABLE.store(threads, Relaxed);
    }
    threads
}

/// Calls `work(0)` here and offers `work(1)` to `work(workers - 1)` to the pool.
///
/// Offers still open when `work(0)` returns are withdrawn, so that call must take whatever tasks are left. Returns, or
/// passes on a panic, once every call that started has ended.
pub(crate) fn run(workers: usize, work: &(dyn Fn(usize) + Sync)) {
    match Pool::shared() {
        Some(pool) => pool.run(workers, available_threads(), work),
        None => work(0),
    }
}

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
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

/// A board's latest job in one word. From the lowest bit: whether it is open, its first worker, its last, and a serial number.
#[derive(Clone, Copy, Default, PartialEq)]
struct Ticket(usize);

impl Ticket {
    const BITS: u32 = 11;

    fn next(self, workers: &Range<usize>) -> Self {
        let serial = (self.0 >> (2 * Self::BITS + 1)) + 1;
        Self(((serial << Self::BITS | workers.end) << Self::BITS | workers.start) << 1 | 1)
    }

    fn closed(self) -> Self {
        Self(self.0 & !1)
    }

    fn is_open(self) -> bool {
        self.0 & 1 == 1
    }

    fn workers(self) -> Range<usize> {
        let field = |index| self.0 >> (1 + index * Self::BITS) & ((1 << Self::BITS) - 1);
        field(0)..field(1)
    }
}

const _: () = assert!(MOST_THREADS < 1 << Ticket::BITS);

/// Keeps a value from sharing a cache line, or a prefetched pair of them.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
struct Pool {
    tickets: Apart<[AtomicUsize; BOARDS]>,
    /// Null where a board is free.
    jobs: Apart<[AtomicPtr<()>; BOARDS]>,
    /// For each worker that there may be: one more than the board whose job it is inside, or zero.
    marks: Vec<Apart<AtomicUsize>>,
    started: AtomicUsize,
    starting: Mutex<()>,
    /// Workers that the last job left out sleep apart, so that small calls do not wake a large pool.
    regulars: Bell,
    spares: Bell,
    callers: Bell,
}

impl Pool {
    fn new() -> Option<Box<Self>> {
        let marks = collected((1..MOST_THREADS).map(|_| Ok(Apart::default()))).ok()?;
        Some(Box::new(Self { marks, ..Self::default() }))
    }

    fn shared() -> Option<&'static Self> {
        if POOL.load(Acquire).is_null() {
            reset_after_fork();
            system::stay_loaded();
            // The loser of a race leaks its pool, which has no threads.
            let _ = POOL.compare_exchange(ptr::null_mut(), Box::into_raw(Self::new()?), Release, Relaxed);
        }
        // SAFETY: it is null or points to a pool that is never freed.
        unsafe { POOL.load(Acquire).as_ref() }
    }

    fn ticket(&self, board: usize) -> Ticket {
        Ticket(self.tickets.0[board].load(SeqCst))
    }

    fn run(&'static self, workers: usize, cores: usize, work: &(dyn Fn(usize) + Sync)) {
        let job = Job { work, panic: Mutex::new(None) };
        let posted = ptr::from_ref(&job).cast_mut().cast();
        let claim =
            |free: &AtomicPtr<()>| free.compare_exchange(ptr::null_mut(), posted, Acquire, Relaxed).is_ok();
        let workers = self.choose(workers.saturating_sub(1).min(self.marks.len()), cores);
        self.grow_to(workers.end);
        let Some(board) = self.jobs.0.iter().position(claim) else { return work(0) };

        let ticket = self.ticket(board).next(&workers);
        publish(&self.tickets.0[board], ticket.0);
        self.regulars.ring(workers.end);
        self.spares.ring(workers.end);
        job.call(0);
        // With SeqCst on both sides, either this sees a worker's mark or that worker sees the ticket closed.
        publish(&self.tickets.0[board], ticket.closed().0);
        for mark in &self.marks[workers] {
            let mut has_left = || mark.0.load(SeqCst) != board + 1;
            while !spin_until(SPIN, &mut has_left) {
                self.callers.sleep(0, &mut has_left);
            }
        }
        self.jobs.0[board].store(ptr::null_mut(), Release);
        if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(payload);
        }
    }

    /// The first run of workers that no open job wants, if there are cores for it. Else the callers share them.
    fn choose(&self, count: usize, cores: usize) -> Range<usize> {
        let mut first = 0;
        let in_the_way = |first: usize| {
            let mut taken = (0..BOARDS).map(|board| self.ticket(board)).filter(|ticket| ticket.is_open());
            taken.find(|ticket| ticket.workers().start < first + count && first < ticket.workers().end)
        };
        while let Some(ticket) = in_the_way(first) {
            first = ticket.workers().end;
        }
        if first + count < cores.min(MOST_THREADS) { first..first + count } else { 0..count }
    }

    fn grow_to(&'static self, count: usize) {
        if self.started.load(Relaxed) < count {
            let _one_at_a_time = self.starting.lock();
            for worker in self.started.load(Relaxed)..count {
                if spawn(move || self.serve(worker)).is_err() {
                    return;
                }
                self.started.store(worker + 1, Relaxed);
            }
        }
    }

    fn serve(&self, worker: usize) {
        let (mut served, mut spin) = ([Ticket::default(); BOARDS], SPIN);
        loop {
            let mut offer = None;
            let mut look = || {
                offer = (0..BOARDS).map(|board| (board, self.ticket(board))).find(|&(board, ticket)| {
                    ticket.is_open() && ticket != served[board] && ticket.workers().contains(&worker)
                });
                offer.is_some()
            };
            let is_regular = || self.ticket(0).workers().contains(&worker);
            if !spin_until(spin, &mut look) {
                if is_regular() { &self.regulars } else { &self.spares }.sleep(worker, &mut look);
            }
            let Some((board, ticket)) = offer else {
                spin = if is_regular() { SPIN } else { Duration::ZERO };
                continue;
            };
            (served[board], spin) = (ticket, SPIN + SPIN_FOR_EACH * ticket.workers().len() as u32);
            publish(&self.marks[worker].0, board + 1);
            if self.ticket(board) == ticket {
                // SAFETY: the ticket was open after the mark was set, so `run` keeps its job posted and alive until that goes.
                let job = unsafe { &*self.jobs.0[board].load(Relaxed).cast::<Job<'_>>() };
                job.call(worker - ticket.workers().start + 1);
            }
            publish(&self.marks[worker].0, 0);
            self.callers.ring(1);
        }
    }
}

/// A forked child has none of the parent's threads, so it abandons their pool and starts its own.
fn reset_after_fork() {
    extern "C" fn reset() {
        POOL.store(ptr::null_mut(), Relaxed);
        AVAILABLE.store(0, Relaxed);
    }
    system::after_fork(reset);
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::time::Instant;
    use std::{iter, thread};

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

    /// Runs a job on a pool that no other test uses, and keeps all its workers inside while `then` runs.
    fn threads_of(pool: &'static Pool, workers: usize, then: &(dyn Fn() + Sync)) -> Vec<thread::ThreadId> {
        let (all, threads) =
            (std::sync::Barrier::new(workers), Mutex::new(vec![thread::current().id(); workers]));
        pool.run(workers, 8, &|index| {
            threads.lock().unwrap()[index] = thread::current().id();
            all.wait();
            if index == 0 {
                then();
            }
            all.wait();
        });
        threads.into_inner().unwrap()
    }

    #[test]
    fn an_index_stays_with_its_thread_awake_or_asleep() {
        let pool = &*Box::leak(Pool::new().unwrap());
        let first = threads_of(pool, 6, &|| ());
        for (workers, milliseconds) in [(6, 0), (2, 2), (3, 2), (6, 2), (4, 0), (6, 0)] {
            thread::sleep(Duration::from_millis(milliseconds));
            assert_eq!(threads_of(pool, workers, &|| ()), first[..workers]);
        }
    }

    #[test]
    fn a_second_caller_gets_workers_of_its_own_while_there_are_cores() {
        let (pool, inner) = (&*Box::leak(Pool::new().unwrap()), Mutex::new(Vec::new()));
        let outer = threads_of(pool, 4, &|| *inner.lock().unwrap() = threads_of(pool, 4, &|| ()));
        assert!(inner.into_inner().unwrap()[1..].iter().all(|thread| !outer.contains(thread)));
        threads_of(pool, 6, &|| pool.run(6, 8, &|_| ()));
        assert_eq!(pool.started.load(Relaxed), 6);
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
