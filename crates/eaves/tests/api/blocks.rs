//! Keys and values in ggml's block formats.

use eaves::{
    Compute, DType, Element, ErrorKind, Gradients, KvCache, Options, Q4_0, Q8_0, Saved, View, ViewMut,
};
use proptest::prelude::*;

use crate::case::{Case, label};
use crate::guarded::Guarded;
use crate::reference;
use crate::strategy::{self, cases, for_all};
use crate::tensor::{Layout, Random, Tensor};

trait Block: Element + Default {
    /// Any bytes.
    fn random(random: &mut Random) -> Self;
    fn set_scale(&mut self, scale: f64);
    /// By the format's definition.
    fn values(&self) -> Vec<f64>;
}

fn scale(bytes: [u8; 2]) -> f64 {
    eaves::f16::from_le_bytes(bytes).to_f64()
}

impl Block for Q8_0 {
    fn random(random: &mut Random) -> Self {
        Self { scale: [0xff; 2], codes: std::array::from_fn(|_| random.below(256) as i8) }
    }

    fn set_scale(&mut self, scale: f64) {
        self.scale = eaves::f16::from_f64(scale / 128.0).to_le_bytes();
    }

    fn values(&self) -> Vec<f64> {
        self.codes.iter().map(|&code| scale(self.scale) * f64::from(code)).collect()
    }
}

impl Block for Q4_0 {
    fn random(random: &mut Random) -> Self {
        Self { scale: [0x00, 0x7c], codes: std::array::from_fn(|_| random.below(256) as u8) }
    }

    fn set_scale(&mut self, scale: f64) {
        self.scale = eaves::f16::from_f64(scale / 8.0).to_le_bytes();
    }

    fn values(&self) -> Vec<f64> {
        let halves = [0, 4].into_iter().flat_map(|shift| self.codes.map(|pair| pair >> shift & 15));
        halves.map(|code| scale(self.scale) * (f64::from(code) - 8.0)).collect()
    }
}

/// Random blocks in place of an array of numbers.
struct Blocks<B: Copy> {
    data: Guarded<B>,
    shape: [usize; 4],
    strides: [isize; 4],
}

impl<B: Block> Blocks<B> {
    /// Also writes their values into `like`. The rows that are not `seen` get scales that are not finite.
    fn new(like: &mut Tensor, layout: Layout, seen: &[bool], random: &mut Random) -> Self {
        let [batch, heads, keys, width] = like.shape[..].try_into().unwrap();
        let shape = [batch, heads, keys, width / 32];
        let (mut strides, mut len) = ([0; 4], 1);
        let order = match layout {
            Layout::HeadsInside => [3, 1, 2, 0],
            Layout::Transposed => [2, 3, 1, 0],
            _ => [3, 2, 1, 0],
        };
        for axis in order {
            (strides[axis], len) = (len as isize, len * shape[axis]);
        }
        let (mut data, mut values) = (vec![B::default(); len], Vec::new());
        for index in 0..len {
            let (row, mut block) = (index / shape[3], B::random(random));
            if seen[row] {
                block.set_scale(random.between(-1.5, 1.5));
            }
            let place = [row / keys / heads, row / keys % heads, row % keys, index % shape[3]];
            data[place.iter().zip(strides).map(|(at, stride)| at * stride as usize).sum::<usize>()] = block;
            values.extend(block.values());
        }
        *like = Tensor::dense(DType::F32, &like.shape, &values);
        Self { data: data.into_iter().collect(), shape, strides }
    }

    fn view(&self) -> View<'_> {
        View::strided(&self.data, 0, &self.shape, &self.strides).unwrap()
    }
}

/// Each mix of formats gives the result of the dequantised arrays, in f32 to the bit, whatever hidden blocks hold.
pub fn check_blocks(mut case: Case) {
    let (n, random) = (&mut case.sizes, &mut Random(case.seed));
    [n.width, n.value_width] = [n.width, n.value_width].map(|width| 32 * (1 + width % 5));
    case.types.kv = DType::F32;
    case.types.q = if case.types.q == DType::F64 { DType::F32 } else { case.types.q };
    let (mut inputs, layout) = (case.inputs(), case.layouts[1]);
    let seen = reference::attention(&inputs, None).seen;
    let (k8, k4, v8, v4);
    let k = match random.below(3) {
        0 => Some({
            k8 = Blocks::<Q8_0>::new(&mut inputs.k, layout, &seen, random);
            k8.view()
        }),
        1 => Some({
            k4 = Blocks::<Q4_0>::new(&mut inputs.k, layout, &seen, random);
            k4.view()
        }),
        _ => None,
    };
    let v = match random.below(if k.is_some() { 3 } else { 2 }) {
        0 => Some({
            v8 = Blocks::<Q8_0>::new(&mut inputs.v, layout, &seen, random);
            v8.view()
        }),
        1 => Some({
            v4 = Blocks::<Q4_0>::new(&mut inputs.v, layout, &seen, random);
            v4.view()
        }),
        _ => None,
    };
    let (q, k, v) =
        (inputs.q.view(), k.unwrap_or_else(|| inputs.k.view()), v.unwrap_or_else(|| inputs.v.view()));
    let expected = reference::attention(&inputs, None);
    for path in case.paths() {
        let mut answer = case.empty_outputs();
        let plan = inputs.with_options(&path, |o| eaves::explain(&q, &k, &v, case.types.out, &o)).unwrap();
        inputs.with_options(&path, |o| eaves::attention(&q, &k, &v, answer.outputs(), &o)).unwrap();
        answer.assert_matches(&expected, &plan);
        if plan.compute == "f32" && inputs.plan(&path).compute == "f32" {
            assert!(answer.out.bits() == inputs.run(&path).out.bits(), "{}", label(&plan));
        }
    }
}

