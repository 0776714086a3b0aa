//! Attention for a few rows, at the speed of memory.
//!
//! All heads that share keys are rows of one tile, so each key and value is read once, in its stored type.

use std::ops::Range;

use super::scores::{Lying, Scores};
use super::{Buffers, Context, Partial, Values};
use crate::micro::{DECODE_TILE, Running, STRIP, Stream};
use crate::problem::Sequence;
use crate::profile::Loop;
use crate::real::Real;
use crate::tensor::{Plane, Rows};
use crate::visibility::{Queries, cut, overlap};

/// Attends to one chunk of keys.
pub(super) fn attend<T: Real>(
    context: &Context<'_, T>,
    queries: &Queries,
    keys: Range<usize>,
    values: Values,
    buffers: &mut Buffers<'_, T>,
    result: &mut Partial<'_, T>,
) {
    let (routines, rows) = (context.routines, queries.len());
    let (mut key_rows, mut value_rows) = (Rows::new(), Rows::new());
    let factor = T::of(context.problem().score_factor(queries.first_head));
    routines.widen(
        Rows::new().pick(&context.q, queries.iter()),
        factor,
        buffers.q,
        routines.padded(context.k.store.width),
    );
    context.packed(rows, context.k.store.width, context.problem().q.dtype().size());
    result.weighted[..rows * result.stride].fill(T::ZERO);
    let (mut running, mut keep) = (Running::EMPTY, [T::ZERO; STRIP]);
    let scores = &mut buffers.scores[..rows * DECODE_TILE];

    let outlook = context.scene.outlook(queries);
    let mut tiles =
        cut(overlap(&keys, &outlook.keys), DECODE_TILE).filter_map(|keys| outlook.tile(&keys)).peekable();
    if let Some(first) = tiles.peek() {
        context.k.list(first.keys.clone(), &mut key_rows);
    }
    while let Some(tile) = tiles.next() {
        context.v.list(tile.keys.clone(), &mut value_rows);
        let fetched = with_stream(
            context,
            &context.k,
            &key_rows,
            &value_rows,
            Values::AsStored,
            buffers.k,
            &mut |stream| {
                routines.dot_keys(stream, rows, buffers.q, scores);
            },
        );

        context.multiplied(Loop::Qk, context.k.store, [rows, tile.keys.len(), fetched]);

        let shaping = Scores { context, queries, tile: &tile, lying: Lying::KeysInLanes };
        shaping.cap(scores);
        shaping.shape(scores, &mut buffers.spare);
        routines.exponentiate_rows(scores, &mut running, &mut keep);
        shaping.drop_out(scores);
        context.exponentiated(rows * tile.keys.len(), tile.dense);

        // After the last tile come the next chunk's keys, which are worth prefetching too.
        let beyond = tile.keys.end..outlook.keys.end.min(tile.keys.end + DECODE_TILE);
        context.k.list(tiles.peek().map_or(beyond, |next| next.keys.clone()), &mut key_rows);
        let fetched =
            with_stream(context, &context.v, &value_rows, &key_rows, values, buffers.v, &mut |stream| {
                routines.weigh_values(stream, scores, &keep[..rows], result.weighted);
            });
        context.multiplied(Loop::Pv, context.v.store, [rows, tile.keys.len(), fetched]);
    }
    result.record(0, rows, &running);
}

/// Uses rows where they lie if they are dense, whole vectors, and else a padded copy. Returns how many
/// it used where they lie.
fn with_stream<T: Real>(
    context: &Context<'_, T>,
    source: &Sequence<'_>,
    rows: &Rows<'_>,
    next: &Rows<'_>,
    values: Values,
    copy: &mut [T],
    use_it: &mut dyn FnMut(&Stream<'_>),
) -> usize {
    let (width, count) = (context.routines.padded(source.store.width), rows.starts().len());
    let readable = context.routines.converts_on_load || T::is(rows.dtype());
    if values == Values::AsStored && readable && rows.is_dense() && width == source.store.width {
        use_it(&Stream { rows, next });
        return count;
    }
    context.stage(rows, values, copy, width);
    use_it(&Stream { rows: Rows::new().run(&Plane::of(copy, count, width), 0, 0..count), next });
    0
}
