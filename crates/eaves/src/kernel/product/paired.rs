//! Products of two 16-bit numbers in each lane: bf16, and quantised int16.
//!
//! For `K Q` a pair is two neighbouring elements, so bf16 keys are multiplied where they lie. For `V' P` it is the same
//! element of two neighbouring keys.
//!
//! For int16, each row of Q, K and V has its own scale. V's goes into the weights, which get one scale for each
//! query and tile; so no key affects a query that does not see it.

use std::ops::Range;

use super::{
    BackwardStep, Floats, PackedStrip, Packer, Panel, Pv, Qk, ScoreTile, Sums, TileStep, ToKeys, pipeline,
};
use crate::base::{DType, Matrix, Real, Rows, cut};
use crate::isa::{KEY_TILE, Product, Routines};
use crate::kernel::profile::Loop;
use crate::kernel::{Context, Filter};
use crate::kv::Sequence;
use crate::micro::{Gemm, Lanes, Lookahead, MAX_STRIP, OnlineSoftmax, Pairing, Slopes, TRANSPOSED_AT_ONCE};

/// Keys that are converted, quantised and paired together, few enough to stay in L1 meanwhile.
pub(super) const PAIRING_KEYS: usize = 16;

/// What sets one packing of 16-bit numbers apart from another. The defaults are those of bf16 on vectors.
pub(super) trait Paired {
    const PRODUCT: Product = Product::Bf16;
    /// See [`Pv::largest`] and [`Pv::smallest`]. This is halfway from the largest bf16 to infinity.
    const LARGEST: f64 = f32::from_bits(0x7f7f_8000) as f64;
    const SMALLEST: Option<f64> = None;
    /// Whether it is for a matrix unit, whose kernel may be a [`pipeline`].
    const ON_UNIT: bool = false;

    /// Brings each row into the type's range, and records the size of one step of it. `for_dot` is set for Q and K.
    fn quantise<T: Real>(
        _: &Routines<T>,
        _rows: &mut [T],
        _stride: usize,
        _for_dot: bool,
        _scales: &mut [T],
    ) {
    }

    /// These scales, if the type has any.
    fn scales<T>(_scales: &[T]) -> Option<&[T]> {
        None
    }

    /// The pairs that a packed key takes, given those that it has.
    fn key_pairs<T: Real>(_: &Context<'_, T>, pairs: usize) -> usize {
        pairs
    }

    /// See [`Pv::sums_by_query`].
    fn sums_by_query<T: Real>(context: &Context<'_, T>, _rows: usize, keys: usize) -> bool {
        keys <= context.kernel.few_keys
    }

    /// These lines of the values, and their weights, as the GEMM for these sums takes them. `spare` has room for the weights.
    fn operands<'m, T: Real>(
        _: &Context<'_, T>,
        (v, lines): (&'m mut Panel<'_, T>, Range<usize>),
        (weights, width): (&'m [T], usize),
        _spare: &'m mut [T],
        _: &Sums<'_, T>,
    ) -> [Matrix<'m, T>; 2] {
        [v.lines(lines.clone()), Matrix::new(weights, lines.len(), width, width)]
    }
}

pub(super) struct Bf16;

impl Paired for Bf16 {}

pub(super) struct Int16;

impl Paired for Int16 {
    const PRODUCT: Product = Product::Int16;
    /// Small enough that its inverse is a normal number.
    const LARGEST: f64 = 1e37;
    /// Below this, the scales run into the bottom of f32's range.
    const SMALLEST: Option<f64> = Some(1e-20);

    fn quantise<T: Real>(
        routines: &Routines<T>,
        rows: &mut [T],
        stride: usize,
        for_dot: bool,
        scales: &mut [T],
    ) {
        routines.quantise_rows(rows, stride, for_dot, scales);
    }

    fn scales<T>(scales: &[T]) -> Option<&[T]> {
        Some(scales)
    }
}

impl<T: Real, P: Paired> Qk<T> for P {
    fn packing_len(&self, k_stride: usize, v_stride: usize) -> usize {
        (KEY_TILE + 1) * k_stride.max(v_stride).max(MAX_STRIP) + if P::ON_UNIT { pipeline::len(1) } else { 0 }
    }

