//! The buffers that a product packs its operands into. What they hold is the product's own affair.

use std::ops::Range;

use crate::base::Matrix;
use crate::micro::MAX_STRIP;

/// A strip of queries.
pub(crate) struct PackedStrip<'s, T> {
    /// Room for the strip as floats, its rows and their width each in whole vectors.
    pub data: &'s mut [T],
    /// Room for [`MAX_STRIP`] of them.
    pub scales: &'s mut [T],
    pub rows: usize,
}

/// A run of keys or values.
pub(crate) struct Panel<'s, T> {
    pub(super) in_place: Option<Matrix<'s, T>>,
    /// Whether they are in place and have yet to be read.
    pub(super) unread: bool,
    /// Whether enough rows use them to repay a copy for the cache's sake.
    pub(super) reused: bool,
    /// Room for them as floats, in rows of whole vectors.
    pub(super) data: &'s mut [T],
    /// The lines, columns and stride of what `data` holds.
    pub(super) layout: [usize; 3],
    /// The key in the first line, or in its first half.
    pub(super) first: usize,
    /// Room for one for each key.
    pub(super) scales: &'s mut [T],
}

impl<'s, T: Copy> Panel<'s, T> {
    /// For use by this many rows of queries.
    #[inline]
    pub fn new(data: &'s mut [T], scales: &'s mut [T], rows: usize) -> Self {
        Self {
            in_place: None,
            unread: false,
            reused: rows >= MAX_STRIP,
            data,
            layout: [0; 3],
            first: 0,
            scales,
        }
    }

    /// How many of `keys` keys were just read from the caller's array for the first time.
    #[inline]
    pub fn fetched(&mut self, keys: usize) -> usize {
        usize::from(std::mem::take(&mut self.unread)) * keys
    }

    /// Starts anew, with lines in `data`.
    pub(super) fn reset(&mut self, first: usize, layout: [usize; 3]) {
        (self.in_place, self.unread, self.first, self.layout) = (None, false, first, layout);
    }

    /// Where these keys lie, counted from the first.
    #[inline]
    pub(super) fn own(&self, keys: &Range<usize>) -> Range<usize> {
        keys.start - self.first..keys.end - self.first
    }

    #[inline]
    pub(super) fn lines(&self, lines: Range<usize>) -> Matrix<'_, T> {
        let [count, columns, stride] = self.layout;
        self.in_place.unwrap_or_else(|| Matrix::new(self.data, count, columns, stride)).slice_rows(lines)
    }
}

/// Scores, weights or their gradients, `[key][query]`.
pub(crate) struct ScoreTile<'s, T> {
    /// With a spare line before and after, for a tile that starts or ends in the middle of a pair of keys.
    pub(super) padded: &'s mut [T],
    pub(super) keys: Range<usize>,
    pub(super) width: usize,
}

impl<'s, T> ScoreTile<'s, T> {
    #[inline]
    pub fn new(buffer: &'s mut [T], keys: Range<usize>, width: usize) -> Self {
        Self { padded: &mut buffer[..(keys.len() + 2) * width], keys, width }
    }

    #[inline]
    pub fn lines(&mut self) -> &mut [T] {
        &mut self.padded[self.width..][..self.keys.len() * self.width]
    }
}
