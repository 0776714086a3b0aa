//! One strip of prefill on its way through one tile of keys.

use super::{PackedStrip, Packer, Panel, Pv, ScoreTile, Sums};
use crate::base::Real;
use crate::kernel::profile::Loop;
use crate::kernel::tile::TileIndex;
use crate::micro::{Lookahead, MAX_STRIP, OnlineSoftmax};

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
}

impl<T: Real> TileStep<'_, '_, T> {
    /// QK, the softmax and PV, one after the other in one buffer. See [`Pv::step`].
    #[inline(always)]
    pub(super) fn in_sequence(
        self,
        product: &(impl Pv<T> + ?Sized),
        packer: &mut Packer<'_, T>,
        for_rows: &mut Lookahead<'_>,
        for_next_tile: &mut Lookahead<'_>,
    ) {
        let Self { index, q, k, v, mut scores, by_query, by_key, softmax, sums, has_sums } = self;
        let (context, width, keys) = (index.context, scores.width, scores.keys.len());
        let (mut max_then_rescale, is_plain) = ([T::HIDDEN; MAX_STRIP], index.is_plain());
        let max = is_plain.then_some(&mut max_then_rescale);
        match for_rows.is_none() {
            true => product.qk(packer, k, q, &mut scores, max, for_next_tile),
            false => product.qk(packer, k, q, &mut scores, max, for_rows),
        }
        context.multiplied(Loop::Qk, context.k.source, [width, keys, k.fetched(keys)]);

        if !is_plain {
            let lines = scores.lines();
            index.apply_ops(lines, None);
            index.apply_mask(lines, by_query, by_key);
            context.routines.column_max(lines, width, &mut max_then_rescale);
        }
        product.exponentiate(context, &mut scores, softmax, &mut max_then_rescale);
        index.apply_dropout(scores.lines());
        context.exponentiated(keys * width, index.tile);

        product.pv(packer, v, &mut scores, has_sums.then_some(&max_then_rescale), sums, for_next_tile);
        context.multiplied(Loop::Pv, context.v.source, [width, keys, v.fetched(keys)]);
    }
}
