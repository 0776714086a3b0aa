//! Checks of the options, against the arrays that they go with.

use super::Problem;
use crate::backend::list;
use crate::error::ensure;
use crate::{Compute, DType, Result};

/// Checks the scales of keys or values. They are used in `dtype`, so must be normal numbers there.
#[inline(never)]
pub(crate) fn check_scales(name: &str, scales: Option<&[f64]>, heads: usize, dtype: DType) -> Result<()> {
    let Some(scales) = scales else { return Ok(()) };
    ensure!(
        scales.len() == 1 || scales.len() == heads,
        Value,
        "{name} has {} values, but needs 1, or one for each of {heads} heads",
        scales.len()
    );
    scales.iter().try_for_each(|&scale| check_positive(name, scale, dtype))
}

#[inline(never)]
fn check_positive(name: &str, value: f64, dtype: DType) -> Result<()> {
    let normal = if dtype == DType::F64 { value.is_normal() } else { (value as f32).is_normal() };
    ensure!(
        normal && value > 0.0,
        Value,
        "{name} is {value:?}, but must be finite and positive, within the range of the type computed in"
    );
    Ok(())
}

#[inline(never)]
pub(super) fn check(problem: &Problem<'_>) -> Result<()> {
    let (options, dtype) = (problem.options, problem.q.dtype());
    let (items, heads, keys) = (problem.items(), problem.heads(), problem.keys);
    if let Some(mask) = options.mask {
        ensure!(
            mask.dtype() == DType::Bool,
            Type,
            "mask is {}, but must be bool; pass numbers as bias",
            mask.dtype()
        );
    }
    if let Some(bias) = options.bias {
        ensure!(
            bias.dtype().is_wide_float(),
            Type,
            "bias is {}, but must be f32, bf16, f16 or f64",
            bias.dtype()
        );
    }
    for (name, values) in [("kv_lens", options.kv_lens), ("q_offset", options.q_offset)] {
        let count = values.map_or(1, <[_]>::len);
        ensure!(
            count == 1 || count == items,
            Value,
            "{name} has {count} values, but needs 1, or one for each of {items} batch items"
        );
    }
    for &length in options.kv_lens.unwrap_or_default() {
        ensure!(
            (0..=keys as i64).contains(&length),
            Value,
            "kv_lens holds {length}, but must be from 0 to the {keys} keys"
        );
    }
    for (name, values) in [("alibi_slopes", options.alibi_slopes), ("sinks", options.sinks)] {
        let count = values.map_or(heads, <[_]>::len);
        ensure!(count == heads, Value, "{name} has {count} values, but needs one for each of {heads} heads");
    }
    for &slope in options.alibi_slopes.unwrap_or_default() {
        ensure!(slope.is_finite(), Value, "alibi_slopes holds {slope}, but must be finite");
    }
    if let Some(cap) = options.softcap {
        check_positive("softcap", cap, dtype)?;
    }
    let dropout = options.dropout.0;
    ensure!((0.0..=1.0).contains(&dropout), Value, "dropout_p is {dropout}, but must be from 0 to 1");
    check_scales("k_scale", options.k_scale, problem.k.heads, dtype)?;
    check_scales("v_scale", options.v_scale, problem.v.heads, dtype)?;

    let (compute, backend) = (options.compute, problem.backend);
    ensure!(
        compute == Compute::Auto || !problem.is_double(),
        Value,
        "compute is {compute}, but with f64 inputs the only choice is auto"
    );
    ensure!(
        compute != Compute::BF16 || problem.tables.bf16.is_some(),
        Unsupported,
        "compute is bf16, but the {backend} back end has no bf16 products on this CPU; the choices are {}",
        list(&backend.compute_types())
    );
    Ok(())
}
