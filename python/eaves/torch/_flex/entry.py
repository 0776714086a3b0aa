"""torch's `flex_attention`: its arguments, its checks and its results."""

from typing import Any

import torch
from torch import Tensor

from eaves._torch import versions
from eaves._torch.ragged import check_axes, check_equal_heads
from eaves.torch._flex import tracing
from eaves.torch._flex.tracing import Mod

# The size of the one block in torch's mask for any length.
_ANY_LENGTH = 1 << 30


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention` on the CPU, with gradients and without a compiler.

    Args:
        query: `[B, H, L, E]`.
        key: `[B, Hkv, S, E]`. B may be 1.
        value: `[B, Hkv, S, Ev]`.
        score_mod: `(score, b, h, q_idx, kv_idx) -> score`, of element-wise operations and indexing into
            captured tensors. Those get gradients.
        block_mask: torch's `BlockMask`, with blocks of any size. Only partial ones ask its `mask_mod`.
        scale: The factor on the scores; by default `1 / sqrt(E)`.
        enable_gqa: Allows any Hkv that divides H.
        return_lse: Also return each row's log-sum-exp, `[B, H, L]`.
        kernel_options: Have no effect, since they tune torch's own kernels.
        return_aux: An `AuxRequest`, for lse and each row's highest score.

    Returns:
        `[B, H, L, Ev]`, or that and lse, or that and an `AuxOutput`. A row that sees no key is zero.

    Raises:
        NotImplementedError: A function uses an operation that eaves lacks.
        IndexError: A function indexes a tensor out of range, for a key that is not hidden.
    """
    return serve((query, key, value), score_mod, block_mask, scale, enable_gqa, return_lse, return_aux, None)


def serve(
    inputs: tuple[Tensor, Tensor, Tensor],
    score_mod: Mod | None,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    return_aux: Any,
    fallback: dict[str, Any] | None,
) -> Any:
    """With `fallback`, its kernel options, torch gets a compiled call that eaves cannot serve."""
    _check(inputs, score_mod, block_mask, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux cannot both be given")
    if torch.compiler.is_dynamo_compiling():
        from eaves.torch._flex import compiled

        results = compiled.attend(inputs, score_mod, block_mask, scale, fallback)
    elif any(versions.is_batched(x) or versions.is_grad_tracking(x) for x in inputs):
        raise NotImplementedError("flex_attention does not work under torch.func or torch.vmap")
    elif block_mask is None:
        results = tracing.attend(inputs, score_mod, None, (), (), scale)
    else:
        lists = block_mask.as_tuple()[2:6]
        results = tracing.attend(inputs, score_mod, block_mask.mask_mod, lists, block_mask.BLOCK_SIZE, scale)
    out, lse = results[:2]  # Older releases' operator has no third result, and no `return_aux`.
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    return out, AuxOutput(lse if return_aux.lse else None, results[2] if return_aux.max_scores else None)


def _check(inputs: tuple[Tensor, Tensor, Tensor], score_mod: Any, block_mask: Any, enable_gqa: bool) -> None:
    query, key, value = inputs
    check_axes(("batch", "heads", "length", "width"), query=query, key=key, value=value)
    if not enable_gqa:
        check_equal_heads(query.shape[1], key.shape[1], value.shape[1])
    for name, x in (("key", key), ("value", value)):
        if x.shape[0] != query.shape[0] and x.shape[0] != 1:
            raise ValueError(f"{name} has a batch of {x.shape[0]}; it must be 1 or query's, {query.shape[0]}")
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"score_mod must be a function, but got {type(score_mod).__name__}")
    if block_mask is None:
        return
    if not hasattr(block_mask, "kv_num_blocks"):
        raise TypeError(f"block_mask must be a BlockMask, but got {type(block_mask).__name__}")
    if not block_mask.kv_num_blocks.is_cpu:
        raise ValueError(f"block_mask is on {block_mask.kv_num_blocks.device}; it must be on the CPU")
    queries, keys = block_mask.seq_lengths
    if block_mask.BLOCK_SIZE[0] != _ANY_LENGTH and (queries != query.shape[2] or keys != key.shape[2]):
        raise ValueError(
            f"block_mask is for {queries} queries and {keys} keys, "
            f"but there are {query.shape[2]} and {key.shape[2]}"
        )
