//! The gated delta rule (Yang et al., 2024), and its form with a decay for each channel (Kimi Team, 2025).
//!
//! ```text
//! for each token:  S = exp(g) S;  S += outer(k, beta (v - k S));  out = scale q S
//! ```
//!
//! GPUs rewrite this as products over chunks of tokens, to feed their matrix states. A CPU gains little from that: the
//! columns of S are independent, so a few of them stay in L1 through many tokens, at four operations for each element
//! against the chunks' three and a half. Token by token, no decay can overflow, and a prompt has the bits of its single
//! steps.

use std::ops::Range;

use crate::base::{DType, MOST_ROWS, MatrixMut, Plane, Result, Rows, Tensor, TensorMut, cut, overlap};
use crate::exec::{Room, Scratch, Team, workspace};
use crate::isa::Isa;
use crate::micro::linear::{Tokens, state_columns, step_columns};
use crate::micro::{Lookahead, MAX_STRIP};
use crate::spec::DeltaSpec;

/// Added to a row's sum of squares, as the models do.
const EPSILON: f32 = 1e-6;
/// The elements of q that are converted at once, and of the state that a task holds: each a part of L2.
const CHUNK_ELEMENTS: usize = 1 << 12;
const STATE_ELEMENTS: usize = 1 << 16;
/// Elements of the state times tokens, in one task: so that an interrupt is seen soon.
const TASK_STEPS: usize = 1 << 28;

workspace! {
    struct Workspace {
        /// `[group of columns][channel][column]`
        state,
        /// These hold the inputs of one chunk of tokens.
        q,
        k,
        decayed_k,
        decay,
        /// They turn into the outputs.
        values,
    }
}

/// A call that is ready to run.
pub(crate) struct Delta<'a> {
    pub isa: &'static Isa<f32>,
    pub spec: &'a DeltaSpec<'a>,
    /// q, k, v, g and beta.
    pub inputs: [Tensor<'a>; 5],
    pub normalises: bool,
    /// It may be `state` itself. Without one, the state starts at zero.
    pub initial: Option<Tensor<'a>>,
    pub out: TensorMut<'a>,
    pub state: TensorMut<'a>,
}

/// Some columns of one head's state, through some tokens of its sequence.
struct Task {
    sequence: usize,
    head: usize,
    columns: Range<usize>,
    /// Counted from the sequence's first. They may reach past its last.
    tokens: Range<usize>,
}

