//! One strip on its way through one tile of keys, in prefill and in backward.

use super::{PackedStrip, Packer, Panel, Pv, Qk, ScoreTile, Sums, Waiting};
use crate::base::Real;
use crate::kernel::profile::Loop;
use crate::kernel::tile::TileIndex;
use crate::micro::{Lanes, Lookahead, MAX_STRIP, OnlineSoftmax, RowStats};

/// The operands, packed, and the state that the step updates.
pub(crate) struct TileStep<'t, 'k, T: 'static> {
    /// Where the tile lies, and what must be applied to its scores.
    pub(in crate::kernel) index: &'t TileIndex<'t, T>,
    pub q: &'t PackedStrip<'t, T>,
    pub k: &'t mut Panel<'k, T>,
    pub v: &'t mut Panel<'k, T>,
    pub scores: ScoreTile<'t, T>,
    /// Room for one tile of a dense mask or bias, as it lies and transposed.
    pub by_query: &'t mut [T],
    pub by_key: &'t mut [T],
    pub softmax: &'t mut OnlineSoftmax<T>,
    pub sums: Sums<'t, T>,
    /// Whether the sums hold those of earlier tiles. Otherwise they are overwritten.
    pub has_sums: bool,
    /// An earlier strip whose PV is yet to come, and the sums that lie before this strip's.
    pub waiting: &'t mut Option<Waiting<T>>,
    pub earlier_sums: &'t mut [T],
}

impl<T: Real> TileStep<'_, '_, T> {
    /// QK, the score operations and the mask. `max`, which starts at -inf, gets the largest score of each lane.
    #[inline(always)]
    pub(super) fn score(
        &mut self,
        product: &(impl Qk<T> + ?Sized),
        packer: &mut Packer<'_, T>,
        max: &mut Lanes<T>,
        (for_rows, for_next_tile): (&mut Lookahead<'_>, &mut Lookahead<'_>),
    ) {
        let Self { index, q, k, scores, by_query, by_key, .. } = self;
        let (context, width, keys, is_plain) =
            (index.context, scores.width, scores.keys.len(), index.is_plain());
        let own_max = is_plain.then_some(&mut *max);
        match for_rows.is_none() {
            true => product.qk(packer, k, q, scores, own_max, for_next_tile),
            false => product.qk(packer, k, q, scores, own_max, for_rows),
        }
        context.multiplied(Loop::Qk, context.k.source, [width, keys, k.fetched(keys)]);

        if !is_plain {
            let lines = scores.lines();
            index.apply_ops(lines, None);
            index.apply_mask(lines, by_query, by_key);
            context.routines.column_max(lines, width, max);
        }
    }

    /// QK, the softmax and PV, one after the other in one buffer. See [`Pv::step`].
    #[inline(always)]
    pub(super) fn in_sequence(
        mut self,
        product: &(impl Pv<T> + ?Sized),
        packer: &mut Packer<'_, T>,
        for_rows: &mut Lookahead<'_>,
        for_next_tile: &mut Lookahead<'_>,
    ) {
        let mut max_then_rescale = [T::HIDDEN; MAX_STRIP];
        self.score(product, packer, &mut max_then_rescale, (for_rows, for_next_tile));
        let Self { index, v, mut scores, softmax, sums, has_sums, .. } = self;
        let (context, width, keys) = (index.context, scores.width, scores.keys.len());
        product.exponentiate(context, &mut scores, softmax, &mut max_then_rescale);
        index.apply_dropout(scores.lines());
        context.exponentiated(keys * width, index.tile);

        product.pv(packer, v, &mut scores, has_sums.then_some(&max_then_rescale), sums, for_next_tile);
        context.multiplied(Loop::Pv, context.v.source, [width, keys, v.fetched(keys)]);
    }
}

/// From a tile's final scores to its weights, before dropout, and to the scores' gradient, each times its factor.
pub(crate) struct BackwardStep<'t, 's, T: 'static> {
    pub(in crate::kernel) index: &'t TileIndex<'t, T>,
    pub v: &'t Panel<'t, T>,
    pub d_out: &'t PackedStrip<'t, T>,
    pub scores: &'t mut ScoreTile<'s, T>,
    pub d_scores: &'t mut ScoreTile<'s, T>,
    pub rows: &'t RowStats<T>,
    pub factors: [T; 2],
}

impl<T: Real> BackwardStep<'_, '_, T> {
    #[inline(always)]
    pub(super) fn in_sequence(
        self,
        product: &(impl Qk<T> + ?Sized),
        packer: &mut Packer<'_, T>,
        ahead: &mut Lookahead<'_>,
    ) {
        let Self { index, v, d_out, scores, d_scores, rows, factors } = self;
        let (context, width) = (index.context, scores.width);
        product.qk(packer, v, d_out, d_scores, None, ahead);
        context.multiplied(Loop::Dp, context.v.source, [width, scores.keys.len(), 0]);
        index.apply_dropout(d_scores.lines());
        context.routines.softmax_backward(scores.lines(), d_scores.lines(), width, rows, factors);
    }
}
