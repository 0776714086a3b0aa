//! Whether decode prefetches, which each thread decides by timing its tiles both ways now and then.
//!
//! Keys that come from memory need it, and keys that are in cache come faster without. A call's size does not tell which
//! it is, since a model's other layers push even a small cache out between its steps. The choice changes no bit.

use std::cell::Cell;
use std::time::Instant;

/// A trial times this many tiles as usual, and after one that is neither way, as many the other way.
const SAMPLES: usize = 5;
const TRIAL: u32 = 2 * SAMPLES as u32 + 1;
/// The tiles from one trial to the next double, from the first of these to the second, while the choice holds.
const INTERVALS: [u32; 2] = [32, 512];
/// The other way must take at most this share of the time, in two trials in a row.
const CLEAR_GAIN: f32 = 0.97;

thread_local! {
    static KEPT: Cell<Choice> = const { Cell::new(Choice::FIRST) };
}

#[derive(Clone, Copy)]
struct Choice {
    prefetches: bool,
    /// Whether the last trial went against that.
    is_in_doubt: bool,
    interval: u32,
    /// The tiles until the next trial has ended.
    left: u32,
    /// For each key, in the order of `left`: the other way first.
    seconds: [f32; TRIAL as usize],
}

impl Choice {
    const FIRST: Self = Self {
        prefetches: true,
        is_in_doubt: false,
        interval: INTERVALS[0],
        left: INTERVALS[0],
        seconds: [0.0; TRIAL as usize],
    };

    fn prefetches_next(&self) -> bool {
        self.prefetches != (self.left <= SAMPLES as u32)
    }

    /// Counts a tile that was part of a trial.
    #[inline(never)]
    fn record(&mut self, seconds_per_key: f32) {
        self.seconds[self.left as usize] = seconds_per_key;
        if self.left > 0 {
            self.left -= 1;
            return;
        }
        let other_wins = median(&self.seconds[..SAMPLES]) < CLEAR_GAIN * median(&self.seconds[SAMPLES + 1..]);
        self.prefetches ^= other_wins && self.is_in_doubt;
        self.is_in_doubt = other_wins && !self.is_in_doubt;
        self.interval = if other_wins { INTERVALS[0] } else { INTERVALS[1].min(2 * self.interval) };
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
        self.start = (self.choice.left < TRIAL).then(Instant::now);
        self.choice.prefetches_next()
    }

    #[inline]
    pub fn end_tile(&mut self, keys: usize) {
        match self.start {
            Some(start) => self.choice.record(start.elapsed().as_secs_f32() / keys as f32),
            None => self.choice.left -= 1,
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
        const TILES: usize = 20_000;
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
    fn a_tie_changes_nothing() {
        assert!(share(&mut { Choice::FIRST }, |_, prefetches| if prefetches { 1.01 } else { 1.0 }) > 0.98);
    }
}
