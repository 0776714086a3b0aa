use std::ffi::{c_uint, c_void};

use eaves::Compute;

use super::case::{Case, HEADS, KEYS, PLAIN};
use crate::abi::*;
use crate::attend::{self, Scratch};
use crate::operation::Operation;
use crate::settings::Settings;
use crate::threads::{Parallel, Threads};

/// Stands for OpenMP.
unsafe extern "C" fn parallel(
    join: unsafe extern "C" fn(*mut c_void),
    data: *mut c_void,
    threads: c_uint,
    _: c_uint,
) {
    assert_eq!(threads, 3, "a smaller team would make libgomp end threads");
    let address = data.expose_provenance();
    std::thread::scope(|scope| {
        for _ in 0..threads {
            // SAFETY: the pair is the caller's, who waits.
            scope.spawn(|| unsafe { join(std::ptr::with_exposed_provenance_mut(address)) });
        }
    });
}

fn check(cases: impl IntoIterator<Item = Case>) {
    let (settings, mut scratch) = (Settings { compute: Some(Compute::F32), min_keys: 0 }, Scratch::default());
    for case in cases {
        let expected = case.expected();
        for openmp in [None, Some(parallel as Parallel)] {
            let run = |node: Tensor<'_>| {
                let operation = Operation::new(&node).ok().expect("it is declined");
                attend::check(&operation, &settings).unwrap();
                // SAFETY: the case owns the tensors until this returns.
                unsafe { attend::run(operation, &settings, &Threads { count: 3, openmp }, &mut scratch) }
                    .unwrap();
            };
            let out = case.with_node(|_| {}, run);
            assert_eq!(out.len(), expected.len());
            for (index, (&got, want)) in out.iter().zip(&expected).enumerate() {
                assert!(
                    (f64::from(got) - want).abs() < 1e-5,
                    "{case:?}: number {index} is {got}, not {want}"
                );
            }
        }
    }
}

#[test]
fn every_pair_of_cache_types() {
    let kinds = [TYPE_F32, TYPE_F16, TYPE_BF16, TYPE_Q8_0, TYPE_Q4_0];
    for queries in [1, 40] {
        check(kinds.iter().flat_map(|&k| kinds.map(|v| Case { kinds: [k, v], queries, ..PLAIN })));
    }
}

#[test]
fn every_mask_with_every_variant() {
    let masks = [[1, 1], [1, 4], [HEADS, 4], [2, 1], [3, 2]].map(Some);
    for (mask, queries) in masks.into_iter().chain([None]).flat_map(|mask| [(mask, 1), (mask, 13)]) {
        let base = Case { mask, queries, items: 4, ..PLAIN };
        let alibi = Case { max_bias: 8.0, ..base };
        check([base, alibi, Case { softcap: -0.7, ..base }, Case { sinks: true, softcap: 2.0, ..alibi }]);
    }
}

#[test]
fn key_rows_in_a_run_scattered_and_padded() {
    let lists: [fn(usize, usize) -> i32; 5] = [
        |item, key| (item * KEYS + key) as i32,
        |_, key| if key < 20 { key as i32 + 7 } else { -1 },
        |item, key| if key < 30 + item { ((key * 37 + item) % (4 * KEYS)) as i32 } else { -1 },
        |_, key| if key % 3 == 0 { -1 } else { key as i32 },
        |_, _| -1,
    ];
    for (key_rows, items) in lists.into_iter().flat_map(|list| [(Some(list), 1), (Some(list), 3)]) {
        let base = Case { key_rows, items, mask: Some([1, items]), ..PLAIN };
        check([base, Case { max_bias: 8.0, sinks: true, queries: 20, kinds: [TYPE_Q8_0, TYPE_F16], ..base }]);
    }
}
