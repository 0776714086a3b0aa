"""Every kind of call, for a thread with the least stack that the docs allow. Too little ends the process."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.attention.flex_attention import create_block_mask

import eaves
import eaves.flash_attn
import eaves.torch
from support import leaves, qkv, randn


def train(function, *inputs, **options):
    inputs = leaves(*inputs)
    out = function(*inputs, **options)
    return [out, *torch.autograd.grad(out.sum(), inputs)]


def attention(q, k, v):
    bias, ends = randn(q.shape[2], k.shape[2], dtype=q.dtype), [[0, 0, x.shape[2]] for x in (q, k)]
    out, lse = eaves.attention(q, k, v, return_lse=True)
    yield from eaves.merge([out, out], [lse, lse])
    yield from train(eaves.attention, q, k, v, bias=bias, causal=True, softcap=5.0, dropout_p=0.1, seed=1)
    yield from train(lambda *x: eaves.attention_varlen(*(y[0].transpose(0, 1) for y in x), *ends), q, k, v)
    yield from train(eaves.flash_attn.flash_attn_func, *(x.transpose(1, 2) for x in (q, k, v)))
    yield eaves.attention(q, k.mT.contiguous().mT, v, mask=bias > 0)
    yield eaves.attention(q, k, v, page_table=[[0]], kv_lens=[90])
    with eaves.torch.patch():
        yield from train(torch.nn.functional.scaled_dot_product_attention, q, k, v, enable_gqa=True)


def flex(q, k, v, blocks):
    def score_mod(score, batch, head, query, key):
        return score.tanh() + (query - key) / 64

    yield from train(
        eaves.torch.flex_attention, q, k, v, score_mod=score_mod, block_mask=blocks, enable_gqa=True
    )


def narrow_formats(q, k, v):
    for compute in eaves.compute_types():
        yield from train(eaves.attention, q, k, v, compute=compute)
    yield eaves.attention(q, eaves.quantize(k, "q8_0"), eaves.quantize(v, "q4_0"))
    for dtype in ("bfloat16", "q8_0"):
        cache = eaves.KVCache(1, 2, 64, dtype=dtype, rotate_k=True)
        cache.append(k, v)
        yield cache.attend(q)
        yield from map(torch.as_tensor, cache.read())


def linear(q):
    gates = torch.rand(q.shape[:3], generator=torch.Generator().manual_seed(0))
    yield from eaves.gated_delta_rule(q, q, q, -gates, gates, normalize_qk=True)
    yield from eaves.causal_conv1d(q[0], randn(64, 4), activation="silu")


def check():
    """Returns how many results were the same there as on this thread."""
    torch.set_num_threads(1)
    threading.stack_size(max(48 << 10, os.sysconf("SC_THREAD_STACK_MIN")))
    jobs = []
    for queries in (1, 70):
        blocks = create_block_mask(lambda b, h, i, j: j % 3 > 0, None, None, queries, 128, "cpu")
        for dtype in (torch.float32, torch.bfloat16, torch.float64):
            q, k, v = qkv(queries, 128, batch=1, width=64, dtype=dtype)
            jobs += [(attention, q, k, v), (flex, q, k, v, blocks)]
            jobs += [] if dtype == torch.float64 else [(narrow_formats, q, k, v), (linear, q)]
    # This thread goes first, because Python's own imports need more stack than that.
    expected = [result for job, *arguments in jobs for result in job(*arguments)]
    with ThreadPoolExecutor(1) as small:
        results = [
            result for job, *arguments in jobs for result in small.submit(list, job(*arguments)).result()
        ]
    assert all(map(torch.equal, results, expected))
    return len(results)
