//! The loops of linear attention: the gated delta rule, and the short convolution before it.

use super::lookahead::Lookahead;
use super::{across, down};
use crate::base::{Matrix, MatrixMut, Real, fault};
use crate::simd::{Simd, math};

/// The columns of a state that go through the tokens together: enough to hide the latency of their sums, and few
/// enough to stay in L1.
pub(crate) const fn state_columns(lanes: usize) -> usize {
    if lanes < 8 { 4 * lanes } else { 2 * lanes }
}

/// The same for a single token. It reads for no next one, which frees the registers for longer rows. Those load faster.
pub(crate) const fn step_columns(lanes: usize) -> usize {
    4 * lanes
}

/// Some tokens of one head. The arrays have a row of `stride` for each.
pub(crate) struct Tokens<'a, T> {
    pub q: &'a [T],
    pub k: &'a [T],
    /// What reads the state before it has decayed.
    pub decayed_k: &'a [T],
    /// A row for each token if it is `per_channel`, and else one number.
    pub decay: &'a [T],
    pub per_channel: bool,
    pub width: usize,
    pub stride: usize,
    /// For each token, the factors on what it reads, on what it writes and on its output.
    pub factors: &'a [[T; 3]],
}

/// Takes [`state_columns`] of a state through the tokens, or [`step_columns`] through one, and replaces their values by
/// their outputs. The first token starts from `initial` if there is one, which is laid out as `state` is.
#[inline(always)]
pub(crate) fn delta_rule<S: Simd>(
    simd: S,
    tokens: &Tokens<'_, S::Real>,
    (initial, state): (Option<Matrix<'_, S::Real>>, MatrixMut<'_, S::Real>),
    values: (&mut [S::Real], usize),
    ahead: &mut [Lookahead<'_>; 2],
) {
    let columns = state.matrix().shape()[1];
    if columns > state_columns(S::LANES) && columns == step_columns(S::LANES) && tokens.factors.len() == 1 {
        recur::<S, true>(simd, tokens, (initial, state), values, ahead);
    } else {
        recur::<S, false>(simd, tokens, (initial, state), values, ahead);
    }
}

/// One pass over the columns decays the state, writes a token, reads that token's output and reads for the next.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "indices unroll into registers")]
fn recur<S: Simd, const IS_STEP: bool>(
    simd: S,
    tokens: &Tokens<'_, S::Real>,
    (initial, state): (Option<Matrix<'_, S::Real>>, MatrixMut<'_, S::Real>),
    (values, value_stride): (&mut [S::Real], usize),
    [early, late]: &mut [Lookahead<'_>; 2],
) {
    let &Tokens { width, stride, per_channel, .. } = tokens;
    let count = tokens.factors.len();
    let columns = if IS_STEP { step_columns(S::LANES) } else { state_columns(S::LANES) };
    let holds = |length: usize, rows: usize, stride: usize, width: usize| {
        let last = rows.checked_sub(1).and_then(|last| last.checked_mul(stride)?.checked_add(width));
        last.is_some_and(|end| end <= length)
    };
    let [decay_stride, decay_width] = if per_channel { [stride, width] } else { [1, 1] };
    let (state, initial) = (state.matrix(), initial.as_ref().unwrap_or(state.matrix()));
    let [row_stride, step] = state.strides();
    let suits = holds(tokens.q.len().min(tokens.k.len()).min(tokens.decayed_k.len()), count, stride, width)
        && holds(tokens.decay.len(), count, decay_stride, decay_width)
        && (state.shape(), step) == ([width, columns], 1)
        && (initial.shape(), initial.strides()) == (state.shape(), state.strides())
        && holds(values.len(), count, value_stride, columns);
    if !suits {
        fault();
    }
    let (vectors, mut read) = (columns / S::LANES, [simd.zero(); 4]);
    let (early, late) = (&mut early.pace(), &mut late.pace());
    // SAFETY: the checks above cover `count` tokens of `width` channels, and these columns.
    unsafe {
        let (mut from, to) = (initial.origin(), state.origin().cast_mut());
        for channel in 0..width {
            let key = simd.splat_factor(*tokens.decayed_k.get_unchecked(channel));
            let row = from.offset(channel as isize * row_stride);
            for v in 0..vectors {
                read[v] = simd.mul_add(key, simd.load(row.add(v * S::LANES)), read[v]);
            }
        }
        for (token, &[on_read, on_write, on_out]) in tokens.factors.iter().enumerate() {
            let (value, mut written) = (values.as_mut_ptr().add(token * value_stride), [simd.zero(); 4]);
            for v in 0..vectors {
                let error = simd.mul_add(read[v], simd.splat(-on_read), simd.load(value.add(v * S::LANES)));
                written[v] = simd.mul(error, simd.splat(on_write));
            }
            let [q, k] = [tokens.q, tokens.k].map(|rows| rows.as_ptr().add(token * stride));
            let next = tokens.decayed_k.as_ptr().add((token + 1).min(count - 1) * stride);
            let (mut decay, mut row) = (tokens.decay.as_ptr().add(token * decay_stride), 0);
            let mut out = [simd.zero(); 4];
            read = out;
            for channel in 0..width {
                let (query, key) = (simd.splat_factor(*q.add(channel)), simd.splat_factor(*k.add(channel)));
                let (kept, next) = (simd.splat_factor(*decay), simd.splat_factor(*next.add(channel)));
                for v in 0..vectors {
                    let old = simd.load(from.offset(row).add(v * S::LANES));
                    let element = simd.mul_add(key, written[v], simd.mul(kept, old));
                    simd.store(to.offset(row).add(v * S::LANES), element);
                    out[v] = simd.mul_add(query, element, out[v]);
                    read[v] = simd.mul_add(next, element, read[v]);
                }
                (decay, row) = (decay.wrapping_add(usize::from(per_channel)), row.wrapping_add(row_stride));
            }
            from = to;
            for v in 0..vectors {
                simd.store(value.add(v * S::LANES), simd.mul(out[v], simd.splat(on_out)));
            }
            // Said outright, so that the compiler drops the read for the next token.
            if IS_STEP {
                break;
            }
            early.advance(simd, width * columns);
            late.advance(simd, width * columns);
        }
    }
    early.finish();
    late.finish();
}

/// Turns log decays into decays, and fills `decayed_k` with those times `k`.
#[inline(always)]
pub(crate) fn decay<S: Simd>(simd: S, g: &mut [S::Real], k: &[S::Real], decayed_k: &mut [S::Real]) {
    down!(at in g, from 0, by S::LANES, {
        let decay = math::exp_of_any(simd, simd.get(g, at));
        simd.set(g, at, decay);
        if S::fits(decayed_k, at) {
            simd.set(decayed_k, at, simd.mul(decay, simd.get(k, at)));
        }
    });
}

/// `out[token] = weights[0] + sum of weights[1 + tap] * inputs[token + tap]`, in lines of `width`, and then SiLU.
#[inline(always)]
pub(crate) fn convolve<S: Simd>(
    simd: S,
    inputs: &[S::Real],
    weights: &[S::Real],
    width: usize,
    silu: bool,
    out: &mut [S::Real],
) {
    let mut line = 0;
    while line < out.len() {
        across!(lane in width, {
            let (mut sum, mut from) = (simd.get(weights, lane), line + lane);
            down!(tap in weights, from width + lane, by width, {
                (sum, from) = (simd.mul_add(simd.get(weights, tap), simd.get(inputs, from), sum), from + width);
            });
            simd.set(out, line + lane, sum);
        });
        line += width.max(1);
    }
    if silu {
        down!(at in out, from 0, by S::LANES, {
            let x = simd.get(out, at);
            let odds = math::exp_of_any(simd, simd.sub(simd.zero(), x));
            simd.set(out, at, simd.div(x, simd.add(simd.splat(S::Real::ONE), odds)));
        });
    }
}
