//! What a call will do, read from the schedule that would run.

use std::fmt;

use super::{Kernel, Schedule, Task};
use crate::error::ensure;
use crate::kernel::scratch_bytes;
use crate::micro::{DECODE_TILE, STRIP};
use crate::problem::Problem;
use crate::visibility::{KEY_TILE, Visibility, cut, overlap};
use crate::{Backend, DType, Options, Result, View};

/// What a call would do. It prints as a short report.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The instruction set. f64 always takes the portable one.
    pub backend: Backend,
    /// `prefill` or `decode`; `mixed` where packed items differ; `none` for an empty call.
    pub kernel: &'static str,
    /// The type of the multiplications: `f32`, `f64`, `bf16` or `int16`. Where packed items differ, the
    /// narrowest.
    pub compute: &'static str,
    /// The most rows in a tile of scores. Heads that share keys are rows of one tile.
    pub tile_queries: usize,
    /// The most keys in a tile of scores.
    pub tile_keys: usize,
    /// The pieces that threads take one at a time.
    pub tasks: usize,
    /// The threads worth waking.
    pub threads: usize,
    /// Working memory, over all threads.
    pub scratch_bytes: usize,
    /// The share of tiles that no query sees, from 0 to 1.
    pub skipped: f64,
    /// Whether denormal numbers count as zero.
    pub flush_denormals: bool,
    /// The types of each step, in order.
    pub steps: Vec<Step>,
}

/// One step of a [`Plan`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// What it does.
    pub name: &'static str,
    /// The types that it takes.
    pub operands: String,
    /// The type that it gives, which for a product is the accumulator's.
    pub result: &'static str,
}

/// Says what [`attention`](crate::attention) would do with these arguments. A dense mask or bias is read.
pub fn explain(
    q: &View<'_>,
    k: &View<'_>,
    v: &View<'_>,
    out_dtype: DType,
    options: &Options<'_>,
) -> Result<Plan> {
    let problem = Problem::new(q, k, v, options)?;
    ensure!(out_dtype.is_wide_float(), Type, "out_dtype is {out_dtype}, but must be f32, bf16, f16 or f64");
    let (schedule, visibility) = (Schedule::new(&problem)?, Visibility::new(&problem)?);
    let tasks = &schedule.tasks;
    let uses = |kernel| tasks.iter().any(|task| task.method.kernel == kernel);
    let kernel = match (uses(Kernel::Decode), tasks.iter().any(|task| task.method.kernel != Kernel::Decode)) {
        (false, false) => "none",
        (true, false) => "decode",
        (false, true) => "prefill",
        (true, true) => "mixed",
    };
    let real = if problem.is_double() { "f64" } else { "f32" };
    let (compute, sum) = match (uses(Kernel::PrefillBf16), uses(Kernel::PrefillInt16)) {
        (true, _) => ("bf16", real),
        (_, true) => ("int16", "int32"),
        _ => (real, real),
    };
    let step = |name, operands: &str, result| Step { name, operands: operands.to_owned(), result };
    let product = format!("{compute} x {compute}");
    let threads = schedule.team.threads.min(tasks.len()).max(1);
    Ok(Plan {
        backend: if problem.is_double() { Backend::Portable } else { problem.backend },
        kernel,
        compute,
        tile_queries: tasks
            .iter()
            .map(|task| task.queries.len().min(strip(&problem, task)))
            .max()
            .unwrap_or(0),
        tile_keys: if kernel == "decode" { DECODE_TILE } else { KEY_TILE },
        tasks: tasks.len(),
        threads,
        scratch_bytes: scratch_bytes(&problem, tasks, threads)
            + visibility.bytes()
            + size_of_val(tasks.as_slice()),
        skipped: skipped(&problem, &schedule, &visibility),
        flush_denormals: !options.keep_denormals,
        steps: vec![
            step("load q", q.dtype().name(), compute),
            step("load k", k.dtype().name(), compute),
            step("q x k", &product, sum),
            step("softmax", real, compute),
            step("load v", v.dtype().name(), compute),
            step("p x v", &product, sum),
            step("store out", real, out_dtype.name()),
        ],
    })
}

fn strip(problem: &Problem<'_>, task: &Task) -> usize {
    if task.method.kernel == Kernel::Decode { STRIP } else { problem.strip() }
}

fn skipped(problem: &Problem<'_>, schedule: &Schedule<'_>, visibility: &Visibility<'_>) -> f64 {
    let (mut all, mut computed) = (0.0, 0.0);
    for task in &schedule.tasks {
        let scene = visibility.item(task.item);
        let keys = if problem.options.varlen.is_some() { scene.item.keys } else { problem.keys };
        let tile = if task.method.kernel == Kernel::Decode { DECODE_TILE } else { KEY_TILE };
        for strip in task.queries.strips(strip(problem, task), problem.lanes()) {
            let outlook = scene.outlook(&strip);
            let tiles = cut(overlap(&task.keys, &outlook.keys), tile);
            let has_holes = problem.mask.is_some() || problem.bias.is_some();
            computed += if has_holes {
                tiles.filter(|keys| outlook.tile(keys).is_some()).count()
            } else {
                tiles.size_hint().0
            } as f64;
            if task.split.as_ref().is_none_or(|split| split.first_own == split.slots.start) {
                all += keys.div_ceil(tile) as f64;
            }
        }
    }
    if all == 0.0 { 0.0 } else { 1.0 - computed / all }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "back end   {}", self.backend)?;
        writeln!(f, "kernel     {}, {} products", self.kernel, self.compute)?;
        let skipped = (self.skipped * 100.0).round() as u32;
        writeln!(
            f,
            "tiles      {} queries x {} keys, {skipped}% skipped",
            self.tile_queries, self.tile_keys
        )?;
        writeln!(f, "tasks      {}", self.tasks)?;
        writeln!(f, "threads    {}", self.threads)?;
        writeln!(f, "scratch    {} bytes", self.scratch_bytes)?;
        write!(f, "denormals  {}", if self.flush_denormals { "flushed" } else { "kept" })?;
        self.steps
            .iter()
            .try_for_each(|step| write!(f, "\n{:<10} {} -> {}", step.name, step.operands, step.result))
    }
}
