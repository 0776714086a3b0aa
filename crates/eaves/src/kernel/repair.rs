//! Attending to a chunk of keys, and again with care in the rare case that the result is not finite.
//!
//! A hidden key has weight zero, but zero times NaN is NaN. So the second attempt takes such values as
//! zero, in the same order of operations, and then adds them to just the rows that see them.

use std::ops::Range;

use super::{Buffers, Context, Partial, Values, decode, prefill};
use crate::plan::Kernel;
use crate::real::Real;
use crate::tensor::Rows;
use crate::visibility::{KEY_TILE, Queries, cut};

/// Below this, int16's scales run into the bottom of f32's range.
const INT16_SMALLEST: f64 = 1e-20;

/// `second` is a buffer like `result`'s, which only int16 needs.
pub(super) fn attend<T: Real>(
    context: &Context<'_, T>,
    queries: &Queries,
    keys: Range<usize>,
    kernel: Kernel,
    buffers: &mut Buffers<'_, T>,
    result: &mut Partial<'_, T>,
    second: &mut [T],
) {
    let (routines, rows) = (context.routines, queries.len());
    let careful = if kernel == Kernel::PrefillInt16 { Values::Scalable } else { Values::Finite };
    for values in [Values::AsStored, careful] {
        match kernel {
            Kernel::Decode => decode::attend(context, queries, keys.clone(), values, buffers, result),
            _ => prefill::attend(context, queries, keys.clone(), (kernel, values), buffers, result),
        }
        if values == careful {
            add_left_out(context, queries, keys.clone(), careful, buffers.v, result);
        } else if routines.all_finite(&result.weighted[..rows * result.stride]) {
            break;
        }
    }
    if kernel != Kernel::PrefillInt16 {
        return;
    }

    // Rows that integers could not represent take f32, each by itself.
    let failed = |result: &mut Partial<'_, T>, row: usize| {
        let sum = result.sum[row];
        let tiny = sum != T::ZERO && result.row(row).iter().all(|value| value.abs() < T::of(INT16_SMALLEST));
        tiny || !sum.is_finite() || !routines.all_finite(result.row(row))
    };
    if (0..rows).any(|row| failed(result, row)) {
        let mut exact = Partial::new(second, result.max.len(), result.stride);
        attend(context, queries, keys, Kernel::Prefill, buffers, &mut exact, &mut []);
        for row in 0..rows {
            if failed(result, row) {
                result.row(row).copy_from_slice(exact.row(row));
                (result.max[row], result.sum[row]) = (exact.max[row], exact.sum[row]);
            }
        }
    }
}

/// Makes each element that a visible, left-out value belongs to infinite or NaN, as that value would.
fn add_left_out<T: Real>(
    context: &Context<'_, T>,
    queries: &Queries,
    keys: Range<usize>,
    values: Values,
    copy: &mut [T],
    result: &mut Partial<'_, T>,
) {
    let stride = result.stride;
    for keys in cut(keys, KEY_TILE) {
        context.stage(context.v.list(keys.clone(), &mut Rows::new()), Values::AsStored, copy, stride);
        for (index, key) in keys.enumerate() {
            let value = &mut copy[index * stride..][..stride];
            if value.iter().all(|&element| values.admits(element)) {
                continue;
            }
            value.iter_mut().for_each(|element| {
                *element = if values.admits(*element) { T::ZERO } else { *element * T::INFINITY }
            });
            for (row, (head, query)) in queries.iter().enumerate() {
                if context.scene.sees::<T>(head, query, key) {
                    context.routines.blend(result.row(row), T::ONE, value, T::ONE);
                }
            }
        }
    }
}
