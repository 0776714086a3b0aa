//! `KvCache` against plain lists of rows.

use eaves::{
    DType, ErrorKind, F8E4M3, KvCache, Options, Q4_0, ScoreFunction, SparseSum, TileIndices, View, ViewMut,
};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::case::{Case, Inputs, Sizes};
use crate::reference;
use crate::strategy::{self, cases, for_all};
use crate::tensor::{Layout, Random, Tensor};

/// For each item, the seed of each token's keys and values.
#[derive(Clone)]
struct Model(Vec<Vec<u64>>);

impl Model {
    fn longest(&self) -> usize {
        self.0.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// k and v, with values that every storage type holds exactly, and `padding` past each length.
    fn arrays(&self, case: &Case, tokens: usize, padding: f64) -> [Tensor; 2] {
        let n = case.sizes;
        [(n.width, 0), (n.value_width, 1 << 20)].map(|(width, salt)| {
            Tensor::from_fn(
                case.types.wide(),
                &[self.0.len(), n.kv_heads, tokens, width],
                case.layouts[1],
                |at| {
                    let (item, head, token) = (
                        at / width / tokens / n.kv_heads,
                        at / width / tokens % n.kv_heads,
                        at / width % tokens,
                    );
                    let value = |seed| {
                        Random(seed + (salt + head * width + at % width) as u64).below(13) as f64 / 4.0 - 1.5
                    };
                    self.0[item].get(token).map_or(padding, value)
                },
            )
        })
    }

    fn assert_held_by(&self, cache: &KvCache, case: &Case) {
        let lengths: Vec<usize> = self.0.iter().map(Vec::len).collect();
        assert_eq!(cache.lengths(), lengths);
        let [k, v] = self.arrays(case, self.longest(), 0.0);
        let [mut read_k, mut read_v] =
            [&k, &v].map(|like| Tensor::nan(like.dtype, &like.shape, case.layouts[0]));
        cache.read(read_k.view_mut(), read_v.view_mut()).unwrap();
        assert!(read_k.values() == k.values() && read_v.values() == v.values());

        let mut case = Case {
            sizes: Sizes { batch: lengths.len(), keys: self.longest(), ..case.sizes },
            ..case.clone()
        };
        case.variant.kv_scales = false;
        case.variant.dropout = false;
        let without_lengths = Inputs { k, v, kv_lens: None, ..case.inputs() };
        let kv_lens = Some(lengths.iter().map(|&length| length as i64).collect());
        let mut dense = Inputs { kv_lens, ..without_lengths.clone() };
        let expected = reference::attention(&dense, None);
        [dense.k, dense.v] =
            [&dense.k, &dense.v].map(|real| Tensor::dense(case.types.kv, &real.shape, &real.values()));
        for path in case.paths() {
            let mut answer = case.empty_outputs();
            without_lengths
                .with_options(&path, |o| cache.attend(&dense.q.view(), answer.outputs(), &o))
                .unwrap();
            answer.assert_matches(&expected, &dense.plan(&path));
        }
    }
}

#[derive(Clone, Debug)]
enum Step {
    Append { tokens: usize, ragged: bool },
    Crop,
    KeepLast,
    Reorder { batch: usize },
}

fn apply(step: &Step, cache: &mut KvCache, model: &mut Model, case: &Case, random: &mut Random) {
    let batch = model.0.len();
    match *step {
        Step::Append { tokens, ragged } => {
            let counts: Vec<_> =
                (0..batch).map(|_| if ragged { random.below(tokens + 1) } else { tokens } as i64).collect();
            let new = Model(
                counts.iter().map(|&n| (0..n).map(|_| random.below(1 << 30) as u64).collect()).collect(),
            );
            let [k, v] = new.arrays(case, tokens, f64::NAN);
            cache.append(&k.view(), &v.view(), ragged.then_some(&counts)).unwrap();
            model.0.iter_mut().zip(new.0).for_each(|(item, new)| item.extend(new));
        }
        Step::Crop => {
            model.0.iter_mut().for_each(|item| item.truncate(random.below(item.len() + 1)));
            cache.crop(&model.0.iter().map(|item| item.len() as i64).collect::<Vec<_>>()).unwrap();
        }
        Step::KeepLast => {
            let most: Vec<_> = model.0.iter().map(|item| random.below(item.len() * 5 / 4 + 2)).collect();
            cache.keep_last(&most.iter().map(|&most| most as i64).collect::<Vec<_>>()).unwrap();
            for (item, most) in model.0.iter_mut().zip(most) {
                item.drain(..item.len().saturating_sub(most));
            }
        }
        Step::Reorder { batch: new_batch } => {
            let indices: Vec<_> = (0..new_batch).map(|_| random.below(batch) as i64).collect();
            cache.reorder(&indices).unwrap();
            model.0 = indices.iter().map(|&index| model.0[index as usize].clone()).collect();
        }
    }
}

#[test]
fn follows_appends_crops_drops_and_reorders_and_leaves_its_clones_alone() {
    let append = (prop_oneof![0..3_usize, 0..400_usize], any::<bool>());
    let step = prop_oneof![
        3 => append.prop_map(|(tokens, ragged)| Step::Append { tokens, ragged }),
        1 => Just(Step::Crop),
        2 => Just(Step::KeepLast),
        1 => (1..4_usize).prop_map(|batch| Step::Reorder { batch }),
    ];
    for_all(50, (cases(strategy::small()), vec(step, 1..10)), |(case, steps)| {
        let (n, random) = (case.sizes, &mut Random(case.seed));
        let scale = case.variant.kv_scales.then_some(&[0.5][..]);
        let cache = KvCache::new(n.batch, n.kv_heads, n.width, n.value_width, case.types.kv).unwrap();
        let (mut cache, mut model) =
            (cache.with_scales(scale, scale).unwrap(), Model(vec![Vec::new(); n.batch]));
        let (early, late) = steps.split_at(steps.len() / 2);
        early.iter().for_each(|step| apply(step, &mut cache, &mut model, &case, random));
        let (cloned_cache, cloned_model) = (cache.clone(), model.clone());
        late.iter().for_each(|step| apply(step, &mut cache, &mut model, &case, random));
        model.assert_held_by(&cache, &case);
        cloned_model.assert_held_by(&cloned_cache, &case);
    });
}

#[test]
fn a_refused_change_leaves_it_as_it_was() {
    let case = Case::plain([2, 2, 2, 1, 0, 4, 4]);
    let (mut cache, mut model) = (KvCache::new(2, 2, 4, 4, DType::F32).unwrap(), Model(vec![Vec::new(); 2]));
    apply(&Step::Append { tokens: 3, ragged: false }, &mut cache, &mut model, &case, &mut Random(0));
    let [good, narrow] = [4, 3].map(|width| Tensor::nan(DType::F32, &[2, 2, 1, width], Layout::RowMajor));
    cache.append(&good.view(), &narrow.view(), None).unwrap_err();
    cache.append(&good.view(), &good.view(), Some(&[1, 2])).unwrap_err();
    cache.crop(&[1, 4]).unwrap_err();
    cache.crop(&[1, -1]).unwrap_err();
    cache.keep_last(&[1, -1]).unwrap_err();
    cache.reorder(&[1, 2]).unwrap_err();
    model.assert_held_by(&cache, &case);
}

#[test]
fn a_sliding_cache_stays_small_and_gives_what_a_whole_one_does() {
    let (random, token) = (&mut Random(3), [1, 2, 1, 32]);
    // Integer products would round the weights tile by tile, and the tiles differ.
    let options =
        Options::new().compute(eaves::Compute::F32).window(Some(150), Some(0)).alibi_slopes(&[0.01, 0.1]);
    let mut caches = [(); 2].map(|()| KvCache::new(1, 2, 32, 32, DType::Q8_0).unwrap());
    for _ in 0..700 {
        let [q, k, v] = [(); 3].map(|()| Tensor::random(DType::F32, &token, Layout::RowMajor, random));
        let [whole, sliding] = caches.each_mut().map(|cache| {
            let mut out = Tensor::nan(DType::F32, &token, Layout::RowMajor);
            cache.append(&k.view(), &v.view(), None).unwrap();
            cache.attend(&q.view(), out.view_mut(), &options).unwrap();
            out.values()
        });
        assert!(whole.iter().zip(&sliding).all(|(a, b)| (a - b).abs() < 1e-5));
        caches[1].keep_last(&[150]).unwrap();
        assert!(caches[1].bytes() <= 3 * 2 * 128 * 2 * size_of::<eaves::Q8_0>());
    }
    caches[1].keep_last(&[i64::MAX]).unwrap();
    assert_eq!(caches[1].lengths(), [150]);
    caches[1].keep_last(&[0]).unwrap();
    assert_eq!(caches[1].bytes(), 0);
}

#[test]
fn keys_and_values_may_have_different_types() {
    let types = [DType::F32, DType::BF16, DType::F16, DType::F8E4M3, DType::Q8_0, DType::Q4_1];
    for (index, pair) in types.iter().flat_map(|&k| types.map(|v| [k, v])).enumerate() {
        let (queries, value_width) =
            ([1, 70][index % 5 % 2], if DType::BLOCKS.contains(&pair[1]) { 32 } else { 20 });
        let case = Case::plain([1, 4, 2, queries, 140, 64, value_width]);
        let given = case.inputs();
        let [mixed, of_keys, of_values] = [pair, [pair[0], DType::F32], [DType::F32, pair[1]]].map(|pair| {
            let cache = KvCache::new_mixed(1, 2, 64, value_width, pair).unwrap();
            let mut cache = cache.with_rotation(index % 2 == 0, index % 3 == 0).unwrap();
            cache.append(&given.k.view(), &given.v.view(), None).unwrap();
            let [mut k, mut v] =
                [&given.k, &given.v].map(|x| Tensor::nan(x.dtype, &x.shape, Layout::RowMajor));
            cache.read(k.view_mut(), v.view_mut()).unwrap();
            (cache, k, v)
        });
        let (cache, k, v) = mixed;
        assert!(
            cache.dtypes() == pair && k.values() == of_keys.1.values() && v.values() == of_values.2.values()
        );
        let mut out = Tensor::nan(DType::F32, &[1, 4, queries, value_width], Layout::RowMajor);
        cache.attend(&given.q.view(), out.view_mut(), &Options::new().compute(eaves::Compute::F32)).unwrap();
        let expected = reference::attention(&Inputs { k, v, ..given.clone() }, None).out;
        assert!(out.values().iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5), "{pair:?}");
    }
    let refused = KvCache::new_mixed(1, 1, 32, 32, [DType::F64, DType::F32]).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Type);
}

