//! Attention over some of the keys, before it is normalised.

use super::Context;
use crate::micro::{Running, STRIP};
use crate::real::Real;
use crate::tensor::{Rows, TensorMut};
use crate::visibility::Queries;

/// Where a call's results go.
pub(crate) struct Targets<'a> {
    pub out: TensorMut<'a>,
    pub lse: Option<TensorMut<'a>>,
    pub stats: Option<TensorMut<'a>>,
}

/// For each row: the largest score, the sum of `exp(score - max)`, and the values weighted by those.
pub(super) struct Partial<'s, T> {
    /// `[row][stride]`
    pub weighted: &'s mut [T],
    pub max: &'s mut [T],
    pub sum: &'s mut [T],
    pub stride: usize,
}

impl<'s, T: Real> Partial<'s, T> {
    /// The length of the buffer behind one.
    pub fn len(rows: usize, stride: usize) -> usize {
        rows * (stride + 2)
    }

    pub fn new(buffer: &'s mut [T], rows: usize, stride: usize) -> Self {
        let (weighted, rest) = buffer.split_at_mut(rows * stride);
        let (max, sum) = rest[..2 * rows].split_at_mut(rows);
        Self { weighted, max, sum, stride }
    }

    pub fn row(&mut self, row: usize) -> &mut [T] {
        &mut self.weighted[row * self.stride..][..self.stride]
    }

    /// Takes the maxima and sums of `count` rows from `first` on.
    pub fn record(&mut self, first: usize, count: usize, running: &Running<T>) {
        self.max[first..first + count].copy_from_slice(&running.max[..count]);
        self.sum[first..first + count].copy_from_slice(&running.sum[..count]);
    }

    /// Adds the first `rows` rows of a result over other keys. One over no keys changes no bit.
    pub fn fold(&mut self, context: &Context<'_, T>, rows: usize, other: &mut Partial<'_, T>) {
        for row in 0..rows {
            let max = self.max[row].max(other.max[row]);
            let (keep, weight) = (relative(self.max[row], max), relative(other.max[row], max));
            context.routines.blend(self.row(row), keep, other.row(row), weight);
            (self.max[row], self.sum[row]) = (max, self.sum[row] * keep + other.sum[row] * weight);
        }
        context.merged(rows);
    }

    /// Adds the sinks, normalises, and writes the results.
    ///
    /// # Safety
    /// No other task may use these queries' rows of the targets.
    pub unsafe fn finish(&mut self, context: &Context<'_, T>, queries: &Queries, targets: &Targets<'_>) {
        let (problem, item) = (context.problem(), context.scene.item.index);
        // SAFETY: the caller's promise.
        let (mut out, mut lse, mut stats) = unsafe {
            (
                targets.out.claim(item),
                targets.lse.as_ref().map(|lse| lse.claim(item)),
                targets.stats.as_ref().map(|stats| stats.claim(item)),
            )
        };
        let (mut list, factor) = (Rows::new(), T::of(problem.value_factor(queries.first_head)));
        for (first, strip) in (0..).step_by(STRIP).zip(queries.parts(STRIP)) {
            let (max, sum) = (&mut self.max[first..][..strip.len()], &mut self.sum[first..][..strip.len()]);
            let mut factors = [factor; STRIP];
            if let Some(sinks) = problem.options.sinks {
                for (row, (head, _)) in strip.iter().enumerate() {
                    let sink = T::of(sinks[head]);
                    let joint = max[row].max(sink);
                    let keep = relative(max[row], joint);
                    let own = if sink == T::HIDDEN { T::ZERO } else { relative(sink, joint) };
                    (max[row], sum[row], factors[row]) = (joint, sum[row] * keep + own, factor * keep);
                }
            }
            for (factor, &sum) in factors.iter_mut().zip(&*sum) {
                *factor = if sum == T::ZERO { T::ZERO } else { *factor / sum };
            }
            context.routines.narrow(
                &self.weighted[first * self.stride..],
                self.stride,
                &factors,
                &out.list(&mut list, strip.heads(), strip.rows.clone()),
            );
            if let Some(lse) = &mut lse {
                strip
                    .iter()
                    .enumerate()
                    .for_each(|(row, (head, query))| lse.set(head, query, 0, max[row] + sum[row].ln()));
            }
            if let Some(stats) = &mut stats {
                for (row, (head, query)) in strip.iter().enumerate() {
                    stats.set(head, query, 0, max[row]);
                    stats.set(head, query, 1, sum[row]);
                }
            }
        }
        context.wrote(queries.len(), targets.out.layout().dtype().size());
    }
}

/// `exp(score - max)`, which is 1 where both are -inf.
pub(crate) fn relative<T: Real>(score: T, max: T) -> T {
    if score == max { T::ONE } else { (score - max).exp() }
}
