//! Many threads stay busy, and no task is longer than it need be.

use std::collections::BTreeSet;

use super::*;
use crate::exec::{Next, Queue};
use crate::plan::cost::task_limit;

/// The sum of the costs, and when the last ends, if each thread takes its next task from the queue as it comes free.
fn simulate(tasks: Tasks<'_>, cost: impl Fn(usize) -> usize) -> (usize, usize) {
    let (queue, mut work, mut end) = (Queue::new(tasks, THREADS).unwrap(), 0, 0);
    // A thread that waits comes after those that end a task at the same time.
    let mut free: BTreeSet<_> = (0..THREADS).map(|thread| (0, false, thread, None)).collect();
    while let Some((now, _, thread, ended)) = free.pop_first() {
        ended.into_iter().for_each(|task| queue.end(task));
        match queue.take(thread) {
            Next::Run(task) => {
                let cost = cost(task);
                work += cost;
                free.insert((now + cost, false, thread, Some(task)));
            }
            Next::Wait => {
                _ = free.insert((free.iter().find(|own| own.3.is_some()).unwrap().0, true, thread, None))
            }
            Next::Leave => end = now,
        }
    }
    (work, end)
}

#[track_caller]
fn assert_busy(setup: &Setup<'_>, (work, end): (usize, usize), least: f64) {
    let busy = work as f64 / (end * THREADS) as f64;
    assert!(busy >= least, "{}: threads are busy {busy:.2} of the time", setup.name);
}

fn assert_forward_busy(sizes: Sizes, variant: &Variant<'_>, dense: Option<&View<'_>>) {
    on_each_geometry(sizes, variant, dense, |setup| {
        let Schedule { tasks, runs, .. } = setup.schedule(THREADS);
        assert_busy(setup, simulate(Tasks::Runs(&runs), |index| setup.task_cost(&tasks[index])), 0.85);
    });
}

fn assert_backward_busy(sizes: Sizes, is_causal: bool, least: f64) {
    on_each_geometry(sizes, &causal(is_causal), None, |setup| {
        let stages = setup.stages(THREADS, Sharing::default());
        let each = stages
            .iter()
            .map(|stage| simulate(stage.tasks(), |index| setup.block_cost(&stage.blocks[index])));
        assert_busy(setup, each.fold((0, 0), |sum, stage| (sum.0 + stage.0, sum.1 + stage.1)), least);
    });
}

#[test]
fn prefill_keeps_threads_busy_even_with_one_head() {
    let one_head = [4096, 5000, 8192, 20_000, 32_768].map(|length| [1, 1, 1, length, length]);
    for sizes in
        [&one_head[..], &[[1, 12, 12, 1024, 1024], [1, 32, 8, 2048, 2048], [65, 1, 1, 512, 512]]].concat()
    {
        assert_forward_busy(sizes, &causal(false), None);
        assert_forward_busy(sizes, &causal(true), None);
    }
}

#[test]
fn a_prompt_over_blocks_keeps_threads_busy() {
    for sizes in [[1, 1, 1, 8192, 8192], [1, 32, 8, 512, 4096], [1, 9, 3, 2048, 2048]] {
        on_each_geometry_with(DType::Q8_0, sizes, &causal(true), None, |setup| {
            let Schedule { tasks, runs, .. } = setup.schedule(THREADS);
            assert_busy(setup, simulate(Tasks::Runs(&runs), |index| setup.task_cost(&tasks[index])), 0.85);
        });
    }
}

#[test]
fn any_number_of_queries_over_many_keys_keeps_threads_busy() {
    for [heads, queries] in [[1, 1], [8, 1], [32, 1], [8, 4], [1, 100], [1, 256], [1, 700], [1, 4200]] {
        for keys in [1 << 17, 1 << 20] {
            assert_forward_busy([1, heads, 1, queries, keys], &causal(true), None);
        }
    }
    for batch in [1, 3, 65, 200] {
        assert_forward_busy([batch, 8, 1, 1, 32_768], &causal(true), None);
    }
}

#[test]
fn a_small_models_decode_step_has_a_task_for_each_key_head_and_tile() {
    for [heads, key_heads, keys] in [[14, 2, 2048], [9, 3, 2048], [16, 8, 1024]] {
        on_each_geometry([1, heads, key_heads, 1, keys], &causal(true), None, |setup| {
            let tasks = setup.tasks(THREADS);
            if tasks[0].method.decodes() {
                assert!(
                    tasks.len() * 10 >= key_heads * keys / KEY_TILE * 7,
                    "{}: {}",
                    setup.name,
                    tasks.len()
                );
            }
        });
    }
}

