//! The forward call.

use crate::kernel::{Forward, Targets};
use crate::micro::compiled::DOUBLE;
use crate::plan::Schedule;
use crate::problem::{Problem, check_per_row_type};
use crate::real::Real;
use crate::visibility::Visibility;
use crate::{Options, Result, View, ViewMut};

/// Where [`attention`] writes. A [`ViewMut`] converts into one that takes just the main output.
#[derive(Debug)]
#[must_use]
pub struct Outputs<'a> {
    out: ViewMut<'a>,
    lse: Option<ViewMut<'a>>,
    stats: Option<ViewMut<'a>>,
}

impl<'a> Outputs<'a> {
    /// `out` has the shape that [`output_shape`] gives, in f32, bf16, f16 or f64.
    pub fn new(out: ViewMut<'a>) -> Self {
        Self { out, lse: None, stats: None }
    }

    /// Also writes the natural log of each row's sum of exponentials. Its shape is `out`'s without the
    /// last axis, and its type f32, or f64 for f64 inputs.
    pub fn lse(self, lse: ViewMut<'a>) -> Self {
        Self { lse: Some(lse), ..self }
    }

    /// Also writes what [`backward`](crate::backward) needs: like [`lse`](Self::lse), with a last axis of 2. Each row's
    /// maximum and sum are kept apart, because a very low bias would swallow the sum in an lse.
    pub fn stats(self, stats: ViewMut<'a>) -> Self {
        Self { stats: Some(stats), ..self }
    }
}

impl<'a> From<ViewMut<'a>> for Outputs<'a> {
    fn from(out: ViewMut<'a>) -> Self {
        Self::new(out)
    }
}

/// Checks the arguments, and gives the shape of their output.
pub fn output_shape(q: &View<'_>, k: &View<'_>, v: &View<'_>, options: &Options<'_>) -> Result<Vec<usize>> {
    let problem = Problem::new(q, k, v, options)?;
    Ok(problem.shape_per_query(Some(problem.v.width)).to_vec())
}

/// Computes `softmax(q k' * scale) v` without ever holding the scores.
///
/// `q` is `[..., H, L, E]`, `k` is `[..., Hk, S, E]` and `v` is `[..., Hv, S, Ev]`. The leading axes
/// broadcast, and `Hk` and `Hv` divide `H`: query head `h` uses key head `h / (H / Hk)`. A row that sees
/// no key gives zeros, and a hidden key has no effect even if it holds NaN.
///
/// # Errors
/// A bad argument is refused before anything is written.
pub fn attention<'a>(
    q: &View<'_>,
    k: &View<'_>,
    v: &View<'_>,
    outputs: impl Into<Outputs<'a>>,
    options: &Options<'_>,
) -> Result<()> {
    attend(q, k, v, &outputs.into(), options)
}

fn attend(
    q: &View<'_>,
    k: &View<'_>,
    v: &View<'_>,
    outputs: &Outputs<'_>,
    options: &Options<'_>,
) -> Result<()> {
    solve(&Problem::new(q, k, v, options)?, outputs)
}

pub(crate) fn solve<'a>(problem: &'a Problem<'a>, outputs: &'a Outputs<'_>) -> Result<()> {
    let per_row = |name, view: &'a Option<ViewMut<'_>>, width| {
        let check = |view: &'a ViewMut<'_>| {
            check_per_row_type(name, view.view(), problem.is_double())?;
            problem.per_query_mut(name, view, width)
        };
        view.as_ref().map(check).transpose()
    };
    let targets = Targets {
        out: problem.per_query_mut("out", &outputs.out, Some(problem.v.width))?,
        lse: per_row("lse", &outputs.lse, None)?,
        stats: per_row("stats", &outputs.stats, Some(2))?,
    };
    let written =
        [("out", Some(&outputs.out)), ("lse", outputs.lse.as_ref()), ("stats", outputs.stats.as_ref())];
    let written = written.map(|(name, view)| Some((name, view?.view())));
    problem.check_outputs_apart(&written)?;
    if written.iter().flatten().all(|(_, view)| view.is_empty()) {
        return Ok(());
    }

    let (schedule, visibility) = (Schedule::interruptible(problem)?, Visibility::new(problem)?);
    execute(problem, &visibility, &schedule, &targets)?;
    schedule.team.in_turn(schedule.long_tasks.len(), &|index| {
        execute(problem, &visibility, &schedule.by_chunks(index)?, &targets)
    })
}

fn execute<'a>(
    problem: &Problem<'_>,
    visibility: &'a Visibility<'a>,
    schedule: &'a Schedule<'_>,
    targets: &'a Targets<'a>,
) -> Result<()> {
    let tables = problem.tables;
    if problem.is_double() {
        run(&Forward::new(DOUBLE, [None; 2], visibility, schedule, targets)?, schedule)
    } else {
        run(
            &Forward::new(tables.routines, [tables.bf16, tables.int16], visibility, schedule, targets)?,
            schedule,
        )
    }
}

fn run<T: Real>(forward: &Forward<'_, T>, schedule: &Schedule<'_>) -> Result<()> {
    // SAFETY: `for_each` runs each index once.
    schedule.team.for_each(schedule.tasks.len(), &|index, scratch| unsafe { forward.run(index, scratch) })
}
