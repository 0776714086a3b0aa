//! The keyword options of a call, read from a dict.

use eaves::{Compute, DType, Options};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use smallvec::SmallVec;

use crate::Object;
use crate::array::{Array, helpers, read_dtype};
use crate::error::{to_python, wrong_type, wrong_value};
use crate::numbers::{Numbers, count, flag, float, integer};

/// Owns what the core's [`Options`] borrow. An option that is `None` in Python keeps its default.
#[derive(Default)]
pub struct Settings<'py> {
    pub mask: Option<Array<'py>>,
    pub bias: Option<Array<'py>>,
    pub causal: bool,
    window: (Option<usize>, Option<usize>),
    kv_lens: Option<Numbers<i64>>,
    pub q_offset: Option<Numbers<i64>>,
    pub scale: Option<f64>,
    softcap: Option<f64>,
    alibi_slopes: Option<Numbers<f64>>,
    pub sinks: Option<Numbers<f64>>,
    dropout_p: f64,
    seed: u64,
    k_scale: Option<Numbers<f64>>,
    v_scale: Option<Numbers<f64>>,
    pub page_table: Option<Array<'py>>,
    cu_seqlens_q: Option<Numbers<i64>>,
    cu_seqlens_k: Option<Numbers<i64>>,
    compute: Compute,
    keep_denormals: bool,
    pub threads: Option<usize>,
    pub return_lse: bool,
    pub out: Option<Object<'py>>,
    out_dtype: Option<DType>,
}

impl<'py> Settings<'py> {
    pub fn read(options: &Bound<'py, PyDict>) -> PyResult<Self> {
        Self::from_given(&given(options))
    }

    pub fn from_given(given: &[(Object<'py>, Object<'py>)]) -> PyResult<Self> {
        let mut settings = Self::default();
        for (name, value) in given {
            settings.set(name.cast::<PyString>()?.to_str()?, value)?;
        }
        if settings.cu_seqlens_q.is_some() != settings.cu_seqlens_k.is_some() {
            return Err(PyTypeError::new_err(
                "cu_seqlens_q and cu_seqlens_k must both be given, but one is None",
            ));
        }
        Ok(settings)
    }

    fn set(&mut self, name: &str, value: &Object<'py>) -> PyResult<()> {
        let per_item = |name| Numbers::read(name, value, integer).map(Some);
        let per_head = |name| Numbers::read_flat(name, value, float).map(Some);
        let boundaries = |name| Numbers::read_flat(name, value, integer).map(Some);
        match name {
            "mask" => self.mask = Some(Array::input("mask", value)?),
            "bias" => self.bias = Some(Array::input("bias", value)?),
            "causal" => self.causal = flag(name, value)?,
            "window" => self.window = window(value)?,
            "kv_lens" => self.kv_lens = per_item("kv_lens")?,
            "q_offset" => self.q_offset = per_item("q_offset")?,
            "scale" => self.scale = Some(float(name, value)?),
            "softcap" => self.softcap = Some(float(name, value)?),
            "alibi_slopes" => self.alibi_slopes = per_head("alibi_slopes")?,
            "sinks" => self.sinks = per_head("sinks")?,
            "dropout_p" => self.dropout_p = float(name, value)?,
            "seed" => {
                self.seed = value.extract().or_else(|_| integer(name, value).map(i64::cast_unsigned))?
            }
            "k_scale" => self.k_scale = per_head("k_scale")?,
            "v_scale" => self.v_scale = per_head("v_scale")?,
            "page_table" => self.page_table = Some(page_table(value)?),
            "cu_seqlens_q" => self.cu_seqlens_q = boundaries("cu_seqlens_q")?,
            "cu_seqlens_k" => self.cu_seqlens_k = boundaries("cu_seqlens_k")?,
            "compute" => self.compute = compute(value)?,
            "flush_denormals" => self.keep_denormals = !flag(name, value)?,
            "threads" => self.threads = Some(count(name, value)?),
            "return_lse" => self.return_lse = flag(name, value)?,
            "out" => self.out = Some(value.clone()),
            "out_dtype" => self.out_dtype = Some(read_dtype(name, value)?),
            _ => return Err(PyTypeError::new_err(format!("{name} is not an option of eaves.attention"))),
        }
        Ok(())
    }

