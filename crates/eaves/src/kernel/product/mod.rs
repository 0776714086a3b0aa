//! The two GEMMs of attention, for each [`Packing`] of Q, K, V and P.
//!
//! Prefill and backward know a product only through [`Qk`] and [`Pv`]. Backward uses them for more than their
//! names say: `V dO` has the form of `K Q`, and `K' dS` that of `V' P`. Its other two have the form of [`ToKeys`].

mod float;
mod gemv;
mod operands;
mod paired;
mod parts;
mod pipeline;
mod quads;
mod squares;
mod step;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub(super) use float::Floats;
pub(super) use gemv::Gemv;
pub(super) use operands::{PackedStrip, Panel, ScoreTile, Sums};
pub(super) use pipeline::Waiting;
pub(super) use step::{BackwardStep, TileStep};

use super::{Context, Filter};
use crate::base::{DType, Real, Rows};
use crate::isa::{Kernel, Packing, Product};
use crate::kv::Sequence;
use crate::micro::{Lanes, Lookahead, OnlineSoftmax};
use crate::plan::{Method, Phase};
use crate::simd::MAX_LANES;

/// A task's context, and a buffer of [`Qk::packing_len`] for a product's own use.
pub(super) struct Packer<'p, T: 'static> {
    pub context: &'p Context<'p, T>,
    pub buffer: &'p mut [T],
}

/// `scores[key][query] = K Q`
pub(super) trait Qk<T: Real> {
    /// What its [`Packer`] needs, for keys and values of these padded widths. A product that falls back on
    /// floats needs at least what they do.
    fn packing_len(&self, k_stride: usize, v_stride: usize) -> usize;

    /// The room that a packed query takes, given its padded width. As for the next, it is no less than floats need.
    fn query_len(&self, stride: usize) -> usize {
        stride
    }

    /// The room in a [`Panel`] for keys or values of this padded width: as floats, or twice as pairs in whole vectors of lines.
    fn panel_len(&self, keys: usize, stride: usize) -> usize {
        (keys + 2 * MAX_LANES) * stride
    }

    /// Packs a strip of queries, whose scores are to be multiplied by `factor`.
    fn pack_queries(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Rows<'_>,
        factor: T,
        to: &mut PackedStrip<'_, T>,
    );

    fn pack_keys<'s>(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Sequence<'s>,
        keys: Range<usize>,
        to: &mut Panel<'s, T>,
    );

    /// Fills the tile. `max`, which starts at -inf, gets the largest score of each lane.
    fn qk(
        &self,
        packer: &mut Packer<'_, T>,
        k: &Panel<'_, T>,
        q: &PackedStrip<'_, T>,
        scores: &mut ScoreTile<'_, T>,
        max: Option<&mut Lanes<T>>,
        ahead: &mut Lookahead<'_>,
    );
}

/// `sums = sums * rescale + V' P`
pub(super) trait Pv<T: Real>: Qk<T> {
    /// A value must be of a smaller magnitude to stay finite when it is packed.
    fn largest(&self) -> T;

    /// For a quantised product: a row whose sums are all smaller than this, or not finite, must take floats.
    fn smallest(&self) -> Option<T>;

    fn pack_values<'s>(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Sequence<'s>,
        keys: Range<usize>,
        filter: Filter<T>,
        to: &mut Panel<'s, T>,
    );

    /// One step of the online softmax, which may leave the weights in a form that only [`pv`](Self::pv) reads, unless
    /// there is dropout.
    fn exponentiate(
        &self,
        context: &Context<'_, T>,
        scores: &mut ScoreTile<'_, T>,
        state: &mut OnlineSoftmax<T>,
        max_then_rescale: &mut Lanes<T>,
    );

    /// Whether [`Sums::ByQuery`] is the faster way, for a strip that sees `keys` keys in a block of `rows`.
    fn sums_by_query(&self, context: &Context<'_, T>, _rows: usize, keys: usize) -> bool {
        keys <= context.kernel.few_keys
    }

    /// Without `rescale`, what `sums` held is dropped.
    fn pv(
        &self,
        packer: &mut Packer<'_, T>,
        v: &mut Panel<'_, T>,
        weights: &mut ScoreTile<'_, T>,
        rescale: Option<&Lanes<T>>,
        sums: Sums<'_, T>,
        ahead: &mut Lookahead<'_>,
    );

    /// Takes one strip of prefill through one tile. A kernel that overlaps the softmax with its products may leave
    /// the strip [`Waiting`] for its PV. QK prefetches `for_rows` if that has anything, and PV always `for_next_tile`.
    fn step(
        &self,
        packer: &mut Packer<'_, T>,
        step: TileStep<'_, '_, T>,
        for_rows: &mut Lookahead<'_>,
        for_next_tile: &mut Lookahead<'_>,
    ) {
        step.in_sequence(self, packer, for_rows, for_next_tile);
    }
}

