"""The function registered with `AttentionInterface`."""

from typing import Any

import torch
from torch import Tensor

from eaves import attention
from eaves.transformers._cache import pages_behind
from eaves.transformers._deferred import Deferred
from eaves.transformers._mask import StructuredMask


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attends `[B, H, L, E]` queries to unrepeated keys and values, and returns `[B, L, H, Ev]`.

    `s_aux` is a sink for each head, and `sinks` one for each query, `[B, H, L, 1]`.
    """
    _refuse_unsupported(kwargs, attention_mask)
    pages = pages_behind(key, value)
    if pages is None:
        key = key.dense() if isinstance(key, Deferred) else key
        value = value.dense() if isinstance(value, Deferred) else value

    queries = query.shape[2]
    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        options = _implied_options(causal, sliding_window, queries)
    else:
        options = _mask_options(attention_mask, queries, key.shape[2] if pages is None else pages.length)
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if dropout:
        options["dropout_p"] = dropout
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux
    if sinks is not None:
        options["return_lse"] = True

    if pages is None:
        out = attention(query, key, value, scale=scaling, **options)
    else:
        pages.note_reader(getattr(module, "is_causal", False))
        out = pages.store.attend(query, scale=scaling, **options)
    if sinks is not None:
        out, lse = out
        out = (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _refuse_unsupported(kwargs: dict[str, Any], mask: Tensor | None) -> None:
    if kwargs.get("output_attentions"):
        feature = "output_attentions=True, as it never forms the attention weights"
    elif kwargs.get("head_mask") is not None:
        feature = "head_mask"
    elif mask is None and (kwargs.get("indices") is not None or kwargs.get("block_indices") is not None):
        feature = "sparse attention that is given by indices alone, with no mask"
    else:
        return
    raise ValueError(f'eaves cannot honour {feature}; use attn_implementation="eager"')


def _implied_options(causal: bool, sliding_window: int | None, queries: int) -> dict[str, Any]:
    """What transformers means by no mask: a lone query is the last, and several start at the first key."""
    options: dict[str, Any] = {}
    if causal and queries > 1:
        options.update(causal=True, q_offset=0)
    if sliding_window is not None:
        options["window"] = (sliding_window - 1, sliding_window - 1)
    return options


def _mask_options(mask: Tensor, queries: int, keys: int) -> dict[str, Any]:
    if isinstance(mask, StructuredMask):
        if mask.fits(queries, keys):
            return dict(mask.options)
        mask = mask.dense()
    return {"mask": mask} if mask.dtype == torch.bool else {"bias": mask}
