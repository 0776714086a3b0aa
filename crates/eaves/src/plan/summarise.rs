//! Reading a dense mask or bias on the call's threads.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use crate::base::{Result, Tensor, collected};
use crate::exec::Team;
use crate::isa::AnyIsa;
use crate::mask::Summary;

/// About this many elements are read by one task.
const TASK_ELEMENTS: usize = 1 << 16;
/// What a row costs however short it is, in multiply-adds.
const ROW_WORK: f64 = 1000.0;

/// With `hides_faint`, see [`faint_bias`](crate::micro::faint_bias).
pub(crate) fn summarise(
    array: &Tensor<'_>,
    hides_faint: bool,
    isa: AnyIsa,
    team: Team<'_>,
) -> Result<Summary> {
    let distinct = array.distinct();
    let mut summary = Summary::blank(&distinct)?;
    let ((grid, segments), keys) = (summary.parts_mut(), distinct.width());
    let (rows, per_task) =
        (segments.len() / grid.segments_per_row, (TASK_ELEMENTS / keys.max(1)).clamp(1, 1024));
    let parts =
        collected(segments.chunks_mut(per_task * grid.segments_per_row).map(|part| Ok(Mutex::new(part))))?;
    let has_faint = AtomicBool::new(false);
    team.sized_for(rows as f64 * (keys as f64 + ROW_WORK)).for_each(parts.len(), &|task, _| {
        let mut part = parts[task].lock().unwrap_or_else(PoisonError::into_inner);
        if grid.read(isa, (&distinct, hides_faint), task * per_task, &mut part) {
            has_faint.store(true, Relaxed);
        }
        Ok(())
    })?;
    drop(parts);
    summary.drop_repeated_rows();
    summary.has_faint = has_faint.into_inner();
    Ok(summary)
}
