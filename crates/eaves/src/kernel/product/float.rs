//! Products of floats. Keys and values are used where they lie, if they are dense rows of the type computed in.

use std::ops::Range;

use super::{PackedStrip, Packer, Panel, Pv, Qk, ScoreTile, Sums, ToKeys};
use crate::base::{Matrix, Real, Rows};
use crate::kernel::{Context, Filter};
use crate::kv::Sequence;
use crate::micro::{Gemm, Lanes, Lookahead, MAX_STRIP, OnlineSoftmax, TRANSPOSED_AT_ONCE};

/// The most elements of a key that are summed in one run. A longer run loses too much to rounding.
const DEPTH: usize = 192;

pub(crate) struct Floats;

impl<T: Real> Qk<T> for Floats {
    fn packing_len(&self, k_stride: usize, _: usize) -> usize {
        MAX_STRIP * k_stride
    }

    fn pack_queries(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Rows<'_>,
        factor: T,
        to: &mut PackedStrip<'_, T>,
    ) {
        let context = packer.context;
        let (width, stride) = (context.padded(to.rows), context.padded(from.width()));
        if T::is(from.dtype()) && from.is_dense() && from.width() >= TRANSPOSED_AT_ONCE {
            return context.routines.transpose_rows(from, Some(factor), to.data, width);
        }
        let by_row = &mut packer.buffer[..width * stride];
        context.routines.widen(from, factor, by_row, stride);
        by_row[to.rows * stride..].fill(T::ZERO);
        context.routines.transpose(by_row, width, stride, to.data);
    }

    fn pack_keys<'s>(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Sequence<'s>,
        keys: Range<usize>,
        to: &mut Panel<'s, T>,
    ) {
        self.pack_values(packer, from, keys, Filter::All, to);
    }

    fn qk(
        &self,
        packer: &mut Packer<'_, T>,
        k: &Panel<'_, T>,
        q: &PackedStrip<'_, T>,
        scores: &mut ScoreTile<'_, T>,
        max: Option<&mut Lanes<T>>,
        ahead: &mut Lookahead<'_>,
    ) {
        let (kernel, k, width) = (packer.context.floats, k.lines(k.own(&scores.keys)), scores.width);
        let mut run = |columns: Range<usize>, rescale: Option<&Lanes<T>>, max: Option<&mut Lanes<T>>| {
            let mut gemm = Gemm::new(
                k.slice_columns(columns.clone()),
                &q.data[columns.start * width..],
                scores.lines(),
                width,
            );
            (gemm.rescale, gemm.max) = (rescale, max.map(|max| &mut *max));
            kernel.multiply(&mut gemm, ahead);
        };
        let depth = k.shape()[1];
        if depth <= DEPTH {
            return run(0..depth, None, max);
        }
        let (ones, step) = ([T::ONE; MAX_STRIP], depth.div_ceil(depth.div_ceil(DEPTH)));
        let last = (depth - 1) / step * step;
        (0..last)
            .step_by(step)
            .for_each(|first| run(first..first + step, (first > 0).then_some(&ones), None));
        run(last..depth, Some(&ones), max);
    }
}

impl<T: Real> Pv<T> for Floats {
    fn largest(&self) -> T {
        T::INFINITY
    }

    fn smallest(&self) -> Option<T> {
        None
    }

    #[inline(never)]
    fn pack_values<'s>(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Sequence<'s>,
        keys: Range<usize>,
        filter: Filter<T>,
        to: &mut Panel<'s, T>,
    ) {
        let (width, stride) = (from.source.width, packer.context.padded(from.source.width));
        if !(filter == Filter::All && to.borrow(from, keys.clone(), T::DTYPE)) {
            to.reset(keys.start, [keys.len(), width, stride]);
            packer.context.stage(from.list(keys, &mut Rows::new()), filter, to.data, stride);
        }
    }

    fn exponentiate(
        &self,
        context: &Context<'_, T>,
        scores: &mut ScoreTile<'_, T>,
        state: &mut OnlineSoftmax<T>,
        max_then_rescale: &mut Lanes<T>,
    ) {
        let width = scores.width;
        context.routines.exponentiate(scores.lines(), width, state, max_then_rescale);
    }

    fn pv(
        &self,
        packer: &mut Packer<'_, T>,
        v: &mut Panel<'_, T>,
        weights: &mut ScoreTile<'_, T>,
        rescale: Option<&Lanes<T>>,
        sums: Sums<'_, T>,
        ahead: &mut Lookahead<'_>,
    ) {
        let (v, width) = (v.lines(v.own(&weights.keys)), weights.width);
        let mut gemm =
            sums.gemm(v, Matrix::new(weights.lines(), v.shape()[0], width, width), [rescale, None]);
        packer.context.floats.multiply(&mut gemm, ahead);
    }
}

impl<T: Real> ToKeys<T> for Floats {
    fn pack_rows(&self, _: &mut Packer<'_, T>, _: &mut [T], _: usize, _: usize) {}

    fn add_to_keys(
        &self,
        context: &Context<'_, T>,
        tile: &mut ScoreTile<'_, T>,
        (rows, count): (&[T], usize),
        (sums, stride): (&mut [T], usize),
        ahead: &mut Lookahead<'_>,
    ) {
        let (keys, width, ones) = (tile.keys.len(), tile.width, [T::ONE; MAX_STRIP]);
        let mut gemm = Gemm::new(Matrix::new(tile.lines(), keys, count, width), rows, sums, stride);
        gemm.rescale = Some(&ones);
        context.floats.multiply(&mut gemm, ahead);
    }
}