#[test]
fn stored_elements_of_different_types_go_out_and_in() {
    let new = || KvCache::new_mixed(1, 1, 2, 1, [DType::F32, DType::F8E4M3]).unwrap();
    let (mut first, mut second, shapes) = (new(), new(), [[1, 1, 1, 2], [1, 1, 1, 1]]);
    let (k, v) =
        (View::new(&[0.1_f32, 0.2], &shapes[0]).unwrap(), View::new(&[1.01_f32], &shapes[1]).unwrap());
    first.append(&k, &v, None).unwrap();
    assert_eq!(second.append_stored(&k, &v, None).unwrap_err().kind(), ErrorKind::Type);
    let stored = |cache: &KvCache| {
        let (mut k, mut v) = ([0.0_f32; 2], [F8E4M3::from_f32(0.0)]);
        let views = (ViewMut::new(&mut k, &shapes[0]).unwrap(), ViewMut::new(&mut v, &shapes[1]).unwrap());
        cache.read_stored(views.0, views.1).unwrap();
        (k, v)
    };
    let (k, v) = stored(&first);
    second
        .append_stored(&View::new(&k, &shapes[0]).unwrap(), &View::new(&v, &shapes[1]).unwrap(), None)
        .unwrap();
    let (k, v) = stored(&second);
    assert_eq!((k, v[0].to_f32()), ([0.1, 0.2], 1.0));
}

