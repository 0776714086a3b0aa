//! Moving the running sums of the gradients between their arrays and a task's buffers.
//!
//! A sum goes on from where the last block left it, so its bits do not depend on how the work is cut into blocks.

use super::Backward;
use crate::base::{MOST_ROWS, Real, Rows, TensorMut};
use crate::kernel::Context;
use crate::kernel::tile::TileIndex;
use crate::mask::Queries;

/// Lists these rows of a gradient: none, if it is not wanted.
pub(super) fn list<'r, 'a>(
    gradient: &'a Option<TensorMut<'_>>,
    item: usize,
    rows: &Queries,
    list: &'r mut Rows<'a>,
) -> &'r Rows<'a> {
    match gradient {
        Some(gradient) => rows.list(&gradient.layout().item(item), list),
        None => list.clear(),
    }
}

/// Reads these rows into lines of whole vectors.
///
/// # Safety
/// No other task may write those rows of `gradient` meanwhile.
#[inline(never)]
pub(super) unsafe fn load<T: Real>(
    context: &Context<'_, T>,
    gradient: &Option<TensorMut<'_>>,
    rows: &Queries,
    sums: &mut [T],
) {
    let Some(width) = gradient.as_ref().map(|gradient| gradient.layout().width()) else { return };
    context.routines.widen(
        list(gradient, context.item, rows, &mut Rows::new()),
        T::ONE,
        sums,
        context.padded(width),
    );
    context.packed(rows.len(), width, width * size_of::<T>());
}

/// Writes them back.
///
/// # Safety
/// No other task may use those rows of `gradient` meanwhile.
#[inline(never)]
pub(super) unsafe fn store<T: Real>(
    context: &Context<'_, T>,
    gradient: &Option<TensorMut<'_>>,
    rows: &Queries,
    sums: &[T],
) {
    let Some(gradient) = gradient else { return };
    // SAFETY: the caller's promise.
    let (mut plane, mut list) = (unsafe { gradient.claim(context.item) }, Rows::new());
    let (to, stride) =
        (plane.list(&mut list, rows.heads(), rows.rows.clone()), context.padded(gradient.layout().width()));
    context.routines.narrow(sums, stride, &[T::ONE; MOST_ROWS], &to);
    context.wrote(rows.len(), size_of::<T>());
}

impl<T: Real> Backward<'_, T> {
    /// # Safety
    /// No other task may use the bias's gradient at the tile's queries and keys meanwhile.
    pub(super) unsafe fn add_bias_gradient(
        &self,
        index: &TileIndex<'_, T>,
        d_scores: &[T],
        by_query: &mut [T],
        by_key: &mut [T],
    ) {
        let Some(gradient) = &self.gradients.bias else { return };
        let (context, keys) = (index.context, &index.tile.keys);
        let (width, stride) = (context.padded(index.queries.len()), context.padded(keys.len()));
        by_key[..d_scores.len()].copy_from_slice(d_scores);
        context.routines.transpose(by_key, stride, width, by_query);
        // SAFETY: the caller's promise.
        let mut plane = unsafe { gradient.claim(context.item) };
        for ((head, query), row) in index.queries.iter().zip(by_query.chunks(stride)) {
            context.routines.axpby(plane.slice(head, query, keys.clone()), T::ONE, row, T::ONE);
        }
    }
}
