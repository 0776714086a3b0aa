//! Ranges of keys and rows.

use std::ops::Range;

/// Splits a range at the multiples of `step`.
pub(crate) fn cut(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let steps = if range.is_empty() { 0..0 } else { range.start / step..range.end.div_ceil(step) };
    steps.map(move |index| overlap(&range, &(index * step..(index + 1) * step)))
}

/// What two ranges share; empty, with its ends in any order, if nothing.
#[inline]
pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The least range that covers both.
#[inline]
pub(crate) fn hull(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    match (a.is_empty(), b.is_empty()) {
        (true, _) => b.clone(),
        (_, true) => a.clone(),
        _ => a.start.min(b.start)..a.end.max(b.end),
    }
}
