//! A described call, its random data, and the running of it.

use eaves::{DType, Options, Outputs, Plan, View};

use crate::reference::{self, Expected};
use crate::strategy::from_environment;
use crate::tensor::{Layout, Random, Tensor};

#[derive(Clone, Copy, Debug, Default)]
pub struct Sizes {
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
    pub value_width: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Types {
    pub q: DType,
    pub kv: DType,
    pub out: DType,
}

impl Types {
    pub fn all(dtype: DType) -> Self {
        Self { q: dtype, kv: dtype, out: dtype }
    }

    /// That of lse, stats and anything else that must not be rounded further.
    pub fn wide(self) -> DType {
        if self.q == DType::F64 { DType::F64 } else { DType::F32 }
    }
}

impl Default for Types {
    fn default() -> Self {
        Self::all(DType::F32)
    }
}

/// A mask or bias: which of `[B, H, L, S]` it spans, and for how many keys in a row it hides or shows.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub spans: [bool; 4],
    pub run: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Variant {
    pub mask: Option<Pattern>,
    pub bias: Option<(Pattern, DType)>,
    pub causal: bool,
    pub window: (Option<usize>, Option<usize>),
    pub kv_lens: bool,
    pub q_offset: bool,
    pub scale: Option<f64>,
    pub softcap: Option<f64>,
    pub alibi: bool,
    pub sinks: bool,
    pub kv_scales: bool,
    pub dropout: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Case {
    pub sizes: Sizes,
    pub types: Types,
    /// Of q and its like, of k and v, and of the rest.
    pub layouts: [Layout; 3],
    pub variant: Variant,
    pub seed: u64,
}

pub const DROPOUT: f64 = 0.25;

#[derive(Clone)]
pub struct Inputs {
    pub case: Case,
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub mask: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub kv_lens: Option<Vec<i64>>,
    pub q_offset: Option<Vec<i64>>,
    pub alibi_slopes: Option<Vec<f64>>,
    pub sinks: Option<Vec<f64>>,
    pub k_scale: Option<Vec<f64>>,
    pub v_scale: Option<Vec<f64>>,
}

impl Case {
    /// `[batch, heads, kv_heads, queries, keys, width, value_width]`, in f32 and without options.
    pub fn plain([batch, heads, kv_heads, queries, keys, width, value_width]: [usize; 7]) -> Self {
        Self { sizes: Sizes { batch, heads, kv_heads, queries, keys, width, value_width }, ..Self::default() }
    }

    pub fn inputs(&self) -> Inputs {
        let Self { sizes: n, types, layouts, ref variant, seed } = *self;
        let random = &mut Random(seed);
        let mut reals = |wanted: bool, count, low, high| {
            wanted.then(|| (0..count).map(|_| random.between(low, high)).collect())
        };
        let alibi_slopes = reals(variant.alibi, n.heads, 0.0, 0.1);
        let sinks = reals(variant.sinks, n.heads, -2.0, 5.0);
        let [k_scale, v_scale] = [n.kv_heads, 1].map(|count| reals(variant.kv_scales, count, 0.5, 1.5));
        let mut per_item = |wanted: bool, least: i64, count| {
            wanted.then(|| (0..n.batch).map(|_| least + random.below(count) as i64).collect())
        };
        let kv_lens = per_item(variant.kv_lens, 0, n.keys + 1);
        let q_offset = per_item(variant.q_offset, -3, n.keys + 6);
        let mut patterned = |pattern: Pattern, dtype, hidden| {
            let whole = [n.batch, n.heads, n.queries, n.keys];
            let shape: [_; 4] = std::array::from_fn(|axis| if pattern.spans[axis] { whole[axis] } else { 1 });
            let salt = random.below(1 << 30);
            Tensor::from_fn(dtype, &shape, layouts[2], |at| {
                let block = at / shape[3] / pattern.run * 4099 + at % shape[3] / pattern.run;
                if Random((salt + block) as u64).below(3) == 0 { hidden } else { random.between(0.1, 3.0) }
            })
        };
        Inputs {
            mask: variant.mask.map(|pattern| patterned(pattern, DType::Bool, 0.0)),
            bias: variant.bias.map(|(pattern, dtype)| patterned(pattern, dtype, f64::NEG_INFINITY)),
            q: Tensor::random(types.q, &[n.batch, n.heads, n.queries, n.width], layouts[0], random),
            k: Tensor::random(types.kv, &[n.batch, n.kv_heads, n.keys, n.width], layouts[1], random),
            v: Tensor::random(types.kv, &[n.batch, n.kv_heads, n.keys, n.value_width], layouts[1], random),
            case: self.clone(),
            kv_lens,
            q_offset,
            alibi_slopes,
            sinks,
            k_scale,
            v_scale,
        }
    }

    /// Options that force each kernel of this CPU, or for f64 each back end. The software models are slow, so they get one
    /// case in four, or in `EAVES_TEST_MODELS`; with 0, none.
    pub fn paths(&self) -> Vec<Options<'static>> {
        let on = |backend| Options::new().backend(backend);
        let has_models = self.seed.checked_rem(from_environment("EAVES_TEST_MODELS").unwrap_or(4)) == Some(0);
        let kernels = eaves::available_kernels().into_iter();
        let forced = kernels
            .filter(|kernel| has_models || !kernel.name().starts_with("model-"))
            .map(|kernel| Options::new().kernel(kernel));
        match self.types.q {
            DType::F64 => eaves::backends().into_iter().map(on).collect(),
            // Here the planner has a choice of its own to make.
            DType::BF16 | DType::F16 => forced.chain([Options::new()]).collect(),
            _ => forced.collect(),
        }
    }

    pub fn empty_outputs(&self) -> Answer {
        let Self { sizes: n, types, layouts, .. } = *self;
        Answer {
            out: Tensor::nan(types.out, &[n.batch, n.heads, n.queries, n.value_width], layouts[0]),
            lse: Tensor::nan(types.wide(), &[n.batch, n.heads, n.queries], layouts[2]),
            stats: Tensor::nan(types.wide(), &[n.batch, n.heads, n.queries, 2], layouts[2]),
        }
    }
}

pub struct Answer {
    pub out: Tensor,
    pub lse: Tensor,
    pub stats: Tensor,
}

impl Answer {
    pub fn outputs(&mut self) -> Outputs<'_> {
        Outputs::new(self.out.view_mut()).lse(self.lse.view_mut()).stats(self.stats.view_mut())
    }

