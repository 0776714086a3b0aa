//! Stable bits, borrowed threads, interrupts and the floating-point state.

use std::hint::black_box;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use eaves::{DType, ErrorKind, Executor, KvCache, Options, View, ViewMut};
use proptest::prelude::*;

use crate::backward::{check_backward, check_gradients, gradients, trainable};
use crate::case::{Case, Inputs, Pattern, Types, label};
use crate::strategy::{self, cases, for_all};
use crate::tensor::Tensor;

fn flushes_denormals() -> bool {
    (black_box(f32::MIN_POSITIVE) / 2.0).to_bits() == 0
}

/// Runs each worker on a fresh thread, last first and one at a time, and checks the state it is left in.
#[derive(Default)]
struct Host {
    regions: AtomicUsize,
}

impl Executor for Host {
    fn threads(&self) -> usize {
        3
    }

    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
        self.regions.fetch_add(1, Relaxed);
        for worker in (0..workers).rev() {
            let on_host_thread = || {
                work(worker);
                assert!(!flushes_denormals());
            };
            thread::scope(|scope| drop(scope.spawn(on_host_thread)));
        }
    }
}

fn threaded_cases() -> impl Strategy<Value = Case> {
    cases(prop_oneof![strategy::tile_edges(), strategy::chunk_edges(), strategy::many_queries()])
}

pub fn assert_same_on_any_threads(inputs: &Inputs, bits: impl Fn(&Options<'_>) -> Vec<u64>) {
    let host = Host::default();
    for path in inputs.case.paths() {
        let alone = bits(&path.clone().threads(1));
        for other in [path.clone().threads(2), path.clone().threads(19), path.executor(&host)] {
            let plan = inputs.plan(&other);
            assert!(bits(&other) == alone, "{} differs on {} threads", label(&plan), plan.threads);
        }
    }
}

#[test]
fn forward_bits_do_not_depend_on_the_threads() {
    for_all(50, threaded_cases(), |case| {
        let inputs = case.inputs();
        assert_same_on_any_threads(&inputs, |path| {
            let answer = inputs.run(path);
            [answer.out.bits(), answer.lse.bits()].concat()
        });
    });
}

#[test]
fn backward_bits_do_not_depend_on_the_threads() {
    for_all(20, threaded_cases(), |case| {
        let inputs = trainable(case).inputs();
        assert_same_on_any_threads(&inputs, |path| {
            gradients(&inputs, path).iter().flatten().flat_map(Tensor::bits).collect()
        });
    });
}

#[test]
fn nor_do_those_of_decode_wherever_its_keys_are_cut() {
    for (keys, window, run) in [(5000, None, 0), (9001, Some(6000), 0), (20_000, None, 300)] {
        let mut case = Case::plain([1, 6, 2, 1, keys, 32, 32]);
        case.variant.window.0 = window;
        case.variant.mask = (run > 0).then_some(Pattern { spans: [false, false, false, true], run });
        let inputs = case.inputs();
        for path in case.paths() {
            let [alone, shared @ ..] = [1, 2, 3, 7, 23, 64].map(|threads| {
                let answer = inputs.run(&path.clone().threads(threads));
                [answer.out.bits(), answer.stats.bits()]
            });
            assert!(shared.iter().all(|bits| *bits == alone), "{keys} keys");
        }
        inputs.check_forward();
    }
}

#[test]
fn nor_does_what_a_cache_stores() {
    let inputs = Case::plain([3, 2, 2, 1, 700, 64, 32]).inputs();
    let (k, v, host) = (inputs.k.view(), inputs.v.view(), Host::default());
    for dtype in [DType::F32, DType::Q8_0] {
        let stored = |options: &Options<'_>| {
            let mut cache = KvCache::new(3, 2, 64, 32, dtype).unwrap();
            cache.append_with(&k, &v, Some(&[5, 0, 128]), options).unwrap();
            let earlier = cache.clone();
            cache.append_with(&k, &v, Some(&[700, 300, 1]), options).unwrap();
            [cache, earlier].map(|cache| {
                let longest = *cache.lengths().iter().max().unwrap();
                let [mut k, mut v] =
                    [64, 32].map(|width| Tensor::full(DType::F32, &[3, 2, longest, width], 0.0));
                cache.read(k.view_mut(), v.view_mut()).unwrap();
                [k.bits(), v.bits()]
            })
        };
        let alone = stored(&Options::new().threads(1));
        assert!(
            stored(&Options::new().threads(5)) == alone && stored(&Options::new().executor(&host)) == alone
        );
    }
    assert!(host.regions.into_inner() > 0);
}

