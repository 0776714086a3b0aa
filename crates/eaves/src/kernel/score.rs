//! The forward and the derivative of each [`ScoreOp`], on a tile of scores.

use super::masking::{KeyBits, seen_among};
use super::tile::{ScoreLayout, TileIndex};
use crate::base::{Real, Reals, SparseSum};
use crate::micro::{MAX_STRIP, Ramp};
use crate::spec::{AnyScoreFunction, ScoreOp, ScoreOps, TileIndices};

/// Which scores an operation's derivative needs.
#[derive(PartialEq)]
enum Saves {
    Nothing,
    Input,
    Result,
}

fn saves(op: ScoreOp<'_>) -> Saves {
    match op {
        ScoreOp::Softcap(_) => Saves::Result,
        ScoreOp::Alibi(_) => Saves::Nothing,
        ScoreOp::Function(_) => Saves::Input,
    }
}

fn forward<T: Real>(op: ScoreOp<'_>, index: &TileIndex<'_, T>, scores: &mut [T]) {
    match op {
        ScoreOp::Softcap(cap) => index.context.routines.softcap(scores, T::of(cap)),
        ScoreOp::Alibi(slopes) => alibi(index, slopes, scores),
        ScoreOp::Function(function) => {
            for_function(index, &mut |tile| match (function, T::tagged(scores)) {
                (AnyScoreFunction::Single(function), Reals::Single(scores)) => function.apply(tile, scores),
                (AnyScoreFunction::Double(function), Reals::Double(scores)) => function.apply(tile, scores),
                _ => unreachable!("the spec checks the function's type"),
            });
            fill_spare_lanes(index, scores, T::HIDDEN);
        }
    }
}

/// Turns the gradient of its result into that of its input. A zero must stay zero, whatever was `saved`.
fn derivative<T: Real>(
    op: ScoreOp<'_>,
    index: &TileIndex<'_, T>,
    saved: &mut [T],
    (gradient, parameters): (&mut [T], &mut SparseSum),
) {
    match op {
        ScoreOp::Softcap(cap) => index.context.routines.softcap_backward(gradient, saved, T::of(cap)),
        ScoreOp::Alibi(_) => {}
        ScoreOp::Function(function) => {
            for_function(index, &mut |tile| match (function, T::tagged(saved), T::tagged(gradient)) {
                (AnyScoreFunction::Single(function), Reals::Single(saved), Reals::Single(gradient)) => {
                    function.differentiate(tile, saved, gradient, parameters);
                }
                (AnyScoreFunction::Double(function), Reals::Double(saved), Reals::Double(gradient)) => {
                    function.differentiate(tile, saved, gradient, parameters);
                }
                _ => unreachable!("the spec checks the function's type"),
            });
            fill_spare_lanes(index, gradient, T::ZERO);
        }
    }
}

fn for_function<T: Real>(index: &TileIndex<'_, T>, call: &mut dyn FnMut(&TileIndices<'_>)) {
    index.with_indices(&|row| seen_among(index.context, row, &index.tile.keys, KeyBits::MAX), call);
}

/// A paired product would multiply what a function left there by zero, and NaN would stay.
fn fill_spare_lanes<T: Real>(index: &TileIndex<'_, T>, tile: &mut [T], value: T) {
    if let ScoreLayout::QueriesInLanes(width) = index.layout
        && index.queries.len() < width
    {
        tile.chunks_mut(width).for_each(|line| line[index.queries.len()..].fill(value));
    }
}

fn alibi<T: Real>(index: &TileIndex<'_, T>, slopes: &[f64], scores: &mut [T]) {
    let (context, mut lane_slopes) = (index.context, [T::ZERO; MAX_STRIP]);
    let mut distance = Ramp { start: [T::ZERO; MAX_STRIP], step: T::of(index.key_step() as f64) };
    index.in_parts(scores, &mut |part, width, lanes| {
        for (lane, (head, query, key)) in lanes.enumerate() {
            lane_slopes[lane] = T::of(slopes[head]);
            distance.start[lane] = T::of((key as i64 - context.mask.band.offset - query as i64) as f64);
        }
        context.routines.alibi(part, width, &lane_slopes, &distance);
    });
}

/// How many tiles backward saves for these operations.
pub(super) fn saved_tiles(ops: &ScoreOps<'_>) -> usize {
    ops.iter().filter(|&op| saves(op) != Saves::Nothing).count()
}

impl<T: Real> TileIndex<'_, T> {
    /// Applies the call's operations in order. For backward, `saved` has room for [`saved_tiles`].
    pub fn apply_ops(&self, scores: &mut [T], saved: Option<&mut [T]>) {
        let mut tiles = saved.map(|saved| saved.chunks_exact_mut(scores.len()));
        let mut save = |is_needed: bool, scores: &[T]| {
            if let Some(tiles) = tiles.as_mut().filter(|_| is_needed) {
                tiles.next().expect("room for each saved tile").copy_from_slice(scores);
            }
        };
        for op in self.context.spec.variant.score_ops.iter() {
            save(saves(op) == Saves::Input, scores);
            forward(op, self, scores);
            save(saves(op) == Saves::Result, scores);
        }
    }

    /// Carries a gradient back through them, given what [`apply_ops`](Self::apply_ops) saved.
    pub fn differentiate_ops(&self, gradient: &mut [T], saved: &mut [T], parameters: &mut SparseSum) {
        let ops = &self.context.spec.variant.score_ops;
        let mut end = saved_tiles(ops) * gradient.len();
        for op in ops.iter().rev() {
            let start = end - usize::from(saves(op) != Saves::Nothing) * gradient.len();
            derivative(op, self, &mut saved[start..end], (gradient, parameters));
            end = start;
        }
    }
}
