//! Keys and values in ggml's block formats.

use eaves::{Compute, DType, ErrorKind, Gradients, KvCache, Options, Q4_0, Q8_0, Saved, View, ViewMut};
use proptest::prelude::*;

use crate::case::{Case, label};
use crate::formats::{Block, for_each_format, number};
use crate::guarded::Guarded;
use crate::reference;
use crate::strategy::{self, cases, for_all};
use crate::tensor::{Layout, Random, Tensor};

/// Random blocks in place of an array of numbers.
struct Blocks<B: Copy> {
    data: Guarded<B>,
    shape: [usize; 4],
    strides: [isize; 4],
}

trait Viewed {
    fn view(&self) -> View<'_>;
}

impl<B: Block> Blocks<B> {
    /// Also writes their values into `like`. The rows that are not `seen` are not finite.
    fn boxed(like: &mut Tensor, layout: Layout, seen: &[bool], random: &mut Random) -> Box<dyn Viewed> {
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
                block.set_peak(random.between(-1.5, 1.5));
            }
            let place = [row / keys / heads, row / keys % heads, row % keys, index % shape[3]];
            data[place.iter().zip(strides).map(|(at, stride)| at * stride as usize).sum::<usize>()] = block;
            values.extend(block.values());
        }
        *like = Tensor::dense(DType::F32, &like.shape, &values);
        Box::new(Self { data: data.into_iter().collect(), shape, strides })
    }
}

impl<B: Block> Viewed for Blocks<B> {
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
    let makers = for_each_format!(|B| Blocks::<B>::boxed as fn(&mut _, _, &_, &mut _) -> Box<dyn Viewed>);
    // At least one of the two is in blocks.
    let k_format = random.below(makers.len() + 2);
    let v_format = random.below(makers.len() + if k_format < makers.len() { 2 } else { 0 });
    let k = makers.get(k_format).map(|make| make(&mut inputs.k, layout, &seen[..], random));
    let v = makers.get(v_format).map(|make| make(&mut inputs.v, layout, &seen[..], random));
    let k = k.as_ref().map_or_else(|| inputs.k.view(), |blocks| blocks.view());
    let (q, v) = (inputs.q.view(), v.as_ref().map_or_else(|| inputs.v.view(), |blocks| blocks.view()));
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
    for_all(200, cases(prop_oneof![4 => strategy::tile_edges(), 1 => strategy::chunk_edges()]), check_blocks);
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
        blocks.iter_mut().for_each(|block| block.set_peak(random.between(-1.5, 1.5)));
        let options = Options::new().backend(backend);
        let (auto, exact) =
            (attend(&blocks, rows, &options), attend(&blocks, rows, &options.clone().compute(Compute::F32)));
        let squares = |all: &mut dyn Iterator<Item = f32>| all.map(|x| x * x).sum::<f32>().sqrt();
        let error =
            squares(&mut auto.iter().zip(&exact).map(|(a, b)| a - b)) / squares(&mut exact.into_iter());
        // Storing normal numbers as q8_0 costs 5e-3.
        assert!(error < 5e-4, "{error} with {rows} rows of {} on {backend}", B::DTYPE);
        for hidden in [0.0, 5e5, f64::INFINITY, f64::NAN] {
            blocks.chunks_mut(2).skip(1).step_by(3).flatten().for_each(|block| block.set_peak(hidden));
            assert_eq!(attend(&blocks, rows, &options), auto, "{hidden} with {rows} rows on {backend}");
        }
        blocks[1].set_peak(f64::NAN);
        assert!(attend(&blocks, rows, &options).iter().all(|value| value.is_nan()));
    }
}

#[test]
fn each_kernel_of_integers_takes_blocks_at_any_count_of_rows() {
    let random = &mut Random(4);
    let mut blocks = Vec::from_iter((0..2 * 140).map(|_| Q4_0::random(random)));
    blocks.iter_mut().for_each(|block| block.set_peak(random.between(-1.5, 1.5)));
    for kernel in eaves::available_kernels().into_iter().filter(|kernel| kernel.name().ends_with("int16")) {
        for rows in [1, 5, 131] {
            let (zeros, forced) = (vec![0_f32; rows * 64], Options::new().kernel(kernel));
            let (q, kv) = (View::new(&zeros, &[rows, 64]).unwrap(), View::new(&blocks, &[140, 2]).unwrap());
            assert_eq!(eaves::explain(&q, &kv, &kv, DType::F32, &forced).unwrap().kernel_name, kernel.name());
            let exact = attend(&blocks, rows, &forced.clone().compute(Compute::F32));
            let errors = attend(&blocks, rows, &forced).into_iter().zip(exact).map(|(a, b)| (a - b).abs());
            assert!(
                (1e-7..5e-4).contains(&errors.fold(0.0, |worst, error| if error <= worst {
                    worst
                } else {
                    error
                })),
                "{kernel}"
            );
        }
    }
}

