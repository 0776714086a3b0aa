//! Backward sums in one order, whether its blocks are cells or large.

use std::collections::HashMap;

use super::*;

/// For each row of cells and each tile of keys, by where it starts: the other side's visible ones, in order.
fn order(setup: &Setup<'_>, rounds: &[Vec<Block>]) -> [HashMap<usize, Vec<usize>>; 2] {
    let (mask, group) = (setup.mask.item(0), setup.mask.spec.group);
    let [mut by_row, mut by_key] = [HashMap::<_, Vec<_>>::new(), HashMap::new()];
    for block in rounds.iter().flatten() {
        for [rows, keys] in block.parts() {
            let queries = Queries::new(0, group, rows.clone()).indices();
            for tile in cut(keys, block.tile()).filter(|tile| mask.may_see(0..1, queries.clone(), tile)) {
                by_row.entry(rows.start).or_default().push(tile.start);
                by_key.entry(tile.start).or_default().push(rows.start);
            }
        }
    }
    [by_row, by_key]
}

#[test]
fn large_blocks_meet_rows_and_keys_in_the_order_of_the_cells() {
    let window = Variant { window: (Some(700), Some(100)), ..Variant::default() };
    let shifted = Variant { q_offset: Some(&[0]), ..causal(true) };
    for [heads, queries, keys] in [
        [1, 200, 250],
        [1, 3000, 3000],
        [3, 2500, 2500],
        [1, 700, 5000],
        [5, 4000, 1100],
        [1, 17_000, 17_000],
    ] {
        for variant in [&causal(false), &causal(true), &shifted, &window] {
            on_each_geometry([1, heads, 1, queries, keys], variant, None, |setup| {
                let [large, cells] = [1, THREADS].map(|threads| setup.rounds_on(threads, Sharing::default()));
                assert!(large.iter().flatten().count() < cells.iter().flatten().count(), "{}", setup.name);
                assert!(order(setup, &large) == order(setup, &cells), "{}", setup.name);
            });
        }
    }
}