#[test]
fn a_thread_keeps_its_keys_from_step_to_step() {
    let owners = |setup: &Setup<'_>| {
        let Schedule { tasks, runs, .. } = setup.schedule(8);
        let tiles = tasks.iter().enumerate().flat_map(|(index, task)| {
            let owner = runs.partition_point(|&end| end <= index);
            let heads = task.each_repeat(32).map(|(_, queries)| queries.first_head);
            heads.flat_map(move |head| {
                cut(task.keys.clone(), KEY_TILE).map(move |keys| (head, keys.start, owner))
            })
        });
        tiles.collect::<BTreeSet<_>>()
    };
    for (key_heads, keys) in [(8, 3000), (4, 4096), (16, 1023)] {
        on_each_geometry([1, 32, key_heads, 1, keys], &causal(true), None, |before| {
            on_each_geometry([1, 32, key_heads, 1, keys + 1], &causal(true), None, |after| {
                let [before, after] = [before, after].map(owners);
                assert!(before.intersection(&after).count() * 10 >= before.len() * 9, "{key_heads}, {keys}");
            });
        });
    }
}

#[test]
fn one_long_item_among_short_ones_is_shared_whether_lengths_or_a_mask_say_so() {
    const KEYS: usize = 1 << 17;
    for (long, queries) in [(0, 1), (20, 1), (39, 1), (0, 300), (39, 300)] {
        let lengths: Vec<i64> = (0..40).map(|item| if item == long { KEYS as i64 } else { 300 }).collect();
        let sizes = [40, 4, 1, queries, KEYS];
        assert_forward_busy(sizes, &Variant { kv_lens: Some(&lengths), ..causal(false) }, None);
        let shown: Vec<bool> =
            lengths.iter().flat_map(|&length| (0..KEYS as i64).map(move |key| key < length)).collect();
        assert_forward_busy(sizes, &causal(false), Some(&View::new(&shown, &[40, 1, 1, KEYS]).unwrap()));
    }
}

#[test]
fn a_dense_mask_whose_first_rows_are_the_heavy_ones_keeps_threads_busy() {
    const TOKENS: usize = 4096;
    let shown: Vec<bool> = (0..TOKENS * TOKENS).map(|at| at / TOKENS < 512 || at % TOKENS < 128).collect();
    let mask = View::new(&shown, &[TOKENS, TOKENS]).unwrap();
    assert_forward_busy([1, 8, 8, TOKENS, TOKENS], &causal(false), Some(&mask));
}

#[test]
fn backward_keeps_threads_busy_even_with_one_head() {
    for sizes in [
        [1, 1, 1, 8192, 8192],
        [1, 1, 1, 32_768, 32_768],
        [1, 8, 1, 8192, 8192],
        [4, 12, 12, 1024, 1024],
        [2, 8, 8, 512, 512],
    ] {
        assert_backward_busy(sizes, false, 0.85);
    }
    for sizes in [[1, 1, 1, 32_768, 32_768], [1, 2, 2, 16_384, 16_384], [8, 16, 16, 2048, 2048]] {
        assert_backward_busy(sizes, true, 0.85);
    }
}

#[test]
fn the_rounds_of_one_causal_head_are_equally_full() {
    for sizes in [[1, 1, 1, 4096, 4096], [1, 4, 1, 8192, 8192], [1, 3, 1, 5000, 5000]] {
        on_each_geometry(sizes, &causal(true), None, |setup| {
            let counts: Vec<_> = setup.rounds(Sharing::default()).iter().map(Vec::len).collect();
            let (fewest, most) = (counts.iter().min().unwrap(), counts.iter().max().unwrap());
            assert!(most - fewest <= 2 && *fewest >= 16, "{}: {counts:?}", setup.name);
        });
    }
}

#[test]
fn a_call_of_days_is_planned_in_little_memory() {
    on_each_geometry([1, 1, 1, 1 << 14, 1 << 31], &causal(false), None, |setup| {
        assert!(setup.tasks(2).len() < 1 << 20, "{}", setup.name);
    });
}

#[test]
fn no_task_keeps_an_interrupt_waiting() {
    for (queries, threads) in [(1, 1), (100, 1), (5000, 1), (1, THREADS), (100, THREADS), (5000, THREADS)] {
        on_each_geometry([1, 1, 1, queries, 1 << 27], &causal(false), None, |setup| {
            let (schedule, limit) = (setup.schedule(threads), task_limit(setup.mask.spec, &setup.geometry));
            for task in &schedule.tasks {
                assert!((setup.task_cost(task) * 2 * WIDTH) as f64 <= 2.0 * limit, "{}", setup.name);
            }
        });
    }
    on_each_geometry([1, 1, 1, 100_000, 5000], &causal(false), None, |setup| {
        let limit = task_limit(setup.mask.spec, &setup.geometry);
        for block in setup.rounds_on(1, Sharing::default()).iter().flatten() {
            assert!((block.rows.len() * block.keys.len() * 5 * WIDTH) as f64 <= limit);
        }
    });
    on_each_geometry([10_000, 1, 1, 256, 256], &causal(false), None, |setup| {
        let blocks = setup.rounds(Sharing { items: true, groups: false }).into_iter().flatten();
        let pairs: Vec<_> =
            blocks.map(|block| block.items.len() * block.rows.len() * block.keys.len()).collect();
        let limit = task_limit(setup.mask.spec, &setup.geometry);
        assert!(pairs.iter().all(|pairs| (pairs * 5 * WIDTH) as f64 <= limit));
        assert_eq!(pairs.iter().sum::<usize>(), 10_000 * 256 * 256);
    });
}
