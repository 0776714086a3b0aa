//! Attention for many rows, at the speed of the multipliers.
//!
//! Queries lie in the lanes, so a row's maximum and sum need no step across lanes, and keys and values
//! are broadcast an element at a time from where they lie.
//!
//! ```text
//! pack each strip of queries, transposed
//! for each tile of keys:
//!     for each strip that sees any of it:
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
use crate::micro::{Running, STRIP};
use crate::plan::{BLOCK_STRIPS, Kernel};
use crate::real::Real;
use crate::visibility::{KEY_TILE, Outlook, Queries, cut, hull};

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
    let Buffers { q, sums, k, v, scores, spare, paired, scales } = buffers;
    let mut strips = SmallVec::<[Strip<T>; BLOCK_STRIPS]>::new();
    let mut operands = Operands::new(context, kernel, queries, [q, k, v, paired, scales]);
    let mut seen = 0..0;
    for (index, queries) in queries.parts(routines.strip).enumerate() {
        let (width, outlook) = (routines.padded(queries.len()), context.scene.outlook(&queries));
        if let Some(keys) = outlook.narrow(&keys) {
            operands.pack_queries(index, &queries, width);
            context.packed(queries.len(), context.k.store.width, context.problem().q.dtype().size());
            seen = hull(&seen, &keys);
        }
        strips.push(Strip { queries, width, outlook, running: Running::EMPTY, started: false });
    }

    for keys in cut(seen, KEY_TILE) {
        if strips.iter().all(|strip| strip.outlook.tile(&keys).is_none()) {
            continue;
        }
        let mut loaded = operands.load(keys.clone(), values);
        for (index, strip) in strips.iter_mut().enumerate() {
            let Some(tile) = strip.outlook.tile(&keys) else { continue };
            let (width, length) = (strip.width, tile.keys.len() * strip.width);
            let shaping =
                Scores { context, queries: &strip.queries, tile: &tile, lying: Lying::QueriesInLanes(width) };
            // A line is left free before the scores, for a tile that starts at the second key of a pair.
            let tile_scores = &mut scores[width..][..length];
            let mut max_then_keep = [T::HIDDEN; STRIP];
            if shaping.are_plain() {
                loaded.score(index, &tile.keys, tile_scores, width, Some(&mut max_then_keep));
            } else {
                loaded.score(index, &tile.keys, tile_scores, width, None);
                shaping.cap(tile_scores);
                shaping.shape(tile_scores, spare);
                routines.column_max(tile_scores, width, &mut max_then_keep);
            }
            routines.exponentiate(tile_scores, width, &mut strip.running, &mut max_then_keep);
            shaping.drop_out(tile_scores);
            context.exponentiated(length, tile.dense);
            let keep = std::mem::replace(&mut strip.started, true).then_some(&max_then_keep);
            loaded.weigh(&tile.keys, scores, width, keep, &mut sums[index * routines.strip * stride..]);
        }
    }

    for (index, strip) in strips.iter().enumerate() {
        let (at, length) = (index * routines.strip * stride, strip.width * stride);
        let (sums, weighted) = (&mut sums[at..at + length], &mut result.weighted[at..at + length]);
        if strip.started {
            sums[context.v.store.width * strip.width..].fill(T::ZERO);
            routines.transpose(sums, stride, strip.width, weighted);
        } else {
            weighted.fill(T::ZERO);
        }
        result.record(index * routines.strip, strip.queries.len(), &strip.running);
    }
    context.wrote(queries.len(), 0);
}
