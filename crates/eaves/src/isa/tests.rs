//! Each microkernel by itself against its formula, in every kernel and back end of this CPU.

use half::{bf16, f16};

use super::{Isa, Kernel, Microkernels, Packing, Product, available_kernels, backends, detect};
use crate::base::block::{BlockFormat, BlockLayout, FIFTH_BIT, with_block_format};
use crate::base::{DType, Element, F8E4M3, F8E5M2, Matrix, Real, Rows, Tensor, TensorMut, View, ViewMut};
use crate::micro::*;

/// Runs generic tests on each back end, and on the f64 loops.
macro_rules! on_each_isa {
    ($($test:ident),*) => {
        mod on_each_isa {$(
            #[test]
            fn $test() {
                super::backends().into_iter().for_each(|backend| super::$test(backend.isa().unwrap()));
                super::$test(&super::detect::DOUBLE);
            }
        )*}
    };
}

on_each_isa!(
    gemm_in_every_tile_shape,
    gemv_for_every_type_width_and_count_of_rows,
    the_online_softmax_sums_alike_wherever_a_tile_starts,
    score_operations_and_their_derivatives,
    conversions_keep_every_value_and_pad_with_zeros,
    summaries_cover_what_is_visible_and_what_must_be_read,
    operands_that_do_not_suit_are_a_panic
);

/// Runs generic tests on each kernel of this CPU that has one of some packings. The software models are among them.
macro_rules! on_each_kernel {
    ($($test:ident with $packings:pat),*) => {
        mod on_each_kernel {$(
            #[test]
            fn $test() {
                use super::Packing::*;
                let all = super::available_kernels();
                for kernel in all.into_iter().filter(|kernel| matches!(kernel.packing, $packings)) {
                    super::$test(kernel.backend.isa().unwrap(), kernel);
                }
            }
        )*}
    };
}

on_each_kernel!(
    paired_gemms_are_exact_on_small_integers with Bf16Pairs | Bf16Squares | Int16Pairs,
    zeros_at_the_ends_of_a_bf16_sum_change_no_bit with Bf16Pairs | Bf16Squares,
    rows_of_bf16_are_paired_as_floats_would_be with Bf16Pairs | Bf16Squares,
    gemv_of_bf16_pairs with Bf16Pairs | Bf16Squares,
    gemv_of_f16 with F16,
    gemv_of_blocks with Int16Pairs | Int16Bytes
);

/// A kernel that fails its known answer is left out, and so would go untested. tests/api/kernels.rs names those that
/// this CPU lacks.
#[test]
fn each_kernel_that_the_cpu_supports_is_available() {
    for kernel in Kernel::all() {
        let is_supported = kernel.backend.isa().is_ok() && (kernel.is_supported)();
        assert_eq!(kernel.is_available(), is_supported, "{kernel}");
    }
}

#[test]
fn each_back_end_has_room_for_all_its_kernels() {
    for backend in super::Backend::ALL {
        let count = Kernel::all().iter().filter(|kernel| kernel.backend == backend).count();
        assert!(count <= super::geometry::MOST_KERNELS, "{backend}");
    }
}

#[test]
fn each_kernel_has_a_load_that_runs() {
    let mut loads =
        Vec::from_iter(backends().into_iter().flat_map(|backend| super::microkernels(backend).unwrap()));
    loads.iter_mut().for_each(|load| (load.run)());
    for kernel in available_kernels() {
        assert!(loads.iter().any(|load| load.name.ends_with(kernel.name)), "{kernel}");
    }
}

/// Small integers, whose products and sums are exact in every type.
fn integers<T: Real>(count: usize, seed: usize) -> Vec<T> {
    (0..count).map(|at| T::of(((at * at + seed) * 2_654_435 % 1009 % 15) as f64 - 7.0)).collect()
}

fn wide<T: Real>(values: &[T]) -> Vec<f64> {
    values.iter().map(|value| value.to_f64()).collect()
}

fn lanes<T: Real>(values: &[T]) -> Lanes<T> {
    *values.first_chunk().unwrap()
}

fn rows_of<'a, E: Element>(data: &'a [E], count: usize, list: &'a mut Rows<'a>) -> &'a Rows<'a> {
    list.run(&Tensor::whole(&View::new(data, &[count, data.len() / count]).unwrap()).item(0), 0, 0..count)
}

