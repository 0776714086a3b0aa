//! `K Q` [in bytes](crate::micro::gemm::quads), for keys in blocks. The values are multiplied as [`Int16`] does.

use std::ops::Range;

use super::paired::Int16;
use super::{Floats, PackedStrip, Packer, Panel, Pv, Qk, ScoreTile, Sums};
use crate::base::block::BLOCK;
use crate::base::{Real, Rows};
use crate::kernel::{Context, Filter};
use crate::kv::Sequence;
use crate::micro::gemm::quads::STEPS;
use crate::micro::{Gemm, Lanes, Lookahead, OnlineSoftmax};

pub(super) struct Int8;

impl<T: Real> Qk<T> for Int8 {
    fn packing_len(&self, k_stride: usize, v_stride: usize) -> usize {
        Qk::<T>::packing_len(&Int16, k_stride, v_stride)
    }

    fn pack_queries(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Rows<'_>,
        factor: T,
        to: &mut PackedStrip<'_, T>,
    ) {
        let width = packer.context.padded(to.rows);
        Floats.pack_queries(packer, from, factor, to);
        packer.context.micro.quads().pack_queries(&mut to.data[..from.width() * width], width);
    }

    fn pack_keys<'s>(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Sequence<'s>,
        keys: Range<usize>,
        to: &mut Panel<'s, T>,
    ) {
        let (context, count, width) = (packer.context, keys.len(), from.source.width);
        let depth = width / BLOCK * STEPS;
        to.reset(keys.start, [count, depth, depth]);
        context.micro.quads().pack_keys(from.list(keys, &mut Rows::new()), to.data);
        context.packed(count, width, from.source.format.row_bytes(width));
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
        let (context, keys, width) = (packer.context, k.lines(k.own(&scores.keys)), scores.width);
        let mut gemm = Gemm::new(keys, q.data, scores.lines(), width);
        gemm.max = max.map(|max| &mut *max);
        context.micro.quads().multiply(&mut gemm, context.spec.k.dtype, ahead);
    }
}

impl<T: Real> Pv<T> for Int8 {
    fn largest(&self) -> T {
        Int16.largest()
    }

    fn smallest(&self) -> Option<T> {
        Int16.smallest()
    }

    fn pack_values<'s>(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Sequence<'s>,
        keys: Range<usize>,
        filter: Filter<T>,
        to: &mut Panel<'s, T>,
    ) {
        Int16.pack_values(packer, from, keys, filter, to);
    }

    fn exponentiate(
        &self,
        context: &Context<'_, T>,
        scores: &mut ScoreTile<'_, T>,
        state: &mut OnlineSoftmax<T>,
        max_then_rescale: &mut Lanes<T>,
    ) {
        Int16.exponentiate(context, scores, state, max_then_rescale);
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
        Int16.pv(packer, v, weights, rescale, sums, ahead);
    }
}
