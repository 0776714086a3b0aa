//! A forward task: attend to each chunk of keys, fold the chunks in order, and write the rows.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use super::{Buffers, Context, Partial, Targets, operands, repair};
use crate::Result;
use crate::exec::{Scratch, filled, reserve};
use crate::micro::{PairedProducts, Routines, STRIP};
use crate::plan::{Kernel, Schedule, Task};
use crate::problem::Problem;
use crate::profile::Stopwatch;
use crate::real::Real;
use crate::visibility::{KEY_TILE, Visibility};

/// Where a chunk of a split unit leaves its result for whichever sibling ends last.
struct Slot<T> {
    result: Mutex<Vec<T>>,
    /// In the unit's first slot: how many of its chunks have ended.
    ended: AtomicUsize,
}

impl<T> Slot<T> {
    fn swap(&self, new: Vec<T>) -> Vec<T> {
        std::mem::replace(&mut *self.result.lock().unwrap_or_else(PoisonError::into_inner), new)
    }
}

/// A forward call that is ready to run.
pub(crate) struct Forward<'a, T: 'static> {
    routines: &'static Routines<T>,
    /// For bf16 and for int16.
    pairs: [Option<&'static PairedProducts<T>>; 2],
    visibility: &'a Visibility<'a>,
    tasks: &'a [Task],
    targets: &'a Targets<'a>,
    slots: Vec<Slot<T>>,
    prefetches: bool,
}

/// The rows and the stride of a task's partial results.
fn partial_shape(problem: &Problem<'_>, task: &Task) -> (usize, usize) {
    let rows = task.queries.len();
    (
        if task.method.kernel == Kernel::Decode { rows } else { problem.padded(rows) },
        problem.padded(problem.v.width),
    )
}

/// The lengths of a task's buffers, in the order that [`Forward::run`] names them.
fn lengths(problem: &Problem<'_>, task: &Task) -> [usize; 12] {
    let ((rows, values), kernel) = (partial_shape(problem, task), task.method.kernel);
    let elements = problem.padded(problem.k.width);
    let only_if = |needed: bool, length: usize| if needed { length } else { 0 };
    let partial = Partial::<f32>::len(rows, values);
    let tile = (KEY_TILE + 2) * rows.min(if kernel == Kernel::Decode { STRIP } else { problem.strip() });
    let spare = only_if(problem.mask.is_some() || problem.bias.is_some(), tile);
    let paired = matches!(kernel, Kernel::PrefillBf16 | Kernel::PrefillInt16);
    [
        tile,
        rows * elements,
        only_if(kernel != Kernel::Decode, rows * values),
        partial,
        KEY_TILE * elements,
        KEY_TILE * values,
        spare,
        spare,
        if paired {
            (KEY_TILE + 1) * elements.max(values).max(STRIP)
        } else {
            only_if(kernel == Kernel::Prefill, STRIP * elements)
        },
        only_if(paired, operands::SCALES),
        only_if(task.split.is_none() && task.chunks().size_hint().0 > 1, partial),
        only_if(kernel == Kernel::PrefillInt16, partial),
    ]
}

/// The working memory of these tasks on this many threads.
pub(crate) fn scratch_bytes(problem: &Problem<'_>, tasks: &[Task], threads: usize) -> usize {
    let bytes = if problem.is_double() { Scratch::bytes::<f64> } else { Scratch::bytes::<f32> };
    let per_thread = tasks.iter().map(|task| bytes(&lengths(problem, task))).max().unwrap_or(0);
    let waiting = tasks.iter().filter(|task| task.split.is_some()).map(|task| {
        let (rows, stride) = partial_shape(problem, task);
        task.chunks().size_hint().0 * bytes(&[Partial::<f32>::len(rows, stride)])
    });
    threads * per_thread + waiting.sum::<usize>()
}

impl<'a, T: Real> Forward<'a, T> {
    pub fn new(
        routines: &'static Routines<T>,
        pairs: [Option<&'static PairedProducts<T>>; 2],
        visibility: &'a Visibility<'a>,
        schedule: &'a Schedule<'_>,
        targets: &'a Targets<'a>,
    ) -> Result<Self> {
        let mut slots = Vec::new();
        reserve(&mut slots, schedule.slots)?;
        slots.resize_with(schedule.slots, || Slot { result: Mutex::default(), ended: AtomicUsize::new(0) });
        Ok(Self {
            routines,
            pairs,
            visibility,
            tasks: &schedule.tasks,
            targets,
            slots,
            prefetches: schedule.prefetches,
        })
    }

    /// # Safety
    /// Each index may be run only once.
    pub unsafe fn run(&self, index: usize, scratch: &mut Scratch) -> Result<()> {
        let task = &self.tasks[index];
        let (queries, kernel) = (&task.queries, task.method.kernel);
        let mut context = Context::new(self.routines, self.visibility, task.item, queries.first_head);
        context.pairs = self.pairs[usize::from(kernel == Kernel::PrefillInt16)];
        if self.prefetches {
            (context.out, context.keys_end) =
                (Some(self.targets.out.layout().item(task.item)), task.keys.end);
        }
        context.watch = Stopwatch::start(context.problem().options.profile);
        let (rows, stride) = partial_shape(context.problem(), task);
        let [scores, q, sums, whole, k, v, by_query, by_key, work, scales, part, second] =
            scratch.carve::<T, _>(lengths(context.problem(), task))?;
        let mut buffers = Buffers { q, sums, k, v, scores, spare: [by_query, by_key], work, scales };

        let mut attend = |keys, result: &mut [T]| {
            let mut result = Partial::new(result, rows, stride);
            repair::attend(&context, queries, keys, kernel, &mut buffers, &mut result, second);
        };
        let fold = |whole: &mut [T], part: &mut [T]| {
            Partial::new(whole, rows, stride).fold(
                &context,
                queries.len(),
                &mut Partial::new(part, rows, stride),
            );
        };

        let mut chunks = task.chunks();
        if let Some(split) = &task.split {
            let (slots, count) = (&self.slots[split.slots.clone()], chunks.size_hint().0);
            for (keys, slot) in chunks.zip(&self.slots[split.first_own..]) {
                attend(keys, whole);
                let mut copy = filled(whole.len(), T::ZERO)?;
                copy.copy_from_slice(whole);
                slot.swap(copy);
            }
            if slots[0].ended.fetch_add(count, Ordering::AcqRel) + count < slots.len() {
                return Ok(());
            }
            whole.copy_from_slice(&slots[0].swap(Vec::new()));
            slots[1..].iter().for_each(|slot| fold(whole, &mut slot.swap(Vec::new())));
        } else {
            attend(chunks.next().unwrap_or(0..0), whole);
            for keys in chunks {
                attend(keys, part);
                fold(whole, part);
            }
        }
        // SAFETY: the schedule gives each row to one task, or to siblings of which only the last gets here.
        unsafe { Partial::new(whole, rows, stride).finish(&context, queries, self.targets) };
        Ok(())
    }
}