/// `sums[key][element] += tile rows`, the form of backward's `P dO` and `dS Q`.
pub(super) trait ToKeys<T: Real>: Pv<T> {
    /// Packs `count` rows where they are. There must be room for one more if that is odd.
    fn pack_rows(&self, packer: &mut Packer<'_, T>, rows: &mut [T], count: usize, stride: usize);

    /// `V dO`, and the softmax's derivative.
    fn backward_step(
        &self,
        packer: &mut Packer<'_, T>,
        step: BackwardStep<'_, '_, T>,
        ahead: &mut Lookahead<'_>,
    ) {
        step.in_sequence(self, packer, ahead);
    }

    /// `rows` and `sums` have lines of `stride`. It may overwrite the tile.
    fn add_to_keys(
        &self,
        context: &Context<'_, T>,
        tile: &mut ScoreTile<'_, T>,
        rows: (&[T], usize),
        sums: (&mut [T], usize),
        ahead: &mut Lookahead<'_>,
    );
}

/// f64 has only floats, and saying so keeps a second copy of the others out of the binary.
#[inline]
fn packing_of<T: Real>(kernel: &Kernel) -> Packing {
    if T::is(DType::F64) { Packing::Floats } else { kernel.packing }
}

#[inline]
pub(super) fn of<T: Real>(kernel: &Kernel) -> &'static dyn Pv<T> {
    match packing_of::<T>(kernel) {
        // Of a kernel that only decodes, just the range is asked.
        Packing::Floats | Packing::F16 => &Floats,
        Packing::Bf16Pairs => &paired::Bf16,
        Packing::Bf16Squares => &squares::Bf16Squares,
        Packing::Int16Pairs | Packing::Int16Bytes => &paired::Int16,
        Packing::TwoParts => &parts::Parts(2),
        Packing::ThreeParts => &parts::Parts(3),
        Packing::Int8Quads => &quads::Int8,
    }
}

/// The product that gives this method's scores, bit for bit.
pub(super) fn scores_of<T: Real>(method: &Method) -> &'static dyn Qk<T> {
    match (method.phase, method.kernel.product()) {
        (Phase::Decode, Product::Float) => &Gemv(Product::Float),
        (Phase::Decode, Product::Bf16) => &Gemv(Product::Bf16),
        (Phase::Decode, Product::F16) => &Gemv(Product::F16),
        (Phase::Decode, Product::Int16 | Product::Int8) => unreachable!("blocks have no gradients"),
        (Phase::Decode, Product::Bf16x2 | Product::Bf16x3) => unreachable!("parts do not decode"),
        (Phase::Prefill, _) => of::<T>(method.kernel),
    }
}

/// The product of backward's other four GEMMs, after a forward call with this method. It rounds only weights and
/// their gradients.
pub(super) fn gradients_of<T: Real>(method: &Method, d_out: DType) -> &'static dyn ToKeys<T> {
    match packing_of::<T>(method.kernel) {
        _ if method.decodes() || d_out != DType::BF16 => &Floats,
        Packing::Bf16Pairs => &paired::Bf16,
        Packing::Bf16Squares => &squares::Bf16Squares,
        Packing::Floats | Packing::F16 | Packing::Int16Pairs | Packing::Int16Bytes => &Floats,
        Packing::TwoParts | Packing::ThreeParts | Packing::Int8Quads => &Floats,
    }
}
