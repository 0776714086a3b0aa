//! The forward pass through each of its entry points.

use eaves::{Compute, DType, Options};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::backward::check_gradients;
use crate::case::{Answer, Case, Inputs, Sizes, Types, Variant};
use crate::reference::{self, Expected};
use crate::strategy::{self, cases, for_all};
use crate::tensor::{Layout, Random, Tensor};

#[test]
fn across_tile_edges() {
    for_all(500, cases(strategy::tile_edges()), |case| case.inputs().check_forward());
}

#[test]
fn across_key_chunks() {
    for_all(100, cases(strategy::chunk_edges()), |case| case.inputs().check_forward());
}

#[test]
fn across_blocks_of_queries() {
    for_all(40, cases(strategy::many_queries()), |case| case.inputs().check_forward());
}

#[test]
fn with_wide_heads() {
    for_all(60, cases(strategy::wide_heads()), |case| case.inputs().check_forward());
}

#[test]
fn every_small_count_of_queries_and_keys() {
    for (queries, keys) in (0..=66).flat_map(|queries| (0..=18).map(move |keys| (queries, keys))) {
        Case::plain([1, 1, 1, queries, keys, 3, keys + queries % 2]).inputs().check_forward();
    }
}

#[test]
fn values_that_end_within_a_vector() {
    // Five rows go as four and one, and those take a tile's keys in parts.
    for (width, queries) in (17..150).step_by(3).flat_map(|width| [(width, 1), (width, 5)]) {
        Case::plain([1, 1, 1, queries, 70, 8, width]).inputs().check_forward();
    }
}

#[test]
fn a_nan_key_reaches_exactly_the_rows_that_see_it() {
    for_all(150, (cases(strategy::tile_edges()), any::<usize>()), |(mut case, key)| {
        case.variant.causal = true;
        let (keys, mut inputs) = (case.sizes.keys, case.inputs());
        inputs.overwrite_keys([f64::NAN; 2], |row| row % keys == key % keys);
        inputs.check_forward();
    });
}

#[test]
fn a_hidden_value_has_no_effect_however_large() {
    for_all(
        60,
        (cases(strategy::tile_edges()), select(&[1e36, 2e37, 3.39e38, f32::MAX as f64][..])),
        |(mut case, huge)| {
            (case.variant.causal, case.variant.kv_lens, case.types.kv) = (true, true, case.types.wide());
            let mut inputs = case.inputs();
            let expected = reference::attention(&inputs, None);
            inputs.overwrite_keys([huge, -huge], |key| !expected.seen[key]);
            for path in case.paths() {
                inputs.run(&path).assert_matches(&expected, &inputs.plan(&path));
            }
        },
    );
}

#[test]
fn an_infinite_value_reaches_exactly_the_elements_that_it_is_summed_into() {
    for_all(100, cases(prop_oneof![4 => strategy::tile_edges(), 1 => strategy::wide_heads()]), |mut case| {
        (case.variant.dropout, case.variant.alibi, case.types.kv) = (false, false, case.types.q);
        let (mut inputs, mut random) = (case.inputs(), Random(case.seed));
        let (old, odd) = (inputs.v.values(), [f64::INFINITY, f64::NEG_INFINITY, f64::NAN]);
        let rarity = 3 * case.sizes.keys;
        let value = |at| *odd.get(random.below(rarity)).unwrap_or(&old[at]);
        inputs.v = Tensor::from_fn(inputs.v.dtype, &inputs.v.shape, case.layouts[1], value);
        inputs.check_forward();
    });
}

/// Past 16,384 keys, a row of a mask is summarised in segments.
#[test]
fn masks_with_long_gaps_over_many_keys() {
    let islands = || {
        vec(
            (select(&[0, 16_383, 16_384, 20_000, 32_767, 49_152, 49_999][..]), 0..200_usize, 0..200_usize),
            0..4,
        )
    };
    for_all(
        12,
        (vec(islands(), 1..3), vec(islands(), 0..2), select(&[1, 20][..])),
        |(masks, biases, group)| {
            let dense = |rows: &[Vec<(usize, usize, usize)>], dtype, hidden: f64| {
                Tensor::from_fn(dtype, &[1, 1, rows.len(), 50_000], Layout::RowMajor, |at| {
                    let (row, key) = (&rows[at / 50_000], at % 50_000);
                    let shown = row
                        .iter()
                        .any(|&(middle, before, after)| key + before >= middle && key < middle + after);
                    if shown { f64::from(dtype == DType::Bool) } else { hidden }
                })
            };
            let case = Case::plain([1, group, 1, masks.len(), 50_000, 2, 2]);
            let mut inputs = Inputs { mask: Some(dense(&masks, DType::Bool, 0.0)), ..case.inputs() };
            inputs.bias = (!biases.is_empty()).then(|| dense(&biases, DType::F32, f64::NEG_INFINITY));
            inputs.clone().check_forward();
            check_gradients(inputs);
        },
    );
}

