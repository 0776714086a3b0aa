"""PyTorch's eager forms. They run on the threads that `torch.set_num_threads` set."""

from collections.abc import Callable
from typing import Any

from eaves._bench.arrays import Array, stored
from eaves._bench.inputs import Inputs, visible
from eaves._bench.peers.forms import Call, bound, sdpa_options
from eaves._bench.workloads import Workload


def fused(w: Workload, inputs: Inputs, threads: int) -> Call | None:
    import torch

    if w.softcap is not None or w.score:
        return None
    return call_of(torch.nn.functional.scaled_dot_product_attention, w, inputs, sdpa_options(w, inputs))


def unfused(w: Workload, inputs: Inputs, threads: int) -> Call | None:
    """Separate operators, which is how a softcap runs in eager torch."""
    import torch

    cap = w.softcap
    if cap is None or w.score:
        return None
    hidden = None if w.pattern == "full" else stored(~visible(w))

    def attention(q: Array, k: Array, v: Array) -> Array:
        if w.heads != w.kv_heads:
            k, v = (x.repeat_interleave(w.heads // w.kv_heads, 1) for x in (k, v))
        scores = (q * (w.width**-0.5 / cap) @ k.mT).tanh_() * cap
        if inputs.bias is not None:
            scores += inputs.bias
        if hidden is not None:
            scores.masked_fill_(hidden, -torch.inf)
        return torch.nn.functional.dropout(scores.softmax(-1), w.dropout) @ v

    return call_of(attention, w, inputs, {})


def call_of(function: Callable[..., Array], w: Workload, inputs: Inputs, options: dict[str, Any]) -> Call:
    """torch takes neither pages nor a second type, so gathering and widening are part of its call.

    It has no block formats, and gets their values beforehand.
    """
    pages = inputs.pages
    if w.blocks or (pages is None and w.kv_dtype is None):
        return bound(function, w, inputs.q, inputs.k, inputs.v, options)

    def dense(x: Array) -> Array:
        if pages is not None:
            x = x.transpose(0, 1)[:, pages.table].flatten(2, 3).transpose(0, 1)
        return x.to(inputs.q.dtype)

    source = pages or inputs
    return lambda: function(inputs.q, dense(source.k), dense(source.v), **options)
