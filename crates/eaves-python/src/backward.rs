//! The backward call, for autograd.

use eaves::{Gradients, Saved, View};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::Array;
use crate::flex::Flex;
use crate::forward::{Inputs, keys, work};
use crate::probe::Probe;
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
    differentiate(saved, d_out, d_lse, options, targets, want_sinks, Extra::None)
}

/// The same for FlexAttention. `parameters` is a new, dense f64 array for the gradients of the captured tensors.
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
    // SAFETY: the one caller, FlexAttention's backward operator, allocates the array for this call alone.
    let sums = parameters.as_mut().map(|sums| unsafe { sums.zeroed_doubles() }).transpose()?;
    let extra = Extra::Flex(&flex, sums);
    differentiate(saved, d_out, d_lse, options, targets, false, extra).map(drop)
}

/// What a backward call has beyond its options.
pub enum Extra<'e, 'py> {
    None,
    Probe(Probe<'e>),
    Flex(&'e Flex<'py>, Option<&'e mut [f64]>),
}

pub fn differentiate<'py>(
    saved: [Object<'py>; 5],
    d_out: &Object<'py>,
    d_lse: Option<Object<'py>>,
    options: &Bound<'py, PyDict>,
    targets: [Option<Object<'py>>; 4],
    want_sinks: bool,
    extra: Extra<'_, 'py>,
) -> PyResult<Vec<f64>> {
    // What is large lies on the heap. torch's autograd is below this frame, and the stack may be small.
    let (arrays, settings) = (Operands::borrow(&saved, d_out, d_lse.as_ref())?, Settings::boxed(options)?);
    let views = arrays.views()?;
    let saved = Saved::new(&views.q, &views.k, &views.v, &views.out, &views.stats, &views.d_out);
    let saved = views.d_lse.iter().fold(saved, Saved::d_lse);

    let (probe, flex, parameters) = match extra {
        Extra::None => (Probe::None, None, None),
        Extra::Probe(probe) => (probe, None, None),
        Extra::Flex(functions, parameters) => (Probe::None, Some(functions), parameters),
    };
    let borrow =
        |target: &Option<_>| target.as_ref().map(|target| Array::output("a gradient", target)).transpose();
    let mut targets: Vec<_> = targets.iter().map(borrow).collect::<PyResult<_>>()?;
    let mut d_sinks =
        settings.sinks.as_ref().filter(|_| want_sinks).map(|sinks| vec![0.0; sinks.values().len()]);
    let gradients = gradients_in(&mut targets, d_sinks.as_deref_mut(), parameters)?;

    let work = work(&arrays.q, &arrays.out, keys(&arrays.k, &settings));
    settings.with_options(|forward| {
        Flex::lend(flex, probe.attach(forward), arrays.q.dtype(), |forward| {
            host::run(options.py(), forward, settings.threads, work, |forward| {
                probe.around(|| eaves::backward(&saved, *gradients, forward))
            })
        })
    })?;
    Ok(d_sinks.unwrap_or_default())
}

/// What a backward call reads, as arrays or as views of them.
struct Operands<T> {
    q: T,
    k: T,
    v: T,
    out: T,
    stats: T,
    d_out: T,
    d_lse: Option<T>,
}

impl<'py> Operands<Array<'py>> {
    #[inline(never)]
    fn borrow(
        [q, k, v, out, stats]: &[Object<'py>; 5],
        d_out: &Object<'py>,
        d_lse: Option<&Object<'py>>,
    ) -> PyResult<Box<Self>> {
        let Inputs { q, k, v } = Inputs::borrow(q, k, v)?;
        let (out, stats) = (Array::input("out", out)?, Array::input("stats", stats)?);
        let d_out = Array::input("the gradient of out", d_out)?;
        let d_lse = d_lse.map(|d_lse| Array::input("the gradient of lse", d_lse)).transpose()?;
        Ok(Box::new(Self { q, k, v, out, stats, d_out, d_lse }))
    }

    #[inline(never)]
    fn views(&self) -> PyResult<Box<Operands<View<'_>>>> {
        Ok(Box::new(Operands {
            q: self.q.view()?,
            k: self.k.view()?,
            v: self.v.view()?,
            out: self.out.view()?,
            stats: self.stats.view()?,
            d_out: self.d_out.view()?,
            d_lse: self.d_lse.as_ref().map(Array::view).transpose()?,
        }))
    }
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
