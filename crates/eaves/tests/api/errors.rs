//! Bad input is refused by name, before anything is written, and never with a panic.

use eaves::DType::{Bool, F8E4M3, F16, F32, F64, I32};
use eaves::ErrorKind::{self, Type, Unsupported, Value};
use eaves::{Backend, Compute, DType, Options, Outputs, View, ViewMut};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::case::set;
use crate::strategy::for_all;
use crate::tensor::Tensor;

const SHAPES: [&[usize]; 4] = [&[2, 4, 3, 8], &[2, 2, 5, 8], &[2, 2, 5, 6], &[2, 4, 3, 6]];
const UNWRITTEN: f64 = 7.0;

/// q, k, v and out for a valid call.
fn arrays() -> [Tensor; 4] {
    SHAPES.map(|shape| Tensor::full(F32, shape, UNWRITTEN))
}

#[track_caller]
fn assert_refused([q, k, v, mut out]: [Tensor; 4], options: Options<'_>, kind: ErrorKind, word: &str) {
    let before = out.bits();
    let error = eaves::attention(&q.view(), &k.view(), &v.view(), out.view_mut(), &options).unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(word),
        "{error:?} is not a {kind:?} about {word}"
    );
    assert_eq!(out.bits(), before);
}

#[test]
fn bad_arrays() {
    let faults: [(usize, DType, &[usize], _, _); 11] = [
        (0, F32, &[8], Value, "q"),
        (0, F8E4M3, SHAPES[0], Type, "q"),
        (0, F64, SHAPES[0], Type, "f64"),
        (1, F32, &[2, 2, 5, 7], Value, "7"),
        (1, F32, &[2, 3, 5, 8], Value, "head"),
        (1, F32, &[2, 0, 5, 8], Value, "head"),
        (1, F32, &[3, 2, 5, 8], Value, "broadcast"),
        (2, F32, &[2, 2, 9, 6], Value, "9"),
        (2, F16, SHAPES[2], Type, "f16"),
        (3, F32, &[2, 4, 3, 8], Value, "out"),
        (3, I32, SHAPES[3], Type, "out"),
    ];
    for (which, dtype, shape, kind, word) in faults {
        let mut arrays = arrays();
        arrays[which] = Tensor::full(dtype, shape, 1.0);
        assert_refused(arrays, Options::new(), kind, word);
    }
}

#[test]
fn bad_options() {
    let [bools, floats, short] =
        [(Bool, 5), (F32, 5), (Bool, 4)].map(|(dtype, len)| Tensor::full(dtype, &[len], 1.0));
    let [table, outside] = [1.0, 2.0].map(|page| Tensor::full(I32, &[2, 1], page));
    let [bools, floats, short, table, outside] =
        [&bools, &floats, &short, &table, &outside].map(Tensor::view);
    let o = Options::new;
    assert_refused(arrays(), o().mask(&floats), Type, "mask");
    assert_refused(arrays(), o().bias(&bools), Type, "bias");
    let faults = [
        (o().mask(&short), "mask"),
        (o().kv_lens(&[5, 6]), "kv_lens"),
        (o().kv_lens(&[-1]), "kv_lens"),
        (o().q_offset(&[0, 0, 0]), "q_offset"),
        (o().softcap(0.0), "softcap"),
        (o().softcap(f64::NAN), "softcap"),
        (o().alibi_slopes(&[1.0; 3]), "alibi_slopes"),
        (o().sinks(&[1.0; 5]), "sinks"),
        (o().dropout(1.5, 0), "dropout"),
        (o().k_scale(&[0.0]), "k_scale"),
        (o().k_scale(&[1.0; 3]), "k_scale"),
        (o().v_scale(&[1.0, f64::INFINITY]), "v_scale"),
        (o().threads(0), "threads"),
        (o().page_table(&table), "kv_lens"),
        (o().page_table(&outside).kv_lens(&[1]), "page_table"),
    ];
    for (options, word) in faults {
        assert_refused(arrays(), options, Value, word);
    }
    for lengths in [&[0, 5, 4][..], &[0, 2, 5], &[-1, 2, 4], &[0, 4], &[]] {
        let packed = [(); 4].map(|()| Tensor::full(F32, &[4, 2, 8], UNWRITTEN));
        assert_refused(packed, o().varlen(lengths, &[0, 2, 4]), Value, "cu_seqlens");
    }
}

