//! The backward call, for autograd.

use eaves::probe::Profile;
use eaves::{Gradients, Options, Saved};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::Array;
use crate::flex::Flex;
use crate::forward::{inputs, keys, work};
use crate::settings::Settings;
use crate::{Object, host};

/// Writes the gradients of q, k, v and the bias into those of `targets` that are not `None`, and returns
/// the sinks' gradient, which is empty unless wanted. `saved` is q, k, v, out and stats.
#[pyfunction]
pub fn backward<'py>(
    saved: [Object<'py>; 5],
    d_out: &Object<'py>,
    d_lse: Option<Object<'py>>,
    options: &Bound<'py, PyDict>,
    targets: [Option<Object<'py>>; 4],
    want_sinks: bool,
) -> PyResult<Vec<f64>> {
    differentiate(saved, (d_out, d_lse), options, (targets, want_sinks), Extra::None)
}

/// The same for FlexAttention. `parameters` is a dense f64 array for the gradients of the captured tensors.
#[pyfunction]
pub fn flex_backward<'py>(
    saved: [Object<'py>; 5],
    d_out: &Object<'py>,
    d_lse: Option<Object<'py>>,
    options: &Bound<'py, PyDict>,
    targets: [Option<Object<'py>>; 4],
    flex: Flex<'py>,
    parameters: Option<Object<'py>>,
) -> PyResult<()> {
    let mut parameters = parameters.map(|sums| Array::output("parameters", &sums)).transpose()?;
    let extra = Extra::Flex(&flex, parameters.as_mut().map(Array::zeroed_doubles).transpose()?);
    differentiate(saved, (d_out, d_lse), options, (targets, false), extra).map(drop)
}

pub enum Extra<'e, 'py> {
    None,
    Profile(&'e Profile),
    Flex(&'e Flex<'py>, Option<&'e mut [f64]>),
}

pub fn differentiate<'py>(
    saved: [Object<'py>; 5],
    (d_out, d_lse): (&Object<'py>, Option<Object<'py>>),
    options: &Bound<'py, PyDict>,
    (targets, want_sinks): ([Option<Object<'py>>; 4], bool),
    extra: Extra<'_, 'py>,
) -> PyResult<Vec<f64>> {
    let [q, k, v] = inputs(&saved[0], &saved[1], &saved[2])?;
    let (out, stats) = (Array::input("out", &saved[3])?, Array::input("stats", &saved[4])?);
    let d_out = Array::input("the gradient of out", d_out)?;
    let d_lse = d_lse.map(|d_lse| Array::input("the gradient of lse", &d_lse)).transpose()?;
    let settings = Settings::read(options)?;

    let views = [q.view()?, k.view()?, v.view()?, out.view()?, stats.view()?, d_out.view()?];
    let d_lse = d_lse.as_ref().map(Array::view).transpose()?;
    let mut saved = Saved::new(&views[0], &views[1], &views[2], &views[3], &views[4], &views[5]);
    if let Some(d_lse) = &d_lse {
        saved = saved.d_lse(d_lse);
    }

    let borrow =
        |target: &Option<_>| target.as_ref().map(|target| Array::output("a gradient", target)).transpose();
    let mut targets: Vec<_> = targets.iter().map(borrow).collect::<PyResult<_>>()?;
    let mut gradients = Gradients::new();
    for (target, set) in targets.iter_mut().zip([Gradients::q, Gradients::k, Gradients::v, Gradients::bias]) {
        if let Some(target) = target {
            gradients = set(gradients, target.view_mut()?);
        }
    }
    let mut d_sinks = Vec::new();
    if let Some(sinks) = settings.sinks.as_ref().filter(|_| want_sinks) {
        d_sinks.resize(sinks.values().len(), 0.0);
        gradients = gradients.sinks(&mut d_sinks);
    }

    let (mut profile, mut flex) = (None, None);
    match extra {
        Extra::None => {}
        Extra::Profile(timers) => profile = Some(timers),
        Extra::Flex(functions, parameters) => {
            (flex, gradients) =
                (Some(functions), parameters.into_iter().fold(gradients, Gradients::parameters));
        }
    }

    let work = work(&q, &out, keys(&k, &settings));
    settings.with_options(|forward| {
        let forward = profile.into_iter().fold(forward, Options::profile);
        Flex::lend(flex, forward, q.dtype(), |forward| {
            host::run(options.py(), forward, settings.threads, work, |forward| {
                eaves::backward(&saved, gradients, forward)
            })
        })
    })?;
    Ok(d_sinks)
}
