//! Decode's products: the packing of its queries, and how it gets at keys and values.
//!
//! Decode sums each score in another order than a GEMM does, and backward must get the very scores that the saved
//! maxima and sums came from. So these are a [`Qk`] too, with the scores in prefill's layout.

use std::ops::Range;

use super::{PackedStrip, Packer, Panel, Qk, ScoreTile};
use crate::base::{DType, Plane, Real, Rows};
use crate::isa::{Microkernels, Packing, Product};
use crate::kernel::{Context, Filter};
use crate::kv::{Format, Sequence, Streaming};
use crate::micro::{DECODE_TILE, Lanes, Lookahead, MAX_STRIP, PackedQueries, Stream, TRANSPOSED_VECTORS};

#[derive(Clone, Copy)]
pub(crate) struct Gemv(pub(super) Product);

impl Gemv {
    /// For the keys, or the values, of a decode kernel with this product. Only blocks hold integers.
    pub fn new(product: Product, format: Format) -> Self {
        Self(if product == Product::Int16 && !format.dtype().is_block() { Product::Float } else { product })
    }

    #[inline]
    pub(in crate::kernel) fn micro<T>(self, context: &Context<'_, T>) -> &'static Microkernels<T> {
        if self.0 == Product::Float { context.floats } else { context.micro }
    }

    /// Packs queries whose scores are to be multiplied by `factor`, and sets what is left of it for each.
    pub(in crate::kernel) fn pack<T: Real>(
        self,
        context: &Context<'_, T>,
        from: &Rows<'_>,
        factor: T,
        to: &mut [T],
        factors: &mut [T],
    ) {
        let (routines, stride) = (context.routines, context.padded(from.width()));
        let to = &mut to[..factors.len() * stride];
        factors.fill(T::ONE);
        if self.0 == Product::Float {
            return routines.widen(from, factor, to, stride);
        }
        routines.widen(from, T::ONE, to, stride);
        if self.0 == Product::Int16 {
            routines.quantise_rows(to, stride, true, factors);
        } else if self.0 == Product::F16 && from.dtype() != DType::F16 {
            to.chunks_mut(stride).zip(&mut *factors).for_each(|(row, factor)| *factor = fit_f16(row));
        }
        if context.kernel.packing == Packing::Int16Pairs {
            // The order in which a block's codes are paired.
            to.as_chunks_mut::<4>().0.iter_mut().for_each(|four| four.swap(1, 2));
        }
        factors.iter_mut().for_each(|each| *each = *each * factor);
        self.micro(context).round_in_place(to);
    }

    /// From one packed query to the next.
    #[inline]
    pub(in crate::kernel) fn packed_stride<T: Real>(self, context: &Context<'_, T>, width: usize) -> usize {
        context.padded(width) / self.0.per_lane()
    }

    /// Uses rows where they lie if the product can read them there, and else a copy, which gives the same bits.
    /// Returns how many it used where they lie.
    #[inline]
    pub(in crate::kernel) fn with_stream<T: Real>(
        self,
        context: &Context<'_, T>,
        (rows, format, are_keys): (&Rows<'_>, Format, bool),
        filter: Filter<T>,
        copy: &mut [T],
        use_it: &mut dyn FnMut(&Stream<'_, T>),
    ) -> usize {
        let (routines, count, width) = (context.routines, rows.starts().len(), rows.numbers());
        let is_transposed = || {
            let suits = routines.converts_on_load && format.streaming() == Streaming::InPlace;
            suits && count >= TRANSPOSED_VECTORS * context.geometry.lanes && rows.side_by_side(0) == count
        };
        let is_plain = filter == Filter::All && (rows.is_dense() || are_keys && is_transposed());
        let is_loaded = (routines.converts_on_load || T::is(rows.dtype())) && width >= context.geometry.lanes;
        let streaming = match self.0 {
            Product::Int16 => Streaming::InPlace,
            Product::Bf16 if is_plain => Streaming::InPlace,
            Product::F16 if is_plain && rows.is_dense() => Streaming::InPlace,
            Product::Float if is_plain && is_loaded => format.streaming(),
            Product::Bf16 | Product::F16 | Product::Float => Streaming::Staged,
            Product::Bf16x2 | Product::Bf16x3 | Product::Int8 => unreachable!("these do not decode"),
        };
        let (plane, factor) = match streaming {
            Streaming::InPlace => {
                use_it(&Stream { rows, factor: T::ONE, finite_only: filter != Filter::All });
                return count;
            }
            Streaming::Fp8AsF16 => {
                let factor = routines.fp8_to_f16(rows, copy);
                context.packed(count, width, width);
                (Plane::of(copy, DType::F16, count, width), factor)
            }
            Streaming::Staged => {
                self.stage(context, rows, filter, copy);
                (self.staged(context, copy, count, width), T::ONE)
            }
        };
        use_it(&Stream { rows: Rows::new().run(&plane, 0, 0..count), factor, finite_only: false });
        0
    }

    fn stage<T: Real>(self, context: &Context<'_, T>, rows: &Rows<'_>, filter: Filter<T>, copy: &mut [T]) {
        let stride = context.padded(rows.numbers());
        context.stage(rows, filter, copy, stride);
        if self.0 != Product::Float {
            self.micro(context).round_in_place(&mut copy[..rows.starts().len() * stride]);
        }
    }

    /// What [`stage`](Self::stage) left in `copy`. Rows narrower than a vector keep their padding.
    fn staged<'c, T: Real>(
        self,
        context: &Context<'_, T>,
        copy: &'c [T],
        count: usize,
        width: usize,
    ) -> Plane<'c> {
        let dtype = match self.0 {
            Product::Bf16 => DType::BF16,
            Product::F16 => DType::F16,
            Product::Float | Product::Int16 | Product::Bf16x2 | Product::Bf16x3 | Product::Int8 => T::DTYPE,
        };
        let stride = context.padded(width);
        Plane::of(copy, dtype, count, stride).slice_columns(0..width.max(context.geometry.lanes).min(stride))
    }
}

/// Scales a row by a power of two so that it fills f16's range, and returns the factor that undoes this.
#[inline(never)]
fn fit_f16<T: Real>(row: &mut [T]) -> T {
    const EXPONENT: u32 = 0x7f80_0000;
    let finite =
        row.iter().map(|number| number.to_f32().to_bits() & EXPONENT).filter(|&bits| bits != EXPONENT);
    // The largest then lies from 2^14 to 2^15, unless its factor would not be a normal number.
    let step = f32::from_bits(finite.fold(15 << 23, u32::max) - (14 << 23));
    row.iter_mut().for_each(|number| *number = *number * T::of_f32(1.0 / step));
    T::of_f32(step)
}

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
        self.pack(packer.context, from, factor, to.data, &mut to.scales[..to.rows]);
    }

    fn pack_keys<'s>(
        &self,
        packer: &mut Packer<'_, T>,
        from: &Sequence<'s>,
        keys: Range<usize>,
        to: &mut Panel<'s, T>,
    ) {
        to.reset(keys.start, [keys.len(), from.source.width, packer.context.padded(from.source.width)]);
        self.stage(packer.context, from.list(keys, &mut Rows::new()), Filter::All, to.data);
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
        let (context, width, first) = (packer.context, scores.width, k.own(&scores.keys).start);
        let [count, columns, _] = k.layout;
        let keys = self.staged(context, k.data, count, columns);
        let queries = PackedQueries { data: q.data, factors: &q.scales[..q.rows] };
        let (by_query, by_key) = packer.buffer.split_at_mut(width * DECODE_TILE);
        by_query[q.rows * DECODE_TILE..].fill(T::ZERO);
        for (first, lines) in
            (first..).step_by(DECODE_TILE).zip(scores.lines().chunks_mut(DECODE_TILE * width))
        {
            let mut list = Rows::new();
            let rows = list.run(&keys, 0, first..first + lines.len() / width);
            let stream = Stream { rows, factor: T::ONE, finite_only: false };
            self.micro(context).gemv_qk(&stream, &queries, by_query, ahead);
            context.routines.transpose(by_query, width, DECODE_TILE, by_key);
            lines.copy_from_slice(&by_key[..lines.len()]);
        }
        if let Some(max) = max {
            context.routines.column_max(scores.lines(), width, max);
        }
    }
}
