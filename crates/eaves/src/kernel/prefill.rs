//! Attention for many rows, at the speed of the multipliers: the forward pass of FlashAttention-2 (Dao, 2023).
//!
//! Queries lie in the lanes, so a row's maximum and sum need no step across lanes, and keys and values
//! are broadcast an element at a time from where they lie.
//!
//! ```text
//! for each tile of keys:
//!     for each strip of queries that sees any of it:
//!         on its first tile, pack it transposed
//!         scores[key][query] = K Q
//!         weights, rescale   = one step of the online softmax
//!         sums[width][query] = sums * rescale + V' weights
//! transpose the sums
//! ```
//!
//! Several small key heads go through a tile together, a strip for each, and so share their mask, their prefetching and the fixed costs.

use std::ops::Range;

use super::blocks::Visible;
use super::forward::Workspace;
use super::product::{self, PackedStrip, Packer, Panel, ScoreTile, Sums, TileStep, Waiting};
use super::state::State;
use super::tile::{ScoreLayout, TileIndex};
use super::tree::Tree;
use super::{Context, Filter, repair};
use crate::base::{Plane, Real, Rows, cut, hull, overlap};
use crate::exec::Room;
use crate::isa::KEY_TILE;
use crate::mask::{Queries, StripMask, Tile};
use crate::micro::{Lookahead, MAX_STRIP, OnlineSoftmax};
use crate::plan::{Method, Task};

struct Strip<'a> {
    queries: Queries,
    /// Its key head, counted from the first of the task.
    kv_head: usize,
    /// Its first row in the result, and in the buffers, where strips are whole vectors.
    first: usize,
    lane: usize,
    /// The count of its rows, rounded up to whole vectors.
    width: usize,
    mask: StripMask<'a>,
    /// Whether its sums lie as the result does.
    sums_by_query: bool,
    /// Whether any tile has been summed.
    started: bool,
}

fn strip_count(queries: &Queries, method: Method) -> usize {
    assert!(queries.kv_heads == 1 || queries.rows.len() <= method.strip);
    queries.rows.len().div_ceil(method.strip) * queries.kv_heads
}

/// What [`attend`] places in its room.
pub(super) fn room_bytes<T: Real>(queries: &Queries, method: Method) -> usize {
    let strips = strip_count(queries, method);
    let for_strips = Room::bytes::<Strip<'_>>(strips) + Room::bytes::<OnlineSoftmax<T>>(strips);
    for_strips + 2 * Room::bytes::<Rows<'_>>(2) + Room::bytes::<Rows<'_>>(1) + Room::bytes::<Visible>(1)
}

/// Attends to a task's keys, a chunk at a time.
#[inline]
pub(super) fn attend<T: Real>(
    context: &Context<'_, T>,
    (task, queries): (&Task, &Queries),
    buffers: &mut Workspace<&mut [T]>,
    room: &mut Room<'_>,
    tree: &mut Tree<'_, T>,
) {
    let mut attend = |keys: Range<usize>| {
        let state = &mut tree.push(keys.start / task.method.chunk);
        repair::attend(
            context,
            (queries, &keys),
            (task.method.kernel, true),
            buffers,
            state,
            &mut |kernel, filter, buffers, state| {
                attend_chunk(
                    context,
                    queries,
                    keys.clone(),
                    (Method { kernel, ..task.method }, filter),
                    buffers,
                    room,
                    state,
                );
            },
        );
    };
    match task.chunks() {
        [first, last] if first == last => attend(task.keys.clone()),
        // All of the task's groups have the same mask.
        _ => context
            .mask
            .chunks(&task.queries, task.keys.clone(), task.method.chunk)
            .for_each(|(keys, _)| attend(keys)),
    }
}

