"""Linear attention: the gated delta rule, and the short convolution before it."""

from __future__ import annotations

from typing import Any

from eaves import _native
from eaves._core import torch_layer
from eaves._core.arrays import Array, Integers, is_compiling


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    state: Array | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Integers | None = None,
    threads: int | None = None,
) -> tuple[Any, Any]:
    """The linear attention of Gated DeltaNet and of Kimi Delta Attention, for inference.

    For each token: `S = exp(g) * S`, then `S += outer(k, beta * (v - k @ S))`, and `out = scale * q @ S`.
    Each input may be f32, bf16 or f16; the arithmetic is f32.

    Args:
        q: `[B, Hk, L, E]`.
        k: `[B, Hk, L, E]`. Value head `h` uses key head `h // (H / Hk)`.
        v: `[B, H, L, Ev]`.
        g: The log decay: `[B, H, L]`, or `[B, H, L, E]` for one per channel.
        beta: `[B, H, L]`.
        scale: By default `1 / sqrt(E)`.
        state: f32 `[B, H, E, Ev]` to start from, in place of zeros. It is not modified.
        normalize_qk: First divides q and k by `sqrt(sum of squares + 1e-6)`.
        cu_seqlens: The boundaries of sequences that are packed in a batch of one. Each has its own state.
        threads: The most threads to use.

    Returns:
        The output, `[B, H, L, Ev]` in q's type, and the new state.

    Raises:
        ValueError, TypeError: An argument is wrong, or requires a gradient.
    """
    if is_compiling() or _native.is_intercepted([q, k, v, g, beta, scale, state, cu_seqlens]):
        traced = torch_layer.load().gated_delta_rule(
            q=q,
            k=k,
            v=v,
            g=g,
            beta=beta,
            scale=scale,
            state=state,
            normalize_qk=normalize_qk,
            cu_seqlens=cu_seqlens,
            threads=threads,
        )
        if traced is not None:
            return traced
    return _native.gated_delta_rule((q, k, v, g, beta), scale, state, normalize_qk, cu_seqlens, threads)


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    state: Array | None = None,
    activation: str | None = None,
    cu_seqlens: Integers | None = None,
    threads: int | None = None,
) -> tuple[Any, Any]:
    """Convolves each channel with its own latest inputs, for inference.

    Args:
        x: `[B, L, C]`, in f32, bf16 or f16, as the other arrays.
        weight: `[C, K]`, with up to 64 taps. The last meets a token's own input.
        bias: `[C]`.
        state: The inputs before the first, in place of zeros: `[B, K - 1, C]`, or up to 64 of them. It is
            not modified.
        activation: None or `"silu"`, which is also called `"swish"`.
        cu_seqlens: As in `gated_delta_rule`.
        threads: The most threads to use.

    Returns:
        The output, shaped like x, and the new state, in x's type.

    Raises:
        ValueError, TypeError: An argument is wrong, or requires a gradient.
    """
    if activation is not None and not (isinstance(activation, str) and activation in ("silu", "swish")):
        raise ValueError(f'activation is {activation!r}, but must be None or "silu"')
    silu = activation is not None
    if is_compiling() or _native.is_intercepted([x, weight, bias, state, cu_seqlens]):
        traced = torch_layer.load().causal_conv1d(
            x=x, weight=weight, bias=bias, state=state, silu=silu, cu_seqlens=cu_seqlens, threads=threads
        )
        if traced is not None:
            return traced
    return _native.causal_conv1d((x, weight), bias, (state, False), silu, cu_seqlens, threads)