#[test]
fn leading_axes_broadcast_and_k_and_v_may_differ_in_heads() {
    for queries in [1, 37] {
        let random = &mut Random(1);
        let shapes: [&[usize]; 3] = [&[2, 1, 6, queries, 8], &[3, 2, 50, 8], &[3, 50, 5]];
        let [q, k, v] = shapes.map(|shape| Tensor::random(DType::F32, shape, Layout::RowMajor, random));
        // Writes out one matrix for each of the 2 x 3 x 6 heads.
        let expanded = |from: &Tensor, matrix_of: fn(usize) -> usize| {
            let (values, [rows, width]) = (from.values(), *from.shape.last_chunk().unwrap());
            let value = |at| values[matrix_of(at / (rows * width)) * rows * width + at % (rows * width)];
            Tensor::from_fn(DType::F32, &[6, 6, rows, width], Layout::RowMajor, value)
        };
        let mut inputs = Case::plain([6, 6, 6, queries, 50, 8, 5]).inputs();
        inputs.q = expanded(&q, |head| head / 18 * 6 + head % 6);
        inputs.k = expanded(&k, |head| head % 18 / 3);
        inputs.v = expanded(&v, |head| head % 6 / 2);

        let (q, k, v, options) = (q.view(), k.view(), v.view(), Options::new());
        let shape = eaves::output_shape(&q, &k, &v, &options).unwrap();
        assert_eq!(shape, [2, 3, 6, queries, 5]);
        let mut out = Tensor::nan(DType::F32, &shape, Layout::RowMajor);
        eaves::attention(&q, &k, &v, out.view_mut(), &options).unwrap();
        out.assert_close("out", &reference::attention(&inputs, None).out, |_| 4e-6);
    }
}

/// Spreads k or v over pages in the order of `table`. Unused slots and one spare page hold NaN.
fn paged(dense: &Tensor, table: &[f64], page_size: usize, layout: Layout) -> Tensor {
    let (&[_, heads, keys, width], values) = (&dense.shape[..], dense.values()) else { unreachable!() };
    let (shape, per_item) = ([table.len() + 1, heads, page_size, width], keys.div_ceil(page_size));
    let mut pages = vec![f64::NAN; shape.iter().product()];
    for (row, values) in values.chunks(width).enumerate() {
        let (item, head, key) = (row / keys / heads, row / keys % heads, row % keys);
        let page = table[item * per_item + key / page_size] as usize;
        pages[((page * heads + head) * page_size + key % page_size) * width..][..width]
            .copy_from_slice(values);
    }
    Tensor::new(dense.dtype, &shape, layout, &pages)
}

#[test]
fn paged_keys() {
    let sizes = prop_oneof![4 => strategy::tile_edges(), 1 => strategy::chunk_edges()];
    for_all(100, (cases(sizes), select(&[1, 5, 16, 128, 200][..])), |(mut case, page_size)| {
        let per_item = case.sizes.keys.div_ceil(page_size);
        case.sizes.keys = per_item * page_size;
        case.variant.kv_lens = true;
        let (mut inputs, batch) = (case.inputs(), case.sizes.batch);
        let expected = reference::attention(&inputs, None);
        inputs.overwrite_keys([f64::NAN; 2], |key| !expected.seen[key]);

        let mut table: Vec<f64> = (1..=batch * per_item).map(|page| page as f64).collect();
        let mut random = Random(case.seed);
        (1..table.len()).for_each(|at| table.swap(at, random.below(at + 1)));
        inputs.k = paged(&inputs.k, &table, page_size, case.layouts[1]);
        inputs.v = paged(&inputs.v, &table, page_size, case.layouts[1]);
        let used = |at: usize| {
            ((at % per_item * page_size) as i64) < inputs.kv_lens.as_ref().unwrap()[at / per_item]
        };
        let dtype = [DType::I32, DType::I64][random.below(2)];
        let table = Tensor::from_fn(dtype, &[batch, per_item], case.layouts[2], |at| {
            if used(at) { table[at] } else { -1.0 }
        });
        let table = table.view();
        for path in case.paths() {
            let path = path.page_table(&table);
            inputs.run(&path).assert_matches(&expected, &inputs.plan(&path));
        }
    });
}

/// `[H, tokens, width]` to `[tokens, H, width]`.
fn token_major(values: &[f64], heads: usize, width: usize) -> impl Iterator<Item = f64> {
    let tokens = values.len() / heads / width;
    (0..values.len())
        .map(move |at| values[(at / width % heads * tokens + at / width / heads) * width + at % width])
}

