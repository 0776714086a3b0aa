//! The storage behind `eaves.KVCache`.

mod shared;

use eaves::KvCache;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use self::shared::Shared;
use crate::array::{Array, read_dtype};
use crate::error::to_python;
use crate::forward::{Results, result_shape};
use crate::numbers::{Numbers, count, float, integer};
use crate::settings::Settings;
use crate::{Object, host};

#[pyclass(frozen, module = "eaves._native")]
pub struct Cache(Shared);

fn longest(cache: &KvCache) -> usize {
    cache.lengths().iter().copied().max().unwrap_or(0)
}

#[pymethods]
impl Cache {
    #[new]
    fn new(
        batch: &Object<'_>,
        kv_heads: &Object<'_>,
        head_dim: &Object<'_>,
        value_dim: &Object<'_>,
        dtype: &Object<'_>,
        k_scale: Option<Object<'_>>,
        v_scale: Option<Object<'_>>,
    ) -> PyResult<Self> {
        let (batch, kv_heads) = (count("batch", batch)?, count("kv_heads", kv_heads)?);
        let (head_dim, value_dim) = (count("head_dim", head_dim)?, count("value_dim", value_dim)?);
        let k_scale = k_scale.map(|scale| Numbers::read_flat("k_scale", &scale, float)).transpose()?;
        let v_scale = v_scale.map(|scale| Numbers::read_flat("v_scale", &scale, float)).transpose()?;
        let (k_scale, v_scale) =
            (k_scale.as_ref().map(Numbers::values), v_scale.as_ref().map(Numbers::values));
        let cache = KvCache::new(batch, kv_heads, head_dim, value_dim, read_dtype("dtype", dtype)?)
            .and_then(|cache| cache.with_scales(k_scale, v_scale));
        Ok(Self(Shared::new(cache.map_err(to_python)?)))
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
        let work = k.elements().saturating_add(v.elements());
        self.0.change(py, work, |cache| cache.append(&keys, &values, counts))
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
        let cache = &*self.0.snapshot(options.py())?;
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
        self.0.change(lengths.py(), 0, |cache| cache.crop(values))
    }

    fn reorder(&self, indices: &Object<'_>) -> PyResult<()> {
        let numbers = Numbers::read_flat("indices", indices, integer)?;
        let values = numbers.values();
        self.0.change(indices.py(), 0, |cache| cache.reorder(values))
    }

    /// The real keys and values, in the arrays that `allocate(shape)` returns.
    fn read<'py>(&self, allocate: &Object<'py>) -> PyResult<(Object<'py>, Object<'py>)> {
        let py = allocate.py();
        let cache = &*self.0.snapshot(py)?;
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

    fn copy(&self, py: Python<'_>) -> PyResult<Self> {
        Ok(Self(Shared::new(self.0.snapshot(py)?.try_clone().map_err(to_python)?)))
    }

    fn lengths<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let list = PyList::empty(py);
        self.0.snapshot(py)?.lengths().iter().try_for_each(|length| list.append(length))?;
        Ok(list)
    }

    fn nbytes(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.0.snapshot(py)?.bytes())
    }
}
