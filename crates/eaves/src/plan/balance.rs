//! Tests of the cuts on counted work: many threads stay busy, and no task is longer than it need be.

use std::ops::Range;

use super::{FETCH_ROWS, Rounds, Schedule, Sharing, TASK_WORK, reach};
use crate::problem::Problem;
use crate::visibility::{Queries, overlap};
use crate::{Options, View, backends};

const THREADS: usize = 64;
const WIDTH: usize = 64;

/// `[batch, heads, key heads, queries, keys]`
type Sizes = [usize; 5];

fn on_each_backend(sizes: Sizes, options: &Options<'_>, test: impl Fn(&Problem<'_>)) {
    let [batch, heads, key_heads, queries, keys] = sizes;
    let array = |heads, length| {
        View::strided(&[0_f32; WIDTH], 0, &[batch, heads, length, WIDTH], &[0, 0, 0, 1]).unwrap()
    };
    let (q, k) = (array(heads, queries), array(key_heads, keys));
    for backend in backends() {
        let options = options.clone().backend(backend);
        let mut problem = Problem::new(&q, &k, &k, &options).unwrap();
        // Set here, where `EAVES_NUM_THREADS` cannot cap it.
        problem.team.threads = THREADS;
        test(&problem);
    }
}

/// The scores that a task computes, in whole vectors of rows, and the keys that it fetches for them.
fn cost(problem: &Problem<'_>, item: usize, rows: &Range<usize>, keys: &Range<usize>) -> usize {
    let seen = |rows: &Range<usize>| overlap(&reach(problem, &problem.item(item), rows.clone()), keys).len();
    let block = Queries { first_head: 0, group: problem.group, rows: rows.clone() };
    let scores: usize = block.parts(problem.strip()).map(|strip| strip.len() * seen(&strip.rows)).sum();
    scores + FETCH_ROWS * seen(rows)
}

/// The sum of the costs, and when the last ends if each goes to the thread that is free first.
fn simulate(costs: impl Iterator<Item = usize>) -> (usize, usize) {
    let mut clocks = [0; THREADS];
    costs.for_each(|cost| *clocks.iter_mut().min().unwrap() += cost);
    (clocks.iter().sum(), clocks.into_iter().max().unwrap())
}

#[track_caller]
fn assert_busy(problem: &Problem<'_>, sizes: Sizes, (work, end): (usize, usize), least: f64) {
    let (busy, backend, causal) =
        (work as f64 / (end * THREADS) as f64, problem.backend, problem.options.causal);
    assert!(
        busy >= least,
        "{sizes:?} on {backend}, causal: {causal}: threads are busy {busy:.2} of the time"
    );
}

fn assert_forward_busy(sizes: Sizes, causal: bool, least: f64) {
    on_each_backend(sizes, &Options::new().causal(causal), |problem| {
        let tasks = Schedule::new(problem).unwrap().tasks;
        let costs = tasks.iter().map(|task| cost(problem, task.item, &task.queries.rows, &task.keys));
        assert_busy(problem, sizes, simulate(costs), least);
    });
}

fn assert_backward_busy(sizes: Sizes, causal: bool, least: f64) {
    on_each_backend(sizes, &Options::new().causal(causal), |problem| {
        let rounds = Rounds { problem, sharing: Sharing::default() };
        let each = (0..rounds.count()).map(|round| {
            let blocks = rounds.blocks(round).unwrap();
            simulate(blocks.iter().map(|block| cost(problem, block.items.start, &block.rows, &block.keys)))
        });
        assert_busy(
            problem,
            sizes,
            each.fold((0, 0), |sum, round| (sum.0 + round.0, sum.1 + round.1)),
            least,
        );
    });
}

#[test]
fn prefill_keeps_threads_busy_even_with_one_head() {
    for length in [4096, 8192, 20_000, 32_768] {
        assert_forward_busy([1, 1, 1, length, length], false, 0.85);
        assert_forward_busy([1, 1, 1, length, length], true, 0.85);
    }
    for sizes in [[1, 12, 12, 1024, 1024], [1, 32, 8, 2048, 2048], [65, 1, 1, 512, 512]] {
        assert_forward_busy(sizes, false, 0.85);
        assert_forward_busy(sizes, true, 0.85);
    }
}

