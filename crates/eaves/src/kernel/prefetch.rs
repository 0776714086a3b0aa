//! Whether decode prefetches, which each thread decides by timing its tiles both ways now and then.
//!
//! Keys that come from memory need it, and keys that are in cache come faster without. A call's size does not tell which
//! it is, since a model's other layers push even a small cache out between its steps. The choice changes no bit.

use std::cell::Cell;
use std::time::Instant;

/// A trial times this many tiles as usual, and after one that is neither way, as many the other way.
const SAMPLES: usize = 5;
const TRIAL: u32 = 2 * SAMPLES as u32 + 1;
/// The least and most tiles from one trial to the next. They double after one that agrees with the choice.
const INTERVALS: [u32; 2] = [32, 1024];
/// The weight of the latest trial in the running mean.
const WEIGHT: f32 = 0.3;
/// What one trial counts for at most, either way.
const LARGEST_GAIN: f32 = 0.3;
/// WebAssembly may have none.
const HAS_CLOCK: bool = !cfg!(target_family = "wasm");

thread_local! {
    static KEPT: Cell<Choice> = const { Cell::new(Choice::FIRST) };
}

#[derive(Clone, Copy)]
struct Choice {
    /// The share of the time that prefetching saves, as a running mean of the trials.
    gain: f32,
    interval: u32,
    /// The tiles until the next trial has ended.
    left: u32,
    /// For each key, in the order of `left`: the other way first.
    seconds: [f32; TRIAL as usize],
}

impl Choice {
    const FIRST: Self = Self {
        gain: LARGEST_GAIN / 4.0,
        interval: INTERVALS[0],
        left: INTERVALS[0],
        seconds: [0.0; TRIAL as usize],
    };

    fn prefetches(&self) -> bool {
        self.gain >= 0.0
    }

    fn prefetches_next(&self) -> bool {
        self.prefetches() != (self.left <= SAMPLES as u32)
    }

    /// Counts a tile that was part of a trial.
    #[inline(never)]
    fn record(&mut self, seconds_per_key: f32) {
        self.seconds[self.left as usize] = seconds_per_key;
        if self.left > 0 {
            self.left -= 1;
            return;
        }
        let [other, usual] = [&self.seconds[..SAMPLES], &self.seconds[SAMPLES + 1..]].map(median);
        let lead =
            ((other - usual) / other.max(usual).max(f32::MIN_POSITIVE)).clamp(-LARGEST_GAIN, LARGEST_GAIN);
        self.gain += WEIGHT * (if self.prefetches() { lead } else { -lead } - self.gain);
        self.interval =
            if lead < 0.0 { self.interval / 4 } else { 2 * self.interval }.clamp(INTERVALS[0], INTERVALS[1]);
        self.left = self.interval;
    }
}

fn median(samples: &[f32]) -> f32 {
    let is_upper = |own: &f32| 2 * samples.iter().filter(|&other| other <= own).count() > samples.len();
    samples.iter().copied().filter(is_upper).fold(f32::INFINITY, f32::min)
}

/// The thread's choice, on loan to a task.
pub(super) struct Prefetching {
    choice: Choice,
    start: Option<Instant>,
}

impl Prefetching {
    #[inline]
    pub fn borrow() -> Self {
        Self { choice: KEPT.get(), start: None }
    }

    /// Whether the tile that now begins prefetches.
    #[inline]
    pub fn begin_tile(&mut self) -> bool {
        self.start = (HAS_CLOCK && self.choice.left < TRIAL).then(Instant::now);
        self.choice.prefetches_next()
    }

    #[inline]
    pub fn end_tile(&mut self, keys: usize) {
        match self.start {
            Some(start) => self.choice.record(start.elapsed().as_secs_f32() / keys as f32),
            None => self.choice.left -= u32::from(HAS_CLOCK),
        }
    }
}

impl Drop for Prefetching {
    #[inline]
    fn drop(&mut self) {
        KEPT.set(self.choice);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of tiles that prefetch, where each takes the given time.
    fn share(choice: &mut Choice, seconds: impl Fn(usize, bool) -> f32) -> f32 {
        const TILES: usize = 50_000;
        let prefetched = (0..TILES).filter(|&tile| {
            let prefetches = choice.prefetches_next();
            if choice.left < TRIAL {
                choice.record(seconds(tile, prefetches))
            } else {
                choice.left -= 1
            }
            prefetches
        });
        prefetched.count() as f32 / TILES as f32
    }

    #[test]
    fn the_faster_way_is_taken_and_left_again_despite_outliers() {
        let mut choice = Choice::FIRST;
        for with_prefetching in [1.3, 0.7, 1.1, 0.9] {
            let noise = |tile: usize| if tile.is_multiple_of(7) { 50.0 } else { 1.0 };
            let share = share(&mut choice, |tile, prefetches| {
                noise(tile) * if prefetches { with_prefetching } else { 1.0 }
            });
            assert!(
                if with_prefetching < 1.0 { share > 0.94 } else { share < 0.06 },
                "{with_prefetching}: {share}"
            );
        }
    }

    #[test]
    fn a_clock_that_stands_still_changes_nothing() {
        assert!(share(&mut { Choice::FIRST }, |_, _| 0.0) > 0.98);
    }
}
