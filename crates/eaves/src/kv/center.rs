//! Choosing the centre that a head's keys are stored relative to.
//!
//! A small format's error grows with the size of what it rounds, and the keys of many models share an offset that
//! is far larger than their differences. Taking one vector from every key moves all of a query's scores alike, which
//! softmax does not see.
//!
//! The centre is looked at again as a sequence doubles, because the first keys may be few, or padding. Moving it
//! rounds the held keys once more, so it moves only for a clear gain. Sizes here are squared norms.

use super::PagedRows;
use crate::base::{Plane, Result, copied, filled, push};
use crate::isa::Isa;

/// The keys that a centre is judged by: these many from all over a sequence, and its last ones.
const SPACED: usize = 24;
const LAST: usize = 8;
/// Padding comes first or repeats itself, so the last few distinct keys tell how large a real one is.
const VOTERS: usize = 5;
/// Keys that are this many times larger or smaller than that have no say.
const UNLIKE: f64 = 9.0;
/// How much smaller a centre must make the keys. Keys with no offset are thus stored as they are.
const GAIN_TO_HAVE: f64 = 2.0;
const GAIN_TO_MOVE: f64 = 1.5;
/// A key that its centre makes this much larger puts the centre in doubt.
const LOSS_TO_DOUBT: f64 = 4.0;

/// One head's keys during an append: the `held` ones, and then `added` of those `given`.
pub(super) struct Keys<'a> {
    pub pages: &'a PagedRows,
    pub isa: &'a Isa<f32>,
    pub given: Plane<'a>,
    pub item: usize,
    pub head: usize,
    pub held: usize,
    pub added: usize,
}

impl Keys<'_> {
    /// The centre that they should have, if it is not the present one. `row` has room for a padded key.
    pub fn better_center(&self, row: &mut [f32]) -> Result<Option<Vec<f32>>> {
        let (present, end) = (self.pages.center(self.item, self.head), self.held + self.added);
        let is_due = self.held.checked_ilog2() != end.checked_ilog2();
        let (mut overflows, mut is_in_doubt) = (false, false);
        if present.iter().any(|&number| number != 0.0) {
            for token in self.held..end {
                let key = self.load(token, row);
                overflows |= self.overflows(key, present);
                is_in_doubt |= distance(key, present) > LOSS_TO_DOUBT * distance(key, &[]);
            }
        }
        let none = || filled(self.pages.width, 0.0).map(Some);
        if !(is_due || is_in_doubt) {
            return if overflows { none() } else { Ok(None) };
        }
        let sample = self.sample(row)?;
        let (best, size) = self.best_for(&sample)?;
        // A first key is its own centre, and so still exact. Between doublings a centre only shrinks, so it seldom moves.
        let pays = self.held == 1 || mean_distance(&sample, present) > GAIN_TO_MOVE * size;
        let may_move = is_due || LOSS_TO_DOUBT * distance(&best, &[]) < distance(present, &[]);
        if sample.is_empty() || !(pays && may_move) {
            return if overflows { none() } else { Ok(None) };
        }
        if (0..end).any(|token| self.overflows(self.load(token, row), &best)) {
            return none();
        }
        Ok(Some(best))
    }

    fn overflows(&self, key: &[f32], center: &[f32]) -> bool {
        let bound = (self.pages.format.largest() * self.pages.scale(self.head)).min(f32::MAX.into()) as f32;
        let beyond = |(number, center): (&f32, &f32)| number.is_finite() & ((number - center).abs() > bound);
        key.iter().zip(center).fold(false, |found, pair| found | beyond(pair))
    }

    /// A key, with its centre and any rotation.
    fn load<'r>(&self, token: usize, row: &'r mut [f32]) -> &'r [f32] {
        match token.checked_sub(self.held) {
            Some(index) => self.pages.load_given(self.isa, &self.given, [self.head, index], row),
            None => self.pages.load_held(self.isa, [self.item, self.head, token], row),
        }
        &row[..self.pages.width]
    }

    /// Some keys, without those that look like padding.
    fn sample(&self, row: &mut [f32]) -> Result<Vec<Vec<f32>>> {
        let end = self.held + self.added;
        let earlier = end.saturating_sub(LAST);
        let mut sample: Vec<Vec<f32>> = Vec::new();
        for token in (0..earlier).step_by(earlier.div_ceil(SPACED).max(1)).chain(earlier..end) {
            let key = self.load(token, row);
            if distance(key, &[]).is_normal() && sample.last().is_none_or(|last| last != key) {
                push(&mut sample, copied(key)?)?;
            }
        }
        let (mut sizes, voters) = ([f64::INFINITY; VOTERS], sample.len().min(VOTERS));
        sizes.iter_mut().zip(sample.iter().rev()).for_each(|(size, key)| *size = distance(key, &[]));
        let smaller_than = |size: f64| sizes.iter().filter(|&&other| other < size).count();
        let median = sizes.into_iter().filter(|&size| 2 * smaller_than(size) < voters).fold(0.0, f64::max);
        sample.retain(|key| (median / UNLIKE..=median * UNLIKE).contains(&distance(key, &[])));
        Ok(sample)
    }

    /// The sample's mean or else zeros, and the size to expect of another key with that centre.
    fn best_for(&self, sample: &[Vec<f32>]) -> Result<(Vec<f32>, f64)> {
        let (mut mean, count) = (filled(self.pages.width, 0.0)?, sample.len() as f64);
        for key in sample {
            mean.iter_mut().zip(key).for_each(|(sum, number)| *sum += number / count as f32);
        }
        // A sample lies closer to its own mean than other keys do.
        let centered = mean_distance(sample, &mean) * (count + 1.0) / (count - 1.0).max(1.0);
        let plain = mean_distance(sample, &[]);
        if plain > GAIN_TO_HAVE * centered {
            return Ok((mean, centered));
        }
        mean.fill(0.0);
        Ok((mean, plain))
    }
}

/// Squared. An empty centre is the origin.
fn distance(key: &[f32], center: &[f32]) -> f64 {
    // Separate sums let it vectorise.
    let mut sums = [0.0; 8];
    for (index, part) in key.chunks(8).enumerate() {
        let center = if center.is_empty() { &[0.0; 8] } else { &center[index * 8..] };
        for ((sum, number), center) in sums.iter_mut().zip(part).zip(center) {
            *sum += f64::from(number - center) * f64::from(number - center);
        }
    }
    sums.iter().sum()
}

fn mean_distance(keys: &[Vec<f32>], center: &[f32]) -> f64 {
    keys.iter().map(|key| distance(key, center)).sum::<f64>() / keys.len() as f64
}
