//! A record of a call's tasks and their times, which benchmarks/simulate.py replays on any number of threads.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::{After, Scratch, TaskBody, Tasks, with_float_state};
use crate::base::Result;

/// A call that has this in its options plans for all of its threads, but runs each task on the calling one.
#[derive(Debug, Default)]
pub struct Trace(Mutex<Record>);

#[derive(Debug, Default)]
struct Record {
    regions: Vec<TracedRegion>,
    /// When the present stretch outside of any region began.
    serial_since: Option<Instant>,
}

/// Tasks that threads share, between a fork and a join.
#[derive(Clone, Debug, Default)]
pub struct TracedRegion {
    /// What the calling thread spent by itself before them.
    pub serial_seconds: f64,
    /// The threads that would take part.
    pub workers: usize,
    /// The tasks of each range, in order.
    pub ranges: Vec<Vec<usize>>,
    /// The time of each task.
    pub seconds: Vec<f64>,
    /// For each task, the two that it waits for, or numbers past the last. Empty if none waits.
    pub after: Vec<After>,
}

impl Trace {
    /// Records a call. What follows its last tasks becomes a region that has none.
    pub fn record<T>(&self, call: impl FnOnce() -> T) -> T {
        self.lock().serial_since = Some(Instant::now());
        let result = call();
        let serial_seconds = self.serial_seconds();
        self.lock().regions.push(TracedRegion { serial_seconds, ..TracedRegion::default() });
        result
    }

    /// Those of all recorded calls, in order.
    pub fn regions(&self) -> Vec<TracedRegion> {
        self.lock().regions.clone()
    }

    fn lock(&self) -> MutexGuard<'_, Record> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serial_seconds(&self) -> f64 {
        self.lock().serial_since.map_or(0.0, |start| start.elapsed().as_secs_f64())
    }

    #[cold]
    #[inline(never)]
    pub(super) fn run(
        &self,
        tasks: Tasks<'_>,
        workers: usize,
        flush_denormals: bool,
        task: &TaskBody<'_>,
    ) -> Result<()> {
        let (serial_seconds, (ranges, step)) = (self.serial_seconds(), tasks.ranges(workers));
        let mut region = TracedRegion {
            serial_seconds,
            workers,
            ranges: ranges.map(|range| range.step_by(step).collect()).collect(),
            seconds: Vec::with_capacity(tasks.count()),
            after: if let Tasks::Dependent(after) = tasks { after.to_vec() } else { Vec::new() },
        };
        let (mut scratch, mut outcome) = (Scratch::borrow(), Ok(()));
        with_float_state(flush_denormals, &mut || {
            outcome = (0..tasks.count()).try_for_each(|index| {
                let start = Instant::now();
                task(index, &mut scratch).map(|()| region.seconds.push(start.elapsed().as_secs_f64()))
            });
        });
        let mut record = self.lock();
        record.regions.push(region);
        record.serial_since = Some(Instant::now());
        outcome
    }
}
