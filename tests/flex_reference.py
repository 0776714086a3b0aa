"""FlexAttention as the dense formula in float64, and functions as people write them."""

import math

import torch
from torch.nn import functional
from torch.nn.attention import flex_attention as stock

from support import assert_close, leaves, randn


class Gathering(torch.overrides.TorchFunctionMode):
    """Older torches read a scalar index as a number, which vmap forbids."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function != torch.Tensor.__getitem__:
            return function(*args, **kwargs or {})
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        if not all(isinstance(index, (torch.Tensor, int)) for index in indices):
            return function(*args)
        return torch.ops.aten.index(args[0], [torch.as_tensor(index) for index in indices])


def at_each_place(function, shape, *scores):
    for axis in reversed(range(4)):
        function = torch.vmap(
            function, (*[0] * len(scores), *(0 if own == axis else None for own in range(4)))
        )
    with Gathering():
        return function(*scores, *map(torch.arange, shape))


def dense(q, k, v, score_mod=None, mask_mod=None, scale=None):
    """Out and lse."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if score_mod is not None:
        scores = at_each_place(score_mod, scores.shape, scores).double()
    if mask_mod is not None:
        scores = scores.masked_fill(~at_each_place(mask_mod, scores.shape), -math.inf)
    sees = (scores != -math.inf).any(-1, keepdim=True)
    scores = scores.where(sees, 0)
    return (scores.softmax(-1) * sees) @ v, scores.logsumexp(-1).where(sees[..., 0], -math.inf)


def blocks(mask_mod, q, k, size=128):
    return mask_mod and stock.create_block_mask(mask_mod, *q.shape[:3], k.shape[2], "cpu", size)


def with_gradients(call, inputs, captured):
    own = leaves(*inputs)
    out, lse = call(*own)
    loss = (out * randn(*out.shape, seed=8)).sum() + (lse.where(lse.isfinite(), 0) * randn(*lse.shape)).sum()
    wanted = [*own, *captured]
    gradients = torch.autograd.grad(loss, wanted, allow_unused=True)
    return [
        out,
        lse,
        *(torch.zeros_like(x) if d is None else d for x, d in zip(wanted, gradients, strict=True)),
    ]


def check(flex, inputs, score_mod=None, mask_mod=None, captured=(), size=128, tolerance=3e-5):
    block_mask = blocks(mask_mod, *inputs[:2], size)
    ours, expected = (
        with_gradients(call, inputs, captured)
        for call in (
            lambda *qkv: flex(*qkv, score_mod, block_mask, enable_gqa=True, return_lse=True),
            lambda *qkv: dense(*qkv, score_mod, mask_mod),
        )
    )
    for got, want in zip(ours, expected, strict=True):
        # A captured tensor's gradient is a long sum, with the rounding of its largest terms.
        largest = want.abs().nan_to_num(posinf=0).max().clamp(min=1)
        assert_close(got / largest, want / largest, tolerance)


def learned(*shape, seed=5):
    return randn(*shape, seed=seed).requires_grad_()