#[test]
fn an_executor_that_panics_leaves_a_cache_as_it_was() {
    /// Panics in its second region, which has the values.
    struct Failing(AtomicUsize);
    impl Executor for Failing {
        fn threads(&self) -> usize {
            2
        }

        fn run(&self, _: usize, work: &(dyn Fn(usize) + Sync)) {
            if self.0.fetch_add(1, Relaxed) == 1 {
                resume_unwind(Box::new(()));
            }
            work(0);
        }
    }
    let [ones, twos] = [1.0, 2.0].map(|value| Tensor::full(DType::F32, &[1, 2, 1000, 64], value));
    let mut cache =
        KvCache::new(1, 2, 64, 64, DType::F16).unwrap().with_scales(Some(&[2.0]), Some(&[4.0])).unwrap();
    let host = Failing(AtomicUsize::new(0));
    let append = || cache.append_with(&ones.view(), &ones.view(), None, &Options::new().executor(&host));
    assert!(catch_unwind(AssertUnwindSafe(append)).is_err());
    assert_eq!((cache.lengths(), cache.scales()), (&[0][..], [Some(&[2.0][..]), Some(&[4.0][..])]));

    cache.append(&twos.view(), &twos.view(), None).unwrap();
    let [mut k, mut v] = [ones.clone(), ones];
    cache.read(k.view_mut(), v.view_mut()).unwrap();
    assert!(k.values() == twos.values() && v.values() == twos.values());
}

/// One thread takes these in several large blocks, and many take them cell by cell.
#[test]
fn nor_do_they_over_many_tiles_of_keys() {
    for (sizes, causal) in [([1, 2, 1, 600, 1300, 16, 24], false), ([1, 3, 1, 1100, 1100, 8, 8], true)] {
        for dtype in [DType::F32, DType::BF16] {
            let mut case = Case { types: Types::all(dtype), ..Case::plain(sizes) };
            case.variant.causal = causal;
            let inputs = case.inputs();
            assert_same_on_any_threads(&inputs, |path| {
                gradients(&inputs, path).iter().flatten().flat_map(Tensor::bits).collect()
            });
            check_gradients(inputs);
        }
    }
}

#[test]
fn the_gradient_of_a_bias_for_each_query_has_the_bits_of_one_thread() {
    // Five heads make blocks of rows end in the middle of a query, so two blocks have a part of its gradient.
    for sinks in [false, true] {
        let mut case = Case::plain([1, 5, 1, 128, 256, 64, 64]);
        case.variant.bias = Some((Pattern { spans: [false, false, true, false], run: 7 }, DType::F32));
        case.variant.sinks = sinks;
        let inputs = case.inputs();
        assert_same_on_any_threads(&inputs, |path| gradients(&inputs, path)[3].as_ref().unwrap().bits());
        check_backward(case);
    }
}

#[test]
fn an_items_bits_do_not_depend_on_its_batch() {
    for_all(50, threaded_cases(), |mut case| {
        (case.sizes.batch, case.variant.dropout) = (3, false);
        let batch = case.inputs();
        let last_item = |all: &Tensor| {
            let values = all.values();
            let shape = [&[1], &all.shape[1..]].concat();
            Tensor::dense(all.dtype, &shape, &values[values.len() - values.len() / all.shape[0]..])
        };
        let mut alone = batch.clone();
        alone.case.sizes.batch = 1;
        let tensors = [&mut alone.q, &mut alone.k, &mut alone.v]
            .into_iter()
            .chain(&mut alone.mask)
            .chain(&mut alone.bias);
        tensors.for_each(|tensor| *tensor = last_item(tensor));
        alone.kv_lens.iter_mut().chain(&mut alone.q_offset).for_each(|list| drop(list.drain(..2)));
        for path in case.paths() {
            assert!(
                last_item(&batch.run(&path).out).bits() == alone.run(&path).out.bits(),
                "{}",
                label(&batch.plan(&path))
            );
        }
    });
}

