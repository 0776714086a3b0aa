"""transformers' continuous batching, which packs all requests into one row and builds no mask for eaves."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from eaves._torch import ragged
from eaves.transformers._models import is_chosen
from eaves.transformers._versions import leaves_paging_to_attention

KEYWORD = "write_index"
"""A keyword that only continuous batching passes to an attention function."""


def allowing_eaves(stock: Callable[..., None]) -> Callable[..., None]:
    """Wraps the manager's choice of attention, which refuses all but a list of names."""

    @functools.wraps(stock)
    def switch(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if not is_chosen(model.config):
            stock(self, model, *args, **kwargs)

    return switch


def attend_requests(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, kwargs: dict[str, Any], **options: Any
) -> Tensor:
    """Attends each request's `[1, H, L, E]` queries to its own keys, and returns `[1, L, H, Ev]`."""
    if leaves_paging_to_attention(kwargs):
        raise ValueError(
            f"eaves cannot batch {type(module).__name__} continuously, because it leaves the paged cache to "
            'the attention function; use a later transformers, or attn_implementation="sdpa"'
        )
    cu_q, cu_k = kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"]
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    out, _ = ragged.attend_packed(
        q, k, v, cu_q.long(), cu_k.long(), causal=True, window=(_window(module), None), **options
    )
    return out[None].contiguous()


def _window(module: Any) -> int | None:
    """How far back a query sees, by the rule with which the paged cache drops keys."""
    size, types = getattr(module.config, "sliding_window", None), getattr(module.config, "layer_types", None)
    slides = types is None or types[module.layer_idx] == "sliding_attention"
    return size - 1 if size and slides else None
