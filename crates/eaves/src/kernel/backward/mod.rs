//! The backward pass: `block` has the gradients that need the scores, and `rows` those that do not.

mod block;
mod rows;
mod sums;

use super::Inputs;
use super::profile::Profile;
use crate::base::{Layout, Tensor, TensorMut, ViewMut};
use crate::isa::{Geometry, Isa};
use crate::spec::Spec;

/// The forward call's results, and their gradients.
pub(crate) struct SavedTensors<'a> {
    pub out: Tensor<'a>,
    pub stats: Tensor<'a>,
    pub d_out: Tensor<'a>,
    pub d_lse: Option<Tensor<'a>>,
}

/// The gradients that blocks add to, as zeroed, dense rows of the type computed in, broadcast like their inputs.
pub(crate) struct GradientBuffers<'a> {
    pub q: Option<TensorMut<'a>>,
    pub k: Option<TensorMut<'a>>,
    pub v: Option<TensorMut<'a>>,
    /// Never one that is broadcast over the keys: blocks of one round would add to the same element.
    pub bias: Option<TensorMut<'a>>,
}

impl<'a> GradientBuffers<'a> {
    /// Broadcasts each gradient as its input is. That of a bias that is broadcast over the keys is set apart.
    pub fn new(
        spec: &Spec<'a>,
        [q, k, v, bias]: [Option<&'a ViewMut<'_>>; 4],
    ) -> (Self, Option<TensorMut<'a>>) {
        let like = |view: Option<&'a ViewMut<'_>>, layout: Layout<'a>, heads, rows| {
            view.filter(|view| !view.view().is_empty()).map(|view| {
                let last = layout.order(heads, rows, view.shape().last().copied().unwrap_or(1));
                TensorMut::new(view, Tensor::new(view.view(), &spec.batch, last, layout, true))
            })
        };
        let mut bias = like(bias, Layout::Batched, spec.heads, spec.queries);
        let row_bias = bias.take_if(|bias| bias.layout().width() == 1);
        let buffers = Self {
            q: like(q, spec.query_layout(), spec.heads, spec.queries),
            k: like(k, spec.key_layout(), spec.k.heads, spec.keys),
            v: like(v, spec.key_layout(), spec.v.heads, spec.keys),
            bias,
        };
        (buffers, row_bias)
    }

    pub fn layouts(&self) -> impl Iterator<Item = &Tensor<'a>> {
        [&self.q, &self.k, &self.v, &self.bias].into_iter().flatten().map(TensorMut::layout)
    }
}

/// A backward call that is ready to run.
pub(crate) struct Backward<'a, T: 'static> {
    pub isa: &'static Isa<T>,
    /// The call's own, with any kernel that it forces.
    pub geometry: &'a Geometry,
    pub inputs: Inputs<'a>,
    pub saved: &'a SavedTensors<'a>,
    pub gradients: &'a GradientBuffers<'a>,
    pub profile: Option<&'a Profile>,
}