/// `a` is `[rows][depth]` and `b` is `[depth][width]`.
fn product(a: &[f64], b: &[f64], [rows, depth, width]: [usize; 3]) -> Vec<f64> {
    let element = |at: usize| (0..depth).map(|d| a[at / width * depth + d] * b[d * width + at % width]).sum();
    (0..rows * width).map(element).collect()
}

fn transposed(from: &[f64], rows: usize) -> Vec<f64> {
    (0..from.len()).map(|at| from[at % rows * (from.len() / rows) + at / rows]).collect()
}

fn column_maxima(values: &[f64], width: usize) -> Vec<f64> {
    (0..width)
        .map(|lane| values.iter().skip(lane).step_by(width).fold(f64::NEG_INFINITY, |a, &b| a.max(b)))
        .collect()
}

#[track_caller]
fn assert_close<T: Real>(got: &[T], want: impl Iterator<Item = f64>) {
    let tolerance = if T::is(DType::F64) { 1e-13 } else { 3e-6 };
    let want: Vec<_> = want.collect();
    assert!((1..=got.len()).contains(&want.len()));
    for (got, want) in wide(got).into_iter().zip(want) {
        assert!(got == want || (got - want).abs() <= tolerance * want.abs().max(1.0), "{got}, not {want}");
    }
}

fn gemm_in_every_tile_shape<T: Real>(isa: &Isa<T>) {
    for (rows, depth) in (0..20).flat_map(|rows| [0, 1, 2, 7].map(|depth| (rows, depth))) {
        for width in (isa.geometry.lanes..=MAX_STRIP).step_by(isa.geometry.lanes) {
            let (a, b, before) =
                (integers::<T>(rows * depth, 1), integers(depth * width, 2), integers(rows * width, 3));
            let (mut c, rescale, mut max) =
                (before.clone(), lanes(&integers(MAX_STRIP, 4)), [T::HIDDEN; MAX_STRIP]);
            let mut gemm = Gemm::new(Matrix::new(&a, rows, depth, depth), &b, &mut c, width);
            (gemm.rescale, gemm.max) = (Some(&rescale), Some(&mut max));
            isa.floats.multiply(&mut gemm, &mut Lookahead::none());
            let plain = product(&wide(&a), &wide(&b), [rows, depth, width]).into_iter().enumerate();
            let want: Vec<_> =
                plain.map(|(at, sum)| sum + (before[at] * rescale[at % width]).to_f64()).collect();
            assert_eq!(wide(&c), want);
            assert_eq!(wide(&max[..width]), column_maxima(&want, width));
        }
    }
}

/// Joins each two lines of `width` into one.
fn paired<T: Real>(kernel: &Microkernels<T>, from: &[T], width: usize) -> Vec<T> {
    let mut to = vec![T::ZERO; from.len() / 2];
    kernel.pack_pairs(&Pairing { from, stride: 2 * width, apart: width, scales: None }, &mut to, width);
    to
}

/// Pairs the neighbours in each row, at the start of the result.
fn rounded<T: Real>(kernel: &Microkernels<T>, from: &[T]) -> Vec<T> {
    let mut to = [from, &[T::ZERO; MAX_STRIP]].concat();
    kernel.round_in_place(&mut to);
    to
}

