//! The drop-in's short cut for plain calls without dropout.
//!
//! torch's contract is in `eaves._core.contract`. What it says of a call depends only on a [`Signature`], so
//! it is asked once for each, and later calls run no Python code but what records a gradient.

use std::sync::{Arc, Mutex, PoisonError};

use eaves::DType;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::{Array, is_wide_float};
use crate::error::is_refusal;
use crate::forward::{attend, inputs};
use crate::numbers::float;
use crate::once::Once;
use crate::settings::Settings;
use crate::torch::Interest;
use crate::{Object, torch};

/// More signatures than a program's models use. Only at rank 3, where the heads are a batch, do they vary.
const REMEMBERED: usize = 64;

#[derive(PartialEq)]
struct Signature {
    /// The type, rank and heads of the query, the keys and the values.
    forms: [(DType, usize, usize); 3],
    mask: Option<DType>,
    is_causal: bool,
    enable_gqa: bool,
}

/// `eaves._core.contract.Translation`.
struct Translation {
    options: Vec<(String, Py<PyAny>)>,
    mask_option: Option<String>,
    expands_query: bool,
    original: Py<PyAny>,
}

impl Signature {
    fn translation(self, py: Python<'_>) -> PyResult<Arc<Translation>> {
        // No Python code runs while it is locked, so the GIL keeps other threads and forks out.
        static KNOWN: Mutex<Vec<(Signature, Arc<Translation>)>> = Mutex::new(Vec::new());
        let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, translation)) = known().iter().find(|(signature, _)| *signature == self) {
            return Ok(translation.clone());
        }
        let translation = Arc::new(self.ask(py)?);
        let mut known = known();
        if known.len() == REMEMBERED {
            known.remove(0);
        }
        known.push((self, translation.clone()));
        Ok(translation)
    }

    #[cold]
    fn ask(&self, py: Python<'_>) -> PyResult<Translation> {
        let forms = self.forms.map(|(dtype, rank, heads)| (dtype.name(), rank, heads));
        let arguments = (forms, self.mask.map(DType::name), self.is_causal, self.enable_gqa);
        let original = py.import("eaves._core.contract")?.call_method1("translate", arguments)?;
        let (options, mask_option, heads): (Bound<'_, PyDict>, _, Option<usize>) = original.extract()?;
        Ok(Translation {
            options: options.items().extract()?,
            mask_option,
            expands_query: heads.is_some(),
            original: original.unbind(),
        })
    }
}

/// Returns `None` for all but plain calls, mistaken ones included. `_drop_in.py` then takes over.
#[pyfunction]
#[pyo3(signature = (q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa, /))]
#[expect(clippy::too_many_arguments, reason = "they are torch's")]
pub fn drop_in<'py>(
    q: &Object<'py>,
    k: &Object<'py>,
    v: &Object<'py>,
    attn_mask: &Object<'py>,
    dropout_p: &Object<'py>,
    is_causal: &Object<'py>,
    scale: &Object<'py>,
    enable_gqa: &Object<'py>,
) -> PyResult<Option<Object<'py>>> {
    let py = q.py();
    let attempt = || {
        let interest = torch::interest(py, [q, k, v, attn_mask])?;
        if interest == Interest::Other
            || torch::intercepts(py, [scale])?
            || float("dropout_p", dropout_p)? != 0.0
        {
            return Ok(None);
        }
        let arrays = inputs(q, k, v)?;
        if interest == Interest::Gradient && !is_wide_float(arrays[0].dtype()) {
            return Ok(None);
        }
        let mask = (!attn_mask.is_none()).then(|| Array::input("attn_mask", attn_mask)).transpose()?;
        let signature = Signature {
            forms: arrays
                .each_ref()
                .map(|array| (array.dtype(), array.shape().len(), array.size_from_end(3))),
            mask: mask.as_ref().map(Array::dtype),
            is_causal: is_causal.extract()?,
            enable_gqa: enable_gqa.extract()?,
        };
        let translation = signature.translation(py)?;
        if translation.expands_query {
            return Ok(None);
        }
        let mut settings = Settings::default();
        for (name, value) in &translation.options {
            settings.set(name, value.bind(py))?;
        }
        if !scale.is_none() {
            settings.set("scale", scale)?;
        }
        match translation.mask_option.as_deref() {
            Some("bias") => settings.bias = mask,
            _ => settings.mask = mask,
        }
        if interest == Interest::None {
            return attend(&arrays, &settings, false).map(Some);
        }
        static RECORD: Once<Py<PyAny>> = Once::new();
        let (out, stats): (Object<'_>, Object<'_>) = attend(&arrays, &settings, true)?.extract()?;
        let scale = (!scale.is_none()).then(|| float("scale", scale)).transpose()?;
        let call = (out, stats, &translation.original, scale);
        RECORD.import(py, "eaves._torch.short_cut", "record")?.call1((q, k, v, attn_mask, call)).map(Some)
    };
    attempt().or_else(|error: PyErr| if is_refusal(py, &error) { Ok(None) } else { Err(error) })
}