    fn pack_queries(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Rows<'_>,
        factor: T,
        to: &mut PackedStrip<'_, T>,
    ) {
        let (context, routines, width) =
            (packer.context, packer.context.routines, packer.context.padded(to.rows));
        // The factor is applied after the product, so that bf16 queries are not rounded again.
        let scales = &mut to.scales[..width];
        let is_pairs =
            P::PRODUCT.holds_exactly(from.dtype()) && from.is_dense() && from.width().is_multiple_of(2);
        let pairs = context.padded(from.width().div_ceil(2));
        if is_pairs && from.width() >= 2 * TRANSPOSED_AT_ONCE {
            scales.fill(factor);
            to.data[from.width() / 2 * width..pairs * width].fill(T::ZERO);
            return routines.transpose_rows(from, None, to.data, width);
        }
        let by_row = &mut packer.buffer[..width * 2 * pairs];
        routines.widen(from, T::ONE, by_row, 2 * pairs);
        by_row[to.rows * 2 * pairs..].fill(T::ZERO);
        scales.fill(T::ONE);
        P::quantise(routines, by_row, 2 * pairs, true, &mut scales[..to.rows]);
        scales.iter_mut().for_each(|scale| *scale = *scale * factor);
        context.micro.round_in_place(by_row);
        routines.transpose(by_row, width, pairs, to.data);
    }

    fn pack_keys<'s>(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Sequence<'s>,
        keys: Range<usize>,
        to: &mut Panel<'s, T>,
    ) {
        let (context, elements, mut list) = (packer.context, from.source.width, Rows::new());
        let own_pairs = elements.div_ceil(2);
        let pairs = P::key_pairs(context, own_pairs);
        if P::PRODUCT == Product::Bf16 && pairs == own_pairs && to.borrow(from, keys.clone(), DType::BF16) {
            return;
        }
        let stride = context.padded(2 * pairs);
        to.reset(keys.start, [keys.len(), pairs, stride / 2]);
        for part in cut(keys, PAIRING_KEYS) {
            let lines = to.own(&part);
            let rows = &mut to.data[lines.start * stride / 2..][..lines.len() * stride];
            context.stage(from.list(part, &mut list), Filter::All, rows, stride);
            P::quantise(context.routines, rows, stride, true, &mut to.scales[lines.clone()]);
            context.micro.round_in_place(rows);
            context.packed(lines.len(), elements, 0);
        }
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
        let mut gemm = qk_gemm::<T, P>(k, q, scores);
        gemm.max = max.map(|max| &mut *max);
        packer.context.micro.multiply(&mut gemm, ahead);
    }
}

/// [`Context::stage`] after `lead` rows of zeros, and with one more if a pair lacks it.
#[inline]
pub(super) fn stage_whole_pairs<T: Real>(
    context: &Context<'_, T>,
    (from, lead): (&Rows<'_>, usize),
    filter: Filter<T>,
    rows: &mut [T],
    stride: usize,
) {
    let end = lead + from.starts().len();
    rows[..lead * stride].fill(T::ZERO);
    context.stage(from, filter, &mut rows[lead * stride..], stride);
    rows[end * stride..end.next_multiple_of(2) * stride].fill(T::ZERO);
}

#[inline(always)]
fn qk_gemm<'g, T: Real, P: Paired>(
    k: &'g Panel<'_, T>,
    q: &'g PackedStrip<'_, T>,
    scores: &'g mut ScoreTile<'_, T>,
) -> Gemm<'g, T> {
    let (lines, width) = (k.own(&scores.keys), scores.width);
    let mut gemm = Gemm::new(k.lines(lines.clone()), q.data, scores.lines(), width);
    gemm.lane_scale = Some(q.scales.first_chunk().expect("room for a strip's scales"));
    gemm.row_scale = P::scales(&k.scales[lines]);
    gemm
}

impl<T: Real, P: Paired> Pv<T> for P {
    fn largest(&self) -> T {
        T::of(P::LARGEST)
    }

    fn smallest(&self) -> Option<T> {
        P::SMALLEST.map(T::of)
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
        let (context, rows, width) = (packer.context, &mut *packer.buffer, from.source.width);
        let (stride, first, mut list) = (context.padded(width), keys.start & !1, Rows::new());
        to.reset(first, [(keys.end - first).div_ceil(2), width, stride]);
        let (kernel, may_keep) =
            (context.micro, filter == Filter::All && width >= 2 * context.geometry.lanes);
        for part in cut(keys, PAIRING_KEYS) {
            let (lead, lines) = (part.start & 1, (part.start - first) / 2..(part.end - first).div_ceil(2));
            let (from, pairs) =
                (from.list(part.clone(), &mut list), &mut to.data[lines.start * stride..lines.end * stride]);
            if may_keep && P::PRODUCT.holds_exactly(from.dtype()) && from.is_dense() {
                kernel.pair_rows(from, lead, pairs);
                context.packed(part.len(), width, width * from.dtype().size());
                continue;
            }
            stage_whole_pairs(context, (from, lead), filter, rows, stride);
            P::quantise(
                context.routines,
                rows,
                stride,
                false,
                &mut to.scales[2 * lines.start..2 * lines.end],
            );
            let pairing = Pairing { from: rows, stride: 2 * stride, apart: stride, scales: None };
            kernel.pack_pairs(&pairing, pairs, stride);
            context.packed(part.len(), width, 0);
        }
    }

