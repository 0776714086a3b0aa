//! What the plug-in does not know stays with ggml.

use super::case::{Case, PLAIN};
use super::graphs::{Edit, Graph};
use super::linear::{RULE, convolution};

fn check(mut graph: Graph, edits: &[(Edit, &str)]) {
    let of_any: [(Edit, &str); 7] = [
        (|_, sources| sources[0].data = std::ptr::null_mut(), "accepted"),
        (|node, _| node.parameters[15] = 1, "parameter that the plug-in does not know"),
        (|node, _| node.sources[7] = node, "source that the plug-in does not know"),
        (|node, _| node.sizes[1] -= 1, "shapes"),
        (|_, sources| sources[0].kind = 2, "of type f16"),
        (|_, sources| sources[1].data = sources[1].data.wrapping_add(1), "not aligned"),
        (|_, sources| sources[1].strides[1] = 1 << 62, "larger than memory"),
    ];
    for &(edit, words) in of_any.iter().chain(edits) {
        let refusal = graph.refusal(edit);
        assert!(refusal.contains(words), "{}: {refusal}, not {words}", graph.name);
    }
}

#[test]
fn in_attention() {
    let edits: [(Edit, &str); 11] = [
        (|node, _| node.parameters[3..5].fill(10), "accepted"),
        (|node, _| node.parameters[5] = 1, "parameter that the plug-in does not know"),
        (|node, _| node.parameters[0] = f32::NAN.to_bits(), "not finite"),
        (|node, _| node.parameters[2] = 1, "softcap"),
        (|_, sources| sources[1].kind = 77, "keys of type 77"),
        (|_, sources| sources[1].sizes[2] = 4, "must divide"),
        (|_, sources| sources[2].strides.swap(0, 1), "whole elements"),
        (|_, sources| sources[2].sizes[1] = 0, "empty"),
        (|_, sources| sources[3].sizes[0] -= 1, "shapes"),
        (|_, sources| sources[3].sizes[1] = 1, "shapes"),
        (|_, sources| sources[4].sizes[0] = 1, "shapes"),
    ];
    check(Case { sinks: true, ..PLAIN }.graph(), &edits);
}

#[test]
fn in_the_delta_rule() {
    let edits: [(Edit, &str); 7] = [
        (|node, _| node.parameters[0] = 2, "shapes"),
        (|node, _| node.parameters[0] = u32::MAX, "parameter"),
        (|node, _| node.parameters[1] = 1, "parameter"),
        (|_, sources| sources[0].sizes[3] = 1, "shapes"),
        (|_, sources| sources[1].sizes[1] = 1, "k has shape"),
        (|_, sources| sources[3].sizes[0] = 2, "g has shape"),
        (|_, sources| sources[5].strides[3] *= 2, "shapes"),
    ];
    check(RULE.graph(), &edits);
}

#[test]
fn in_the_convolution() {
    check(convolution(4, 8, 3), &[(|node, _| node.parameters[0] = 1, "parameter")]);
    assert!(convolution(65, 8, 3).refusal(|_, _| {}).contains("65 taps"));
}
