//! Attention for a few rows, at the speed of memory.
//!
//! All heads that share keys are rows of one tile, so each key and value is read once, in its stored type.

use std::ops::Range;

use super::scores::{Lying, Scores};
use super::{Buffers, Context, Partial, Values};
use crate::DType;
use crate::micro::{DECODE_TILE, Lookahead, Running, STRIP, Stream};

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
    let factor = T::of(context.problem().score_factor(queries.first_head));
    routines.widen(
        queries.list(&context.q, &mut Rows::new()),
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
    let mut lists = [[Rows::new(), Rows::new()], [Rows::new(), Rows::new()]];
    let [mut now, mut next] = lists.each_mut();
    context.list(tiles.peek().map_or(0..0, |first| first.keys.clone()), now);

    while let Some(tile) = tiles.next() {
        let count = tile.keys.len();
        context.list(
            tiles.peek().map_or(context.after(&tile.keys, DECODE_TILE), |next| next.keys.clone()),
            next,
        );
        let mut ahead = Lookahead::new(next, rows * count * (context.k.store.width + context.v.store.width));

        let fetched = with_stream(context, &now[0], Values::AsStored, buffers.k, &mut |keys| {
            routines.dot_keys(keys, rows, buffers.q, scores, &mut ahead);
        });
        context.multiplied(Loop::Qk, context.k.store, [rows, count, fetched]);

        let shaping = Scores { context, queries, tile: &tile, lying: Lying::KeysInLanes };
        if !shaping.are_plain() || count < DECODE_TILE {
            shaping.cap(scores);
            shaping.shape(scores, &mut buffers.spare);
        }
        routines.exponentiate_rows(scores, count, &mut running, &mut keep);
        shaping.drop_out(scores);
        context.exponentiated(rows * count, tile.dense);

        let fetched = with_stream(context, &now[1], values, buffers.v, &mut |values| {
            routines.weigh_values(values, scores, &keep[..rows], result.weighted, &mut ahead);
        });
        context.multiplied(Loop::Pv, context.v.store, [rows, count, fetched]);
        std::mem::swap(&mut now, &mut next);
    }
    result.record(0, rows, &running);
}

/// Uses rows where they lie if they are dense, whole vectors, and else a padded copy. Returns how many
/// it used where they lie.
fn with_stream<T: Real>(
    context: &Context<'_, T>,
    rows: &Rows<'_>,
    values: Values,
    copy: &mut [T],
    use_it: &mut dyn FnMut(&Stream<'_, T>),
) -> usize {
    let (routines, count, is_fp8) = (context.routines, rows.starts().len(), rows.dtype().size() == 1);
    let width = routines.padded(rows.width());
    let readable = (routines.converts_on_load || T::is(rows.dtype()))
        && values == Values::AsStored
        && rows.is_dense()
        && width == rows.width();
    if readable && !is_fp8 {
        use_it(&Stream { rows, factor: T::ONE });
        return count;
    }
    // In a pass of its own, fp8 converts twice as many numbers a step as it would inside the products.
    let (dtype, factor) = if readable {
        let factor = routines.fp8_to_f16(rows, copy);
        context.packed(count, width, 1);
        (DType::F16, factor)
    } else {
        context.stage(rows, values, copy, width);
        (T::DTYPE, T::ONE)
    };
    use_it(&Stream { rows: Rows::new().run(&Plane::of(copy, dtype, count, width), 0, 0..count), factor });
    0
}
