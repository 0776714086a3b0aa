//! Block masks and a caller's own functions, against the dense masks and biases that say the same.

use eaves::{
    BlockState, DType, ErrorKind, Gradients, Options, Outputs, Saved, ScoreFunction, SparseSum, TileIndices,
};
use proptest::prelude::*;

use crate::backward::upstream;
use crate::case::{Case, Inputs};
use crate::reference;
use crate::strategy::{self, for_all};
use crate::tensor::{Layout, Random, Tensor};

fn shows(item: usize, head: usize, query: usize, key: usize) -> bool {
    !(item + 2 * head + query + key / 5).is_multiple_of(3) && key <= 2 * query + 40
}

/// The value at each index of a dense `[B, H, L, S]` array.
fn each_score(dtype: DType, shape: [usize; 4], value: impl Fn(usize, usize, usize, usize) -> f64) -> Tensor {
    let [_, heads, queries, keys] = shape;
    Tensor::from_fn(dtype, &shape, Layout::RowMajor, |at| {
        value(at / keys / queries / heads, at / keys / queries % heads, at / keys % queries, at % keys)
    })
}

fn score_shape(case: &Case) -> [usize; 4] {
    [case.sizes.batch, case.sizes.heads, case.sizes.queries, case.sizes.keys]
}

/// Out, and the gradients of q, k, v and of this many parameters.
fn train(inputs: &Inputs, options: &Options<'_>, parameters: usize) -> eaves::Result<[Tensor; 5]> {
    let (mut answer, mut sums) = (inputs.case.empty_outputs(), vec![f64::NAN; parameters]);
    let [q, k, v] = [&inputs.q, &inputs.k, &inputs.v].map(Tensor::view);
    eaves::attention(
        &q,
        &k,
        &v,
        Outputs::new(answer.out.view_mut()).stats(answer.stats.view_mut()),
        options,
    )?;
    let [mut d_q, mut d_k, mut d_v] =
        [&inputs.q, &inputs.k, &inputs.v].map(|like| Tensor::nan(like.dtype, &like.shape, Layout::RowMajor));
    let wanted = Gradients::new().q(d_q.view_mut()).k(d_k.view_mut()).v(d_v.view_mut());
    let wanted = if parameters > 0 { wanted.parameters(&mut sums) } else { wanted };
    let ([d_out, _], out, stats) = (upstream(&inputs.case), answer.out.view(), answer.stats.view());
    eaves::backward(&Saved::new(&q, &k, &v, &out, &stats, &d_out.view()), wanted, options)?;
    Ok([answer.out.clone(), d_q, d_k, d_v, Tensor::dense(DType::F64, &[parameters], &sums)])
}

/// Judges all but the parameters' gradient, and returns that of the bias with the size of its terms.
fn assert_like_reference(results: &[Tensor; 5], dense: &Inputs) -> [Vec<f64>; 2] {
    let d_lse = vec![0.0; score_shape(&dense.case)[..3].iter().product()];
    let want = reference::attention(dense, Some((&upstream(&dense.case)[0].values(), &d_lse)));
    results[0].assert_close("out", &want.out, |_| 1e-5);
    // By the size of their terms, since over a single key those cancel to zero.
    for ((got, want), sizes) in
        results[1..].iter().zip([&want.d_q, &want.d_k, &want.d_v]).zip(&want.term_sizes)
    {
        got.assert_rms_close("a gradient", want, sizes, 2e-6);
    }
    [want.d_bias, want.term_sizes[3].clone()]
}

#[test]
fn a_block_mask_of_any_size_means_its_dense_mask() {
    let edge = || prop_oneof![1..20_usize, Just(64), Just(128), 100..400_usize, Just(usize::MAX)];
    for_all(60, (strategy::tile_edges(), [edge(), edge()], any::<[bool; 3]>()), |(sizes, size, flags)| {
        let ([by_head, is_bool, causal], mut case) = (flags, Case { sizes, ..Case::plain([1; 7]) });
        case.variant.causal = causal;
        let ([batch, heads, queries, keys], random) = (score_shape(&case), &mut Random(sizes.keys as u64));
        let shape =
            [batch, if by_head { heads } else { 1 }, queries.div_ceil(size[0]), keys.div_ceil(size[1])];
        let states: Vec<_> =
            (0..shape.iter().product()).map(|_| random.below(3 - usize::from(is_bool)) as f64).collect();
        let mask = each_score(DType::Bool, score_shape(&case), |item, head, query, key| {
            let state = states[((item * shape[1] + head % shape[1]) * shape[2] + query / size[0]) * shape[3]
                + key / size[1]];
            f64::from(state == 1.0 || state == 2.0 && shows(item, head, query, key))
        });
        let inputs = Inputs { mask: Some(mask), ..case.inputs() };
        let seen = reference::attention(&inputs, None).seen;
        let mut hostile = inputs.clone();
        hostile.overwrite_keys([f64::NAN, f64::INFINITY], |key| !seen[key]);
        let states =
            Tensor::new(if is_bool { DType::Bool } else { DType::I32 }, &shape, Layout::Transposed, &states);
        let states = states.view();
        for backend in eaves::backends() {
            let options = Options::new().backend(backend).causal(causal).block_mask(&states, size);
            assert_like_reference(&train(&hostile, &options.mask_function(&shows), 0).unwrap(), &inputs);
        }
    });
}

