//! Calls on a thread with the least stack that docs/backends.md allows. Too little aborts the program.

use eaves::{BlockState, DType, KvCache, Options, View};

use crate::backward::{gradients, trainable};
use crate::case::{Case, Inputs, Types};
use crate::strategy::{self, cases, for_all};
use crate::tensor::{Layout, Tensor};

/// The stack has the frames of these tests too, which stand for a host's.
#[track_caller]
fn assert_same_on_a_small_stack(bits: &(dyn Fn() -> Vec<u64> + Sync)) {
    let small = std::thread::Builder::new().stack_size(48 << 10);
    assert!(std::thread::scope(|scope| small.spawn_scoped(scope, bits).unwrap().join().unwrap()) == bits());
}

fn check_training(inputs: &Inputs, change: impl Fn(Options<'static>) -> Options<'static>) {
    for path in inputs.case.paths() {
        let path = change(path.threads(1));
        assert_same_on_a_small_stack(&|| {
            gradients(inputs, &path).iter().flatten().flat_map(Tensor::bits).collect()
        });
    }
}

#[test]
fn forward_and_backward_with_every_option() {
    for_all(30, cases(strategy::tile_edges()), |case| check_training(&trainable(case).inputs(), |path| path));
}

#[test]
fn a_block_mask_over_transposed_keys_that_hold_nan() {
    let states = Box::leak(Box::new(View::new(&[BlockState::Partial as i32], &[1, 1]).unwrap()));
    let shows = &|_: usize, _: usize, _: usize, key: usize| key != 5;
    for (queries, dtype) in
        [1, 70].into_iter().flat_map(|n| [DType::F32, DType::BF16, DType::F64].map(|t| (n, t)))
    {
        let mut case = Case { types: Types::all(dtype), ..Case::plain([1, 4, 1, queries, 128, 64, 64]) };
        case.layouts[1] = Layout::Transposed;
        let mut inputs = trainable(case).inputs();
        inputs.overwrite_keys([f64::NAN; 2], |key| key == 5);
        check_training(&inputs, |path| path.block_mask(states, [128; 2]).mask_function(shows));
    }
}

#[test]
fn a_cache_in_floats_and_in_blocks() {
    for (queries, dtype) in
        [1, 70].into_iter().flat_map(|n| [DType::F16, DType::Q4_0, DType::Q5_1].map(|t| (n, t)))
    {
        let inputs = Case::plain([1, 4, 2, queries, 200, 32, 32]).inputs();
        for path in inputs.case.paths() {
            assert_same_on_a_small_stack(&|| {
                let (mut cache, mut answer) =
                    (KvCache::new(1, 2, 32, 32, dtype).unwrap(), inputs.case.empty_outputs());
                cache.append(&inputs.k.view(), &inputs.v.view(), None).unwrap();
                cache.attend(&inputs.q.view(), answer.outputs(), &path.clone().threads(1)).unwrap();
                answer.out.bits()
            });
        }
    }
}

#[test]
fn linear_attention() {
    assert_same_on_a_small_stack(&|| {
        crate::linear::check_delta_rule(4);
        crate::linear::check_convolution(4);
        Vec::new()
    });
}
