//! Tasks that may run at the same time write disjoint memory, which the kernels' `unsafe` relies on.

use std::collections::{HashMap, HashSet};

use super::*;
use crate::kernel::GradientBuffers;
use crate::plan::Branch;
use crate::{Compute, ViewMut};

/// Where the state of these tasks goes, once they have met as one task would have merged their chunks.
fn root(tasks: &[&Task], joins: &[Option<Branch>]) -> Option<Branch> {
    let [first, .., last] = tasks else { return tasks[0].branch };
    let height = (first.chunks()[0] ^ last.chunks()[1]).ilog2();
    let (left, right) = tasks.split_at(tasks.partition_point(|task| task.chunks()[0] >> height & 1 == 0));
    assert!(left.iter().all(|task| task.chunks()[1] >> height & 1 == 0));
    let [left, right] = [left, right].map(|side| root(side, joins).unwrap());
    assert!(left.join == right.join && left.is_first && !right.is_first);
    joins[left.join]
}

/// Checks that each row is written by one task, or by the branches of one tree, which has each key once.
fn check_rows(setup: &Setup<'_>, threads: usize) -> Vec<Task> {
    let (spec, mut rows) = (setup.mask.spec, HashMap::<_, Vec<&Task>>::new());
    let Schedule { mut tasks, joins, runs, .. } = setup.schedule(threads);
    assert!(runs.is_sorted() && runs.len() <= threads && runs.last().unwrap_or(&0) == &tasks.len());
    tasks.sort_by_key(|task| task.keys.start);
    for task in &tasks {
        for (item, queries) in task.each_repeat(spec.heads) {
            queries.iter().for_each(|row| rows.entry((item, row)).or_default().push(task));
        }
    }
    assert_eq!(rows.len(), spec.items * spec.heads * spec.queries, "{}", setup.name);
    for ((item, (head, query)), tasks) in rows {
        assert!(item < spec.items && head < spec.heads && query < spec.queries, "{}", setup.name);
        let span = setup.mask.item(item).band.span(query);
        let seen: usize = tasks.iter().map(|task| overlap(&task.keys, &span).len()).sum();
        assert!(seen == span.len() && tasks.is_sorted_by(|a, b| a.keys.end <= b.keys.start));
        assert!(root(&tasks, &joins).is_none(), "{}", setup.name);
    }
    tasks
}

#[test]
fn each_row_is_written_once() {
    let lengths = [9000, 0, 4500];
    let variants = [
        causal(false),
        causal(true),
        Variant { window: (Some(2500), Some(7)), kv_lens: Some(&lengths), ..causal(false) },
        Variant { compute: Compute::Int16, q_offset: Some(&[-40]), ..causal(true) },
    ];
    for variant in &variants {
        for [heads, key_heads, queries] in [[1, 1, 1], [6, 2, 1], [5, 1, 13], [2, 2, 65], [3, 1, 700]] {
            for dtype in [DType::F32, DType::Q8_0] {
                on_each_geometry_with(dtype, [3, heads, key_heads, queries, 9000], variant, None, |setup| {
                    [1, 2, 5, THREADS].into_iter().for_each(|threads| _ = check_rows(setup, threads));
                });
            }
        }
    }
}

#[test]
fn each_row_is_written_once_where_a_task_has_several_heads() {
    for sizes in [[50, 6, 6, 1, 40], [21, 12, 4, 2, 300], [100, 8, 2, 1, 1500]] {
        on_each_geometry(sizes, &causal(true), None, |setup| {
            for threads in [1, 2] {
                let tasks =
                    check_rows(&Setup { token_major: true, name: setup.name.clone(), ..*setup }, threads);
                assert!(
                    tasks.iter().any(|task| task.queries.kv_heads > 1 && task.repeats > 1),
                    "{}",
                    setup.name
                );
            }
        });
    }
}

