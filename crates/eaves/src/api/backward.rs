//! The backward call.

use std::sync::{Mutex, PoisonError};

use super::call::{Call, Summaries};
use super::copy::fill;
use super::{Gradients, Options, Outputs, Saved};
use crate::base::{
    OrderedSum, Real, Result, SparseSum, Tensor, TensorMut, View, ViewMut, check_apart, ensure, error,
};
use crate::exec::Team;
use crate::isa::{Isa, with_isa};
use crate::kernel::{Backward, GradientBuffers, SavedTensors};
use crate::plan::{Method, Rounds, Sharing, Stages};
use crate::spec::{Compute, check_like, check_per_row_type};

/// The gradients of [`attention`](crate::attention), given the options of the forward call, its dropout
/// seed included. Scores are recomputed tile by tile, and the gradients take f32 products, or f64 ones for f64 inputs.
/// After a prefill with bf16 products, where q, k, v and `d_out` are all bf16, they take those too.
///
/// # Errors
/// A bad argument is refused before anything is written. Paged, fp8 and quantised keys have no gradients.
///
/// ```
/// use eaves::{Gradients, Options, Outputs, Saved, View, ViewMut};
///
/// let q = View::new(&[0.0_f32], &[1, 1])?;
/// let (k, v) = (View::new(&[0.0_f32, 1.0], &[2, 1])?, View::new(&[2.0_f32, 6.0], &[2, 1])?);
/// let (mut out, mut stats, options) = ([0.0_f32], [0.0_f32; 2], Options::new());
/// let outputs = Outputs::new(ViewMut::new(&mut out, &[1, 1])?).stats(ViewMut::new(&mut stats, &[1, 2])?);
/// eaves::attention(&q, &k, &v, outputs, &options)?;
///
/// let (out, stats) = (View::new(&out, &[1, 1])?, View::new(&stats, &[1, 2])?);
/// let (d_out, mut d_q, mut d_v) = (View::new(&[1.0_f32], &[1, 1])?, [0.0_f32], [0.0_f32; 2]);
/// let gradients = Gradients::new().q(ViewMut::new(&mut d_q, &[1, 1])?).v(ViewMut::new(&mut d_v, &[2, 1])?);
/// eaves::backward(&Saved::new(&q, &k, &v, &out, &stats, &d_out), gradients, &options)?;
/// assert_eq!((d_q, d_v), ([1.0], [0.5, 0.5]));
/// # Ok::<(), eaves::Error>(())
/// ```
pub fn backward(saved: &Saved<'_>, mut gradients: Gradients<'_>, options: &Options<'_>) -> Result<()> {
    // `?` would copy the call, which is large.
    match Call::new(saved.q, saved.k, saved.v, options) {
        Ok(ref call) => call.backward(saved, &mut gradients, None),
        Err(error) => Err(error),
    }
}

impl<'a> Call<'a> {
    /// Reads the mask, unless that has been done, and runs the rounds.
    pub fn backward(
        &self,
        saved: &Saved<'a>,
        gradients: &mut Gradients<'_>,
        summaries: Option<&Summaries>,
    ) -> Result<()> {
        let tensors = self.check_backward(saved, gradients)?;
        let own_summaries;
        let summaries = match summaries {
            Some(summaries) => summaries,
            None => {
                own_summaries = self
                    .hide_low_bias(self.summarise()?, &[Some(saved.out), Some(saved.d_out), saved.d_lse])?;
                &own_summaries
            }
        };
        if Method::may_round_scores(&self.spec, &self.geometry) {
            return self.backward_in_floats(saved, gradients, summaries);
        }
        with_isa!(self.isa, |isa| self.accumulate(isa, summaries, &tensors, gradients))
    }