#[test]
fn what_the_cpu_lacks_is_an_error_that_names_the_choices() {
    let mut all = [Backend::Avx2, Backend::Neon].into_iter();
    let missing = all.find(|backend| !eaves::backends().contains(backend)).unwrap();
    assert_refused(arrays(), Options::new().backend(missing), Unsupported, "portable");
    assert_refused(
        arrays(),
        Options::new().backend(Backend::Portable).compute(Compute::BF16),
        Unsupported,
        "f32",
    );
}

#[test]
fn an_output_may_not_overlap_itself() {
    let ([q, k, v, _], mut data) = (arrays(), [0_f32; 200]);
    for strides in [[0, 18, 6, 1], [72, 18, 5, 1]] {
        let out = ViewMut::strided(&mut data, 0, SHAPES[3], &strides).unwrap();
        let error = eaves::attention(&q.view(), &k.view(), &v.view(), out, &Options::new()).unwrap_err();
        assert!(error.to_string().contains("overlap"), "{error}");
    }
}

#[test]
fn a_view_stays_within_its_slice() {
    let data = [0_f32; 6];
    View::strided(&data, 5, &[2, 3], &[-3, -1]).unwrap();
    View::strided(&data, 4, &[2, 3], &[-3, -1]).unwrap_err();
    View::strided(&data, 1, &[2, 3], &[3, 1]).unwrap_err();
    View::strided(&data, 0, &[3], &[isize::MIN]).unwrap_err();
    View::new(&data, &[usize::MAX, 2]).unwrap_err();
    View::new(&data, &[5]).unwrap_err();
}

#[test]
fn extreme_options_on_odd_shapes_give_an_error_or_a_whole_output() {
    fn rarely<S: Strategy>(strategy: S) -> impl Strategy<Value = Option<S::Value>> {
        proptest::option::weighted(0.2, strategy)
    }
    let shape = || vec(select(&[0, 1, 2, 2, 2, 2, 2, 2, 2, 2][..]), 1..6);
    let integers = || rarely(vec(select(&[i64::MIN, -1, 0, 1, 2, i64::MAX][..]), 1..3));
    let side = || rarely(select(&[0, i64::MAX as usize, usize::MAX][..]));
    let options =
        (integers(), integers(), side(), side(), any::<bool>(), rarely(select(&[1, usize::MAX][..])));
    let accepted = std::cell::Cell::new(0);
    for_all(
        3000,
        ([shape(), shape(), shape()], options),
        |(shapes, (kv_lens, q_offset, left, right, causal, threads))| {
            let arrays = shapes.map(|shape| Tensor::full(F32, &shape, 1.0));
            let [q, k, v] = arrays.each_ref().map(Tensor::view);
            let o = set(Options::new().causal(causal).window(left, right), threads, Options::threads);
            let o = set(set(o, kv_lens.as_deref(), Options::kv_lens), q_offset.as_deref(), Options::q_offset);
            if let Ok(shape) = eaves::output_shape(&q, &k, &v, &o) {
                let mut out = Tensor::full(F32, &shape, UNWRITTEN);
                eaves::attention(&q, &k, &v, Outputs::new(out.view_mut()), &o).unwrap();
                assert!(out.values().iter().all(|&value| value == 0.0 || (value - 1.0).abs() < 1e-6));
                accepted.set(accepted.get() + 1);
            }
        },
    );
    assert!(accepted.get() > 0, "every call was refused");
}
