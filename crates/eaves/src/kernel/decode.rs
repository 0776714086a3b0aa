//! Attention for a few rows, at the speed of memory.
//!
//! All heads that share keys (GQA) are rows of one tile, so each key and value is read once, in its stored type. In a
//! token-major cache, several key heads go through each tile together, so that memory is read in long runs.

use std::ops::Range;

use super::blocks::Visible;
use super::forward::Workspace;
use super::product::Gemv;
use super::profile::Loop;
use super::state::State;
use super::tile::{ScoreLayout, TileIndex};
use super::{Context, Filter};
use crate::base::{Real, Rows, cut, overlap};
use crate::exec::Room;
use crate::isa::Product;
use crate::kv::Sequence;
use crate::mask::Queries;
use crate::micro::{DECODE_TILE, Lookahead, MAX_STRIP, OnlineSoftmax, PackedQueries, Weighing};

/// What [`attend`] places in its room.
pub(super) const ROOM_BYTES: usize =
    2 * Room::bytes::<Rows<'_>>(2) + Room::bytes::<Rows<'_>>(1) + Room::bytes::<Visible>(1);

/// Attends to one chunk of keys.
#[inline(never)]
pub(super) fn attend<T: Real>(
    context: &Context<'_, T>,
    queries: &Queries,
    keys: Range<usize>,
    (product, filter): (Product, Filter<T>),
    buffers: &mut Workspace<&mut [T]>,
    room: &mut Room<'_>,
    result: &mut State<'_, T>,
) {
    let (routines, rows) = (context.routines, queries.len());
    let [k_format, v_format] = [context.k.source.format, context.v.source.format];
    let [qk, pv] = [k_format, v_format].map(|format| Gemv::new(product, format));
    let (factor, factors) =
        (T::of(context.spec.score_factor(queries.first_head)), &mut buffers.q_scales[..rows]);
    let mut room = room.lend();
    let [other_rows] = room.lists();
    qk.pack(context, queries.list(&context.q, other_rows), factor, buffers.q, factors);
    context.packed(rows, context.spec.k.width, context.spec.k.width * context.spec.q_dtype.size());
    result.weighted[..rows * result.stride].fill(T::ZERO);
    let (mut softmax, mut rescale) = (OnlineSoftmax::EMPTY, [T::ZERO; MAX_STRIP]);
    let (scores, each) = (&mut buffers.scores[..rows * DECODE_TILE], queries.rows.len());
    let q_stride = qk.packed_stride(context, context.spec.k.width);

    let mask = context.mask.strip(queries, keys.start);
    let mut tiles =
        cut(overlap(&keys, &mask.keys), DECODE_TILE).filter_map(|keys| mask.tile(&keys)).peekable();
    let (mut now, mut next) = (room.lists(), room.lists());
    let first = tiles.peek().map_or(0..0, |first| first.keys.clone());
    list_both([&context.k, &context.v], first, now);

    while let Some(tile) = tiles.next() {
        let following = tiles.peek().map(|next| ([&context.k, &context.v], next.keys.clone()));
        let (sequences, later) = following
            .or_else(|| context.after(&tile.keys, &mask.keys))
            .unwrap_or(([&context.k, &context.v], 0..0));
        list_both(sequences, later, next);
        let (count, [k, v]) = (tile.keys.len(), &*now);
        let is_latent = values_lie_in_keys(k, v);
        // Long runs come fastest with the next keys and values on their way at once. Small pages and several key heads do
        // better if each product prefetches only for the next, which keeps less waiting in L2.
        let (qk_work, pv_work) = (rows * count * context.spec.k.width, rows * count * context.spec.v.width);
        let by_product = !is_latent && !is_one_run(k);
        let mut ahead = match by_product {
            true => Lookahead::for_heads(&now[1..], queries.kv_heads, qk_work),
            false => {
                Lookahead::for_heads(&next[..2 - usize::from(is_latent)], queries.kv_heads, qk_work + pv_work)
            }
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

        let index =
            TileIndex { context, queries, tile: &tile, layout: ScoreLayout::KeysInLanes, visible: None };
        if !index.is_plain() || count < DECODE_TILE {
            change_scores(&index, scores, buffers.by_query, buffers.by_key, &mut room);
        }
        routines.exponentiate_rows(scores, count, &mut softmax, &mut rescale);
        index.apply_dropout(scores);
        context.exponentiated(rows * count, &tile);

        if by_product {
            ahead = Lookahead::for_heads(&next[..1], queries.kv_heads, pv_work);
        }
        for (index, weights) in scores.chunks_mut(each * DECODE_TILE).enumerate() {
            let list =
                if index == 0 { v } else { context.v.skip_heads(index).list(tile.keys.clone(), other_rows) };
            let out = &mut result.weighted[index * each * result.stride..];
            let mut weighing = Weighing { weights, rescale: &rescale[index * each..][..each], out };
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
        std::mem::swap(&mut now, &mut next);
    }
    result.record(0, rows, &softmax);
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
