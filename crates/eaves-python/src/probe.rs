//! The parts of the roofline: loads that show the machine's ceilings, and a call with its loops timed.

use std::time::Duration;

use eaves::Options;
use eaves::probe::{self, Profile, Trace};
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
/// The fields of [`probe::TracedRegion`].
type Region = (f64, usize, Vec<Vec<usize>>, Vec<f64>, Vec<[usize; 2]>);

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
    let profile = Profile::new();
    let result =
        probed([q, k, v], options, gradients, if timed { Probe::Loops(&profile) } else { Probe::None })?;
    let loops = profile.loops().into_iter();
    Ok((result, loops.map(|x| (x.name, x.seconds, x.operations, x.array_bytes, x.scratch_bytes)).collect()))
}

/// Runs a call as [`profile`] does, and returns each of its regions.
#[pyfunction]
pub fn trace<'py>(
    q: &Object<'py>,
    k: &Object<'py>,
    v: &Object<'py>,
    options: &Bound<'py, PyDict>,
    gradients: Option<[Object<'py>; 3]>,
) -> PyResult<Vec<Region>> {
    let trace = Trace::default();
    probed([q, k, v], options, gradients, Probe::Tasks(&trace))?;
    Ok(trace
        .regions()
        .into_iter()
        .map(|x| (x.serial_seconds, x.workers, x.ranges, x.seconds, x.after))
        .collect())
}

/// The costs of a fork, a wake, a join, a steal and a task in eaves's own pool, after it has been idle.
#[pyfunction]
pub fn sharing_costs(idle_microseconds: u64) -> PyResult<[f64; 5]> {
    let costs = probe::sharing_costs(Duration::from_micros(idle_microseconds), &Options::new().threads(2));
    costs.map(|x| [x.fork, x.wake, x.join, x.steal, x.task]).map_err(to_python)
}

/// What is timed within a call.
#[derive(Clone, Copy)]
pub enum Probe<'p> {
    None,
    Loops(&'p Profile),
    Tasks(&'p Trace),
}

impl<'p> Probe<'p> {
    pub fn attach(self, options: Options<'p>) -> Options<'p> {
        match self {
            Self::None => options,
            Self::Loops(profile) => options.profile(profile),
            Self::Tasks(trace) => options.trace(trace),
        }
    }

    /// Makes a call whose options it is attached to.
    pub fn around<T>(self, call: impl FnOnce() -> T) -> T {
        if let Self::Tasks(trace) = self { trace.record(call) } else { call() }
    }
}

fn probed<'py>(
    given @ [q, k, v]: [&Object<'py>; 3],
    options: &Bound<'py, PyDict>,
    gradients: Option<[Object<'py>; 3]>,
    probe: Probe<'_>,
) -> PyResult<Object<'py>> {
    let (Inputs { q, k, v }, settings) = (Inputs::borrow(q, k, v)?, Settings::read(options)?);
    let (queries, stored_keys, values) = (q.view()?, k.view()?, v.view()?);
    let mut result = settings.with_options(|options| {
        let options = probe.attach(options);
        let shape = eaves::output_shape(&queries, &stored_keys, &values, &options).map_err(to_python)?;
        let results = Results::new(&q, &shape, &settings, gradients.is_some())?;
        results.fill(&q, keys(&k, &settings), options, settings.threads, |outputs, options| {
            probe.around(|| eaves::attention(&queries, &stored_keys, &values, outputs, options))
        })
    })?;
    if let (Some([d_q, d_k, d_v]), [q, k, v]) = (gradients, given.map(Clone::clone)) {
        let stats;
        (result, stats) = result.extract()?;
        let (saved, targets) = ([q, k, v, result.clone(), stats], [Some(d_q), Some(d_k), Some(d_v), None]);
        differentiate(saved, &result, None, options, targets, false, Extra::Probe(probe))?;
    }
    Ok(result)
}
