//! The storage behind `eaves.KVCache`.

mod shared;

use eaves::{KvCache, Options, Outputs};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString};

use self::shared::Shared;
use crate::array::{Array, is_wide_float, storage_named};
use crate::error::to_python;
use crate::forward::{Results, result_shape};
use crate::numbers::{Numbers, count, flag, float, integer};
use crate::settings::Settings;
use crate::{Object, host, torch};

#[pyclass(frozen, module = "eaves._native")]
pub struct Cache {
    shared: Shared,
}

fn longest(cache: &KvCache) -> usize {
    cache.lengths().iter().copied().max().unwrap_or(0)
}

#[pymethods]
impl Cache {
    #[new]
    fn new(
        batch: &Object<'_>,
        kv_heads: &Object<'_>,
        widths: (Object<'_>, Object<'_>),
        dtype: &Bound<'_, PyString>,
        scales: (Option<Object<'_>>, Option<Object<'_>>),
        rotation: (Object<'_>, Object<'_>),
        center_k: &Object<'_>,
    ) -> PyResult<Self> {
        let ((head_dim, value_dim), (k_scale, v_scale), (rotate_k, rotate_v)) = (widths, scales, rotation);
        let (batch, kv_heads) = (count("batch", batch)?, count("kv_heads", kv_heads)?);
        let (head_dim, value_dim) = (count("head_dim", &head_dim)?, count("value_dim", &value_dim)?);
        let (rotate_k, rotate_v) = (flag("rotate_k", &rotate_k)?, flag("rotate_v", &rotate_v)?);
        let center_k = flag("center_k", center_k)?;
        let k_scale = k_scale.map(|scale| Numbers::read_flat("k_scale", &scale, float)).transpose()?;
        let v_scale = v_scale.map(|scale| Numbers::read_flat("v_scale", &scale, float)).transpose()?;
        let (k_scale, v_scale) =
            (k_scale.as_ref().map(Numbers::values), v_scale.as_ref().map(Numbers::values));
        let cache = KvCache::new(batch, kv_heads, head_dim, value_dim, storage_named("dtype", dtype)?)
            .and_then(|cache| {
                cache
                    .with_scales(k_scale, v_scale)?
                    .with_rotation(rotate_k, rotate_v)?
                    .with_centering(center_k)
            });
        Ok(Self { shared: Shared::new(cache.map_err(to_python)?) })
    }

    fn append(
        &self,
        py: Python<'_>,
        k: &Object<'_>,
        v: &Object<'_>,
        counts: Option<Object<'_>>,
    ) -> PyResult<()> {
        let (k, v) = (Array::input("k", k)?, Array::input("v", v)?);
        let counts = counts.map(|counts| Numbers::read_flat("counts", &counts, integer)).transpose()?;
        let (keys, values) = (k.view()?, v.view()?);
        let counts = counts.as_ref().map(Numbers::values);
        let (work, options) = append_options(&k, &v)?;
        self.shared.change(py, work, |cache| cache.append_with(&keys, &values, counts, &options))
    }

    /// Appends rows of bytes, as `read_stored` gives them.
    fn append_stored(&self, k: &Object<'_>, v: &Object<'_>, counts: Vec<i64>) -> PyResult<()> {
        let py = k.py();
        let dtype = self.shared.snapshot(py)?.dtype();
        let (k, v) = (Array::input_as("k", k, dtype)?, Array::input_as("v", v, dtype)?);
        let (keys, values) = (k.view()?, v.view()?);
        self.shared.change(py, k.elements(), |cache| cache.append_stored(&keys, &values, Some(&counts)))
    }