    #[track_caller]
    pub fn assert_matches(&self, expected: &Expected, plan: &Plan) {
        let tolerance = |row: usize| tolerance(plan, expected.lse[row]);
        let (what, width) = (label(plan), *self.out.shape.last().unwrap());
        self.lse.assert_close(&format!("lse of {what}"), &expected.lse, tolerance);
        self.out.assert_close(&format!("out of {what}"), &expected.out, |at| tolerance(at / width));
    }
}

pub fn label(plan: &Plan) -> String {
    format!("{} {}", plan.kernel_name, plan.kernel)
}

/// For values of about one. Rounding a logit costs more the larger it is.
pub fn tolerance(plan: &Plan, logit: f64) -> f64 {
    let logit = if logit.is_finite() { logit.abs() } else { 0.0 };
    let softmax = 4e-6 + 4e-7 * logit;
    match plan.compute {
        "f64" => softmax * 1e-8,
        "f32" | "bf16x3" => softmax,
        "bf16x2" => softmax + 6e-5,
        "int16" => softmax + 2e-3,
        "f16" => softmax + 4e-3,
        "bf16" | "int8" => softmax + 3e-2,
        other => panic!("no tolerance for {other}"),
    }
}

pub fn set<'a, T>(
    options: Options<'a>,
    value: Option<T>,
    method: fn(Options<'a>, T) -> Options<'a>,
) -> Options<'a> {
    value.into_iter().fold(options, method)
}