/// What is left is the error of the int16 weights and values.
#[test]
fn each_kernel_of_bytes_rounds_queries_as_q8_0_does() {
    let mut inputs = Case::plain([1, 2, 1, 21, 70, 96, 32]).inputs();
    let outliers = Vec::from_iter(
        inputs.q.values().iter().enumerate().map(|(at, x)| x * if at % 96 == 5 { 9.0 } else { 1.0 }),
    );
    let q = Tensor::dense(DType::F32, &inputs.q.shape, &outliers);
    let rounded = q
        .values()
        .chunks(32)
        .flat_map(|block| {
            let step = block.iter().fold(0.0, |peak, x| x.abs().max(peak)) / 127.0;
            Vec::from_iter(block.iter().map(|x| (x / step).round() * step))
        })
        .collect::<Vec<_>>();
    inputs.q = Tensor::dense(DType::F32, &q.shape, &rounded);
    for_each_format!(|B| {
        let k = Blocks::<B>::boxed(&mut inputs.k, Layout::RowMajor, &[true; 70], &mut Random(2));
        let (expected, v) = (reference::attention(&inputs, None), inputs.v.view());
        for kernel in eaves::available_kernels().into_iter().filter(|kernel| kernel.name().ends_with("int8"))
        {
            let (forced, mut answer) = (Options::new().kernel(kernel), inputs.case.empty_outputs());
            let plan = eaves::explain(&q.view(), &k.view(), &v, DType::F32, &forced).unwrap();
            let products = Vec::from_iter(
                plan.steps.iter().filter(|step| step.result == "int32").map(|step| &step.operands),
            );
            assert!(plan.kernel_name == kernel.name() && products == ["int8 x int8", "int16 x int16"]);
            eaves::attention(&q.view(), &k.view(), &v, answer.outputs(), &forced).unwrap();
            answer.lse.assert_close(kernel.name(), &expected.lse, |_| 5e-6);
            answer.out.assert_close(kernel.name(), &expected.out, |_| 2e-4);
        }
    });
}

#[test]
fn blocks_give_the_same_bits_on_any_count_of_threads() {
    let random = &mut Random(6);
    let mut blocks = Vec::from_iter((0..2 * 700).map(|_| Q8_0::random(random)));
    blocks.iter_mut().for_each(|block| block.set_peak(random.between(-1.5, 1.5)));
    let on = |threads| attend(&blocks, 200, &Options::new().window(Some(333), Some(0)).threads(threads));
    assert!([2, 3, 7].map(on).iter().all(|out| *out == on(1)));
}

#[test]
fn auto_adds_far_less_error_than_the_blocks_have_and_hidden_ones_change_no_bit() {
    for_each_format!(|B| check_auto::<B>());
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
        assert_eq!((number(block.scale), &block.codes[..7]), (1.0, &[-127, 3, -3, 0, 3, 127, 0][..]));
        // The first of two equal magnitudes becomes -8, and the other is cut to 7.
        row[..6].copy_from_slice(&[1.0, 16.0, -16.0, -1.0, 3.0, -2.9]);
        let [block] = quantised::<Q4_0>(&row, backend)[..] else { panic!() };
        assert_eq!(
            (number(block.scale), &block.to_f32()[..7]),
            (-2.0, &[0.0, 16.0, -14.0, -2.0, 2.0, -2.0, 0.0][..])
        );
        assert_eq!(quantised::<Q8_0>(&[0.0; 32], backend), [Q8_0::default()]);
        for odd in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            row[9] = odd;
            let values = for_each_format!(|B| quantised::<B>(&row, backend)[0].values()).concat();
            assert!(values.iter().all(|value| value.is_nan() || odd.is_infinite() && value.is_infinite()));
        }
        row[9] = 0.0;
    }
}

/// The Python tests compare the bytes with those of the `gguf` package and of ggml.
#[test]
fn each_back_end_quantises_alike_and_within_a_step() {
    let random = &mut Random(5);
    let numbers: [f32; 32] = std::array::from_fn(|_| random.between(-1.0, 1.0) as f32);
    let errors = for_each_format!(|B| {
        let block = B::from_f32(&numbers);
        assert!(eaves::backends().into_iter().all(|backend| quantised::<B>(&numbers, backend) == [block]));
        assert_eq!(block.to_f32().map(f64::from)[..], block.values());
        block.to_f32().iter().zip(numbers).map(|(got, want)| (got - want).abs()).fold(0.0, f32::max)
    });
    let steps = [1.0 / 127.0, 1.0 / 8.0, 2.0 / 15.0, 1.0 / 16.0, 2.0 / 31.0, 24.0 / 127.0];
    assert!(errors.iter().zip(steps).all(|(&error, step)| error <= step), "{errors:?}");
}

#[test]
fn a_number_is_refused_before_its_block_could_overflow() {
    let random = &mut Random(9);
    for_each_format!(|B| {
        let (mut peak, mut accepted) = (6e4, 0);
        loop {
            // Numbers near the peak, of the other sign, raise a fitted scale the most.
            let mut numbers = [-peak * random.between(0.7, 1.0) as f32; 32];
            (numbers[0], accepted) = (peak, accepted + 1);
            let (from, mut block) = (View::new(&numbers, &[32]).unwrap(), [B::default()]);
            if eaves::convert(&from, ViewMut::new(&mut block, &[1]).unwrap(), &Options::new()).is_err() {
                break assert!(accepted > 1 && block == [B::default()]);
            }
            assert!(block[0].to_f32().iter().all(|value| value.is_finite()), "{peak}");
            peak *= 1.003;
        }
    });
}

#[test]
fn a_cache_quantises_as_it_appends() {
    let (shape, random) = ([1, 2, 150, 64], &mut Random(3));
    let numbers: Vec<f32> = (0..2 * 150 * 64).map(|_| random.between(-2.0, 2.0) as f32).collect();
    let (tokens, q) =
        (View::new(&numbers, &shape).unwrap(), View::new(&numbers[..256], &[1, 4, 1, 64]).unwrap());
    let backend = eaves::default_backend().unwrap();
    let reals =
        for_each_format!(|B| Vec::from_iter(quantised::<B>(&numbers, backend).iter().flat_map(B::to_f32)));
    for (&dtype, real) in DType::BLOCKS.iter().zip(reals) {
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
