use eaves::DType;

use super::case::{Case, HEADS, PLAIN};
use super::graphs::dtypes;
use crate::host::abi::Tensor;
use crate::operation::attention::sparse::Gathering;
use crate::operation::attention::{Attention, Short};
use crate::operation::{Node, Operation};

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

#[test]
fn a_token_over_a_few_keys_is_shared_out_by_heads() {
    // SAFETY: `ask` keeps the graph's memory.
    let is_short = |case| ask(case, |attention| unsafe { Short::if_suited(attention, 2) }.is_some());
    let masks: [fn(usize) -> bool; 5] =
        [|key| key < 1, |key| key < 17, |_| true, |key| key % 37 == 7, |key| key == 0 || key == 44];
    for (shows, keys) in masks.into_iter().flat_map(|shows| [(shows, 45), (shows, 256)]) {
        let case = Case { queries: 1, keys, shows: Some(shows), ..PLAIN };
        assert!(is_short(case) || keys == 45, "{case:?}");
        check_variants(case);
        Case { stored: [DType::Q8_0, DType::Q4_1], ..case }.check();
    }
    let one = Case { queries: 1, shows: Some(|key| key < 9), ..PLAIN };
    for case in [
        Case { shows: None, ..one },
        Case { shows: Some(|_| false), ..one },
        Case { shows: Some(|key| key != 9), ..one },
        Case { keys: 257, ..one },
        Case { queries: 2, ..one },
        Case { items: 2, ..one },
        Case { mask: Some([HEADS, 1]), ..one },
    ] {
        assert!(!is_short(case), "{case:?}");
        case.check();
    }
}

#[test]
fn a_node_is_like_another_only_with_the_same_types_sizes_and_parameters() {
    let is_like = |other: Case| {
        let mut answer = false;
        PLAIN.graph().with_node(
            |_, _| {},
            |own, _| {
                // SAFETY: both graphs have their tensors until this returns.
                let node = |tensor: *mut Tensor| unsafe { Node::new(&*tensor, &|_| Ok(DType::F32)) };
                other.graph().with_node(|_, _| {}, |other, _| answer = node(own).is_like(&node(other)));
            },
        );
        answer
    };
    assert!(is_like(Case { visible: 0.1, ..PLAIN }));
    for other in [
        Case { stored: [DType::F16, DType::Q8_0], ..PLAIN },
        Case { keys: 46, ..PLAIN },
        Case { softcap: 1.0, ..PLAIN },
        Case { sinks: true, ..PLAIN },
        Case { mask: None, ..PLAIN },
    ] {
        assert!(!is_like(other), "{other:?}");
    }
}

fn is_gathered(case: Case) -> bool {
    // SAFETY: `ask` keeps the graph's memory.
    ask(case, |attention| unsafe { Gathering::if_cheaper(attention) }.is_some())
}

fn ask<T: Default>(case: Case, question: impl Fn(&Attention) -> T) -> T {
    let mut answer = T::default();
    case.graph().with_node(
        |_, _| {},
        |_, read| {
            let Ok(Operation::Attention(attention)) = read else { panic!("it is declined") };
            answer = question(&attention);
        },
    );
    answer
}
