//! The drop-in's fast path, for plain calls without dropout.
//!
//! The package knows torch's contract. What that says of a call depends only on a [`Signature`], so it is
//! asked once for each, and later calls run no Python code but what records a gradient.

use std::sync::{Arc, Mutex, PoisonError};

use eaves::DType;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::array::{Array, is_wide_float};
use crate::error::is_refusal;
use crate::forward::{Inputs, attend};
use crate::numbers::float;
use crate::once::{Once, intern};
use crate::package::Package;
use crate::settings::Settings;
use crate::torch::Interest;
use crate::{Object, torch};

/// More signatures than a program's models use. Only at rank 3, where the heads are a batch, do they vary.
const REMEMBERED: usize = 64;

/// All that the contract reads of the query, the keys or the values.
#[derive(Clone, Copy, PartialEq)]
struct Form {
    dtype: DType,
    rank: usize,
    heads: usize,
}

impl Form {
    fn of(array: &Array<'_>) -> Self {
        Self { dtype: array.dtype(), rank: array.shape().len(), heads: array.size_from_end(3) }
    }
}

#[derive(PartialEq)]
struct Signature {
    forms: [Form; 3],
    mask: Option<DType>,
    is_causal: bool,
    enable_gqa: bool,
}

/// A call in the terms of `attention`.
struct Translation {
    /// The options that the flags stand for.
    options: Vec<(String, Py<PyAny>)>,
    /// Whether `attn_mask` is the option `bias`, and not `mask`.
    mask_is_bias: bool,
    expands_query: bool,
    /// For autograd, which only reads them: `options` as a dict, and the mask's option in a tuple of names.
    scalars: Py<PyDict>,
    names: Py<PyTuple>,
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
        let forms = self.forms.map(|Form { dtype, rank, heads }| (dtype.name(), rank, heads));
        let arguments = (forms, self.mask.map(DType::name), self.is_causal, self.enable_gqa);
        let (options, mask_option, query_heads): (Bound<'_, PyDict>, String, Option<usize>) =
            Package::get()?.translate.bind(py).call1(arguments)?.extract()?;
        Ok(Translation {
            options: options.items().extract()?,
            mask_is_bias: mask_option == "bias",
            expands_query: query_heads.is_some(),
            scalars: options.unbind(),
            names: PyTuple::new(py, [mask_option])?.unbind(),
        })
    }
}

/// The package's eager autograd function. It takes the inputs and a finished call, and returns the output.
fn record(py: Python<'_>) -> PyResult<&Object<'_>> {
    static RECORD: Once<Py<PyAny>> = Once::new();
    let look_up = || Package::get()?.load_torch_layer.call0(py)?.getattr(py, "record");
    Ok(RECORD.get_or(py, look_up)?.bind(py))
}

/// Returns `None` for all but plain calls, mistaken ones included. The package then takes over.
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
        let inputs = Inputs::borrow(q, k, v)?;
        if interest == Interest::Gradient && !is_wide_float(inputs.q.dtype()) {
            return Ok(None);
        }
        let mask = (!attn_mask.is_none()).then(|| Array::input("attn_mask", attn_mask)).transpose()?;
        let signature = Signature {
            forms: [&inputs.q, &inputs.k, &inputs.v].map(Form::of),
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
        *(if translation.mask_is_bias { &mut settings.bias } else { &mut settings.mask }) = mask;
        if interest == Interest::None {
            return attend(&inputs, &settings, false).map(Some);
        }
        let results = attend(&inputs, &settings, true)?;
        let mut scalars = translation.scalars.bind(py).clone();
        if let Some(scale) = settings.scale {
            scalars = scalars.copy()?;
            scalars.set_item(intern!(py, "scale"), scale)?;
        }
        record(py)?.call1((q, k, v, attn_mask, (&translation.names, scalars, results))).map(Some)
    };
    attempt().or_else(|error: PyErr| if is_refusal(py, &error) { Ok(None) } else { Err(error) })
}