/// The filter is on the values.
#[inline(never)]
fn attend_chunk<T: Real>(
    context: &Context<'_, T>,
    queries: &Queries,
    keys: Range<usize>,
    (method, filter): (Method, Filter<T>),
    buffers: &mut Workspace<&mut [T]>,
    room: &mut Room<'_>,
    result: &mut State<'_, T>,
) {
    let (routines, spec, product) = (context.routines, context.spec, product::of::<T>(method.kernel));
    let Workspace { scores, q, sums, k, v, by_query, by_key, packing, q_scales, k_scales, v_scales, .. } =
        buffers;
    let (q_stride, v_stride) = (product.query_len(context.padded(spec.k.width)), result.stride);
    let (packer, factor) =
        (&mut Packer { context, buffer: packing }, T::of(spec.score_factor(queries.first_head)));
    let (mut k, mut v) = (Panel::new(k, k_scales, queries.len()), Panel::new(v, v_scales, queries.len()));

    let (mut room, mut seen) = (room.lend(), 0..0);
    // Where there are several key heads, they have one strip each, and the same mask.
    let first_group = Queries { kv_heads: 1, ..queries.clone() };
    let (mut own, mut kv_head, mut shared) =
        (first_group.strips(method.strip, context.geometry.lanes), 0, None);
    let strips = room.place(strip_count(queries, method), || {
        if let Some(strip) = own.next() {
            shared = Some((context.mask.strip(&strip, keys.start), strip.rows));
        } else {
            kv_head += 1;
        }
        let (mask, rows) = shared.clone().expect("a first strip");
        let (first, width) = (rows.start - queries.rows.start, context.padded(rows.len()));
        seen = hull(&seen, &mask.keys);
        Strip {
            kv_head,
            first: first + kv_head * rows.len(),
            lane: first + kv_head * width,
            width,
            queries: Queries::new(queries.first_head + kv_head * queries.group, queries.group, rows),
            sums_by_query: spec.v.width == v_stride
                && product.sums_by_query(context, queries.rows.len(), overlap(&keys, &mask.keys).len()),
            mask,
            started: false,
        }
    });
    let softmax = room.place(strips.len(), || OnlineSoftmax::EMPTY);

    let (next_tile, first_uses): (&mut [_; 2], _) = (room.lists(), room.lists());
    let ([list], for_blocks): (_, &mut Visible) = (room.lists(), room.none());
    // The products' instructions for each key and query, in each lane.
    let [per_score, per_weight] =
        [spec.k.width, spec.v.width].map(|width| width / method.kernel.product().per_lane());

    let waiting = &mut None;
    for keys in cut(overlap(&keys, &seen), KEY_TILE) {
        let users = strips.iter().filter(|strip| strip.mask.tile(&keys).is_some()).count();
        if users == 0 {
            continue;
        }
        let next_tile = match context.after(&keys, &seen) {
            Some((sequences, keys)) => {
                sequences
                    .iter()
                    .zip(&mut *next_tile)
                    .for_each(|(from, list)| from.list_heads(queries.kv_heads, keys.clone(), list));
                &next_tile[..]
            }
            None => &[],
        };
        let per_pair = per_weight + if users == 1 { per_score } else { 0 };
        let for_next_tile =
            &mut Lookahead::new(next_tile, queries.len().min(users * method.strip) * keys.len() * per_pair);
        let (mut packed, mut for_rows) = (None, Lookahead::none());
        for number in 0..strips.len() {
            let [strip, later @ ..] = &mut strips[number..] else { break };
            let Some(mut tile) = strip.mask.tile(&keys) else { continue };
            let layout = ScoreLayout::QueriesInLanes(strip.width);
            let visible = context.read_blocks(&strip.queries, &mut tile, layout, for_blocks);
            if tile.keys.is_empty() {
                continue;
            }
            if packed.replace(strip.kv_head) != Some(strip.kv_head) {
                Waiting::finish(waiting, packer, &mut v, sums, for_next_tile);
                product.pack_keys(packer, &context.k.skip_heads(strip.kv_head), keys.clone(), &mut k);
                product.pack_values(
                    packer,
                    &context.v.skip_heads(strip.kv_head),
                    keys.clone(),
                    filter,
                    &mut v,
                );
            }
            let (lane, width, count) = (strip.lane, strip.width, tile.keys.len());
            let (data, scales) = (&mut q[lane * q_stride..][..width * q_stride], &mut q_scales[lane..]);
            let mut q = PackedStrip { data, scales, rows: strip.queries.len() };
            if !strip.started {
                product.pack_queries(packer, strip.queries.list(&context.q, list), factor, &mut q);
                context.packed(q.rows, spec.k.width, spec.k.width * spec.q_dtype.size());
            }

            if strip.kv_head == 0 {
                let (rows, next) =
                    if queries.kv_heads > 1 { (queries, None) } else { (&strip.queries, later.first()) };
                let lists = list_first_uses(context, (rows, &strip.mask.keys), next, &tile, first_uses);
                for_rows = Lookahead::new(lists, queries.kv_heads * count * width * per_score);
            }
            let (earlier_sums, sums) = sums.split_at_mut(lane * v_stride);
            let sums = match strip.sums_by_query {
                true => Sums::ByQuery(&mut result.weighted[strip.first * v_stride..], strip.queries.len()),
                false => Sums::ByElement(sums),
            };
            let step = TileStep {
                index: &TileIndex { context, queries: &strip.queries, tile: &tile, layout, visible },
                q: &q,
                k: &mut k,
                v: &mut v,
                scores: ScoreTile::new(scores, tile.keys.clone(), width),
                by_query,
                by_key,
                softmax: &mut softmax[number],
                sums,
                has_sums: std::mem::replace(&mut strip.started, true),
                waiting,
                earlier_sums,
            };
            product.step(packer, step, &mut for_rows, for_next_tile);
        }
        Waiting::finish(waiting, packer, &mut v, sums, for_next_tile);
    }

    // In order, because a strip's spare lanes land on the next one's rows.
    for (strip, softmax) in strips.iter().zip(&*softmax) {
        let sums = &mut sums[strip.lane * v_stride..][..strip.width * v_stride];
        let weighted = &mut result.weighted[strip.first * v_stride..][..sums.len()];
        if !strip.started {
            weighted.fill(T::ZERO);
        } else if !strip.sums_by_query {
            sums[spec.v.width * strip.width..].fill(T::ZERO);
            routines.transpose(sums, v_stride, strip.width, weighted);
        }
        result.record(strip.first, strip.queries.len(), softmax);
    }
    context.wrote(queries.len(), 0);
}

