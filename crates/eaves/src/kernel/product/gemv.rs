//! Decode's scores in prefill's layout. Decode sums each in another order than a GEMM does, and backward must
//! get the very scores that the saved maxima and sums came from.

use std::ops::Range;

use super::{PackedStrip, Packer, Panel, Qk, ScoreTile};
use crate::base::{Plane, Real, Rows};
use crate::kernel::Filter;
use crate::kv::Sequence;
use crate::micro::{DECODE_TILE, Lanes, Lookahead, MAX_STRIP, Stream};

pub(super) struct Gemv;

impl<T: Real> Qk<T> for Gemv {
    fn packing_len(&self, _: usize, _: usize) -> usize {
        2 * MAX_STRIP * DECODE_TILE
    }

    fn pack_queries(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Rows<'_>,
        factor: T,
        to: &mut PackedStrip<'_, T>,
    ) {
        packer.context.routines.widen(from, factor, to.data, packer.context.padded(from.width()));
    }

    fn pack_keys<'s>(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Sequence<'s>,
        keys: Range<usize>,
        to: &mut Panel<'s, T>,
    ) {
        let stride = packer.context.padded(from.source.width);
        to.reset(keys.start, [keys.len(), stride, stride]);
        packer.context.stage(from.list(keys, &mut Rows::new()), Filter::All, to.data, stride);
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
        let (routines, width, first) = (packer.context.routines, scores.width, k.own(&scores.keys).start);
        let keys = Plane::of(k.data, T::DTYPE, k.layout[0], k.layout[2]);
        let (by_query, by_key) = packer.buffer.split_at_mut(width * DECODE_TILE);
        by_query[q.rows * DECODE_TILE..].fill(T::ZERO);
        for (first, lines) in
            (first..).step_by(DECODE_TILE).zip(scores.lines().chunks_mut(DECODE_TILE * width))
        {
            let mut list = Rows::new();
            let stream =
                Stream { rows: list.run(&keys, 0, first..first + lines.len() / width), factor: T::ONE };
            routines.gemv_qk(&stream, q.rows, q.data, by_query, ahead);
            routines.transpose(by_query, width, DECODE_TILE, by_key);
            lines.copy_from_slice(&by_key[..lines.len()]);
        }
        if let Some(max) = max {
            routines.column_max(scores.lines(), width, max);
        }
    }
}
