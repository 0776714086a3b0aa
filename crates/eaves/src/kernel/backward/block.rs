//! The gradients from one block of rows against one block of keys, with the scores recomputed: the backward pass of
//! FlashAttention-2 (Dao, 2023).
//!
//! ```text
//! for each strip of queries, and each tile of keys that it sees:
//!     P  = exp(K Q - max) / sum        as in prefill, queries in the lanes
//!     dS = P * (V dO - delta)          delta = dO . O - d_lse
//!     d_bias += dS;  dS *= scale
//!     dV += P dO;  dK += dS Q;  dQ += K' dS
//! ```
//!
//! `K Q` takes the forward call's product. Scores that differed from its own by a rounding would give weights that do
//! not sum to one, and where the keys have a large part in common, dQ would magnify that. The other four take
//! [`product::gradients_of`].
//!
//! P and dS are exactly zero for a hidden pair. So that zero meets no NaN, the sums for dK and dQ take
//! non-finite elements of Q and K as zero; where those are visible, dS is NaN already.

use std::ops::Range;

use super::{Backward, sums};
use crate::base::{Real, Result, Rows, SparseSum, cut, overlap};
use crate::exec::{Room, Scratch, workspace};
use crate::isa::KEY_TILE;
use crate::kernel::blocks::Visible;
use crate::kernel::product::{
    self, BackwardStep, Floats, PackedStrip, Packer, Panel, Qk, ScoreTile, Sums, ToKeys,
};
use crate::kernel::profile::{Loop, Stopwatch};
use crate::kernel::score::saved_tiles;
use crate::kernel::tile::{ScoreLayout, TileIndex};
use crate::kernel::{Context, Filter};
use crate::mask::{Band, Queries, StripMask};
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
        /// The buffers of every [`KeyTile`].
        keys,
        /// A strip's queries as rows and packed, and their gradient, `[element][query]`.
        q_rows,
        q,
        q_scales,
        d_q,
        /// The strip's dO, as rows and packed.
        d_out_rows,
        d_out,
        d_out_scales,
        /// The products' own.
        packing,
    }
}

/// What a strip places in its room.
const ROOM_BYTES: usize = Room::bytes::<Rows<'_>>(1) + Room::bytes::<Rows<'_>>(4) + Room::bytes::<Visible>(1);

/// One tile of a block's keys.
struct KeyTile<'s, T> {
    keys: Range<usize>,
    /// Whether any strip has seen it. Only then is the rest filled.
    is_seen: bool,
    /// Packed for `K Q`, `K' dS` and `V dO`.
    k: Panel<'s, T>,
    finite_k: Panel<'s, T>,
    v: Panel<'s, T>,
    d_k: &'s mut [T],
    d_v: &'s mut [T],
}

impl<'s, T: Real> KeyTile<'s, T> {
    /// The lengths of its buffers, for at most this many keys.
    fn lengths(keys: usize, group: &GroupBackward<'_, T>) -> [usize; 8] {
        let [k_stride, v_stride] = group.strides;
        let [finite_k, v] = group.strides.map(|stride| group.product.panel_len(keys, stride));
        let scales = (keys + 2).next_multiple_of(MAX_STRIP);
        [
            group.scoring.panel_len(keys, k_stride),
            finite_k,
            v,
            scales,
            scales,
            scales,
            keys * k_stride,
            keys * v_stride,
        ]
    }

    /// Takes its buffers from the start of `rest`. `rows` rows will use it.
    fn new(keys: Range<usize>, rows: usize, lengths: [usize; 8], rest: &mut &'s mut [T]) -> Self {
        let [k, finite_k, v, k_scales, finite_scales, v_scales, d_k, d_v] =
            lengths.map(|length| rest.split_off_mut(..length).expect("room for each tile"));
        Self {
            keys,
            is_seen: false,
            k: Panel::new(k, k_scales, rows),
            finite_k: Panel::new(finite_k, finite_scales, rows),
            v: Panel::new(v, v_scales, rows),
            d_k,
            d_v,
        }
    }
}

