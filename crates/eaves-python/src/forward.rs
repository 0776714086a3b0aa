//! The forward calls.

use eaves::{DType, Options, Outputs};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::array::{Array, Shape, is_wide_float};
use crate::error::{is_refusal, to_python};
use crate::flex::Flex;
use crate::numbers::{Numbers, float};
use crate::settings::{self, Settings};
use crate::{Object, host, torch};

/// The arrays that a forward call writes.
pub struct Results<'py> {
    out: Array<'py>,
    callers_out: Option<Object<'py>>,
    lse: Option<Array<'py>>,
    stats: Option<Array<'py>>,
}

impl<'py> Results<'py> {
    pub fn new(
        q: &Array<'py>,
        shape: &[usize],
        settings: &Settings<'py>,
        keep_stats: bool,
    ) -> PyResult<Self> {
        settings.check_batch(shape)?;
        let given = settings.out.as_ref().map(|out| Array::output("out", out)).transpose()?;
        let dtype = settings.out_dtype(q, given.as_ref())?;
        let rows = shape.split_last().map_or(shape, |(_, rows)| rows);
        let per_row = |name, extra: &[usize]| {
            q.new_dense(name, &rows.iter().chain(extra).copied().collect::<Shape>(), sum_dtype(q))
        };
        let return_lse = settings.return_lse.unwrap_or_default();
        Ok(Self {
            out: given.map_or_else(|| q.new_alike("out", shape, dtype), Ok)?,
            callers_out: settings.out.clone(),
            lse: return_lse.then(|| per_row("lse", &[])).transpose()?,
            stats: keep_stats.then(|| per_row("stats", &[2])).transpose()?,
        })
    }

    /// An output that is already allocated, with no lse and no statistics.
    pub fn only(out: Array<'py>) -> Self {
        Self { out, callers_out: None, lse: None, stats: None }
    }

    /// Runs `call` on the outputs, and returns `out` alone or in a tuple with the others.
    pub fn fill(
        mut self,
        q: &Array<'py>,
        keys: usize,
        options: Options<'_>,
        threads: Option<usize>,
        call: impl FnOnce(Outputs<'_>, &Options<'_>) -> eaves::Result<()> + Send,
    ) -> PyResult<Object<'py>> {
        let py = q.object().py();
        let work = work(q, &self.out, keys);
        let mut outputs = Outputs::new(self.out.view_mut()?);
        if let Some(lse) = &mut self.lse {
            outputs = outputs.lse(lse.view_mut()?);
        }
        if let Some(stats) = &mut self.stats {
            outputs = outputs.stats(stats.view_mut()?);
        }
        let outcome = host::run(py, options, threads, work, |options| call(outputs, options));
        if self.callers_out.is_some() && !outcome.as_ref().is_err_and(|error| is_refusal(py, error)) {
            self.out.mark_written()?;
        }
        outcome?;

        let out = self.callers_out.map_or_else(|| q.adopt(self.out), Ok)?;
        if self.lse.is_none() && self.stats.is_none() {
            return Ok(out);
        }
        let others = self.lse.into_iter().chain(self.stats).map(|array| q.adopt(array));
        let all: Vec<_> = std::iter::once(Ok(out)).chain(others).collect::<PyResult<_>>()?;
        Ok(PyTuple::new(py, all)?.into_any())
    }
}

/// Roughly the multiplications of a call in which each query meets `keys` keys.
pub fn work(q: &Array<'_>, out: &Array<'_>, keys: usize) -> usize {
    let rows = out.shape().iter().rev().skip(1).fold(1_usize, |rows, &size| rows.saturating_mul(size));
    rows.saturating_mul(q.size_from_end(1).saturating_add(out.size_from_end(1)).max(1))
        .saturating_mul(keys.max(1))
}

/// The most keys that a query can meet.
pub fn keys(k: &Array<'_>, settings: &Settings<'_>) -> usize {
    let pages = settings.page_table.as_ref().map_or(1, |table| table.size_from_end(1));
    k.size_from_end(if settings.is_varlen() { 3 } else { 2 }).saturating_mul(pages)
}

fn sum_dtype(q: &Array<'_>) -> DType {
    if q.dtype() == DType::F64 { DType::F64 } else { DType::F32 }
}

pub struct Inputs<'py> {
    pub q: Array<'py>,
    pub k: Array<'py>,
    pub v: Array<'py>,
}

impl<'py> Inputs<'py> {
    pub fn borrow(q: &Object<'py>, k: &Object<'py>, v: &Object<'py>) -> PyResult<Self> {
        Ok(Self {
            q: Array::input("q", q)?,
            k: Array::stored_input("k", k)?,
            v: Array::stored_input("v", v)?,
        })
    }
}

/// The most elements that are allocated for a result before its call has been checked.
const SMALL_RESULT: usize = 1 << 16;

/// The output's shape. A small call whose shape is `evident` is not validated twice; any other is `checked`
/// before its result is allocated.
pub fn result_shape(
    evident: Option<[usize; 4]>,
    checked: impl FnOnce() -> eaves::Result<Vec<usize>>,
) -> PyResult<Shape> {
    let elements = |shape: &[usize; 4]| shape.iter().fold(1_usize, |n, &size| n.saturating_mul(size.max(1)));
    match evident.filter(|shape| elements(shape) <= SMALL_RESULT) {
        Some(shape) => Ok(Shape::from_slice(&shape)),
        None => checked().map(Shape::from_vec).map_err(to_python),
    }
}

