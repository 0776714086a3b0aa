"""The meaning of the GPU interfaces, from their docs and source: a sequence at a time, in float64."""

import itertools

import torch

from support import assert_close, leaves, randn


def attend(q, k, v, *, scale=None, causal=False, window=(-1, -1), softcap=0.0, slopes=None, key_bias=0.0):
    """Out `[L, H, Ev]` and lse `[H, L]` of `[tokens, heads, width]` arrays."""
    group = q.shape[1] // k.shape[1]
    k, v = (x.double().repeat_interleave(group, 1) for x in (k, v))
    scores = torch.einsum("ihe,jhe->hij", q.double(), k) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + key_bias
    behind = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    if slopes is not None:
        scores = scores - slopes[:, None, None] * behind.abs()
    left, right = window[0], 0 if causal else window[1]
    seen = ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))
    weights = torch.softmax(scores.masked_fill(~seen, -1e30), -1) * seen
    return torch.einsum("hij,jhe->ihe", weights, v), scores.masked_fill(~seen, -torch.inf).logsumexp(-1)


def flash_window(window, causal, most_keys):
    """The window that flash-attn 2.8.3 gives its kernel, from csrc/flash_attn/flash_api.cpp."""
    left, right = (side if 0 <= side < most_keys else -1 for side in window)
    right = 0 if causal else right
    return left, most_keys if left >= 0 > right else right


def attend_as_flash(q, k, v, *, most_keys=None, causal=False, window=(-1, -1), slopes=None, **options):
    """`attend` with the quirks of that kernel, from mask.h and softmax.h beside it."""
    window = flash_window(window, causal, len(k) if most_keys is None else most_keys)
    if slopes is not None and window == (-1, 0):
        options["key_bias"], slopes = slopes[:, None, None] * torch.arange(len(k)), None
    out, lse = attend(q, k, v, window=window, slopes=slopes, **options)
    return out, lse.masked_fill(lse == -torch.inf, torch.inf)


def attend_each(sequences, slopes=None, meaning=attend, **options):
    """The outs and the lses of `(q, k, v)` triples. Slopes may be `[H]` or `[B, H]`."""
    own = slopes if slopes is not None and slopes.dim() == 2 else itertools.repeat(slopes)
    results = [meaning(*qkv, slopes=each, **options) for qkv, each in zip(sequences, own, strict=False)]
    return [out for out, _ in results], [lse for _, lse in results]


def attend_packed(q, k, v, queries, keys, **options):
    outs, lses = attend_each(zip(q.split(queries), k.split(keys), v.split(keys), strict=True), **options)
    return torch.cat(outs), torch.cat(lses, 1)


def cumulative(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def packed(queries, keys, kv_heads=2):
    shapes = (sum(queries), 4, 16), (sum(keys), kv_heads, 16), (sum(keys), kv_heads, 16)
    return [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def in_pages(sequences, size):
    """Shuffled pages of each list of `[tokens, heads, width]` arrays, and their table. The rest is NaN."""
    most = max(-(-len(x) // size) for x in sequences[0])
    table = torch.randperm(len(sequences[0]) * most, generator=torch.Generator().manual_seed(0)).view(
        -1, most
    )
    pools = []
    for arrays in sequences:
        rows = torch.full((len(arrays), most * size, *arrays[0].shape[1:]), torch.nan)
        for row, x in zip(rows, arrays, strict=True):
            row[: len(x)] = x
        pools.append(rows.view(-1, size, *rows.shape[2:])[table.flatten().argsort()])
    return *pools, table.int()


def assert_same_with_gradients(function, expected, *inputs):
    results = []
    for call in (function, expected):
        own = leaves(*inputs)
        out = call(*own)
        results.append([out, *torch.autograd.grad(out, own, randn(*out.shape, seed=9).to(out.dtype))])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, 2e-5)


def turned(x, angles, interleaved):
    """The rotary embedding of `[L, H, E]` as a product of complex numbers."""
    pairs = angles.shape[1]
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    numbers = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles[:, None])
    x = x.clone()
    x[..., first], x[..., second] = numbers.real, numbers.imag
    return x
