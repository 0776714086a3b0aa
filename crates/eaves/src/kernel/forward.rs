//! A forward task: attend to each visible chunk of keys, merge the chunks, and write the rows.

use super::context::Prefetch;
use super::profile::{Profile, Stopwatch};
use super::state::StateShape;
use super::tree::{Joins, Tree};
use super::{Context, Inputs, Targets, decode, prefill, product};
use crate::base::{Real, Result};
use crate::exec::{Room, Scratch, workspace};
use crate::isa::{Geometry, Isa, KEY_TILE};
use crate::mask::{Mask, Queries};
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
        /// The softmax states of the chunks so far.
        states,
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
        /// A chunk's state from floats, for rows that a quantised product cannot represent.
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

fn lengths<T: Real>(mask: Mask<'_>, geometry: &Geometry, task: &Task) -> Workspace<usize> {
    let state = state_shape(mask, geometry, task);
    let (rows, k_stride, v_stride) = (state.rows, geometry.padded(mask.spec.k.width), state.stride);
    let product = product::of::<T>(task.method.kernel);
    let only_if = |needed: bool, length: usize| if needed { length } else { 0 };
    let for_prefill = |length: usize| only_if(!task.method.decodes(), length);
    let [first, last] = task.chunks();
    let tile = (KEY_TILE + 2) * rows.min(task.method.strip);
    Workspace {
        scores: tile,
        q: rows * product.query_len(k_stride),
        sums: for_prefill(rows * v_stride),
        states: state.len() * Tree::<T>::depth(first, last),
        k: product.panel_len(KEY_TILE, k_stride),
        v: product.panel_len(KEY_TILE, v_stride),
        by_query: only_if(mask.is_dense(), tile),
        by_key: only_if(mask.is_dense(), tile),
        packing: for_prefill(product.packing_len(k_stride, v_stride)),
        q_scales: rows + MAX_STRIP,
        k_scales: for_prefill(KEY_TILE),
        v_scales: for_prefill(KEY_TILE),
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
    let per_thread = schedule.tasks.iter().map(|task| {
        // Of a thread's run of tasks, about two states for each level of the tree wait at once.
        let waiting =
            task.branch.map_or(0, |_| 2 * schedule.joins.len().div_ceil(threads).ilog2() as usize + 1);
        lengths::<T>(mask, &isa.geometry, task).bytes::<T>()
            + room_bytes::<T>(task)
            + waiting * state_shape(mask, &isa.geometry, task).len() * size_of::<T>()
    });
    threads * per_thread.max().unwrap_or(0)
}

/// A forward call that is ready to run.
pub(crate) struct Forward<'a, T: 'static> {
    isa: &'static Isa<T>,
    inputs: Inputs<'a>,
    targets: &'a Targets<'a>,
    profile: Option<&'a Profile>,
    joins: Joins<'a, T>,
    tasks: &'a [Task],
    runs: &'a [usize],
    prefetches: bool,
}

impl<'a, T: Real> Forward<'a, T> {
    pub fn new(
        isa: &'static Isa<T>,
        inputs: Inputs<'a>,
        schedule: &'a Schedule,
        targets: &'a Targets<'a>,
        profile: Option<&'a Profile>,
    ) -> Result<Self> {
        Ok(Self {
            isa,
            inputs,
            targets,
            profile,
            joins: Joins::new(&schedule.joins)?,
            tasks: &schedule.tasks,
            runs: &schedule.runs,
            prefetches: schedule.prefetches,
        })
    }

    /// # Safety
    /// Each task may be run only once.
    pub unsafe fn run(&self, index: usize, scratch: &mut Scratch) -> Result<()> {
        let task = &self.tasks[index];
        // A thread mostly goes on with the next task of its run.
        let goes_on = task.method.decodes() && self.runs.binary_search(&(index + 1)).is_err();
        let following = self.tasks.get(index + 1).filter(|_| goes_on);
        let (watch, geometry) = (Stopwatch::start(self.profile), &self.isa.geometry);
        let (mut buffers, mut room) =
            lengths::<T>(self.inputs.mask, geometry, task).carve::<T>(scratch, room_bytes::<T>(task))?;
        let states = std::mem::take(&mut buffers.states);
        let mut groups = task.each_repeat(self.inputs.mask.spec.heads).peekable();
        let (mut next, _configured) = (None, self.isa.microkernels(task.method.kernel).configure());
        while let Some((item, queries)) = groups.next() {
            let operands = next.unwrap_or_else(|| self.inputs.operands(item, queries.first_head));
            let other = following.filter(|_| groups.peek().is_none());
            next = (groups.peek().map(|(item, queries)| (*item, queries.first_head)))
                .or(other.map(|other| (other.item, other.queries.first_head)))
                .map(|(item, first_head)| self.inputs.operands(item, first_head));
            let mut context =
                Context::new((self.isa, task.method.kernel), &self.inputs, item, operands, &watch);
            // Decode chooses for itself.
            if self.prefetches || task.method.decodes() {
                let out = self.targets.out.layout().item(item);
                context.prefetch = Some(Prefetch {
                    out,
                    keys: task.keys.clone(),
                    next,
                    other_keys: other.map(|other| other.keys.clone()),
                });
            }
            // SAFETY: the caller's promise.
            unsafe { self.run_group(&context, (task, &queries), &mut buffers, &mut room, states) }?;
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
        states: &mut [T],
    ) -> Result<()> {
        let shape = state_shape(self.inputs.mask, context.geometry, task);
        let mut tree = Tree::new(context, queries.len(), shape, states);
        match task.method.phase {
            Phase::Decode => decode::attend(context, (task, queries), buffers, room, &mut tree),
            Phase::Prefill => prefill::attend(context, (task, queries), buffers, room, &mut tree),
        }
        let Some(mut total) = tree.finish(&self.joins, task.branch)? else { return Ok(()) };

        let (factor, sinks) =
            (T::of(context.spec.value_factor(queries.first_head)), context.spec.variant.sinks);
        // SAFETY: the schedule gives each row to one task, or to the branches of a tree, of which one gets here.
        unsafe { self.targets.write(context.routines, &mut total, (context.item, queries), factor, sinks) };
        context.wrote(queries.len(), self.targets.out.layout().dtype().size());
        Ok(())
    }
}
