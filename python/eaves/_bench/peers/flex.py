"""PyTorch's FlexAttention, compiled. It skips hidden blocks, fuses score functions and splits decodes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from eaves._bench.arrays import Array, stored
from eaves._bench.errors import ContenderError
from eaves._bench.inputs import Inputs
from eaves._bench.peers.forms import Call
from eaves._bench.peers.pytorch import call_of
from eaves._bench.workloads import Workload

_BLOCKS = (128, 64, 32)  # torch's default first
_MOST_WASTE = 1.3  # computed pairs for each visible one


@dataclass(frozen=True)
class Flex:
    """A form. Without `may_compile` it reports its absence wherever it would have run."""

    fitted: bool = False  # with smaller blocks than torch's default, where those are mostly hidden pairs
    may_compile: bool = True

    def __call__(self, w: Workload, inputs: Inputs, threads: int) -> Call | None:
        # On a CPU it has no backward pass or dropout, and for a plain prompt it is `sdpa`'s algorithm again.
        is_plain = w.pattern == "full" and not w.bias and w.softcap is None and not w.score and w.queries > 1
        if w.train or w.dropout or is_plain:
            return None
        block = fitted_block(w) if self.fitted else _BLOCKS[0]
        if self.fitted and (block == _BLOCKS[0] or not self.may_compile):
            return None
        if not self.may_compile:
            raise ContenderError("skipped", "--no-compile was given, though it can be PyTorch's fastest form")
        call = call_of(functools.partial(_compiled(w, threads), **options(w, inputs, block)), w, inputs, {})
        try:
            call()
        except RuntimeError as error:  # no C++ compiler, or a CPU that torch has no template for
            lines = str(getattr(error, "inner_exception", error)).splitlines()  # a dump of the graph follows
            cause = "".join(lines[:1])
            raise ContenderError("skipped", f"torch cannot compile it here: {cause}") from error
        return call


@functools.lru_cache(maxsize=1)
def _compiled(w: Workload, threads: int) -> Callable[..., Array]:
    """torch recompiles a function only a few times, so each workload and thread count starts afresh."""
    import torch
    from torch.nn.attention.flex_attention import flex_attention

    torch.compiler.reset()
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def fitted_block(w: Workload) -> int:
    """The largest that wastes little work on hidden pairs, or else the smallest."""
    first, end = (edge[:, 0, :, 0] for edge in w.key_range())

    def computed(block: int) -> int:
        starts = np.arange(0, w.queries, block)
        low = np.minimum.reduceat(first, starts, 1) // block * block
        high = np.minimum(-(-np.maximum.reduceat(end, starts, 1) // block) * block, w.keys)
        return int(((high - low) * np.diff(starts, append=w.queries)).sum())

    return next((x for x in _BLOCKS if computed(x) <= _MOST_WASTE * (end - first).sum()), _BLOCKS[-1])


def options(w: Workload, inputs: Inputs, block: int = _BLOCKS[0]) -> dict[str, Any]:
    """The keywords of `flex_attention`. The block mask is built once, as a model does for its layers."""
    from torch.nn.attention.flex_attention import create_block_mask

    blocks = None
    if w.pattern != "full":
        items = w.batch if w.pattern == "padded" else None
        blocks = create_block_mask(_mask_mod(w), items, None, w.queries, w.keys, "cpu", block)
    cap, bias, table, keys, offset = w.softcap, inputs.bias, inputs.table, w.keys, w.keys - w.queries
    slopes = stored(w.slopes()) if w.score == "alibi" else None

    def score_mod(score: Array, item: Array, head: Array, query: Array, key: Array) -> Array:
        if cap is not None:
            score = (score / cap).tanh() * cap
        if slopes is not None:
            score = score - slopes[head] * (query + offset - key).abs()
        if table is not None:
            score = score + table[head, query - key + keys]
        return score if bias is None else score + bias[0, head, query, key]

    is_plain = cap is None and bias is None and not w.score
    return {
        "score_mod": None if is_plain else score_mod,
        "block_mask": blocks,
        "enable_gqa": w.heads != w.kv_heads,
    }


def _mask_mod(w: Workload) -> Callable[[Array, Array, Array, Array], Array]:
    first, end = (stored(edge[:, 0, :, 0].repeat(w.batch // len(edge), 0)) for edge in w.key_range())
    return lambda item, head, query, key: (first[item, query] <= key) & (key < end[item, query])
