"""The workloads and their NumPy reference, judged by the tests' own reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import reference
from eaves._bench import reference as cli_reference
from eaves._bench.inputs import make_inputs, visible
from eaves._bench.peers import ggml
from eaves._bench.peers.ours import eaves_call
from eaves._bench.probes import keys_probe
from eaves._bench.workloads import ITEM_BYTES, PATTERNS, WORKLOADS, Workload
from eaves._core.arrays import BLOCK_BYTES
from eaves.cli import spelling

BASE = Workload("base", 3, 4, 2, 20, 300, 8)
MEANINGS = {
    "full": {},
    "causal": {"causal": True},
    "follow-up": {"causal": True},
    "one-pad": {"causal": True, "mask": torch.arange(300) > 0},
    "window": {"window": (255, 0)},
    "padded": {"kv_lens": torch.tensor([30, 120, 210])},
}
STARTS = torch.tensor([21, 78, 108, 174, 192, 255])


def meaning(pattern, queries):
    query, key = torch.arange(300 - queries, 300)[:, None], torch.arange(300)
    documents = [torch.bucketize(x, STARTS, right=True) for x in (query, key)]
    masks = {
        "documents": (documents[0] == documents[1]) & (key <= query),
        "prefix": (key <= query) | (key < 75),
    }
    return {"mask": masks[pattern]} if pattern in masks else MEANINGS[pattern]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("queries", [20, 310])
@pytest.mark.parametrize("train", [False, True])
def test_exact_answer(pattern, queries, train, monkeypatch):
    monkeypatch.setattr(cli_reference, "_SCORES_AT_ONCE", 300 * 64)
    w = replace(BASE, pattern=pattern, queries=queries, train=train, bias=True, softcap=1.5)
    inputs = make_inputs(w)
    leaves = [x.double().requires_grad_() for x in (inputs.q, inputs.k, inputs.v)]
    out, _ = reference.attention(*leaves, bias=inputs.bias, softcap=1.5, **meaning(pattern, queries))
    expected = torch.autograd.grad(out, leaves, inputs.q.double()) if train else [out.detach()]
    for got, right in zip(cli_reference.exact_answer(w, inputs), expected, strict=True):
        np.testing.assert_allclose(got, right.numpy(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_flops_count_visible_pairs_only(pattern):
    w = replace(BASE, pattern=pattern, queries=310)
    pairs = np.broadcast_to(visible(w), (w.batch, w.heads, w.queries, w.keys)).sum()
    assert w.flops() == pytest.approx(4 * pairs * w.width)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_roof_reads_only_keys_that_some_query_sees(pattern):
    w = replace(BASE, pattern=pattern, kv_dtype="f16")
    keys = np.broadcast_to(visible(w).any(2), (w.batch, w.kv_heads, w.keys)).sum()
    assert w.seen_bytes() == keys_probe(w, make_inputs(w), 1).amount == 2 * keys * w.width * 2


def test_intensity_of_a_square_call():
    # 4 * S * S * E operations over four arrays of S * E floats.
    assert WORKLOADS["large"].flops() / WORKLOADS["large"].least_bytes() == 512 / 4


def test_special_data_is_special():
    tiny = torch.finfo(torch.float32).tiny
    k = make_inputs(replace(BASE, data="denormal")).k
    assert 0.2 < ((k != 0) & (k.abs() < tiny)).float().mean() < 0.3

    peaked = make_inputs(replace(BASE, kv_heads=4, width=64, data="peaked"))
    weights = (peaked.q.double() @ peaked.k.double().mT / 8).softmax(-1)
    assert (weights < tiny).float().mean() > 0.3


def test_pages_are_shuffled_and_hold_the_keys():
    inputs = make_inputs(replace(BASE, page_size=10))
    table = inputs.pages.table
    assert table.flatten().tolist() != list(range(table.numel()))
    assert torch.equal(inputs.pages.k[table[2, 7]], inputs.k[2, :, 70:80])


@pytest.mark.parametrize(("kv_dtype", "row_bytes"), [(None, 384), ("q8_0", 102), ("q4_0", 54)])
@pytest.mark.parametrize("latent", [None, 64])
def test_blocks_and_values_inside_the_keys(kv_dtype, row_bytes, latent):
    w = replace(BASE, width=96, kv_dtype=kv_dtype, latent=latent, page_size=10, compute="f32")
    inputs = make_inputs(w)
    (exact,) = cli_reference.exact_answer(w, inputs)
    expected, _ = reference.attention(inputs.q.double(), inputs.k.double(), inputs.v.double())
    np.testing.assert_allclose(exact, expected, rtol=0, atol=1e-12)
    np.testing.assert_allclose(eaves_call(w, inputs, 1)[1](), exact, rtol=0, atol=1e-5)
    assert w.seen_bytes() == keys_probe(w, inputs, 1).amount == 3 * 2 * 300 * row_bytes * (1 if latent else 2)
    assert w.flops() == 2 * 3 * 4 * 20 * 300 * (96 + (latent or 96))


@pytest.mark.parametrize("format", BLOCK_BYTES)
def test_the_commands_know_every_block_format(format):
    w = replace(BASE, width=96, kv_dtype=format, compute="f32")
    inputs = make_inputs(w)
    (exact,) = cli_reference.exact_answer(w, inputs)
    np.testing.assert_allclose(eaves_call(w, inputs, 1)[1](), exact, rtol=0, atol=1e-5)
    assert format in ggml.TYPES
    assert spelling.type_among(tuple(ITEM_BYTES))(format.upper()) == format


@pytest.mark.parametrize("name", [name for name, w in WORKLOADS.items() if w.flex])
def test_flex_workloads_and_their_plain_forms(name):
    small = replace(WORKLOADS[name], heads=2, kv_heads=2, queries=200, keys=300, width=8)
    for w, form in (
        (small, "flex"),
        (small.plain(), "attention" if small.softcap or "alibi" in name else "drop-in"),
    ):
        inputs = make_inputs(w)
        own, call = eaves_call(w, inputs, torch.get_num_threads())
        assert own == form
        assert (
            cli_reference.relative_error(
                cli_reference.arrays_of(call()), cli_reference.exact_answer(w, inputs)
            )
            < 1e-5
        )
