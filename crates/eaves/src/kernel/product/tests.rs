//! The bf16 product through the software models that the portable back end has in these tests, so on every CPU.

use crate::isa::{MODEL_BF16, MODEL_MATRIX};
use crate::{
    DType, Element, Gradients, Options, Outputs, Saved, View, ViewMut, attention, backward, bf16, explain,
};

macro_rules! with_each_model {
    ($($test:ident),*) => {
        mod with_each_model {$(
            #[test]
            fn $test() {
                for model in [&super::MODEL_BF16, &super::MODEL_MATRIX] {
                    super::$test(&crate::Options::new().kernel(model));
                }
            }
        )*}
    };
}

with_each_model!(
    the_paired_kernel_differs_from_f64_by_the_rounding_of_its_weights,
    a_hidden_value_that_rounds_to_infinity_has_no_effect,
    backward_has_the_scores_that_the_saved_sums_came_from,
    paired_gradients_differ_from_f64_by_the_rounding_of_weights,
    bits_do_not_depend_on_where_the_strips_start
);

fn the_paired_kernel_differs_from_f64_by_the_rounding_of_its_weights(model: &Options<'_>) {
    // Odd widths, and a window that starts tiles at both keys of a pair.
    for (queries, keys, width, left) in
        [(1, 1, 1, 0), (37, 141, 7, 20), (30, 270, 18, 133), (11, 270, 18, 133), (9, 70, 32, 20)]
    {
        let numbers = |rows: usize, seed: usize| -> Vec<f64> {
            (0..rows * width).map(|i| bf16::from_f64(((i * i * 31 + seed) as f64).sin()).to_f64()).collect()
        };
        let wide = [numbers(queries, 1), numbers(keys, 2), numbers(keys, 3)];
        let narrow = wide.each_ref().map(|all| all.iter().map(|&x| bf16::from_f64(x)).collect::<Vec<_>>());
        let run = |[q, k, v]: [View<'_>; 3]| {
            let mut out = vec![f64::NAN; queries * width];
            let options = model.clone().window(Some(left), Some(0));
            attention(&q, &k, &v, ViewMut::new(&mut out, &[queries, width]).unwrap(), &options).unwrap();
            out
        };
        let exact = run(wide.each_ref().map(|x| View::new(x, &[x.len() / width, width]).unwrap()));
        let paired = run(narrow.each_ref().map(|x| View::new(x, &[x.len() / width, width]).unwrap()));
        let errors = exact.iter().zip(paired).map(|(exact, paired)| (exact - paired).abs());
        assert!(errors.clone().all(|error| error < 1.0 / 256.0));
        assert!(keys == 1 || errors.clone().any(|error| error > 1e-5), "the products were not bf16");
    }
}

fn a_hidden_value_that_rounds_to_infinity_has_no_effect(model: &Options<'_>) {
    for huge in [f32::MAX, f32::from_bits(0x7f7f_8000), -f32::MAX] {
        let (ones, mut values, mut out) = ([1_f32; 240], [1_f32; 24], [0_f32; 240]);
        values[8..16].fill(huge);
        let (q, v) = (View::new(&ones, &[30, 8]).unwrap(), View::new(&values, &[3, 8]).unwrap());
        let k = View::new(&ones[..24], &[3, 8]).unwrap();
        let mask = View::new(&[true, false, true], &[3]).unwrap();
        attention(&q, &k, &v, ViewMut::new(&mut out, &[30, 8]).unwrap(), &model.clone().mask(&mask)).unwrap();
        assert_eq!(out, ones);
    }
}

fn bits_do_not_depend_on_where_the_strips_start(model: &Options<'_>) {
    let (tokens, width) = (333, 16);
    let data: Vec<_> = (0..tokens * width).map(|at| bf16::from_f64(((at * at * 31) as f64).sin())).collect();
    let last_rows = |rows: usize| {
        let (q, kv) =
            (View::new(&data[(tokens - rows) * width..], &[rows, width]), View::new(&data, &[tokens, width]));
        let (kv, mut out) = (kv.unwrap(), vec![0_f32; rows * width]);
        let options = model.clone().window(Some(150), Some(0));
        attention(&q.unwrap(), &kv, &kv, ViewMut::new(&mut out, &[rows, width]).unwrap(), &options).unwrap();
        out.split_off((rows - 70) * width)
    };
    for rows in [73, 90, tokens] {
        assert_eq!(last_rows(rows), last_rows(70), "{rows}");
    }
}

