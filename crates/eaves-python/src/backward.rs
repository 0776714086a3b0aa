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
    // What is large lies on the heap. torch's autograd is below this frame, and the stack may be small.
    let (arrays, settings) = (borrow_inputs(&saved, d_out, d_lse.as_ref())?, Settings::boxed(options)?);
    let views = arrays.iter().map(Array::view).collect::<PyResult<Vec<_>>>()?;
    let saved = Saved::new(&views[0], &views[1], &views[2], &views[3], &views[4], &views[5]);
    let saved = views.get(6).into_iter().fold(saved, Saved::d_lse);

    let (profile, flex, parameters) = match extra {
        Extra::None => (None, None, None),
        Extra::Profile(timers) => (Some(timers), None, None),
        Extra::Flex(functions, parameters) => (None, Some(functions), parameters),
    };
    let borrow =
        |target: &Option<_>| target.as_ref().map(|target| Array::output("a gradient", target)).transpose();
    let mut targets: Vec<_> = targets.iter().map(borrow).collect::<PyResult<_>>()?;
    let mut d_sinks =
        settings.sinks.as_ref().filter(|_| want_sinks).map(|sinks| vec![0.0; sinks.values().len()]);
    let gradients = gradients_in(&mut targets, d_sinks.as_deref_mut(), parameters)?;

    let (q, k, out) = (&arrays[0], &arrays[1], &arrays[3]);
    let work = work(q, out, keys(k, &settings));
    settings.with_options(|forward| {
        let forward = profile.into_iter().fold(forward, Options::profile);
        Flex::lend(flex, forward, q.dtype(), |forward| {
            host::run(options.py(), forward, settings.threads, work, |forward| {
                eaves::backward(&saved, *gradients, forward)
            })
        })
    })?;
    Ok(d_sinks.unwrap_or_default())
}

/// q, k, v, out, stats, the gradient of out, and that of lse if there is one.
#[inline(never)]
fn borrow_inputs<'py>(
    [q, k, v, out, stats]: &[Object<'py>; 5],
    d_out: &Object<'py>,
    d_lse: Option<&Object<'py>>,
) -> PyResult<Vec<Array<'py>>> {
    let others = [("out", out), ("stats", stats), ("the gradient of out", d_out)];
    let others = others.into_iter().chain(d_lse.map(|d_lse| ("the gradient of lse", d_lse)));
    inputs(q, k, v)?
        .into_iter()
        .map(Ok)
        .chain(others.map(|(name, array)| Array::input(name, array)))
        .collect()
}

#[inline(never)]
fn gradients_in<'a>(
    targets: &'a mut [Option<Array<'_>>],
    sinks: Option<&'a mut [f64]>,
    parameters: Option<&'a mut [f64]>,
) -> PyResult<Box<Gradients<'a>>> {
    let mut gradients = Gradients::new();
    for (target, set) in targets.iter_mut().zip([Gradients::q, Gradients::k, Gradients::v, Gradients::bias]) {
        if let Some(target) = target {
            gradients = set(gradients, target.view_mut()?);
        }
    }
    let gradients = sinks.into_iter().fold(gradients, Gradients::sinks);
    Ok(Box::new(parameters.into_iter().fold(gradients, Gradients::parameters)))
}
