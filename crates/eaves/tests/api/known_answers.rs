//! Small inputs that attention kernels tend to get wrong, through both decode and prefill.

use eaves::{Compute, DType, Options, Outputs};

use crate::case::{Case, Inputs};
use crate::tensor::{Layout, Random, Tensor};

/// Attends with queries that are all `q`, to keys and values of width one.
#[track_caller]
fn assert_answer(q: f64, k: &[f64], v: &[f64], change: impl Fn(&mut Inputs), want: f64) {
    for (backend, queries) in eaves::backends().into_iter().flat_map(|backend| [(backend, 1), (backend, 40)])
    {
        let mut inputs = Case::plain([1, 1, 1, queries, k.len(), 1, 1]).inputs();
        inputs.q = Tensor::full(DType::F32, &inputs.q.shape, q);
        [inputs.k, inputs.v] = [k, v].map(|values| Tensor::dense(DType::F32, &[1, 1, k.len(), 1], values));
        change(&mut inputs);
        let out = inputs.run(&Options::new().backend(backend)).out;
        out.assert_close(&format!("{backend}"), &vec![want; queries], |_| 3e-7 * want.abs());
    }
}

#[test]
fn very_low_and_very_high_scores() {
    assert_answer(1.0, &[-3e5, -3e5], &[1.0, 3.0], |_| (), 2.0);
    assert_answer(1.0, &[3e30, -3e30], &[1.0, 3.0], |_| (), 1.0);
}

#[test]
fn a_finite_bias_hides_nothing() {
    let lowest = |inputs: &mut Inputs| inputs.bias = Some(Tensor::full(DType::F32, &[], f32::MIN.into()));
    assert_answer(1.0, &[0.0, 1.0, 2.0], &[1.0, 2.0, 6.0], lowest, 3.0);
}

#[test]
fn a_nan_query_gives_nan_unless_it_sees_no_key() {
    assert_answer(f64::NAN, &[1.0; 5], &[1.0; 5], |_| (), f64::NAN);
    assert_answer(
        f64::NAN,
        &[1.0; 5],
        &[1.0; 5],
        |i| i.mask = Some(Tensor::full(DType::Bool, &[], 0.0)),
        0.0,
    );
}

#[test]
fn a_row_of_nan_has_nan_for_its_maximum_too() {
    for (backend, queries) in eaves::backends().into_iter().flat_map(|backend| [(backend, 1), (backend, 40)])
    {
        let q = Tensor::full(DType::F32, &[1, queries, 1], 1.0);
        let k = Tensor::dense(DType::F32, &[1, 3, 1], &[1.0, f64::NAN, 2.0]);
        let [mut out, mut stats] = [1, 2].map(|width| Tensor::full(DType::F32, &[1, queries, width], 0.0));
        let outputs = Outputs::new(out.view_mut()).stats(stats.view_mut());
        eaves::attention(&q.view(), &k.view(), &k.view(), outputs, &Options::new().backend(backend)).unwrap();
        assert!(stats.values().iter().all(|x| x.is_nan()), "{backend}: {:?}", stats.values());
    }
}

#[test]
fn softcap_does_not_revive_the_padding_of_a_tile() {
    assert_answer(0.0, &[0.0; 65], &[1.0; 65], |inputs| inputs.case.variant.softcap = Some(1.0), 1.0);
}

#[test]
fn long_sums_stay_accurate() {
    let mut random = Random(0);
    let v: Vec<f64> = (0..32768).map(|_| f64::from(random.between(0.0, 2.0) as f32)).collect();
    assert_answer(0.0, &vec![0.0; v.len()], &v, |_| (), v.iter().sum::<f64>() / v.len() as f64);
}

#[test]
fn no_width_gives_the_mean_of_the_values() {
    Case::plain([1, 2, 1, 1, 5, 0, 8]).inputs().check_forward();
    Case::plain([1, 2, 1, 40, 5, 0, 8]).inputs().check_forward();
}

#[test]
fn every_narrow_value_is_read_exactly_subnormals_included() {
    let f16_values = (0..=u16::MAX).step_by(5).map(|bits| eaves::f16::from_bits(bits).to_f32());
    let e4m3_values = (0..=u8::MAX).map(|bits| eaves::F8E4M3(bits).to_f32());
    let e5m2_values = (0..=u8::MAX).map(|bits| eaves::F8E5M2(bits).to_f32()).filter(|x| !x.is_infinite());
    let all: [(_, Vec<f32>); 3] = [
        (DType::F16, f16_values.collect()),
        (DType::F8E4M3, e4m3_values.collect()),
        (DType::F8E5M2, e5m2_values.collect()),
    ];
    for (dtype, values) in all {
        for queries in [1, 20] {
            // With one key, each head's output is its value.
            let mut case = Case::plain([1, values.len() / 32 + 1, values.len() / 32 + 1, queries, 1, 1, 32]);
            case.types.kv = dtype;
            let (mut inputs, value) = (case.inputs(), |at: usize| f64::from(values[at % values.len()]));
            inputs.q = Tensor::full(DType::F32, &inputs.q.shape, 0.0);
            inputs.v = Tensor::from_fn(dtype, &inputs.v.shape, Layout::RowMajor, value);
            let want: Vec<_> = (0..case.sizes.heads * queries * 32)
                .map(|at| value(at / 32 / queries * 32 + at % 32))
                .collect();
            for backend in eaves::backends() {
                let out = inputs.run(&Options::new().backend(backend).compute(Compute::F32)).out;
                out.assert_close(&format!("{dtype} on {backend}"), &want, |_| 0.0);
            }
        }
    }
}