    /// A model's `append`, of states of one type. Returns the tokens added, or `None` if it did nothing because torch
    /// must see the step or the states are unusual.
    fn append_step(&self, k: &Object<'_>, v: &Object<'_>) -> PyResult<Option<usize>> {
        let py = k.py();
        if torch::intercepts(py, [k, v])? {
            return Ok(None);
        }
        let (Ok(k), Ok(v)) = (Array::input("k", k), Array::input("v", v)) else { return Ok(None) };
        if k.dtype() != v.dtype() || k.shape().len() != 4 || v.shape().get(..3) != Some(&k.shape()[..3]) {
            return Ok(None);
        }
        let (keys, values) = (k.view()?, v.view()?);
        let (work, options) = append_options(&k, &v)?;
        self.shared.change(py, work, |cache| cache.append_with(&keys, &values, None, &options))?;
        Ok(Some(k.size_from_end(2)))
    }

    /// A model's `attend` of one query over every key, as `[B, 1, H, Ev]`. Returns `None` for any other query, or if
    /// torch must see the step.
    fn attend_step<'py>(&self, q: &Object<'py>, scale: Option<Object<'py>>) -> PyResult<Option<Object<'py>>> {
        let py = q.py();
        if torch::intercepts(py, [q].into_iter().chain(&scale))? {
            return Ok(None);
        }
        let (q, cache) = (Array::input("q", q)?, &*self.shared.snapshot(py)?);
        let (&[batch, heads, 1, _], true) = (q.shape(), is_wide_float(q.dtype())) else { return Ok(None) };
        let scale = scale.map(|scale| float("scale", &scale)).transpose()?;
        let (queries, options) = (q.view()?, scale.into_iter().fold(Options::new(), Options::scale));
        let out = q.new_tokens_first("out", [batch, heads, 1, cache.value_dim()])?;
        let attend = |outputs: Outputs<'_>, options: &Options<'_>| cache.attend(&queries, outputs, options);
        Results::only(out).fill(&q, longest(cache), options, None, attend).map(Some)
    }

    fn attend<'py>(&self, q: &Object<'py>, options: &Bound<'py, PyDict>) -> PyResult<Object<'py>> {
        let (q, settings) = (Array::input("q", q)?, Settings::read(options)?);
        let &[_, heads, length, _] = q.shape() else {
            return Err(PyValueError::new_err(format!(
                "q has shape {:?}; it must be [B, H, L, E]",
                q.shape()
            )));
        };
        let queries = q.view()?;
        let cache = &*self.shared.snapshot(options.py())?;
        settings.with_options(|options| {
            let evident = [cache.lengths().len(), heads, length, cache.value_dim()];
            let shape = result_shape(Some(evident), || cache.output_shape(&queries, &options))?;
            let results = Results::new(&q, &shape, &settings, false)?;
            results.fill(&q, longest(cache), options, settings.threads, |outputs, options| {
                cache.attend(&queries, outputs, options)
            })
        })
    }

    fn crop(&self, lengths: &Object<'_>) -> PyResult<()> {
        let numbers = Numbers::read_flat("lengths", lengths, integer)?;
        let values = numbers.values();
        self.shared.change(lengths.py(), 0, |cache| cache.crop(values))
    }

    fn keep_last(&self, tokens: &Object<'_>) -> PyResult<()> {
        let numbers = Numbers::read_flat("tokens", tokens, integer)?;
        let values = numbers.values();
        self.shared.change(tokens.py(), 0, |cache| cache.keep_last(values))
    }

    fn reorder(&self, indices: &Object<'_>) -> PyResult<()> {
        let numbers = Numbers::read_flat("indices", indices, integer)?;
        let values = numbers.values();
        self.shared.change(indices.py(), 0, |cache| cache.reorder(values))
    }

