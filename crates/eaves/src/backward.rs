//! The backward call.

use std::sync::{Mutex, PoisonError};

use crate::copy::fill;
use crate::error::error;
use crate::exec::filled;
use crate::kernel::{Backward, Recorded, Sums};
use crate::micro::Routines;
use crate::micro::compiled::DOUBLE;
use crate::plan::{Rounds, Sharing};
use crate::problem::Problem;
use crate::real::Real;
use crate::tensor::{Layout, Tensor, TensorMut};
use crate::visibility::Visibility;
use crate::{Options, Result, View, ViewMut};

/// A forward call's inputs and results, and the gradients of those results.
#[derive(Clone, Debug)]
#[must_use]
pub struct Saved<'a> {
    pub(crate) q: &'a View<'a>,
    pub(crate) k: &'a View<'a>,
    pub(crate) v: &'a View<'a>,
    pub(crate) out: &'a View<'a>,
    pub(crate) stats: &'a View<'a>,
    pub(crate) d_out: &'a View<'a>,
    pub(crate) d_lse: Option<&'a View<'a>>,
}

impl<'a> Saved<'a> {
    /// `stats` comes from [`Outputs::stats`](crate::Outputs::stats), and `d_out` is shaped like `out`.
    pub fn new(
        q: &'a View<'a>,
        k: &'a View<'a>,
        v: &'a View<'a>,
        out: &'a View<'a>,
        stats: &'a View<'a>,
        d_out: &'a View<'a>,
    ) -> Self {
        Self { q, k, v, out, stats, d_out, d_lse: None }
    }

    /// The gradient of lse, where the loss depends on it.
    pub fn d_lse(self, d_lse: &'a View<'a>) -> Self {
        Self { d_lse: Some(d_lse), ..self }
    }
}

/// Where [`backward`] writes the gradients that are wanted. Each is shaped like its input, in any of f32,
/// bf16, f16 and f64, and is summed over whatever that input is broadcast or shared across.
#[derive(Debug, Default)]
#[must_use]
pub struct Gradients<'a> {
    /// Of q, k, v and the bias.
    pub(crate) arrays: [Option<ViewMut<'a>>; 4],
    pub(crate) sinks: Option<&'a mut [f64]>,
}

impl<'a> Gradients<'a> {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The gradient of q.
    pub fn q(self, gradient: ViewMut<'a>) -> Self {
        self.with(0, gradient)
    }

    /// The gradient of k.
    pub fn k(self, gradient: ViewMut<'a>) -> Self {
        self.with(1, gradient)
    }

    /// The gradient of v.
    pub fn v(self, gradient: ViewMut<'a>) -> Self {
        self.with(2, gradient)
    }

    /// The gradient of the bias.
    pub fn bias(self, gradient: ViewMut<'a>) -> Self {
        self.with(3, gradient)
    }

    /// The gradient of each head's sink.
    pub fn sinks(self, gradient: &'a mut [f64]) -> Self {
        Self { sinks: Some(gradient), ..self }
    }

    fn with(mut self, index: usize, gradient: ViewMut<'a>) -> Self {
        self.arrays[index] = Some(gradient);
        self
    }
}

/// The gradients of [`attention`](crate::attention), given the options of the forward call, its dropout
/// seed included. Scores are recomputed tile by tile, with f32 products, or f64 ones for f64 inputs.
///
/// # Errors
/// A bad argument is refused before anything is written. Paged and fp8 keys have no gradients.
pub fn backward(saved: &Saved<'_>, mut gradients: Gradients<'_>, options: &Options<'_>) -> Result<()> {
    let problem = Problem::new(saved.q, saved.k, saved.v, options)?;
    let recorded = problem.check_backward(saved, &gradients)?;
    if problem.is_double() {
        accumulate(DOUBLE, &problem, &recorded, &mut gradients)
    } else {
        accumulate(problem.tables.routines, &problem, &recorded, &mut gradients)
    }
}