/// The output's shape where nothing broadcasts.
fn evident_shape(q: &Array<'_>, k: &Array<'_>, v: &Array<'_>) -> Option<[usize; 4]> {
    match (q.shape(), k.shape(), v.shape()) {
        _ if !is_wide_float(q.dtype()) => None,
        (&[batch, heads, queries, _], &[k_batch, _, _, _], &[v_batch, _, _, width])
            if batch == k_batch && batch == v_batch =>
        {
            Some([batch, heads, queries, width.saturating_mul(v.dtype().numbers())])
        }
        _ => None,
    }
}

pub fn attend<'py>(
    inputs: &Inputs<'py>,
    settings: &Settings<'py>,
    keep_stats: bool,
) -> PyResult<Object<'py>> {
    settings.with_options(|options| attend_with(inputs, settings, options, keep_stats))
}

fn attend_with<'py>(
    Inputs { q, k, v }: &Inputs<'py>,
    settings: &Settings<'py>,
    options: Options<'_>,
    keep_stats: bool,
) -> PyResult<Object<'py>> {
    let (queries, stored_keys, values) = (q.view()?, k.view()?, v.view()?);
    let checked = || eaves::output_shape(&queries, &stored_keys, &values, &options);
    let shape = result_shape(evident_shape(q, k, v), checked)?;
    let results = Results::new(q, &shape, settings, keep_stats)?;
    results.fill(q, keys(k, settings), options, settings.threads, |outputs, options| {
        eaves::attention(&queries, &stored_keys, &values, outputs, options)
    })
}

/// [`forward`] for FlexAttention, with the row statistics.
#[pyfunction]
pub fn flex_forward<'py>(
    qkv: [Object<'py>; 3],
    options: &Bound<'py, PyDict>,
    flex: Flex<'py>,
) -> PyResult<Object<'py>> {
    let [q, k, v] = &qkv;
    let (inputs, settings) = (Inputs::borrow(q, k, v)?, Settings::boxed(options)?);
    settings.with_options(|options| {
        Flex::lend(Some(&flex), options, inputs.q.dtype(), |options| {
            attend_with(&inputs, &settings, options, true)
        })
    })
}

/// Runs a call without asking whether torch must see it. `keep_stats` adds what the backward pass needs to the results.
#[pyfunction]
pub fn forward<'py>(
    q: &Object<'py>,
    k: &Object<'py>,
    v: &Object<'py>,
    options: &Bound<'py, PyDict>,
    keep_stats: bool,
) -> PyResult<Object<'py>> {
    attend(&Inputs::borrow(q, k, v)?, &Settings::read(options)?, keep_stats)
}

/// Runs a call, or returns `None` if torch must see it.
#[pyfunction]
pub fn attention<'py>(
    q: &Object<'py>,
    k: &Object<'py>,
    v: &Object<'py>,
    options: &Bound<'py, PyDict>,
) -> PyResult<Option<Object<'py>>> {
    let given = settings::given(options);
    if torch::intercepts(q.py(), [q, k, v].into_iter().chain(given.iter().map(|(_, value)| value)))? {
        return Ok(None);
    }
    attend(&Inputs::borrow(q, k, v)?, &Settings::from_given(&given)?, false).map(Some)
}

/// Joins results over disjoint sets of keys.
#[pyfunction]
pub fn merge<'py>(
    py: Python<'py>,
    outs: Vec<Object<'py>>,
    lses: Vec<Object<'py>>,
    sinks: Option<Object<'py>>,
) -> PyResult<(Object<'py>, Object<'py>)> {
    let borrow = |name, parts: &[Object<'py>]| -> PyResult<Vec<_>> {
        parts.iter().map(|part| Array::input(name, part)).collect()
    };
    let (outs, lses) = (borrow("outs", &outs)?, borrow("lses", &lses)?);
    let sinks = sinks.map(|sinks| Numbers::read_flat("sinks", &sinks, float)).transpose()?;
    let (Some(first), Some(first_lse)) = (outs.first(), lses.first()) else {
        return Err(PyValueError::new_err("outs and lses must hold at least one part, but one is empty"));
    };
    let mut out = first.new_alike("out", first.shape(), first.dtype())?;
    let mut lse = first.new_dense("lse", first_lse.shape(), sum_dtype(first_lse))?;

    let out_parts: Vec<_> = outs.iter().map(Array::view).collect::<PyResult<_>>()?;
    let lse_parts: Vec<_> = lses.iter().map(Array::view).collect::<PyResult<_>>()?;
    let (out_view, lse_view, sinks) = (out.view_mut()?, lse.view_mut()?, sinks.as_ref().map(Numbers::values));
    let work = first.elements().saturating_mul(outs.len());
    let options = sinks.into_iter().fold(Options::new(), Options::sinks);
    host::run(py, options, None, work, |options| {
        eaves::merge(&out_parts, &lse_parts, out_view, lse_view, options)
    })?;
    Ok((first.adopt(out)?, first.adopt(lse)?))
}