/// The address of each run of elements that a block adds to. Runs that meet start at the same address.
fn written(spec: &Spec<'_>, gradients: &GradientBuffers<'_>, block: &Block) -> Vec<*const u8> {
    let mut addresses = Vec::new();
    let groups = block.items.clone().flat_map(|item| block.groups.clone().map(move |group| (item, group)));
    let tiles = || {
        block.parts().flat_map(|[rows, keys]| cut(keys, block.tile()).map(move |keys| [rows.clone(), keys]))
    };
    for ((item, group), [rows, keys]) in groups.flat_map(|group| tiles().map(move |tile| (group, tile))) {
        let queries = Queries::new(group * spec.group, spec.group, rows);
        let mut list = crate::base::Rows::new();
        for (gradient, first) in [(&gradients.q, 0), (&gradients.bias, keys.start)] {
            let Some(gradient) = gradient.as_ref().map(|gradient| gradient.layout()) else { continue };
            let column = first.min(gradient.width() - 1);
            addresses.extend(
                queries.list(&gradient.item(item).slice_columns(column..column + 1), &mut list).starts(),
            );
        }
        for (gradient, kv) in [(&gradients.k, spec.k), (&gradients.v, spec.v)] {
            let (plane, head) =
                (gradient.as_ref().unwrap().layout().item(item), spec.kv_head(kv, queries.first_head));
            addresses.extend(list.clear().run(&plane, head, keys.clone()).starts());
        }
    }
    addresses
}

#[test]
fn blocks_that_add_to_the_same_elements_wait_for_each_other_however_the_inputs_are_broadcast() {
    let (queries, keys) = (150, 300);
    for [heads, k_heads, v_heads] in [[5, 1, 1], [4, 4, 4], [6, 2, 3]] {
        // One bit for each axis that may be broadcast.
        for spans in 0..1 << 6 {
            let size = |bit: usize, size: usize| if spans >> bit & 1 == 1 { size } else { 1 };
            let shapes = [
                [size(0, 2), heads, queries, 1],
                [size(1, 2), k_heads, keys, 1],
                [2, v_heads, keys, 1],
                [size(2, 2), size(3, heads), size(4, queries), size(5, keys)],
            ];
            let [q, k, v, bias] = shapes.each_ref().map(|shape| Form { shape, dtype: DType::F32 });
            let (forms, variant) = (
                Forms { q, k, v, mask: None, block_mask: None, bias: Some(bias), page_table: None },
                causal(false),
            );
            let spec = &Spec::new(&forms, &variant).unwrap();
            let mut data = shapes.map(|shape| vec![0_f32; shape.iter().product()]);
            let views: Vec<_> = data
                .iter_mut()
                .zip(&shapes)
                .map(|(data, shape)| ViewMut::new(data, shape).unwrap())
                .collect();
            let (gradients, _) = GradientBuffers::new(spec, std::array::from_fn(|index| Some(&views[index])));

            let mask = Mask { spec, arrays: &Terms::NONE, summaries: &Terms::NONE, gathered: &[] };
            let setup = Setup {
                name: format!("{shapes:?}"),
                mask,
                geometry: every_geometry()[0].1,
                token_major: false,
            };
            let sharing = Sharing::of(spec, gradients.layouts());
            for stage in [2, THREADS].into_iter().flat_map(|threads| setup.stages(threads, sharing)) {
                let (mut writers, mut earlier) = (HashMap::new(), Vec::<HashSet<usize>>::new());
                for (index, block) in stage.blocks.iter().enumerate() {
                    let mut own = HashSet::from([index]);
                    if let Tasks::Dependent(after) = stage.tasks() {
                        own.extend(after[index].iter().filter_map(|&before| earlier.get(before)).flatten());
                    }
                    for address in written(spec, &gradients, block) {
                        assert!(
                            own.contains(&writers.insert(address, index).unwrap_or(index)),
                            "{}",
                            setup.name
                        );
                    }
                    earlier.push(own);
                }
            }
        }
    }
}
