//! Masks that leave a few queries scattered keys, which the forward call lists.

use eaves::{DType, KvCache, Options, Prepared};
use proptest::prelude::*;
use proptest::sample::select;

use crate::backward::{check_gradients, trainable};
use crate::case::{Case, Inputs, Pattern, Sizes};
use crate::reference;
use crate::strategy::{cases, for_all};
use crate::tensor::{Layout, Random, Tensor};
use crate::threads::assert_same_on_any_threads;

fn sizes() -> impl Strategy<Value = Sizes> {
    let heads = select(&[[1, 1], [3, 3], [4, 2], [40, 1]][..]);
    (1..3_usize, heads, select(&[1, 1, 2, 5][..]), 600..3000_usize).prop_map(
        |(batch, [heads, kv_heads], queries, keys)| Sizes {
            batch,
            heads,
            kv_heads,
            queries,
            keys,
            width: 32,
            value_width: 32,
        },
    )
}

/// The case's inputs, with a mask or a bias that shows about one key in `one_in`, and in a second item one in 3.
fn scattered(mut case: Case, spans: [bool; 3], as_bias: bool, one_in: usize) -> Inputs {
    let (n, dtype) = (case.sizes, if as_bias { case.types.wide() } else { DType::Bool });
    let pattern = Pattern { spans: [spans[0], spans[1], spans[2], true], run: 1 };
    if as_bias {
        case.variant.bias = Some((pattern, dtype));
    } else {
        case.variant.mask = Some(pattern);
    }
    let (mut inputs, mut random) = (case.inputs(), Random(case.seed));
    let array = if as_bias { &mut inputs.bias } else { &mut inputs.mask }.as_mut().unwrap();
    let (values, per_item) = (array.values(), array.shape[1] * array.shape[2] * n.keys);
    *array = Tensor::from_fn(dtype, &array.shape, case.layouts[2], |at| {
        match random.below(if at < per_item { one_in } else { 3 }) {
            0 => values[at].max(0.5),
            _ if as_bias => f64::NEG_INFINITY,
            _ => 0.0,
        }
    });
    inputs
}

fn inputs(change: fn(Case) -> Case) -> impl Strategy<Value = (Case, [bool; 3], bool, usize)> {
    (cases(sizes()).prop_map(change), any::<[bool; 3]>(), any::<bool>(), select(&[6, 30, 400][..]))
}

#[test]
fn they_give_the_reference_and_the_same_bits_on_any_threads() {
    for_all(60, inputs(|case| case), |(case, spans, as_bias, one_in)| {
        let inputs = scattered(case, spans, as_bias, one_in);
        assert_same_on_any_threads(&inputs, |path| inputs.run(path).out.bits());
        inputs.check_forward();
    });
}

#[test]
fn backward_fits_their_forward_call() {
    for_all(12, inputs(trainable), |(case, spans, as_bias, one_in)| {
        check_gradients(scattered(case, spans, as_bias, one_in));
    });
}

#[test]
fn their_hidden_keys_get_no_tiles() {
    for sizes in [[1, 4, 2, 1, 20_000, 8, 8], [1, 70, 1, 1, 20_000, 8, 8], [1, 2, 2, 3, 20_000, 8, 8]] {
        for (by_head, as_bias) in [(false, false), (false, true), (sizes[1] < 70, false)] {
            let inputs = scattered(Case::plain(sizes), [false, by_head, true], as_bias, 50);
            let skipped = inputs.plan(&Options::new()).skipped;
            assert!(skipped > 0.9, "{sizes:?}, by head: {by_head}, as a bias: {as_bias}: {skipped}");
            inputs.check_forward();
        }
    }
}

#[test]
fn a_plan_gives_the_bits_of_a_plain_call_whether_or_not_that_lists_its_keys() {
    let inputs = scattered(Case::plain([1, 2, 1, 1, 5000, 8, 8]), [false; 3], false, 20);
    let ([q, k, v], mask) =
        ([&inputs.q, &inputs.k, &inputs.v].map(Tensor::view), inputs.mask.as_ref().unwrap().view());
    let choices = [Options::new().mask(&mask), Options::new().mask(&mask).alibi_slopes(&[1e-3; 2])];
    for (planned, used) in choices.iter().flat_map(|planned| choices.iter().map(move |used| (planned, used)))
    {
        let [mut by_plan, mut plain] = [(); 2].map(|()| inputs.case.empty_outputs());
        Prepared::new(&q, &k, &v, planned).unwrap().attention(&q, &k, &v, by_plan.outputs(), used).unwrap();
        eaves::attention(&q, &k, &v, plain.outputs(), used).unwrap();
        assert!(by_plan.out.bits() == plain.out.bits());
    }
}

#[test]
fn keys_are_listed_from_a_caches_pages_too() {
    let mut case = Case::plain([2, 4, 2, 1, 3000, 32, 32]);
    case.layouts[1] = Layout::HeadsInside;
    let inputs = scattered(case, [true, true, false], false, 40);
    let (mut cache, mut answer) =
        (KvCache::new(2, 2, 32, 32, DType::F32).unwrap(), inputs.case.empty_outputs());
    cache.append_with(&inputs.k.view(), &inputs.v.view(), None, &Options::new().threads(3)).unwrap();
    inputs
        .with_options(&Options::new(), |options| cache.attend(&inputs.q.view(), answer.outputs(), &options))
        .unwrap();
    answer.assert_matches(&reference::attention(&inputs, None), &inputs.plan(&Options::new()));
    assert!(answer.out.bits() == inputs.run(&Options::new()).out.bits());
}

#[test]
fn what_a_mask_holds_past_an_items_length_changes_no_bit() {
    for (one_in, as_bias) in [(8, false), (8, true), (4, false)] {
        let alone = scattered(Case::plain([1, 2, 1, 1, 4000, 8, 8]), [false; 3], as_bias, one_in);
        let longer = |tensor: &Tensor, axis: usize| {
            let (mut shape, values) = (tensor.shape.clone(), tensor.values());
            shape[axis] = 20_000;
            Tensor::from_fn(tensor.dtype, &shape, Layout::RowMajor, |at| {
                values.get(at).copied().unwrap_or(1.0)
            })
        };
        let mut padded = Inputs {
            k: longer(&alone.k, 2),
            v: longer(&alone.v, 2),
            kv_lens: Some(vec![4000]),
            ..alone.clone()
        };
        padded.mask.iter_mut().chain(&mut padded.bias).for_each(|array| *array = longer(array, 3));
        assert!(padded.run(&Options::new()).out.bits() == alone.run(&Options::new()).out.bits());
    }
}

#[test]
fn an_empty_call_has_none_to_list() {
    let mask = Tensor::full(DType::Bool, &[600], 0.0);
    for [batch, heads] in [[0, 1], [1, 0]] {
        let [q, k] = [[heads, 1], [1, 600]]
            .map(|[heads, rows]| Tensor::full(DType::F32, &[batch, heads, rows, 8], 0.0));
        let plan =
            eaves::explain(&q.view(), &k.view(), &k.view(), DType::F32, &Options::new().mask(&mask.view()));
        assert_eq!(plan.unwrap().tasks, 0);
    }
}
