//! Everything about a call other than its main arrays.

use crate::base::{Result, View};
use crate::exec::{Executor, Team, Threading, Trace};
use crate::isa::{AnyIsa, Backend, Choice, Kernel};
use crate::kernel::Profile;
use crate::spec::{AnyScoreFunction, Compute, MaskFunction, ScoreFunction, Variant};

/// The options of a call, set by chained methods. All of them combine.
///
/// A per-item slice holds one value for all, or one for each batch item in row-major order.
///
/// ```
/// use eaves::{Options, View, ViewMut};
///
/// // One query for each of two items, which have 4 keys and 2. It sees the last two.
/// let options = Options::new().kv_lens(&[4, 2]).causal(true).window(Some(1), None);
/// let (q, k) = (View::new(&[0.0_f32; 2], &[2, 1, 1, 1])?, View::new(&[0.0_f32; 4], &[4, 1])?);
/// let (v, mut out) = (View::new(&[1.0_f32, 3.0, 5.0, 7.0], &[4, 1])?, [0.0_f32; 2]);
/// eaves::attention(&q, &k, &v, ViewMut::new(&mut out, &[2, 1, 1, 1])?, &options)?;
/// assert_eq!(out, [6.0, 2.0]);
/// # Ok::<(), eaves::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Options<'a> {
    pub(super) variant: Variant<'a>,
    pub(super) mask: Option<&'a View<'a>>,
    pub(super) block_mask: Option<&'a View<'a>>,
    pub(super) bias: Option<&'a View<'a>>,
    pub(super) page_table: Option<&'a View<'a>>,
    pub(super) backend: Option<Backend>,
    pub(super) kernel: Option<&'static Kernel>,
    pub(super) threading: Threading<'a>,
    pub(super) profile: Option<&'a Profile>,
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

    /// A mask with one entry for each block of `size` queries and keys, of which the last may be cut short. It broadcasts to
    /// `[..., H, rows of blocks, columns of blocks]`, and is bool, or i32 with a [`BlockState`](crate::BlockState) in
    /// each. Excludes [`mask`](Self::mask).
    ///
    /// ```
    /// use eaves::{BlockState::*, Options, View, ViewMut};
    ///
    /// let states = [Partial, Hidden, Full, Partial].map(|state| state as i32);
    /// let (states, causal) = (View::new(&states, &[2, 2])?, |_item, _head, query, key| key <= query);
    /// let options = Options::new().block_mask(&states, [2, 2]).mask_function(&causal);
    ///
    /// let (qk, v) = (View::new(&[0.0_f32; 4], &[4, 1])?, View::new(&[1.0_f32, 3.0, 5.0, 7.0], &[4, 1])?);
    /// let mut out = [0.0_f32; 4];
    /// eaves::attention(&qk, &qk, &v, ViewMut::new(&mut out, &[4, 1])?, &options)?;
    /// assert_eq!(out, [1.0, 2.0, 3.0, 4.0]);
    /// # Ok::<(), eaves::Error>(())
    /// ```
    pub fn block_mask(mut self, states: &'a View<'a>, size: [usize; 2]) -> Self {
        self.variant.block_size = Some(size);
        Self { block_mask: Some(states), ..self }
    }

    /// Says which keys are visible in the block mask's partial blocks.
    pub fn mask_function(mut self, function: &'a dyn MaskFunction) -> Self {
        self.variant.mask_function = Some(function);
        self
    }

    /// A float array that broadcasts to `[..., H, L, S]` and is added to the scores. -inf hides a key.
    pub fn bias(self, bias: &'a View<'a>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Whether a query sees only the keys up to its position; see [`q_offset`](Self::q_offset).
    pub fn causal(mut self, causal: bool) -> Self {
        self.variant.causal = causal;
        self
    }

    /// Inclusive distances from a query's position to the keys it sees. `None` leaves a side open.
    pub fn window(mut self, left: Option<usize>, right: Option<usize>) -> Self {
        self.variant.window = (left, right);
        self
    }

    /// Per item: keys from this index on are hidden.
    pub fn kv_lens(mut self, lengths: &'a [i64]) -> Self {
        self.variant.kv_lens = Some(lengths);
        self
    }

    /// Per item: query `i` sits at position `q_offset + i`. The default, `kv_len - L`, aligns the last
    /// query with the last key; 0 aligns the first with the first, as torch does.
    pub fn q_offset(mut self, offsets: &'a [i64]) -> Self {
        self.variant.q_offset = Some(offsets);
        self
    }

    /// The factor on `q · k`.
    pub fn scale(mut self, scale: f64) -> Self {
        self.variant.scale = Some(scale);
        self
    }

    /// Replaces each scaled score by `cap * tanh(score / cap)`, before ALiBi, bias and masks.
    pub fn softcap(mut self, cap: f64) -> Self {
        self.variant.score_ops.softcap = Some(cap);
        self
    }

    /// One per head: subtracts `slope * |key - position|` from each score.
    pub fn alibi_slopes(mut self, slopes: &'a [f64]) -> Self {
        self.variant.score_ops.alibi_slopes = Some(slopes);
        self
    }

    /// The caller's own operation on the scores, after softcap and ALiBi, and before bias and masks.
    pub fn score_function(mut self, function: &'a dyn ScoreFunction<f32>) -> Self {
        self.variant.score_ops.function = Some(AnyScoreFunction::Single(function));
        self
    }

    /// [`score_function`](Self::score_function) for f64 inputs.
    pub fn score_function_f64(mut self, function: &'a dyn ScoreFunction<f64>) -> Self {
        self.variant.score_ops.function = Some(AnyScoreFunction::Double(function));
        self
    }

    /// One per head: an extra logit in the softmax that has no value.
    pub fn sinks(mut self, sinks: &'a [f64]) -> Self {
        self.variant.sinks = Some(sinks);
        self
    }

    /// Drops each weight with this probability and scales up the rest. `seed` fixes the pattern.
    pub fn dropout(mut self, probability: f64, seed: u64) -> Self {
        self.variant.dropout = (probability, seed);
        self
    }

    /// One value, or one per key head: a stored key times its scale is the real one.
    pub fn k_scale(mut self, scales: &'a [f64]) -> Self {
        self.variant.k_scale = Some(scales);
        self
    }

    /// One value, or one per value head: a stored value times its scale is the real one.
    pub fn v_scale(mut self, scales: &'a [f64]) -> Self {
        self.variant.v_scale = Some(scales);
        self
    }

    /// An i32 or i64 array `[B, pages]`. k and v are then `[page, Hkv, page_size, width]`, and
    /// [`kv_lens`](Self::kv_lens) is required. Entries past an item's length are ignored.
    ///
    /// ```
    /// use eaves::{Options, View, ViewMut};
    ///
    /// // Three pages of two tokens. The sequence has page 2, and then the first token of page 0.
    /// let (table, pages) = (View::new(&[2_i32, 0], &[1, 2])?, [3, 1, 2, 1]);
    /// let (k, v) = (View::new(&[0.0_f32; 6], &pages)?, View::new(&[6.0_f32, 0.0, 0.0, 0.0, 1.0, 2.0], &pages)?);
    /// let (q, mut out) = (View::new(&[0.0_f32], &[1, 1, 1, 1])?, [0.0_f32]);
    /// let options = Options::new().page_table(&table).kv_lens(&[3]);
    /// eaves::attention(&q, &k, &v, ViewMut::new(&mut out, &[1, 1, 1, 1])?, &options)?;
    /// assert!((out[0] - 3.0).abs() < 1e-6);
    /// # Ok::<(), eaves::Error>(())
    /// ```
    pub fn page_table(self, table: &'a View<'a>) -> Self {
        Self { page_table: Some(table), ..self }
    }

    /// The varlen layout, of packed sequences: arrays are `[tokens, H, width]`, lse is `[tokens, H]`, and item `i` owns the
    /// tokens from `cu_seqlens[i]` to `cu_seqlens[i + 1]`. Excludes masks, bias, `kv_lens` and pages.
    ///
    /// ```
    /// use eaves::{Options, View, ViewMut};
    ///
    /// // A sequence of two tokens, and then one of a single token.
    /// let (bounds, shape, mut out) = ([0, 2, 3], [3, 1, 1], [0.0_f32; 3]);
    /// let (qk, v) = (View::new(&[0.0_f32; 3], &shape)?, View::new(&[1.0_f32, 3.0, 9.0], &shape)?);
    /// eaves::attention(&qk, &qk, &v, ViewMut::new(&mut out, &shape)?, &Options::new().varlen(&bounds, &bounds))?;
    /// assert_eq!(out, [2.0, 2.0, 9.0]);
    /// # Ok::<(), eaves::Error>(())
    /// ```
    pub fn varlen(mut self, cu_seqlens_q: &'a [i64], cu_seqlens_k: &'a [i64]) -> Self {
        self.variant.varlen = Some((cu_seqlens_q, cu_seqlens_k));
        self
    }

    /// The type of the multiplications.
    pub fn compute(mut self, compute: Compute) -> Self {
        self.variant.compute = compute;
        self
    }

    /// Lets k and v have different float types, which is otherwise taken for a mistake.
    pub fn mixed_dtypes(mut self, allow: bool) -> Self {
        self.variant.mixed_dtypes = allow;
        self
    }

    /// Whether denormal numbers count as zero, as they do by default. The caller's own floating-point
    /// state has no effect either way, and is restored.
    pub fn flush_denormals(mut self, flush: bool) -> Self {
        self.variant.keep_denormals = !flush;
        self
    }

    /// Forces an instruction set. The default is `EAVES_BACKEND`, else the best that this CPU runs.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// Forces a kernel, and with it its back end, to test or time it. The default is `EAVES_KERNEL`, else the planner's choice.
    ///
    /// It then takes every call that it can compute, however few the rows, and rounds the inputs to its type. A
    /// [`compute`](Self::compute) that names another type still has its way, and so do f64 inputs.
    pub fn kernel(self, kernel: &'static Kernel) -> Self {
        Self { kernel: Some(kernel), ..self }
    }

    /// The most threads to use. The default is all of the executor's; `EAVES_NUM_THREADS` caps both.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threading.threads = Some(threads);
        self
    }

    /// Runs on the host's threads instead of eaves's own pool.
    pub fn executor(mut self, executor: &'a dyn Executor) -> Self {
        self.threading.executor = Some(executor);
        self
    }

    /// Polled on the calling thread about every 100 ms. Returning true ends the call with
    /// [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted).
    pub fn interrupt(mut self, should_stop: &'a (dyn Fn() -> bool + Sync)) -> Self {
        self.threading.interrupt = Some(should_stop);
        self
    }

    /// Times each loop of a call, which slows it by a few per cent, and adds that to `profile`.
    #[doc(hidden)]
    pub fn profile(self, profile: &'a Profile) -> Self {
        Self { profile: Some(profile), ..self }
    }

    /// Times each task of a call in `trace`, on the calling thread.
    #[doc(hidden)]
    pub fn trace(mut self, trace: &'a Trace) -> Self {
        self.threading.trace = Some(trace);
        self
    }

    pub(super) fn choice(&self) -> Result<Choice> {
        Choice::new(self.backend, self.kernel)
    }

    pub(super) fn chosen_backend(&self) -> Result<Backend> {
        Ok(self.choice()?.backend)
    }

    pub(super) fn isa(&self, double: bool) -> Result<AnyIsa> {
        AnyIsa::new(self.chosen_backend()?, double)
    }

    pub(super) fn team(&self) -> Result<Team<'a>> {
        Team::new(self.threading, !self.variant.keep_denormals)
    }
}
