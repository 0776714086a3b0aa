//! Reading a dense mask, a block mask or a bias on the call's threads.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::base::{Result, Tensor};
use crate::exec::Team;
use crate::isa::AnyIsa;
use crate::mask::{Summary, SummaryShape};
use crate::micro::RowSummary;
use crate::spec::Spec;

/// About this many elements are read by one task.
const TASK_ELEMENTS: usize = 1 << 16;
/// What a row costs however short it is, in multiply-adds.
const ROW_WORK: f64 = 1000.0;
/// A block's state takes as long to read as this many keys of a dense mask.
const BLOCK_WORK: usize = 128;

/// With `hides_low_bias`, see [`low_bias_limit`](crate::micro::low_bias_limit).
pub(crate) fn summarise(
    array: &Tensor<'_>,
    hides_low_bias: bool,
    isa: AnyIsa,
    team: Team<'_>,
) -> Result<Summary> {
    let distinct = array.distinct();
    let read = |shape: SummaryShape, first, part: &mut _| {
        Ok(shape.read(isa, (&distinct, hides_low_bias), first, part))
    };
    fill(Summary::blank(&distinct)?, distinct.width(), team, &read)
}

pub(crate) fn summarise_blocks(states: &Tensor<'_>, spec: &Spec<'_>, team: Team<'_>) -> Result<Summary> {
    let distinct = states.distinct();
    let read = |shape: SummaryShape, first, part: &mut _| {
        shape.read_blocks((&distinct, spec), first, part).map(|()| false)
    };
    fill(
        Summary::blank_for_blocks(&distinct, spec)?,
        distinct.width().saturating_mul(BLOCK_WORK),
        team,
        &read,
    )
}

/// Reads the rows from some one on, and returns [`Summary::has_low_bias`] for them.
type Reader<'r> = dyn Fn(SummaryShape, usize, &mut [RowSummary]) -> Result<bool> + Sync + 'r;

/// A row costs as much as this many keys.
fn fill(mut summary: Summary, keys: usize, team: Team<'_>, read: &Reader<'_>) -> Result<Summary> {
    let (shape, segments) = summary.parts_mut();
    let (rows, per_task) =
        (segments.len() / shape.segments_per_row, (TASK_ELEMENTS / keys.max(1)).clamp(1, 1024));
    let (parts, has_low_bias) =
        (segments.chunks_mut(per_task * shape.segments_per_row), AtomicBool::new(false));
    team.sized_for(rows as f64 * (keys as f64 + ROW_WORK)).share_out(parts, &|task, part, _| {
        if read(shape, task * per_task, part)? {
            has_low_bias.store(true, Relaxed);
        }
        Ok(())
    })?;
    summary.drop_repeated_rows();
    summary.has_low_bias = has_low_bias.into_inner();
    Ok(summary)
}
