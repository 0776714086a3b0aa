//! The keyword options of a call, read from a dict.

use eaves::{Compute, DType, Options, View};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use smallvec::SmallVec;

use crate::Object;
use crate::array::{Array, helpers, read_dtype};
use crate::error::{to_python, wrong_type, wrong_value};
use crate::numbers::{Numbers, bits, count, flag, float, integer};

/// Declares [`Settings`] from a table of `name: type = reader`. An option's name is its keyword in Python
/// and its field, which is `None` unless it was given. The core has a method of that name too, for:
/// - `values`, which it takes as they are;
/// - `lists` of numbers, which it borrows;
/// - `arrays`, of which it borrows a view.
///
/// `others` are applied one by one.
macro_rules! settings {
    (
        values { $($value:ident: $Value:ty = $read_value:expr,)* }
        lists { $($list:ident: $Number:ty = $read_list:expr,)* }
        arrays { $($array:ident = $read_array:expr,)* }
        others { $($other:ident: $Other:ty = $read_other:expr,)* }
    ) => {
        /// Owns what the core's [`Options`] borrow.
        #[derive(Default)]
        pub struct Settings<'py> {
            $(pub $value: Option<$Value>,)*
            $(pub $list: Option<Numbers<$Number>>,)*
            $(pub $array: Option<Array<'py>>,)*
            $(pub $other: Option<$Other>,)*
        }

        impl<'py> Settings<'py> {
            pub fn set(&mut self, name: &str, given: &Object<'py>) -> PyResult<()> {
                match name {
                    $(stringify!($value) => self.$value = Some($read_value(stringify!($value), given)?),)*
                    $(stringify!($list) => self.$list = Some($read_list(stringify!($list), given)?),)*
                    $(stringify!($array) => self.$array = Some($read_array(stringify!($array), given)?),)*
                    $(stringify!($other) => self.$other = Some($read_other(stringify!($other), given)?),)*
                    _ => return Err(PyTypeError::new_err(format!("{name} is not an option of eaves.attention"))),
                }
                Ok(())
            }

            /// Lends the core's options to `call`. Threads are left to [`crate::host`].
            pub fn with_options<T>(&self, call: impl FnOnce(Options<'_>) -> PyResult<T>) -> PyResult<T> {
                $(let $array = self.$array.as_ref().map(Array::view).transpose()?;)*
                call(self.options([$($array.as_ref()),*]))
            }

            /// Not inlined, because each step leaves a copy in the frame, and the caller may have little stack.
            #[inline(never)]
            fn options<'a>(&'a self, [$($array),*]: [Option<&'a View<'a>>; [$(stringify!($array)),*].len()]) -> Options<'a> {
                let mut options = self.joint_options();
                $(if let Some(value) = self.$value { options = options.$value(value); })*
                $(if let Some(list) = &self.$list { options = options.$list(list.values()); })*
                $(if let Some(view) = $array { options = options.$array(view); })*
                options
            }
        }
    };
}

settings! {
    values {
        causal: bool = flag,
        scale: f64 = float,
        softcap: f64 = float,
        compute: Compute = compute,
        flush_denormals: bool = flag,
    }
    lists {
        kv_lens: i64 = per_item,
        q_offset: i64 = per_item,
        alibi_slopes: f64 = per_head,
        sinks: f64 = per_head,
        k_scale: f64 = per_head,
        v_scale: f64 = per_head,
    }
    arrays {
        mask = Array::input,
        bias = Array::input,
        page_table = page_table,
    }
    others {
        window: (Option<usize>, Option<usize>) = window,
        dropout_p: f64 = float,
        seed: u64 = bits,
        cu_seqlens_q: Numbers<i64> = boundaries,
        cu_seqlens_k: Numbers<i64> = boundaries,
        threads: usize = count,
        return_lse: bool = flag,
        out: Object<'py> = any,
        out_dtype: DType = read_dtype,
    }
}

impl<'py> Settings<'py> {
    pub fn read(options: &Bound<'py, PyDict>) -> PyResult<Self> {
        Self::from_given(&given(options))
    }

    /// [`read`](Self::read), for calls that go deep: `?` would leave several copies on the stack.
    #[inline(never)]
    pub fn boxed(options: &Bound<'py, PyDict>) -> PyResult<Box<Self>> {
        Self::read(options).map(Box::new)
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

    /// The options that the core takes in pairs.
    fn joint_options(&self) -> Options<'_> {
        let (left, right) = self.window.unwrap_or_default();
        let options = Options::new()
            .window(left, right)
            .dropout(self.dropout_p.unwrap_or_default(), self.seed.unwrap_or_default());
        match (&self.cu_seqlens_q, &self.cu_seqlens_k) {
            (Some(queries), Some(keys)) => options.varlen(queries.values(), keys.values()),
            _ => options,
        }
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

fn per_item(name: &'static str, value: &Object<'_>) -> PyResult<Numbers<i64>> {
    Numbers::read(name, value, integer)
}

fn per_head(name: &'static str, value: &Object<'_>) -> PyResult<Numbers<f64>> {
    Numbers::read_flat(name, value, float)
}

fn boundaries(name: &'static str, value: &Object<'_>) -> PyResult<Numbers<i64>> {
    Numbers::read_flat(name, value, integer)
}

fn any<'py>(_: &str, value: &Object<'py>) -> PyResult<Object<'py>> {
    Ok(value.clone())
}

pub fn compute(name: &str, value: &Object<'_>) -> PyResult<Compute> {
    let text = value.cast::<PyString>().map_err(|_| wrong_type(name, value, "a str"))?;
    text.to_str()?.parse().map_err(to_python)
}

fn is_sequence(value: &Object<'_>) -> bool {
    value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>()
}

fn window(name: &str, value: &Object<'_>) -> PyResult<(Option<usize>, Option<usize>)> {
    if !is_sequence(value) {
        return Err(wrong_type(name, value, "a pair (left, right)"));
    }
    if value.len()? != 2 {
        return Err(wrong_value(name, value, "a pair (left, right)"));
    }
    let side = |index: usize| {
        let side = value.get_item(index)?;
        if side.is_none() {
            return Ok(None);
        }
        let negative =
            |_| wrong_value(name, value, "distances that are not negative (None leaves a side open)");
        usize::try_from(integer(name, &side)?).map(Some).map_err(negative)
    };
    Ok((side(0)?, side(1)?))
}

fn page_table<'py>(name: &'static str, value: &Object<'py>) -> PyResult<Array<'py>> {
    if is_sequence(value) {
        Numbers::read(name, value, integer)?;
        return Array::input(name, &helpers(value.py())?.call_method1("as_indices", (value,))?);
    }
    Array::input(name, value)
}
