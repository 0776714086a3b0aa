//! The short causal convolution of each channel by itself, which mixes a few tokens before linear attention.

use std::ops::Range;

use crate::base::{MOST_ROWS, Plane, Result, Rows, Tensor, TensorMut, overlap};
use crate::exec::{Scratch, Team};
use crate::isa::Isa;
use crate::spec::ConvSpec;

/// Of a task. Memory is slow to give less of a row, and its weights are transposed once for all its tokens.
const CHANNELS: usize = 1024;
const TOKENS: usize = 1024;
/// The tokens that are converted at once.
const CHUNK: usize = 16;
/// What an element costs, in a product's multiply-adds: one of the input, and one that is moved by itself.
const ELEMENT_WORK: f64 = 32.0;
const SCATTERED_WORK: f64 = 64.0;

/// A call that is ready to run. Its arrays are `[item, 1, token, channel]`.
pub(crate) struct Conv<'a> {
    pub isa: &'static Isa<f32>,
    pub spec: &'a ConvSpec<'a>,
    pub x: Tensor<'a>,
    /// A row for each tap.
    pub weight: Plane<'a>,
    pub bias: Option<Plane<'a>>,
    pub silu: bool,
    /// It may be `state` itself. Without one, the inputs before the first are zero.
    pub initial: Option<Tensor<'a>>,
    pub out: TensorMut<'a>,
    pub state: Option<TensorMut<'a>>,
}

impl Conv<'_> {
    pub fn run(&self, team: Team<'_>) -> Result<()> {
        let &ConvSpec { sequences, channels, taps, kept } = self.spec;
        let (across, count) = (channels.div_ceil(CHANNELS), sequences.count());
        let work = sequences.batch as f64 * sequences.tokens as f64 * ELEMENT_WORK
            + count as f64 * (taps + 2 * kept) as f64 * SCATTERED_WORK;
        let team = team.sized_for(work * channels as f64);
        // Each sequence's first tokens, which alone use its state. The later ones of all sequences follow.
        let later = if sequences.longest() > TOKENS {
            sequences.batch * sequences.tokens.div_ceil(TOKENS)
        } else {
            0
        };
        team.for_each((count + later) * across, &|index, scratch| {
            let (run, first) = (index / across, index % across * CHANNELS);
            let channels = first..channels.min(first + CHANNELS);
            let Some((sequence, tokens)) = (match run.checked_sub(count) {
                None => Some((run, 0..TOKENS)),
                Some(later) => self.later_run(later),
            }) else {
                return Ok(());
            };
            // SAFETY: tasks differ in their sequence, tokens or channels, and each runs once.
            unsafe { self.run_task(sequence, tokens, channels, scratch) }
        })
    }

    /// The sequence and its tokens, if a run of them but its first starts in the `index`th stretch of the batch's rows.
    /// Such runs start a stretch apart or more, so there is at most one.
    fn later_run(&self, index: usize) -> Option<(usize, Range<usize>)> {
        let sequences = &self.spec.sequences;
        let per_item = sequences.tokens.div_ceil(TOKENS);
        let from = index % per_item * TOKENS;
        let sequence = sequences.holding(index / per_item, from);
        let all = sequences.locate(sequence).1;
        let first = (from - all.start).next_multiple_of(TOKENS);
        (first > 0 && first < all.len()).then_some((sequence, first..first + TOKENS))
    }

    /// `tokens` are counted from the sequence's first, and may reach past its last.
    ///
    /// # Safety
    /// No other task may use these tokens and channels of the output meanwhile, nor of the state if they are the first.
    unsafe fn run_task(
        &self,
        sequence: usize,
        tokens: Range<usize>,
        channels: Range<usize>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let (&ConvSpec { taps, kept, .. }, routines) = (self.spec, self.isa.routines);
        let ((item, all), stride) =
            (self.spec.sequences.locate(sequence), self.isa.geometry.padded(channels.len()));
        let lines = [taps + 1, kept + CHUNK, CHUNK];
        let [weights, inputs, results] = scratch.carve::<f32, _>(lines.map(|lines| lines * stride))?;
        let read = |plane: &Plane<'_>, rows: Range<usize>, to: &mut [f32]| {
            routines.widen(Rows::new().run(&plane.slice_columns(channels.clone()), 0, rows), 1.0, to, stride);
        };
        // Inputs by their place in the state and the sequence, joined.
        let read_joined = |places: Range<usize>, to: &mut [f32]| {
            let old = places.start.min(kept)..places.end.min(kept);
            let (before, after) = to.split_at_mut(old.len() * stride);
            match &self.initial {
                Some(initial) => read(&initial.item(sequence), old, before),
                None => before.fill(0.0),
            }
            let [first, end] = [places.start, places.end].map(|place| all.start + place.saturating_sub(kept));
            read(&self.x.item(item), first..end, after);
        };
        let write = |array: &TensorMut<'_>, item: usize, rows: Range<usize>, from: &[f32]| {
            // SAFETY: the caller's promise.
            let mut plane = unsafe { array.claim(item) }.slice_columns(channels.clone());
            routines.narrow(from, stride, &[1.0; MOST_ROWS], &plane.list(&mut Rows::new(), 0..1, rows));
        };

        match &self.bias {
            Some(bias) => read(bias, 0..1, weights),
            None => weights[..stride].fill(0.0),
        }
        read(&self.weight, 0..taps, &mut weights[stride..]);
        let own = overlap(&tokens, &(0..all.len()));
        for first in own.clone().step_by(CHUNK) {
            let end = own.end.min(first + CHUNK);
            read_joined(kept + first + 1 - taps..kept + end, inputs);
            routines.convolve(inputs, weights, stride, self.silu, &mut results[..(end - first) * stride]);
            write(&self.out, item, all.start + first..all.start + end, results);
        }
        if let Some(state) = self.state.as_ref().filter(|_| tokens.start == 0) {
            read_joined(all.len()..all.len() + kept, inputs);
            write(state, sequence, 0..kept, inputs);
        }
        Ok(())
    }
}