impl Inputs {
    /// Calls `body` with this case's options added to `path`.
    pub fn with_options<T>(&self, path: &Options<'_>, body: impl FnOnce(Options<'_>) -> T) -> T {
        let variant = &self.case.variant;
        let [mask, bias]: [Option<View<'_>>; 2] =
            [&self.mask, &self.bias].map(|t| t.as_ref().map(Tensor::view));
        let mut o = path.clone().causal(variant.causal).window(variant.window.0, variant.window.1);
        o = set(set(o, mask.as_ref(), Options::mask), bias.as_ref(), Options::bias);
        o = set(
            set(o, self.kv_lens.as_deref(), Options::kv_lens),
            self.q_offset.as_deref(),
            Options::q_offset,
        );
        o = set(set(o, variant.scale, Options::scale), variant.softcap, Options::softcap);
        o = set(o, self.alibi_slopes.as_deref(), Options::alibi_slopes);
        o = set(o, self.sinks.as_deref(), Options::sinks);
        o = set(set(o, self.k_scale.as_deref(), Options::k_scale), self.v_scale.as_deref(), Options::v_scale);
        body(if variant.dropout { o.dropout(DROPOUT, self.case.seed) } else { o })
    }

    pub fn plan(&self, path: &Options<'_>) -> Plan {
        let (q, k, v) = (self.q.view(), self.k.view(), self.v.view());
        self.with_options(path, |o| eaves::explain(&q, &k, &v, self.case.types.out, &o)).unwrap()
    }

    pub fn run(&self, path: &Options<'_>) -> Answer {
        let (q, k, v, mut answer) = (self.q.view(), self.k.view(), self.v.view(), self.case.empty_outputs());
        self.with_options(path, |o| eaves::attention(&q, &k, &v, answer.outputs(), &o)).unwrap();
        answer
    }

    /// Each weight's dropout factor, `[B, H, L, S]`, read off a call whose output is its weights.
    pub fn dropout_factors(&self, path: &Options<'_>) -> Vec<f64> {
        let Case { sizes: n, seed, .. } = self.case;
        let variant = Variant { dropout: true, scale: Some(0.0), ..Variant::default() };
        let sizes = Sizes { width: 1, value_width: n.keys, ..n };
        let mut probe = Case { sizes, variant, seed, ..Case::default() }.inputs();
        let identity = |at| f64::from(at / n.keys % n.keys == at % n.keys);
        probe.v = Tensor::from_fn(DType::F32, &probe.v.shape, Layout::RowMajor, identity);
        probe
            .run(path)
            .out
            .values()
            .into_iter()
            .map(|weight| f64::from(weight != 0.0) / (1.0 - DROPOUT))
            .collect()
    }

    /// Fills the chosen rows of k and v, counted over `[B, Hkv, S]`, with the two values.
    pub fn overwrite_keys(&mut self, values: [f64; 2], chosen: impl Fn(usize) -> bool) {
        for (tensor, value) in [&mut self.k, &mut self.v].into_iter().zip(values) {
            let (old, width) = (tensor.values(), tensor.shape[3]);
            let new = |at| if chosen(at / width) { value } else { old[at] };
            *tensor = Tensor::from_fn(tensor.dtype, &tensor.shape, self.case.layouts[1], new);
        }
    }

    /// Compares every path with the reference, with NaN and infinity in each key that no query sees.
    pub fn check_forward(mut self) {
        let expected = reference::attention(&self, None);
        self.overwrite_keys([f64::NAN, f64::INFINITY], |key| !expected.seen[key]);
        for path in self.case.paths() {
            self.run(&path).assert_matches(&expected, &self.plan(&path));
        }
    }
}