#[test]
fn stored_blocks_go_in_and_out_bit_for_bit_at_any_strides() {
    let (shape, lengths, mut random) = ([2, 1, 130, 2], [130, 5], Random(1));
    let mut byte = || random.below(256) as u8;
    let blocks: Vec<_> =
        (0..520).map(|_| Q4_0 { scale: [byte(), byte()], codes: std::array::from_fn(|_| byte()) }).collect();
    let mut cache = KvCache::new(2, 1, 64, 64, DType::Q4_0).unwrap();
    let given = View::new(&blocks, &shape).unwrap();
    cache.append_stored(&given, &given, Some(&lengths)).unwrap();

    let (mut k, mut v) = (vec![blocks[0]; 520], vec![blocks[0]; 520]);
    let transposed = ViewMut::strided(&mut v, 0, &shape, &[260, 260, 1, 130]).unwrap();
    cache.read_stored(ViewMut::new(&mut k, &shape).unwrap(), transposed).unwrap();
    for (at, &block) in blocks.iter().enumerate() {
        let (item, token, column) = (at / 260, at / 2 % 130, at % 2);
        let expected = if token < lengths[item] as usize { block } else { Q4_0::default() };
        assert_eq!([k[at], v[item * 260 + column * 130 + token]], [expected; 2]);
    }

    let numbers = View::new(&[0.0_f32; 4], &[2, 1, 1, 2]).unwrap();
    assert_eq!(cache.append_stored(&numbers, &numbers, None).unwrap_err().kind(), ErrorKind::Type);
    let narrow = View::new(&blocks[..2], &[2, 1, 1, 1]).unwrap();
    assert_eq!(cache.append_stored(&narrow, &narrow, None).unwrap_err().kind(), ErrorKind::Value);
    assert_eq!(cache.lengths(), [130, 5]);
}

