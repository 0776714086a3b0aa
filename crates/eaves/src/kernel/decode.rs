//! Attention for a few rows, at the speed of memory.
//!
//! All heads that share keys (GQA) are rows of one tile, so each key and value is read once, in its stored type.

use std::ops::Range;

use super::forward::Workspace;
use super::profile::Loop;
use super::state::State;
use super::tile::{ScoreLayout, TileIndex};
use super::{Context, Filter};
use crate::base::{DType, Plane, Real, Rows, cut, overlap};
use crate::kv::{Format, Streaming};
use crate::mask::Queries;
use crate::micro::{DECODE_TILE, Lookahead, MAX_STRIP, OnlineSoftmax, Stream};

/// Attends to one chunk of keys.
pub(super) fn attend<T: Real>(
    context: &Context<'_, T>,
    queries: &Queries,
    keys: Range<usize>,
    filter: Filter<T>,
    buffers: &mut Workspace<&mut [T]>,
    result: &mut State<'_, T>,
) {
    let (routines, rows) = (context.routines, queries.len());
    let factor = T::of(context.spec.score_factor(queries.first_head));
    routines.widen(
        queries.list(&context.q, &mut Rows::new()),
        factor,
        buffers.q,
        context.padded(context.spec.k.width),
    );
    context.packed(rows, context.spec.k.width, context.spec.k.width * context.spec.q_dtype.size());
    result.weighted[..rows * result.stride].fill(T::ZERO);
    let (mut softmax, mut rescale) = (OnlineSoftmax::EMPTY, [T::ZERO; MAX_STRIP]);
    let scores = &mut buffers.scores[..rows * DECODE_TILE];

    let mask = context.mask.strip(queries, keys.start);
    let mut tiles =
        cut(overlap(&keys, &mask.keys), DECODE_TILE).filter_map(|keys| mask.tile(&keys)).peekable();
    let mut lists = [[Rows::new(), Rows::new()], [Rows::new(), Rows::new()]];
    let [mut now, mut next] = lists.each_mut();
    context.list(tiles.peek().map_or(0..0, |first| first.keys.clone()), now);

    while let Some(tile) = tiles.next() {
        let count = tile.keys.len();
        context.list(
            tiles.peek().map_or(context.after(&tile.keys, DECODE_TILE), |next| next.keys.clone()),
            next,
        );
        let mut ahead = Lookahead::new(next, rows * count * (context.spec.k.width + context.spec.v.width));

        let fetched =
            with_stream(context, &now[0], context.k.source.format, Filter::All, buffers.k, &mut |keys| {
                routines.gemv_qk(keys, rows, buffers.q, scores, &mut ahead);
            });
        context.multiplied(Loop::Qk, context.k.source, [rows, count, fetched]);

        let index = TileIndex { context, queries, tile: &tile, layout: ScoreLayout::KeysInLanes };
        if !index.is_plain() || count < DECODE_TILE {
            index.apply_ops(scores, None);
            index.apply_mask(scores, buffers.by_query, buffers.by_key);
        }
        routines.exponentiate_rows(scores, count, &mut softmax, &mut rescale);
        index.apply_dropout(scores);
        context.exponentiated(rows * count, &tile);

        let fetched =
            with_stream(context, &now[1], context.v.source.format, filter, buffers.v, &mut |values| {
                routines.gemv_pv(values, scores, &rescale[..rows], result.weighted, &mut ahead);
            });
        context.multiplied(Loop::Pv, context.v.source, [rows, count, fetched]);
        std::mem::swap(&mut now, &mut next);
    }
    result.record(0, rows, &softmax);
}

/// Uses rows where they lie if they are dense, whole vectors, and else a padded copy. Returns how many
/// it used where they lie.
fn with_stream<T: Real>(
    context: &Context<'_, T>,
    rows: &Rows<'_>,
    format: Format,
    filter: Filter<T>,
    copy: &mut [T],
    use_it: &mut dyn FnMut(&Stream<'_, T>),
) -> usize {
    let (routines, count) = (context.routines, rows.starts().len());
    let width = context.padded(rows.numbers());
    let readable = (routines.converts_on_load || T::is(rows.dtype()))
        && filter == Filter::All
        && rows.is_dense()
        && width == rows.numbers();
    let (dtype, factor) = match if readable { format.streaming() } else { Streaming::Staged } {
        Streaming::InPlace => {
            use_it(&Stream { rows, factor: T::ONE });
            return count;
        }
        Streaming::Fp8AsF16 => {
            let factor = routines.fp8_to_f16(rows, copy);
            context.packed(count, width, width);
            (DType::F16, factor)
        }
        Streaming::Staged => {
            context.stage(rows, filter, copy, width);
            (T::DTYPE, T::ONE)
        }
    };
    use_it(&Stream { rows: Rows::new().run(&Plane::of(copy, dtype, count, width), 0, 0..count), factor });
    0
}
