//! The two GEMMs of attention, in each [`Product`], with the packing of Q, K, V and P that it needs.
//!
//! Prefill and backward know a product only through [`Qk`] and [`Pv`]. Backward uses them for more than their
//! names say: `V dO` has the form of `K Q`, and `K' dS` that of `V' P`. Its other two have the form of [`ToKeys`].

mod float;
mod gemv;
mod operands;
mod paired;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub(super) use float::Floats;
pub(super) use gemv::Gemv;
pub(super) use operands::{PackedStrip, Panel, ScoreTile, Sums, panel_len};

use super::{Context, Filter};
use crate::base::{DType, Real, Rows};
use crate::isa::Product;
use crate::kv::Sequence;
use crate::micro::{Lanes, Lookahead, OnlineSoftmax};
use crate::plan::Kernel;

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
        keys <= context.geometry.few_keys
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
}

/// `sums[key][element] += tile rows`, the form of backward's `P dO` and `dS Q`.
pub(super) trait ToKeys<T: Real>: Pv<T> {
    /// Packs `count` rows where they are. There must be room for one more if that is odd.
    fn pack_rows(&self, packer: &mut Packer<'_, T>, rows: &mut [T], count: usize, stride: usize);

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

#[inline]
pub(super) fn of<T: Real>(product: Product) -> &'static dyn Pv<T> {
    // f64 has only floats, and saying so keeps a second copy of the others out of the binary.
    match if T::is(DType::F64) { Product::Float } else { product } {
        Product::Float => &Floats,
        Product::Bf16 => &paired::Bf16,
        Product::Int16 => &paired::Int16,
    }
}

/// The product that gives this kernel's scores, bit for bit.
pub(super) fn scores_of<T: Real>(kernel: Kernel) -> &'static dyn Qk<T> {
    match kernel {
        Kernel::Decode(Product::Float) => &Gemv(Product::Float),
        Kernel::Decode(Product::Bf16) => &Gemv(Product::Bf16),
        Kernel::Decode(Product::Int16) => unreachable!("blocks have no gradients"),
        Kernel::Prefill(product) => of::<T>(product),
    }
}

/// The product of backward's other four GEMMs, after a forward call with this kernel. It rounds only weights and
/// their gradients.
pub(super) fn gradients_of<T: Real>(kernel: Kernel, d_out: DType) -> &'static dyn ToKeys<T> {
    match kernel {
        Kernel::Prefill(Product::Bf16) if d_out == DType::BF16 && !T::is(DType::F64) => &paired::Bf16,
        Kernel::Prefill(_) | Kernel::Decode(_) => &Floats,
    }
}