    /// The real keys and values, in the arrays that `allocate(shape)` returns.
    fn read<'py>(&self, allocate: &Object<'py>) -> PyResult<(Object<'py>, Object<'py>)> {
        let py = allocate.py();
        let cache = &*self.shared.snapshot(py)?;
        let dense = |name, width| {
            Array::output(
                name,
                &allocate.call1(((cache.lengths().len(), cache.kv_heads(), longest(cache), width),))?,
            )
        };
        let (mut k, mut v) = (dense("k", cache.head_dim())?, dense("v", cache.value_dim())?);
        let work = k.elements().saturating_add(v.elements());
        let (keys, values) = (k.view_mut()?, v.view_mut()?);
        host::detached(py, work, || cache.read(keys, values))?.map_err(to_python)?;
        Ok((k.object().clone(), v.object().clone()))
    }

    /// The keys' centres, as little-endian f32.
    fn centers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let cache = self.shared.snapshot(py)?;
        PyBytes::new_with(py, size_of_val(cache.centers()), |bytes| {
            let pairs = bytes.as_chunks_mut().0.iter_mut().zip(cache.centers());
            pairs.for_each(|(to, number)| *to = number.to_le_bytes());
            Ok(())
        })
    }

    /// Starts an empty cache from what `centers` gave.
    fn set_centers(&self, py: Python<'_>, bytes: &[u8]) -> PyResult<()> {
        let centers: Vec<_> = bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect();
        self.shared.change(py, centers.len(), |cache| {
            cache.try_clone()?.with_centers(&centers).map(|new| *cache = new)
        })
    }

    /// The stored keys and values, packed, in the uint8 arrays that `allocate(shape)` returns.
    fn read_stored<'py>(&self, allocate: &Object<'py>) -> PyResult<(Object<'py>, Object<'py>)> {
        let py = allocate.py();
        let cache = &*self.shared.snapshot(py)?;
        let dtype = cache.dtype();
        let dense = |name, width: usize| {
            let bytes = width / dtype.numbers() * dtype.size();
            let shape = (cache.kv_heads(), cache.lengths().iter().sum::<usize>(), bytes);
            Array::output_as(name, &allocate.call1((shape,))?, dtype)
        };
        let (mut k, mut v) = (dense("k", cache.head_dim())?, dense("v", cache.value_dim())?);
        let work = k.elements().saturating_add(v.elements());
        let (keys, values) = (k.view_mut()?, v.view_mut()?);
        host::detached(py, work, || cache.read_stored(keys, values))?.map_err(to_python)?;
        Ok((k.object().clone(), v.object().clone()))
    }

    /// The arguments of `eaves.KVCache` that would make it again, but for the batch.
    fn form<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (cache, form) = (self.shared.snapshot(py)?, PyDict::new(py));
        let ([k_scale, v_scale], [rotate_k, rotate_v]) = (cache.scales(), cache.rotation());
        form.set_item("dtype", cache.dtype().name())?;
        form.set_item("kv_heads", cache.kv_heads())?;
        form.set_item("head_dim", cache.head_dim())?;
        form.set_item("value_dim", cache.value_dim())?;
        form.set_item("k_scale", k_scale)?;
        form.set_item("v_scale", v_scale)?;
        form.set_item("rotate_k", rotate_k)?;
        form.set_item("rotate_v", rotate_v)?;
        form.set_item("center_k", cache.is_centered())?;
        Ok(form)
    }

    fn copy(&self, py: Python<'_>) -> PyResult<Self> {
        Ok(Self { shared: Shared::new(self.shared.snapshot(py)?.try_clone().map_err(to_python)?) })
    }

    fn lengths<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let list = PyList::empty(py);
        self.shared.snapshot(py)?.lengths().iter().try_for_each(|length| list.append(length))?;
        Ok(list)
    }

    fn nbytes(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.shared.snapshot(py)?.bytes())
    }
}

/// The elements of an append, and its threads. It has no interrupt check, since it holds the cache's lock.
fn append_options(k: &Array<'_>, v: &Array<'_>) -> PyResult<(usize, Options<'static>)> {
    let options = host::with_threads(k.object().py(), Options::new(), None)?;
    Ok((k.elements().saturating_add(v.elements()), options))
}