    /// Results of products that rounded q or k do not fit the exact scores, so the forward call is repeated in f32.
    #[inline(never)]
    fn backward_in_floats(
        &self,
        saved: &Saved<'_>,
        gradients: &mut Gradients<'_>,
        summaries: &Summaries,
    ) -> Result<()> {
        let options = self.options.clone().compute(Compute::F32);
        let call = Call::new(saved.q, saved.k, saved.v, &options);
        let call = call.as_ref().map_err(Clone::clone)?;
        let shapes = [saved.out.shape(), saved.stats.shape()];
        let [out, stats] = shapes.map(|shape| self.team.filled(shape.iter().product(), 0_f32));
        let (mut out, mut stats) = (out?, stats?);
        let outputs =
            Outputs::new(ViewMut::new(&mut out, shapes[0])?).stats(ViewMut::new(&mut stats, shapes[1])?);
        call.attend(&outputs, None)?;
        drop(outputs);
        let (out, stats) = (View::new(&out, shapes[0])?, View::new(&stats, shapes[1])?);
        call.backward(&Saved { out: &out, stats: &stats, ..*saved }, gradients, Some(summaries))
    }

    #[inline(never)]
    fn check_backward(&self, saved: &Saved<'a>, gradients: &Gradients<'_>) -> Result<SavedTensors<'a>> {
        let spec = &self.spec;
        ensure!(
            self.options.page_table.is_none(),
            Value,
            "paged keys have no gradients; pass k and v without page_table"
        );
        let [k, v] = self.formats;
        for (name, format) in [(if k == v { "k and v are" } else { "k is" }, k), ("v is", v)] {
            ensure!(
                format.has_gradients(),
                Type,
                "{name} {}, which has no gradients; use bf16, f16 or f32",
                format.dtype()
            );
        }
        check_per_row_type("stats", saved.stats.dtype(), spec.is_double())?;
        let tensors = SavedTensors {
            out: self.per_query("out", saved.out, Some(spec.v.width))?,
            stats: self.per_query("stats", saved.stats, Some(2))?,
            d_out: self.per_query("d_out", saved.d_out, Some(spec.v.width))?,
            d_lse: saved.d_lse.map(|d_lse| self.per_query("d_lse", d_lse, None)).transpose()?,
        };

