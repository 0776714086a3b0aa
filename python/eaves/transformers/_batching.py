"""transformers' continuous batching, which packs all requests into one row and builds no mask for eaves."""

import functools
from typing import Any

import torch
from torch import Tensor

from eaves._torch import ragged as _ragged

MARK = "write_index"
"""A keyword that only continuous batching passes to an attention function."""


@functools.cache
def allow_continuous_batching() -> None:
    """Wraps the manager's choice of attention, once. It refuses all but a list of names."""
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    stock = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
    if stock is None:
        return

    @functools.wraps(stock)
    def switch(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != "eaves":
            stock(self, model, *args, **kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch  # type: ignore[method-assign]


def attend_requests(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, kwargs: dict[str, Any], **options: Any
) -> Tensor:
    """Attends each request's `[1, H, L, E]` queries to its own keys, and returns `[1, L, H, Ev]`."""
    cu_q, cu_k = kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"]
    if kwargs.get("cache") is not None or not isinstance(cu_k, Tensor):
        raise ValueError(
            f"eaves cannot batch {type(module).__name__} continuously, because it leaves the paged cache to "
            'the attention function; use a later transformers, or attn_implementation="sdpa"'
        )
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    out, _ = _ragged.attend_packed(
        q, k, v, cu_q.long(), cu_k.long(), causal=True, window=(_window(module), None), **options
    )
    return out[None].contiguous()


def _window(module: Any) -> int | None:
    """How far back a query sees, by the rule with which the paged cache drops keys."""
    size, types = getattr(module.config, "sliding_window", None), getattr(module.config, "layer_types", None)
    slides = types is None or types[module.layer_idx] == "sliding_attention"
    return size - 1 if size and slides else None