fn paired_gemms_are_exact_on_small_integers<T: Real>(isa: &Isa<T>, kind: &Kernel) {
    let lanes_of = |vectors: usize| vectors * isa.geometry.lanes;
    let shapes = [1, 13, 16, 32, 41, 64]
        .into_iter()
        .flat_map(|rows| [1, 5, 16, 37, 131, 170].map(|pairs| (rows, pairs)));
    for (case, (rows, pairs)) in shapes.enumerate() {
        let (kernel, width) = (isa.microkernels(kind), lanes_of(1 + case % 5 % 4));
        let (a, b, before) =
            (integers::<T>(rows * 2 * pairs, 1), integers(2 * pairs * width, 2), integers(rows * width, 6));
        let (packed_a, packed_b, mut c) = (rounded(kernel, &a), paired(kernel, &b, width), before.clone());
        let [by_lane, by_row, rescale] = [3, 4, 5].map(|seed| lanes(&integers(MAX_STRIP, seed)));
        let mut max = [T::HIDDEN; MAX_STRIP];
        let by_columns = Vec::from_iter((0..rows * pairs).map(|at| packed_a[at % rows * pairs + at / rows]));
        let a_as_it_lies = match case % 7 < 3 && kind.packing != Packing::Bf16Squares {
            true => Matrix::new(&by_columns, pairs, rows, rows).transposed(),
            false => Matrix::new(&packed_a, rows, pairs, pairs),
        };
        let mut gemm = Gemm::new(a_as_it_lies, &packed_b, &mut c, width);
        (gemm.lane_scale, gemm.row_scale, gemm.max) = (Some(&by_lane), Some(&by_row[..]), Some(&mut max));
        (gemm.rescale, gemm.rescales_rows, gemm.first_step) = (Some(&rescale), case % 3 == 0, case / 2);
        kernel.multiply(&mut gemm, &mut Lookahead::none());
        let finished = |(at, sum): (usize, f64)| {
            let kept = before[at] * rescale[if case % 3 == 0 { at / width } else { at % width }];
            sum * (by_lane[at % width] * by_row[at / width]).to_f64() + kept.to_f64()
        };
        let plain = product(&wide(&a), &wide(&b), [rows, 2 * pairs, width]);
        let want: Vec<_> = plain.into_iter().enumerate().map(finished).collect();
        assert_eq!(wide(&c), want, "{kind:?}, {rows} x {pairs} x {width}");
        assert_eq!(wide(&max[..width]), column_maxima(&want, width));
    }
}

fn zeros_at_the_ends_of_a_bf16_sum_change_no_bit<T: Real>(isa: &Isa<T>, kind: &Kernel) {
    let (kernel, [rows, pairs, width]) = (isa.microkernels(kind), [3, 64, isa.geometry.lanes]);
    let uneven =
        |count: usize| (0..count).map(|at| T::of(((at * at) as f64).sin().powi(5))).collect::<Vec<_>>();
    let a = rounded(kernel, &uneven(rows * 2 * pairs));
    for steps in [3..64, 17..50, 31..33] {
        let mut b = paired(kernel, &uneven(2 * pairs * width), width);
        b[..steps.start * width].fill(T::ZERO);
        b[steps.end * width..].fill(T::ZERO);
        let [whole, part] = [0..pairs, steps].map(|steps| {
            let (a, mut c) = (Matrix::new(&a, rows, pairs, pairs), vec![T::ZERO; rows * width]);
            let mut gemm =
                Gemm::new(a.slice_columns(steps.clone()), &b[steps.start * width..], &mut c, width);
            gemm.first_step = steps.start;
            kernel.multiply(&mut gemm, &mut Lookahead::none());
            wide(&c)
        });
        assert_eq!(whole, part);
    }
}

#[test]
fn a_matrix_unit_is_left_configured_as_it_was() {
    // None, and one of AMX's registers with 4 lines of 32 bytes.
    let hosts = [[0; 8], [1, 0, 32, 0, 0, 0, 4, 0]];
    let units = available_kernels().into_iter().filter(|kernel| kernel.packing == Packing::Bf16Squares);
    for (kernel, host) in units.flat_map(|kernel| hosts.map(|host| (kernel, host))) {
        let isa = kernel.backend.isa().unwrap();
        let unit = isa.microkernels(kernel).unit.unwrap();
        // SAFETY: `detect` found the unit, and both configurations are valid.
        let first = unsafe { (unit.configure)(&host) };
        zeros_at_the_ends_of_a_bf16_sum_change_no_bit(isa, kernel);
        let configured = isa.microkernels(kernel).configure();
        isa.microkernels(kernel).burst(1);
        drop(configured);
        // SAFETY: as before.
        assert_eq!(unsafe { (unit.configure)(&first) }, host);
    }
}

fn rows_of_bf16_are_paired_as_floats_would_be<T: Real>(isa: &Isa<T>, kind: &Kernel) {
    let widths = [0, 1, 8, 35].map(|extra| 2 * isa.geometry.lanes + extra);
    for width in widths {
        for (lead, count) in [(0, 4), (0, 3), (1, 3), (1, 4)] {
            let (kernel, stride, lines) =
                (isa.microkernels(kind), isa.geometry.padded(width), usize::div_ceil(lead + count, 2));
            let (numbers, mut floats) = (integers::<T>(count * width, 1), vec![T::ZERO; 2 * lines * stride]);
            for (to, from) in floats.chunks_mut(stride).skip(lead).zip(numbers.chunks(width)) {
                to[..width].copy_from_slice(from);
            }
            let halves = in_bf16(&numbers);
            let mut got = vec![T::ONE; lines * stride];
            kernel.pair_rows(rows_of(&halves, count, &mut Rows::new()), lead, &mut got);
            assert_eq!(wide(&got), wide(&paired(kernel, &floats, stride)));
        }
    }
}

