//! The forward call.

use super::Options;
use super::call::{Call, Planned};
use crate::base::{Real, Result, View, ViewMut};
use crate::exec::Tasks;
use crate::isa::{Isa, with_isa};
use crate::kernel::{Forward, Targets};
use crate::spec::check_per_row_type;

/// Where [`attention`] writes. A [`ViewMut`] converts into one that takes just the main output.
///
/// ```
/// use eaves::{Options, Outputs, View, ViewMut};
///
/// let (q, kv) = (View::new(&[0.0_f32], &[1, 1])?, View::new(&[0.0_f32; 4], &[4, 1])?);
/// let (mut out, mut lse) = ([0.0_f32], [0.0_f32]);
/// let outputs = Outputs::new(ViewMut::new(&mut out, &[1, 1])?).lse(ViewMut::new(&mut lse, &[1])?);
/// eaves::attention(&q, &kv, &kv, outputs, &Options::new())?;
/// assert!((lse[0] - 4.0_f32.ln()).abs() < 1e-6);
/// # Ok::<(), eaves::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Outputs<'a> {
    pub(super) out: ViewMut<'a>,
    pub(super) lse: Option<ViewMut<'a>>,
    pub(super) stats: Option<ViewMut<'a>>,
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
    /// maximum and sum are kept apart, because a very low bias would swallow the sum in an lse. A score of NaN or
    /// +inf makes both NaN.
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
    let spec = Call::new(q, k, v, options)?.spec;
    Ok(spec.shape_per_query(Some(spec.v.width)).to_vec())
}

/// Computes `softmax(q k' * scale) v` without ever holding the scores.
///
/// `q` is `[..., H, L, E]`, `k` is `[..., Hk, S, E]` and `v` is `[..., Hv, S, Ev]`. The leading axes
/// broadcast, and `Hk` and `Hv` divide `H`: query head `h` uses key head `h / (H / Hk)`. A row that sees
/// no key gives zeros, and a hidden key has no effect even if it holds NaN.
///
/// # Errors
/// A bad argument is refused before anything is written.
///
/// ```
/// use eaves::{Options, View, ViewMut};
///
/// // Two query heads share one key head. Each query points at one key, and so takes its value.
/// let q = View::new(&[99.0_f32, 0.0, 0.0, 99.0], &[2, 1, 2])?;
/// let k = View::new(&[1.0_f32, 0.0, 0.0, 1.0], &[1, 2, 2])?;
/// let v = View::new(&[10.0_f32, 20.0], &[1, 2, 1])?;
/// let shape = eaves::output_shape(&q, &k, &v, &Options::new())?;
/// let mut out = vec![0.0_f32; shape.iter().product()];
/// eaves::attention(&q, &k, &v, ViewMut::new(&mut out, &shape)?, &Options::new())?;
/// assert_eq!(out, [10.0, 20.0]);
/// # Ok::<(), eaves::Error>(())
/// ```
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
    // `?` would copy the call, which is large.
    match Call::new(q, k, v, options) {
        Ok(ref call) => call.attend(outputs, None),
        Err(error) => Err(error),
    }
}

impl<'a> Call<'a> {
    /// Plans the call, unless that has been done, and runs it.
    pub fn attend(&self, outputs: &'a Outputs<'_>, plan: Option<&Planned>) -> Result<()> {
        let per_row = |name, view: &'a Option<ViewMut<'_>>, width| {
            let check = |view: &'a ViewMut<'_>| {
                check_per_row_type(name, view.dtype(), self.spec.is_double())?;
                self.per_query_mut(name, view, width)
            };
            view.as_ref().map(check).transpose()
        };
        let targets = Targets {
            out: self.per_query_mut("out", &outputs.out, Some(self.spec.v.width))?,
            lse: per_row("lse", &outputs.lse, None)?,
            stats: per_row("stats", &outputs.stats, Some(2))?,
        };
        let written =
            [("out", Some(&outputs.out)), ("lse", outputs.lse.as_ref()), ("stats", outputs.stats.as_ref())];
        let written = written.map(|(name, view)| Some((name, view?.view())));
        self.check_apart(&written)?;
        if written.iter().flatten().all(|(_, view)| view.is_empty()) {
            return Ok(());
        }

        if let Some(plan) = plan.filter(|plan| plan.liberties == self.liberties()) {
            return with_isa!(self.isa, |isa| self.run(isa, plan, &targets));
        }
        // `?` would copy the plan.
        match self.plan(true) {
            Ok(ref plan) => with_isa!(self.isa, |isa| self.run(isa, plan, &targets)),
            Err(error) => Err(error),
        }
    }

    fn run<T: Real>(&self, isa: &'static Isa<T>, plan: &Planned, targets: &Targets<'_>) -> Result<()> {
        let (inputs, schedule) = (self.inputs(&plan.summaries, &plan.gathered), &plan.schedule);
        let forward = Forward::new(isa, inputs, schedule, targets, self.options.profile)?;
        self.team.sized_for(schedule.work).run(Tasks::Runs(&schedule.runs), &move |index, scratch| {
            // SAFETY: `run` runs each index once.
            unsafe { forward.run(index, scratch) }
        })
    }
}