/// The work on one group of heads.
struct GroupBackward<'s, T: 'static> {
    backward: &'s Backward<'s, T>,
    context: &'s Context<'s, T>,
    first_head: usize,
    /// Whether the gradients are still zero, and need not be read.
    is_first: bool,
    /// The product of `K Q`, and of the other four.
    scoring: &'static dyn Qk<T>,
    product: &'static dyn ToKeys<T>,
    per_lane: usize,
    /// The widths of a key and of a value, in whole vectors.
    strides: [usize; 2],
}

impl<T: Real> Backward<'_, T> {
    /// # Safety
    /// - Each block may run once, after those that its stage says, and after all of earlier stages.
    /// - The rounds must have been planned for the sharing of these gradients.
    pub unsafe fn run(&self, block: &Block, parameters: &mut SparseSum, scratch: &mut Scratch) -> Result<()> {
        let (spec, watch) = (self.inputs.mask.spec, Stopwatch::start(self.profile));
        for item in block.items.clone() {
            let method = Method::choose(spec, self.geometry, Band::new(spec, item).queries);
            for first_head in block.groups.clone().map(|index| index * spec.group) {
                let operands = self.inputs.operands(item, first_head);
                let context = &Context::new((self.isa, method.kernel), &self.inputs, item, operands, &watch);
                let _configured = context.micro.configure();
                let group = GroupBackward {
                    backward: self,
                    context,
                    first_head,
                    is_first: block.is_first,
                    scoring: product::scores_of(&method),
                    product: product::gradients_of(&method, self.saved.d_out.dtype()),
                    per_lane: method.kernel.product().per_lane(),
                    strides: [spec.k.width, spec.v.width].map(|width| context.padded(width)),
                };
                // SAFETY: the caller's promise.
                unsafe { group.run(block, parameters, scratch) }?;
            }
        }
        Ok(())
    }
}

impl<'s, T: Real> GroupBackward<'s, T> {
    fn queries(&self, rows: Range<usize>) -> Queries {
        Queries::new(self.first_head, self.context.spec.group, rows)
    }

    /// The rows of dK and of dV that these keys have.
    fn key_rows(&self, keys: &Range<usize>) -> [Queries; 2] {
        let spec = self.context.spec;
        [spec.k, spec.v].map(|kv| Queries::new(spec.kv_head(kv, self.first_head), 1, keys.clone()))
    }

    fn lengths(&self, keys: usize) -> Workspace<usize> {
        let ([k_stride, v_stride], strip) = (self.strides, self.context.geometry.floats.strip);
        let (tile, widest) = ((KEY_TILE + 2) * strip, k_stride.max(v_stride));
        Workspace {
            scores: tile,
            d_scores: tile,
            saved: tile * saved_tiles(&self.context.spec.variant.score_ops),
            by_query: tile,
            by_key: tile,
            keys,
            q_rows: strip * k_stride,
            q: strip * self.scoring.query_len(k_stride),
            q_scales: MAX_STRIP,
            d_q: strip * k_stride,
            d_out_rows: strip * v_stride,
            d_out: strip * v_stride,
            d_out_scales: MAX_STRIP,
            packing: self
                .scoring
                .packing_len(k_stride, v_stride)
                .max(self.product.packing_len(widest, widest)),
        }
    }

