"""The full attention function, its packed form, and merging of partial results."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from eaves import _native
from eaves._core import torch_layer
from eaves._core.arrays import Array, Floats, Integers, is_compiling, is_tensor
from eaves._core.blocks import Quantized

Declared = TypeVar("Declared", bound=Callable[..., Any])


def _passes_options_on(declared: Declared) -> Declared:
    """Gives a declared signature its body: the options that a call names go to `run`, which checks them."""
    names = declared.__kwdefaults__ or {}

    @functools.wraps(declared)
    def attention(q: Array, k: Array | Quantized, v: Array | Quantized, **options: Any) -> Any:
        for name in options:
            if name not in names:
                raise TypeError(f"{name} is not an option of eaves.attention")
        return run(q, k, v, options)

    wrapper = cast(Declared, attention)
    wrapper.__kwdefaults__ = names  # `wraps` leaves them out.
    return wrapper


@_passes_options_on
def attention(
    q: Array,
    k: Array | Quantized,
    v: Array | Quantized,
    *,
    mask: Array | None = None,
    bias: Array | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    kv_lens: Integers | None = None,
    q_offset: Integers | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Floats | None = None,
    sinks: Floats | None = None,
    dropout_p: float = 0.0,
    seed: int | None = None,
    k_scale: Floats | None = None,
    v_scale: Floats | None = None,
    page_table: Array | Sequence[Sequence[int]] | None = None,
    compute: str = "auto",
    flush_denormals: bool = True,
    threads: int | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    out_dtype: object = None,
) -> Any:
    """Computes `softmax(q @ k.T * scale) @ v` exactly, without ever holding the L x S scores.

    All options combine. `[B]` stands for the axes before the heads.

    Args:
        q: `[..., H, L, E]`, in f32, bf16, f16 or f64.
        k: `[..., Hkv, S, E]`. Query head `h` uses head `h // (H / Hkv)`. It may be fp8 or `Quantized`.
        v: `[..., Hkv, S, Ev]`, in k's dtype unless either is `Quantized`.
        mask: Bool, broadcast to `[..., H, L, S]`. True attends.
        bias: Added to the scores, broadcast likewise. -inf hides a key.
        causal: A query sees the keys up to its position.
        window: `(left, right)`, inclusive distances from the position. None leaves a side open.
        kv_lens: An int or `[B]`. Keys from this index on are hidden.
        q_offset: An int or `[B]`. Query `i` sits at position `q_offset + i`; by default `kv_len - L`.
        scale: The factor on the scores; by default `1 / sqrt(E)`.
        softcap: Replaces a scaled score by `softcap * tanh(score / softcap)`.
        alibi_slopes: `[H]`. Subtracts `slope * abs(key - position)` from each score.
        sinks: `[H]`. One more logit in the softmax, with no value.
        dropout_p: The probability of dropping a weight.
        seed: Fixes the dropout pattern; by default drawn from torch's generator for torch tensors.
        k_scale: A float or `[Hkv]`. A stored key times its scale is the real one.
        v_scale: The same for values.
        page_table: `[B, pages]`. k and v are then `[page, Hkv, page_size, width]`; needs `kv_lens`.
        compute: The type of the multiplications, one of `compute_types()`.
        flush_denormals: Whether denormal numbers count as zero.
        threads: The most threads to use.
        return_lse: Also return each row's log-sum-exp, `[..., H, L]`.
        out: Where to write the result.
        out_dtype: The result's type; by default q's.

    Returns:
        `[..., H, L, Ev]`, an array of q's kind, or `(out, lse)`. A row that sees no key is zero.

    Raises:
        ValueError, TypeError: An argument is wrong. Nothing has been written.
    """


def attention_varlen(
    q: Array,
    k: Array | Quantized,
    v: Array | Quantized,
    cu_seqlens_q: Integers,
    cu_seqlens_k: Integers,
    **options: Any,
) -> Any:
    """Attention over sequences packed as `[tokens, H, width]`.

    Sequence `i` owns the tokens from `cu_seqlens[i]` to `cu_seqlens[i + 1]`. The options are those of
    `attention`, except `mask`, `bias`, `kv_lens` and `page_table`. lse is `[tokens, H]`.
    """
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise TypeError("cu_seqlens_q and cu_seqlens_k must be integers, but got None")
    return run(q, k, v, {**options, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k})


def merge(outs: Sequence[Array], lses: Sequence[Array], *, sinks: Floats | None = None) -> tuple[Any, Any]:
    """Joins the `(out, lse)` results of the same queries over disjoint sets of keys.

    Pass `sinks` here and not to the parts. A row whose every bias is near `finfo.min` has lost its
    weights in lse, which is a `ValueError`.
    """
    try:
        outs, lses = list(outs), list(lses)
    except TypeError:
        kinds = f"{type(outs).__name__} and {type(lses).__name__}"
        raise TypeError(f"outs and lses must be sequences of arrays, but got {kinds}") from None
    if is_compiling() or _native.is_intercepted([*outs, *lses, sinks]):
        return torch_layer.load().merge(outs, lses, sinks)
    return _native.merge(outs, lses, sinks)


def run(q: Array, k: Array | Quantized, v: Array | Quantized, options: dict[str, Any]) -> Any:
    """Goes straight to the kernel unless torch has to differentiate, cast or record the call."""
    draw_seed(q, options)
    result = None if is_compiling() else _native.attention(q, k, v, options)
    if result is None:
        return torch_layer.load().attention(q, k, v, options)
    return result


def drops_weights(options: dict[str, Any]) -> bool:
    try:
        if options.get("dropout_p"):  # torch.compile cannot trace `bool` of a symbolic float.
            return True
    except (RuntimeError, ValueError):  # An array has no truth value.
        raise TypeError(
            f"dropout_p must be a number, but got {type(options['dropout_p']).__name__}"
        ) from None
    return False


def draw_seed(q: Array, options: dict[str, Any]) -> None:
    """Gives a call with dropout a seed if it has none."""
    if drops_weights(options) and options.get("seed") is None:
        if is_tensor(q):
            options["seed"] = torch_layer.load().draw_seed()
        else:
            options["seed"] = int.from_bytes(os.urandom(8), "little")
