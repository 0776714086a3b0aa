//! Attention for many rows, at the speed of the multipliers.
//!
//! Queries lie in the lanes, so a row's maximum and sum need no step across lanes, and keys and values
//! are broadcast an element at a time from where they lie.
//!
//! ```text
//! for each tile of keys:
//!     for each strip of queries that sees any of it:
//!         on its first tile, pack it transposed
//!         scores[key][query] = K Q
//!         weights, keep      = one step of the online softmax
//!         sums[width][query] = sums * keep + V' weights
//! transpose the sums
//! ```

use std::ops::Range;

use smallvec::SmallVec;

use super::operands::Operands;
use super::scores::{Lying, Scores};
use super::{Buffers, Context, Partial, Values};
use crate::micro::{Lookahead, Running, STRIP};
use crate::plan::{BLOCK_STRIPS, Kernel};
use crate::real::Real;
use crate::tensor::{Plane, Rows};
use crate::visibility::{KEY_TILE, Outlook, Queries, Tile, cut, hull, overlap};

struct Strip<T> {
    queries: Queries,
    /// Its rows in whole vectors.
    width: usize,
    outlook: Outlook,
    running: Running<T>,
    /// Whether any tile has been summed.
    started: bool,
}

/// Attends to one chunk of keys.
pub(super) fn attend<T: Real>(
    context: &Context<'_, T>,
    queries: &Queries,
    keys: Range<usize>,
    (kernel, values): (Kernel, Values),
    buffers: &mut Buffers<'_, T>,
    result: &mut Partial<'_, T>,
) {
    let (routines, stride) = (context.routines, result.stride);
    let Buffers { q, sums, k, v, scores, spare, work, scales } = buffers;
    let mut strips = SmallVec::<[Strip<T>; BLOCK_STRIPS]>::new();
    let mut operands = Operands::new(context, kernel, queries, [q, k, v, work, scales]);
    let mut seen = 0..0;
    for queries in queries.strips(context.strip, routines.lanes) {
        let (width, outlook) = (routines.padded(queries.len()), context.scene.outlook(&queries));
        seen = hull(&seen, &overlap(&keys, &outlook.keys));
        strips.push(Strip { queries, width, outlook, running: Running::EMPTY, started: false });
    }

    let (mut next_tile, mut first_uses) = ([Rows::new(), Rows::new()], [Rows::new(), Rows::new()]);
    // The products' multiply-adds for each key and query: paired ones do two at once.
    let [per_score, per_weight] =
        [context.k, context.v].map(|side| side.store.width >> usize::from(kernel != Kernel::Prefill));

    for keys in cut(seen, KEY_TILE) {
        let users = strips.iter().filter(|strip| strip.outlook.tile(&keys).is_some()).count();
        if users == 0 {
            continue;
        }
        context.list(context.after(&keys, KEY_TILE), &mut next_tile);
        let per_pair = per_weight + if users == 1 { per_score } else { 0 };
        let for_next_tile =
            &mut Lookahead::new(&next_tile, queries.len().min(users * context.strip) * keys.len() * per_pair);
        operands.load(keys.clone(), values);
        for index in 0..strips.len() {
            let [strip, later @ ..] = &mut strips[index..] else { break };
            let Some(tile) = strip.outlook.tile(&keys) else { continue };
            let (width, length) = (strip.width, tile.keys.len() * strip.width);
            if !strip.started {
                operands.pack_queries(&strip.queries, width);
            }
            let shaping =
                Scores { context, queries: &strip.queries, tile: &tile, lying: Lying::QueriesInLanes(width) };

            // A line is left free before the scores, for a tile that starts at the second key of a pair.
            let tile_scores = &mut scores[width..][..length];
            let (mut max_then_keep, are_plain) = ([T::HIDDEN; STRIP], shaping.are_plain());
            let max = are_plain.then_some(&mut max_then_keep);
            match list_first_uses(context, strip, later.first(), &tile, &mut first_uses) {
                [] => operands.score(&strip.queries, &tile.keys, tile_scores, width, max, for_next_tile),
                lists => operands.score(
                    &strip.queries,
                    &tile.keys,
                    tile_scores,
                    width,
                    max,
                    &mut Lookahead::new(lists, length * per_score),
                ),
            }
            if !are_plain {
                shaping.cap(tile_scores);
                shaping.shape(tile_scores, spare);
                routines.column_max(tile_scores, width, &mut max_then_keep);
            }
            routines.exponentiate(tile_scores, width, &mut strip.running, &mut max_then_keep);
            shaping.drop_out(tile_scores);
            context.exponentiated(length, tile.dense);
            let keep = std::mem::replace(&mut strip.started, true).then_some(&max_then_keep);
            operands.weigh(
                &tile.keys,
                scores,
                width,
                keep,
                &mut sums[(strip.queries.rows.start - queries.rows.start) * stride..],
                for_next_tile,
            );
        }
    }

    for strip in &strips {
        let first = strip.queries.rows.start - queries.rows.start;
        let (at, length) = (first * stride, strip.width * stride);
        let (sums, weighted) = (&mut sums[at..at + length], &mut result.weighted[at..at + length]);
        if strip.started {
            sums[context.v.store.width * strip.width..].fill(T::ZERO);
            routines.transpose(sums, stride, strip.width, weighted);
        } else {
            weighted.fill(T::ZERO);
        }
        result.record(first, strip.queries.len(), &strip.running);
    }
    context.wrote(queries.len(), 0);
}

/// Lists rows that are about to be used for the first time, if there are any: this tile's mask and bias, the
/// next strip's queries, and after the last tile the output.
#[inline]
fn list_first_uses<'a, 'l, T: Real>(
    context: &Context<'a, T>,
    strip: &Strip<T>,
    next: Option<&Strip<T>>,
    tile: &Tile,
    lists: &'l mut [Rows<'a>; 2],
) -> &'l [Rows<'a>] {
    let Some(out) = &context.out else { return &[] };
    let mut used = 0;
    let mut add = |plane: &Plane<'a>, strip: &Strip<T>| {
        if let Some(list) = lists.get_mut(used) {
            strip.queries.list(plane, list);
            used += 1;
        }
    };
    context.scene.terms(tile).for_each(|terms| add(&terms, strip));
    if let Some(next) = next.filter(|next| !next.started && next.outlook.narrow(&tile.keys).is_some()) {
        add(&context.q, next);
    }
    if tile.keys.end == strip.outlook.keys.end {
        add(out, strip);
    }
    &lists[..used]
}
