//! The calls of linear attention.

use super::Options;
use crate::base::{Layout, Result, Tensor, TensorMut, View, ViewMut, check_apart, ensure};
use crate::linear::{Conv, Delta};
use crate::spec::{ConvSpec, DeltaSpec};

/// What a state holds before the first token.
#[derive(Clone, Copy, Debug, Default)]
pub enum Initial<'a> {
    /// Nothing yet.
    #[default]
    Zeros,
    /// An array that is shaped like the new state, and is not modified.
    From(&'a View<'a>),
    /// What the array for the new state holds now. After an interrupt, or without memory, that is lost.
    InPlace,
}

impl<'a> Initial<'a> {
    fn apart(self) -> Option<&'a View<'a>> {
        if let Self::From(view) = self { Some(view) } else { None }
    }
}

/// The inputs of [`gated_delta_rule`], each in f32, bf16 or f16.
#[derive(Clone, Debug)]
#[must_use]
pub struct DeltaRule<'a> {
    arrays: [&'a View<'a>; 5],
    scale: Option<f64>,
    normalize_qk: bool,
    cu_seqlens: Option<&'a [i64]>,
    initial: Initial<'a>,
}

impl<'a> DeltaRule<'a> {
    /// q and k are `[B, Hk, L, E]`, v is `[B, H, L, Ev]` and beta `[B, H, L]`. The log decay g is `[B, H, L]`, or
    /// `[B, H, L, E]` for one per channel. Value head `h` uses key head `h / (H / Hk)`.
    pub fn new(
        q: &'a View<'a>,
        k: &'a View<'a>,
        v: &'a View<'a>,
        g: &'a View<'a>,
        beta: &'a View<'a>,
    ) -> Self {
        Self {
            arrays: [q, k, v, g, beta],
            scale: None,
            normalize_qk: false,
            cu_seqlens: None,
            initial: Initial::Zeros,
        }
    }

    /// The factor on the output; by default `1 / sqrt(E)`.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// First divides each row of q and k by `sqrt(sum of squares + 1e-6)`.
    pub fn normalize_qk(self, normalize_qk: bool) -> Self {
        Self { normalize_qk, ..self }
    }

    /// Packed sequences, in a batch of one. Each has the tokens from its boundary to the next, and a state of its own.
    pub fn cu_seqlens(self, boundaries: &'a [i64]) -> Self {
        Self { cu_seqlens: Some(boundaries), ..self }
    }

    /// Where the state starts.
    pub fn initial(self, initial: Initial<'a>) -> Self {
        Self { initial, ..self }
    }

    /// Those of the output, `[B, H, L, Ev]`, and of the state, `[sequences, H, E, Ev]`.
    pub fn shapes(&self) -> Result<[[usize; 4]; 2]> {
        Ok(self.spec()?.shapes())
    }

    fn spec(&self) -> Result<DeltaSpec<'a>> {
        DeltaSpec::new(self.arrays.map(View::form), self.scale, self.cu_seqlens)
    }
}

/// The linear attention of Gated DeltaNet, for inference. For each token:
///
/// ```text
/// S = exp(g) * S;  S = S + outer(k, beta * (v - k S));  out = scale * q S
/// ```
///
/// The state S is f32, and is written to `state`. A sequence has the same bits however it is cut into calls. Of the
/// options, only the back end, the threads, the executor, the interrupt check and the flushing of denormals apply.
///
/// ```
/// use eaves::{DeltaRule, Options, View, ViewMut};
///
/// // One key, twice: the second value replaces half of the first.
/// let (key, v) = (View::new(&[1.0_f32; 2], &[1, 1, 2, 1])?, View::new(&[4.0_f32, 8.0], &[1, 1, 2, 1])?);
/// let (g, beta) = (View::new(&[0.0_f32; 2], &[1, 1, 2])?, View::new(&[1.0_f32, 0.5], &[1, 1, 2])?);
/// let (mut out, mut state) = ([0.0_f32; 2], [0.0_f32]);
/// eaves::gated_delta_rule(
///     &DeltaRule::new(&key, &key, &v, &g, &beta),
///     ViewMut::new(&mut out, &[1, 1, 2, 1])?,
///     ViewMut::new(&mut state, &[1, 1, 1, 1])?,
///     &Options::new(),
/// )?;
/// assert_eq!((out, state), ([4.0, 6.0], [6.0]));
/// # Ok::<(), eaves::Error>(())
/// ```
pub fn gated_delta_rule(
    inputs: &DeltaRule<'_>,
    out: ViewMut<'_>,
    state: ViewMut<'_>,
    options: &Options<'_>,
) -> Result<()> {
    let (spec, initial) = (&inputs.spec()?, inputs.initial.apart());
    spec.check_results(out.view().form(), [Some(state.view().form()), initial.map(View::form)])?;
    let [q, k, v, g, beta] = inputs.arrays.map(Some);
    let named = [("q", q), ("k", k), ("v", v), ("g", g), ("beta", beta), ("the initial state", initial)]
        .map(|(name, view)| Some((name, view?)));
    check_apart(&[Some(("out", out.view())), Some(("state", state.view()))], &named)?;
    let (isa, team) = (options.chosen_backend()?.isa()?, options.team()?);
    if state.view().is_empty() {
        return Ok(());
    }
    let delta = Delta {
        isa,
        spec,
        inputs: inputs.arrays.map(by_token),
        normalises: inputs.normalize_qk,
        initial: if let Initial::InPlace = inputs.initial { Some(state.view()) } else { initial }
            .map(Tensor::whole),
        out: TensorMut::new(&out, Tensor::whole(out.view())),
        state: TensorMut::new(&state, Tensor::whole(state.view())),
    };
    delta.run(team)
}