    /// # Safety
    /// No other task may use the gradients of the block's rows, of its keys, or of their bias meanwhile.
    unsafe fn run(&self, block: &Block, parameters: &mut SparseSum, scratch: &mut Scratch) -> Result<()> {
        let (context, wanted) = (self.context, self.backward.gradients);
        let all = context.mask.strip(&self.queries(block.rows.clone()), block.keys.start);
        let Some(seen) = all.narrow(&block.keys) else { return Ok(()) };
        let (each, mut cuts) =
            (KeyTile::<T>::lengths(seen.len().min(block.tile()), self), cut(seen, block.tile()));
        let count = cuts.size_hint().0;
        let room_bytes = ROOM_BYTES + Room::bytes::<KeyTile<'_, T>>(count);
        let (mut buffers, mut room) =
            self.lengths(count * each.iter().sum::<usize>()).carve::<T>(scratch, room_bytes)?;
        let mut rest = std::mem::take(&mut buffers.keys);
        let tiles = room.place(count, || {
            KeyTile::new(cuts.next().expect("each tile"), block.rows.len(), each, &mut rest)
        });

        // Each strip runs once the next is known, so that it can prefetch that one.
        let mut waiting = None;
        for [rows, keys] in block.parts() {
            for strip in self.queries(rows).strips(context.geometry.floats.strip, context.geometry.lanes) {
                let mut mask = context.mask.strip(&strip, keys.start);
                let Some(keys) = mask.narrow(&keys) else { continue };
                mask.keys = keys;
                if let Some(before) = waiting.replace((strip.clone(), mask)) {
                    // SAFETY: the caller's promise.
                    unsafe {
                        self.differentiate(before, Some(&strip), tiles, parameters, &mut buffers, &mut room)
                    };
                }
            }
        }
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(last) = waiting {
                self.differentiate(last, None, tiles, parameters, &mut buffers, &mut room);
            }
            for tile in tiles.iter().filter(|tile| tile.is_seen) {
                let [k_rows, v_rows] = self.key_rows(&tile.keys);
                sums::store(context, &wanted.k, &k_rows, tile.d_k);
                sums::store(context, &wanted.v, &v_rows, tile.d_v);
            }
        }
        Ok(())
    }

    /// One strip against the keys that its mask leaves.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(never)]
    unsafe fn differentiate<'t>(
        &self,
        (strip, mask): (Queries, StripMask<'_>),
        next: Option<&Queries>,
        tiles: &mut [KeyTile<'t, T>],
        parameters: &mut SparseSum,
        buffers: &mut Workspace<&mut [T]>,
        room: &mut Room<'_>,
    ) where
        's: 't,
    {
        let &Self { backward, context, scoring, product, strides: [k_stride, v_stride], .. } = self;
        let (routines, spec, wanted, item) =
            (context.routines, context.spec, backward.gradients, context.item);
        let [score_factor, value_factor] =
            [spec.score_factor(self.first_head), spec.value_factor(self.first_head)].map(T::of);
        let Workspace { saved, by_query, by_key, q_rows, d_q, d_out_rows, .. } = buffers;
        let mut room = room.lend();
        let (packer, [list]) = (&mut Packer { context, buffer: buffers.packing }, room.lists());
        let (count, width) = (strip.len(), context.padded(strip.len()));

        let rows = backward.row_stats(item, &strip, d_out_rows, buffers.d_out);
        product.pack_rows(packer, d_out_rows, count, v_stride);
        let mut d_out = PackedStrip { data: buffers.d_out, scales: buffers.d_out_scales, rows: count };
        product.pack_queries(
            packer,
            strip.list(&backward.saved.d_out.item(item), list),
            value_factor,
            &mut d_out,
        );
        context.packed(count, spec.v.width, 2 * spec.v.width * list.dtype().size());
        let mut q = PackedStrip { data: buffers.q, scales: buffers.q_scales, rows: count };
        scoring.pack_queries(packer, strip.list(&context.q, list), score_factor, &mut q);
        context.stage(list, Filter::FINITE, q_rows, k_stride);
        product.pack_rows(packer, q_rows, count, k_stride);
        if self.is_first {
            d_q[..width * k_stride].fill(T::ZERO);
        } else if wanted.q.is_some() {
            let to = &mut PackedStrip { data: d_q, scales: &mut [], rows: count };
            Floats.pack_queries(packer, sums::list(&wanted.q, item, &strip, list), T::ONE, to);
            context.packed(count, spec.k.width, spec.k.width * size_of::<T>());
        }

        let upcoming: &mut [_; 4] = room.lists();
        if let Some(next) = next {
            let [q, d_out, out, d_q] = &mut *upcoming;
            next.list(&context.q, q);
            next.list(&backward.saved.d_out.item(item), d_out);
            next.list(&backward.saved.out.item(item), out);
            sums::list(&wanted.q, item, next, d_q);
        } else if let [only] = tiles {
            let ([d_k, d_v, ..], [k_rows, v_rows]) = (&mut *upcoming, self.key_rows(&only.keys));
            sums::list(&wanted.k, item, &k_rows, d_k);
            sums::list(&wanted.v, item, &v_rows, d_v);
        }
        // Each is reached during two of the products.
        let work = mask.count(&mask.keys) * width * (k_stride + v_stride) / self.per_lane;
        let [early, late] = &mut [0, 2].map(|first| Lookahead::new(&upcoming[first..first + 2], work));
        // The bias and the operations came after the factor, so their gradients come before it.
        let scales_last = wanted.bias.is_some() || !spec.variant.score_ops.is_empty();
        let slope_factor = if scales_last { T::ONE } else { score_factor };
        let (layout, for_blocks): (_, &mut Visible) = (ScoreLayout::QueriesInLanes(width), room.none());
        for keys in tiles.iter_mut().filter(|tile| !overlap(&tile.keys, &mask.keys).is_empty()) {
            let Some(mut tile) = mask.tile(&keys.keys) else { continue };
            let visible = context.read_blocks(&strip, &mut tile, layout, for_blocks);
            if tile.keys.is_empty() {
                continue;
            }
            if !std::mem::replace(&mut keys.is_seen, true) {
                // SAFETY: the caller's promise.
                unsafe { self.fill(packer, keys) };
            }
            let index = TileIndex { context, queries: &strip, tile: &tile, layout, visible };
            let scores = &mut ScoreTile::new(buffers.scores, tile.keys.clone(), width);
            let d_scores = &mut ScoreTile::new(buffers.d_scores, tile.keys.clone(), width);
            let first = tile.keys.start - keys.keys.start;
            let multiplied =
                |product, source| context.multiplied(product, source, [width, tile.keys.len(), 0]);
            scoring.qk(packer, &keys.k, &q, scores, None, early);
            multiplied(Loop::Qk, context.k.source);
            index.apply_ops(scores.lines(), Some(saved));
            index.apply_mask(scores.lines(), by_query, by_key);
            context.watch.lap(Loop::Softmax, || [0; 3]);

            let factors = [value_factor, slope_factor];
            let step = BackwardStep {
                index: &index,
                v: &keys.v,
                d_out: &d_out,
                scores,
                d_scores,
                rows: &rows,
                factors,
            };
            product.backward_step(packer, step, early);
            index.apply_dropout(scores.lines());
            // SAFETY: the caller's promise.
            unsafe { backward.add_bias_gradient(&index, d_scores.lines(), by_query, by_key) };
            index.differentiate_ops(d_scores.lines(), saved, parameters);
            if scales_last {
                d_scores.lines().iter_mut().for_each(|slope| *slope = *slope * score_factor);
            }
            context.exponentiated(tile.keys.len() * width, &tile);

            if wanted.v.is_some() {
                let sums = (&mut keys.d_v[first * v_stride..], v_stride);
                product.add_to_keys(context, scores, (d_out_rows, count), sums, late);
                multiplied(Loop::Dv, context.v.source);
            }
            if wanted.q.is_some() {
                let ones = Some(&[T::ONE; MAX_STRIP]);
                product.pv(packer, &mut keys.finite_k, d_scores, ones, Sums::ByElement(d_q), late);
                multiplied(Loop::Dq, context.k.source);
            }
            if wanted.k.is_some() {
                let sums = (&mut keys.d_k[first * k_stride..], k_stride);
                product.add_to_keys(context, d_scores, (q_rows, count), sums, late);
                multiplied(Loop::Dk, context.k.source);
            }
        }
        routines.transpose(d_q, k_stride, width, q_rows);
        // SAFETY: the caller's promise.
        unsafe { sums::store(context, &wanted.q, &strip, q_rows) };
    }

    /// Packs a tile's keys and values, and loads their gradients.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(never)]
    unsafe fn fill<'t>(&self, packer: &mut Packer<'_, T>, tile: &mut KeyTile<'t, T>)
    where
        's: 't,
    {
        let (context, wanted, keys) = (self.context, self.backward.gradients, &tile.keys);
        self.scoring.pack_keys(packer, &context.k, keys.clone(), &mut tile.k);
        self.product.pack_keys(packer, &context.v, keys.clone(), &mut tile.v);
        if wanted.q.is_some() {
            self.product.pack_values(packer, &context.k, keys.clone(), Filter::FINITE, &mut tile.finite_k);
        }
        if self.is_first {
            tile.d_k.fill(T::ZERO);
            return tile.d_v.fill(T::ZERO);
        }
        let [k_rows, v_rows] = self.key_rows(keys);
        // SAFETY: the caller's promise.
        unsafe {
            sums::load(context, &wanted.k, &k_rows, tile.d_k);
            sums::load(context, &wanted.v, &v_rows, tile.d_v);
        }
    }
}
