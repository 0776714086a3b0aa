//! The calls of linear attention.

use eaves::{Convolution, DType, DeltaRule, Initial, Options};
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::to_python;
use crate::numbers::{Numbers, count, flag, float, integer};
use crate::{Object, host};

type Optional<'py> = Option<Object<'py>>;

fn input<'py>(name: &'static str, object: &Optional<'py>) -> PyResult<Option<Array<'py>>> {
    object.as_ref().map(|object| Array::input(name, object)).transpose()
}

fn boundaries(cu_seqlens: &Optional<'_>) -> PyResult<Option<Numbers<i64>>> {
    cu_seqlens.as_ref().map(|given| Numbers::read_flat("cu_seqlens", given, integer)).transpose()
}

/// Returns the output and the new state.
#[pyfunction]
pub fn gated_delta_rule<'py>(
    arrays: [Object<'py>; 5],
    scale: Optional<'py>,
    state: Optional<'py>,
    normalize_qk: &Object<'py>,
    cu_seqlens: Optional<'py>,
    threads: Optional<'py>,
) -> PyResult<(Object<'py>, Object<'py>)> {
    let [q, k, v, g, beta] = &arrays;
    let [q, k, v] = [Array::input("q", q)?, Array::input("k", k)?, Array::input("v", v)?];
    let (g, beta, initial) = (Array::input("g", g)?, Array::input("beta", beta)?, input("state", &state)?);
    let (queries, keys, values, g, beta) = (q.view()?, k.view()?, v.view()?, g.view()?, beta.view()?);
    let (initial, boundaries) = (initial.as_ref().map(Array::view).transpose()?, boundaries(&cu_seqlens)?);
    let mut inputs = DeltaRule::new(&queries, &keys, &values, &g, &beta)
        .normalize_qk(flag("normalize_qk", normalize_qk)?)
        .initial(initial.as_ref().map_or(Initial::Zeros, Initial::From));
    inputs = boundaries.iter().map(Numbers::values).fold(inputs, DeltaRule::cu_seqlens);
    inputs =
        scale.map(|scale| float("scale", &scale)).transpose()?.into_iter().fold(inputs, DeltaRule::scale);
    let threads = threads.map(|threads| count("threads", &threads)).transpose()?;

    let [out_shape, state_shape] = inputs.shapes().map_err(to_python)?;
    let (mut out, mut new) =
        (q.new_alike("out", &out_shape, q.dtype())?, q.new_dense("state", &state_shape, DType::F32)?);
    let work = out.elements().saturating_mul(q.size_from_end(1)).max(new.elements());
    let (out_view, new_view) = (out.view_mut()?, new.view_mut()?);
    host::run(normalize_qk.py(), Options::new(), threads, work, |options| {
        eaves::gated_delta_rule(&inputs, out_view, new_view, options)
    })?;
    Ok((q.adopt(out)?, q.adopt(new)?))
}

/// Returns the output and the new state, which with `in_place` is the given one.
#[pyfunction]
pub fn causal_conv1d<'py>(
    arrays: [Object<'py>; 2],
    bias: Optional<'py>,
    state_and_in_place: (Optional<'py>, bool),
    silu: bool,
    cu_seqlens: Optional<'py>,
    threads: Optional<'py>,
) -> PyResult<(Object<'py>, Object<'py>)> {
    let (state, in_place) = state_and_in_place;
    let [x, weight] = &arrays;
    let (x, weight) = (Array::input("x", x)?, Array::input("weight", weight)?);
    let taps = weight.size_from_end(1);
    let (bias, initial) = (input("bias", &bias)?, if in_place { None } else { input("state", &state)? });
    let (x_view, weight, boundaries) = (x.view()?, weight.view()?, boundaries(&cu_seqlens)?);
    let (bias, initial) =
        (bias.as_ref().map(Array::view).transpose()?, initial.as_ref().map(Array::view).transpose()?);
    let otherwise = if in_place { Initial::InPlace } else { Initial::Zeros };
    let mut inputs = Convolution::new(&x_view, &weight)
        .silu(silu)
        .initial(initial.as_ref().map_or(otherwise, Initial::From));
    inputs = bias.iter().fold(inputs, Convolution::bias);
    inputs = boundaries.iter().map(Numbers::values).fold(inputs, Convolution::cu_seqlens);
    let threads = threads.map(|threads| count("threads", &threads)).transpose()?;

    let [out_shape, state_shape] = inputs.shapes().map_err(to_python)?;
    let mut out = x.new_dense("out", &out_shape, x.dtype())?;
    let mut new = match state.filter(|_| in_place) {
        Some(state) => Array::output("state", &state)?,
        None => x.new_dense("state", &state_shape, x.dtype())?,
    };
    let work = out.elements().max(new.elements()).saturating_mul(taps);
    let (out_view, new_view) = (out.view_mut()?, new.view_mut()?);
    host::run(x.object().py(), Options::new(), threads, work, |options| {
        eaves::causal_conv1d(&inputs, out_view, Some(new_view), options)
    })?;
    if in_place {
        new.mark_written()?;
    }
    Ok((x.adopt(out)?, x.adopt(new)?))
}