def score_mods(batch, heads, queries, keys):
    """By name: a function, and the tensors of it that are learned."""
    slopes, gain, table = learned(heads), learned(), learned(heads, queries + keys)
    bias, by_key, by_query = learned(batch, heads, queries, keys), learned(keys), learned(batch, queries)
    buckets, grid, pairs = learned(32, heads), learned(heads, 15, 15), learned(keys, queries)
    kinds = torch.randint(5, (batch, queries, keys), generator=torch.Generator().manual_seed(0))
    embedding, wide = learned(5, heads), learned(batch, 1, queries + 3, keys + 2)

    def t5(s, b, h, i, j):
        distance = (j - i).abs()
        far = 8 + (torch.log(distance.clamp(min=1).float() / 8) / math.log(128 / 8) * 8).to(torch.long)
        bucket = torch.where(distance < 8, distance, torch.min(far, torch.full_like(far, 15)))
        return s + buckets[bucket + (j > i).long() * 16, h]

    def in_place(s, b, h, i, j):
        own = s.clone()
        own += by_key[j]
        own.mul_(1.5)
        return own - s

    return {
        "identity": (lambda s, b, h, i, j: s, []),
        "constant": (lambda s, b, h, i, j: torch.zeros_like(s), []),
        "relative": (lambda s, b, h, i, j: s + (i - j) / 50, []),
        "alibi": (lambda s, b, h, i, j: s - torch.exp2(-((h + 1) * 8.0 / heads)) * (i - j).abs(), []),
        "learned alibi": (lambda s, b, h, i, j: s + slopes[h] * (j - i) / 100, [slopes]),
        "softcap": (lambda s, b, h, i, j: 2 * torch.tanh(s / 2), []),
        "temperature": (lambda s, b, h, i, j: s * gain.exp(), [gain]),
        "causal": (lambda s, b, h, i, j: torch.where(i >= j, s, -float("inf")), []),
        "lowest": (lambda s, b, h, i, j: s.masked_fill(j % 3 == 1, torch.finfo(s.dtype).min), []),
        "table": (lambda s, b, h, i, j: s + table[h, i - j + keys - 1], [table]),
        "table from the end": (lambda s, b, h, i, j: s + table[h][i - j], [table]),
        "clipped table": (lambda s, b, h, i, j: s * table[h, (i - j).clamp(-3, 3) + 3], [table]),
        "t5": (t5, [buckets]),
        "bias": (lambda s, b, h, i, j: s + bias[b, h, i, j], [bias]),
        "bias in steps": (lambda s, b, h, i, j: torch.tanh(s) + wide[b][0][i][j], [wide]),
        "transposed bias": (lambda s, b, h, i, j: pairs[j, i] + s, [pairs]),
        "gate": (lambda s, b, h, i, j: s * torch.sigmoid(bias[b, h, i, j]), [bias]),
        "bias twice": (lambda s, b, h, i, j: s * bias[b, h, i, 0] + bias[b, h, i, j], [bias]),
        "forgetting": (lambda s, b, h, i, j: s + by_query[b, i] * s - by_key[j], [by_query, by_key]),
        "image": (
            lambda s, b, h, i, j: s + grid[h, i // 8 % 8 - j // 8 % 8 + 7, i % 8 - j % 8 + 7],
            [grid],
        ),
        "graph": (lambda s, b, h, i, j: s + embedding[kinds[b, i, j], h], [embedding]),
        "embedding": (lambda s, b, h, i, j: s + functional.embedding((i + j) % 5, embedding)[h], [embedding]),
        "by head": (lambda s, b, h, i, j: torch.where((h % 2 == 0) | (b > 0), s, -s) * (h + 1) / 4, []),
        "activations": (lambda s, b, h, i, j: functional.gelu(s) + functional.softplus(s) - s.relu(), []),
        "waves": (lambda s, b, h, i, j: s + torch.cos((i - j) * 0.1 * slopes[h]) + s.sin(), [slopes]),
        "kerple": (lambda s, b, h, i, j: s - torch.log1p(slopes[h] ** 2 * abs(i - j)), [slopes]),
        "hash": (lambda s, b, h, i, j: s + ((i * 1_000_003 + j * 7919) % 11 ^ (j >> 1) & 3) / 8, []),
        "in place": (in_place, [by_key]),
    }


def mask_mods(batch, queries, keys):
    document = torch.arange(max(queries, keys)) // 53
    prefix = torch.tensor([70, 3, 0])[:batch]
    shown = randn(batch, queries, keys) > 0

    def causal(b, h, i, j):
        return i + keys - queries >= j

    def same_document(b, h, i, j):
        return document[i] == document[j]

    return {
        "all": stock.noop_mask,
        "causal": causal,
        "window": lambda b, h, i, j: (i - j <= 40) & (j - i < 3),
        "documents": stock.and_masks(same_document, lambda b, h, i, j: i >= j),
        "prefix": stock.or_masks(lambda b, h, i, j: j < prefix[b], causal),
        "dilated by head": lambda b, h, i, j: ((i - j) % (h + 2) == 0) & ~(j > i + 20),
        "neighbourhood": lambda b, h, i, j: ((i // 12 - j // 12).abs() <= 2) & ((i % 12 - j % 12).abs() <= 2),
        "dense": lambda b, h, i, j: shown[b, i, j],
        "none": lambda b, h, i, j: j < 0,
    }
