//! ggml's threads, as an executor for eaves.
//!
//! Every thread enters a custom operation. The first leads: it calls eaves, and opens a region whenever that has work to
//! share. The others join each region that they see until the leader has finished. The leader waits only for those that
//! are inside a region, so a late thread holds up nothing. All of them spin, as they do between ggml's own operations.

#[cfg(all(test, loom))]
mod loom_tests;

#[cfg(not(all(test, loom)))]
use std as system;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use eaves::Executor;
#[cfg(all(test, loom))]
use loom as system;
use system::sync::RwLock;
use system::sync::atomic::{AtomicBool, AtomicUsize};

/// After some tens of microseconds, a waiting thread lets others have its core.
const SPINS: u32 = if cfg!(loom) { 0 } else { 1000 };

/// The threads that compute one graph.
#[derive(Default)]
pub struct Team {
    /// Held for reading by each thread that is inside.
    region: RwLock<Option<&'static Region<'static>>>,
    regions_opened: AtomicUsize,
    /// The count of regions opened while one is open, and else 0.
    open_region: AtomicUsize,
    operations_finished: AtomicUsize,
    followers_arrived: AtomicUsize,
}

struct Region<'a> {
    /// Whether each worker has been taken by a thread.
    taken: Vec<Apart>,
    work: &'a (dyn Fn(usize) + Sync),
}

/// Has a cache line to itself, so that 64 threads do not queue for one.
#[derive(Default)]
#[repr(align(64))]
struct Apart(AtomicBool);

impl Region<'_> {
    /// A thread is the worker of its own number, which keeps it on the same keys from token to token. The leader then takes
    /// those whose thread has not come.
    fn join(&self, thread: usize) {
        for worker in thread..self.taken.len().min(if thread == 0 { usize::MAX } else { thread + 1 }) {
            let Apart(taken) = &self.taken[worker];
            if !taken.load(Relaxed) && !taken.swap(true, Relaxed) {
                (self.work)(worker);
            }
        }
    }
}

fn wait_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut spins = 0;
    loop {
        match attempt() {
            Some(value) => return value,
            None if spins < SPINS => {
                spins += 1;
                std::hint::spin_loop();
            }
            None => system::thread::yield_now(),
        }
    }
}

impl Team {
    /// Each thread must call this for each operation, and all must have left one before any enters the next. `lead` must
    /// not unwind.
    pub fn enter(&self, thread: usize, threads: usize, lead: impl FnOnce(&dyn Executor)) {
        if thread == 0 {
            lead(&Leader { team: self, threads });
            self.operations_finished.fetch_add(1, Release);
            return;
        }
        let operation = self.followers_arrived.fetch_add(1, Relaxed) / (threads.max(2) - 1);
        let mut joined = 0;
        while let Some(open) = wait_for(|| match self.open_region.load(Acquire) {
            open if open > joined => Some(Some(open)),
            _ => (self.operations_finished.load(Acquire) > operation).then_some(None),
        }) {
            joined = open;
            if let Ok(Some(region)) = self.region.read().as_deref() {
                region.join(thread);
            }
        }
    }

    /// Waits until no thread is inside the former region. A blocking write would sleep, and wake late.
    fn set_region(&self, region: Option<&'static Region<'static>>) {
        *wait_for(|| self.region.try_write().ok()) = region;
        let number = region.map_or(0, |_| self.regions_opened.fetch_add(1, Relaxed) + 1);
        self.open_region.store(number, Release);
    }
}

struct Leader<'a> {
    team: &'a Team,
    threads: usize,
}

impl Executor for Leader<'_> {
    fn threads(&self) -> usize {
        self.threads
    }

    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
        struct Closing<'a>(&'a Team);
        impl Drop for Closing<'_> {
            fn drop(&mut self) {
                self.0.set_region(None);
            }
        }

        if workers <= 1 {
            return (0..workers).for_each(work);
        }
        let region = Region { taken: (0..workers).map(|_| Apart::default()).collect(), work };
        let _closing = {
            // SAFETY: the guard takes the reference back under the write lock, before the region ends.
            self.team.set_region(Some(unsafe {
                std::mem::transmute::<&Region<'_>, &'static Region<'static>>(&region)
            }));
            Closing(self.team)
        };
        region.join(0);
    }
}
