//! Filling a whole array, with zeros or with another array converted or rotated.

use super::Options;
use crate::base::{DType, Real, Result, Rows, Tensor, TensorMut, View, ViewMut, check_apart, ensure};
use crate::exec::Team;
use crate::isa::{Isa, with_isa};
use crate::kv::{Format, rotate};
use crate::micro::MAX_STRIP;
use crate::spec::check_conversion;

/// Elements that one task writes, unless a single row has more.
const TASK_ELEMENTS: usize = 1 << 14;

/// Copies an array into one of another type that stores keys and values. A block format is quantised as ggml does it,
/// and fp8 saturates. A row of `E` numbers is `E / 32` blocks. Of the options, only the back end, the threads, the
/// executor and the interrupt check apply.
///
/// ```
/// use eaves::{Options, Q8_0, View, ViewMut};
///
/// let row: [f32; 64] = std::array::from_fn(|index| index as f32 - 127.0);
/// let mut blocks = [Q8_0::default(); 2];
/// eaves::convert(&View::new(&row, &[1, 64])?, ViewMut::new(&mut blocks, &[1, 2])?, &Options::new())?;
/// assert_eq!(blocks[0].to_f32(), row[..32]);
/// # Ok::<(), eaves::Error>(())
/// ```
pub fn convert(from: &View<'_>, mut to: ViewMut<'_>, options: &Options<'_>) -> Result<()> {
    for (name, dtype) in [("the source", from.dtype()), ("the target", to.dtype())] {
        ensure!(Format::of(dtype).is_some(), Type, "{name} is {dtype}, but must be {}", Format::CHOICES);
    }
    check_conversion(from.form(), to.view().form())?;
    check_apart(&[Some(("the target", to.view()))], &[Some(("the source", from))])?;
    let (isa, team) =
        (options.isa([from.dtype(), to.dtype()] == [DType::F64; 2])?, Team::new(options.threading, false)?);
    with_isa!(isa, |isa| fill(&mut to, Some(from), isa, team))
}

/// Writes `from`, which has the same numbers, or else zeros.
pub(super) fn fill<T: Real>(
    to: &mut ViewMut<'_>,
    from: Option<&View<'_>>,
    isa: &Isa<T>,
    team: Team<'_>,
) -> Result<()> {
    fill_through(to, from, isa, team, |_, _, _| ())
}

/// Writes `from`, which has the same shape, with each row rotated.
pub(super) fn fill_rotated<T: Real>(
    to: &mut ViewMut<'_>,
    from: &View<'_>,
    isa: &Isa<T>,
    team: Team<'_>,
) -> Result<()> {
    fill_through(to, Some(from), isa, team, rotate)
}

/// `change` gets the rows on their way, with their stride and width.
fn fill_through<T: Real>(
    to: &mut ViewMut<'_>,
    from: Option<&View<'_>>,
    isa: &Isa<T>,
    team: Team<'_>,
    change: fn(&mut [T], usize, usize),
) -> Result<()> {
    if to.view().is_empty() {
        return Ok(());
    }
    let (to, from) = (TensorMut::new(to, Tensor::whole(to.view())), from.map(Tensor::whole));
    let (shape, stride) = (to.layout(), isa.geometry.padded(to.layout().numbers()));
    let per_task = (TASK_ELEMENTS / stride).clamp(1, MAX_STRIP);
    let (heads, parts) = (shape.heads(), shape.rows().div_ceil(per_task));
    let tasks = shape.items() * heads * parts;
    team.sized_for((tasks * per_task) as f64 * stride as f64 * 8.0).for_each(tasks, &|task, scratch| {
        let (item, head, first) = (task / parts / heads, task / parts % heads, task % parts * per_task);
        let (rows, mut list) = (first..shape.rows().min(first + per_task), Rows::new());
        // SAFETY: each task has rows of its own.
        let mut plane = unsafe { to.claim(item) };
        let Some(from) = &from else {
            plane.list(&mut list, head..head + 1, rows).copy_from(&Rows::new());
            return Ok(());
        };
        let [buffer] = scratch.carve::<T, _>([rows.len() * stride])?;
        isa.routines.widen(list.run(&from.item(item), head, rows.clone()), T::ONE, buffer, stride);
        change(buffer, stride, shape.numbers());
        isa.routines.narrow(
            buffer,
            stride,
            &[T::ONE; MAX_STRIP],
            &plane.list(&mut list, head..head + 1, rows),
        );
        Ok(())
    })
}
