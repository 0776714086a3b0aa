use eaves::DType;

use super::case::{Case, HEADS, PLAIN};
use super::graphs::dtypes;
use crate::operation::Operation;
use crate::operation::attention::sparse::Gathering;

const MASKS: [[usize; 2]; 5] = [[1, 1], [1, 4], [HEADS, 4], [2, 1], [3, 2]];

fn check_variants(base: Case) {
    let alibi = Case { max_bias: 8.0, ..base };
    [base, alibi, Case { softcap: -0.7, ..base }, Case { sinks: true, softcap: 2.0, ..alibi }]
        .into_iter()
        .for_each(Case::check);
}

#[test]
fn every_pair_of_cache_types() {
    let stored = &dtypes()[1..];
    for (&k, &v) in stored.iter().flat_map(|k| stored.iter().map(move |v| (k, v))) {
        [1, 20].into_iter().for_each(|queries| Case { stored: [k, v], queries, ..PLAIN }.check());
    }
}

#[test]
fn every_mask_with_every_variant() {
    for (mask, queries) in MASKS.map(Some).into_iter().chain([None]).flat_map(|mask| [(mask, 1), (mask, 13)])
    {
        check_variants(Case { mask, queries, items: 4, ..PLAIN });
    }
}

#[test]
fn key_rows_in_a_run_scattered_and_padded() {
    let lists: [fn(usize, usize) -> i32; 5] = [
        |item, key| (item * PLAIN.keys + key) as i32,
        |_, key| if key < 20 { key as i32 + 7 } else { -1 },
        |item, key| if key < 30 + item { ((key * 37 + item) % (4 * PLAIN.keys)) as i32 } else { -1 },
        |_, key| if key % 3 == 0 { -1 } else { key as i32 },
        |_, _| -1,
    ];
    for (key_rows, items) in lists.into_iter().flat_map(|list| [(Some(list), 1), (Some(list), 3)]) {
        for visible in [0.95, 0.1] {
            let base = Case { key_rows, items, mask: Some([1, items]), visible, ..PLAIN };
            base.check();
            Case { max_bias: 8.0, sinks: true, queries: 20, stored: [DType::Q8_0, DType::F16], ..base }
                .check();
        }
    }
}

#[test]
fn a_key_row_beyond_the_cache_is_a_failure() {
    let case = Case { key_rows: Some(|_, key| (3 * PLAIN.keys + 1 + key) as i32), visible: 1.0, ..PLAIN };
    assert!(case.graph().compute(2).1.failure.unwrap().contains("pages"));
}

#[test]
fn scattered_keys_are_gathered() {
    for (mask, queries) in MASKS.into_iter().flat_map(|mask| [(Some(mask), 1), (Some(mask), 7)]) {
        let case = Case { mask, queries, items: 4, keys: 203, visible: 0.06, ..PLAIN };
        assert!(is_gathered(case) && !is_gathered(Case { visible: 1.0, queries: 1, ..case }), "{case:?}");
        check_variants(case);
    }
    Case { keys: 700, visible: 0.02, stored: [DType::Q4_0, DType::Q5_1], ..PLAIN }.check();
}

fn is_gathered(case: Case) -> bool {
    let mut answer = false;
    case.graph().with_node(
        |_, _| {},
        |_, read| {
            let Ok(Operation::Attention(attention)) = read else { panic!("it is declined") };
            // SAFETY: the graph has its memory until this returns.
            answer = unsafe { Gathering::if_cheaper(&attention) }.is_some();
        },
    );
    answer
}
