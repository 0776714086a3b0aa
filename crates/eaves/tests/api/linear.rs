//! Linear attention against its formulas in f64, in any layout and on every back end.

use eaves::{Convolution, DType, DeltaRule, ErrorKind, Initial, Options, View, ViewMut};
use proptest::prelude::*;
use proptest::sample::select;

use crate::strategy::for_all;
use crate::tensor::{Layout, Random, Tensor};

fn forms() -> impl Strategy<Value = (DType, Layout, u64)> {
    use Layout::*;
    let layouts = select(&[RowMajor, HeadsInside, Transposed, Reversed, Gapped]);
    (select(&[DType::F32, DType::BF16, DType::F16]), layouts, any::<u64>())
}

/// The outputs and the last state, for one item and one key head.
fn delta_rule(inputs: &[Tensor; 5], mut state: Vec<f64>) -> [Vec<f64>; 2] {
    let [q, k, v, g, beta] = inputs.each_ref().map(Tensor::values);
    let (width, &[_, heads, tokens, columns]) = (inputs[0].shape[3], &inputs[2].shape[..]) else {
        unreachable!()
    };
    let (mut out, decays) = (vec![0.0; v.len()], inputs[3].shape.get(3).copied().unwrap_or(1));
    for (head, token) in (0..heads).flat_map(|head| (0..tokens).map(move |token| (head, token))) {
        let [q, k] = [&q, &k].map(|rows| {
            let row = &rows[token * width..][..width];
            let length = (row.iter().map(|x| x * x).sum::<f64>() + 1e-6).sqrt();
            row.iter().map(|x| x / length).collect::<Vec<_>>()
        });
        let at = head * tokens + token;
        for column in 0..columns {
            let cell = |channel: usize| (head * width + channel) * columns + column;
            (0..width).for_each(|channel| state[cell(channel)] *= g[at * decays + channel % decays].exp());
            let dot = |row: &[f64], state: &[f64]| {
                (0..width).map(|channel| row[channel] * state[cell(channel)]).sum::<f64>()
            };
            let written = beta[at] * (v[at * columns + column] - dot(&k, &state));
            (0..width).for_each(|channel| state[cell(channel)] += k[channel] * written);
            out[at * columns + column] = dot(&q, &state) / (width as f64).sqrt();
        }
    }
    [out, state]
}

pub fn check_delta_rule(cases: u32) {
    // A single step over whole vectors uses the state where it lies, four vectors at a time and then two.
    let whole = (1..8_usize).prop_map(|sixteens| 16 * sixteens);
    let (tokens, columns) = (prop_oneof![Just(1), 0..80_usize], prop_oneof![whole, 0..70_usize]);
    let sizes = (1..4_usize, tokens, 1..70_usize, columns, any::<bool>());
    for_all(
        cases,
        (sizes, forms()),
        |((heads, tokens, width, columns, per_channel), (dtype, layout, seed))| {
            let random = &mut Random(seed);
            let mut between = |shape: &[usize], low, high| {
                let values: Vec<_> = (0..shape.iter().product()).map(|_| random.between(low, high)).collect();
                Tensor::new(dtype, shape, layout, &values)
            };
            let inputs = [
                between(&[1, 1, tokens, width], -2.0, 2.0),
                between(&[1, 1, tokens, width], -2.0, 2.0),
                between(&[1, heads, tokens, columns], -2.0, 2.0),
                between(&[1, heads, tokens, width][..3 + usize::from(per_channel)], -0.5, 0.0),
                between(&[1, heads, tokens], 0.0, 1.0),
            ];
            let initial = Tensor::random(DType::F32, &[1, heads, width, columns], layout, random);
            let (want, [q, k, v, g, beta], from) =
                (delta_rule(&inputs, initial.values()), inputs.each_ref().map(Tensor::view), initial.view());
            for backend in eaves::backends() {
                let [apart, in_place] =
                    [(Initial::From(&from), 1), (Initial::InPlace, 7)].map(|(start, threads)| {
                        let (mut out, mut state) =
                            (Tensor::nan(DType::F32, v.shape(), layout), initial.clone());
                        let rule = DeltaRule::new(&q, &k, &v, &g, &beta).normalize_qk(true).initial(start);
                        let options = Options::new().backend(backend).threads(threads);
                        eaves::gated_delta_rule(&rule, out.view_mut(), state.view_mut(), &options).unwrap();
                        [out, state]
                    });
                for ((got, again), want) in apart.iter().zip(in_place).zip(&want) {
                    got.assert_close("a result", want, |_| 1e-5);
                    assert!(got.bits() == again.bits());
                }
            }
        },
    );
}

pub fn check_convolution(cases: u32) {
    let sizes = (0..50_usize, 0..70_usize, 1..6_usize, 0..3_usize);
    for_all(cases, (sizes, forms()), |((tokens, channels, taps, spare), (dtype, layout, seed))| {
        let (random, kept) = (&mut Random(seed), taps - 1 + spare);
        let shapes: [&[usize]; 4] =
            [&[1, tokens, channels], &[channels, taps], &[channels], &[1, kept, channels]];
        let arrays = shapes.map(|shape| Tensor::random(dtype, shape, layout, random));
        let [x, weight, bias, before] = arrays.each_ref().map(Tensor::values);
        let joined = [before, x].concat();
        let want = (0..tokens * channels).map(|at| {
            let term = |tap| weight[at % channels * taps + tap] * joined[at + (spare + tap) * channels];
            let sum = bias[at % channels] + (0..taps).map(term).sum::<f64>();
            sum / (1.0 + (-sum).exp())
        });
        let (want, [x, weight, bias, _]) = (want.collect::<Vec<_>>(), arrays.each_ref().map(Tensor::view));
        for backend in eaves::backends() {
            let (mut out, mut state) = (Tensor::nan(DType::F32, shapes[0], layout), arrays[3].clone());
            let inputs = Convolution::new(&x, &weight).bias(&bias).silu(true).initial(Initial::InPlace);
            let options = Options::new().backend(backend);
            eaves::causal_conv1d(&inputs, out.view_mut(), Some(state.view_mut()), &options).unwrap();
            out.assert_close("out", &want, |_| 1e-5);
            assert_eq!(state.values(), joined[tokens * channels..]);
        }
    });
}

#[test]
fn the_delta_rule() {
    check_delta_rule(150);
}

#[test]
fn the_convolution() {
    check_convolution(150);
}

#[test]
fn a_refused_call_leaves_its_state_as_it_was() {
    let (one, gate) = (View::new(&[1_f32], &[1, 1, 1, 1]).unwrap(), View::new(&[1_f32], &[1, 1, 1]).unwrap());
    let (mut out, mut state) = ([7_f32; 2], [7_f32]);
    let error = eaves::gated_delta_rule(
        &DeltaRule::new(&one, &one, &one, &gate, &gate).initial(Initial::InPlace),
        ViewMut::new(&mut out, &[1, 1, 2, 1]).unwrap(),
        ViewMut::new(&mut state, &[1, 1, 1, 1]).unwrap(),
        &Options::new(),
    )
    .unwrap_err();
    assert!(error.kind() == ErrorKind::Value && error.to_string().contains("out has shape"), "{error}");
    assert_eq!((out, state), ([7.0; 2], [7.0]));
}
