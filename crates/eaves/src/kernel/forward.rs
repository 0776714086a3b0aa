//! A forward task: attend to each visible chunk of keys, merge the chunks in order, and write the rows.

use std::ops::Range;

use super::context::Prefetch;
use super::profile::{Profile, Stopwatch};
use super::split::Slots;
use super::state::StateShape;
use super::{Context, Inputs, Targets, decode, prefill, product, repair};
use crate::base::{Real, Result, copied, reserve};
use crate::exec::{Room, Scratch, workspace};
use crate::isa::{Geometry, Isa, KEY_TILE};
use crate::mask::{ItemMask, Mask, Queries};
use crate::micro::MAX_STRIP;
use crate::plan::{Phase, Schedule, Task};

workspace! {
    /// A forward task's working memory.
    pub(super) struct Workspace {
        /// One tile, with a spare line at each end.
        scores,
        /// The block's queries, packed.
        q,
        /// Prefill's weighted values, `[strip][element][query]`.
        sums,
        /// The softmax state of the chunks so far.
        total,
        /// One tile of keys and of values, where they are not used in place.
        k,
        v,
        /// One tile of a dense mask or bias, as it lies and transposed.
        by_query,
        by_key,
        /// The product's own.
        packing,
        q_scales,
        k_scales,
        v_scales,
        /// The softmax state of one chunk.
        part,
        /// The same from floats, for rows that a quantised product cannot represent.
        fallback,
    }
}

fn state_shape(mask: Mask<'_>, geometry: &Geometry, task: &Task) -> StateShape {
    let rows = match task.method.phase {
        Phase::Decode => task.queries.len(),
        Phase::Prefill => geometry.padded(task.queries.rows.len()) * task.queries.kv_heads,
    };
    StateShape { rows, stride: geometry.padded(mask.spec.v.width) }
}

/// Whether a task's keys reach into more than one chunk.
fn has_chunks(task: &Task) -> bool {
    task.keys.end > (task.keys.start | (task.method.chunk - 1)) + 1
}

/// The chunks that a task attends to.
fn chunks<'t>(mask: &'t ItemMask<'_>, task: &'t Task) -> impl Iterator<Item = Range<usize>> + 't {
    // All of its groups have the same mask.
    mask.chunks(&task.queries, task.keys.clone(), task.method.chunk).map(|(keys, _)| keys)
}

fn lengths<T: Real>(mask: Mask<'_>, geometry: &Geometry, task: &Task) -> Workspace<usize> {
    let state = state_shape(mask, geometry, task);
    let (rows, k_stride, v_stride) = (state.rows, geometry.padded(mask.spec.k.width), state.stride);
    let product = product::of::<T>(task.method.kernel);
    let only_if = |needed: bool, length: usize| if needed { length } else { 0 };
    let for_prefill = |length: usize| only_if(!task.method.decodes(), length);
    let tile = (KEY_TILE + 2) * rows.min(task.method.strip);
    Workspace {
        scores: tile,
        q: rows * k_stride,
        sums: for_prefill(rows * v_stride),
        total: state.len(),
        k: product::panel_len(KEY_TILE, k_stride),
        v: product::panel_len(KEY_TILE, v_stride),
        by_query: only_if(mask.is_dense(), tile),
        by_key: only_if(mask.is_dense(), tile),
        packing: for_prefill(product.packing_len(k_stride, v_stride)),
        q_scales: rows + MAX_STRIP,
        k_scales: for_prefill(KEY_TILE),
        v_scales: for_prefill(KEY_TILE),
        part: only_if(task.split.is_some() || has_chunks(task), state.len()),
        fallback: only_if(product.smallest().is_some(), state.len()),
    }
}

fn room_bytes<T: Real>(task: &Task) -> usize {
    match task.method.phase {
        Phase::Decode => decode::ROOM_BYTES,
        Phase::Prefill => prefill::room_bytes::<T>(&task.queries, task.method),
    }
}

/// The working memory of a schedule on this many threads.
pub(crate) fn scratch_bytes<T: Real>(
    isa: &Isa<T>,
    mask: Mask<'_>,
    schedule: &Schedule,
    threads: usize,
) -> usize {
    let tasks = || schedule.long_tasks.iter().chain(&schedule.tasks);
    let per_thread = tasks()
        .map(|task| lengths::<T>(mask, &isa.geometry, task).bytes::<T>() + room_bytes::<T>(task))
        .max();
    let waiting = tasks().map(|task| {
        let states = match &task.split {
            None => 0,
            Some(split) if split.own == split.siblings.start => 1,
            Some(_) => chunks(&mask.item(task.item), task).count(),
        };
        states * state_shape(mask, &isa.geometry, task).len() * size_of::<T>()
    });
    threads * per_thread.unwrap_or(0) + waiting.sum::<usize>()
}

