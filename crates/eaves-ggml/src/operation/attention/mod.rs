//! `FLASH_ATTN_EXT`.

mod bias;
mod key_rows;
mod run;
mod short;
pub mod sparse;

use eaves::DType;

pub use run::Scratch;
pub use short::Short;

use super::{AROUND_ZERO, Array, Fill, Node, Sample, UNKNOWN_SHAPES, UNKNOWN_SOURCE, padded, require};

/// Each score is `softcap(scale * q·k) + slope * mask`, with a slope for each head that is 1 without ALiBi.
#[derive(Clone, Copy)]
pub struct Attention {
    /// `[B, H, L, E]`
    q: Array,
    /// `[B, Hk, S, E]`, or with `key_rows` one item of any length.
    pub k: Array,
    pub v: Array,
    /// `[B, H, L, Ev]`
    out: Array,
    /// `[items, heads, L, S]`, whose items and heads are used in a cycle.
    mask: Option<Array>,
    /// `[1, 1, 1, H]`
    sinks: Option<Array>,
    /// `[1, 1, B, S]`: the row of k and v that each key is. A negative one is padding, which the mask hides.
    key_rows: Option<Array>,
    scale: f32,
    /// What ALiBi's slopes follow from.
    max_bias: Option<f32>,
    softcap: Option<f32>,
    /// The sums are f32 whatever precision this asks for.
    precision: u32,
}

impl Attention {
    /// What eaves checks itself is left to it.
    pub fn read(node: &Node<'_>) -> Result<Self, String> {
        let [Some(q), Some(k), Some(v), mask, sinks, key_rows, None, None, None, None] = node.sources else {
            return Err(UNKNOWN_SOURCE.into());
        };
        // The bound on a row's visible keys is only a hint.
        let [scale, max_bias, softcap, precision, _most_keys] = node.parameters()?;
        let [scale, max_bias, softcap] = [scale, max_bias, softcap].map(f32::from_bits);
        require([scale, max_bias, softcap].iter().all(|x| x.is_finite()), "a parameter is not finite")?;

        let stored = |name, tensor| node.array_if(name, tensor, |dtype| dtype != DType::I32);
        let optional =
            |name, tensor: Option<_>, dtype| tensor.map(|it| node.array(name, it, dtype)).transpose();
        let mut attention = Self {
            q: node.array("queries", q, DType::F32)?,
            k: stored("keys", k)?,
            v: stored("values", v)?,
            out: node.array("results", node.tensor, DType::F32)?.swap(1, 2),
            mask: optional("masks", mask, DType::F16)?,
            sinks: optional("sinks", sinks, DType::F32)?,
            key_rows: optional("key rows", key_rows, DType::I32)?,
            scale,
            max_bias: (max_bias > 0.0).then_some(max_bias),
            // A cap and its negative do the same.
            softcap: (softcap != 0.0).then_some(softcap.abs()),
            precision,
        };
        require(attention.shapes_agree(), UNKNOWN_SHAPES)?;
        let divides = |array: &Array| attention.heads().is_multiple_of(array.shape[1]);
        require(
            [attention.k, attention.v].iter().all(divides),
            "the heads of k and v must divide those of q",
        )?;
        // ggml may pad the mask.
        let (queries, keys) = (attention.queries(), attention.keys());
        attention.mask = attention.mask.map(|mask| mask.slice(2, 0..queries).slice(3, 0..keys));
        Ok(attention)
    }

    fn shapes_agree(&self) -> bool {
        let (items, heads, queries, keys) = (self.items(), self.heads(), self.queries(), self.keys());
        let stored_items = if self.key_rows.is_some() { 1 } else { items };
        self.out.shape == [items, heads, queries, self.v.shape[3] * self.v.dtype.numbers()]
            && [self.k, self.v].iter().all(|array| array.shape[0] == stored_items)
            && self.k.shape[2] == self.v.shape[2]
            && self.mask.is_none_or(|mask| mask.shape[2] >= queries && mask.shape[3] >= keys)
            && self.sinks.is_none_or(|sinks| sinks.shape == [1, 1, 1, heads])
            && self.key_rows.is_none_or(|rows| rows.shape == [1, 1, items, keys] && self.mask.is_some())
    }

    /// It has several items, or masks for several, only where this node has: an older ggml knows of neither.
    pub fn sample(&self) -> Sample {
        let [width, value_width, heads, key_heads, queries, keys] = [64, 32, 6, 3, 3, 40];
        let up_to_two = |count: usize| count.min(2) as i64;
        let items = up_to_two(self.items());
        let (rows, stored_items) = if self.key_rows.is_some() { (2 * keys, 1) } else { (keys, items) };
        let [max_bias, softcap] = [self.max_bias.map_or(0.0, |_| 8.0), self.softcap.map_or(0.0, |_| 1.0)];
        let mask = self
            .mask
            .map(|mask| [keys, queries, up_to_two(mask.shape[1]), up_to_two(mask.shape[0]).min(items)]);
        Sample {
            sizes: [value_width, heads, queries, items],
            parameters: padded(&[
                0.5_f32.to_bits(),
                f32::to_bits(max_bias),
                f32::to_bits(softcap),
                self.precision,
            ]),
            sources: [
                Some(([width, queries, heads, items], AROUND_ZERO)),
                Some(([width, rows, key_heads, stored_items], AROUND_ZERO)),
                Some(([value_width, rows, key_heads, stored_items], AROUND_ZERO)),
                mask.map(|sizes| (sizes, Fill::Mask)),
                Some(([heads, 1, 1, 1], Fill::Between(3.0, 5.0))),
                Some(([keys, items, 1, 1], Fill::Between(0.0, rows as f32 - 0.5))),
            ],
        }
    }

    pub fn items(&self) -> usize {
        self.q.shape[0]
    }

    fn heads(&self) -> usize {
        self.q.shape[1]
    }

    pub fn queries(&self) -> usize {
        self.q.shape[2]
    }

    pub fn keys(&self) -> usize {
        self.key_rows.map_or(self.k.shape[2], |rows| rows.shape[3])
    }

    /// The factor on a head's mask. ALiBi's are a geometric series over a power of two of the heads, and the others fall
    /// between its terms (Press et al., 2022).
    fn slope(&self, head: usize) -> f32 {
        let series = 1 << self.heads().ilog2();
        let step = if head < series { head as f32 + 1.0 } else { (head - series) as f32 + 0.5 };
        self.max_bias.map_or(1.0, |most| (-most * step / series as f32).exp2())
    }
}
