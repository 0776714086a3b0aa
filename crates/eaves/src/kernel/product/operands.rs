//! The buffers that a product packs its operands into. What they hold is the product's own affair.

use std::ops::Range;

use crate::base::{DType, Matrix, Real};
use crate::kernel::Context;
use crate::kv::Sequence;
use crate::micro::{Gemm, Lanes, MAX_STRIP};

/// Rows further apart than this many times their width crowd into few cache sets, and are copied.
const SPARSE_ROWS: usize = 2;

/// A strip of queries.
pub(crate) struct PackedStrip<'s, T> {
    /// A [`Qk::query_len`](super::Qk::query_len) for each row, in whole vectors of them.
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
    /// See [`Qk::panel_len`](super::Qk::panel_len).
    pub(super) data: &'s mut [T],
    /// The lines, columns and stride of what `data` holds.
    pub(super) layout: [usize; 3],
    /// See [`transpose`](Self::transpose).
    has_columns: bool,
    /// The key in the first line, or in its first half.
    pub(super) first: usize,
    /// Room for one for each key.
    pub(super) scales: &'s mut [T],
}

impl<'s, T: Real> Panel<'s, T> {
    /// An empty panel, which this many rows of queries will use.
    #[inline]
    pub fn new(data: &'s mut [T], scales: &'s mut [T], rows: usize) -> Self {
        Self {
            in_place: None,
            unread: false,
            reused: rows >= MAX_STRIP,
            data,
            layout: [0; 3],
            has_columns: false,
            first: 0,
            scales,
        }
    }

    /// How many of `keys` keys were just read from the caller's array for the first time.
    #[inline]
    pub fn fetched(&mut self, keys: usize) -> usize {
        usize::from(std::mem::take(&mut self.unread)) * keys
    }

    /// Starts anew. Takes the keys where they lie if they are rows of `dtype` that suit, and says whether it did.
    #[inline]
    pub(super) fn borrow(&mut self, from: &Sequence<'s>, keys: Range<usize>, dtype: DType) -> bool {
        let is_close =
            |matrix: &Matrix<'_, T>| matrix.strides()[0].unsigned_abs() <= SPARSE_ROWS * matrix.shape()[1];
        self.in_place = from.matrix(keys.clone(), dtype).filter(|matrix| !self.reused || is_close(matrix));
        (self.unread, self.first) = (self.in_place.is_some(), keys.start);
        self.unread
    }

    /// Starts anew, with lines in `data`.
    pub(super) fn reset(&mut self, first: usize, layout: [usize; 3]) {
        (self.in_place, self.unread, self.first, self.layout) = (None, false, first, layout);
        self.has_columns = false;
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

    /// Copies its lines of pairs so that their columns are dense, unless that is done. It holds `parts` such arrays, each in
    /// whole vectors of lines, and the copies follow them.
    pub(super) fn transpose(&mut self, context: &Context<'_, T>, parts: usize) {
        if std::mem::replace(&mut self.has_columns, true) {
            return;
        }
        let [count, columns, stride] = self.layout;
        let (height, len) = (context.padded(count), context.padded(count) * stride);
        let (rows, copies) = self.data.split_at_mut(parts * len);
        for part in 0..parts {
            context.routines.transpose(&rows[part * len..], height, stride, &mut copies[part * len..]);
        }
        context.packed(2 * count, columns, 0);
    }

    /// Some lines of one of those copies, with their padding.
    #[inline]
    pub(super) fn by_columns(
        &self,
        context: &Context<'_, T>,
        (part, parts): (usize, usize),
        lines: Range<usize>,
    ) -> Matrix<'_, T> {
        let [count, _, stride] = self.layout;
        let height = context.padded(count);
        let copy = &self.data[(parts + part) * height * stride..];
        Matrix::new(copy, stride, count, height).transposed().slice_rows(lines)
    }
}

/// Scores, weights or their gradients, `[key][query]`.
pub(crate) struct ScoreTile<'s, T> {
    /// With a spare line before and after, for a tile that starts or ends in the middle of a pair of keys.
    pub(super) padded: &'s mut [T],
    pub(super) keys: Range<usize>,
    pub(super) width: usize,
    /// Whether the weights are paired already.
    pub(super) is_paired: bool,
}

impl<'s, T: Copy> ScoreTile<'s, T> {
    #[inline]
    pub fn new(buffer: &'s mut [T], keys: Range<usize>, width: usize) -> Self {
        Self { padded: buffer, keys, width, is_paired: false }
    }

    #[inline]
    pub fn lines(&mut self) -> &mut [T] {
        &mut self.padded[self.width..][..self.keys.len() * self.width]
    }

    /// The lines from an even key to the next even one after the last, with `absent` for the keys that this adds.
    #[inline]
    pub(super) fn whole_pairs(&mut self, absent: T) -> &mut [T] {
        let (width, [lead, trail]) = (self.width, [self.keys.start % 2, self.keys.end % 2]);
        let lines = &mut self.padded[(1 - lead) * width..(1 + self.keys.len() + trail) * width];
        lines[..lead * width].fill(absent);
        lines[(lead + self.keys.len()) * width..].fill(absent);
        lines
    }

    /// What starts where [`whole_pairs`](Self::whole_pairs) does.
    #[inline]
    pub(super) fn pairs(&self) -> &[T] {
        &self.padded[(1 - self.keys.start % 2) * self.width..]
    }
}

/// Where a strip's weighted values are summed. Both ways give the same bits.
pub(crate) enum Sums<'s, T> {
    /// `[element][query]`, which fills the lanes at any width of the values.
    ByElement(&'s mut [T]),
    /// `[query][element]` for this many queries, which needs no transposing. The values must be whole vectors wide.
    ByQuery(&'s mut [T], usize),
}

impl<'s, T: Copy> Sums<'s, T> {
    /// The GEMM that adds `values`, times `weights`. `rescale` and `scale` are for each query.
    #[inline]
    pub(super) fn gemm(
        self,
        values: Matrix<'s, T>,
        weights: Matrix<'s, T>,
        [rescale, scale]: [Option<&'s Lanes<T>>; 2],
    ) -> Gemm<'s, T> {
        match self {
            Self::ByElement(sums) => {
                let mut gemm = Gemm::strided(values.transposed(), weights, sums);
                (gemm.rescale, gemm.lane_scale) = (rescale, scale);
                gemm
            }
            Self::ByQuery(sums, rows) => {
                let mut gemm = Gemm::of_rows(weights.transposed(), rows, values, sums);
                (gemm.rescale, gemm.rescales_rows, gemm.row_scale) =
                    (rescale, true, scale.map(|scale| &scale[..]));
                gemm
            }
        }
    }
}