/// An array with a row for each token, or one number.
fn by_token<'a>(view: &View<'a>) -> Tensor<'a> {
    match *view.shape() {
        [batch, heads, tokens] => Tensor::new(view, &[batch], [heads, tokens, 1], Layout::Batched, false),
        _ => Tensor::whole(view),
    }
}

/// The inputs of [`causal_conv1d`], each in f32, bf16 or f16.
#[derive(Clone, Debug)]
#[must_use]
pub struct Convolution<'a> {
    x: &'a View<'a>,
    weight: &'a View<'a>,
    bias: Option<&'a View<'a>>,
    silu: bool,
    cu_seqlens: Option<&'a [i64]>,
    initial: Initial<'a>,
}

impl<'a> Convolution<'a> {
    /// x is `[B, L, C]`, and weight `[C, K]` with up to 64 taps. The last tap meets a token's own input.
    pub fn new(x: &'a View<'a>, weight: &'a View<'a>) -> Self {
        Self { x, weight, bias: None, silu: false, cu_seqlens: None, initial: Initial::Zeros }
    }

    /// `[C]`, added before the activation.
    pub fn bias(self, bias: &'a View<'a>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Whether SiLU follows.
    pub fn silu(self, silu: bool) -> Self {
        Self { silu, ..self }
    }

    /// As [`DeltaRule::cu_seqlens`].
    pub fn cu_seqlens(self, boundaries: &'a [i64]) -> Self {
        Self { cu_seqlens: Some(boundaries), ..self }
    }

    /// The inputs before the first.
    pub fn initial(self, initial: Initial<'a>) -> Self {
        Self { initial, ..self }
    }

    /// Those of the output, which is x's, and of the state: as the initial one, or else `[sequences, K - 1, C]`.
    pub fn shapes(&self) -> Result<[[usize; 3]; 2]> {
        Ok(self.spec(None)?.shapes())
    }

    fn spec(&self, state: Option<&View<'_>>) -> Result<ConvSpec<'a>> {
        let state = self.initial.apart().map(View::form).or(state.map(View::form));
        ConvSpec::new(
            [self.x, self.weight].map(View::form),
            self.bias.map(View::form),
            state,
            self.cu_seqlens,
        )
    }
}

/// The short convolution before linear attention, of each channel with its own latest inputs. `state`, if there is one,
/// gets each sequence's last inputs, `[sequences, K - 1 to 64, C]`. The options apply as in [`gated_delta_rule`].
///
/// ```
/// use eaves::{Convolution, Options, View, ViewMut};
///
/// // One channel, which adds a tenth of the input before.
/// let (x, weight) = (View::new(&[10.0_f32, 20.0, 30.0], &[1, 3, 1])?, View::new(&[0.1_f32, 1.0], &[1, 2])?);
/// let mut out = [0.0_f32; 3];
/// eaves::causal_conv1d(&Convolution::new(&x, &weight), ViewMut::new(&mut out, &[1, 3, 1])?, None, &Options::new())?;
/// assert_eq!(out, [10.0, 21.0, 32.0]);
/// # Ok::<(), eaves::Error>(())
/// ```
pub fn causal_conv1d(
    inputs: &Convolution<'_>,
    out: ViewMut<'_>,
    state: Option<ViewMut<'_>>,
    options: &Options<'_>,
) -> Result<()> {
    let (new, initial) = (state.as_ref().map(ViewMut::view), inputs.initial.apart());
    let (spec, in_place) = (&inputs.spec(new)?, matches!(inputs.initial, Initial::InPlace));
    ensure!(new.is_some() || !in_place, Value, "the state is to change in place, but there is none");
    spec.check_results(out.view().form(), [new.map(View::form), initial.map(View::form)])?;
    let named = [
        ("x", Some(inputs.x)),
        ("weight", Some(inputs.weight)),
        ("bias", inputs.bias),
        ("the initial state", initial),
    ];
    check_apart(
        &[Some(("out", out.view())), new.map(|view| ("state", view))],
        &named.map(|(name, view)| Some((name, view?))),
    )?;
    let (isa, team) = (options.chosen_backend()?.isa()?, options.team()?);
    if out.view().is_empty() && new.is_none_or(View::is_empty) {
        return Ok(());
    }
    let conv = Conv {
        isa,
        spec,
        x: Tensor::of_matrices(inputs.x),
        weight: Tensor::whole(inputs.weight).item(0).transposed(),
        bias: inputs.bias.map(|bias| Tensor::whole(bias).item(0)),
        silu: inputs.silu,
        initial: if in_place { new } else { initial }.map(Tensor::of_matrices),
        out: TensorMut::new(&out, Tensor::of_matrices(out.view())),
        state: state.as_ref().map(|state| TensorMut::new(state, Tensor::of_matrices(state.view()))),
    };
    conv.run(team)
}
