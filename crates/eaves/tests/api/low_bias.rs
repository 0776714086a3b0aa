//! A bias of `finfo.min` saves work only where that changes nothing.

use eaves::probe::Profile;
use eaves::{DType, Options, Prepared};

use crate::backward::check_gradients;
use crate::case::{Case, Inputs};
use crate::tensor::{Layout, Tensor};

const TOKENS: usize = 520;
/// They see no key without bias, so all keys count for them.
const PADDING: usize = 3;
const LOWEST: [(DType, f64); 4] =
    [(DType::F32, f32::MIN as f64), (DType::BF16, -3.38e38), (DType::F16, -65504.0), (DType::F64, -1e30)];

fn causal(dtype: DType, lowest: f64, padding: usize) -> Inputs {
    let mut inputs = Case::plain([1, 2, 1, TOKENS, TOKENS, 8, 8]).inputs();
    let term = |at| if (padding..=at / TOKENS).contains(&(at % TOKENS)) { 0.0 } else { lowest };
    inputs.bias = Some(Tensor::from_fn(dtype, &[1, 1, TOKENS, TOKENS], Layout::RowMajor, term));
    inputs
}

fn operations(inputs: &Inputs, path: &Options<'_>) -> f64 {
    let profile = Profile::new();
    inputs.run(&path.clone().profile(&profile));
    profile.loops().iter().find(|each| each.name == "QK").unwrap().operations
}

/// A plan that is made without the data must compute every tile.
fn assert_same_as_unskipped(inputs: &Inputs) {
    let (q, k, v) = (inputs.q.view(), inputs.k.view(), inputs.v.view());
    for path in inputs.case.paths() {
        let (got, mut want) = (inputs.run(&path), inputs.case.empty_outputs());
        inputs
            .with_options(&path, |o| Prepared::new(&q, &k, &v, &o)?.attention(&q, &k, &v, want.outputs(), &o))
            .unwrap();
        assert!(got.out.bits() == want.out.bits() && got.lse.bits() == want.lse.bits());
    }
}

#[test]
fn its_tiles_are_skipped_with_the_same_bits() {
    for (dtype, lowest) in LOWEST {
        let (low, hidden) = (causal(dtype, lowest, 0), causal(dtype, f64::NEG_INFINITY, 0));
        for path in low.case.paths() {
            assert_eq!(operations(&low, &path), operations(&hidden, &path), "{dtype}");
        }
        assert_same_as_unskipped(&low);
        assert_same_as_unskipped(&causal(dtype, lowest, PADDING));
    }
}

#[test]
fn it_hides_neither_nan_nor_a_huge_score() {
    for (dtype, lowest) in LOWEST {
        for values in [[f64::NAN, 1.0], [1.0, f64::NAN], [1.0, f64::INFINITY], [lowest.max(-1e37) * 8.0, 1.0]]
        {
            let mut inputs = causal(dtype, lowest, 0);
            inputs.overwrite_keys(values, |key| key == TOKENS - 1);
            assert_same_as_unskipped(&inputs);
            if !values.iter().all(|value| value.is_finite()) {
                assert!(!inputs.run(&Options::new()).out.values()[0].is_finite());
            }
        }
    }
}

#[test]
fn gradients_are_those_of_the_reference() {
    check_gradients(causal(DType::F32, f32::MIN.into(), 0));
}
