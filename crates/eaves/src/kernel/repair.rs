//! Attending to a chunk of keys, and again with care in the rare case that the result is not finite.
//!
//! A hidden key has weight zero, but zero times NaN is NaN. So the second attempt takes as zero the values that
//! the product cannot hold as finite numbers, in the same order of operations, and then adds them to just the
//! rows that see them.

use std::ops::Range;

use super::forward::Workspace;
use super::masking::{KeyBits, seen_among};
use super::state::State;
use super::{Context, Filter, product};
use crate::base::{Real, Rows, cut};
use crate::isa::{KEY_TILE, Kernel};
use crate::kv::Sequence;
use crate::mask::Queries;

/// Columns of the values whose left-out keys are gathered at once.
const COLUMNS: usize = 64;

/// One attempt at the chunk, with this kernel and this filter on the values.
pub(super) type Attempt<'a, T> =
    dyn FnMut(&'static Kernel, Filter<T>, &mut Workspace<&mut [T]>, &mut State<'_, T>) + 'a;

/// Unless it `repairs`, a result that is not finite may be wrong.
#[inline]
pub(super) fn attend<T: Real>(
    context: &Context<'_, T>,
    (queries, keys): (&Queries, &Range<usize>),
    (kernel, repairs): (&'static Kernel, bool),
    buffers: &mut Workspace<&mut [T]>,
    result: &mut State<'_, T>,
    attempt: &mut Attempt<'_, T>,
) {
    let (routines, rows, product) = (context.routines, queries.len(), product::of::<T>(kernel));
    attempt(kernel, Filter::All, buffers, result);
    let is_finite = !repairs || routines.all_finite(&result.weighted[..rows * result.stride]);
    if !is_finite {
        let filter = Filter::Below(product.largest());
        attempt(kernel, filter, buffers, result);
        for (index, group) in queries.groups().enumerate() {
            let sums = &mut result.weighted[index * group.len() * result.stride..];
            add_left_out(
                context,
                (&group, context.v.skip_heads(index)),
                keys.clone(),
                filter,
                buffers.v,
                sums,
            );
        }
    }

    // Rows that a quantised product could not represent take floats, each by itself.
    let Some(smallest) = product.smallest() else { return };
    let failed = |result: &mut State<'_, T>, row: usize| {
        let sum = result.get(row).sum;
        let tiny = sum != T::ZERO && result.values(row).iter().all(|value| value.abs() < smallest);
        tiny || !sum.is_finite() || !is_finite && !routines.all_finite(result.values(row))
    };
    if (0..rows).any(|row| failed(result, row)) {
        let fallback = std::mem::take(&mut buffers.fallback);
        let mut exact = result.alike(fallback);
        attend(context, (queries, keys), (context.geometry.floats, repairs), buffers, &mut exact, attempt);
        for row in 0..rows {
            if failed(result, row) {
                result.values(row).copy_from_slice(exact.values(row));
                result.set(row, exact.get(row));
            }
        }
        buffers.fallback = fallback;
    }
}

/// Makes each element that a visible, left-out value belongs to infinite or NaN, as that value would. By working
/// on bits it costs less than the products did, however many values were left out.
#[cold]
#[inline(never)]
fn add_left_out<T: Real>(
    context: &Context<'_, T>,
    (queries, values): (&Queries, Sequence<'_>),
    keys: Range<usize>,
    filter: Filter<T>,
    copy: &mut [T],
    sums: &mut [T],
) {
    let stride = context.padded(context.spec.v.width);
    for keys in cut(keys, KEY_TILE) {
        context.stage(values.list(keys.clone(), &mut Rows::new()), Filter::All, copy, stride);
        for columns in cut(0..context.spec.v.width, COLUMNS) {
            // For each column, the keys that push it to +inf and to -inf. NaN does both.
            let mut pushes: [[KeyBits; 2]; COLUMNS] = [[0; 2]; COLUMNS];
            for (key, values) in copy.chunks(stride).take(keys.len()).enumerate() {
                for (&value, [up, down]) in values[columns.clone()].iter().zip(&mut pushes) {
                    if !filter.admits(value) {
                        let (negative, positive) = (value < T::ZERO, value > T::ZERO);
                        *up |= KeyBits::from(!negative) << key;
                        *down |= KeyBits::from(!positive) << key;
                    }
                }
            }
            let left_out = pushes.as_flattened().iter().fold(0, |all, keys| all | keys);
            for (row, (head, query)) in queries.iter().enumerate().filter(|_| left_out != 0) {
                let seen = seen_among(context, (head, query), &keys, left_out);
                for (sum, [up, down]) in sums[row * stride..][columns.clone()].iter_mut().zip(&pushes) {
                    let push = |keys: KeyBits| if seen & keys != 0 { T::INFINITY } else { T::ZERO };
                    if seen & (up | down) != 0 {
                        *sum += push(*up) - push(*down);
                    }
                }
            }
        }
    }
}
