use eaves::Compute;

use super::case::{Case, KEYS, PLAIN};
use crate::abi::Tensor;
use crate::attend::{self, Scratch};
use crate::operation::{Operation, Refusal};
use crate::probe;
use crate::settings::Settings;
use crate::threads::Threads;

type Edit = fn(&mut Tensor<'_>);

const SETTINGS: Settings = Settings { compute: Some(Compute::F32), min_keys: 0 };

fn verdict(node: &Tensor<'_>) -> String {
    match Operation::new(node).and_then(|operation| Ok(attend::check(&operation, &SETTINGS)?)) {
        Ok(()) => "accepted".into(),
        Err(Refusal::Type(name, _)) => format!("type of {name}"),
        Err(Refusal::Other(why)) => why,
    }
}

#[test]
fn what_is_unknown_in_a_node_is_declined() {
    let edits: [(Edit, &str); 6] = [
        (|node| node.parameters[3..5].fill(10), "accepted"),
        (|node| node.parameters[5] = 1, "parameter that the plug-in does not know"),
        (|node| node.parameters[0] = f32::NAN.to_bits(), "not finite"),
        (|node| node.parameters[2] = 1, "softcap"),
        (|node| node.sources[6] = node.sources[0], "source that the plug-in does not know"),
        (|node| node.sizes[1] -= 1, "shapes"),
    ];
    for (edit, word) in edits {
        let judge = |mut node: Tensor<'_>| {
            edit(&mut node);
            assert!(verdict(&node).contains(word), "{word}: {}", verdict(&node));
        };
        PLAIN.with_node(|_| {}, judge);
    }
}

#[test]
fn sources_that_eaves_cannot_read_are_declined() {
    const Q5_1: i32 = 7;
    let edits: [(usize, Edit, &str); 9] = [
        (0, |q| q.data = std::ptr::null_mut(), "accepted"),
        (0, |q| q.kind = 1, "type of queries"),
        (1, |k| k.kind = Q5_1, "type of keys"),
        (1, |k| k.sizes[2] = 4, "must divide"),
        (2, |v| v.strides.swap(0, 1), "whole elements"),
        (2, |v| v.sizes[1] = 0, "empty"),
        (3, |mask| mask.sizes[0] -= 1, "shapes"),
        (3, |mask| mask.sizes[1] = 1, "shapes"),
        (4, |sinks| sinks.sizes[0] = 1, "shapes"),
    ];
    for (source, edit, word) in edits {
        Case { sinks: true, ..PLAIN }.with_node(
            |sources| edit(sources[source].as_mut().unwrap()),
            |node| assert!(verdict(&node).contains(word), "{word}: {}", verdict(&node)),
        );
    }
}

#[test]
fn a_key_row_beyond_the_cache_is_an_error() {
    let run = |node: Tensor<'_>| {
        let (operation, threads) = (Operation::new(&node).ok().unwrap(), Threads { count: 1, openmp: None });
        // SAFETY: the case owns the tensors until this returns.
        let outcome = unsafe { attend::run(operation, &SETTINGS, &threads, &mut Scratch::default()) };
        assert!(outcome.unwrap_err().to_string().contains("pages"));
    };
    Case { key_rows: Some(|_, key| (3 * KEYS + 1 + key) as i32), ..PLAIN }.with_node(|_| {}, run);
}

#[test]
fn only_the_first_graphs_of_llama_cpp_are_taken_for_trials() {
    let is_trial = |name: &str, items, queries| {
        let mut answer = false;
        Case { items, queries, ..PLAIN }.with_node(
            |sources| sources[1].as_mut().unwrap().name[..name.len()].copy_from_slice(name.as_bytes()),
            |node| answer = probe::is_trial(&Operation::new(&node).ok().unwrap()),
        );
        answer
    };
    probe::begin();
    let shapes = [(1, 4), (1, 4), (4, 1), (1, 16), (1, 4)];
    assert_eq!(
        shapes.map(|(items, queries)| is_trial("cache_k_l0", items, queries)),
        [true, true, true, false, false]
    );
    probe::begin();
    assert!(!is_trial("k", 1, 1));
    probe::begin();
    probe::end();
    assert!(!is_trial("cache_k_l0", 1, 1));
}
