//! The gradients from one block of rows against one block of keys, with the scores recomputed: the backward pass of
//! FlashAttention-2 (Dao, 2023).
//!
//! ```text
//! for each strip of queries, and each tile of keys that it sees:
//!     P  = exp(K Q - max) / sum        as in prefill, queries in the lanes
//!     dS = P * (V dO - delta)          delta = dO . O - d_lse
//!     dV += P dO;  dK += dS Q;  dQ += K' dS;  d_bias += dS
//! ```
//!
//! `K Q` takes the forward call's product. Scores that differed from its own by a rounding would give weights that do
//! not sum to one, and where the keys have a large part in common, dQ would magnify that.
//!
//! P and dS are exactly zero for a hidden pair. So that zero meets no NaN, the sums for dK and dQ take
//! non-finite elements of Q and K as zero; where those are visible, dS is NaN already.

use std::ops::Range;

use super::Backward;
use crate::base::{Real, Result, Rows, TensorMut, cut};
use crate::exec::{Scratch, workspace};
use crate::isa::{KEY_TILE, Product};
use crate::kernel::product::{self, Floats, PackedStrip, Packer, Panel, Pv, Qk, ScoreTile, Sums};
use crate::kernel::profile::Stopwatch;
use crate::kernel::score::saved_tiles;
use crate::kernel::tile::{ScoreLayout, TileIndex};
use crate::kernel::{Context, Filter};
use crate::mask::Queries;
use crate::micro::{Lookahead, MAX_STRIP};
use crate::plan::{Block, Method};

workspace! {
    struct Workspace {
        /// One tile each: S and then P, dP and then dS, and what the score operations save.
        scores,
        d_scores,
        saved,
        /// One tile of a dense mask or bias, or of its gradient, as it lies and transposed.
        by_query,
        by_key,
        /// The block's keys, packed for `K Q` and for `K' dS`, and their gradient.
        k,
        k_scales,
        finite_k,
        d_k,
        /// Its values, packed for `V dO`, and their gradient.
        v,
        d_v,
        /// A strip's queries as rows and packed, and their gradient, `[element][query]`.
        q_rows,
        q,
        q_scales,
        d_q,
        /// Its dO as rows and packed.
        d_out_rows,
        d_out,
        /// The products' own.
        packing,
    }
}