/// A forward call that is ready to run.
pub(crate) struct Forward<'a, T: 'static> {
    isa: &'static Isa<T>,
    inputs: Inputs<'a>,
    targets: &'a Targets<'a>,
    profile: Option<&'a Profile>,
    slots: Slots<T>,
    prefetches: bool,
}

impl<'a, T: Real> Forward<'a, T> {
    pub fn new(
        isa: &'static Isa<T>,
        inputs: Inputs<'a>,
        schedule: &Schedule,
        targets: &'a Targets<'a>,
        profile: Option<&'a Profile>,
    ) -> Result<Self> {
        Ok(Self {
            isa,
            inputs,
            targets,
            profile,
            slots: Slots::new(schedule.slots)?,
            prefetches: schedule.prefetches,
        })
    }

    /// # Safety
    /// - The task must be of the schedule that this was made for.
    /// - Each may be run only once.
    pub unsafe fn run(&self, task: &Task, scratch: &mut Scratch) -> Result<()> {
        let (watch, geometry) = (Stopwatch::start(self.profile), &self.isa.geometry);
        let (mut buffers, mut room) =
            lengths::<T>(self.inputs.mask, geometry, task).carve::<T>(scratch, room_bytes::<T>(task))?;
        let (total, part) = (std::mem::take(&mut buffers.total), std::mem::take(&mut buffers.part));
        let mut groups = task.each_repeat(self.inputs.mask.spec.heads).peekable();
        let (mut next, _configured) = (None, self.isa.microkernels(task.method.kernel).configure());
        while let Some((item, queries)) = groups.next() {
            let operands = next.unwrap_or_else(|| self.inputs.operands(item, queries.first_head));
            next = groups.peek().map(|(item, queries)| self.inputs.operands(*item, queries.first_head));
            let mut context =
                Context::new((self.isa, task.method.kernel), &self.inputs, item, operands, &watch);
            // A model's other layers push even a small cache out before its next step.
            if self.prefetches || task.method.decodes() {
                let out = self.targets.out.layout().item(item);
                context.prefetch = Some(Prefetch { out, keys: task.keys.clone(), next });
            }
            // SAFETY: the caller's promise.
            unsafe { self.run_group(&context, (task, &queries), &mut buffers, &mut room, [total, part]) }?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`run`](Self::run), for one of the task's groups.
    #[inline]
    unsafe fn run_group(
        &self,
        context: &Context<'_, T>,
        (task, queries): (&Task, &Queries),
        buffers: &mut Workspace<&mut [T]>,
        room: &mut Room<'_>,
        [total, part]: [&mut [T]; 2],
    ) -> Result<()> {
        let shape = state_shape(self.inputs.mask, context.geometry, task);
        let mut attend = |keys, state: &mut [T]| {
            repair::attend(context, queries, keys, task.method, buffers, room, &mut shape.over(state));
        };
        let merge = |total: &mut [T], part: &mut [T]| {
            shape.over(total).merge(context.routines, queries.len(), &mut shape.over(part));
            context.merged(queries.len());
        };

        // Chunks merge in order, so only a task that has the first keys can merge its own at once.
        let mut waiting = Vec::new();
        if task.split.as_ref().is_some_and(|split| split.own != split.siblings.start) {
            reserve(&mut waiting, chunks(&context.mask, task).count() * shape.len())?;
            for keys in chunks(&context.mask, task) {
                attend(keys, part);
                waiting.extend_from_slice(part);
            }
        } else {
            if has_chunks(task) {
                let mut chunks = chunks(&context.mask, task);
                attend(chunks.next().unwrap_or(0..0), total);
                for keys in chunks {
                    attend(keys, part);
                    merge(total, part);
                }
            } else {
                attend(task.keys.clone(), total);
            }
            if task.split.is_some() {
                waiting = copied(total)?;
            }
        }
        if let Some(split) = &task.split {
            let Some(mut siblings) = self.slots.deposit(split, waiting) else { return Ok(()) };
            total.copy_from_slice(&siblings.next().expect("the first sibling"));
            siblings
                .for_each(|mut states| states.chunks_mut(shape.len()).for_each(|part| merge(total, part)));
        }

        let (factor, sinks) =
            (T::of(context.spec.value_factor(queries.first_head)), context.spec.variant.sinks);
        // SAFETY: the schedule gives each row to one task, or to siblings of which only the last gets here.
        unsafe {
            self.targets.write(
                context.routines,
                &mut shape.over(total),
                (context.item, queries),
                factor,
                sinks,
            )
        };
        context.wrote(queries.len(), self.targets.out.layout().dtype().size());
        Ok(())
    }
}
