//! f32 on a matrix unit, with each number [split](crate::micro::parts) into two or three bf16 parts.
//!
//! Queries and keys are packed as [`Floats`] has them, and their parts follow. A pair is element `i` of a row's first half and of
//! its second. What cannot be split makes its scores NaN, and those are then taken from the floats; the first of the scales says
//! whether there is any. Values are paired as for bf16, and one that cannot be split sends the rows that see it to floats.

use std::ops::Range;

use super::paired::{PAIRING_KEYS, stage_whole_pairs};
use super::pipeline::{self, overlap};
use super::{Floats, PackedStrip, Packer, Panel, Pv, Qk, ScoreTile, Sums, TileStep};
use crate::base::{Matrix, Real, Rows, cut};
use crate::isa::KEY_TILE;
use crate::kernel::{Context, Filter};
use crate::kv::Sequence;
use crate::micro::parts::{LIFT, MOST_PARTS, SPLIT_LIMIT};
use crate::micro::{Gemm, Lanes, Lookahead, MAX_STRIP, OnlineSoftmax, Pairing, Split};
use crate::simd::MAX_LANES;

/// The most runs of depth that the unit sums at once. Each product of parts rounds the sum, so more lose too much.
const RUNS: usize = 8;

/// The count of parts.
pub(super) struct Parts(pub usize);

/// The pairs of a query or a key, in whole vectors.
fn pairs<T: Real>(context: &Context<'_, T>) -> usize {
    context.padded(context.spec.k.width.div_ceil(2))
}

impl Parts {
    /// Splits the first `2 * len` numbers of `data` into what follows them, from `at` on in each part.
    fn split<T: Real>(
        &self,
        context: &Context<'_, T>,
        (data, len, at): (&mut [T], usize, usize),
        [stride, apart]: [usize; 2],
        shape: [usize; 2],
    ) -> T {
        let (floats, parts) = data.split_at_mut(2 * len);
        let to = &mut Split { data: &mut parts[at..], parts: self.0, apart: len };
        overlap(context).split(
            &Pairing { from: &floats[2 * at..], stride, apart, scales: None },
            T::ONE,
            to,
            shape,
        )
    }
}

impl<T: Real> Qk<T> for Parts {
    fn packing_len(&self, k_stride: usize, v_stride: usize) -> usize {
        let own = (MAX_STRIP * k_stride).max((PAIRING_KEYS + 2) * v_stride).max((KEY_TILE + 2) * MAX_STRIP);
        own + pipeline::len(self.0)
    }

    fn query_len(&self, stride: usize) -> usize {
        (2 + self.0) * (stride / 2).next_multiple_of(MAX_LANES)
    }

    fn panel_len(&self, keys: usize, stride: usize) -> usize {
        (keys * Qk::<T>::query_len(self, stride)).max(self.0 * (keys + 2 * MAX_LANES) * stride)
    }

    fn pack_queries(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Rows<'_>,
        factor: T,
        to: &mut PackedStrip<'_, T>,
    ) {
        let (context, width) = (packer.context, packer.context.padded(to.rows));
        let len = pairs(context) * width;
        Floats.pack_queries(packer, from, factor, to);
        to.data[from.width() * width..2 * len].fill(T::ZERO);
        to.scales[0] = self.split(context, (to.data, len, 0), [width, len], [pairs(context), width]);
    }

    fn pack_keys<'s>(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Sequence<'s>,
        keys: Range<usize>,
        to: &mut Panel<'s, T>,
    ) {
        let (context, pairs, mut list) = (packer.context, pairs(packer.context), Rows::new());
        let len = keys.len() * pairs;
        to.reset(keys.start, [keys.len(), from.source.width, 2 * pairs]);
        to.scales[0] = T::ZERO;
        for keys in cut(keys, PAIRING_KEYS) {
            let (at, count) = (to.own(&keys).start * pairs, keys.len());
            context.stage(from.list(keys, &mut list), Filter::All, &mut to.data[2 * at..], 2 * pairs);
            to.scales[0] += self.split(context, (to.data, len, at), [2 * pairs, pairs], [count, pairs]);
            context.packed(count, from.source.width, 0);
        }
    }

    fn qk(
        &self,
        packer: &mut Packer<'_, T>,
        k: &Panel<'_, T>,
        q: &PackedStrip<'_, T>,
        scores: &mut ScoreTile<'_, T>,
        mut max: Option<&mut Lanes<T>>,
        ahead: &mut Lookahead<'_>,
    ) {
        let (context, pairs) = (packer.context, pairs(packer.context));
        let ([count, ..], lines, width) = (k.layout, k.own(&scores.keys), scores.width);
        let (ones, step) = ([T::ONE; MAX_STRIP], RUNS * context.geometry.lanes);
        // Keys of no width have scores too.
        for depth in (0..pairs.max(1)).step_by(step).map(|first| first..pairs.min(first + step)) {
            let operands: [_; MOST_PARTS] = std::array::from_fn(|part| {
                let place = (2 + part.min(self.0 - 1)) * pairs;
                let keys =
                    Matrix::new(&k.data[place * count..], count, pairs, pairs).slice_rows(lines.clone());
                let queries = Matrix::new(&q.data[place * width..], pairs, width, width);
                [keys.slice_columns(depth.clone()), queries.slice_rows(depth.clone())]
            });
            let mut gemm = Gemm::strided(operands[0][0], operands[0][1], scores.lines());
            gemm.rescale = (depth.start > 0).then_some(&ones);
            gemm.max = max.as_deref_mut().filter(|_| depth.end == pairs);
            overlap(context).run((Some((&mut gemm, &operands[1..self.0])), None), ahead);
        }
        if k.scales[0] + q.scales[0] != T::ZERO {
            mend(packer, k, q, scores, max);
        }
    }
}

