"""Accuracy, hidden keys, stable bits and memory."""

import sys

import pytest
import torch

import eaves
import reference
import variants
from support import assert_close, qkv, randn, rms, run_python, torch_math


@pytest.mark.parametrize(
    ("queries", "keys", "value_mean", "sharpness"),
    [(64, 64, 0, 1), (200, 512, 0, 1), (200, 512, 0, 8), (1, 32768, 1, 1), (40, 32768, 1, 1)],
)
def test_error_is_at_most_twice_that_of_torch_math(queries, keys, value_mean, sharpness):
    q, k, v = qkv(queries, keys, batch=1, heads=2, width=64)
    tensors = q * sharpness, k, v + value_mean
    exact, _ = reference.attention(*tensors)
    assert rms(eaves.attention(*tensors), exact) <= 2 * rms(torch_math(*tensors), exact) + 1e-7


HIDING = {
    "mask": {"mask": torch.arange(200) < 150},
    "bias": {"bias": (torch.arange(200) < 150).float().log()},
    "causal": {"causal": True, "q_offset": 80},
    "window": {"window": (30, 10), "q_offset": 70},
    "length": {"kv_lens": 150},
}


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("options", HIDING.values(), ids=HIDING)
def test_hidden_keys_have_no_effect(options, poison, queries):
    q, k, v = qkv(queries, 200)

    def results():
        gradients = variants.gradients(variants.with_lse, (q, k, v), options)
        return *variants.with_lse(q, k, v, **options), *gradients

    clean = results()
    k[:, :, 150:], v[:, :, 150:] = poison, poison
    for poisoned, expected in zip(results(), clean, strict=True):
        assert torch.equal(poisoned, expected)


@pytest.mark.parametrize("poisoned", [1, 2], ids=["key", "value"])
def test_nan_reaches_exactly_the_rows_that_see_it(poisoned):
    tensors = qkv(70, 70)
    tensors[poisoned][:, :, 33] = torch.nan
    out = eaves.attention(*tensors, causal=True)
    assert out[:, :, :33].isfinite().all()
    assert out[:, :, 33:].isnan().all()


def test_a_row_that_sees_nothing_has_the_lse_of_its_sink():
    q, k, v = qkv()
    sinks = torch.tensor([1.0, 2.0, -3.0, -torch.inf])
    out, lse = variants.with_lse(q * torch.nan, k, v, kv_lens=0, sinks=sinks)
    assert not out.any()
    assert_close(lse, sinks.view(4, 1).expand_as(lse), 1e-6)


@pytest.mark.parametrize("size", [(1, 3000), (300, 300)], ids=str)
def test_bits_depend_on_neither_threads_nor_batch(size):
    tensors = qkv(*size, batch=3, kv_heads=1, width=32)
    options = {"causal": True, "softcap": 9.0, "bias": randn(size[1]), "sinks": randn(4)}

    def results(threads):
        chosen = options | {"threads": threads}
        return *variants.with_lse(*tensors, **chosen), *variants.gradients(variants.with_lse, tensors, chosen)

    serial = results(1)
    for threads in (None, 2, 7):
        assert all(map(torch.equal, results(threads), serial))
    assert torch.equal(eaves.attention(*(x[1:2] for x in tensors), **options), serial[0][1:2])


def test_inputs_are_not_modified():
    tensors, options = qkv(70, 70), variants.variants(70, 70)["all"]
    inputs = [*tensors, options["mask"], options["bias"]]
    before = [x.clone() for x in inputs]
    eaves.attention(*tensors, **options, dropout_p=0.5)
    assert all(map(torch.equal, inputs, before))


PEAK = """
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_is_linear_and_inputs_are_not_copied():
    code = """
        import numpy as np, eaves
        q = np.ones((1, 1, 8192, 16), np.float32)
        mask = np.broadcast_to(np.ones(8192, bool), (8192, 8192))
        long = np.ones((1, 64, 400_000), np.float16).swapaxes(1, 2)
        before = peak()
        eaves.attention(q, q, q, mask=mask, causal=True, threads=2)
        eaves.attention(long[:, :2], long, long, threads=2)
        print(peak() - before)
    """
    assert int(run_python(PEAK + code)) < 8 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_training_memory_is_linear():
    code = """
        import torch, eaves
        def step(length):
            q = torch.ones(1, 1, length, 16, requires_grad=True)
            eaves.attention(q, q, q, dropout_p=0.1, threads=2).sum().backward()
        step(64)
        before = peak()
        step(8192)
        print(peak() - before)
    """
    assert int(run_python(PEAK + code)) < 24 << 20
