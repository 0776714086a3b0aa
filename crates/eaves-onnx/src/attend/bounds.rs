//! One look at the inputs, to prove that a low score leaves a weight of exactly zero.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::call::Call;
use crate::Result;
use crate::array::Array;
use crate::lazy::Term;

/// `exp` of minus this is zero.
const UNDERFLOW: f64 = 200.0;
/// Beside a number this many times as large, a float is lost in rounding.
const ROUNDING: f64 = (1 << 26) as f64;
/// Scores below this are usual.
const USUAL_SCORE: f64 = 1e12;
const FLOATS_PER_TASK: usize = 1 << 16;

#[derive(Default)]
pub struct Verdict {
    /// Whether the low numbers swallow the scores that they are added to.
    pub scores_vanish: bool,
}

/// None unless every key with one of these terms has no weight beside a key without.
pub fn look(call: &Call<'_, '_>, low: &[Term]) -> Result<Option<Verdict>> {
    let constants = low.iter().map(|term| f64::from(term.constant.float()));
    if !constants.clone().all(|constant| constant < -2.0 * UNDERFLOW) {
        return Ok(None);
    }
    let depth = -constants.fold(f32::MIN.into(), f64::max);
    let scores_vanish = depth / ROUNDING > USUAL_SCORE;
    let largest_score = if scores_vanish { depth / ROUNDING } else { (depth - UNDERFLOW) / 2.0 };

    let (product, biases) = (call.product, &call.scores.biases);
    let share = largest_score / (1 + biases.len()) as f64;
    let largest = match product.inner_scale {
        Some(_) if product.scale.abs() < share => USUAL_SCORE,
        Some(_) => return Ok(None),
        None => (share / (product.scale.abs() * product.width as f64)).sqrt().min(USUAL_SCORE),
    };
    let main = [(&product.q, largest), (&product.k, largest), (call.v, f32::MAX.into())];
    let mut tasks = Vec::new();
    for (array, limit) in main.into_iter().chain(biases.iter().map(|bias| (bias, share))) {
        tasks.extend(parts(array)?.into_iter().map(|part| (part, limit as f32)));
    }
    let (holds, floats) = (AtomicBool::new(true), tasks.iter().map(|(part, _)| part.len()).sum::<usize>());
    let workers = call.threads.threads().min(floats / FLOATS_PER_TASK).max(1);
    call.threads.run(workers, &|worker| {
        let own = &tasks[worker * tasks.len() / workers..(worker + 1) * tasks.len() / workers];
        if !own.iter().all(|&(part, limit)| is_within(part, limit)) {
            holds.store(false, Relaxed);
        }
    });
    Ok(holds.into_inner().then_some(Verdict { scores_vanish }))
}

/// Runs of floats that cover the array, and nothing else: it may be a corner of a large buffer.
fn parts<'v>(array: &'v Array<'_>) -> Result<Vec<&'v [f32]>> {
    let (floats, (starts, run)) = (array.floats()?, array.layout.runs());
    let runs = (0..starts.count()).map(|index| &floats[starts.at(index)..][..run]);
    Ok(runs.flat_map(|run| run.chunks(FLOATS_PER_TASK)).collect())
}

/// False for NaN. It has no early exit, so that it is vectorised.
fn is_within(floats: &[f32], limit: f32) -> bool {
    floats.iter().fold(true, |all, x| all & (x.abs() <= limit))
}
