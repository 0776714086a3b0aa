//! The bf16 product through the software model that the portable back end has in these tests, so on every CPU.

use crate::{
    Backend, Compute, Element, Gradients, Options, Outputs, Saved, View, ViewMut, attention, backward, bf16,
};

#[test]
fn the_paired_kernel_differs_from_f64_by_the_rounding_of_its_weights() {
    // Odd widths, and a window that starts tiles at both keys of a pair.
    for (queries, keys, width, left) in [(1, 1, 1, 0), (37, 141, 7, 20), (20, 270, 18, 133)] {
        let numbers = |rows: usize, seed: usize| -> Vec<f64> {
            (0..rows * width).map(|i| bf16::from_f64(((i * i * 31 + seed) as f64).sin()).to_f64()).collect()
        };
        let wide = [numbers(queries, 1), numbers(keys, 2), numbers(keys, 3)];
        let narrow = wide.each_ref().map(|all| all.iter().map(|&x| bf16::from_f64(x)).collect::<Vec<_>>());
        let run = |[q, k, v]: [View<'_>; 3], compute| {
            let mut out = vec![f64::NAN; queries * width];
            let options =
                Options::new().window(Some(left), Some(0)).backend(Backend::Portable).compute(compute);
            attention(&q, &k, &v, ViewMut::new(&mut out, &[queries, width]).unwrap(), &options).unwrap();
            out
        };
        let exact =
            run(wide.each_ref().map(|x| View::new(x, &[x.len() / width, width]).unwrap()), Compute::Auto);
        let paired =
            run(narrow.each_ref().map(|x| View::new(x, &[x.len() / width, width]).unwrap()), Compute::BF16);
        let errors = exact.iter().zip(paired).map(|(exact, paired)| (exact - paired).abs());
        assert!(errors.clone().all(|error| error < 1.0 / 256.0));
        assert!(keys == 1 || errors.clone().any(|error| error > 1e-5), "the products were not bf16");
    }
}

fn paired() -> Options<'static> {
    Options::new().backend(Backend::Portable).compute(Compute::BF16)
}

#[test]
fn a_hidden_value_that_rounds_to_infinity_has_no_effect() {
    for huge in [f32::MAX, f32::from_bits(0x7f7f_8000), -f32::MAX] {
        let (ones, mut values, mut out) = ([1_f32; 24], [1_f32; 24], [0_f32; 24]);
        values[8..16].fill(huge);
        let [x, v] = [&ones, &values].map(|data| View::new(data, &[3, 8]).unwrap());
        let mask = View::new(&[true, false, true], &[3]).unwrap();
        attention(&x, &x, &v, ViewMut::new(&mut out, &[3, 8]).unwrap(), &paired().mask(&mask)).unwrap();
        assert_eq!(out, ones);
    }
}

/// With dO all ones, dv sums to the weights of all rows.
fn assert_backward_weights_sum_to_one<E: Element>(number: impl Fn(f32) -> E) {
    let (shape, rows) = ([40, 18], [40, 2]);
    let data: Vec<E> = (0..2 * 720).map(|at| number(((at * at * 31) as f32).sin())).collect();
    let [q, k] = [&data[..720], &data[720..]].map(|data| View::new(data, &shape).unwrap());
    let (mut out, mut stats, mut d_v, ones) = ([0_f32; 720], [0_f32; 80], [0_f32; 720], [1_f32; 720]);
    let outputs =
        Outputs::new(ViewMut::new(&mut out, &shape).unwrap()).stats(ViewMut::new(&mut stats, &rows).unwrap());
    attention(&q, &k, &k, outputs, &paired()).unwrap();
    let [out, d_out] = [&out, &ones].map(|data| View::new(data, &shape).unwrap());
    let (stats, wanted) =
        (View::new(&stats, &rows).unwrap(), Gradients::new().v(ViewMut::new(&mut d_v, &shape).unwrap()));
    backward(&Saved::new(&q, &k, &k, &out, &stats, &d_out), wanted, &paired()).unwrap();
    let sum = d_v.iter().map(|&each| f64::from(each)).sum::<f64>() / 720.0;
    assert!((sum - 1.0).abs() < 1e-6, "{sum}");
}

#[test]
fn backward_has_the_scores_that_the_saved_sums_came_from() {
    assert_backward_weights_sum_to_one(|x| bf16::from_f32(x * 1000.0));
    assert_backward_weights_sum_to_one(|x| x + 30.0);
}