#[test]
fn blocks_give_the_bits_of_their_values() {
    for_all(100, cases(prop_oneof![4 => strategy::tile_edges(), 1 => strategy::chunk_edges()]), check_blocks);
}

/// Attention over `[keys][2]` blocks as both keys and values, of which every third is hidden.
fn attend<B: Block>(blocks: &[B], rows: usize, options: &Options<'_>) -> Vec<f32> {
    let (keys, random) = (blocks.len() / 2, &mut Random(1));
    let q: Vec<_> = (0..rows * 64).map(|_| random.between(-2.0, 2.0) as f32).collect();
    let (shown, mut out): (Vec<_>, _) = ((0..keys).map(|key| key % 3 != 1).collect(), vec![0.0; q.len()]);
    let (kv, mask) = (View::new(blocks, &[keys, 2]).unwrap(), View::new(&shown, &[keys]).unwrap());
    let (q, to) = (View::new(&q, &[rows, 64]).unwrap(), ViewMut::new(&mut out, &[rows, 64]).unwrap());
    eaves::attention(&q, &kv, &kv, to, &options.clone().mask(&mask)).unwrap();
    out
}

fn check_auto<B: Block>() {
    let random = &mut Random(7);
    let mut blocks: Vec<_> = (0..2 * 601).map(|_| B::random(random)).collect();
    for (backend, rows) in eaves::backends().into_iter().flat_map(|b| [1, 4, 7, 40, 70].map(|rows| (b, rows)))
    {
        blocks.iter_mut().for_each(|block| block.set_scale(random.between(-1.5, 1.5)));
        let options = Options::new().backend(backend);
        let (auto, exact) =
            (attend(&blocks, rows, &options), attend(&blocks, rows, &options.clone().compute(Compute::F32)));
        let squares = |all: &mut dyn Iterator<Item = f32>| all.map(|x| x * x).sum::<f32>().sqrt();
        let error =
            squares(&mut auto.iter().zip(&exact).map(|(a, b)| a - b)) / squares(&mut exact.into_iter());
        // Storing normal numbers as q8_0 costs 5e-3.
        assert!(error < 5e-4, "{error} with {rows} rows on {backend}");
        for hidden in [0.0, 5e5, f64::INFINITY, f64::NAN] {
            blocks.chunks_mut(2).skip(1).step_by(3).flatten().for_each(|block| block.set_scale(hidden));
            assert_eq!(attend(&blocks, rows, &options), auto, "{hidden} with {rows} rows on {backend}");
        }
        blocks[1].set_scale(f64::NAN);
        assert!(attend(&blocks, rows, &options).iter().all(|value| value.is_nan()));
    }
}

#[test]
fn auto_adds_far_less_error_than_the_blocks_have_and_hidden_ones_change_no_bit() {
    check_auto::<Q8_0>();
    check_auto::<Q4_0>();
}

fn quantised<B: Block>(numbers: &[f32], backend: eaves::Backend) -> Vec<B> {
    let mut blocks = vec![B::default(); numbers.len() / 32];
    let (from, shape) = (View::new(numbers, &[numbers.len()]).unwrap(), [blocks.len()]);
    eaves::convert(&from, ViewMut::new(&mut blocks, &shape).unwrap(), &Options::new().backend(backend))
        .unwrap();
    blocks
}

