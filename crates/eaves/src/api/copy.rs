//! Filling a whole array, with zeros or with another array converted or rotated.

use std::ops::Range;

use super::Options;
use crate::base::{DType, Real, Result, Rows, Tensor, TensorMut, View, ViewMut, check_apart, ensure, error};
use crate::exec::{Scratch, Team};
use crate::isa::{Isa, with_isa};
use crate::kv::{Format, rotate};
use crate::micro::MAX_STRIP;
use crate::spec::check_conversion;

/// Elements that one task writes, unless a single row has more.
const TASK_ELEMENTS: usize = 1 << 14;

/// Copies an array into one of another type that stores keys and values. A block format is quantised as ggml does it.
/// A row of `E` numbers is `E / 32` blocks. A finite number beyond the target's range is an error, and nothing is
/// written. Of the options, only the back end, the threads, the executor and the interrupt check apply.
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
        ensure!(Format::of(dtype).is_some(), Type, "{name} is {dtype}, but must be {}", Format::choices());
    }
    check_conversion(from.form(), to.view().form())?;
    check_apart(&[Some(("the target", to.view()))], &[Some(("the source", from))])?;
    let (isa, team) =
        (options.isa([from.dtype(), to.dtype()] == [DType::F64; 2])?, Team::new(options.threading, false)?);
    if let Some(format) = Format::of(to.dtype()).filter(|format| !format.has_range_of(from.dtype())) {
        let isa = options.isa(from.dtype() == DType::F64)?;
        with_isa!(isa, |isa| check_range(from, format, isa, team))?;
    }
    with_isa!(isa, |isa| fill(&mut to, Some(from), isa, team))
}

fn check_range<T: Real>(from: &View<'_>, format: Format, isa: &Isa<T>, team: Team<'_>) -> Result<()> {
    if from.is_empty() {
        return Ok(());
    }
    let from = Tensor::whole(from);
    for_strips(&from, isa, team, &|[item, head], rows, stride, scratch| {
        let [buffer] = scratch.carve::<T, _>([rows.len() * stride])?;
        isa.routines.widen(Rows::new().run(&from.item(item), head, rows), T::ONE, buffer, stride);
        let Some(number) = format.overflowing(buffer, T::ONE) else { return Ok(()) };
        Err(error!(
            Value,
            "the source holds {number:?}, but {} holds at most {:?}; divide it by a scale, and give that to \
             attention as k_scale or v_scale",
            format.dtype(),
            format.largest() as f32
        ))
    })
}

/// Gets an item and a head, some of their rows, and the stride of a padded row.
type StripTask<'a> = dyn Fn([usize; 2], Range<usize>, usize, &mut Scratch) -> Result<()> + Sync + 'a;

/// Runs tasks that have each row of an array once between them. It must not be empty.
fn for_strips<T: Real>(shape: &Tensor<'_>, isa: &Isa<T>, team: Team<'_>, task: &StripTask<'_>) -> Result<()> {
    let stride = isa.geometry.padded(shape.numbers());
    let per_task = (TASK_ELEMENTS / stride).clamp(1, MAX_STRIP);
    let (heads, parts) = (shape.heads(), shape.rows().div_ceil(per_task));
    let tasks = shape.items() * heads * parts;
    team.sized_for((tasks * per_task) as f64 * stride as f64 * 8.0).for_each(tasks, &|index, scratch| {
        let (item, head, first) = (index / parts / heads, index / parts % heads, index % parts * per_task);
        task([item, head], first..shape.rows().min(first + per_task), stride, scratch)
    })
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
    let shape = to.layout();
    for_strips(shape, isa, team, &|[item, head], rows, stride, scratch| {
        let mut list = Rows::new();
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
