//! The team under loom. `tools/test-threads loom` runs these.

use loom::cell::Cell;
use loom::sync::Arc;
use loom::thread;

use super::Team;

/// Plain memory, so loom fails any two accesses that the team has not put in order.
#[derive(Default)]
struct Count(Cell<usize>);

// SAFETY: loom's threads take turns on one real thread, and it checks each access before making it.
unsafe impl Sync for Count {}

/// Has the threads go through operations, each of which has so many regions. Joining them stands for ggml's barrier.
fn explore(threads: usize, operations: &'static [usize]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(move || {
        let team = Arc::new(Team::default());
        for &regions in operations {
            let follow = |index| {
                let team = team.clone();
                thread::spawn(move || team.enter(index, threads, |_| unreachable!("only the first leads")))
            };
            let followers: Vec<_> = (1..threads).map(follow).collect();
            team.enter(0, threads, |executor| {
                let calls: Vec<Count> = (0..threads).map(|_| Count::default()).collect();
                for region in 1..=regions {
                    executor.run(threads, &|worker| calls[worker].0.set(calls[worker].0.get() + 1));
                    assert!(calls.iter().all(|count| count.0.get() == region));
                }
            });
            followers.into_iter().for_each(|follower| follower.join().unwrap());
        }
    });
}

#[test]
fn each_worker_of_each_region_runs_once_and_is_awaited() {
    explore(2, &[2]);
}

#[test]
fn followers_leave_each_operation_even_one_without_regions() {
    explore(2, &[0, 1]);
    explore(2, &[1, 1]);
}