impl Delta<'_> {
    pub fn run(&self, team: Team<'_>) -> Result<()> {
        let &DeltaSpec { sequences, heads, width, value_width, .. } = self.spec;
        let (states, step) = (sequences.count() * heads, state_columns(self.isa.geometry.lanes));
        let tokens = (sequences.batch * heads) as f64 * sequences.tokens as f64;
        // Reading and writing a state costs several tokens' work.
        let team = team.sized_for((tokens + (4 * states) as f64) * (4 * width) as f64 * value_width as f64);
        // Few heads are shared out by columns, which each convert q and k for themselves.
        let shares =
            if states.is_multiple_of(team.threads) { 1 } else { (4 * team.threads).div_ceil(states) };
        let columns = value_width.div_ceil(shares).min(STATE_ELEMENTS / width).max(1).next_multiple_of(step);
        let (parts, length) = (value_width.div_ceil(columns), (TASK_STEPS / width / columns).max(1));
        let (rounds, mut round) = (sequences.longest().div_ceil(length), 0);
        team.repeat(&mut || {
            team.for_each(states * parts, &|index, scratch| {
                let (state_index, first) = (index / parts, index % parts * columns);
                let task = Task {
                    sequence: state_index / heads,
                    head: state_index % heads,
                    columns: first..value_width.min(first + columns),
                    tokens: round * length..(round + 1).saturating_mul(length),
                };
                // SAFETY: the tasks of a round differ in their sequence, head or columns, and each runs once.
                unsafe { self.run_task(&task, scratch) }
            })?;
            round += 1;
            Ok(round < rounds)
        })
    }

    /// # Safety
    /// No other task may use these columns of the head's state and output meanwhile.
    unsafe fn run_task(&self, task: &Task, scratch: &mut Scratch) -> Result<()> {
        let (routines, geometry, width) = (self.isa.routines, &self.isa.geometry, self.spec.width);
        let (item, all) = self.spec.sequences.locate(task.sequence);
        let own = overlap(&task.tokens, &(0..all.len()));
        if own.is_empty() && task.tokens.start > 0 {
            return Ok(());
        }
        let (tokens, step) = (all.start + own.start..all.start + own.end, state_columns(geometry.lanes));
        let (stride, columns) = (geometry.padded(width), task.columns.len().next_multiple_of(step));
        let chunk = (CHUNK_ELEMENTS / stride).clamp(1, MAX_STRIP);
        let rows = chunk * stride;
        let initial = if task.tokens.start > 0 { Some(self.state.layout()) } else { self.initial.as_ref() };
        let initial = initial.map(|initial| initial.item(task.sequence));
        // A single step uses the state where it lies. For more, it pays to gather its columns in L1.
        let is_step = tokens.len() == 1 && columns == task.columns.len();
        let mut unmoved = initial.filter(|_| is_step).and_then(|from| {
            let from = from.slice_columns(task.columns.clone()).matrix(task.head, 0..width, DType::F32)?;
            // SAFETY: the caller's promise.
            let to = unsafe { self.state.claim(task.sequence) };
            let to = to.slice_columns(task.columns.clone()).matrix(task.head)?;
            (from.strides() == to.matrix().strides()).then_some((from, to))
        });
        let moved = if unmoved.is_some() { 0 } else { task.columns.len() };
        let (mut buffers, mut room) = Workspace {
            state: width * moved.next_multiple_of(step),
            q: rows,
            k: rows,
            decayed_k: if self.spec.per_channel { rows } else { 0 },
            decay: rows,
            values: chunk * columns,
        }
        .carve::<f32>(scratch, Room::bytes::<Rows<'_>>(4))?;

        let list = &mut Rows::new();
        // Each part of the state that is moved at once, and where it starts in the buffer.
        let parts = cut(0..moved, step).flat_map(|part| {
            let columns = task.columns.start + part.start..task.columns.start + part.end;
            cut(0..width, MOST_ROWS)
                .map(move |rows| (part.start * width + rows.start * step, rows, columns.clone()))
        });
        match initial {
            Some(from) => parts.clone().for_each(|(at, rows, columns)| {
                let rows = list.clear().run(&from.slice_columns(columns), task.head, rows);
                routines.widen(rows, 1.0, &mut buffers.state[at..], step);
            }),
            None => buffers.state.fill(0.0),
        }

        let [q, k, v, g, beta] = self.inputs.each_ref().map(|input| input.item(item));
        let [v, out] =
            [v, self.out.layout().item(item)].map(|plane| plane.slice_columns(task.columns.clone()));
        let key_head = task.head / (self.spec.heads / self.spec.key_heads);
        let planes = [(q, key_head), (k, key_head), (v, task.head), (out, task.head)];
        let upcoming: &mut [_; 4] = room.lists();
        for first in tokens.clone().step_by(chunk) {
            let now = first..tokens.end.min(first + chunk);
            for (list, (plane, head)) in upcoming.iter_mut().zip(&planes) {
                list.clear().run(plane, *head, now.end..tokens.end.min(now.end + chunk));
            }
            let ahead =
                &mut [0, 2].map(|at| Lookahead::new(&upcoming[at..at + 2], now.len() * width * columns));
            let Workspace { state, q, k, decayed_k, decay, values } = &mut buffers;
            for ((plane, head), (to, stride)) in
                planes.iter().zip([(&mut *q, stride), (k, stride), (values, columns)])
            {
                routines.widen(list.clear().run(plane, *head, now.clone()), 1.0, to, stride);
            }
            let factors = self.prepare([&g, &beta], (task.head, now.clone()), [q, k], [decay, decayed_k]);
            let (per_channel, factors) = (self.spec.per_channel, &factors[..now.len()]);
            let decayed_k = if per_channel { &**decayed_k } else { &**k };
            let tokens = Tokens { q, k, decayed_k, decay, per_channel, width, stride, factors };
            let span = if unmoved.is_some() { step_columns(geometry.lanes) } else { step };
            for part in cut(0..columns, span) {
                let first = part.start;
                let state = match &mut unmoved {
                    Some((from, to)) => (Some(from.slice_columns(part.clone())), to.slice_columns(part)),
                    None => (None, MatrixMut::new(&mut state[first * width..], width, step)),
                };
                routines.delta_rule(&tokens, state, (&mut values[first..], columns), ahead);
            }
            // SAFETY: the caller's promise.
            let mut out = unsafe { self.out.claim(item) }.slice_columns(task.columns.clone());
            routines.narrow(
                values,
                columns,
                &[1.0; MOST_ROWS],
                &out.list(list, task.head..task.head + 1, now),
            );
        }

        for (at, rows, columns) in parts {
            // SAFETY: the caller's promise.
            let mut to = unsafe { self.state.claim(task.sequence) }.slice_columns(columns);
            let to = to.list(list, task.head..task.head + 1, rows);
            routines.narrow(&buffers.state[at..], step, &[1.0; MOST_ROWS], &to);
        }
        Ok(())
    }

    /// Fills in the decays of some tokens, and returns their [factors](Tokens::factors). Those carry the lengths of q and
    /// k, which saves scaling the rows.
    fn prepare(
        &self,
        [g, beta]: [&Plane<'_>; 2],
        (head, tokens): (usize, Range<usize>),
        [q, k]: [&[f32]; 2],
        [decay, decayed_k]: [&mut [f32]; 2],
    ) -> [[f32; 3]; MAX_STRIP] {
        let (routines, geometry, count) = (self.isa.routines, &self.isa.geometry, tokens.len());
        let stride = geometry.padded(self.spec.width);
        if self.spec.per_channel {
            routines.widen(Rows::new().run(g, head, tokens.clone()), 1.0, decay, stride);
            routines.decay(&mut decay[..count * stride], k, decayed_k);
        } else {
            tokens.clone().zip(&mut *decay).for_each(|(token, to)| *to = g.get(head, token, 0));
            routines.decay(&mut decay[..geometry.padded(count)], &[], &mut []);
        }
        let [on_q, on_k] = [q, k].map(|rows| {
            let mut inverses = [1.0; MAX_STRIP];
            if self.normalises {
                routines.dot_rows(rows, rows, stride, &mut inverses[..count]);
                inverses[..count].iter_mut().for_each(|squares| *squares = 1.0 / (*squares + EPSILON).sqrt());
            }
            inverses
        });
        let mut factors = [[0.0; 3]; MAX_STRIP];
        for (index, token) in tokens.enumerate() {
            let on_read = if self.spec.per_channel { on_k[index] } else { on_k[index] * decay[index] };
            factors[index] = [
                on_read,
                on_k[index] * beta.get::<f32>(head, token, 0),
                on_q[index] * self.spec.scale as f32,
            ];
        }
        factors
    }
}