/// Decode's two products of `stored`, whose rows hold `values`.
fn check_gemv<T: Real, E: Element>(isa: &Isa<T>, kind: &Kernel, stored: &[E], values: &[f64], keys: usize) {
    let (kernel, width, mut list) = (isa.microkernels(kind), values.len() / keys, Rows::new());
    let stream = Stream { rows: rows_of(stored, keys, &mut list), factor: T::of(2.0), finite_only: false };
    let (stride, doubled) = (isa.geometry.padded(width), values.iter().map(|x| 2.0 * x).collect::<Vec<_>>());
    let leading = |rows: &[T], stride: usize, width: usize| -> Vec<f64> {
        rows.chunks(stride).flat_map(|row| wide(&row[..width])).collect()
    };
    for queries in 1..=9 {
        let (q, factors) = (integers::<T>(queries * stride, 1), integers::<T>(queries, 5));
        let (mut packed, mut scores) = (q.clone(), vec![T::ZERO; queries * DECODE_TILE]);
        if kind.packing == Packing::Int16Pairs {
            packed.chunks_mut(4).for_each(|four| four.swap(1, 2));
        }
        if kind.product() != Product::Float {
            kernel.round_in_place(&mut packed);
        }
        let packed = PackedQueries { data: &packed, factors: &factors };
        kernel.gemv_qk(&stream, &packed, &mut scores, &mut Lookahead::none());
        let dots = product(&leading(&q, stride, width), &transposed(&doubled, keys), [queries, width, keys]);
        let want = dots.into_iter().enumerate().map(|(at, dot)| dot * factors[at / keys].to_f64());
        assert_eq!(leading(&scores, DECODE_TILE, keys), want.collect::<Vec<_>>(), "{kind:?} {}", E::DTYPE);

        let (mut weights, mut out) = (integers::<T>(queries * DECODE_TILE, 3), q.clone());
        weights.iter_mut().for_each(|weight| *weight = weight.abs() * T::of(0.125));
        weights.chunks_mut(DECODE_TILE).for_each(|row| row[keys..].fill(T::ZERO));
        let sums = product(&leading(&weights, DECODE_TILE, keys), &doubled, [queries, keys, width]);
        let mut weighing = Weighing { weights: &mut weights, queries, out: &mut out };
        kernel.gemv_pv(&stream, &mut weighing, &mut Lookahead::none());
        // Integer weights are within half a step of a peak of 1.75, and meet the format's largest level twice.
        let largest = with_block_format!(E::DTYPE, |B| largest_level(&B::LAYOUT), _ => 0.0);
        let tolerance = keys as f64 * 1.75 * 2.0 * largest / 65_000.0;
        for (got, want) in leading(&out, stride, width).into_iter().zip(sums) {
            assert!((got - want).abs() <= tolerance, "{kind:?} {}: {got}, not {want}", E::DTYPE);
        }
    }
}

fn largest_level(layout: &BlockLayout) -> f64 {
    let Some(levels) = &layout.nibbles else { return 127.0 };
    let highest = levels.all[15] + if layout.fifth_bits.is_some() { FIFTH_BIT } else { 0 };
    f64::from(highest.max(-levels.all[0]))
}

const KEY_COUNTS: [usize; 4] = [1, 5, 26, DECODE_TILE];

/// Counts of keys, and widths around whole vectors.
fn gemv_shapes(lanes: usize) -> impl Iterator<Item = (usize, usize)> {
    let widths = (1..=9).flat_map(move |vectors| [0, 1, lanes - 2].map(|extra| vectors * lanes + extra));
    widths.flat_map(|width| KEY_COUNTS.map(|keys| (keys, width)))
}

fn in_bf16<T: Real>(values: &[T]) -> Vec<bf16> {
    wide(values).into_iter().map(bf16::from_f64).collect()
}

fn gemv_for_every_type_width_and_count_of_rows<T: Real>(isa: &Isa<T>) {
    for (keys, width) in gemv_shapes(isa.geometry.lanes) {
        let k = integers::<T>(keys * width, 2);
        check_gemv(isa, isa.geometry.floats, &k, &wide(&k), keys);
        if isa.routines.converts_on_load {
            check_gemv(isa, isa.geometry.floats, &in_bf16(&k), &wide(&k), keys);
        }
    }
}