    fn exponentiate(
        &self,
        context: &Context<'_, T>,
        scores: &mut ScoreTile<'_, T>,
        state: &mut OnlineSoftmax<T>,
        max_then_rescale: &mut Lanes<T>,
    ) {
        // Integers need the largest weight first.
        if P::PRODUCT != Product::Bf16 || context.spec.variant.dropout.0 != 0.0 {
            return Floats.exponentiate(context, scores, state, max_then_rescale);
        }
        let width = scores.width;
        context.micro.exponentiate(scores.whole_pairs(T::HIDDEN), width, state, max_then_rescale);
        scores.is_paired = true;
    }

    fn sums_by_query(&self, context: &Context<'_, T>, rows: usize, keys: usize) -> bool {
        <P as Paired>::sums_by_query(context, rows, keys)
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
        let (context, keys, width) = (packer.context, v.own(&weights.keys), weights.width);
        let (kernel, lines) = (context.micro, keys.start / 2..keys.end.div_ceil(2));
        let (steps, mut factors) = (P::scales(&v.scales[2 * lines.start..2 * lines.end]), None);
        let first_step = weights.keys.start / 2;
        let (paired, spare) = packer.buffer.split_at_mut(KEY_TILE / 2 * MAX_STRIP);
        let pairs = if weights.is_paired {
            weights.pairs()
        } else {
            let weights = weights.whole_pairs(T::ZERO);
            let scales = steps.map(|steps| {
                let factors = factors.insert([[T::ZERO; MAX_STRIP]; 2]);
                context.routines.weight_scales(weights, width, steps, factors);
                (steps, &factors[0])
            });
            let pairing = Pairing { from: weights, stride: 2 * width, apart: width, scales };
            kernel.pack_pairs(&pairing, &mut paired[..lines.len() * width], width);
            paired
        };
        let [values, weights] = P::operands(context, (v, lines), (pairs, width), spare, &sums);
        let mut gemm = sums.gemm(values, weights, [rescale, factors.as_ref().map(|factors| &factors[1])]);
        gemm.first_step = first_step;
        kernel.multiply(&mut gemm, ahead);
    }

    fn step(
        &self,
        packer: &mut Packer<'_, T>,
        step: TileStep<'_, '_, T>,
        for_rows: &mut Lookahead<'_>,
        for_next_tile: &mut Lookahead<'_>,
    ) {
        match P::ON_UNIT && pipeline::takes(&step) {
            true => pipeline::step(self, packer, step, for_rows, for_next_tile),
            false => step.in_sequence(self, packer, for_rows, for_next_tile),
        }
    }
}

/// Here a pair is two neighbouring queries. It takes no scales, so only bf16 is used for it.
impl<T: Real, P: Paired> ToKeys<T> for P {
    fn pack_rows(&self, packer: &mut Packer<'_, T>, rows: &mut [T], count: usize, stride: usize) {
        let pairs = &mut packer.buffer[..count.div_ceil(2) * stride];
        rows[count * stride..2 * pairs.len()].fill(T::ZERO);
        let pairing = Pairing { from: rows, stride: 2 * stride, apart: stride, scales: None };
        packer.context.micro.pack_pairs(&pairing, pairs, stride);
        rows[..pairs.len()].copy_from_slice(pairs);
    }

    fn backward_step(
        &self,
        packer: &mut Packer<'_, T>,
        step: BackwardStep<'_, '_, T>,
        ahead: &mut Lookahead<'_>,
    ) {
        let context = packer.context;
        let Some(overlap) = pipeline::routines(context).filter(|_| P::ON_UNIT) else {
            return step.in_sequence(self, packer, ahead);
        };
        let BackwardStep { v, d_out, scores, d_scores, rows, factors, .. } = step;
        let (width, keys) = (scores.width, scores.keys.len());
        let slopes = &mut Slopes { scores: scores.lines(), width, rows, factors };
        overlap.with_slopes(&mut qk_gemm::<T, P>(v, d_out, d_scores), slopes, ahead);
        context.multiplied(Loop::Dp, context.v.source, [width, keys, 0]);
    }

    fn add_to_keys(
        &self,
        context: &Context<'_, T>,
        tile: &mut ScoreTile<'_, T>,
        (rows, count): (&[T], usize),
        (sums, stride): (&mut [T], usize),
        ahead: &mut Lookahead<'_>,
    ) {
        let (kernel, ones) = (context.micro, [T::ONE; MAX_STRIP]);
        let (keys, width, lines) = (tile.keys.len(), tile.width, tile.lines());
        if count % 2 == 1 {
            // The lane after the last query may hold NaN.
            lines.chunks_mut(width).for_each(|line| line[count] = T::ZERO);
        }
        kernel.round_in_place(lines);
        let mut gemm = Gemm::new(Matrix::new(lines, keys, count.div_ceil(2), width / 2), rows, sums, stride);
        gemm.rescale = Some(&ones);
        kernel.multiply(&mut gemm, ahead);
    }
}
