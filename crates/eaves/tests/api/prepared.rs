//! A plan that is made once and run on many inputs.

use eaves::{Backend, Compute, DType, ErrorKind, Gradients, Options, Prepared, Saved, View, ViewMut};
use proptest::prelude::*;

use crate::backward::{gradients, trainable, upstream};
use crate::case::{Case, Inputs};
use crate::reference;
use crate::strategy::{self, cases, for_all};
use crate::tensor::{Layout, Tensor};

#[test]
fn each_layer_gets_the_bits_of_a_plain_call() {
    for_all(30, cases(prop_oneof![strategy::tile_edges(), strategy::chunk_edges()]), |case| {
        let first = trainable(case).inputs();
        // Another layer has its own data, layouts, slopes, sinks, scales and seed.
        let layouts = [Layout::HeadsInside, Layout::Gapped, first.case.layouts[2]];
        let Inputs { kv_lens, q_offset, .. } = first.clone();
        let mut layer = Inputs {
            kv_lens,
            q_offset,
            ..Case { layouts, seed: !first.case.seed, ..first.case.clone() }.inputs()
        };
        (layer.mask, layer.bias) = (first.mask.clone(), first.bias.clone());
        for path in layer.case.paths() {
            let (mut answer, [d_out, d_lse]) = (layer.case.empty_outputs(), upstream(&layer.case));
            let mut d_k = Tensor::nan(layer.k.dtype, &layer.k.shape, Layout::RowMajor);
            layer.with_options(&path, |options| {
                let planned = options.clone().threads(7).scale(3.0).dropout(0.0, 0);
                let plan =
                    Prepared::new(&first.q.view(), &first.k.view(), &first.v.view(), &planned).unwrap();
                let [q, k, v] = [&layer.q, &layer.k, &layer.v].map(Tensor::view);
                plan.attention(&q, &k, &v, answer.outputs(), &options).unwrap();
                let [out, stats, d_out, d_lse] =
                    [&answer.out, &answer.stats, &d_out, &d_lse].map(Tensor::view);
                let saved = Saved::new(&q, &k, &v, &out, &stats, &d_out).d_lse(&d_lse);
                plan.backward(&saved, Gradients::new().k(d_k.view_mut()), &options).unwrap();
            });
            let plain = layer.run(&path);
            assert!(answer.out.bits() == plain.out.bits() && answer.lse.bits() == plain.lse.bits());
            assert!(d_k.bits() == gradients(&layer, &path)[1].as_ref().unwrap().bits());
        }
    });
}

#[test]
fn heads_that_were_planned_together_take_their_own_scales() {
    for sizes in [[1, 8, 8, 1, 2000, 32, 32], [20, 8, 8, 12, 12, 8, 8]] {
        let mut case = Case { layouts: [Layout::HeadsInside; 3], ..Case::plain(sizes) };
        case.variant.kv_scales = true;
        let (inputs, mut answer, path) = (case.inputs(), case.empty_outputs(), Options::new().threads(1));
        let [q, k, v] = [&inputs.q, &inputs.k, &inputs.v].map(Tensor::view);
        let plan = Prepared::new(&q, &k, &v, &path).unwrap();
        inputs.with_options(&path, |options| plan.attention(&q, &k, &v, answer.outputs(), &options)).unwrap();
        answer.assert_matches(&reference::attention(&inputs, None), &inputs.plan(&path));
    }
}

#[test]
fn whatever_the_plan_rests_on_must_stay_the_same() {
    let [x, longer, wider] =
        [[2, 4, 8], [2, 5, 8], [2, 4, 9]].map(|shape| Tensor::full(DType::F32, &shape, 1.0));
    let (halves, flags, twin) = (Tensor::full(DType::F16, &x.shape, 1.0), [true; 16], vec![true; 16]);
    let [x, longer, wider, halves] = [&x, &longer, &wider, &halves].map(Tensor::view);
    let [mask, copy] = [&flags[..], &twin].map(|flags| View::new(flags, &[4, 4]).unwrap());
    let (turned, bias) =
        (View::strided(&flags, 0, &[4, 4], &[1, 4]).unwrap(), View::new(&[0_f32], &[1]).unwrap());
    let o = || Options::new().mask(&mask).backend(Backend::Portable);
    let plan = Prepared::new(&x, &x, &x, &o()).unwrap();
    let refuses = |[q, k, v]: [&View<'_>; 3], options: Options<'_>, name: &str| {
        let shape = eaves::output_shape(q, k, v, &options).unwrap();
        let mut out = vec![7_f32; shape.iter().product()];
        let error = plan.attention(q, k, v, ViewMut::new(&mut out, &shape).unwrap(), &options).unwrap_err();
        assert!(error.kind() == ErrorKind::Value && error.to_string().starts_with(name), "{error}");
        assert!(out.iter().all(|&value| value == 7.0));
    };
    let unmasked = || Options::new().backend(Backend::Portable);
    refuses([&longer, &x, &x], unmasked(), "the shape of q");
    refuses([&x, &longer, &longer], unmasked(), "the shapes of k and v");
    refuses([&x, &x, &wider], o(), "the shapes of k and v");
    refuses([&x, &halves, &halves], o(), "the types");
    let changes = [
        (unmasked(), "mask"),
        (o().mask(&copy), "mask"),
        (o().mask(&turned), "mask"),
        (o().bias(&bias), "bias"),
        (o().causal(true), "causal"),
        (o().window(None, Some(1)), "window"),
        (o().kv_lens(&[3]), "kv_lens"),
        (o().q_offset(&[1]), "q_offset"),
        (o().compute(Compute::Int16), "compute"),
        (o().flush_denormals(false), "flush_denormals"),
    ];
    changes.into_iter().for_each(|(options, name)| refuses([&x; 3], options, name));
    for backend in eaves::backends().into_iter().filter(|&backend| backend != Backend::Portable) {
        refuses([&x; 3], o().backend(backend), "the back end");
    }
}
