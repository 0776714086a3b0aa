//! Timers for the loops of a call. Without a [`Profile`], each is one untaken branch for a tile.

use std::cell::RefCell;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

/// Collects where calls spend their time; see [`Options::profile`](crate::Options::profile).
#[derive(Debug, Default)]
pub struct Profile(Mutex<Totals>);

/// What one loop did, summed over threads and calls. The time is measured, and the rest is counted.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct LoopTotal {
    /// `pack`, `QK`, `softmax`, `PV`, `merge` or `write-out`, or one of backward's products: `dP`, `dV`, `dQ` or `dK`.
    pub name: &'static str,
    /// The time of all threads together.
    pub seconds: f64,
    /// Two for each multiply-add, and one for other arithmetic or a conversion. Hidden pairs in a
    /// computed tile count too.
    pub operations: f64,
    /// Bytes of the caller's arrays, once for each task that reads or writes them.
    pub array_bytes: f64,
    /// Bytes of operands and results in cache, once for each tile that reads or writes them.
    pub scratch_bytes: f64,
}

#[derive(Clone, Copy)]
pub(super) enum Loop {
    Pack,
    Qk,
    Softmax,
    Pv,
    Merge,
    Dp,
    Dv,
    Dq,
    Dk,
    WriteOut,
}

const NAMES: [&str; 10] = ["pack", "QK", "softmax", "PV", "merge", "dP", "dV", "dQ", "dK", "write-out"];

/// For each loop: seconds, then its [`Work`].
type Totals = [[f64; 4]; NAMES.len()];

/// Operations, array bytes and scratch bytes, as in [`LoopTotal`].
pub(super) type Work = [usize; 3];

impl Profile {
    /// One that has seen no call.
    pub fn new() -> Self {
        Self::default()
    }

    /// The loops that ran, in the order of a call.
    pub fn loops(&self) -> Vec<LoopTotal> {
        let totals = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let named = NAMES.into_iter().zip(totals).filter(|(_, total)| *total != [0.0; 4]);
        named
            .map(|(name, [seconds, operations, array_bytes, scratch_bytes])| LoopTotal {
                name,
                seconds,
                operations,
                array_bytes,
                scratch_bytes,
            })
            .collect()
    }
}

/// One task's timer. It adds to its profile when dropped.
pub(super) struct Stopwatch<'a>(Option<Box<Timer<'a>>>);

struct Timer<'a> {
    profile: &'a Profile,
    laps: RefCell<(Instant, Totals)>,
}

impl<'a> Stopwatch<'a> {
    #[inline]
    pub fn start(profile: Option<&'a Profile>) -> Self {
        let timer = |profile| Timer { profile, laps: RefCell::new((Instant::now(), Totals::default())) };
        Self(profile.map(|profile| Box::new(timer(profile))))
    }

    /// Gives the time since the last lap to this loop.
    #[inline(always)]
    pub fn lap(&self, ended: Loop, work: impl FnOnce() -> Work) {
        if let Some(timer) = &self.0 {
            timer.lap(ended, work());
        }
    }
}

impl Timer<'_> {
    #[cold]
    #[inline(never)]
    fn lap(&self, ended: Loop, work: Work) {
        let ((last, totals), now) = (&mut *self.laps.borrow_mut(), Instant::now());
        let [seconds, counts @ ..] = &mut totals[ended as usize];
        *seconds += (now - std::mem::replace(last, now)).as_secs_f64();
        counts.iter_mut().zip(work).for_each(|(count, more)| *count += more as f64);
    }
}

impl Drop for Timer<'_> {
    #[cold]
    fn drop(&mut self) {
        let mut totals = self.profile.0.lock().unwrap_or_else(PoisonError::into_inner);
        let own = self.laps.get_mut().1.as_flattened();
        totals.as_flattened_mut().iter_mut().zip(own).for_each(|(total, own)| *total += own);
    }
}