#[test]
fn packed_sequences() {
    let lengths = vec((prop_oneof![0..3_usize, 0..80_usize], prop_oneof![0..3_usize, 0..300_usize]), 1..5);
    for_all(80, (cases(strategy::small()), lengths), |(mut case, lengths)| {
        case.variant = Variant {
            mask: None,
            bias: None,
            kv_lens: false,
            q_offset: false,
            dropout: false,
            ..case.variant
        };
        let (n, shared) = (case.sizes, case.inputs());
        let (mut packed, mut expected) = ([(); 3].map(|()| Vec::new()), Expected::default());
        let (mut cu_queries, mut cu_keys) = (vec![0], vec![0]);
        for (item, &(queries, keys)) in lengths.iter().enumerate() {
            let sizes = Sizes { batch: 1, queries, keys, ..n };
            let Inputs { case, q, k, v, .. } = Case { sizes, seed: item as u64, ..case.clone() }.inputs();
            for (all, part) in packed.iter_mut().zip([&q, &k, &v]) {
                all.extend(token_major(&part.values(), part.shape[1], part.shape[3]));
            }
            let alone = reference::attention(&Inputs { case, q, k, v, ..shared.clone() }, None);
            expected.out.extend(token_major(&alone.out, n.heads, n.value_width));
            expected.lse.extend(token_major(&alone.lse, n.heads, 1));
            cu_queries.push(cu_queries[item] + queries as i64);
            cu_keys.push(cu_keys[item] + keys as i64);
        }
        let [queries, keys] = [&cu_queries, &cu_keys].map(|sums| sums[lengths.len()] as usize);
        let inputs = Inputs {
            q: Tensor::new(case.types.q, &[queries, n.heads, n.width], case.layouts[0], &packed[0]),
            k: Tensor::new(case.types.kv, &[keys, n.kv_heads, n.width], case.layouts[1], &packed[1]),
            v: Tensor::new(case.types.kv, &[keys, n.kv_heads, n.value_width], case.layouts[1], &packed[2]),
            ..shared
        };
        for path in case.paths() {
            let (path, wide) = (path.varlen(&cu_queries, &cu_keys), case.types.wide());
            let mut answer = Answer {
                out: Tensor::nan(case.types.out, &[queries, n.heads, n.value_width], case.layouts[0]),
                lse: Tensor::nan(wide, &[queries, n.heads], case.layouts[2]),
                stats: Tensor::nan(wide, &[queries, n.heads, 2], case.layouts[2]),
            };
            let (q, k, v) = (inputs.q.view(), inputs.k.view(), inputs.v.view());
            inputs.with_options(&path, |o| eaves::attention(&q, &k, &v, answer.outputs(), &o)).unwrap();
            answer.assert_matches(&expected, &inputs.plan(&path));
        }
    });
}

#[test]
fn merging_parts_gives_the_whole() {
    for_all(80, (cases(strategy::small()), 1..4_usize), |(mut case, parts)| {
        case.variant.mask = None;
        let whole = case.inputs();
        let compute = if case.types.q == DType::F64 { Compute::Auto } else { Compute::F32 };
        let (keys, path) = (case.sizes.keys, &Options::new().compute(compute));
        let part = |part| {
            let mask =
                Tensor::from_fn(DType::Bool, &[keys], Layout::RowMajor, |key| f64::from(key % parts == part));
            let mut inputs = Inputs { mask: Some(mask), sinks: None, ..whole.clone() };
            inputs.case.types.out = case.types.wide();
            inputs.run(path)
        };
        let parts: Vec<_> = (0..parts).map(part).collect();
        let (outs, lses): (Vec<_>, Vec<_>) =
            parts.iter().map(|part| (part.out.view(), part.lse.view())).unzip();
        let mut merged = case.empty_outputs();
        let options = crate::case::set(path.clone(), whole.sinks.as_deref(), Options::sinks);
        eaves::merge(&outs, &lses, merged.out.view_mut(), merged.lse.view_mut(), &options).unwrap();
        merged.assert_matches(&reference::attention(&whole, None), &whole.plan(path));
    });
}

#[test]
fn dropout_has_one_pattern_on_every_path_and_the_stated_rate() {
    for queries in [1, 70] {
        let case = Case::plain([2, 8, 4, queries, 260, 1, 1]);
        let pattern = case.inputs().dropout_factors(&Options::new());
        for path in case.paths() {
            assert!(case.inputs().dropout_factors(&path) == pattern);
        }
        let mean = pattern.iter().sum::<f64>() / pattern.len() as f64;
        assert!((mean - 1.0).abs() < 4.0 * (1.0 / 3.0 / pattern.len() as f64).sqrt(), "{mean}");
        let rows: Vec<_> = pattern.chunks(260).collect();
        assert!((1..rows.len()).all(|row| !rows[..row].contains(&rows[row])), "two rows share a pattern");
        assert!(Case { seed: 1, ..case }.inputs().dropout_factors(&Options::new()) != pattern);
    }
}

/// Backward recomputes the scores from a copy of the keys, and relies on this.
#[test]
fn decode_gives_the_same_bits_for_transposed_keys() {
    [[1, 200, 64], [2, 128, 40], [3, 97, 72], [7, 300, 128], [4, 70, 50]]
        .into_iter()
        .for_each(check_transposed_keys);
}

pub fn check_transposed_keys([heads, keys, width]: [usize; 3]) {
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let case = Case { types: Types::all(dtype), ..Case::plain([1, heads, 1, 1, keys, width, 32]) };
        let dense = case.inputs();
        let k = Tensor::new(dtype, &dense.k.shape, Layout::Transposed, &dense.k.values());
        let transposed = Inputs { k, ..dense.clone() };
        for path in dense.case.paths() {
            let [want, got] = [&dense, &transposed].map(|inputs| inputs.run(&path).stats.bits());
            assert!(want == got, "{dtype} at width {width}");
        }
    }
}