fn gemv_of_bf16_pairs<T: Real>(isa: &Isa<T>, kernel: &Kernel) {
    check_gemv_of_16_bits(isa, kernel, bf16::from_f64);
}

fn gemv_of_f16<T: Real>(isa: &Isa<T>, kernel: &Kernel) {
    check_gemv_of_16_bits(isa, kernel, f16::from_f64);
}

fn check_gemv_of_16_bits<T: Real, E: Element>(isa: &Isa<T>, kernel: &Kernel, round: fn(f64) -> E) {
    let lanes = isa.geometry.lanes;
    for (keys, width) in gemv_shapes(lanes).filter(|&(_, width)| width >= 2 * lanes && width % 2 == 0) {
        let k = wide(&integers::<T>(keys * width, 2));
        check_gemv(isa, kernel, &Vec::from_iter(k.iter().copied().map(round)), &k, keys);
    }
}

fn gemv_of_blocks<T: Real>(isa: &Isa<T>, kernel: &Kernel) {
    let halves = |number: f32| f16::from_f32(number).to_le_bytes();
    for (&dtype, keys, blocks) in DType::BLOCKS.iter().flat_map(|dtype| {
        KEY_COUNTS.into_iter().flat_map(move |keys| (1..=3).map(move |blocks| (dtype, keys, blocks)))
    }) {
        with_block_format!(dtype, |B| {
            // Any codes, with scales and minimums that keep each product exact.
            let stored = Vec::from_iter((0..keys * blocks).map(|block| {
                let noise = integers::<f32>(32, block).try_into().unwrap();
                let mut bytes: [u8; size_of::<B>()] = transmute_block(B::from_f32(&noise));
                bytes[..2].copy_from_slice(&halves([1.0, -2.0, 0.5][block % 5 % 3]));
                if let Some(at) = B::LAYOUT.minimum {
                    bytes[at..at + 2].copy_from_slice(&halves(block as f32 % 7.0 - 4.0));
                }
                transmute_block::<_, B>(bytes)
            }));
            let values = Vec::from_iter(stored.iter().flat_map(B::to_f32).map(f64::from));
            check_gemv(isa, kernel, &stored, &values, keys);
        }, _ => unreachable!());
    }
}

/// Between a block and its bytes.
fn transmute_block<A, B>(from: A) -> B {
    assert_eq!(size_of::<A>(), size_of::<B>());
    // SAFETY: the sizes are equal, and any bytes are a block.
    unsafe { std::mem::transmute_copy(&from) }
}

fn the_online_softmax_sums_alike_wherever_a_tile_starts<T: Real>(isa: &Isa<T>) {
    let (width, scores) = (2 * isa.geometry.lanes, integers::<T>(2 * isa.geometry.lanes * 23, 1));
    let step = |hidden_lines: usize| {
        let mut tile = [vec![T::HIDDEN; hidden_lines * width], scores.clone()].concat();
        let (mut state, mut rescale) =
            (OnlineSoftmax { max: [T::ONE; _], sum: [T::of(3.0); _] }, [T::ZERO; _]);
        isa.routines.column_max(&tile, width, &mut rescale);
        isa.routines.exponentiate(&mut tile, width, &mut state, &mut rescale);
        (tile.split_off(hidden_lines * width), state, rescale)
    };
    let (weights, state, rescale) = step(0);
    let column = |lane| wide(&scores).into_iter().skip(lane).step_by(width);
    let max: Vec<_> = (0..width).map(|lane| column(lane).fold(1.0, f64::max)).collect();
    assert_eq!(wide(&state.max[..width]), max);
    assert_close(
        &weights,
        scores.iter().zip(max.iter().cycle()).map(|(score, max)| (score.to_f64() - max).exp()),
    );
    assert_close(&rescale, max.iter().map(|max| (1.0 - max).exp()));
    let sum = |lane| column(lane).chain([1.0; 3]).map(|score| (score - max[lane]).exp()).sum();
    assert_close(&state.sum, (0..width).map(sum));
    (1..6).for_each(|hidden_lines| assert_eq!(wide(&step(hidden_lines).1.sum), wide(&state.sum)));

    // The same scores as decode lays them out.
    let mut rows = vec![T::HIDDEN; width * DECODE_TILE];
    (0..scores.len()).for_each(|at| rows[at % width * DECODE_TILE + at / width] = scores[at]);
    let ([mut own_max, mut own_sum], mut values) = ([[T::ZERO; MAX_STRIP]; 2], vec![T::ONE; width * width]);
    isa.routines.exponentiate_rows(&mut rows, 23, &mut own_max, &mut own_sum);

    // Merged with the state that prefill started from, whose values are zero.
    let mut state = State { weighted: &mut values, max: &mut own_max, sum: &mut own_sum, stride: width };
    let (weighted, max_before, sum_before) =
        (&mut vec![T::ZERO; width * width], &mut [T::ONE; MAX_STRIP], &mut [T::of(3.0); MAX_STRIP]);
    let largest = wide(&state.max[..width]);
    isa.routines.merge(
        &mut state,
        &State { weighted, max: max_before, sum: sum_before, stride: width },
        width,
    );
    assert_close(state.sum, (0..width).map(sum));
    assert_close(state.weighted, (0..width * width).map(|at| (largest[at / width] - max[at / width]).exp()));
}