/// Sums each gradient in place where its type and layout allow, and else in a buffer that is rounded once.
fn accumulate<T: Real>(
    routines: &'static Routines<T>,
    problem: &Problem<'_>,
    recorded: &Recorded<'_>,
    gradients: &mut Gradients<'_>,
) -> Result<()> {
    let mut buffers: [Vec<T>; 4] = Default::default();
    let mut staged: [Option<ViewMut<'_>>; 4] = Default::default();
    for ((gradient, buffer), staged) in gradients.arrays.iter_mut().zip(&mut buffers).zip(&mut staged) {
        let Some(gradient) = gradient else { continue };
        if T::is(gradient.dtype()) && Tensor::whole(gradient.view()).has_dense_rows() {
            fill(gradient, None, routines, problem.team)?;
        } else {
            *buffer = filled(gradient.shape().iter().product(), T::ZERO)?;
            *staged = Some(ViewMut::new(buffer, gradient.shape())?);
        }
    }
    let views = std::array::from_fn(|index| staged[index].as_ref().or(gradients.arrays[index].as_ref()));
    let sums =
        spread(problem, views.map(|view: Option<&ViewMut<'_>>| view.filter(|view| !view.view().is_empty())))?;
    let visibility = Visibility::new(problem)?;
    run(
        &Backward { routines, problem, visibility: &visibility, recorded, sums: &sums },
        gradients.sinks.as_deref_mut(),
    )?;
    drop(sums);
    for (gradient, staged) in gradients.arrays.iter_mut().zip(&staged) {
        if let (Some(gradient), Some(staged)) = (gradient, staged) {
            fill(gradient, Some(staged.view()), routines, problem.team)?;
        }
    }
    Ok(())
}

/// Broadcasts each gradient as its input is.
fn spread<'a>(problem: &Problem<'a>, [q, k, v, bias]: [Option<&'a ViewMut<'_>>; 4]) -> Result<Sums<'a>> {
    let like = |view: Option<&'a ViewMut<'_>>, layout: Layout<'a>, heads, rows| {
        let broadcast = |view: &'a ViewMut<'_>| {
            let last = layout.order(heads, rows, view.shape().last().copied().unwrap_or(1));
            let tensor = Tensor::new(view.view(), &problem.batch, last, layout, true);
            tensor
                .map(|tensor| TensorMut::new(view, tensor))
                .ok_or_else(|| error!(Value, "a gradient does not fit its input"))
        };
        view.map(broadcast).transpose()
    };
    Ok(Sums {
        q: like(q, problem.query_layout(), problem.heads(), problem.q.rows())?,
        k: like(k, problem.key_layout(), problem.k.heads, problem.keys)?,
        v: like(v, problem.key_layout(), problem.v.heads, problem.keys)?,
        bias: like(bias, Layout::Batched, problem.heads(), problem.q.rows())?,
    })
}

fn run<T: Real>(backward: &Backward<'_, T>, sinks: Option<&mut [f64]>) -> Result<()> {
    let (problem, sums) = (backward.problem, backward.sums);
    let wanted =
        || [&sums.q, &sums.k, &sums.v, &sums.bias].into_iter().flatten().map(|sum| sum.layout().distinct());
    let sharing = Sharing {
        items: wanted().any(|sum| sum.items() < problem.items()),
        groups: wanted().any(|sum| sum.heads() < problem.groups()),
    };
    let rounds = Rounds { problem, sharing };
    let mut team = problem.team.sized_for(rounds.work());
    // A bias that is the same for all queries and all keys is shared by every block of a round.
    if sums
        .bias
        .as_ref()
        .is_some_and(|bias| bias.layout().width() == 1 && bias.layout().distinct().rows() == 1)
    {
        team.threads = 1;
    }
    team.in_turn(if wanted().next().is_some() { rounds.count() } else { 0 }, &|round| {
        let blocks = rounds.blocks(round)?;
        // SAFETY: these are the blocks of one round, and `for_each` runs each once.
        team.for_each(blocks.len(), &|index, scratch| unsafe { backward.run(&blocks[index], scratch) })
    })?;
    if let (Some(gradients), Some(sinks)) = (sinks, problem.options.sinks) {
        let gradients = Mutex::new(gradients);
        team.for_each(sinks.len(), &|head, scratch| {
            let gradient = backward.sink_gradient(head, sinks[head], scratch)?;
            gradients.lock().unwrap_or_else(PoisonError::into_inner)[head] = gradient;
            Ok(())
        })?;
    }
    Ok(())
}
