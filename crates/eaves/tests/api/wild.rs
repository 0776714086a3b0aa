//! Calls of any rank, shape, strides, types and options, many of them mistaken.
//!
//! Each runs on scattered arrays and on dense copies, on different threads. Both must be refused alike, with
//! nothing written, or give the same bits with everything written.

use std::cell::Cell;

use eaves::DType::{BF16, Bool, F8E4M3, F8E5M2, F16, F32, F64, I32, I64};
use eaves::{DType, Gradients, KvCache, Options, Outputs, Saved};
use proptest::prelude::any;

use crate::case::set;
use crate::strategy::for_all;
use crate::tensor::{Random, Tensor};

const UNWRITTEN: f64 = 12_288.0;

/// The outcome of each step of a call: its name, and its bits or its error's kind.
type Record = Vec<(&'static str, Result<Vec<u64>, eaves::ErrorKind>)>;

struct Dice {
    random: Random,
    scatters: bool,
    record: Record,
}

impl Dice {
    fn one_in(&mut self, count: usize) -> bool {
        self.random.below(count) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.below(choices.len())]
    }

    fn mostly<T: Copy>(&mut self, right: T, wrong: &[T]) -> T {
        if self.one_in(50) { self.pick(wrong) } else { right }
    }

    fn size(&mut self, choices: &[usize]) -> usize {
        let size = self.pick(choices);
        self.mostly(size, &[0])
    }

    fn sometimes<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.one_in(5).then(|| make(self))
    }

    fn reals(&mut self, count: usize) -> Option<Vec<f64>> {
        self.sometimes(|dice| {
            let count = dice.mostly(count, &[0, count + 1]);
            (0..count).map(|_| dice.mostly(0.75, &[0.0, -1.0, f64::NAN, f64::INFINITY])).collect()
        })
    }

    fn integers(&mut self, count: usize, most: usize) -> Vec<i64> {
        let count = self.mostly(count, &[0, 1, count + 1]);
        let one = |dice: &mut Self| {
            let right = dice.random.below(most + 1) as i64;
            dice.mostly(right, &[-1, most as i64 + 1, i64::MIN, i64::MAX])
        };
        (0..count).map(|_| one(self)).collect()
    }

    /// The shape with some of its first `axes` axes set to one or left out.
    fn broadcast(&mut self, shape: &[usize], axes: usize) -> Vec<usize> {
        let skipped = if self.one_in(6) { self.random.below(axes + 1) } else { 0 };
        let sizes = shape.iter().enumerate().skip(skipped);
        sizes.map(|(axis, &size)| if axis < axes && self.one_in(5) { 1 } else { size }).collect()
    }

    fn array(
        &mut self,
        dtype: DType,
        shape: &[usize],
        repeats: bool,
        value: impl Fn(&mut Random) -> f64,
    ) -> Tensor {
        let (dtype, mut shape) = (self.mostly(dtype, &[F32, F64, BF16, F8E5M2, Bool, I32]), shape.to_vec());
        match self.random.below(100) {
            0 => shape.insert(0, 2),
            1 if !shape.is_empty() => drop(shape.pop()),
            2 if !shape.is_empty() => {
                let axis = self.random.below(shape.len());
                shape[axis] += 1;
            }
            _ => {}
        }
        let scattered = Tensor::scattered(dtype, &shape, repeats, &mut self.random, value);
        if self.scatters { scattered } else { Tensor::dense(dtype, &shape, &scattered.values()) }
    }

    fn input(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        self.array(dtype, shape, true, |random| random.between(-1.5, 1.5))
    }

    fn output(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        self.array(dtype, shape, false, |_| UNWRITTEN)
    }

    /// Records a step that writes `outputs`, and says whether it was accepted.
    fn step<const N: usize>(
        &mut self,
        name: &'static str,
        outputs: &mut [Tensor; N],
        call: impl FnOnce([eaves::ViewMut<'_>; N]) -> eaves::Result<()>,
    ) -> bool {
        let values = |outputs: &[Tensor; N]| outputs.iter().flat_map(Tensor::values).collect::<Vec<_>>();
        let before = values(outputs);
        let outcome = call(outputs.each_mut().map(Tensor::view_mut));
        let after = values(outputs);
        match &outcome {
            Ok(()) => assert!(!after.contains(&UNWRITTEN), "{name} left an element unwritten"),
            Err(error) => assert!(after == before, "{name} wrote before it said: {error}"),
        }
        let bits = after.iter().map(|&x| if x.is_nan() { u64::MAX } else { (x + 0.0).to_bits() });
        self.record.push((name, outcome.as_ref().map(|()| bits.collect()).map_err(eaves::Error::kind)));
        outcome.is_ok()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Dense,
    Paged,
    Packed,
    Cached,
}

fn call(seed: u64, scatters: bool) -> Record {
    let d = &mut Dice { random: Random(seed), scatters, record: Vec::new() };
    let form = d.pick(&[Form::Dense, Form::Dense, Form::Dense, Form::Paged, Form::Packed, Form::Cached]);
    let axes = if form == Form::Dense { d.pick(&[0, 1, 1, 2, 4]) } else { 1 };
    let batch: Vec<usize> = (0..axes).map(|_| d.size(&[1, 1, 2])).collect();
    let (items, kv_heads) = (batch.iter().product::<usize>(), d.size(&[1, 1, 2]));
    let (heads, queries) = (kv_heads * d.pick(&[1, 1, 3]), d.size(&[1, 1, 2, 5, 17, 49, 70]));
    let mut keys = d.size(&[1, 3, 16, 17, 63, 65, 129, 129, 520]);
    let [width, value_width] = [(); 2].map(|()| d.size(&[1, 3, 8, 15, 16, 17, 32]));
    let dtype = d.pick(&[F32, F32, BF16, F16, F64]);
    let wide = if dtype == F64 { F64 } else { F32 };
    let stored = if dtype != F64 && d.one_in(4) { d.pick(&[F32, BF16, F16, F8E4M3, F8E5M2]) } else { dtype };

    let page = d.pick(&[1, 7, 16]);
    let mut shape = |heads, length, width, is_key| match form {
        Form::Dense => d.broadcast(&[&batch[..], &[heads, length, width]].concat(), axes),
        Form::Packed => vec![length, heads, width],
        Form::Paged if is_key => vec![3, heads, page, width],
        _ => vec![items, heads, length, width],
    };
    let shapes = [
        shape(heads, queries, width, false),
        shape(kv_heads, keys, width, true),
        shape(kv_heads, keys, value_width, true),
    ];
    let appended = if form == Form::Cached { dtype } else { stored };
    let inputs = [d.input(dtype, &shapes[0]), d.input(appended, &shapes[1]), d.input(appended, &shapes[2])];
    let [q, k, v] = inputs.each_ref().map(Tensor::view);

    let table = (form == Form::Paged).then(|| {
        keys = keys.next_multiple_of(page);
        let (dtype, pages) = (d.pick(&[I32, I64]), d.mostly(3, &[4]));
        d.array(dtype, &[items, keys / page], true, |random| random.below(pages) as f64)
    });
    let ends = [queries, keys].map(|tokens| [vec![0], d.integers(1, tokens), vec![tokens as i64]].concat());
    let scores = [&batch[..], &[heads, queries, keys]].concat();
    let [mask, bias] = [(Bool, 0.0), (d.pick(&[F32, F16, F64]), f64::NEG_INFINITY)].map(|(dtype, hidden)| {
        d.sometimes(|d| {
            let (shape, shown) = (d.broadcast(&scores, scores.len()), d.pick(&[0.0, 1.0, 1.0]));
            d.array(dtype, &shape, true, |random| if random.below(4) == 0 { hidden } else { shown })
        })
    });
    let kv_lens = (form == Form::Paged || d.one_in(8)).then(|| d.integers(items, keys));
    let q_offset = d.sometimes(|d| d.integers(items, keys));
    let [slopes, sinks, k_scale, v_scale] = [heads, heads, kv_heads, 1].map(|count| d.reals(count));
    let [left, right] = [(); 2].map(|()| d.sometimes(|d| d.pick(&[0, 1, 20, 200, usize::MAX])));
    let [table_view, mask_view, bias_view] =
        [&table, &mask, &bias].map(|array| array.as_ref().map(Tensor::view));

    let backend = d.pick(&eaves::backends());
    let mut o = Options::new().backend(backend).threads(if scatters { 3 } else { 1 });
    o = set(o, d.sometimes(|d| d.pick(&backend.compute_types())), Options::compute);
    let kernels =
        Vec::from_iter(eaves::available_kernels().into_iter().filter(|kernel| kernel.backend() == backend));
    o = set(o, d.sometimes(|d| d.pick(&kernels)), Options::kernel);
    o = o.causal(d.one_in(3)).window(left, right).flush_denormals(!d.one_in(5));
    o = o.dropout(d.sometimes(|d| d.mostly(0.5, &[1.0, -0.5, f64::NAN])).unwrap_or(0.0), seed);
    o = set(o, d.sometimes(|d| d.mostly(-0.25, &[0.0, f64::NAN, f64::INFINITY])), Options::scale);
    o = set(o, d.sometimes(|d| d.mostly(2.0, &[0.0, 1e-300, f64::INFINITY])), Options::softcap);
    o = set(set(o, mask_view.as_ref(), Options::mask), bias_view.as_ref(), Options::bias);
    o = set(set(o, kv_lens.as_deref(), Options::kv_lens), q_offset.as_deref(), Options::q_offset);
    o = set(set(o, slopes.as_deref(), Options::alibi_slopes), sinks.as_deref(), Options::sinks);
    o = set(o, table_view.as_ref(), Options::page_table);
    if form == Form::Packed {
        o = o.varlen(&ends[0], &ends[1]);
    }
    let mut cache = None;
    if form == Form::Cached {
        let made = KvCache::new(items, kv_heads, width, value_width, stored);
        let Ok(made) = made.and_then(|made| made.with_scales(k_scale.as_deref(), v_scale.as_deref())) else {
            return Vec::new();
        };
        cache = Some(filled_cache(d, made, [&k, &v], keys));
    } else {
        o = set(set(o, k_scale.as_deref(), Options::k_scale), v_scale.as_deref(), Options::v_scale);
    }

    let guess = || [&batch[..], &[heads, queries, value_width]].concat();
    let shape = eaves::output_shape(&q, &k, &v, &o).unwrap_or_else(|_| guess());
    let rows = &shape[..shape.len() - 1];
    let mut results = [d.output(dtype, &shape), d.output(wide, rows), d.output(wide, &[rows, &[2]].concat())];
    let accepted =
        d.step(if cache.is_some() { "attend" } else { "forward" }, &mut results, |[out, lse, stats]| {
            let outputs = Outputs::new(out).lse(lse).stats(stats);
            match &cache {
                Some(cache) => cache.attend(&q, outputs, &o),
                None => eaves::attention(&q, &k, &v, outputs, &o),
            }
        });
    if accepted && cache.is_none() {
        let upstream = [d.input(dtype, &shape), d.input(wide, rows)];
        let ([out, lse, stats], [d_out, d_lse]) =
            (results.each_ref().map(Tensor::view), upstream.each_ref().map(Tensor::view));
        let saved = Saved::new(&q, &k, &v, &out, &stats, &d_out).d_lse(&d_lse);
        let mut gradients = inputs.each_ref().map(|input| d.output(dtype, &input.shape));
        d.step("backward", &mut gradients, |[q, k, v]| {
            eaves::backward(&saved, Gradients::new().q(q).k(k).v(v), &o)
        });
        if let Some(bias) = &bias {
            let mut gradient = [d.output(bias.dtype, &bias.shape)];
            d.step("backward", &mut gradient, |[bias]| {
                eaves::backward(&saved, Gradients::new().bias(bias), &o)
            });
        }
        let (mut merged, outs, lses) =
            ([d.output(dtype, &shape), d.output(wide, rows)], [out, d_out], [lse, d_lse]);
        d.step("merge", &mut merged, |[out, lse]| eaves::merge(&outs, &lses, out, lse, &o));
    }
    std::mem::take(&mut d.record)
}

/// Makes a few changes, each of which may be refused, and records what the cache then holds.
fn filled_cache(d: &mut Dice, mut cache: KvCache, [k, v]: [&eaves::View<'_>; 2], keys: usize) -> KvCache {
    let items = cache.lengths().len();
    for change in [0, d.random.below(4), d.random.below(4)] {
        let (before, list) =
            (cache.clone(), d.integers(items, if change == 3 { items.saturating_sub(1) } else { keys }));
        let accepted = d.step("change", &mut [], |[]| match change {
            0 => cache.append(k, v, None),
            1 => cache.append(k, v, Some(&list)),
            2 => cache.crop(&list),
            _ => cache.reorder(&list),
        });
        assert!(accepted || (cache.lengths(), cache.bytes()) == (before.lengths(), before.bytes()));
    }
    let (items, longest) = (cache.lengths().len(), cache.lengths().iter().copied().max().unwrap_or(0));
    let mut dense = [cache.head_dim(), cache.value_dim()]
        .map(|width| d.output(F32, &[items, cache.kv_heads(), longest, width]));
    d.step("read", &mut dense, |[k, v]| cache.read(k, v));
    cache
}

#[test]
fn scattered_arrays_give_what_dense_ones_do() {
    let (accepted, refused) = (Cell::new(0), Cell::new(0));
    for_all(1000, any::<u64>(), |seed| {
        let (scattered, dense) = (call(seed, true), call(seed, false));
        assert_eq!(scattered.len(), dense.len());
        for (scattered, dense) in scattered.iter().zip(&dense) {
            assert!(scattered == dense, "{} differs", dense.0);
            let count = if dense.1.is_ok() { &accepted } else { &refused };
            count.set(count.get() + 2);
        }
    });
    let (accepted, refused) = (accepted.get(), refused.get());
    println!("{accepted} calls accepted and {refused} refused");
    assert!(accepted > refused / 4 && refused > accepted / 10, "the mix of good and bad calls is off");
}
