//! `GATED_DELTA_NET`: the linear attention of Qwen3.5 and Kimi Linear.
//!
//! The result holds the outputs, and after them some snapshots of the state, the latest first. ggml stores a state
//! transposed, and gives value head `h` the key head `h % Hk`.

use std::ops::Range;

use eaves::{DType, Executor, Initial, Options};

use super::{
    AROUND_ZERO, Array, Fill, Node, Sample, UNKNOWN_PARAMETER, UNKNOWN_SHAPES, UNKNOWN_SOURCE, padded,
    require,
};

pub struct DeltaRule {
    /// `[B, Hk, L, E]`
    q: Array,
    k: Array,
    /// `[B, H, L, E]`
    v: Array,
    /// `[B, H, L]`, or `[B, H, L, E]`
    g: Array,
    /// `[B, H, L]`
    beta: Array,
    /// `[B, H, E, E]`
    initial: Array,
    /// `[B, H, L, E]`
    out: Array,
    /// `[snapshots * B, H, E, E]`
    states: Array,
    /// The count of snapshots. Where ggml has no such parameter it is 0, and there is one.
    parameter: u32,
    /// Whether the initial state was given as one row for each item, as ggml once had it.
    is_flat: bool,
}

impl DeltaRule {
    pub fn read(node: &Node<'_>) -> Result<Self, String> {
        let [Some(q), Some(k), Some(v), Some(g), Some(beta), Some(initial), None, None, None, None] =
            node.sources
        else {
            return Err(UNKNOWN_SOURCE.into());
        };
        let [parameter] = node.parameters()?;
        require(i32::try_from(parameter).is_ok(), UNKNOWN_PARAMETER)?;
        let by_head = |name, tensor| node.array(name, tensor, DType::F32).map(|array| array.swap(1, 2));
        let (q, k, v) = (by_head("queries", q)?, by_head("keys", k)?, by_head("values", v)?);
        let (g, beta) = (by_head("decays", g)?, by_head("betas", beta)?);
        let (initial, result) =
            (node.array("states", initial, DType::F32)?, node.array("results", node.tensor, DType::F32)?);

        let [items, heads, tokens, width] = v.shape;
        let agreed = || {
            let (state, snapshots) =
                ([items, heads, width, width], items.checked_mul(parameter.max(1) as usize)?);
            let is_flat = initial.shape != state;
            let states = result.reshape(v.elements(), [snapshots, heads, width, width])?;
            let agree = q.shape == [items, q.shape[1], tokens, width]
                && result.shape[..2] == [1, 1]
                && result.shape[3] == heads * width
                && result.elements() == v.elements() + states.elements()
                && (!is_flat || parameter == 0 && initial.shape == [1, items, 1, heads * width * width]);
            agree.then_some(Self {
                q,
                k,
                v,
                g: g.only_axes(0..3).unwrap_or(g),
                beta: beta.only_axes(0..3)?,
                initial: initial.reshape(0, state)?.swap(2, 3),
                out: result.reshape(0, [items, tokens, heads, width])?.swap(1, 2),
                states: states.swap(2, 3),
                parameter,
                is_flat,
            })
        };
        agreed().ok_or_else(|| UNKNOWN_SHAPES.into())
    }

    pub fn tokens(&self) -> usize {
        self.v.shape[2]
    }

    pub fn check(&self) -> eaves::Result<()> {
        let [q, k, v, g, beta] = [self.q, self.k, self.v, self.g, self.beta].map(|array| array.placeholder());
        eaves::DeltaRule::new(&q?, &k?, &v?, &g?, &beta?).shapes().map(drop)
    }

    pub fn sample(&self) -> Sample {
        let [width, heads, tokens, items] = [16, 4, 3, 2];
        let key_heads = if self.q.shape[1] < self.v.shape[1] { 2 } else { heads };
        let (decays, parameter) = (if self.g.shape[3] > 1 { width } else { 1 }, self.parameter.min(3));
        let state =
            if self.is_flat { [width * width * heads, 1, items, 1] } else { [width, width, heads, items] };
        let keys = ([width, key_heads, tokens, items], Fill::Between(-0.5, 0.5));
        let sources = [
            // Long queries, so that the outputs weigh as much as the states.
            (keys.0, Fill::Between(-4.0, 4.0)),
            keys,
            ([width, heads, tokens, items], AROUND_ZERO),
            ([decays, heads, tokens, items], Fill::Between(-1.0, 0.0)),
            ([1, heads, tokens, items], Fill::Between(0.0, 1.0)),
            (state, AROUND_ZERO),
        ];
        Sample {
            sizes: [width * heads, items * (tokens + i64::from(parameter.max(1)) * width), 1, 1],
            parameters: padded(&[parameter]),
            sources: sources.map(Some),
        }
    }

    /// # Safety
    /// ggml must be computing this node.
    pub unsafe fn run(&self, threads: &dyn Executor) -> eaves::Result<()> {
        let ([items, heads, tokens, _], key_heads) = (self.v.shape, self.q.shape[1]);
        let (mut from, mut done) = (self.initial, 0);
        // All tokens up to the oldest snapshot, and then one at a time.
        for snapshot in (0..tokens.min(self.states.shape[0] / items)).rev() {
            let to = self.states.slice(0, snapshot * items..(snapshot + 1) * items);
            for first in (0..heads).step_by(key_heads) {
                // SAFETY: the caller's promise, and each snapshot is written once, before it is read.
                unsafe {
                    self.advance(first..first + key_heads, done..tokens - snapshot, [from, to], threads)
                }?;
            }
            (from, done) = (to, tokens - snapshot);
        }
        Ok(())
    }

    /// Takes one value head of each key head through some tokens.
    ///
    /// # Safety
    /// ggml must be computing this node.
    unsafe fn advance(
        &self,
        heads: Range<usize>,
        tokens: Range<usize>,
        states: [Array; 2],
        threads: &dyn Executor,
    ) -> eaves::Result<()> {
        let [q, k] = [self.q, self.k].map(|array| array.slice(2, tokens.clone()));
        let [v, g, beta, out] = [self.v, self.g, self.beta, self.out]
            .map(|array| array.slice(1, heads.clone()).slice(2, tokens.clone()));
        let [from, to] = states.map(|array| array.slice(1, heads.clone()));
        // SAFETY: the caller's promise. The outputs and the two states do not overlap.
        unsafe {
            let (q, k, v, g, beta, from) =
                (q.view()?, k.view()?, v.view()?, g.view()?, beta.view()?, from.view()?);
            let inputs = eaves::DeltaRule::new(&q, &k, &v, &g, &beta).initial(Initial::From(&from));
            eaves::gated_delta_rule(
                &inputs,
                out.view_mut()?,
                to.view_mut()?,
                &Options::new().executor(threads),
            )
        }
    }
}
