//! The forward and the derivative of each [`ScoreOp`], on a tile of scores.

use super::tile::TileIndex;
use crate::base::Real;
use crate::micro::{MAX_STRIP, Ramp};
use crate::spec::{ScoreOp, ScoreOps};

/// Whether its derivative needs the scores that it gave.
fn saves_result(op: ScoreOp<'_>) -> bool {
    match op {
        ScoreOp::Softcap(_) => true,
        ScoreOp::Alibi(_) => false,
    }
}

fn forward<T: Real>(op: ScoreOp<'_>, index: &TileIndex<'_, T>, scores: &mut [T]) {
    match op {
        ScoreOp::Softcap(cap) => index.context.routines.softcap(scores, T::of(cap)),
        ScoreOp::Alibi(slopes) => alibi(index, slopes, scores),
    }
}

/// Turns the gradient of its result into that of its input. A zero must stay zero, whatever `result` holds.
fn derivative<T: Real>(op: ScoreOp<'_>, index: &TileIndex<'_, T>, result: &[T], gradient: &mut [T]) {
    match op {
        ScoreOp::Softcap(cap) => index.context.routines.softcap_backward(gradient, result, T::of(cap)),
        ScoreOp::Alibi(_) => {}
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
    ops.iter().filter(|&op| saves_result(op)).count()
}

impl<T: Real> TileIndex<'_, T> {
    /// Applies the call's operations in order. For backward, `saved` has room for [`saved_tiles`].
    pub fn apply_ops(&self, scores: &mut [T], saved: Option<&mut [T]>) {
        let mut tiles = saved.map(|saved| saved.chunks_exact_mut(scores.len()));
        for op in self.context.spec.variant.score_ops.iter() {
            forward(op, self, scores);
            if let Some(tiles) = tiles.as_mut().filter(|_| saves_result(op)) {
                tiles.next().expect("room for each saved tile").copy_from_slice(scores);
            }
        }
    }

    /// Carries a gradient back through them, given what [`apply_ops`](Self::apply_ops) saved.
    pub fn differentiate_ops(&self, gradient: &mut [T], saved: &[T]) {
        let ops = &self.context.spec.variant.score_ops;
        let mut end = saved_tiles(ops) * gradient.len();
        for op in ops.iter().rev() {
            let start = end - usize::from(saves_result(op)) * gradient.len();
            derivative(op, self, &saved[start..end], gradient);
            end = start;
        }
    }
}
