//! Inputs that magnify rounding, against the errors that PyTorch has on their like.

use eaves::{Compute, DType, Options};

use crate::backward::{gradients, trainable, upstream};
use crate::case::{Case, Inputs, Types, label};
use crate::reference;
use crate::tensor::{Tensor, rms};

pub fn change(tensor: &mut Tensor, new: impl Fn(usize, f64) -> f64) {
    let values: Vec<_> = tensor.values().into_iter().enumerate().map(|(at, old)| new(at, old)).collect();
    *tensor = Tensor::dense(tensor.dtype, &tensor.shape, &values);
}

/// Checks that each row's weights sum to one in backward, and that dq is as good as the scores allow.
fn assert_backward_repeats_the_scores(inputs: &Inputs, tolerance: impl Fn(&str) -> f64) {
    let [d_out, d_lse] = upstream(&inputs.case).map(|tensor| tensor.values());
    let (expected, width) =
        (reference::attention(inputs, Some((&d_out, &d_lse))), inputs.case.sizes.value_width);
    let column_sums = |rows: &[f64]| -> Vec<f64> {
        (0..width).map(|column| rows.iter().skip(column).step_by(width).sum()).collect()
    };
    for path in inputs.case.paths() {
        let (plan, [d_q, _, d_v, ..]) = (inputs.plan(&path), gradients(inputs, &path));
        // Over the keys, dv sums to dO times the sum of the weights.
        let (d_v, want) = (d_v.unwrap(), column_sums(&d_out));
        let sums = Tensor::dense(d_v.dtype, &[width], &column_sums(&d_v.values()));
        let rounding = match d_v.dtype {
            DType::BF16 => 8e-3,
            DType::F16 => 1e-3,
            _ => 3e-6,
        };
        sums.assert_rms_close(&format!("the weights of {}", label(&plan)), &want, &want, rounding);
        if let Some(tolerance) = Some(tolerance(plan.compute)).filter(|tolerance| tolerance.is_finite()) {
            d_q.unwrap().assert_rms_close(
                &format!("dq of {}", label(&plan)),
                &expected.d_q,
                &expected.d_q,
                tolerance,
            );
        }
    }
}

#[test]
fn backward_has_the_forward_scores_where_keys_have_a_large_part_in_common() {
    for (queries, offset, tolerance) in
        [(1, 1000.0, 1e-3), (7, 1000.0, 1e-3), (11, 1000.0, 1e-3), (96, 30.0, 3e-5)]
    {
        let mut inputs = trainable(Case::plain([1, 1, 1, queries, 256, 64, 64])).inputs();
        change(&mut inputs.k, |_, old| old + offset);
        assert_backward_repeats_the_scores(&inputs, |_| tolerance);
    }
}

#[test]
fn products_of_the_inputs_own_type_add_little_to_the_rounding_of_the_output() {
    for (dtype, heads, queries) in
        [(DType::F16, 1, 1), (DType::F16, 4, 1), (DType::BF16, 4, 1), (DType::BF16, 1, 70)]
    {
        let inputs =
            Case { types: Types::all(dtype), ..Case::plain([4, heads, 1, queries, 300, 64, 64]) }.inputs();
        let expected = reference::attention(&inputs, None).out;
        let error = |options: &Options<'_>| {
            let got = inputs.run(options).out.values();
            rms(&Vec::from_iter(got.iter().zip(&expected).map(|(got, want)| got - want)))
        };
        let in_floats = error(&Options::new().compute(Compute::F32));
        for kernel in eaves::available_kernels() {
            if kernel.name().ends_with(&format!("-{dtype}")) {
                assert!(error(&Options::new().kernel(kernel)) < 1.6 * in_floats, "{kernel}");
            }
        }
    }
}

#[test]
fn backward_has_the_forward_scores_where_16_bit_ones_are_huge() {
    for (dtype, queries) in [(DType::BF16, 1), (DType::BF16, 96), (DType::F16, 1)] {
        let case = Case { types: Types::all(dtype), ..Case::plain([1, 1, 1, queries, 256, 64, 64]) };
        let mut inputs = trainable(case).inputs();
        change(&mut inputs.q, |_, old| old * 1000.0);
        change(&mut inputs.k, |_, old| old * 1000.0);
        // A score's last bit is worth a tenth, so dq has no right digits to compare.
        assert_backward_repeats_the_scores(&inputs, |_| f64::INFINITY);
    }
}

#[track_caller]
fn assert_relative_error(inputs: &Inputs, most: f64) {
    let want = reference::attention(inputs, None).out;
    for backend in eaves::backends() {
        let got = inputs.run(&Options::new().backend(backend).compute(Compute::F32)).out.values();
        let errors: Vec<_> = got.iter().zip(&want).map(|(got, want)| got - want).collect();
        assert!(rms(&errors) <= most * rms(&want), "{backend}: {:e}", rms(&errors) / rms(&want));
    }
}

#[test]
fn a_wide_key_is_summed_in_parts() {
    let mut inputs = Case::plain([1, 1, 1, 64, 256, 1152, 16]).inputs();
    change(&mut inputs.q, |_, old| old * 8.0);
    assert_relative_error(&inputs, 2e-6);
}

#[test]
fn equal_weights_do_not_bias_their_sum() {
    let mut inputs = Case::plain([1, 1, 1, 256, 128, 16, 16]).inputs();
    let keys = inputs.k.values();
    change(&mut inputs.k, |at, old| if at < 16 { old } else { keys[16 + at % 16] });
    change(&mut inputs.v, |_, old| old + 10.0);
    assert_relative_error(&inputs, 3e-7);
}