#[test]
fn rotation_changes_what_is_stored_and_not_the_result() {
    let mut random = Random(2);
    let numbers: Vec<f64> = (0..9 * 24).map(|_| random.below(200) as f64 / 100.0 - 1.0).collect();
    let (shape, options) = ([1, 1, 9, 24], Options::new().causal(true));
    let rows = View::new(&numbers, &shape).unwrap();
    let [plain, rotated] = [false, true].map(|rotate| {
        let mut cache =
            KvCache::new(1, 1, 24, 24, DType::F64).unwrap().with_rotation(rotate, rotate).unwrap();
        cache.append(&rows, &rows, None).unwrap();
        let [mut out, mut k, mut v] = [[0.0; 9 * 24]; 3];
        cache.attend(&rows, ViewMut::new(&mut out, &shape).unwrap(), &options).unwrap();
        cache
            .read_stored(ViewMut::new(&mut k, &shape).unwrap(), ViewMut::new(&mut v, &shape).unwrap())
            .unwrap();
        (out, k)
    });
    assert!(plain.0.iter().zip(rotated.0).all(|(a, b): (&f64, f64)| (a - b).abs() < 1e-13));
    for (at, stored) in rotated.1.into_iter().enumerate() {
        let sign = |column: usize| if (at & column).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
        let sum: f64 = (0..8).map(|column| sign(column) * plain.1[at / 8 * 8 + column]).sum();
        assert!((stored - sum / 8.0_f64.sqrt()).abs() < 1e-13);
    }
}

#[test]
fn a_wrong_shape_is_told_what_may_vary() {
    let mut cache = KvCache::new(1, 3, 64, 64, DType::F32).unwrap();
    let zeros = [0.0_f32; 384];
    let [flat, one, two] = [&[3, 1, 64][..], &[1, 3, 1, 64], &[1, 3, 2, 64]]
        .map(|shape| View::new(&zeros[..shape.iter().product()], shape).unwrap());
    let mut message = |k, v| cache.append(k, v, None).unwrap_err().to_string();
    assert_eq!(message(&flat, &flat), "k has shape [3, 1, 64], but needs [1, 3, n, 64]");
    assert_eq!(message(&one, &flat), "v has shape [3, 1, 64], but needs [1, 3, n, 64]");
    assert_eq!(message(&one, &two), "v has shape [1, 3, 2, 64], but needs [1, 3, 1, 64]");
}

