//! The arguments of a backward call.

use crate::base::{View, ViewMut};

/// A forward call's inputs and results, and the gradients of those results.
#[derive(Clone, Debug)]
#[must_use]
pub struct Saved<'a> {
    pub(super) q: &'a View<'a>,
    pub(super) k: &'a View<'a>,
    pub(super) v: &'a View<'a>,
    pub(super) out: &'a View<'a>,
    pub(super) stats: &'a View<'a>,
    pub(super) d_out: &'a View<'a>,
    pub(super) d_lse: Option<&'a View<'a>>,
}

impl<'a> Saved<'a> {
    /// `stats` comes from [`Outputs::stats`](crate::Outputs::stats), and `d_out` is shaped like `out`.
    pub fn new(
        q: &'a View<'a>,
        k: &'a View<'a>,
        v: &'a View<'a>,
        out: &'a View<'a>,
        stats: &'a View<'a>,
        d_out: &'a View<'a>,
    ) -> Self {
        Self { q, k, v, out, stats, d_out, d_lse: None }
    }

    /// The gradient of lse, where the loss depends on it.
    pub fn d_lse(self, d_lse: &'a View<'a>) -> Self {
        Self { d_lse: Some(d_lse), ..self }
    }
}

/// Where [`backward`](crate::backward) writes the gradients that are wanted. Each is shaped like its input, in any of f32,
/// bf16, f16 and f64, and is summed over whatever that input is broadcast or shared across.
#[derive(Debug, Default)]
#[must_use]
pub struct Gradients<'a> {
    /// In the order of [`NAMES`](Self::NAMES).
    pub(super) arrays: [Option<ViewMut<'a>>; 4],
    pub(super) sinks: Option<&'a mut [f64]>,
    pub(super) parameters: Option<&'a mut [f64]>,
}

impl<'a> Gradients<'a> {
    pub(super) const NAMES: [&'static str; 4] =
        ["the gradient of q", "the gradient of k", "the gradient of v", "the gradient of bias"];

    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The gradient of q.
    pub fn q(mut self, gradient: ViewMut<'a>) -> Self {
        let [q, ..] = &mut self.arrays;
        *q = Some(gradient);
        self
    }

    /// The gradient of k.
    pub fn k(mut self, gradient: ViewMut<'a>) -> Self {
        let [_, k, ..] = &mut self.arrays;
        *k = Some(gradient);
        self
    }

    /// The gradient of v.
    pub fn v(mut self, gradient: ViewMut<'a>) -> Self {
        let [.., v, _] = &mut self.arrays;
        *v = Some(gradient);
        self
    }

    /// The gradient of the bias.
    pub fn bias(mut self, gradient: ViewMut<'a>) -> Self {
        let [.., bias] = &mut self.arrays;
        *bias = Some(gradient);
        self
    }

    /// The gradient of each head's sink.
    pub fn sinks(self, gradient: &'a mut [f64]) -> Self {
        Self { sinks: Some(gradient), ..self }
    }

    /// The sum of what the [`ScoreFunction`](crate::ScoreFunction) adds for each of its parameters. Its bits do not depend
    /// on the threads.
    pub fn parameters(self, gradient: &'a mut [f64]) -> Self {
        Self { parameters: Some(gradient), ..self }
    }
}
