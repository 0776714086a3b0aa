"""`varlen_attn`, directly and under `patch()`."""

import importlib
import inspect
from types import SimpleNamespace

import pytest
import torch

import eaves.torch
from eaves.torch import Route, varlen_attn
from gpu_reference import assert_same_with_gradients, attend_packed, cumulative, in_pages, packed
from support import assert_close, needs_torch

# With no queries, no keys, and more queries than keys.
QUERIES, KEYS = [5, 0, 70, 3, 9, 1], [5, 4, 150, 0, 6, 33]
LENGTHS = cumulative(QUERIES), cumulative(KEYS), max(QUERIES), max(KEYS)
WINDOWS = [(-1, -1), (-1, 0), (7, 0), (3, 2), (4, -1)]
WITH_LSE = SimpleNamespace(lse=True)


@pytest.fixture(
    params=[pytest.param("torch.nn.attention.varlen", marks=needs_torch("today's varlen_attn"), id="stock")]
)
def stock(request):
    return importlib.import_module(request.param)


def check(function, window):
    assert_same_with_gradients(
        lambda *qkv: function(*qkv, *LENGTHS, window_size=window, scale=0.3, enable_gqa=True),
        lambda *qkv: attend_packed(*qkv, QUERIES, KEYS, window=window, scale=0.3)[0],
        *packed(QUERIES, KEYS),
    )


def test_the_signature_is_torchs(stock):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (varlen_attn, stock.varlen_attn)
    )
    assert ours == theirs


@pytest.mark.parametrize("window", WINDOWS)
def test_values_and_gradients(window):
    check(varlen_attn, window)


@pytest.mark.parametrize("window", WINDOWS[:3])
def test_under_the_patch(stock, window):
    with eaves.torch.patch() as patch:
        check(stock.varlen_attn, window)
    assert patch.calls == {Route("eaves"): 1}


def test_the_patch_ends(stock):
    eaves.torch.patch().undo()
    with pytest.raises((RuntimeError, AssertionError)):
        check(stock.varlen_attn, (-1, -1))


def test_into_the_callers_array_under_the_patch(stock):
    q, k, v = packed(QUERIES, KEYS, kv_heads=4)
    out = torch.empty_like(q)
    with eaves.torch.patch():
        stock.varlen_attn_out(out, q, k, v, *LENGTHS)
    assert_close(out, attend_packed(q, k, v, QUERIES, KEYS)[0])


@pytest.mark.parametrize("patched", [False, True])
def test_compiled(stock, patched):
    function = stock.varlen_attn if patched else varlen_attn
    torch.compiler.reset()
    with eaves.torch.patch():
        check(torch.compile(function, backend="aot_eager", fullgraph=True), (-1, 0))


def test_lse():
    qkv = packed(QUERIES, KEYS, kv_heads=4)
    results = varlen_attn(*qkv, *LENGTHS, return_aux=WITH_LSE)
    for ours, expected in zip(results, attend_packed(*qkv, QUERIES, KEYS), strict=True):
        assert_close(ours, expected)


def test_tokens_after_the_last_sequence_give_zeros():
    q, k, v = packed([*QUERIES, 2], [*KEYS, 3])
    out = varlen_attn(q, k, v, *LENGTHS, enable_gqa=True)
    assert_close(out[:-2], attend_packed(q[:-2], k[:-3], v[:-3], QUERIES, KEYS)[0])
    assert not out[-2:].any()


@pytest.mark.parametrize("paged", [False, True])
def test_only_the_used_keys_count(paged):
    q, k, v = packed(QUERIES, KEYS)
    used = [5, 1, 100, 0, 6, 20]
    kept = [[x[:count] for x, count in zip(array.split(KEYS), used, strict=True)] for array in (k, v)]
    expected = attend_packed(q, *map(torch.cat, kept), QUERIES, used, causal=True)
    options = {"seqused_k": torch.tensor(used), "window_size": (-1, 0), "enable_gqa": True}
    if paged:
        k, v, options["block_table"] = in_pages(kept, 16)
    for ours, theirs in zip(
        varlen_attn(q, k, v, *LENGTHS, return_aux=WITH_LSE, **options), expected, strict=True
    ):
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"enable_gqa": False}, "without enable_gqa"),
        ({"scale": 0.0}, "scale must be greater than 0"),
        ({"window_size": 3}, "window_size must be two integers"),
        ({"cu_seq_q": LENGTHS[0].float()}, "cu_seq_q is torch.float32"),
        ({"cu_seq_q": LENGTHS[0].flip(0)}, "must start at 0 and never fall"),
        ({"cu_seq_k": LENGTHS[1] * 2}, "nor exceed the number of keys"),
        ({"cu_seq_k": LENGTHS[1][:-1]}, "cu_seq_k has shape"),
        ({"seqused_k": torch.tensor(KEYS) + 1}, "seqused_k must be from 0"),
        ({"query": torch.zeros(1, 88, 4, 16)}, r"it must be \[tokens, heads, width\]"),
    ],
)
def test_errors(change, message):
    names = "query", "key", "value", "cu_seq_q", "cu_seq_k", "max_q", "max_k"
    arguments = dict(zip(names, [*packed(QUERIES, KEYS), *LENGTHS], strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        varlen_attn(**{**arguments, "enable_gqa": True, **change})


def test_pages_allow_no_gradients():
    q, k, v = packed([2], [5], kv_heads=4)
    k, v, table = in_pages([[k], [v]], 4)
    with pytest.raises(RuntimeError, match="query requires a gradient"):
        varlen_attn(
            q.requires_grad_(),
            k,
            v,
            cumulative([2]),
            None,
            2,
            5,
            seqused_k=torch.tensor([5]),
            block_table=table,
        )