#[test]
fn quantising_rounds_as_ggml_does() {
    let mut row = [0_f32; 32];
    for backend in eaves::backends() {
        row[..6].copy_from_slice(&[-127.0, 2.5, -2.5, 0.5_f32.next_down(), 3.49, 126.5]);
        let [block] = quantised::<Q8_0>(&row, backend)[..] else { panic!() };
        assert_eq!((scale(block.scale), &block.codes[..7]), (1.0, &[-127, 3, -3, 0, 3, 127, 0][..]));
        // The first of two equal magnitudes becomes -8, and the other is cut to 7.
        row[..6].copy_from_slice(&[1.0, 16.0, -16.0, -1.0, 3.0, -2.9]);
        let [block] = quantised::<Q4_0>(&row, backend)[..] else { panic!() };
        assert_eq!(
            (scale(block.scale), &block.to_f32()[..7]),
            (-2.0, &[0.0, 16.0, -14.0, -2.0, 2.0, -2.0, 0.0][..])
        );
        assert_eq!(quantised::<Q8_0>(&[0.0; 32], backend), [Q8_0::default()]);
        row[9] = f32::NAN;
        let [q8, q4] =
            [quantised::<Q8_0>(&row, backend)[0].values(), quantised::<Q4_0>(&row, backend)[0].values()];
        assert!(q8.iter().chain(&q4).all(|value| value.is_nan()));
        row[9] = 0.0;
    }
}

#[test]
fn a_cache_quantises_as_it_appends() {
    let (shape, random) = ([1, 2, 150, 64], &mut Random(3));
    let numbers: Vec<f32> = (0..2 * 150 * 64).map(|_| random.between(-2.0, 2.0) as f32).collect();
    let (tokens, q) =
        (View::new(&numbers, &shape).unwrap(), View::new(&numbers[..256], &[1, 4, 1, 64]).unwrap());
    let backend = eaves::default_backend().unwrap();
    let q8: Vec<_> = quantised::<Q8_0>(&numbers, backend).iter().flat_map(Q8_0::to_f32).collect();
    let q4: Vec<_> = quantised::<Q4_0>(&numbers, backend).iter().flat_map(Q4_0::to_f32).collect();
    for (dtype, real) in [(DType::Q8_0, q8), (DType::Q4_0, q4)] {
        let mut cache = KvCache::new(1, 2, 64, 64, dtype).unwrap();
        cache.append(&tokens, &tokens, None).unwrap();
        assert_eq!(cache.bytes(), 2 * 2 * 256 * 2 * dtype.size());
        let (mut k, mut v, mut got, mut want) =
            (numbers.clone(), numbers.clone(), [0_f32; 256], [1_f32; 256]);
        cache.read(ViewMut::new(&mut k, &shape).unwrap(), ViewMut::new(&mut v, &shape).unwrap()).unwrap();
        assert!(k == real && v == real);
        let (real, o) = (View::new(&real, &shape).unwrap(), Options::new().compute(Compute::F32));
        cache.attend(&q, ViewMut::new(&mut got, q.shape()).unwrap(), &o).unwrap();
        eaves::attention(&q, &real, &real, ViewMut::new(&mut want, q.shape()).unwrap(), &o).unwrap();
        assert_eq!(got, want);
    }
}

#[test]
fn what_blocks_cannot_do_is_refused_by_name() {
    let (numbers, blocks, mut target) = ([0_f32; 64], [Q8_0::default(); 2], [Q4_0::default(); 1]);
    let [x, odd, stats] = [64, 48, 2].map(|width| View::new(&numbers[..width], &[1, width]).unwrap());
    let (k, o, double) =
        (View::new(&blocks, &[1, 2]).unwrap(), Options::new(), View::new(&[0_f64; 64], &[1, 64]).unwrap());
    let refusals = [
        (
            eaves::backward(&Saved::new(&x, &x, &k, &x, &stats, &x), Gradients::new(), &o),
            ErrorKind::Type,
            "v is q8_0, which has no gradients",
        ),
        (eaves::output_shape(&k, &k, &k, &o).map(drop), ErrorKind::Type, "q is q8_0"),
        (eaves::output_shape(&double, &double, &k, &o).map(drop), ErrorKind::Type, "v is q8_0, but f64"),
        (eaves::output_shape(&odd, &k, &k, &o).map(drop), ErrorKind::Value, "k has width 64"),
        (eaves::output_shape(&x, &k, &k, &o.clone().bias(&k)).map(drop), ErrorKind::Type, "bias is q8_0"),
        (
            eaves::convert(&odd, ViewMut::new(&mut target, &[1, 1]).unwrap(), &o),
            ErrorKind::Value,
            "multiple of 32",
        ),
        (
            eaves::convert(&x, ViewMut::new(&mut target, &[1, 1]).unwrap(), &o),
            ErrorKind::Value,
            "the same numbers",
        ),
        (KvCache::new(1, 1, 64, 48, DType::Q4_0).map(drop), ErrorKind::Value, "value_dim is 48"),
    ];
    for (outcome, kind, words) in refusals {
        let error = outcome.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
    }
}
