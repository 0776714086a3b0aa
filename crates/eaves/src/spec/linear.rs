//! What the calls of linear attention mean, checked once.

use std::ops::Range;

use super::WIDEST;
use super::arrays::check_boundaries;
use crate::base::{DType, Form, Result, ensure, error};

/// The most inputs that a convolution's weights or its state may span.
pub(crate) const MOST_TAPS: usize = 64;

/// A batch of equally long sequences, or one row of packed ones.
#[derive(Clone, Copy)]
pub(crate) struct Sequences<'a> {
    pub batch: usize,
    pub tokens: usize,
    boundaries: Option<&'a [i64]>,
}

impl<'a> Sequences<'a> {
    fn new(batch: usize, tokens: usize, boundaries: Option<&'a [i64]>) -> Result<Self> {
        if let Some(boundaries) = boundaries {
            ensure!(batch == 1, Value, "the batch is {batch}, but with cu_seqlens it must be 1");
            check_boundaries("cu_seqlens", boundaries, tokens)?;
        }
        Ok(Self { batch, tokens, boundaries })
    }

    pub fn count(&self) -> usize {
        self.boundaries.map_or(self.batch, |boundaries| boundaries.len() - 1)
    }

    /// One's item in the batch, and its tokens there.
    pub fn locate(&self, index: usize) -> (usize, Range<usize>) {
        match self.boundaries {
            Some(boundaries) => (0, boundaries[index] as usize..boundaries[index + 1] as usize),
            None => (index, 0..self.tokens),
        }
    }

    /// The sequence that has this item's token.
    pub fn holding(&self, item: usize, token: usize) -> usize {
        self.boundaries.map_or(item, |all| all.partition_point(|&first| first as usize <= token) - 1)
    }

    pub fn longest(&self) -> usize {
        let longest =
            |all: &[i64]| all.windows(2).map(|pair| (pair[1] - pair[0]) as usize).max().unwrap_or(0);
        self.boundaries.map_or(self.tokens, longest)
    }
}

/// Checks that an array is f32, bf16 or f16, and gives its shape.
#[inline(never)]
fn floats<'f>(name: &str, Form { shape, dtype }: Form<'f>, rank: usize, axes: &str) -> Result<&'f [usize]> {
    let is_float = matches!(dtype, DType::F32 | DType::BF16 | DType::F16);
    ensure!(is_float, Type, "{name} is {dtype}, but must be f32, bf16 or f16");
    ensure!(shape.len() == rank, Value, "{name} has shape {shape:?}, but needs the axes {axes}");
    Ok(shape)
}

/// Checks an array whose whole shape is known.
#[inline(never)]
fn check(name: &str, form: Form<'_>, shape: &[usize]) -> Result<()> {
    let own = floats(name, form, form.shape.len(), "")?;
    ensure!(own == shape, Value, "{name} has shape {own:?}, but needs {shape:?}");
    Ok(())
}

/// A call of the gated delta rule.
pub(crate) struct DeltaSpec<'a> {
    pub sequences: Sequences<'a>,
    pub heads: usize,
    pub key_heads: usize,
    pub width: usize,
    pub value_width: usize,
    pub per_channel: bool,
    pub scale: f64,
}

impl<'a> DeltaSpec<'a> {
    pub fn new(
        [q, k, v, g, beta]: [Form<'_>; 5],
        scale: Option<f64>,
        boundaries: Option<&'a [i64]>,
    ) -> Result<Self> {
        let (q_shape, v_shape) = (floats("q", q, 4, "[B, Hk, L, E]")?, floats("v", v, 4, "[B, H, L, Ev]")?);
        let ([batch, key_heads, tokens, width], [heads, value_width]) =
            (std::array::from_fn(|axis| q_shape[axis]), [v_shape[1], v_shape[3]]);
        check("k", k, q_shape)?;
        check("v", v, &[batch, heads, tokens, value_width])?;
        let per_channel = g.shape.len() > 3;
        check("g", g, &[batch, heads, tokens, width][..3 + usize::from(per_channel)])?;
        check("beta", beta, &[batch, heads, tokens])?;
        ensure!(
            heads.is_multiple_of(key_heads),
            Value,
            "v has {heads} heads, which q's {key_heads} must divide"
        );
        ensure!((1..=WIDEST).contains(&width), Value, "q is {width} wide, but must be 1 to {WIDEST}");
        let scale = scale.unwrap_or(1.0 / (width as f64).sqrt());
        ensure!((scale as f32).is_finite(), Value, "scale is {scale:e}, but must be finite in f32");
        let sequences = Sequences::new(batch, tokens, boundaries)?;
        Ok(Self { sequences, heads, key_heads, width, value_width, per_channel, scale })
    }

    /// The shapes of the output and of the state.
    pub fn shapes(&self) -> [[usize; 4]; 2] {
        let Sequences { batch, tokens, .. } = self.sequences;
        [
            [batch, self.heads, tokens, self.value_width],
            [self.sequences.count(), self.heads, self.width, self.value_width],
        ]
    }

    pub fn check_results(&self, out: Form<'_>, states: [Option<Form<'_>>; 2]) -> Result<()> {
        let [out_shape, state_shape] = self.shapes();
        for state in states.into_iter().flatten() {
            ensure!(state.dtype == DType::F32, Type, "state is {}, but must be f32", state.dtype);
            check("state", state, &state_shape)?;
        }
        check("out", out, &out_shape)
    }
}

/// A call of the causal convolution.
pub(crate) struct ConvSpec<'a> {
    pub sequences: Sequences<'a>,
    pub channels: usize,
    pub taps: usize,
    /// The inputs that a state holds.
    pub kept: usize,
}

impl<'a> ConvSpec<'a> {
    /// Without a state, one would keep no more than it must.
    pub fn new(
        [x, weight]: [Form<'_>; 2],
        bias: Option<Form<'_>>,
        state: Option<Form<'_>>,
        boundaries: Option<&'a [i64]>,
    ) -> Result<Self> {
        let (shape, taps) = (floats("x", x, 3, "[B, L, C]")?, floats("weight", weight, 2, "[C, K]")?[1]);
        let ([batch, tokens, channels], least) =
            (std::array::from_fn(|axis| shape[axis]), taps.saturating_sub(1));
        check("weight", weight, &[channels, taps])?;
        bias.map_or(Ok(()), |bias| check("bias", bias, &[channels]))?;
        ensure!(
            (1..=MOST_TAPS).contains(&taps),
            Value,
            "weight has {taps} taps, but must have 1 to {MOST_TAPS}"
        );
        let kept = state.map_or(Ok(least), |state| Ok(floats("state", state, 3, "[B, K - 1, C]")?[1]))?;
        if !(least..=MOST_TAPS).contains(&kept) {
            return Err(error!(Value, "state holds {kept} inputs, but must hold {least} to {MOST_TAPS}"));
        }
        Ok(Self { sequences: Sequences::new(batch, tokens, boundaries)?, channels, taps, kept })
    }

    /// The shapes of the output and of the state.
    pub fn shapes(&self) -> [[usize; 3]; 2] {
        [
            [self.sequences.batch, self.sequences.tokens, self.channels],
            [self.sequences.count(), self.kept, self.channels],
        ]
    }

    pub fn check_results(&self, out: Form<'_>, states: [Option<Form<'_>>; 2]) -> Result<()> {
        let [out_shape, state_shape] = self.shapes();
        states.into_iter().flatten().try_for_each(|state| check("state", state, &state_shape))?;
        check("out", out, &out_shape)
    }
}