        let inputs = [Some(saved.q), Some(saved.k), Some(saved.v), self.options.bias];
        let mut written = [None; 4];
        for (((name, gradient), input), written) in
            Gradients::NAMES.into_iter().zip(&gradients.arrays).zip(inputs).zip(&mut written)
        {
            let Some(gradient) = gradient else { continue };
            let input = input.ok_or_else(|| error!(Value, "{name} is wanted, but there is no bias"))?;
            check_like(name, gradient.view().form(), input.shape())?;
            *written = Some((name, gradient.view()));
        }
        if let Some(gradient) = &gradients.sinks {
            let sinks = spec.variant.sinks.map_or(0, <[_]>::len);
            ensure!(
                gradient.len() == sinks,
                Value,
                "the gradient of sinks has {} values, but there are {sinks} sinks",
                gradient.len()
            );
        }
        self.check_apart(&written)?;
        let d_lse = saved.d_lse.map(|d_lse| ("d_lse", d_lse));
        check_apart(
            &written,
            &[Some(("out", saved.out)), Some(("stats", saved.stats)), Some(("d_out", saved.d_out)), d_lse],
        )?;
        Ok(tensors)
    }

    /// Sums each gradient in place where its type and layout allow, and else in a buffer that is rounded once.
    #[inline(never)]
    fn accumulate<T: Real>(
        &self,
        isa: &'static Isa<T>,
        summaries: &Summaries,
        saved: &SavedTensors<'_>,
        gradients: &mut Gradients<'_>,
    ) -> Result<()> {
        let mut buffers: [Vec<T>; 4] = Default::default();
        let mut staged: [Option<ViewMut<'_>>; 4] = Default::default();
        for ((gradient, buffer), staged) in gradients.arrays.iter_mut().zip(&mut buffers).zip(&mut staged) {
            let Some(gradient) = gradient else { continue };
            if T::is(gradient.dtype()) && Tensor::whole(gradient.view()).has_dense_rows() {
                fill(gradient, None, isa, self.team)?;
            } else {
                *buffer = self.team.filled(gradient.shape().iter().product(), T::ZERO)?;
                *staged = Some(ViewMut::new(buffer, gradient.shape())?);
            }
        }
        let views = std::array::from_fn(|index| staged[index].as_ref().or(gradients.arrays[index].as_ref()));
        let (by_blocks, row_bias) = GradientBuffers::new(&self.spec, views);
        let backward = Backward {
            isa,
            geometry: &self.geometry,
            inputs: self.inputs(summaries, &[]),
            saved,
            gradients: &by_blocks,
            profile: self.options.profile,
        };
        let team = self.run_rounds(&backward, gradients.parameters.as_deref_mut())?;
        self.sum_rows(&backward, team, row_bias.as_ref(), gradients.sinks.as_deref_mut())?;
        drop((by_blocks, row_bias));
        for (gradient, staged) in gradients.arrays.iter_mut().zip(&staged) {
            if let (Some(gradient), Some(staged)) = (gradient, staged) {
                fill(gradient, Some(staged.view()), isa, self.team)?;
            }
        }
        Ok(())
    }

    /// Returns the threads that were worth waking.
    fn run_rounds<T: Real>(
        &self,
        backward: &Backward<'_, T>,
        parameters: Option<&mut [f64]>,
    ) -> Result<Team<'a>> {
        let (spec, wanted) = (&self.spec, || backward.gradients.layouts());
        let rounds = Rounds {
            mask: backward.inputs.mask,
            geometry: &self.geometry,
            sharing: Sharing::of(spec, wanted()),
            threads: None,
        };
        let team = self.team.sized_for(rounds.work());
        // The parameters' terms are summed block by block, so their blocks must not follow the threads.
        let rounds = Rounds { threads: parameters.is_none().then_some(team.threads), ..rounds }.plan()?;
        let count = parameters.as_ref().map(|sums| sums.len());
        let sums = Mutex::new(OrderedSum::new(parameters.unwrap_or_default()));
        let sums = || sums.lock().unwrap_or_else(PoisonError::into_inner);
        if wanted().next().is_none() && count.is_none() {
            return Ok(team);
        }
        let mut stages = Stages::new(&rounds, team.threads)?;
        team.repeat(&mut || {
            let stage = stages.next_stage()?;
            sums().restart(count.map_or(0, |_| stage.blocks.len()))?;
            team.at_most(stage.width).run(stage.tasks(), &|index, scratch| {
                let mut own = SparseSum::new(count)?;
                // SAFETY: the stage was planned for these gradients, and `run` runs each block once, after those that it names.
                unsafe { backward.run(&stage.blocks[index], &mut own, scratch) }?;
                if own.is_wanted() { own.into_terms().map(|terms| sums().add(index, terms)) } else { Ok(()) }
            })?;
            Ok(!stages.is_finished())
        })?;
        Ok(team)
    }

    /// The gradients that need no scores.
    #[inline(never)]
    fn sum_rows<T: Real>(
        &self,
        backward: &Backward<'_, T>,
        team: Team<'_>,
        row_bias: Option<&TensorMut<'_>>,
        sinks: Option<&mut [f64]>,
    ) -> Result<()> {
        let spec = &self.spec;
        if let Some(gradient) = row_bias {
            let distinct = gradient.layout().distinct();
            let is_shared = distinct.items() < spec.items || distinct.heads() < spec.heads;
            let team = if is_shared { team.at_most(1) } else { team };
            team.for_each(spec.busy_items() * spec.heads, &|index, scratch| {
                // SAFETY: each head of each item has elements of its own, or else one thread runs these in turn.
                unsafe {
                    backward.add_row_bias_gradient(
                        gradient,
                        (index / spec.heads, index % spec.heads),
                        scratch,
                    )
                }
            })?;
        }
        if let Some(gradients) = sinks {
            let (heads, gradients) = (gradients.len(), Mutex::new(gradients));
            team.for_each(heads, &|head, scratch| {
                let gradient = backward.sink_gradient(head, scratch)?;
                gradients.lock().unwrap_or_else(PoisonError::into_inner)[head] = gradient;
                Ok(())
            })?;
        }
        Ok(())
    }
}
