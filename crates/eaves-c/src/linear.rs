//! Linear attention: the gated delta rule, and the short convolution before it.

use eaves::{Initial, View};

use crate::array::{Array, Integers, input, list, optional_input, optional_output, output};
use crate::options::{Options, set, with_options};
use crate::pointer::{self, Descriptor};
use crate::status::{Result, Status, guarded};

/// The inputs of `eaves_gated_delta_rule`, each in f32, bf16 or f16.
#[repr(C)]
pub struct DeltaRule {
    /// `sizeof(eaves_delta_rule)`.
    pub struct_size: usize,
    /// `[B, Hk, L, E]`.
    pub q: *const Array,
    /// `[B, Hk, L, E]`. Value head `h` uses key head `h / (H / Hk)`.
    pub k: *const Array,
    /// `[B, H, L, Ev]`.
    pub v: *const Array,
    /// The log decay: `[B, H, L]`, or `[B, H, L, E]` for one per channel.
    pub g: *const Array,
    /// `[B, H, L]`.
    pub beta: *const Array,
    /// The state to start from; null means zeros. To change a state in place, pass the same pointer as for the new one.
    pub initial: *const Array,
    /// The factor on the output. Null means `1 / sqrt(E)`.
    pub scale: *const f64,
    /// Packed sequences, in a batch of one. Each has the tokens from its boundary to the next, and a state of its own.
    pub cu_seqlens: Integers,
    /// Non-zero: each row of q and k is first divided by `sqrt(sum of squares + 1e-6)`.
    pub normalize_qk: usize,
}

/// The inputs of `eaves_causal_conv1d`, each in f32, bf16 or f16.
#[repr(C)]
pub struct Convolution {
    /// `sizeof(eaves_convolution)`.
    pub struct_size: usize,
    /// `[B, L, C]`.
    pub x: *const Array,
    /// `[C, K]`, with up to 64 taps. The last meets a token's own input.
    pub weight: *const Array,
    /// Optional: `[C]`.
    pub bias: *const Array,
    /// The inputs before the first, as in `eaves_delta_rule`.
    pub initial: *const Array,
    /// As in `eaves_delta_rule`.
    pub cu_seqlens: Integers,
    /// Non-zero: SiLU follows.
    pub silu: usize,
}

// SAFETY: the size comes first, and the rest are words and nullable pointers without padding.
unsafe impl Descriptor for DeltaRule {}
// SAFETY: likewise.
unsafe impl Descriptor for Convolution {}

/// The initial state where it is an array of its own, and what to start from otherwise.
///
/// # Safety
/// `initial` is null or valid as the header describes.
unsafe fn start<'a>(initial: *const Array, state: *const Array) -> Result<(Option<View<'a>>, Initial<'a>)> {
    if initial == state && !state.is_null() {
        return Ok((None, Initial::InPlace));
    }
    // SAFETY: the caller's promise.
    Ok((unsafe { optional_input("initial", initial) }?, Initial::Zeros))
}

/// For each token: `S = exp(g) * S; S += outer(k, beta * (v - k S)); out = scale * q S`.
///
/// `out` is `[B, H, L, Ev]`, and `state` gets S: `[sequences, H, E, Ev]` in f32. `options` may be null; only
/// `keep_denormals` and those from `backend` to `should_stop_context` apply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_gated_delta_rule(
    inputs: *const DeltaRule,
    out: *const Array,
    state: *const Array,
    options: *const Options,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe {
        let c = pointer::required("inputs", inputs)?;
        let (q, k, v) = (input("q", c.q)?, input("k", c.k)?, input("v", c.v)?);
        let (g, beta, (initial, otherwise)) =
            (input("g", c.g)?, input("beta", c.beta)?, start(c.initial, state)?);
        let mut rule = eaves::DeltaRule::new(&q, &k, &v, &g, &beta).normalize_qk(c.normalize_qk != 0);
        rule = rule.initial(initial.as_ref().map_or(otherwise, Initial::From));
        rule = set(rule, (!c.scale.is_null()).then(|| c.scale.read_unaligned()), eaves::DeltaRule::scale);
        rule =
            set(rule, list("cu_seqlens", c.cu_seqlens.data, c.cu_seqlens.len)?, eaves::DeltaRule::cu_seqlens);
        with_options(options, &mut |o| {
            Ok(eaves::gated_delta_rule(&rule, output("out", out)?, output("state", state)?, o)?)
        })
    })
}

/// Convolves each channel with its own latest inputs.
///
/// `out` is shaped like x. `state` may be null, or gets each sequence's last inputs: `[sequences, K - 1 to 64, C]`.
/// `options` are as for `eaves_gated_delta_rule`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_causal_conv1d(
    inputs: *const Convolution,
    out: *const Array,
    state: *const Array,
    options: *const Options,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe {
        let c = pointer::required("inputs", inputs)?;
        let (x, weight, bias) =
            (input("x", c.x)?, input("weight", c.weight)?, optional_input("bias", c.bias)?);
        let (initial, otherwise) = start(c.initial, state)?;
        let mut conv = eaves::Convolution::new(&x, &weight).silu(c.silu != 0);
        conv = set(
            conv.initial(initial.as_ref().map_or(otherwise, Initial::From)),
            bias.as_ref(),
            eaves::Convolution::bias,
        );
        conv = set(
            conv,
            list("cu_seqlens", c.cu_seqlens.data, c.cu_seqlens.len)?,
            eaves::Convolution::cu_seqlens,
        );
        with_options(options, &mut |o| {
            Ok(eaves::causal_conv1d(&conv, output("out", out)?, optional_output("state", state)?, o)?)
        })
    })
}
