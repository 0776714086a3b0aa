//! Attention for a few rows, at the speed of memory.
//!
//! All heads that share keys (GQA) are rows of one tile, so each key and value is read once, in its stored type. In a
//! token-major cache, several key heads go through each tile together, so that memory is read in long runs.

use std::ops::Range;

use super::blocks::Visible;
use super::forward::Workspace;
use super::prefetch::Prefetching;
use super::product::Gemv;
use super::profile::Loop;
use super::state::State;
use super::tile::{ScoreLayout, TileIndex};
use super::tree::Tree;
use super::{Context, Filter, repair};
use crate::base::{Real, Rows, cut, overlap};
use crate::exec::Room;
use crate::isa::Product;
use crate::kv::Sequence;
use crate::mask::{Queries, Tile};
use crate::micro::{DECODE_TILE, Lookahead, PackedQueries, Weighing};
use crate::plan::Task;

/// What [`attend`] places in its room.
pub(super) const ROOM_BYTES: usize =
    2 * Room::bytes::<Rows<'_>>(2) + Room::bytes::<Rows<'_>>(1) + Room::bytes::<Visible>(1);

/// What goes on from tile to tile.
struct Decoder<'d, 'a, T: 'static> {
    context: &'d Context<'a, T>,
    queries: &'d Queries,
    /// The product that the queries are packed for.
    packed: Option<Product>,
    /// The keys and values of this tile, and of the next if that is to be prefetched.
    now: &'d mut [Rows<'a>; 2],
    next: &'d mut [Rows<'a>; 2],
    prefetches: bool,
    other_rows: &'d mut Rows<'a>,
    room: Room<'d>,
}

/// Attends to a task's keys. Each tile is a chunk, so that a task may be as small as that.
#[inline(never)]
pub(super) fn attend<T: Real>(
    context: &Context<'_, T>,
    (task, queries): (&Task, &Queries),
    buffers: &mut Workspace<&mut [T]>,
    room: &mut Room<'_>,
    tree: &mut Tree<'_, T>,
) {
    let mut room = room.lend();
    let (now, next, [other_rows]) = (room.lists(), room.lists(), room.lists());
    let mut decoder =
        Decoder { context, queries, packed: None, now, next, prefetches: false, other_rows, room };
    // What is not finite in a tile is not finite in the total, so one look serves for all of them.
    decoder.attend_tiles(task, false, buffers, tree);
    if !tree.is_finite() {
        tree.clear();
        decoder.attend_tiles(task, true, buffers, tree);
    }
}

impl<T: Real> Decoder<'_, '_, T> {
    #[inline(never)]
    fn attend_tiles(
        &mut self,
        task: &Task,
        repairs: bool,
        buffers: &mut Workspace<&mut [T]>,
        tree: &mut Tree<'_, T>,
    ) {
        let (context, queries, mut prefetching) = (self.context, self.queries, Prefetching::borrow());
        let own = [&context.k, &context.v];
        for segment in cut(task.keys.clone(), context.mask.segment_keys()) {
            let mask = context.mask.strip(queries, segment.start);
            let mut tiles =
                cut(overlap(&segment, &mask.keys), DECODE_TILE).filter_map(|keys| mask.tile(&keys));
            let (mut current, mut is_listed) = (tiles.next(), false);
            while let Some(tile) = current {
                (current, self.prefetches) = (tiles.next(), prefetching.begin_tile());
                if !is_listed {
                    list_both(own, tile.keys.clone(), self.now);
                }
                if self.prefetches {
                    let following = current.as_ref().map(|next| (own, next.keys.clone()));
                    let (sequences, later) =
                        following.or_else(|| context.after(&tile.keys, &mask.keys)).unwrap_or((own, 0..0));
                    list_both(sequences, later, self.next);
                }
                let (chunk, state) = ((queries, &tile.keys), &mut tree.push(tile.keys.start / DECODE_TILE));
                repair::attend(
                    context,
                    chunk,
                    (task.method.kernel, repairs),
                    buffers,
                    state,
                    &mut |kernel, filter, buffers, state| {
                        self.attend_tile(&tile, (kernel.product(), filter), buffers, state);
                    },
                );
                prefetching.end_tile(tile.keys.len());
                std::mem::swap(&mut self.now, &mut self.next);
                is_listed = self.prefetches;
            }
        }
    }

