//! The parts of the roofline: loads that show the machine's ceilings, and a call with its loops timed.

use eaves::Options;
use eaves::probe::{self, Profile};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::Array;
use crate::backward::{Extra, differentiate};
use crate::error::to_python;
use crate::forward::{Inputs, Results, keys};
use crate::settings::{self, Settings};
use crate::{Object, host};

/// Name, seconds, operations, array bytes and scratch bytes.
type LoopTotal = (&'static str, f64, f64, f64, f64);

/// Multiplies vectors in registers on every thread, and returns the operations done. The caller times it.
#[pyfunction]
pub fn multiply_burst(py: Python<'_>, rounds: u64, compute: &Object<'_>, threads: usize) -> PyResult<f64> {
    let options = Options::new().compute(settings::compute("compute", compute)?);
    host::run(py, options, Some(threads), usize::MAX, |options| probe::multiply_burst(rounds, options))
}

/// [`multiply_burst`] on single f32 numbers.
#[pyfunction]
pub fn scalar_burst(py: Python<'_>, rounds: u64, threads: usize) -> PyResult<f64> {
    host::run(py, Options::new(), Some(threads), usize::MAX, |options| probe::scalar_burst(rounds, options))
}

/// Each thread reads its share of two dense arrays `passes` times. The caller times it.
#[pyfunction]
pub fn read(py: Python<'_>, a: &Object<'_>, b: &Object<'_>, passes: u64, threads: usize) -> PyResult<()> {
    let (a, b) = (Array::input("a", a)?, Array::input("b", b)?);
    let (a, b) = (a.view()?, b.view()?);
    host::run(py, Options::new(), Some(threads), usize::MAX, |options| probe::read(&a, &b, passes, options))
}

/// Runs a forward call, and returns its result and, if `timed`, what each loop did. Untimed, it takes the
/// same way through the bindings, so that the difference between the two is the cost of the timers.
/// With arrays for the `gradients` of q, k and v, backward follows, with the result as its own gradient.
#[pyfunction]
#[pyo3(signature = (q, k, v, options, timed, gradients = None))]
pub fn profile<'py>(
    q: &Object<'py>,
    k: &Object<'py>,
    v: &Object<'py>,
    options: &Bound<'py, PyDict>,
    timed: bool,
    gradients: Option<[Object<'py>; 3]>,
) -> PyResult<(Object<'py>, Vec<LoopTotal>)> {
    let given = [q, k, v].map(Clone::clone);
    let (Inputs { q, k, v }, settings, profile) =
        (Inputs::borrow(q, k, v)?, Settings::read(options)?, Profile::new());
    let (queries, stored_keys, values) = (q.view()?, k.view()?, v.view()?);
    let mut result = settings.with_options(|options| {
        let options = if timed { options.profile(&profile) } else { options };
        let shape = eaves::output_shape(&queries, &stored_keys, &values, &options).map_err(to_python)?;
        let results = Results::new(&q, &shape, &settings, gradients.is_some())?;
        results.fill(&q, keys(&k, &settings), options, settings.threads, |outputs, options| {
            eaves::attention(&queries, &stored_keys, &values, outputs, options)
        })
    })?;
    if let (Some([d_q, d_k, d_v]), [q, k, v]) = (gradients, given) {
        let stats;
        (result, stats) = result.extract()?;
        let (saved, targets) = ([q, k, v, result.clone(), stats], [Some(d_q), Some(d_k), Some(d_v), None]);
        let extra = if timed { Extra::Profile(&profile) } else { Extra::None };
        differentiate(saved, &result, None, options, targets, false, extra)?;
    }
    let loops = profile.loops().into_iter();
    Ok((result, loops.map(|x| (x.name, x.seconds, x.operations, x.array_bytes, x.scratch_bytes)).collect()))
}
