"""The fused attention operators, with seeded choices of their options, against stock ONNX Runtime."""

import random

import numpy as np
import onnxruntime
import pytest

from onnx_graphs import LOWEST, assert_left, assert_served, model, padding, randn, sessions

SEEDS = range(30)
E = 16


def node(operator, feeds, order, outputs="out", *, opset=23, constants=None, dtype=1, **attributes):
    constants = constants or {}
    inputs = [name if name in feeds or name in constants else "" for name in order.split()]
    listed = ", ".join(f"{key} = {value}" for key, value in attributes.items() if value is not None)
    names = ", ".join(name or '""' for name in inputs).replace('""', "").rstrip(", ")
    body = f"{outputs.replace(' ', ', ')} = {operator} {f'<{listed}>' * bool(listed)} ({names})"
    return model(body, feeds, outputs=outputs, opset=opset, dtype=dtype, **constants)


def heads_or_flat(is_flat, items, heads, rows, seed, width=E):
    return (
        randn(items, rows, heads * width, seed=seed)
        if is_flat
        else randn(items, heads, rows, width, seed=seed)
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_the_standard_operator(seed):
    pick = random.Random(seed).choice
    items, groups, queries, is_flat = pick([1, 3]), pick([1, 2, 4]), pick([1, 5, 33]), pick([False, True])
    past, cache = pick([0, 7]), pick([None, "past", "lengths"])
    new = queries if cache == "past" else queries + pick([0, 9])
    keys, width = new + past * (cache == "past"), pick([E, 24])
    feeds = {
        "q": heads_or_flat(is_flat, items, 4, queries, 1),
        "k": heads_or_flat(is_flat, items, groups, new, 2),
        "v": heads_or_flat(is_flat, items, groups, new, 3, width),
    }
    if cache == "past":
        feeds |= {
            "past_k": randn(items, groups, past, E, seed=4),
            "past_v": randn(items, groups, past, width),
        }
    if cache == "lengths":
        feeds["lengths"] = np.array([keys, queries, max(queries, keys - 2)][:items])
    if shape := pick(
        [None, (queries, keys), (items, 1, queries, keys), (items, 4, queries, keys), (4, queries, keys)]
    ):
        visible = randn(*shape) > -0.5
        visible[..., queries // 2 :: queries, :] = False
        fill = pick([None, -np.inf, LOWEST])
        feeds["mask"] = (
            visible if fill is None else np.where(visible, randn(*shape, seed=5), np.float32(fill))
        )
    source = node(
        "Attention",
        feeds,
        "q k v mask past_k past_v lengths",
        "out present_k present_v" if cache == "past" else "out",
        opset=24,
        is_causal=pick([0, 1]),
        scale=pick([None, 0.4]),
        softcap=pick([None, 1.5]),
        q_num_heads=4 if is_flat else None,
        kv_num_heads=groups if is_flat else None,
    )
    assert_served(source, feeds)


def microsoft_mask(pick, items, queries, keys, *, has_starts=True):
    lengths = [keys, max(keys - 3, 1), 0][:items]
    masks = [
        None,
        np.array(lengths),
        np.array(lengths + [1, 0, 0][: items * has_starts]),
        padding(lengths, keys, left=pick([False, True])),
        randn(items, queries, keys) > 0,
    ]
    return {} if (mask := pick(masks)) is None else {"mask": mask.astype(np.int32)}


def tolerance(fill):
    """In a row that has only -10,000 added, a score keeps three decimals."""
    return 2e-3 if fill is None else 2e-5


@pytest.mark.parametrize("seed", SEEDS)
def test_the_operator_with_projections(seed):
    pick = random.Random(seed).choice
    items, queries, past, fill = pick([1, 3]), pick([1, 5, 33]), pick([None, 0, 6]), pick([None, -1e30, -2.0])
    keys, widths = queries + (past or 0), pick([None, [2 * E, 2 * E, 16]]) if past is None else None
    feeds = {"x": randn(items, queries, 24), **microsoft_mask(pick, items, queries, keys)}
    if past is not None:
        feeds["past"] = randn(2, items, 2, past, E)
    elif pick([False, True]):
        feeds["extra"] = randn(pick([1, items]), 2, queries, keys)
    total = sum(widths or [6 * E])
    source = node(
        "com.microsoft.Attention",
        feeds,
        "x weights bias mask past extra",
        "out" if past is None else "out present",
        constants={"weights": randn(24, total) / np.float32(5), "bias": randn(total)},
        num_heads=2,
        qkv_hidden_sizes=widths,
        unidirectional=pick([0, 1]),
        scale=pick([None, 0.4]),
        mask_filter_value=fill,
    )
    assert_served(source, feeds, tolerance=tolerance(fill))


def test_the_operator_with_projections_in_half_precision():
    feeds = {"x": randn(2, 20, 24).astype(np.float16), "mask": np.array([20, 7], np.int32)}
    constants = {"weights": (randn(24, 96) / 5).astype(np.float16), "bias": randn(96).astype(np.float16)}
    source = node(
        "com.microsoft.Attention", feeds, "x weights bias mask", constants=constants, dtype=10, num_heads=2
    )
    assert_served(source, feeds, tolerance=2e-3)


@pytest.mark.parametrize("for_columns", [False, True])
def test_the_quantised_operator(for_columns):
    rng, shape = np.random.default_rng(0), (6 * E,) if for_columns else ()
    feeds = {"x": rng.integers(0, 255, (2, 21, 24), np.uint8), "mask": padding([21, 8], 21).astype(np.int32)}
    constants = {
        "weights": rng.integers(-60, 60, (24, 6 * E), np.int8),
        "bias": randn(6 * E),
        "x_scale": 0.01,
        "scales": rng.uniform(0.005, 0.01, shape).astype(np.float32),
        "x_zero": np.uint8(120),
        "zeros": np.zeros(shape, np.int8),
    }
    order = "x weights bias x_scale scales mask x_zero zeros"
    assert_served(node("com.microsoft.QAttention", feeds, order, constants=constants, num_heads=2), feeds)


@pytest.mark.parametrize("seed", SEEDS)
def test_multi_head_attention(seed):
    pick = random.Random(seed).choice
    items, queries, fill = pick([1, 3]), pick([1, 5, 33]), pick([None, -1e30])
    kind, past = pick(["self", "cross", "by heads", "past"]), 6
    new = queries + 4 * (kind in ("cross", "by heads"))
    keys, is_flat = new + past * (kind == "past"), kind != "by heads"
    feeds = {
        "q": randn(items, queries, 2 * E, seed=1),
        "k": heads_or_flat(is_flat, items, 2, new, 2),
        "v": heads_or_flat(is_flat, items, 2, new, 3),
        **microsoft_mask(pick, items, queries, keys, has_starts=False),
    }
    if kind == "past":
        feeds |= {"past_k": randn(items, 2, past, E, seed=4), "past_v": randn(items, 2, past, E, seed=5)}
    if pick([False, True]):
        feeds["extra"] = randn(pick([1, items]), pick([1, 2]), queries, keys)
    source = node(
        "com.microsoft.MultiHeadAttention",
        feeds,
        "q k v bias mask extra past_k past_v",
        "out present_k present_v" if kind == "past" else "out",
        constants=pick([{}, {"bias": randn(6 * E)}]),
        num_heads=2,
        unidirectional=pick([0, 1]),
        scale=pick([None, 0.4]),
        mask_filter_value=fill,
    )
    assert_served(source, feeds, tolerance=tolerance(fill))


def grouped_feeds(items, queries, lengths, room, *, groups=2, is_packed=False):
    feeds = {"q": randn(items, queries, (4 + 2 * groups * is_packed) * E, seed=1)}
    if not is_packed:
        feeds |= {
            "k": randn(items, queries, groups * E, seed=2),
            "v": randn(items, queries, groups * E, seed=3),
        }
    feeds |= {
        "past_k": randn(items, groups, room, E, seed=4),
        "past_v": randn(items, groups, room, E, seed=5),
    }
    return feeds | {"last": np.array(lengths, np.int32) - 1, "total": np.array(max(lengths), np.int32)}


def grouped(feeds, *, groups=2, **keywords):
    order = "q k v past_k past_v last total cos sin positions extra sinks"
    outputs = "out present_k present_v"
    return node(
        "com.microsoft.GroupQueryAttention",
        feeds,
        order,
        outputs,
        num_heads=4,
        kv_num_heads=groups,
        **keywords,
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_grouped_query_attention(seed):
    pick = random.Random(seed).choice
    queries, lengths = pick(
        [(20, [20, 20]), (20, [20, 11]), (1, [30, 30]), (1, [30, 12]), (7, [30]), (1, [1])]
    )
    groups, rotates = pick([1, 2, 4]), pick([0, 1])
    room = max(lengths) - queries + pick([0, 0, 25])
    feeds = grouped_feeds(len(lengths), queries, lengths, room, groups=groups, is_packed=pick([False, True]))
    if pick([False, False, True]):
        feeds["extra"] = randn(1, 4, queries, max(lengths))
    angles = randn(64, E // 2)
    source = grouped(
        feeds,
        groups=groups,
        constants={"cos": np.cos(angles), "sin": np.sin(angles)} if rotates else {},
        do_rotary=rotates,
        rotary_interleaved=pick([0, 1]),
        # ONNX Runtime's two kernels give different windows to queries that are padding.
        local_window_size=pick([None, 6]) if min(lengths) >= queries else None,
        scale=pick([None, 0.4]),
        softcap=pick([None, 1.5]),
    )
    assert_served(source, feeds)


def test_a_cache_that_is_bound_as_its_own_output_grows_in_place():
    feeds, results = grouped_feeds(2, 1, [30, 12], 50), []
    for session in sessions(grouped(feeds)):
        binding = session.io_binding()
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feeds.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output("out")
        for name in "kv":
            binding.bind_ortvalue_output(f"present_{name}", values[f"past_{name}"])
        session.run_with_iobinding(binding)
        results.append(binding.copy_outputs_to_cpu())
    assert session.served == 1
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_lengths_beyond_the_cache_are_an_error():
    feeds = grouped_feeds(1, 1, [30], 10)
    with pytest.raises(Exception, match="the lengths do not fit a cache of 10 rows"):
        sessions(grouped(feeds))[1].run(None, feeds)


def test_sinks_and_returned_scores_stay_with_the_runtime():
    feeds = grouped_feeds(1, 1, [30], 29)
    assert_left(grouped(feeds, constants={"sinks": randn(4)}), feeds, "input 11")
    assert_left(grouped(feeds, smooth_softmax=1), feeds, "the attribute smooth_softmax")
    feeds = {name: randn(1, 2, 5, E) for name in "qkv"}
    assert_left(node("Attention", feeds, "q k v", "out a b scores"), feeds, "are an output")