#[test]
fn many_threads_may_call_at_once() {
    let inputs = Case::plain([2, 4, 2, 100, 200, 32, 32]).inputs();
    let want = inputs.run(&Options::new().threads(1)).out.bits();
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                (0..10).for_each(|_| assert!(inputs.run(&Options::new().threads(3)).out.bits() == want))
            });
        }
    });
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn denormals_are_flushed_on_every_thread_unless_kept() {
    let mut inputs = Case::plain([2, 8, 8, 128, 128, 32, 32]).inputs();
    inputs.q = Tensor::full(DType::F32, &inputs.q.shape, 0.0);
    inputs.v = Tensor::full(DType::F32, &inputs.v.shape, 2_f64.powi(-135));
    let host = Host::default();
    for (backend, flush) in
        eaves::backends().into_iter().flat_map(|backend| [(backend, true), (backend, false)])
    {
        let path = Options::new().backend(backend).flush_denormals(flush);
        for path in [path.clone().threads(1), path.clone().threads(4), path.executor(&host)] {
            let want = if flush { 0.0 } else { 2_f64.powi(-135) };
            assert!(
                inputs.run(&path).out.values().iter().all(|&value| value == want),
                "{backend}, flush: {flush}"
            );
            assert!(!flushes_denormals());
        }
    }
    assert!(host.regions.into_inner() > 0);
}

#[test]
fn an_interrupt_ends_a_long_call_and_restores_every_thread() {
    // A million keys and queries, all the same row: far more work than a test could wait for.
    const TOKENS: usize = 1 << 20;
    let (row, mut out, host, caller) =
        ([0.5_f32; 64], vec![0_f32; TOKENS], Host::default(), thread::current().id());
    let [wide, narrow] = [64, 1].map(|width| View::strided(&row, 0, &[TOKENS, width], &[0, 1]).unwrap());
    let polls = AtomicUsize::new(0);
    let second_poll = || {
        assert!(thread::current().id() == caller && !flushes_denormals());
        polls.fetch_add(1, Relaxed) % 2 == 1
    };
    for path in [Options::new().threads(1), Options::new(), Options::new().executor(&host)] {
        let out = ViewMut::new(&mut out, &[TOKENS, 1]).unwrap();
        let error = eaves::attention(&wide, &wide, &narrow, out, &path.interrupt(&second_poll)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Interrupted);
        assert!(!flushes_denormals());
    }
    assert_eq!(polls.into_inner(), 6);
}

#[test]
fn a_task_over_millions_of_keys_is_interrupted_and_keeps_its_bits() {
    // Key `i` starts at element `i`, so that keys differ and take little memory.
    const KEYS: usize = 3_000_000;
    let data: Vec<f32> = (0..KEYS + 64).map(|at| (at as f32 * 0.37).sin()).collect();
    let rows = |count, step| View::strided(&data, 0, &[count, 64], &[step, 1]).unwrap();
    let run = |keys: &View<'_>, options: &Options<'_>| {
        let mut out = [0_f32; 16 * 64];
        let outcome =
            eaves::attention(&rows(16, 64), keys, keys, ViewMut::new(&mut out, &[16, 64])?, options);
        outcome.map(|()| out.map(f32::to_bits))
    };
    let alone = Options::new().threads(1);
    let error = run(&rows(1 << 27, 0), &alone.clone().interrupt(&|| true)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Interrupted);
    let keys = rows(KEYS, 1);
    assert!(run(&keys, &alone).unwrap() == run(&keys, &alone.interrupt(&|| false)).unwrap());
}
