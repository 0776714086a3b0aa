//! Reading a dense mask, a block mask or a bias on the call's threads.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::base::{Result, Tensor};
use crate::exec::Team;
use crate::isa::AnyIsa;
use crate::mask::{Summary, SummaryShape};
use crate::micro::RowSummary;
use crate::spec::Spec;

/// What one task reads, in multiply-adds. A key counts as one.
const TASK_WORK: f64 = 100_000.0;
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
    fill(Summary::blank(&distinct, team)?, distinct.width(), team, &read)
}

pub(crate) fn summarise_blocks(states: &Tensor<'_>, spec: &Spec<'_>, team: Team<'_>) -> Result<Summary> {
    let distinct = states.distinct();
    let read = |shape: SummaryShape, first, part: &mut _| {
        shape.read_blocks((&distinct, spec), first, part).map(|()| false)
    };
    fill(
        Summary::blank_for_blocks(&distinct, spec, team)?,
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
        (segments.len() / shape.segments_per_row, (TASK_WORK / (keys as f64 + ROW_WORK)) as usize + 1);
    let parts = segments.chunks_mut(per_task * shape.segments_per_row);
    let (has_low_bias, rows_repeat) = (AtomicBool::new(false), AtomicBool::new(true));
    team.sized_for(rows as f64 * (keys as f64 + ROW_WORK)).share_out(parts, &|task, part, _| {
        if read(shape, task * per_task, part)? && !has_low_bias.load(Relaxed) {
            has_low_bias.store(true, Relaxed);
        }
        if rows_repeat.load(Relaxed) && !shape.rows_repeat(task * per_task, part) {
            rows_repeat.store(false, Relaxed);
        }
        Ok(())
    })?;
    if rows_repeat.into_inner() {
        summary.drop_repeated_rows(per_task);
    }
    summary.has_low_bias = has_low_bias.into_inner();
    Ok(summary)
}