/// Adds a learned number for each head and each distance, of which there are seven.
struct Relative(Vec<f32>);

impl Relative {
    fn index(head: usize, query: usize, key: usize) -> usize {
        7 * head + query.abs_diff(key) % 7
    }
}

impl ScoreFunction<f32> for Relative {
    fn apply(&self, tile: &TileIndices<'_>, scores: &mut [f32]) {
        tile.places()
            .for_each(|(at, (head, query, key))| scores[at] += self.0[Self::index(head, query, key)]);
    }

    fn differentiate(&self, tile: &TileIndices<'_>, _: &[f32], gradient: &mut [f32], sums: &mut SparseSum) {
        tile.places().for_each(|(at, (head, query, key))| {
            sums.add(Self::index(head, query, key), gradient[at].into())
        });
    }
}

#[test]
fn a_score_function_has_the_gradients_of_its_bias_on_any_threads() {
    for_all(30, prop_oneof![strategy::tile_edges(), strategy::many_queries()], |sizes| {
        let case = Case { sizes, ..Case::plain([1; 7]) };
        let table = Relative((0..7 * sizes.heads).map(|index| (index % 5) as f32 / 4.0).collect());
        let index = each_score(DType::F64, score_shape(&case), |_, head, query, key| {
            Relative::index(head, query, key) as f64
        });
        let index: Vec<_> = index.values().into_iter().map(|index| index as usize).collect();
        let bias = Tensor::from_fn(DType::F32, &score_shape(&case), Layout::RowMajor, |at| {
            table.0[index[at]].into()
        });
        let inputs = Inputs { bias: Some(bias), ..case.inputs() };
        for backend in eaves::backends() {
            let options = Options::new().backend(backend).score_function(&table);
            let [alone, shared] = [1, 3]
                .map(|threads| train(&inputs, &options.clone().threads(threads), table.0.len()).unwrap());
            assert!(alone.iter().zip(&shared).all(|(a, b)| a.bits() == b.bits()));
            let [want, sizes] = assert_like_reference(&alone, &inputs).map(|terms| {
                let mut sums = vec![0.0; table.0.len()];
                index.iter().zip(terms).for_each(|(&index, term)| sums[index] += term);
                sums
            });
            alone[4].assert_rms_close("the parameters", &want, &sizes, 2e-6);
        }
    });
}

#[test]
fn misuse_is_named() {
    let inputs = Case::plain([1, 1, 1, 4, 6, 2, 2]).inputs();
    let states = |dtype, columns, state| Tensor::full(dtype, &[2, columns], state);
    let arrays = [
        states(DType::I32, 3, f64::from(BlockState::Partial as i32)),
        states(DType::I32, 3, 3.0),
        states(DType::I32, 2, 1.0),
        states(DType::F32, 3, 1.0),
        Tensor::full(DType::Bool, &[6], 1.0),
    ];
    let ([partial, three, short, floats, mask], table) =
        (arrays.each_ref().map(Tensor::view), Relative(vec![0.0; 7]));
    let blocks = |states| Options::new().block_mask(states, [2, 2]);
    for (options, kind, words) in [
        (blocks(&partial), ErrorKind::Value, "needs a mask_function"),
        (blocks(&three), ErrorKind::Value, "holds 3"),
        (blocks(&short), ErrorKind::Value, "does not broadcast"),
        (blocks(&floats), ErrorKind::Type, "bool or i32"),
        (blocks(&partial).mask(&mask), ErrorKind::Value, "together"),
        (Options::new().block_mask(&partial, [0, 2]), ErrorKind::Value, "needs a query and a key"),
        (Options::new().mask_function(&shows), ErrorKind::Value, "needs a block_mask"),
        (Options::new().score_function(&table), ErrorKind::Value, "their gradient has 2"),
    ] {
        let error = train(&inputs, &options, 2).err().expect(words);
        assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
    }
}
