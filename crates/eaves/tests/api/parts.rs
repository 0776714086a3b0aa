//! Numbers in bf16 parts, on the inputs that are hard for them. tests/test_parts.py compares their error with torch's.

use eaves::{Compute, DType, Kernel, Options};

use crate::accuracy::change;
use crate::case::{Case, Inputs};
use crate::reference;
use crate::tensor::{Tensor, rms};

const WIDTH: usize = 40;

fn kernels(compute: &str) -> impl Iterator<Item = &'static Kernel> {
    eaves::available_kernels().into_iter().filter(move |kernel| kernel.name().ends_with(compute))
}

fn inputs() -> Inputs {
    Case::plain([1, 1, 1, 37, 140, WIDTH, WIDTH]).inputs()
}

/// The relative RMS error of each column, so that a small one counts as much as a large one.
fn error(inputs: &Inputs, options: &Options<'_>) -> f64 {
    let (got, want) = (inputs.run(options).out.values(), reference::attention(inputs, None).out);
    let column = |first: usize| {
        let pairs = got.iter().zip(&want).skip(first).step_by(WIDTH);
        rms(&Vec::from_iter(pairs.clone().map(|(got, want)| got - want)))
            / rms(&Vec::from_iter(pairs.map(|pair| *pair.1)))
    };
    rms(&Vec::from_iter((0..WIDTH).map(column)))
}

#[track_caller]
fn assert_error_is_near_that_of_floats(inputs: &Inputs) {
    // A back end without fused products would flush some.
    let options = Options::new().flush_denormals(false);
    let floats = error(inputs, &options.clone().compute(Compute::F32));
    for (compute, most) in [("bf16x3", 2.0), ("bf16x2", 40.0)] {
        for kernel in kernels(compute) {
            let own = error(inputs, &options.clone().kernel(kernel));
            assert!(own <= most * floats, "{kernel} has {own:e}, and f32 {floats:e}");
        }
    }
}

#[test]
fn the_error_holds_with_offsets_outliers_and_a_rising_maximum() {
    let changes: [fn(usize, f64) -> f64; 3] = [
        |_, old| old + 10.0,
        |at, old| if at % WIDTH == 3 { old * 30.0 } else { old },
        |at, old| if at % WIDTH == 0 { 1.0 + (at / WIDTH) as f64 / 4.0 } else { old },
    ];
    for new in changes {
        let mut inputs = inputs();
        [&mut inputs.q, &mut inputs.k, &mut inputs.v].into_iter().for_each(|tensor| change(tensor, new));
        assert_error_is_near_that_of_floats(&inputs);
    }
}

#[test]
fn the_error_holds_at_both_ends_of_the_range() {
    // For the even and the odd columns of q, k and v.
    for factors in [
        [[1.0; 2]; 3],
        [[1e-36; 2], [1e36; 2], [1.0; 2]],
        [[1e36; 2], [1e-36; 2], [1e-35; 2]],
        [[1e35, 1e-35], [1e-35, 1e35], [1e35, 1e-35]],
        [[1e15, 1e-15], [1e-15, 1e15], [1e15, 1e-35]],
    ] {
        let mut inputs = inputs();
        for (tensor, factors) in [&mut inputs.q, &mut inputs.k, &mut inputs.v].into_iter().zip(factors) {
            change(tensor, |at, old| old * factors[at % 2]);
        }
        assert_error_is_near_that_of_floats(&inputs);
    }
}

#[test]
fn three_parts_give_a_lone_value_back() {
    let values =
        [f32::MAX, f32::MIN_POSITIVE.next_up(), -1.0_f32.next_down(), 4.4e15, 1e-30, 1e-42, 0.0, 0.1];
    for (kernel, count) in kernels("bf16x3").flat_map(|kernel| [(kernel, 8), (kernel, 7)]) {
        let mut inputs = Case::plain([1, 1, 1, 3, 1, 4, count]).inputs();
        let values = Vec::from_iter(values[8 - count..].iter().map(|&value| f64::from(value)));
        inputs.v = Tensor::dense(DType::F32, &inputs.v.shape, &values);
        let out = inputs.run(&Options::new().kernel(kernel).flush_denormals(false)).out;
        assert_eq!(out.values(), values.repeat(3), "{kernel}");
    }
}

#[test]
fn three_parts_keep_every_bit_of_a_tiny_weight() {
    let mut inputs = Case::plain([1, 1, 1, 1, 2, 1, 1]).inputs();
    inputs.q = Tensor::full(DType::F32, &inputs.q.shape, 1.0);
    inputs.k = Tensor::dense(DType::F32, &inputs.k.shape, &[0.0, -86.0]);
    inputs.v = Tensor::dense(DType::F32, &inputs.v.shape, &[0.0, 1e15]);
    for kernel in kernels("bf16x3") {
        let out = inputs.run(&Options::new().kernel(kernel)).out.values()[0];
        // The exponential of 86 has an error of its own.
        assert!((out / (1e15 * (-86_f64).exp()) - 1.0).abs() < 1e-5, "{kernel}: {out:e}");
    }
}

#[test]
fn infinities_and_nan_mean_what_they_do_in_f32() {
    let odd = [f64::INFINITY, f64::NEG_INFINITY, f64::NAN, f32::MAX.into()];
    for (which, number, softcap) in
        (0..24).map(|case| (case % 3, odd[case / 3 % 4], (case >= 12).then_some(30.0)))
    {
        let mut inputs = Case::plain([1, 1, 1, 37, 37, 8, 8]).inputs();
        (inputs.case.variant.causal, inputs.case.variant.softcap) = (true, softcap);
        let tensor = [&mut inputs.q, &mut inputs.k, &mut inputs.v].into_iter().nth(which).unwrap();
        change(tensor, |at, old| if at == 20 * 8 + 3 { number } else { old });
        for kernel in kernels("bf16x2").chain(kernels("bf16x3")) {
            let forced = Options::new().kernel(kernel);
            let [got, want] =
                [forced.clone(), forced.compute(Compute::F32)].map(|options| inputs.run(&options));
            let [got, want] = [got, want].map(|answer| [answer.out.values(), answer.lse.values()].concat());
            for (got, want) in got.into_iter().zip(want) {
                let is_close = want.is_finite() && (got - want).abs() <= 1e-4 * want.abs().max(1.0);
                assert!(
                    is_close || got == want || got.is_nan() && want.is_nan(),
                    "{kernel}: {got}, not {want}"
                );
            }
        }
    }
}