#[test]
fn a_few_queries_over_many_keys_keep_threads_busy() {
    for [heads, queries] in [[1, 1], [8, 1], [32, 1], [8, 4], [1, 100], [1, 256]] {
        for keys in [1 << 17, 1 << 20] {
            assert_forward_busy([1, heads, 1, queries, keys], true, 0.85);
        }
    }
    for batch in [1, 3, 65, 200] {
        assert_forward_busy([batch, 8, 1, 1, 32_768], true, 0.85);
    }
}

#[test]
fn backward_keeps_threads_busy_even_with_one_head() {
    for sizes in
        [[1, 1, 1, 8192, 8192], [1, 1, 1, 32_768, 32_768], [1, 8, 1, 8192, 8192], [4, 12, 12, 1024, 1024]]
    {
        assert_backward_busy(sizes, false, 0.85);
        // The blocks of a round are a diagonal, on average half hidden, and no block can move to another round.
        assert_backward_busy(sizes, true, 0.45);
    }
    assert_backward_busy([8, 16, 16, 2048, 2048], true, 0.85);
}

#[test]
fn a_task_under_a_sliding_window_spans_only_the_keys_that_it_sees() {
    on_each_backend([1, 1, 1, 1 << 20, 1 << 20], &Options::new().window(Some(256), Some(0)), |problem| {
        let tasks = Schedule::new(problem).unwrap().tasks;
        assert!(tasks.iter().all(|task| task.keys.len() <= task.queries.len() + 256));
        assert!(tasks[0].queries.len() >= 4 * problem.strip());
    });
}

#[test]
fn backward_under_a_sliding_window_has_just_the_blocks_that_it_sees() {
    for [heads, queries] in [[1, 30_000], [3, 30_000], [1, 9_000]] {
        on_each_backend(
            [1, heads, 1, queries, 30_000],
            &Options::new().window(Some(300), Some(0)),
            |problem| {
                let rounds = Rounds { problem, sharing: Sharing::default() };
                let mut pairs = 0;
                for block in (0..rounds.count()).flat_map(|round| rounds.blocks(round).unwrap()) {
                    let seen =
                        |row| overlap(&reach(problem, &problem.item(0), row..row + 1), &block.keys).len();
                    let own: usize = block.rows.clone().map(seen).sum();
                    assert!(own > 0);
                    pairs += own;
                }
                let all = (0..queries).map(|query| heads * problem.reach(&problem.item(0), query).len());
                assert_eq!(pairs, all.sum());
            },
        );
    }
}

#[test]
fn no_task_keeps_an_interrupt_waiting() {
    let options = Options::new().interrupt(&|| false);
    for queries in [1, 100, 5000] {
        on_each_backend([1, 1, 1, queries, 1 << 27], &options, |problem| {
            let schedule = Schedule::interruptible(problem).unwrap();
            let first = schedule.long_tasks.first().map(|_| schedule.by_chunks(0).unwrap().tasks);
            for task in schedule.tasks.iter().chain(first.iter().flatten()) {
                assert!(cost(problem, 0, &task.queries.rows, &task.keys) * 2 * WIDTH <= 2 * TASK_WORK);
            }
        });
    }
    on_each_backend([10_000, 1, 1, 256, 256], &options, |problem| {
        let rounds = Rounds { problem, sharing: Sharing { items: true, groups: false } };
        let blocks: Vec<_> = (0..rounds.count()).flat_map(|round| rounds.blocks(round).unwrap()).collect();
        let pairs = blocks.iter().map(|block| block.items.len() * block.rows.len() * block.keys.len());
        assert!(pairs.clone().all(|pairs| pairs * 5 * WIDTH <= TASK_WORK));
        assert_eq!(pairs.sum::<usize>(), 10_000 * 256 * 256);
    });
}