    /// Lends the core's options to `call`. Threads are left to [`crate::host`].
    pub fn with_options<T>(&self, call: impl FnOnce(Options<'_>) -> PyResult<T>) -> PyResult<T> {
        let mask = self.mask.as_ref().map(Array::view).transpose()?;
        let bias = self.bias.as_ref().map(Array::view).transpose()?;
        let page_table = self.page_table.as_ref().map(Array::view).transpose()?;
        let mut options = Options::new()
            .causal(self.causal)
            .window(self.window.0, self.window.1)
            .dropout(self.dropout_p, self.seed)
            .compute(self.compute)
            .flush_denormals(!self.keep_denormals);
        macro_rules! set {
            ($($option:ident),* from $read:expr) => {$(
                if let Some(value) = self.$option.as_ref().map($read) {
                    options = options.$option(value);
                }
            )*};
        }
        set!(scale, softcap from |number| *number);
        set!(kv_lens, q_offset, alibi_slopes, sinks, k_scale, v_scale from Numbers::values);
        if let Some(mask) = &mask {
            options = options.mask(mask);
        }
        if let Some(bias) = &bias {
            options = options.bias(bias);
        }
        if let Some(page_table) = &page_table {
            options = options.page_table(page_table);
        }
        if let (Some(queries), Some(keys)) = (&self.cu_seqlens_q, &self.cu_seqlens_k) {
            options = options.varlen(queries.values(), keys.values());
        }
        call(options)
    }

    pub fn is_varlen(&self) -> bool {
        self.cu_seqlens_q.is_some()
    }

    /// Checks the per-item options against the output's axes before the heads.
    pub fn check_batch(&self, out_shape: &[usize]) -> PyResult<()> {
        let batch = &out_shape[..out_shape.len().saturating_sub(3)];
        self.kv_lens.iter().chain(&self.q_offset).try_for_each(|numbers| numbers.check_batch(batch))
    }

    /// The output's type: `out`'s, else `out_dtype`, else q's.
    pub fn out_dtype(&self, q: &Array<'_>, out: Option<&Array<'_>>) -> PyResult<DType> {
        match (out.map(Array::dtype), self.out_dtype) {
            (Some(actual), Some(asked)) if actual != asked => Err(PyTypeError::new_err(format!(
                "out is {actual}, but out_dtype is {asked}; they must agree"
            ))),
            (actual, asked) => Ok(actual.or(asked).unwrap_or(q.dtype())),
        }
    }
}

/// The names and values of the options that are not `None`.
pub fn given<'py>(options: &Bound<'py, PyDict>) -> SmallVec<[(Object<'py>, Object<'py>); 8]> {
    options.iter().filter(|(_, value)| !value.is_none()).collect()
}

pub fn compute(value: &Object<'_>) -> PyResult<Compute> {
    let name = value.cast::<PyString>().map_err(|_| wrong_type("compute", value, "a str"))?;
    name.to_str()?.parse().map_err(to_python)
}

fn is_sequence(value: &Object<'_>) -> bool {
    value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>()
}

fn window(value: &Object<'_>) -> PyResult<(Option<usize>, Option<usize>)> {
    if !is_sequence(value) {
        return Err(wrong_type("window", value, "a pair (left, right)"));
    }
    if value.len()? != 2 {
        return Err(wrong_value("window", value, "a pair (left, right)"));
    }
    let side = |index: usize| {
        let side = value.get_item(index)?;
        if side.is_none() {
            return Ok(None);
        }
        let negative =
            |_| wrong_value("window", value, "distances that are not negative (None leaves a side open)");
        usize::try_from(integer("window", &side)?).map(Some).map_err(negative)
    };
    Ok((side(0)?, side(1)?))
}

fn page_table<'py>(value: &Object<'py>) -> PyResult<Array<'py>> {
    if is_sequence(value) {
        Numbers::read("page_table", value, integer)?;
        return Array::input("page_table", &helpers(value.py())?.call_method1("as_indices", (value,))?);
    }
    Array::input("page_table", value)
}
