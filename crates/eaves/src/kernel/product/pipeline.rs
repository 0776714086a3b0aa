//! Prefill on a matrix unit, with the softmax beside its products.
//!
//! ```text
//! for each strip that sees the tile:
//!     scores = K Q, with their masks
//!     the strip before adds V' weights on the unit, while this one's scores become weights in vector registers
//! the last strip adds V' weights
//! ```
//!
//! A whole tile's scores are known before any becomes a weight, so the maximum is the true one, and the bits are those of the
//! three steps in sequence. The two strips' weights take turns in two slots at the end of the [`Packer`]'s buffer.

use std::ops::Range;

use super::{Packer, Panel, Qk, ScoreTile, Sums, TileStep};
use crate::base::{Matrix, Real};
use crate::isa::{KEY_TILE, OverlapRoutines};
use crate::kernel::Context;
use crate::kernel::profile::Loop;
use crate::micro::parts::{LIFT, MOST_PARTS};
use crate::micro::{Exponentiation, Lanes, Lookahead, MAX_STRIP, Split};

/// One part of a tile's weights.
const PART: usize = KEY_TILE / 2 * MAX_STRIP;

/// The room for both slots.
pub(super) fn len(parts: usize) -> usize {
    2 * parts * PART
}

/// `None` unless the kernel overlaps. Dropout comes between the softmax and its neighbours, so it rules that out.
#[inline]
pub(super) fn routines<T>(context: &Context<'_, T>) -> Option<&'static OverlapRoutines<T>> {
    context.micro.overlap().filter(|_| context.spec.variant.dropout.0 == 0.0)
}

/// Whether [`step`] may be called.
#[inline]
pub(super) fn takes<T>(step: &TileStep<'_, '_, T>) -> bool {
    routines(step.index.context).is_some() && matches!(step.sums, Sums::ByElement(_))
}

/// A strip's weights for one tile, in one of the slots.
pub(crate) struct Waiting<T> {
    slot: usize,
    keys: Range<usize>,
    width: usize,
    /// Where its sums start.
    sums: usize,
    /// The factor on them, if there are any yet.
    rescale: Option<Lanes<T>>,
}

/// The slots, the one of this index first.
pub(super) fn slots<'p, T>(packer: &'p mut Packer<'_, T>, first: usize) -> [Split<'p, T>; 2] {
    let (parts, end) = (packer.context.kernel.product().parts(), packer.buffer.len());
    let (even, odd) = packer.buffer[end - len(parts)..].split_at_mut(parts * PART);
    if first == 0 { [even, odd] } else { [odd, even] }.map(|data| Split { data, parts, apart: PART })
}

#[inline(never)]
pub(super) fn step<T: Real>(
    product: &dyn Qk<T>,
    packer: &mut Packer<'_, T>,
    mut step: TileStep<'_, '_, T>,
    for_rows: &mut Lookahead<'_>,
    for_next_tile: &mut Lookahead<'_>,
) {
    let mut max_then_rescale = [T::HIDDEN; MAX_STRIP];
    step.score(product, packer, &mut max_then_rescale, (for_rows, for_next_tile));
    let TileStep { index, v, mut scores, softmax, has_sums, waiting, earlier_sums, .. } = step;
    let (context, keys, width) = (packer.context, scores.keys.clone(), scores.width);
    let slot = waiting.as_ref().map_or(0, |before| 1 - before.slot);
    let [weights, earlier] = slots(packer, slot);
    let job = &mut Exponentiation {
        scores: scores.whole_pairs(T::HIDDEN),
        width,
        weights,
        state: softmax,
        max_then_rescale: &mut max_then_rescale,
    };
    match waiting {
        Some(before) => before.add(context, v, &earlier, earlier_sums, Some(job), for_next_tile),
        None => {
            overlap(context).run((None, Some(job)), for_next_tile);
            context.exponentiated(keys.len() * width, index.tile);
        }
    }
    let rescale = has_sums.then_some(max_then_rescale);
    *waiting = Some(Waiting { slot, keys, width, sums: earlier_sums.len(), rescale });
}

#[inline]
pub(super) fn overlap<T>(context: &Context<'_, T>) -> &'static OverlapRoutines<T> {
    context.micro.overlap().expect("a kernel that overlaps")
}

impl<T: Real> Waiting<T> {
    /// Adds the weighted values of the strip that waits, if there is one. That must come before other values are packed.
    #[inline(always)]
    pub(in crate::kernel) fn finish(
        waiting: &mut Option<Self>,
        packer: &mut Packer<'_, T>,
        v: &mut Panel<'_, T>,
        all_sums: &mut [T],
        ahead: &mut Lookahead<'_>,
    ) {
        // f64 has no such kernel, and saying so keeps its copy out of the binary.
        if let Some(last) = waiting.as_ref().filter(|_| size_of::<T>() == 4) {
            let context = packer.context;
            last.add(context, v, &slots(packer, last.slot)[0], all_sums, None, ahead);
            *waiting = None;
        }
    }

    /// A profile counts the job's time as PV's.
    #[inline(never)]
    fn add(
        &self,
        context: &Context<'_, T>,
        v: &mut Panel<'_, T>,
        weights: &Split<'_, T>,
        all_sums: &mut [T],
        job: Option<&mut Exponentiation<'_, T>>,
        ahead: &mut Lookahead<'_>,
    ) {
        let (tile, sums) =
            (ScoreTile::new(&mut [], self.keys.clone(), self.width), &mut all_sums[self.sums..]);
        pv(context, v, (&tile, weights), (sums, self.rescale.as_ref()), job, ahead);
        context.multiplied(Loop::Pv, context.v.source, [self.width, self.keys.len(), 0]);
    }
}

/// `sums = sums * rescale + V' P` for the weights of a tile of this shape, with the job beside it.
#[inline(never)]
pub(super) fn pv<T: Real>(
    context: &Context<'_, T>,
    v: &mut Panel<'_, T>,
    (tile, weights): (&ScoreTile<'_, T>, &Split<'_, T>),
    (sums, rescale): (&mut [T], Option<&Lanes<T>>),
    job: Option<&mut Exponentiation<'_, T>>,
    ahead: &mut Lookahead<'_>,
) {
    let (parts, keys, width) = (weights.parts, v.own(&tile.keys), tile.width);
    let lines = keys.start / 2..keys.end.div_ceil(2);
    v.transpose(context, parts);
    let operands: [_; MOST_PARTS] = std::array::from_fn(|part| {
        let part = part.min(parts - 1);
        let weights = Matrix::new(&weights.data[part * weights.apart..], lines.len(), width, width);
        [v.by_columns(context, (part, parts), lines.clone()).transposed(), weights]
    });
    let ([values, weights], unscale) = (operands[0], [T::of(1.0 / (LIFT * LIFT)); MAX_STRIP]);
    let mut gemm =
        Sums::ByElement(sums).gemm(values.transposed(), weights, [rescale, (parts > 1).then_some(&unscale)]);
    gemm.first_step = tile.keys.start / 2;
    overlap(context).run((Some((&mut gemm, &operands[1..parts])), job), ahead);
}