/// Lists rows that are about to be used for the first time, if there are any: this tile's mask and bias, the
/// next strip's queries, and after the last tile the output and the next group's queries.
#[inline]
fn list_first_uses<'a, 'l, T: Real>(
    context: &Context<'a, T>,
    (queries, seen): (&Queries, &Range<usize>),
    next: Option<&Strip<'_>>,
    tile: &Tile,
    lists: &'l mut [Rows<'a>; 2],
) -> &'l [Rows<'a>] {
    let Some(prefetch) = &context.prefetch else { return &[] };
    let mut used = 0;
    let mut add = |plane: &Plane<'a>, queries: &Queries| {
        if let Some(list) = lists.get_mut(used) {
            queries.list(plane, list);
            used += 1;
        }
    };
    context.mask.terms(tile).for_each(|terms| add(&terms, queries));
    if let Some(next) = next.filter(|next| !next.started && next.mask.tile(&tile.keys).is_some()) {
        add(&context.q, &next.queries);
    }
    if tile.keys.end == seen.end {
        add(&prefetch.out, queries);
        if let Some(group) = prefetch.next.as_ref().filter(|_| next.is_none()) {
            let rows = 0..queries.rows.end.min(MAX_STRIP);
            add(&group.q, &Queries { first_head: group.first_head, rows, ..*queries });
        }
    }
    &lists[..used]
}
