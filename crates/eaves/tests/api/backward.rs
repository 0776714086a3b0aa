//! The backward pass against the reference's analytic gradients.

use eaves::{DType, Gradients, Options, Saved};

use crate::case::{Case, Inputs, label, tolerance};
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
fn upstream(case: &Case) -> [Tensor; 2] {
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

/// Compares every path with the reference, with NaN and infinity in each key that no query sees.
pub fn check_backward(case: Case) {
    let mut inputs = trainable(case).inputs();
    let [d_out, d_lse] = upstream(&inputs.case).map(|tensor| tensor.values());
    let expected = reference::attention(&inputs, Some((&d_out, &d_lse)));
    inputs.overwrite_keys([f64::NAN, f64::INFINITY], |key| !expected.seen[key]);
    let largest =
        |values: &[f64]| values.iter().filter(|x| x.is_finite()).fold(1.0, |max, x| x.abs().max(max));
    let wants = [&expected.d_q, &expected.d_k, &expected.d_v, &expected.d_bias, &expected.d_sinks];
    let n = inputs.case.sizes;
    // A gradient sums one term, itself a sum over the value's width, for each query row that it serves.
    let terms = ((n.batch * n.heads * n.queries * n.value_width) as f64).sqrt();
    for path in inputs.case.paths() {
        let plan = inputs.plan(&path);
        let unit = tolerance(&plan, largest(&expected.lse));
        for ((name, got), want) in
            ["q", "k", "v", "bias", "sinks"].iter().zip(gradients(&inputs, &path)).zip(wants)
        {
            let allowed = unit * (largest(want) + terms / 8.0);
            got.inspect(|got| got.assert_close(&format!("d_{name} of {}", label(&plan)), want, |_| allowed));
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
