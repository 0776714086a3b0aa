//! Hidden keys get no work.

use super::*;

fn window(left: usize) -> Variant<'static> {
    Variant { window: (Some(left), Some(0)), ..Variant::default() }
}

#[test]
fn a_task_under_a_sliding_window_spans_only_the_keys_that_it_sees() {
    on_each_geometry([1, 1, 1, 1 << 20, 1 << 20], &window(256), None, |setup| {
        let tasks = setup.tasks(THREADS);
        assert!(tasks.iter().all(|task| task.keys.len() <= task.queries.len() + 256));
        assert!(tasks[0].queries.len() >= 4 * tasks[0].method.strip);
    });
}

#[test]
fn backward_under_a_sliding_window_has_just_the_blocks_that_it_sees() {
    for [heads, queries] in [[1, 30_000], [3, 30_000], [1, 9_000]] {
        on_each_geometry([1, heads, 1, queries, 30_000], &window(300), None, |setup| {
            let (band, mut pairs) = (setup.mask.item(0).band, 0);
            for block in setup.rounds(Sharing::default()).into_iter().flatten() {
                let own: usize =
                    block.rows.map(|row| overlap(&band.span(row / heads), &block.keys).len()).sum();
                assert!(own > 0);
                pairs += own;
            }
            assert_eq!(pairs, (0..queries).map(|query| heads * band.span(query).len()).sum());
        });
    }
}

#[test]
fn the_rounds_under_a_sliding_window_grow_no_faster_than_the_tokens() {
    for tokens in [1 << 19, 1 << 22] {
        on_each_geometry([1, 1, 1, tokens, tokens], &window(64), None, |setup| {
            for threads in [1, THREADS] {
                assert!(
                    setup.round_plan(threads, Sharing::default()).count <= tokens / KEY_TILE,
                    "{}",
                    setup.name
                );
            }
        });
    }
}

#[test]
fn a_mask_of_keys_that_shows_both_ends_leaves_two_tiles_at_any_length() {
    for tokens in [4096, 40_960, 409_600] {
        let shown: Vec<bool> = (0..tokens).map(|key| key < 32 || key >= tokens - 32).collect();
        let mask = View::new(&shown, &[tokens]).unwrap();
        on_each_geometry([1, 1, 1, tokens, tokens], &causal(false), Some(&mask), |setup| {
            let (item, schedule) = (setup.mask.item(0), setup.schedule(2));
            let scores = schedule.tasks.iter().flat_map(|task| {
                let chunks = item.chunks(&task.queries, task.keys.clone(), task.method.chunk);
                chunks.map(|(_, keys)| keys * task.queries.len())
            });
            assert_eq!(scores.sum::<usize>(), tokens * 2 * KEY_TILE, "{}", setup.name);
            let blocks = setup.rounds(Sharing::default()).into_iter().flatten();
            assert_eq!(blocks.map(|block| block.rows.len()).sum::<usize>(), 2 * tokens, "{}", setup.name);
        });
    }
}

#[test]
fn backward_under_a_dense_mask_of_documents_has_just_their_blocks() {
    const TOKENS: usize = 4096;
    let shown: Vec<bool> = (0..TOKENS * TOKENS).map(|at| at / TOKENS / 512 == at % TOKENS / 512).collect();
    let mask = View::new(&shown, &[TOKENS, TOKENS]).unwrap();
    on_each_geometry([1, 2, 2, TOKENS, TOKENS], &causal(false), Some(&mask), |setup| {
        let blocks = setup.rounds(Sharing::default()).into_iter().flatten();
        assert_eq!(blocks.map(|block| block.rows.len() * block.keys.len()).sum::<usize>(), 2 * TOKENS * 512);
    });
}

#[test]
fn items_that_share_a_gradient_have_just_the_blocks_that_one_of_them_sees() {
    const TOKENS: usize = 8192;
    let shown: Vec<bool> = (0..2 * TOKENS).map(|at| at % TOKENS / 256 == 5 * (at / TOKENS)).collect();
    let mask = View::new(&shown, &[2, 1, 1, TOKENS]).unwrap();
    on_each_geometry([2, 1, 1, TOKENS, TOKENS], &causal(false), Some(&mask), |setup| {
        let blocks = setup.rounds(Sharing { items: true, ..Sharing::default() }).into_iter().flatten();
        assert_eq!(blocks.map(|block| block.rows.len() * block.keys.len()).sum::<usize>(), 2 * TOKENS * 256);
    });
}
