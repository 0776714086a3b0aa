//! Questions about the machine, an array or a call.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::{self, Array};
use crate::error::to_python;
use crate::forward::Inputs;
use crate::settings::Settings;
use crate::torch::Torch;
use crate::{Object, host};

#[pyfunction]
pub fn backends() -> Vec<&'static str> {
    eaves::backends().into_iter().map(|backend| backend.name()).collect()
}

#[pyfunction]
pub fn kernels() -> Vec<&'static str> {
    eaves::available_kernels().into_iter().map(|kernel| kernel.name()).collect()
}

#[pyfunction]
pub fn compute_types() -> PyResult<Vec<&'static str>> {
    let backend = eaves::default_backend().map_err(to_python)?;
    Ok(backend.compute_types().into_iter().map(|compute| compute.name()).collect())
}

/// Each type of keys and values: its name, the numbers in an element, and an element's bytes.
#[pyfunction]
pub fn storage_types() -> Vec<(&'static str, usize, usize)> {
    array::storage_types().map(|dtype| (dtype.name(), dtype.numbers(), dtype.size())).collect()
}

/// The cores that a large call keeps busy when it names no thread count.
#[pyfunction]
pub fn default_threads(py: Python<'_>) -> PyResult<usize> {
    let own = eaves::default_threads().map_err(to_python)?;
    Torch::loaded(py)?.map_or(Ok(own), |torch| Ok(torch.thread_count(py)?.min(own)))
}

/// The shape and dtype name of an array of any kind.
#[pyfunction]
pub fn describe(name: &str, array: &Object<'_>) -> PyResult<(Vec<usize>, &'static str)> {
    let known = ["query", "key", "value", "attn_mask", "x"].into_iter().find(|known| *known == name);
    let array = Array::input(known.unwrap_or("the array"), array)?;
    Ok((array.shape().to_vec(), array.dtype().name()))
}

/// The fields of the plan, and its printed form under `text`.
#[pyfunction]
pub fn explain<'py>(
    q: &Object<'py>,
    k: &Object<'py>,
    v: &Object<'py>,
    options: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyDict>> {
    let py = q.py();
    let (Inputs { q, k, v }, settings) = (Inputs::borrow(q, k, v)?, Settings::read(options)?);
    let out = settings.out.as_ref().map(|out| Array::output("out", out)).transpose()?;
    let dtype = settings.out_dtype(&q, out.as_ref())?;
    let (q, k, v) = (q.view()?, k.view()?, v.view()?);
    let plan = settings.with_options(|options| {
        host::run(py, options, settings.threads, usize::MAX, |options| {
            eaves::explain(&q, &k, &v, dtype, options)
        })
    })?;

    let fields = PyDict::new(py);
    macro_rules! copy {
        ($($field:ident),*) => { $(fields.set_item(stringify!($field), plan.$field)?;)* };
    }
    copy!(kernel, kernel_name, compute, tile_queries, tile_keys);
    copy!(tasks, threads, scratch_bytes, skipped, flush_denormals);
    let steps: Vec<_> =
        plan.steps.iter().map(|step| (step.name, step.operands.as_str(), step.result)).collect();
    fields.set_item("steps", steps)?;
    fields.set_item("backend", plan.backend.name())?;
    fields.set_item("text", plan.to_string())?;
    Ok(fields)
}
