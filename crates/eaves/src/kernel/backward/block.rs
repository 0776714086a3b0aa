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
//! not sum to one, and where the keys have a large part in common, dQ would magnify that. The other four take
//! [`product::gradients_of`].
//!
//! P and dS are exactly zero for a hidden pair. So that zero meets no NaN, the sums for dK and dQ take
//! non-finite elements of Q and K as zero; where those are visible, dS is NaN already.

use std::ops::Range;

use super::Backward;
use crate::base::{Real, Result, Rows, TensorMut, cut};
use crate::exec::{Scratch, workspace};
use crate::isa::{KEY_TILE, Product};
use crate::kernel::product::{self, PackedStrip, Packer, Panel, Qk, ScoreTile, Sums, ToKeys};
use crate::kernel::profile::{Loop, Stopwatch};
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
        finite_k_scales,
        d_k,
        /// Its values, packed for `V dO`, and their gradient.
        v,
        v_scales,
        d_v,
        /// A strip's queries as rows and packed, and their gradient, `[element][query]`.
        q_rows,
        q,
        q_scales,
        d_q,
        /// Its dO as rows and packed.
        d_out_rows,
        d_out,
        d_out_scales,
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
        let watch = Stopwatch::start(self.profile);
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

    fn lengths(&self, products: [&dyn Qk<T>; 2], keys: usize) -> Workspace<usize> {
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
            k: product::panel_len(keys, k_stride),
            k_scales: keys,
            finite_k: product::panel_len(keys, k_stride),
            finite_k_scales: keys + 2,
            d_k: keys * k_stride,
            v: product::panel_len(keys, v_stride),
            v_scales: keys,
            d_v: keys * v_stride,
            q_rows: strip * k_stride,
            q: strip * k_stride,
            q_scales: MAX_STRIP,
            d_q: strip * k_stride,
            d_out_rows: strip * v_stride,
            d_out: strip * v_stride,
            d_out_scales: MAX_STRIP,
            packing: products[0].packing_len(k_stride, v_stride).max(products[1].packing_len(widest, widest)),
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
        let method = Method::choose(spec, &context.geometry, context.mask.band.queries);
        let scoring = product::scores_of(method.kernel);
        let product: &dyn ToKeys<T> = product::gradients_of(method.kernel, self.saved.d_out.dtype());
        let _unit = self.isa.gemm(method.product()).configure();
        let buffers = self.lengths([scoring, product], keys.len()).carve::<T>(scratch)?;
        let Workspace { saved, by_query, by_key, d_k, d_v, q_rows, d_q, d_out_rows, .. } = buffers;
        let packer = &mut Packer { context, buffer: buffers.packing };

        let mut k = Panel::new(buffers.k, buffers.k_scales, queries.len());
        let mut finite_k = Panel::new(buffers.finite_k, buffers.finite_k_scales, queries.len());
        let mut v = Panel::new(buffers.v, buffers.v_scales, queries.len());
        scoring.pack_keys(packer, &context.k, keys.clone(), &mut k);
        product.pack_keys(packer, &context.v, keys.clone(), &mut v);
        if wanted.q.is_some() {
            product.pack_values(packer, &context.k, keys.clone(), Filter::FINITE, &mut finite_k);
        }
        d_k.fill(T::ZERO);
        d_v.fill(T::ZERO);

        let (mut list, mut upcoming) = (Rows::new(), [Rows::new(), Rows::new(), Rows::new(), Rows::new()]);
        let mut strips =
            queries.strips(context.geometry.strip(Product::Float), context.geometry.lanes).peekable();
        while let Some(strip) = strips.next() {
            let (mask, count, width) =
                (context.mask.strip(&strip, keys.start), strip.len(), context.padded(strip.len()));
            if mask.narrow(&keys).is_none() {
                continue;
            }
            let rows = self.row_stats(item, &strip, d_out_rows, buffers.d_out);
            product.pack_rows(packer, d_out_rows, count, v_stride);
            let mut d_out = PackedStrip { data: buffers.d_out, scales: buffers.d_out_scales, rows: count };
            strip.list(&self.saved.d_out.item(item), &mut list);
            product.pack_queries(packer, &list, value_factor, &mut d_out);
            context.packed(count, spec.v.width, 2 * spec.v.width * list.dtype().size());
            let mut q = PackedStrip { data: buffers.q, scales: buffers.q_scales, rows: count };
            scoring.pack_queries(packer, strip.list(&context.q, &mut list), score_factor, &mut q);
            context.stage(&list, Filter::FINITE, q_rows, k_stride);
            product.pack_rows(packer, q_rows, count, k_stride);

            self.list_upcoming(context, (&strip, strips.peek()), &keys, &mut upcoming);
            // Each is reached during two of the products.
            let work = mask.count(&keys) * width * (k_stride + v_stride) / method.product().per_lane();
            let [early, late] = &mut [0, 2].map(|first| Lookahead::new(&upcoming[first..first + 2], work));
            let (ones, mut so_far) = ([T::ONE; MAX_STRIP], None);
            for tile in cut(keys.clone(), KEY_TILE).filter_map(|keys| mask.tile(&keys)) {
                let layout = ScoreLayout::QueriesInLanes(width);
                let index = TileIndex { context, queries: &strip, tile: &tile, layout };
                let scores = &mut ScoreTile::new(buffers.scores, tile.keys.clone(), width);
                let d_scores = &mut ScoreTile::new(buffers.d_scores, tile.keys.clone(), width);
                let first = tile.keys.start - keys.start;
                let multiplied =
                    |product, source| context.multiplied(product, source, [width, tile.keys.len(), 0]);
                scoring.qk(packer, &k, &q, scores, None, early);
                multiplied(Loop::Qk, context.k.source);
                product.qk(packer, &v, &d_out, d_scores, None, early);
                multiplied(Loop::Dp, context.v.source);

                index.apply_ops(scores.lines(), Some(saved));
                index.apply_mask(scores.lines(), by_query, by_key);
                index.apply_dropout(d_scores.lines());
                routines.softmax_backward(scores.lines(), d_scores.lines(), width, &rows);
                index.apply_dropout(scores.lines());
                // SAFETY: the caller's promise.
                unsafe { self.add_bias_gradient(&index, d_scores.lines(), by_query, by_key) };
                index.differentiate_ops(d_scores.lines(), saved);
                context.exponentiated(tile.keys.len() * width, &tile);

                if wanted.v.is_some() {
                    product.add_to_keys(
                        context,
                        scores,
                        (d_out_rows, count),
                        (&mut d_v[first * v_stride..], v_stride),
                        late,
                    );
                    multiplied(Loop::Dv, context.v.source);
                }
                if wanted.q.is_some() {
                    let rescale = so_far.replace(&ones);
                    product.pv(packer, &mut finite_k, d_scores, rescale, Sums::ByElement(d_q), late);
                    multiplied(Loop::Dq, context.k.source);
                }
                if wanted.k.is_some() {
                    product.add_to_keys(
                        context,
                        d_scores,
                        (q_rows, count),
                        (&mut d_k[first * k_stride..], k_stride),
                        late,
                    );
                    multiplied(Loop::Dk, context.k.source);
                }
            }
            if so_far.is_some() {
                routines.transpose(d_q, k_stride, width, q_rows);
                // SAFETY: the caller's promise.
                unsafe { self.add_rows(&wanted.q, item, &strip, q_rows, score_factor) };
                context.wrote(count, 2 * size_of::<T>());
            }
        }
        for (gradient, kv, part, factor) in
            [(&wanted.k, spec.k, d_k, score_factor), (&wanted.v, spec.v, d_v, value_factor)]
        {
            // SAFETY: the caller's promise.
            unsafe {
                self.add_rows(
                    gradient,
                    item,
                    &Queries::new(spec.kv_head(kv, head), 1, keys.clone()),
                    part,
                    factor,
                )
            };
        }
        context.wrote(2 * keys.len(), 2 * size_of::<T>());
        Ok(())
    }

    /// Lists what is read once this strip's tiles are done: its gradient, and then the next strip's rows, or else the
    /// gradients of the keys and values.
    fn list_upcoming<'l>(
        &'l self,
        context: &Context<'l, T>,
        (strip, next): (&Queries, Option<&Queries>),
        keys: &Range<usize>,
        lists: &mut [Rows<'l>; 4],
    ) {
        let (spec, saved, wanted) = (context.spec, self.saved, self.gradients);
        let layout = |gradient: &'l Option<TensorMut<'_>>| gradient.as_ref().map(TensorMut::layout);
        let [k, v] =
            [spec.k, spec.v].map(|kv| Queries::new(spec.kv_head(kv, strip.first_head), 1, keys.clone()));
        let arrays = match next {
            Some(next) => [(Some(self.inputs.q), next), (Some(&saved.d_out), next), (Some(&saved.out), next)],
            None => [(layout(&wanted.k), &k), (layout(&wanted.v), &v), (layout(&wanted.q), strip)],
        };
        for (list, (array, rows)) in
            lists.iter_mut().zip(arrays.into_iter().chain([(layout(&wanted.q), strip)]))
        {
            match array {
                Some(array) => rows.list(&array.item(context.item), list),
                None => list.clear(),
            };
        }
    }

    /// Adds `part` times `factor` to these rows.
    ///
    /// # Safety
    /// No other task may use those rows of `gradient` meanwhile.
    #[inline(never)]
    unsafe fn add_rows(
        &self,
        gradient: &Option<TensorMut<'_>>,
        item: usize,
        rows: &Queries,
        part: &[T],
        factor: T,
    ) {
        let Some(gradient) = gradient else { return };
        // SAFETY: the caller's promise.
        let (mut plane, mut list) = (unsafe { gradient.claim(item) }, Rows::new());
        let stride = self.isa.geometry.padded(gradient.layout().width());
        self.isa.routines.add_to_rows(
            part,
            stride,
            factor,
            &plane.list(&mut list, rows.heads(), rows.rows.clone()),
        );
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
