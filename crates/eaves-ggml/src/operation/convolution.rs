//! `SSM_CONV`: the short convolution before linear attention and Mamba.

use eaves::{DType, Executor, Initial, Options};

use super::{AROUND_ZERO, Array, Node, Sample, UNKNOWN_SHAPES, UNKNOWN_SOURCE, require};

pub struct Convolution {
    /// `[B, K - 1, C]`: the inputs before the first, which ggml has put in front of each channel's new ones.
    earlier: Option<Array>,
    /// `[B, L, C]`
    x: Array,
    /// `[C, K]`
    weight: Array,
    /// `[B, L, C]`
    out: Array,
}

impl Convolution {
    pub fn read(node: &Node<'_>) -> Result<Self, String> {
        let [Some(joined), Some(weight), None, None, None, None, None, None, None, None] = node.sources
        else {
            return Err(UNKNOWN_SOURCE.into());
        };
        let [] = node.parameters()?;
        let joined =
            node.array("inputs", joined, DType::F32)?.swap(2, 3).only_axes(1..4).ok_or(UNKNOWN_SHAPES)?;
        let weight = node.array("weights", weight, DType::F32)?.only_axes(2..4).ok_or(UNKNOWN_SHAPES)?;
        let out = node.array("results", node.tensor, DType::F32)?.only_axes(1..4).ok_or(UNKNOWN_SHAPES)?;
        let ([_, items, tokens, channels], kept) = (out.shape, weight.shape[3] - 1);
        require(
            joined.shape == [1, items, kept + tokens, channels] && weight.shape[2] == channels,
            UNKNOWN_SHAPES,
        )?;
        let earlier = (kept > 0).then(|| joined.slice(2, 0..kept));
        Ok(Self { earlier, x: joined.slice(2, kept..kept + tokens), weight, out })
    }

    pub fn tokens(&self) -> usize {
        self.x.shape[2]
    }

    pub fn check(&self) -> eaves::Result<()> {
        eaves::Convolution::new(&self.x.placeholder()?, &self.weight.placeholder()?).shapes().map(drop)
    }

    pub fn sample() -> Sample {
        let [taps, channels, tokens, items] = [4, 32, 5, 2];
        let [joined, weight] = [[taps - 1 + tokens, channels, items, 1], [taps, channels, 1, 1]];
        Sample {
            sizes: [channels, tokens, items, 1],
            parameters: [0; 16],
            sources: [Some((joined, AROUND_ZERO)), Some((weight, AROUND_ZERO)), None, None, None, None],
        }
    }

    /// # Safety
    /// ggml must be computing this node.
    pub unsafe fn run(&self, threads: &dyn Executor) -> eaves::Result<()> {
        // SAFETY: the caller's promise.
        let (earlier, x, weight, out) = unsafe {
            (
                self.earlier.map(|it| it.view()).transpose()?,
                self.x.view()?,
                self.weight.view()?,
                self.out.view_mut()?,
            )
        };
        let inputs = eaves::Convolution::new(&x, &weight)
            .initial(earlier.as_ref().map_or(Initial::Zeros, Initial::From));
        eaves::causal_conv1d(&inputs, out, None, &Options::new().executor(threads))
    }
}