    fn attend_tile(
        &mut self,
        tile: &Tile,
        (product, filter): (Product, Filter<T>),
        buffers: &mut Workspace<&mut [T]>,
        result: &mut State<'_, T>,
    ) {
        let (context, queries, other_rows) = (self.context, self.queries, &mut *self.other_rows);
        let (routines, rows, count) = (context.routines, queries.len(), tile.keys.len());
        let [k_format, v_format] = [context.k.source.format, context.v.source.format];
        let [qk, pv] = [k_format, v_format].map(|format| Gemv::new(product, format));
        let factors = &mut buffers.q_scales[..rows];
        if self.packed.replace(product) != Some(product) {
            let factor = T::of(context.spec.score_factor(queries.first_head));
            qk.pack(context, queries.list(&context.q, other_rows), factor, buffers.q, factors);
            context.packed(rows, context.spec.k.width, context.spec.k.width * context.spec.q_dtype.size());
        }
        if result.stride > context.spec.v.width {
            result.weighted[..rows * result.stride].fill(T::ZERO);
        }
        let (scores, each) = (&mut buffers.scores[..rows * DECODE_TILE], queries.rows.len());
        let (q_stride, [k, v]) = (qk.packed_stride(context, context.spec.k.width), &*self.now);

        // Long runs come fastest with the next keys and values on their way at once. Small pages and several key heads do
        // better if each product prefetches only for the next, which keeps less waiting in L2.
        let is_latent = values_lie_in_keys(k, v);
        let (qk_work, pv_work) = (rows * count * context.spec.k.width, rows * count * context.spec.v.width);
        let by_product = self.prefetches && !is_latent && !is_one_run(k);
        let mut ahead = match by_product {
            true => Lookahead::for_heads(&self.now[1..], queries.kv_heads, qk_work),
            false if self.prefetches => Lookahead::for_heads(
                &self.next[..2 - usize::from(is_latent)],
                queries.kv_heads,
                qk_work + pv_work,
            ),
            false => Lookahead::none(),
        };

        for (index, scores) in scores.chunks_mut(each * DECODE_TILE).enumerate() {
            let list =
                if index == 0 { k } else { context.k.skip_heads(index).list(tile.keys.clone(), other_rows) };
            let q = PackedQueries {
                data: &buffers.q[index * each * q_stride..],
                factors: &factors[index * each..][..each],
            };
            let fetched =
                qk.with_stream(context, (list, k_format, true), Filter::All, buffers.k, &mut |keys| {
                    qk.micro(context).gemv_qk(keys, &q, scores, &mut ahead);
                });
            context.multiplied(Loop::Qk, context.k.source, [each, count, fetched]);
        }

        let index = TileIndex { context, queries, tile, layout: ScoreLayout::KeysInLanes, visible: None };
        if !index.is_plain() || count < DECODE_TILE {
            change_scores(&index, scores, buffers.by_query, buffers.by_key, &mut self.room);
        }
        routines.exponentiate_rows(scores, count, result.max, result.sum);
        index.apply_dropout(scores);
        context.exponentiated(rows * count, tile);

        if by_product {
            ahead = Lookahead::for_heads(&self.next[..1], queries.kv_heads, pv_work);
        }
        for (index, weights) in scores.chunks_mut(each * DECODE_TILE).enumerate() {
            let list =
                if index == 0 { v } else { context.v.skip_heads(index).list(tile.keys.clone(), other_rows) };
            let out = &mut result.weighted[index * each * result.stride..];
            let mut weighing = Weighing { weights, queries: each, out };
            let fetched =
                pv.with_stream(context, (list, v_format, false), filter, buffers.v, &mut |values| {
                    pv.micro(context).gemv_pv(values, &mut weighing, &mut ahead);
                });
            context.multiplied(
                Loop::Pv,
                context.v.source,
                [each, count, if is_latent { 0 } else { fetched }],
            );
        }
    }
}

/// Apart, because most tiles need none of it.
#[inline(never)]
fn change_scores<T: Real>(
    index: &TileIndex<'_, T>,
    scores: &mut [T],
    by_query: &mut [T],
    by_key: &mut [T],
    room: &mut Room<'_>,
) {
    let for_blocks: &mut Visible = room.lend().none();
    let visible = index.context.read_blocks(index.queries, &mut index.tile.clone(), index.layout, for_blocks);
    index.apply_ops(scores, None);
    TileIndex { visible, ..*index }.apply_mask(scores, by_query, by_key);
}

#[inline]
fn list_both<'a>(sequences: [&Sequence<'a>; 2], keys: Range<usize>, lists: &mut [Rows<'a>; 2]) {
    for (sequence, list) in sequences.into_iter().zip(lists) {
        sequence.list(keys.clone(), list);
    }
}

fn row_bytes(rows: &Rows<'_>) -> usize {
    rows.width() * rows.dtype().size()
}

/// Judged by the first row and the last.
fn is_one_run(rows: &Rows<'_>) -> bool {
    let [first, others @ ..] = rows.starts() else { return true };
    others.last().is_none_or(|last| last.addr().wrapping_sub(first.addr()) == others.len() * row_bytes(rows))
}

/// Whether the values are a part of the keys' rows, as in latent attention. One read then fetches both.
fn values_lie_in_keys(keys: &Rows<'_>, values: &Rows<'_>) -> bool {
    let (Some(key), Some(value)) = (keys.starts().first(), values.starts().first()) else { return false };
    value.addr().checked_sub(key.addr()).is_some_and(|offset| offset + row_bytes(values) <= row_bytes(keys))
}
