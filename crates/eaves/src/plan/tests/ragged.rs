//! Packed sequences cost about what they would apart.

use super::*;

/// A run of sequences: how many, and the queries and keys of each.
type Run = (usize, [usize; 2]);

/// Forward's tasks, and backward's rounds, the items that those visit, and their blocks.
fn counts(runs: &[Run], variant: &Variant<'_>, threads: usize) -> [usize; 4] {
    let [cu_q, cu_k] = [0, 1].map(|side| {
        let lengths = runs.iter().flat_map(|&(count, lengths)| vec![lengths[side] as i64; count]);
        let mut end = 0;
        Vec::from_iter([0].into_iter().chain(lengths).map(|length| {
            end += length;
            end
        }))
    });
    let shapes = [&cu_q, &cu_k].map(|ends| [ends[ends.len() - 1] as usize, 1, WIDTH]);
    let [q, k] = shapes.each_ref().map(|shape| Form { shape, dtype: DType::F32 });
    let forms = Forms { q, k, v: k, mask: None, block_mask: None, bias: None, page_table: None };
    let variant = Variant { varlen: Some((&cu_q, &cu_k)), ..variant.clone() };
    let spec = &Spec::new(&forms, &variant).unwrap();
    let mask = Mask { spec, arrays: &Terms::NONE, summaries: &Terms::NONE, gathered: &[] };
    let setup = Setup { name: String::new(), mask, geometry: every_geometry()[0].1, token_major: false };
    let plan = setup.round_plan(threads, Sharing::default());
    let visits = (0..plan.count).map(|round| plan.items(round).count()).sum();
    let blocks = (0..plan.count).map(|round| blocks(&plan, round).len()).sum();
    [setup.tasks(threads).len(), plan.count, visits, blocks]
}

#[test]
fn one_long_sequence_among_many_short_or_empty_ones_costs_the_sum_of_the_parts() {
    let window = Variant { window: (Some(64), Some(0)), ..Variant::default() };
    for (variant, tokens) in [(&window, 100_000), (&causal(true), 20_000), (&causal(false), 20_000)] {
        for short in [[3, 3], [0, 0], [0, 3], [3, 0], [300, 300]] {
            for threads in [1, THREADS] {
                let (many, long) = ((2500, short), (1, [tokens; 2]));
                let [together, shorts, alone] = [&[many, long, many][..], &[many, many], &[long]]
                    .map(|runs| counts(runs, variant, threads));
                let [tasks, rounds, visits, blocks] = std::array::from_fn(|at| shorts[at] + alone[at]);
                let case =
                    format!("{short:?} on {threads} threads: {together:?}, apart {shorts:?} and {alone:?}");
                assert!(together[0] <= 2 * tasks && together[1] <= rounds, "{case}");
                // A call without queries has no rounds, and so visits nothing.
                assert!(together[2] <= visits + 3 * 5000 && together[3] == blocks, "{case}");
            }
        }
    }
}