fn score_operations_and_their_derivatives<T: Real>(isa: &Isa<T>) {
    let (routines, width) = (isa.routines, 2 * isa.geometry.lanes);
    let (scores, other) = (integers::<T>(9 * width, 1), integers::<T>(9 * width + MAX_STRIP, 2));
    let after = |operation: &dyn Fn(&mut [T])| {
        let mut tile = scores.clone();
        operation(&mut tile);
        tile
    };
    let each = || wide(&scores).into_iter().enumerate().map(|(at, score)| (at / width, at % width, score));

    let capped = after(&|tile| routines.softcap(tile, T::of(5.0)));
    assert_close(&capped, each().map(|(.., score)| 5.0 * (score / 5.0).tanh()));
    let slopes = after(&|tile| routines.softcap_backward(tile, &capped, T::of(5.0)));
    assert_close(&slopes, each().map(|(.., score)| score / (score / 5.0).cosh().powi(2)));

    let distance = Ramp { start: lanes(&other[9..]), step: T::of(2.0) };
    let want = each().map(|(line, lane, score)| {
        score - other[lane].to_f64() * (other[9 + lane].to_f64() + 2.0 * line as f64).abs()
    });
    assert_close(&after(&|tile| routines.alibi(tile, width, &lanes(&other), &distance)), want);
    assert_close(
        &after(&|tile| routines.add_bias(tile, &other)),
        each().zip(&other).map(|((.., score), term)| score + term.to_f64()),
    );

    let [first, end] = [3, 11].map(|period| std::array::from_fn(|lane| (lane % period) as i32));
    let want = each().map(
        |(line, lane, score)| if (lane % 3..lane % 11).contains(&line) { score } else { f64::NEG_INFINITY },
    );
    assert_close(&after(&|tile| routines.hide_outside(tile, width, &first, &end)), want);

    let (rows, mut gradient) =
        (RowStats { max: [T::of(7.0); _], inverse: [T::of(0.25); _], delta: lanes(&other) }, scores.clone());
    let mut weights = scores.clone();
    routines.softmax_backward(&mut weights, &mut gradient, width, &rows, [T::of(2.0), T::of(0.5)]);
    assert_close(&weights, each().map(|(.., score)| (score - 7.0).exp() / 2.0));
    assert_close(
        &gradient,
        each().map(|(_, lane, score)| (score - 7.0).exp() / 8.0 * (score - other[lane].to_f64())),
    );
}