/// Replaces each score that is NaN by that of floats. The others stay, so a hidden key changes no bit.
#[cold]
#[inline(never)]
fn mend<T: Real>(
    packer: &mut Packer<'_, T>,
    k: &Panel<'_, T>,
    q: &PackedStrip<'_, T>,
    scores: &mut ScoreTile<'_, T>,
    max: Option<&mut Lanes<T>>,
) {
    let (context, width) = (packer.context, scores.width);
    let exact = &mut ScoreTile::new(packer.buffer, scores.keys.clone(), width);
    Floats.qk(&mut Packer { context, buffer: &mut [] }, k, q, exact, None, &mut Lookahead::none());
    for (score, &exact) in scores.lines().iter_mut().zip(&*exact.lines()) {
        *score = if score.is_finite() { *score } else { exact };
    }
    if let Some(max) = max {
        context.routines.column_max(scores.lines(), width, max);
    }
}

impl<T: Real> Pv<T> for Parts {
    fn largest(&self) -> T {
        T::of(SPLIT_LIMIT)
    }

    fn smallest(&self) -> Option<T> {
        Some(T::ZERO)
    }

    /// Pairs start at even keys, and a key outside the run counts as zeros.
    fn pack_values<'s>(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Sequence<'s>,
        keys: Range<usize>,
        filter: Filter<T>,
        to: &mut Panel<'s, T>,
    ) {
        let (context, width, mut list) = (packer.context, from.source.width, Rows::new());
        let (stride, first) = (context.padded(width), keys.start & !1);
        let count = (keys.end - first).div_ceil(2);
        to.reset(first, [count, width, stride]);
        for keys in cut(keys, PAIRING_KEYS) {
            let lines = (keys.start - first) / 2..(keys.end - first).div_ceil(2);
            stage_whole_pairs(
                context,
                (from.list(keys.clone(), &mut list), keys.start & 1),
                filter,
                packer.buffer,
                stride,
            );
            let pairing = Pairing { from: packer.buffer, stride: 2 * stride, apart: stride, scales: None };
            let parts = &mut Split {
                data: &mut to.data[lines.start * stride..],
                parts: self.0,
                apart: context.padded(count) * stride,
            };
            overlap(context).split(&pairing, T::of(LIFT), parts, [lines.len(), stride]);
            context.packed(keys.len(), width, 0);
        }
    }

    fn exponentiate(
        &self,
        context: &Context<'_, T>,
        scores: &mut ScoreTile<'_, T>,
        state: &mut OnlineSoftmax<T>,
        max_then_rescale: &mut Lanes<T>,
    ) {
        Floats.exponentiate(context, scores, state, max_then_rescale);
    }

    fn sums_by_query(&self, _: &Context<'_, T>, _: usize, _: usize) -> bool {
        false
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
        let (context, width, Sums::ByElement(sums)) = (packer.context, weights.width, sums) else {
            unreachable!("parts are summed by element")
        };
        let (from, [mut parts, _]) = (weights.whole_pairs(T::ZERO), pipeline::slots(packer, 0));
        let pairing = Pairing { from, stride: 2 * width, apart: width, scales: None };
        overlap(context).split(&pairing, T::of(LIFT), &mut parts, [from.len() / (2 * width), width]);
        pipeline::pv(context, v, (weights, &parts), (sums, rescale), None, ahead);
    }

    fn step(
        &self,
        packer: &mut Packer<'_, T>,
        step: TileStep<'_, '_, T>,
        for_rows: &mut Lookahead<'_>,
        for_next_tile: &mut Lookahead<'_>,
    ) {
        match pipeline::takes(&step) {
            true => pipeline::step(self, packer, step, for_rows, for_next_tile),
            false => step.in_sequence(self as &dyn Pv<T>, packer, for_rows, for_next_tile),
        }
    }
}
