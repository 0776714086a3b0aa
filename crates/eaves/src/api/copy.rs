//! Filling a whole array, with zeros or with another array converted.

use crate::base::{Real, Result, Rows, Tensor, TensorMut, View, ViewMut};
use crate::exec::Team;
use crate::isa::Isa;
use crate::micro::MAX_STRIP;

/// Elements that one task writes, unless a single row has more.
const TASK_ELEMENTS: usize = 1 << 14;

/// Writes `from`, which has the same shape, or else zeros.
pub(super) fn fill<T: Real>(
    to: &mut ViewMut<'_>,
    from: Option<&View<'_>>,
    isa: &Isa<T>,
    team: Team<'_>,
) -> Result<()> {
    if to.view().is_empty() {
        return Ok(());
    }
    let (to, from) = (TensorMut::new(to, Tensor::whole(to.view())), from.map(Tensor::whole));
    let (shape, stride) = (to.layout(), isa.geometry.padded(to.layout().width()));
    let per_task = (TASK_ELEMENTS / stride).clamp(1, MAX_STRIP);
    let (heads, parts) = (shape.heads(), shape.rows().div_ceil(per_task));
    let tasks = shape.items() * heads * parts;
    team.sized_for((tasks * per_task) as f64 * stride as f64 * 8.0).for_each(tasks, &|task, scratch| {
        let (item, head, first) = (task / parts / heads, task / parts % heads, task % parts * per_task);
        let (rows, mut list) = (first..shape.rows().min(first + per_task), Rows::new());
        let [buffer] = scratch.carve::<T, _>([rows.len() * stride])?;
        match &from {
            Some(from) => {
                isa.routines.widen(list.run(&from.item(item), head, rows.clone()), T::ONE, buffer, stride)
            }
            None => buffer.fill(T::ZERO),
        }
        // SAFETY: each task has rows of its own.
        let mut plane = unsafe { to.claim(item) };
        isa.routines.narrow(
            buffer,
            stride,
            &[T::ONE; MAX_STRIP],
            &plane.list(&mut list, head..head + 1, rows),
        );
        Ok(())
    })
}
