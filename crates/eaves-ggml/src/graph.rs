//! Computing a graph in which some nodes are eaves's. They are custom operations for that time, and then as they were.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::host::abi::{Opaque, Tensor, custom_parameters};
use crate::operation::attention::Short;
use crate::operation::{Operation, Resources, Scratch};
use crate::report::Counts;
use crate::settings::Settings;
use crate::team::Team;

/// What is not in use of the memory that graphs have needed. Several contexts may compute at once.
static SPARE: Mutex<Vec<Scratch>> = Mutex::new(Vec::new());

pub struct Outcome {
    /// ggml's.
    pub status: c_int,
    pub served: Counts,
    /// ggml has no way to learn of one from a custom operation.
    pub failure: Option<String>,
}

/// What the jobs of a graph share.
struct Run {
    team: Team,
    /// Only the leader takes the lock, unless another thread fails.
    progress: Mutex<Progress>,
}

struct Progress {
    scratch: Scratch,
    served: Counts,
    failure: Option<String>,
}

impl Progress {
    fn record(&mut self, operation: &Operation, outcome: Result<Duration, String>) {
        match outcome {
            Ok(time) => {
                *if operation.is_linear() { &mut self.served.linear } else { &mut self.served.attention } +=
                    1;
                self.served.time += time;
            }
            Err(why) => _ = self.failure.get_or_insert(why),
        }
    }
}

struct Job<'a> {
    node: *mut Tensor,
    op: c_int,
    parameters: [u32; 16],
    operation: &'a Operation,
    /// Not in `run`, whose cache lines the leader writes.
    settings: &'a Settings,
    run: &'a Run,
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        // SAFETY: `compute` was promised the node.
        unsafe { ((*self.node).op, (*self.node).parameters) = (self.op, self.parameters) };
    }
}

/// # Safety
/// `stock` must compute a graph that has these nodes, each of which has memory and is the operation beside it. Nothing
/// else may use them meanwhile.
pub unsafe fn compute(
    nodes: &[(*mut Tensor, Operation)],
    custom_op: c_int,
    settings: &Settings,
    stock: impl FnOnce() -> c_int,
) -> Outcome {
    let spare = || SPARE.lock().unwrap_or_else(PoisonError::into_inner);
    let progress =
        Progress { scratch: spare().pop().unwrap_or_default(), served: Counts::default(), failure: None };
    let run = Run { team: Team::default(), progress: Mutex::new(progress) };
    // All are saved before any changes, since a graph may list a node twice.
    let jobs: Vec<Job<'_>> = nodes
        .iter()
        // SAFETY: the caller's promise.
        .map(|&(node, ref operation)| unsafe {
            Job { node, op: (*node).op, parameters: (*node).parameters, operation, settings, run: &run }
        })
        .collect();
    for job in &jobs {
        let parameters = custom_parameters(enter, (&raw const *job).cast_mut().cast());
        // SAFETY: likewise.
        unsafe { ((*job.node).op, (*job.node).parameters) = (custom_op, parameters) };
    }
    let status = stock();
    drop(jobs);
    let Progress { scratch, served, failure } =
        run.progress.into_inner().unwrap_or_else(PoisonError::into_inner);
    spare().push(scratch);
    Outcome { status, served, failure }
}

unsafe extern "C" fn enter(_: *mut Tensor, thread: c_int, threads: c_int, job: Opaque) {
    // SAFETY: ggml passes what `compute` gave it, which outlives the graph.
    let &Job { operation, settings, run, .. } = unsafe { &*job.cast::<Job<'_>>() };
    let (thread, threads) = (thread as usize, threads.max(1) as usize);
    let progress = || run.progress.lock().unwrap_or_else(PoisonError::into_inner);
    let short = match operation {
        // SAFETY: ggml is computing the node, and numbers its threads.
        Operation::Attention(attention) => unsafe {
            Short::if_suited(attention, threads.min(settings.threads))
        },
        _ => None,
    };
    if let Some(short) = short {
        // SAFETY: as above.
        let outcome = attempt(|| unsafe { short.run(thread, settings) });
        if thread == 0 || outcome.is_err() {
            progress().record(operation, outcome);
        }
        return;
    }
    run.team.enter(thread, threads, |threads| {
        let progress = &mut *progress();
        let resources = Resources { settings, threads, scratch: &mut progress.scratch };
        // SAFETY: as above.
        let outcome = attempt(|| unsafe { operation.run(resources) });
        progress.record(operation, outcome);
    });
}

/// The time that it took, or why it failed.
fn attempt(work: impl FnOnce() -> eaves::Result<()>) -> Result<Duration, String> {
    let start = Instant::now();
    let outcome = catch_unwind(AssertUnwindSafe(work)).map_err(|_| "a bug in eaves")?;
    outcome.map(|()| start.elapsed()).map_err(|error| error.to_string())
}
