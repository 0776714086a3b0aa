//! Everything about a call other than its main arrays.

use std::fmt;
use std::str::FromStr;

use crate::error::error;
use crate::profile::Profile;
use crate::{Backend, Error, Executor, View};

/// The type of the multiplications. Softmax and sums are f32, or f64 for f64 inputs, in any case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compute {
    /// bf16 where q, k and v are all bf16, denormals are flushed and it is faster; else f32.
    #[default]
    Auto,
    /// f32 products.
    F32,
    /// The CPU's own bf16 products. An error where it has none.
    BF16,
    /// Permits scaled 16-bit integer products where they pay, which is in prefill.
    Int16,
}

impl Compute {
    /// The name that [`FromStr`] reads.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::F32 => "f32",
            Self::BF16 => "bf16",
            Self::Int16 => "int16",
        }
    }
}

impl fmt::Display for Compute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Compute {
    type Err = Error;

    #[inline(never)]
    fn from_str(name: &str) -> Result<Self, Error> {
        let known = [Self::Auto, Self::F32, Self::BF16, Self::Int16].into_iter().find(|c| c.name() == name);
        known.ok_or_else(|| error!(Value, "compute is {name:?}; the choices are auto, f32, bf16 and int16"))
    }
}

/// The options of a call, set by chained methods. All of them combine.
///
/// A per-item slice holds one value for all, or one for each batch item in row-major order.
#[derive(Clone, Default)]
#[must_use]
pub struct Options<'a> {
    pub(crate) mask: Option<&'a View<'a>>,
    pub(crate) bias: Option<&'a View<'a>>,
    pub(crate) causal: bool,
    pub(crate) window: (Option<usize>, Option<usize>),
    pub(crate) kv_lens: Option<&'a [i64]>,
    pub(crate) q_offset: Option<&'a [i64]>,
    pub(crate) scale: Option<f64>,
    pub(crate) softcap: Option<f64>,
    pub(crate) alibi_slopes: Option<&'a [f64]>,
    pub(crate) sinks: Option<&'a [f64]>,
    pub(crate) dropout: (f64, u64),
    pub(crate) k_scale: Option<&'a [f64]>,
    pub(crate) v_scale: Option<&'a [f64]>,
    pub(crate) page_table: Option<&'a View<'a>>,
    pub(crate) varlen: Option<(&'a [i64], &'a [i64])>,
    pub(crate) compute: Compute,
    pub(crate) keep_denormals: bool,
    pub(crate) backend: Option<Backend>,
    pub(crate) threads: Option<usize>,
    pub(crate) executor: Option<&'a dyn Executor>,
    pub(crate) interrupt: Option<&'a (dyn Fn() -> bool + Sync)>,
    pub(crate) profile: Option<&'a Profile>,
}

impl<'a> Options<'a> {
    /// Plain attention: every query sees every key, at scale `1 / sqrt(E)`.
    pub fn new() -> Self {
        Self::default()
    }

    /// A bool array that broadcasts to `[..., H, L, S]`. True attends.
    pub fn mask(self, mask: &'a View<'a>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// A float array that broadcasts to `[..., H, L, S]` and is added to the scores. -inf hides a key.
    pub fn bias(self, bias: &'a View<'a>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Whether a query sees only the keys up to its position; see [`q_offset`](Self::q_offset).
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Inclusive distances from a query's position to the keys it sees. `None` leaves a side open.
    pub fn window(self, left: Option<usize>, right: Option<usize>) -> Self {
        Self { window: (left, right), ..self }
    }

    /// Per item: keys from this index on are hidden.
    pub fn kv_lens(self, lengths: &'a [i64]) -> Self {
        Self { kv_lens: Some(lengths), ..self }
    }

    /// Per item: query `i` sits at position `q_offset + i`. The default, `kv_len - L`, aligns the last
    /// query with the last key; 0 aligns the first with the first, as torch does.
    pub fn q_offset(self, offsets: &'a [i64]) -> Self {
        Self { q_offset: Some(offsets), ..self }
    }

    /// The factor on `q · k`.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Replaces each scaled score by `cap * tanh(score / cap)`, before ALiBi, bias and masks.
    pub fn softcap(self, cap: f64) -> Self {
        Self { softcap: Some(cap), ..self }
    }

    /// One per head: subtracts `slope * |key - position|` from each score.
    pub fn alibi_slopes(self, slopes: &'a [f64]) -> Self {
        Self { alibi_slopes: Some(slopes), ..self }
    }

    /// One per head: an extra logit in the softmax that has no value.
    pub fn sinks(self, sinks: &'a [f64]) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    /// Drops each weight with this probability and scales up the rest. `seed` fixes the pattern.
    pub fn dropout(self, probability: f64, seed: u64) -> Self {
        Self { dropout: (probability, seed), ..self }
    }

    /// One value, or one per key head: a stored key times its scale is the real one.
    pub fn k_scale(self, scales: &'a [f64]) -> Self {
        Self { k_scale: Some(scales), ..self }
    }

    /// One value, or one per value head: a stored value times its scale is the real one.
    pub fn v_scale(self, scales: &'a [f64]) -> Self {
        Self { v_scale: Some(scales), ..self }
    }

    /// An i32 or i64 array `[B, pages]`. k and v are then `[page, Hkv, page_size, width]`, and
    /// [`kv_lens`](Self::kv_lens) is required. Entries past an item's length are ignored.
    pub fn page_table(self, table: &'a View<'a>) -> Self {
        Self { page_table: Some(table), ..self }
    }

    /// Packed sequences: arrays are `[tokens, H, width]`, lse is `[tokens, H]`, and item `i` owns the
    /// tokens from `cu_seqlens[i]` to `cu_seqlens[i + 1]`. Excludes mask, bias, `kv_lens` and pages.
    pub fn varlen(self, cu_seqlens_q: &'a [i64], cu_seqlens_k: &'a [i64]) -> Self {
        Self { varlen: Some((cu_seqlens_q, cu_seqlens_k)), ..self }
    }

    /// The type of the multiplications.
    pub fn compute(self, compute: Compute) -> Self {
        Self { compute, ..self }
    }

    /// Whether denormal numbers count as zero, as they do by default. The caller's own floating-point
    /// state has no effect either way, and is restored.
    pub fn flush_denormals(self, flush: bool) -> Self {
        Self { keep_denormals: !flush, ..self }
    }

    /// Forces an instruction set. The default is `EAVES_BACKEND`, else the best that this CPU runs.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// The most threads to use. The default is all of the executor's; `EAVES_NUM_THREADS` caps both.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Runs on the host's threads instead of eaves's own pool.
    pub fn executor(self, executor: &'a dyn Executor) -> Self {
        Self { executor: Some(executor), ..self }
    }

    /// Polled on the calling thread about every 100 ms. Returning true ends the call with
    /// [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted).
    pub fn interrupt(self, should_stop: &'a (dyn Fn() -> bool + Sync)) -> Self {
        Self { interrupt: Some(should_stop), ..self }
    }

    /// Times each loop of a forward call, which slows it by a few per cent, and adds that to `profile`.
    #[doc(hidden)]
    pub fn profile(self, profile: &'a Profile) -> Self {
        Self { profile: Some(profile), ..self }
    }
}