/// With dO all ones, dv sums to the weights of all rows.
fn assert_backward_weights_sum_to_one<E: Element>(
    model: &Options<'_>,
    heads: usize,
    number: impl Fn(f32) -> E,
) {
    let (shape, rows) = ([heads, 40 / heads, 18], [heads, 40 / heads, 2]);
    let data: Vec<E> = (0..2 * 720).map(|at| number(((at * at * 31) as f32).sin())).collect();
    let [q, k] = [&data[..720], &data[720..]].map(|data| View::new(data, &shape).unwrap());
    let (mut out, mut stats, mut d_v, ones) = ([0_f32; 720], [0_f32; 80], [0_f32; 720], [1_f32; 720]);
    let outputs =
        Outputs::new(ViewMut::new(&mut out, &shape).unwrap()).stats(ViewMut::new(&mut stats, &rows).unwrap());
    attention(&q, &k, &k, outputs, model).unwrap();
    let [out, d_out] = [&out, &ones].map(|data| View::new(data, &shape).unwrap());
    let (stats, wanted) =
        (View::new(&stats, &rows).unwrap(), Gradients::new().v(ViewMut::new(&mut d_v, &shape).unwrap()));
    backward(&Saved::new(&q, &k, &k, &out, &stats, &d_out), wanted, model).unwrap();
    let sum = d_v.iter().map(|&each| f64::from(each)).sum::<f64>() / 720.0;
    assert!((sum - 1.0).abs() < 1e-6, "{sum}");
}

fn backward_has_the_scores_that_the_saved_sums_came_from(model: &Options<'_>) {
    // In prefill and in decode.
    for heads in [1, 4] {
        assert_backward_weights_sum_to_one(model, heads, |x| bf16::from_f32(x * 1000.0));
        assert_backward_weights_sum_to_one(model, heads, |x| x + 30.0);
    }
}

/// Those of q, k and v, which are one array, as is `d_out`.
fn gradients<E: Element, R: Element + Default>(
    data: &[E],
    width: usize,
    options: &Options<'_>,
) -> [Vec<f64>; 3] {
    let (shape, rows) = ([data.len() / width, width], [data.len() / width, 2]);
    let (x, mut out, mut stats) =
        (View::new(data, &shape).unwrap(), vec![0_f64; data.len()], vec![R::default(); 2 * shape[0]]);
    let outputs =
        Outputs::new(ViewMut::new(&mut out, &shape).unwrap()).stats(ViewMut::new(&mut stats, &rows).unwrap());
    attention(&x, &x, &x, outputs, options).unwrap();
    let mut gradients = [(); 3].map(|()| vec![0_f64; data.len()]);
    let [q, k, v] = gradients.each_mut().map(|data| ViewMut::new(data, &shape).unwrap());
    let (out, stats) = (View::new(&out, &shape).unwrap(), View::new(&stats, &rows).unwrap());
    backward(&Saved::new(&x, &x, &x, &out, &stats, &x), Gradients::new().q(q).k(k).v(v), options).unwrap();
    gradients
}

fn paired_gradients_differ_from_f64_by_the_rounding_of_weights(model: &Options<'_>) {
    // Odd counts and widths, and a window that starts tiles at both keys of a pair.
    for (tokens, width, left) in [(37, 7, 20), (141, 18, 133), (300, 32, 51)] {
        let narrow: Vec<_> =
            (0..tokens * width).map(|at| bf16::from_f64(((at * at * 31) as f64).sin())).collect();
        let wide: Vec<_> = narrow.iter().map(|x| x.to_f64()).collect();
        let options = model.clone().window(Some(left), Some(2)).scale(0.1);
        let exact = gradients::<_, f64>(&wide, width, &options);
        for (got, want) in gradients::<_, f32>(&narrow, width, &options).iter().zip(exact) {
            let error: f64 = got.iter().zip(&want).map(|(got, want)| (got - want).powi(2)).sum();
            let relative = (error / want.iter().map(|want| want * want).sum::<f64>()).sqrt();
            assert!((3e-4..4e-3).contains(&relative), "{relative} at {tokens} tokens");
        }
    }
}

#[test]
fn decode_gives_the_same_bits_from_a_copy_as_from_where_the_keys_lie() {
    let (keys, width) = (71, 22);
    let number = |at: usize| bf16::from_f32(((at * at * 31) as f32).sin());
    let (clean, shown): (Vec<_>, Vec<_>) =
        ((0..keys * width).map(number).collect(), (0..keys).map(|key| key != 3).collect());
    let transposed: Vec<_> = (0..keys * width).map(|at| clean[at % keys * width + at / keys]).collect();
    let mut spoilt = clean.clone();
    spoilt[3 * width..4 * width].fill(bf16::NAN);
    let run = |kv: View<'_>| {
        let (q, mask) =
            (View::new(&clean[..5 * width], &[5, width]).unwrap(), View::new(&shown, &[keys]).unwrap());
        let (options, mut out) = (Options::new().kernel(&MODEL_BF16).mask(&mask), vec![0_f32; 5 * width]);
        let plan = explain(&q, &kv, &kv, DType::F32, &options).unwrap();
        assert_eq!((plan.kernel, plan.compute), ("decode", "bf16"));
        attention(&q, &kv, &kv, ViewMut::new(&mut out, &[5, width]).unwrap(), &options).unwrap();
        out
    };
    let want = run(View::new(&clean, &[keys, width]).unwrap());
    assert_eq!(run(View::new(&spoilt, &[keys, width]).unwrap()), want);
    assert_eq!(run(View::strided(&transposed, 0, &[keys, width], &[1, keys as isize]).unwrap()), want);
}
