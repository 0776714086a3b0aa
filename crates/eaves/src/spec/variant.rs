//! The options that define a call's result, and their checks.

use super::{Compute, MaskFunction, ScoreOps, Spec};
use crate::base::{DType, Result, ensure};

/// Arithmetic operations of dropout, for each weight.
const DROPOUT_COST: usize = 13;

/// A variant of attention. [`Options`](crate::Options) documents each field.
#[derive(Clone, Default)]
pub(crate) struct Variant<'a> {
    pub causal: bool,
    pub window: (Option<usize>, Option<usize>),
    pub kv_lens: Option<&'a [i64]>,
    pub q_offset: Option<&'a [i64]>,
    pub varlen: Option<(&'a [i64], &'a [i64])>,
    /// The queries and keys of a block, if there is a block mask.
    pub block_size: Option<[usize; 2]>,
    pub mask_function: Option<&'a dyn MaskFunction>,
    pub scale: Option<f64>,
    pub score_ops: ScoreOps<'a>,
    pub sinks: Option<&'a [f64]>,
    /// The probability and the seed.
    pub dropout: (f64, u64),
    pub k_scale: Option<&'a [f64]>,
    pub v_scale: Option<&'a [f64]>,
    pub compute: Compute,
    pub keep_denormals: bool,
    pub mixed_dtypes: bool,
}

impl Variant<'_> {
    /// Arithmetic operations for each score, beyond the products and the softmax.
    pub fn cost(&self) -> usize {
        let dropout = if self.dropout.0 > 0.0 { DROPOUT_COST } else { 0 };
        self.score_ops.iter().map(|op| op.cost()).sum::<usize>() + dropout
    }
}

/// One value for all, or one each.
pub(crate) fn each<T: Copy>(values: Option<&[T]>, index: usize) -> Option<T> {
    values.map(|values| values[if values.len() == 1 { 0 } else { index }])
}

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
pub(super) fn check_positive(name: &str, value: f64, dtype: DType) -> Result<()> {
    let normal = if dtype == DType::F64 { value.is_normal() } else { (value as f32).is_normal() };
    ensure!(
        normal && value > 0.0,
        Value,
        "{name} is {value:?}, but must be finite and positive, within the range of the type computed in"
    );
    Ok(())
}

#[inline(never)]
pub(super) fn check_per_head(name: &str, values: &[f64], heads: usize) -> Result<()> {
    let count = values.len();
    ensure!(count == heads, Value, "{name} has {count} values, but needs one for each of {heads} heads");
    Ok(())
}

#[inline(never)]
pub(super) fn check(spec: &Spec<'_>) -> Result<()> {
    let (variant, items, keys) = (spec.variant, spec.items, spec.keys);
    for (name, values) in [("kv_lens", variant.kv_lens), ("q_offset", variant.q_offset)] {
        let count = values.map_or(1, <[_]>::len);
        ensure!(
            count == 1 || count == items,
            Value,
            "{name} has {count} values, but needs 1, or one for each of {items} batch items"
        );
    }
    for &length in variant.kv_lens.unwrap_or_default() {
        ensure!(
            (0..=keys as i64).contains(&length),
            Value,
            "kv_lens holds {length}, but must be from 0 to the {keys} keys"
        );
    }
    variant.score_ops.iter().try_for_each(|op| op.check(spec))?;
    if let Some(sinks) = variant.sinks {
        check_per_head("sinks", sinks, spec.heads)?;
    }
    let dropout = variant.dropout.0;
    ensure!((0.0..=1.0).contains(&dropout), Value, "dropout_p is {dropout}, but must be from 0 to 1");
    check_scales("k_scale", variant.k_scale, spec.k.heads, spec.q_dtype)?;
    check_scales("v_scale", variant.v_scale, spec.v.heads, spec.q_dtype)?;
    let compute = variant.compute;
    ensure!(
        compute == Compute::Auto || !spec.is_double(),
        Value,
        "compute is {compute}, but with f64 inputs the only choice is auto"
    );
    Ok(())
}
