//! What a call will do, read from the schedule that would run.

use std::fmt;

use super::Options;
use super::call::{Call, Planned};
use crate::base::{DType, Result, View, cut, ensure, overlap};
use crate::isa::{Backend, KEY_TILE, Kernel, with_isa};
use crate::kernel::scratch_bytes;
use crate::mask::{Gathered, Mask, Summary};
use crate::micro::DECODE_TILE;
use crate::plan::{Schedule, Task};

/// What a call would do. It prints as a short report.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The instruction set. f64 always takes the portable one.
    pub backend: Backend,
    /// `prefill` or `decode`; `mixed` where varlen items differ; `none` for an empty call.
    pub kernel: &'static str,
    /// The [`Kernel`] that multiplies, such as `avx2-f32`. Where varlen items differ, the one with the narrowest type.
    pub kernel_name: &'static str,
    /// The type of the multiplications: `f32`, `f64`, or another that a [`Compute`](crate::Compute) names. Where varlen
    /// items differ, the narrowest.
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
///
/// ```
/// use eaves::{DType, Options, View};
///
/// let x = vec![0.0_f32; 2048 * 64];
/// let x = View::new(&x, &[2048, 64])?;
/// let plan = eaves::explain(&x, &x, &x, DType::F32, &Options::new().causal(true))?;
/// println!("{plan}");
/// assert!(plan.kernel == "prefill" && plan.skipped > 0.4);
/// # Ok::<(), eaves::Error>(())
/// ```
pub fn explain(
    q: &View<'_>,
    k: &View<'_>,
    v: &View<'_>,
    out_dtype: DType,
    options: &Options<'_>,
) -> Result<Plan> {
    let call = Call::new(q, k, v, options)?;
    ensure!(out_dtype.is_wide_float(), Type, "out_dtype is {out_dtype}, but must be f32, bf16, f16 or f64");
    let Planned { summaries, gathered, schedule, .. } = call.plan(false)?;
    let (mask, tasks) = (call.inputs(&summaries, &gathered).mask, || schedule.tasks.iter());
    let (count, decodes) = (tasks().count(), |task: &Task| task.method.decodes());
    let kernel = match (tasks().any(decodes), !tasks().all(decodes)) {
        (false, false) => "none",
        (true, false) => "decode",
        (false, true) => "prefill",
        (true, true) => "mixed",
    };
    let real = call.spec.real_dtype().name();
    let narrowest = tasks().map(|task| task.method.kernel).max_by_key(|kernel| kernel.product());
    let narrowest: &Kernel = narrowest.unwrap_or(call.geometry.floats);
    let (compute, sum) = narrowest.product().type_names(real);
    let step = |name, operands: &str, result| Step { name, operands: operands.to_owned(), result };
    let (for_values, _) = narrowest.product().for_values().type_names(real);
    let threads = call.team.sized_for(schedule.work).threads.min(count).max(1);
    Ok(Plan {
        backend: if call.spec.is_double() { Backend::Portable } else { options.chosen_backend()? },
        kernel,
        kernel_name: narrowest.name(),
        compute,
        tile_queries: tasks().map(|task| task.queries.len().min(task.method.strip)).max().unwrap_or(0),
        tile_keys: if kernel == "decode" { DECODE_TILE } else { KEY_TILE },
        tasks: count,
        threads,
        scratch_bytes: with_isa!(call.isa, |isa| scratch_bytes(isa, mask, &schedule, threads))
            + summaries.present().map(Summary::bytes).sum::<usize>()
            + gathered.iter().flatten().map(Gathered::bytes).sum::<usize>()
            + count * size_of::<Task>(),
        skipped: skipped(mask, call.isa.geometry().lanes, &schedule),
        flush_denormals: !options.variant.keep_denormals,
        steps: vec![
            step("load q", q.dtype().name(), compute),
            step("load k", k.dtype().name(), compute),
            step("q x k", &format!("{compute} x {compute}"), sum),
            step("softmax", real, for_values),
            step("load v", v.dtype().name(), for_values),
            step("p x v", &format!("{for_values} x {for_values}"), sum),
            step("store out", real, out_dtype.name()),
        ],
    })
}

fn skipped(mask: Mask<'_>, lanes: usize, schedule: &Schedule) -> f64 {
    let (mut all, mut computed) = (0.0, 0.0);
    for task in &schedule.tasks {
        let item = mask.item(task.item);
        let keys = if mask.spec.variant.varlen.is_some() { item.band.keys } else { mask.spec.keys };
        let tile = if task.method.decodes() { DECODE_TILE } else { KEY_TILE };
        let alike = (task.repeats * task.queries.kv_heads) as f64;
        for strip in task.queries.strips(task.method.strip, lanes) {
            computed += alike
                * if mask.is_dense() {
                    item.chunks(&strip, task.keys.clone(), tile).count()
                } else {
                    cut(overlap(&task.keys, &item.band.reach(strip.indices())), tile).size_hint().0
                } as f64;
            if schedule.has_first_keys(task) {
                all += alike * keys.div_ceil(tile) as f64;
            }
        }
    }
    if all == 0.0 { 0.0 } else { 1.0 - computed / all }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "back end   {}", self.backend)?;
        writeln!(f, "kernel     {}, {} products, by {}", self.kernel, self.compute, self.kernel_name)?;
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