fn conversions_keep_every_value_and_pad_with_zeros<T: Real>(isa: &Isa<T>) {
    fn round_trip<T: Real, E: Element + PartialEq>(isa: &Isa<T>, width: usize, number: fn(f32) -> E) {
        let (values, stride) = (integers::<f32>(3 * width, 1), isa.geometry.padded(width + 1));
        let stored: Vec<E> = values.iter().map(|&value| number(value)).collect();
        let (mut wide_rows, mut back) = (vec![T::ONE; 3 * stride], vec![number(9.0); 3 * width]);
        isa.routines.widen(rows_of(&stored, 3, &mut Rows::new()), T::of(2.0), &mut wide_rows, stride);
        let want = |at: usize| {
            if at % stride < width { 2.0 * f64::from(values[at / stride * width + at % stride]) } else { 0.0 }
        };
        assert_eq!(wide(&wide_rows), (0..3 * stride).map(want).collect::<Vec<_>>());
        {
            let view = ViewMut::new(&mut back, &[3, width]).unwrap();
            // SAFETY: this is the only claim.
            let mut plane = unsafe { TensorMut::new(&view, Tensor::whole(view.view())).claim(0) };
            isa.routines.narrow(
                &wide_rows,
                stride,
                &[T::of(0.5); 3],
                &plane.list(&mut Rows::new(), 0..1, 0..3),
            );
        }
        assert!(back == stored, "{}", E::DTYPE);
    }
    for width in 1..40 {
        round_trip(isa, width, |value| value);
        round_trip(isa, width, f64::from);
        round_trip(isa, width, bf16::from_f32);
        round_trip(isa, width, f16::from_f32);
        round_trip(isa, width, F8E4M3::from_f32);
        round_trip(isa, width, F8E5M2::from_f32);

        let mut data = integers::<T>(2 * width, 1);
        assert!(isa.routines.all_finite(&data));
        data[width * 7 % (2 * width)] = T::of([f64::NAN, f64::INFINITY][width % 2]);
        assert!(!isa.routines.all_finite(&data));
    }
    let (lines, width) = (2 * isa.geometry.lanes, 3 * isa.geometry.lanes);
    let (from, mut to) = (integers::<T>(lines * width, 1), vec![T::ZERO; lines * width]);
    isa.routines.transpose(&from, lines, width, &mut to);
    assert_eq!(wide(&to), transposed(&wide(&from), lines));
}

fn summaries_cover_what_is_visible_and_what_must_be_read<T: Real>(isa: &Isa<T>) {
    // The keys shown, and then the granules of 64 keys that are visible and that have a hole.
    let rows = [
        (&[][..], 0, 0),
        (&[(70, 200)], 0b1110, 0),
        (&[(0, 3), (4, 64), (256, 300)], 0b1_0001, 0b1111),
        (&[(10, 70), (130, 140)], 0b111, 0b110),
    ];
    for (shown, visible, mixed) in rows {
        let flags: Vec<_> =
            (0..300).map(|key| shown.iter().any(|&(first, end)| (first..end).contains(&key))).collect();
        let terms: Vec<_> =
            flags.iter().map(|&shown| if shown { f16::ZERO } else { f16::NEG_INFINITY }).collect();
        for row in [rows_of(&flags, 1, &mut Rows::new()), rows_of(&terms, 1, &mut Rows::new())] {
            let mut got = [RowSummary::default()];
            isa.routines.summarise(row, 64, false, &mut got);
            let ends = (shown.first().map_or(0, |run| run.0), shown.last().map_or(0, |run| run.1));
            assert_eq!(((got[0].first, got[0].end), got[0].visible, got[0].mixed), (ends, visible, mixed));
            let is_crowded = |granule: &[bool]| granule.iter().filter(|&&shown| shown).count() > 21;
            assert!(
                flags.chunks(64).zip(0..).all(|(own, at)| is_crowded(own) == (got[0].crowded >> at & 1 == 1))
            );

            let mut bits = [u64::MAX, u64::MAX, 0, u64::MAX, u64::MAX];
            isa.routines.clear_hidden(row, &mut bits);
            let is_kept = |key: usize| flags.get(key) == Some(&true) && key / 64 != 2;
            assert!((0..5 * 64).all(|key| (bits[key / 64] >> (key % 64) & 1 == 1) == is_kept(key)));
        }
    }
}

fn operands_that_do_not_suit_are_a_panic<T: Real>(isa: &Isa<T>) {
    let (routines, numbers, ones) = (isa.routines, [0_i32; 16], [T::ONE; 16]);
    let misuses: [&dyn Fn(); 4] = [
        &|| routines.widen(rows_of(&numbers, 1, &mut Rows::new()), T::ONE, &mut [T::ZERO; 16], 16),
        &|| routines.widen(rows_of(&ones, 1, &mut Rows::new()), T::ONE, &mut [T::ZERO; 15], 16),
        &|| routines.add_bias(&mut [T::ZERO; 32], &ones),
        &|| routines.transpose(&ones, 16, 16, &mut [T::ZERO; 256]),
    ];
    for misuse in misuses {
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(misuse)).is_err());
    }
}
