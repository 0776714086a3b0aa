//! The backward pass against the reference's analytic gradients.

use eaves::{DType, Gradients, Options, Saved};
use proptest::strategy::Strategy;

use crate::case::{Case, Inputs, Types, label};
use crate::reference;
use crate::strategy::{self, cases, for_all};
use crate::tensor::{Random, Tensor};

/// Makes a case differentiable, with an `out` whose rounding does not blur the comparison.
pub fn trainable(mut case: Case) -> Case {
    if case.types.kv.size() == 1 {
        case.types.kv = case.types.q;
    }
    case.types.out = case.types.wide();
    case
}

/// The gradients of out and of lse.
pub fn upstream(case: &Case) -> [Tensor; 2] {
    let (like, random) = (case.empty_outputs(), &mut Random(!case.seed));
    [like.out, like.lse].map(|like| Tensor::random(like.dtype, &like.shape, case.layouts[0], random))
}

/// Those of q, k, v, the bias and the sinks.
pub fn gradients(inputs: &Inputs, path: &Options<'_>) -> [Option<Tensor>; 5] {
    let (case, forward) = (&inputs.case, inputs.run(path));
    let [d_out, d_lse] = upstream(case);
    let [q, k, v, out, stats, d_out, d_lse] =
        [&inputs.q, &inputs.k, &inputs.v, &forward.out, &forward.stats, &d_out, &d_lse].map(Tensor::view);
    let like = |input: &Tensor| Tensor::nan(input.dtype, &input.shape, case.layouts[2]);
    let [mut d_q, mut d_k, mut d_v] = [&inputs.q, &inputs.k, &inputs.v].map(like);
    let mut d_bias = inputs.bias.as_ref().map(like);
    let mut d_sinks = inputs.sinks.as_ref().map(|sinks| vec![f64::NAN; sinks.len()]);

    let wanted = Gradients::new().q(d_q.view_mut()).k(d_k.view_mut()).v(d_v.view_mut());
    let wanted = d_bias.iter_mut().fold(wanted, |wanted, d_bias| wanted.bias(d_bias.view_mut()));
    let wanted = d_sinks.iter_mut().fold(wanted, |wanted, d_sinks| wanted.sinks(d_sinks));
    let saved = Saved::new(&q, &k, &v, &out, &stats, &d_out).d_lse(&d_lse);
    inputs.with_options(path, |o| eaves::backward(&saved, wanted, &o)).unwrap();
    let d_sinks = d_sinks.map(|values| Tensor::dense(DType::F64, &[values.len()], &values));
    [Some(d_q), Some(d_k), Some(d_v), d_bias, d_sinks]
}

pub fn check_backward(case: Case) {
    check_gradients(trainable(case).inputs());
}

/// Compares every path with the reference, with NaN and infinity in each key that no query sees.
pub fn check_gradients(mut inputs: Inputs) {
    let [d_out, d_lse] = upstream(&inputs.case).map(|tensor| tensor.values());
    let expected = reference::attention(&inputs, Some((&d_out, &d_lse)));
    inputs.overwrite_keys([f64::NAN, f64::INFINITY], |key| !expected.seen[key]);
    let wants = [&expected.d_q, &expected.d_k, &expected.d_v, &expected.d_bias, &expected.d_sinks];
    let logit = expected.lse.iter().filter(|x| x.is_finite()).fold(0.0, |max, x| x.abs().max(max));
    for path in inputs.case.paths() {
        let (plan, types) = (inputs.plan(&path), inputs.case.types);
        // With a wide `out`, gradients take floats, but it passes on the rounding of 16-bit products on their own type.
        let tolerance = match plan.compute {
            _ if types.out == DType::BF16 => 6e-3,
            "f64" => 1e-14 + 1e-15 * logit,
            "bf16" if [types.q, types.kv] == [DType::BF16; 2] => 4e-3,
            "f16" if [types.q, types.kv] == [DType::F16; 2] => 4e-3 / 8.0,
            _ => 2e-6 + 2e-7 * logit,
        };
        let names = ["q", "k", "v", "bias", "sinks"].iter().zip(gradients(&inputs, &path));
        for ((name, got), (want, scale)) in names.zip(wants.iter().zip(&expected.term_sizes)) {
            got.inspect(|got| {
                got.assert_rms_close(&format!("d_{name} of {}", label(&plan)), want, scale, tolerance)
            });
        }
    }
}

#[test]
fn across_tile_edges() {
    for_all(250, cases(strategy::tile_edges()), check_backward);
}

#[test]
fn with_long_or_wide_inputs() {
    for_all(20, cases(strategy::chunk_edges()), check_backward);
    for_all(20, cases(strategy::many_queries()), check_backward);
    for_all(20, cases(strategy::wide_heads()), check_backward);
}

/// Here bf16 products serve the whole pass, on a CPU that has them.
#[test]
fn all_in_bf16() {
    for sizes in [strategy::tile_edges().boxed(), strategy::many_queries().boxed()] {
        for_all(40, cases(sizes), |case| {
            check_gradients(Case { types: Types::all(DType::BF16), ..case }.inputs())
        });
    }
}

#[test]
fn with_no_queries_or_no_keys() {
    check_backward(Case::plain([1, 2, 1, 0, 5, 4, 4]));
    check_backward(Case::plain([1, 2, 1, 5, 0, 4, 4]));
}

#[test]
fn a_row_of_the_lowest_finite_bias_keeps_its_weights() {
    let mut inputs = Case::plain([1, 1, 1, 3, 5, 4, 2]).inputs();
    inputs.bias = Some(Tensor::full(DType::F32, &[1, 1, 3, 5], f32::MIN.into()));
    let d_out = upstream(&inputs.case)[0].values();
    let column_mean = |column: usize| d_out.iter().skip(column % 2).step_by(2).sum::<f64>() / 5.0;
    let want: Vec<f64> = (0..10).map(column_mean).collect();
    for backend in eaves::backends() {
        let [_, _, d_v, ..] = gradients(&inputs, &Options::new().backend(backend));
        d_v.unwrap().assert_close("d_v", &want, |_| 1e-6);
    }
}