#[test]
fn an_overflow_is_refused_before_anything_changes() {
    let (fitting, beyond) = ([448.0_f32, f32::INFINITY], [1.0_f32, 1000.0]);
    let [fitting, beyond] = [&fitting, &beyond].map(|row| View::new(row, &[1, 1, 1, 2]).unwrap());
    let mut cache = KvCache::new(1, 1, 2, 2, DType::F8E4M3).unwrap();
    assert!(cache.append(&fitting, &beyond, None).unwrap_err().to_string().contains("times v_scale"));
    assert_eq!((cache.lengths(), cache.bytes()), (&[0][..], 0));

    let mut codes = [F8E4M3(1); 2];
    let mut convert = |from| {
        eaves::convert(from, ViewMut::new(&mut codes, &[1, 1, 1, 2]).unwrap(), &Options::new())
            .map(|()| codes)
    };
    assert_eq!(convert(&fitting).unwrap(), [F8E4M3(0x7e), F8E4M3(0x7f)]);
    assert_eq!(convert(&beyond).unwrap_err().kind(), ErrorKind::Value);
    assert_eq!(codes, [F8E4M3(0x7e), F8E4M3(0x7f)]);
}

/// Squares each score, so that a shift shows.
struct Square;

impl ScoreFunction<f32> for Square {
    fn apply(&self, _: &TileIndices<'_>, scores: &mut [f32]) {
        scores.iter_mut().for_each(|score| *score *= *score);
    }

    fn differentiate(&self, _: &TileIndices<'_>, _: &[f32], _: &mut [f32], _: &mut SparseSum) {
        unreachable!("a cache has no backward")
    }
}

#[test]
fn centred_keys_are_real_to_a_score_function_and_survive_packing() {
    let keys = [9.0_f32, 10.0, 11.0, 20.0, 0.0, 0.0];
    let new = || KvCache::new(2, 1, 1, 1, DType::F16).unwrap().with_centering(true).unwrap();
    let (mut cache, given) = (new(), View::new(&keys, &[2, 1, 3, 1]).unwrap());
    cache.append(&given, &given, Some(&[3, 1])).unwrap();
    assert_eq!(cache.centers(), [10.0, 20.0]);

    let [mut k, mut v] = [[eaves::f16::ZERO; 4]; 2];
    cache
        .read_stored(ViewMut::new(&mut k, &[1, 4, 1]).unwrap(), ViewMut::new(&mut v, &[1, 4, 1]).unwrap())
        .unwrap();
    assert_eq!(k.map(f32::from), [-1.0, 0.0, 1.0, 0.0]);
    let [k, v] = [&k, &v].map(|rows| View::new(rows, &[1, 4, 1]).unwrap());
    let mut twin = new().with_centers(cache.centers()).unwrap();
    assert!(twin.append_stored(&k, &v, Some(&[3, 2])).unwrap_err().to_string().contains("add up to 5"));
    twin.append_stored(&k, &v, Some(&[3, 1])).unwrap();

    let (q, mut out) = (View::new(&[0.1_f32; 2], &[2, 1, 1, 1]).unwrap(), [0.0_f32; 2]);
    twin.attend(&q, ViewMut::new(&mut out, &[2, 1, 1, 1]).unwrap(), &Options::new().score_function(&Square))
        .unwrap();
    let weights = [0.81_f32, 1.0, 1.21].map(f32::exp);
    let expected = weights.iter().zip(keys).map(|(weight, value)| weight * value).sum::<f32>()
        / weights.iter().sum::<f32>();
    assert!((out[0] - expected).abs() < 1e-5 && out[1] == 20.0);
}