impl<T: Real> Backward<'_, T> {
    /// # Safety
    /// - Only blocks of one round may run at the same time, each once.
    /// - The rounds must have been planned for the sharing of these gradients.
    pub unsafe fn run(&self, block: &Block, scratch: &mut Scratch) -> Result<()> {
        let group = self.inputs.mask.spec.group;
        let watch = Stopwatch::start(None);
        for item in block.items.clone() {
            for first_head in block.groups.clone().map(|index| index * group) {
                let queries = Queries::new(first_head, group, block.rows.clone());
                let context =
                    Context::new(self.isa, &self.inputs, item, self.inputs.unit(item, first_head), &watch);
                if let Some(keys) = context.mask.strip(&queries, block.keys.start).narrow(&block.keys) {
                    // SAFETY: the caller's promise.
                    unsafe { self.differentiate(&context, &queries, keys, scratch) }?;
                }
            }
        }
        Ok(())
    }

    fn lengths(&self, scoring: &dyn Qk<T>, keys: usize) -> Workspace<usize> {
        let (spec, geometry) = (self.inputs.mask.spec, &self.isa.geometry);
        let (k_stride, v_stride) = (geometry.padded(spec.k.width), geometry.padded(spec.v.width));
        let strip = geometry.strip(Product::Float);
        let (tile, widest) = ((KEY_TILE + 2) * strip, k_stride.max(v_stride));
        Workspace {
            scores: tile,
            d_scores: tile,
            saved: tile * saved_tiles(&spec.variant.score_ops),
            by_query: tile,
            by_key: tile,
            k: keys * k_stride,
            k_scales: keys,
            finite_k: keys * k_stride,
            d_k: keys * k_stride,
            v: keys * v_stride,
            d_v: keys * v_stride,
            q_rows: strip * k_stride,
            q: strip * k_stride,
            q_scales: MAX_STRIP,
            d_q: strip * k_stride,
            d_out_rows: strip * v_stride,
            d_out: strip * v_stride,
            packing: scoring
                .packing_len(k_stride, v_stride)
                .max(Qk::<T>::packing_len(&Floats, widest, widest)),
        }
    }

    /// # Safety
    /// No other task may use the gradients of these queries, of these keys, or of their bias meanwhile.
    unsafe fn differentiate(
        &self,
        context: &Context<'_, T>,
        queries: &Queries,
        keys: Range<usize>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let (routines, spec, wanted) = (context.routines, context.spec, self.gradients);
        let (item, head) = (context.item, queries.first_head);
        let (k_stride, v_stride) = (context.padded(spec.k.width), context.padded(spec.v.width));
        let (score_factor, value_factor) = (T::of(spec.score_factor(head)), T::of(spec.value_factor(head)));
        let scoring =
            product::scores_of(Method::choose(spec, &context.geometry, context.mask.band.queries).kernel);
        let buffers = self.lengths(scoring, keys.len()).carve::<T>(scratch)?;
        let Workspace { saved, by_query, by_key, d_k, d_v, q_rows, d_q, d_out_rows, .. } = buffers;
        let (packer, ahead) = (&mut Packer { context, buffer: buffers.packing }, &mut Lookahead::none());

        let mut k = Panel::new(buffers.k, buffers.k_scales, queries.len());
        let [mut finite_k, mut v] =
            [buffers.finite_k, buffers.v].map(|data| Panel::new(data, &mut [], queries.len()));
        scoring.pack_keys(packer, &context.k, keys.clone(), &mut k);
        Floats.pack_keys(packer, &context.v, keys.clone(), &mut v);
        if wanted.q.is_some() {
            Floats.pack_values(packer, &context.k, keys.clone(), Filter::FINITE, &mut finite_k);
        }
        d_k.fill(T::ZERO);
        d_v.fill(T::ZERO);

        let mut list = Rows::new();
        for strip in queries.strips(context.geometry.strip(Product::Float), context.geometry.lanes) {
            let (mask, count, width) =
                (context.mask.strip(&strip, keys.start), strip.len(), context.padded(strip.len()));
            if mask.narrow(&keys).is_none() {
                continue;
            }
            let rows = self.row_stats(item, &strip, d_out_rows, buffers.d_out);
            if value_factor != T::ONE {
                d_out_rows.iter_mut().for_each(|value| *value = *value * value_factor);
            }
            let mut d_out = PackedStrip { data: buffers.d_out, scales: &mut [], rows: count };
            Floats.pack_queries(
                packer,
                strip.list(&self.saved.d_out.item(item), &mut list),
                value_factor,
                &mut d_out,
            );
            let mut q = PackedStrip { data: buffers.q, scales: buffers.q_scales, rows: count };
            scoring.pack_queries(packer, strip.list(&context.q, &mut list), score_factor, &mut q);
            routines.widen(&list, score_factor, q_rows, k_stride);
            Filter::FINITE.apply(routines, &mut q_rows[..count * k_stride]);
            d_q.fill(T::ZERO);

            for tile in cut(keys.clone(), KEY_TILE).filter_map(|keys| mask.tile(&keys)) {
                let index = TileIndex {
                    context,
                    queries: &strip,
                    tile: &tile,
                    layout: ScoreLayout::QueriesInLanes(width),
                };
                let scores = &mut ScoreTile::new(buffers.scores, tile.keys.clone(), width);
                let d_scores = &mut ScoreTile::new(buffers.d_scores, tile.keys.clone(), width);
                let first = tile.keys.start - keys.start;
                scoring.qk(packer, &k, &q, scores, None, ahead);
                index.apply_ops(scores.lines(), Some(saved));
                index.apply_mask(scores.lines(), by_query, by_key);
                Floats.qk(packer, &v, &d_out, d_scores, None, ahead);
                index.apply_dropout(d_scores.lines());
                routines.softmax_backward(scores.lines(), d_scores.lines(), width, &rows);
                if wanted.v.is_some() {
                    index.apply_dropout(scores.lines());
                    Floats::add_to_keys(
                        context,
                        scores,
                        (d_out_rows, count),
                        &mut d_v[first * v_stride..],
                        v_stride,
                    );
                }
                // SAFETY: the caller's promise.
                unsafe { self.add_bias_gradient(&index, d_scores.lines(), by_query, by_key) };
                index.differentiate_ops(d_scores.lines(), saved);
                if wanted.k.is_some() {
                    Floats::add_to_keys(
                        context,
                        d_scores,
                        (q_rows, count),
                        &mut d_k[first * k_stride..],
                        k_stride,
                    );
                }
                if wanted.q.is_some() {
                    Floats.pv(
                        packer,
                        &finite_k,
                        d_scores,
                        Some(&[T::ONE; MAX_STRIP]),
                        Sums::ByElement(d_q),
                        ahead,
                    );
                }
            }
            routines.transpose(d_q, k_stride, width, q_rows);
            // SAFETY: the caller's promise.
            unsafe { self.add_rows(&wanted.q, item, &mut strip.iter(), q_rows, score_factor) };
        }
        for (gradient, kv, part) in [(&wanted.k, spec.k, d_k), (&wanted.v, spec.v, d_v)] {
            let head = spec.kv_head(kv, head);
            // SAFETY: the caller's promise.
            unsafe { self.add_rows(gradient, item, &mut keys.clone().map(|key| (head, key)), part, T::ONE) };
        }
        Ok(())
    }

    /// Adds `part` times `factor` to the rows of these heads and indices.
    ///
    /// # Safety
    /// No other task may use those rows of `gradient` meanwhile.
    #[inline(never)]
    unsafe fn add_rows(
        &self,
        gradient: &Option<TensorMut<'_>>,
        item: usize,
        rows: &mut dyn Iterator<Item = (usize, usize)>,
        part: &[T],
        factor: T,
    ) {
        let Some(gradient) = gradient else { return };
        // SAFETY: the caller's promise.
        let (mut plane, width) = (unsafe { gradient.claim(item) }, gradient.layout().width());
        for ((head, row), part) in rows.zip(part.chunks(self.isa.geometry.padded(width))) {
            self.isa.routines.axpby(plane.slice(head, row, 0..width), T::ONE, part, factor);
        }
    }

    /// # Safety
    /// No other task may use the bias's gradient at the tile's queries and keys meanwhile.
    unsafe fn add_bias_gradient(
        &self,
        index: &TileIndex<'_, T>,
        d_scores: &[T],
        by_query: &mut [T],
        by_key: &mut [T],
    ) {
        let Some(gradient) = &self.gradients.bias else { return };
        let (context, keys) = (index.context, &index.tile.keys);
        let (width, stride) = (context.padded(index.queries.len()), context.padded(keys.len()));
        by_key[..d_scores.len()].copy_from_slice(d_scores);
        context.routines.transpose(by_key, stride, width, by_query);
        // SAFETY: the caller's promise.
        let mut plane = unsafe { gradient.claim(context.item) };
        for ((head, query), row) in index.queries.iter().zip(by_query.chunks(stride)) {
            context.routines.axpby(plane.slice(head, query, keys.clone()), T::ONE, row, T::ONE);
        }
    }
}
