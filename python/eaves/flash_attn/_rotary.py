"""The rotation behind `rotary` and `flash_attn_with_kvcache`."""

from typing import Any

import torch
from torch import Tensor

from eaves._torch.checks import require


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotates the leading channels of `[..., H, E]` by angles `[..., pairs]`, in their promoted type."""
    pairs = cos.shape[-1]
    if cos.shape != sin.shape or 2 * pairs > x.shape[-1]:
        raise ValueError(
            f"the rotary cos and sin have {pairs} and {sin.shape[-1]} columns; "
            f"their shapes must be equal, with at most {x.shape[-1] // 2}"
        )
    axis, cos, sin = -1 if interleaved else -2, cos[..., None, :], sin[..., None, :]
    a, b = (
        x[..., : 2 * pairs].reshape(*x.shape[:-1], *((pairs, 2) if interleaved else (2, pairs))).unbind(axis)
    )
    rotated = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([rotated, x[..., 2 * pairs :]], -1)


def rotate(x: Tensor, cos: Any, sin: Any, positions: Tensor, interleaved: bool) -> Tensor:
    """`rotate_pairs` by the rows of two tables at `positions`, with sums in f32 or wider, and in x's type."""
    for name, table in (("cos", cos), ("sin", sin)):
        if not isinstance(table, Tensor):
            raise TypeError(f"the rotary {name} must be a tensor, but got {type(table).__name__}")
        if table.dim() != 2 or table.shape != cos.shape:
            raise ValueError(
                f"the rotary {name} has shape {list(table.shape)}; both must be [positions, rotary_dim / 2]"
            )
    has_row = (positions >= 0) & (positions < cos.shape[0])
    require(has_row, "the rotary cos and sin must have a row for each new position")
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table.detach()[positions].to(wide) for table in (cos, sin))
    return rotate_pairs(x, cos, sin, interleaved).to(x.dtype)


def positions_of(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Each token's position and, for packed tokens, whether it belongs to a sequence."""
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise ValueError(f"x has shape {list(x.shape)}; it must be [B, L, H, E], or [tokens, H, E] if packed")
    batch = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if not isinstance(offsets, Tensor):
        offsets = torch.full((1 if cu_seqlens is None else batch,), offsets, device=x.device)
    elif offsets.shape != (batch,):
        raise ValueError(f"seqlen_offsets has shape {list(offsets.shape)}; it must be {[batch]}")
    if offsets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"seqlen_offsets is {offsets.dtype}; it must be int32 or int64")
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return offsets[:, None] + tokens, None
    sequences = torch.searchsorted(cu_seqlens[1:-1].contiguous(), tokens, right=True)
    belongs = (tokens >= cu_seqlens[0]) & (tokens < cu_seqlens[-1])
    return ((offsets - cu_seqlens[:-1])[sequences] + tokens) * belongs, belongs


def overwrite(x: Tensor, new: Tensor) -> Tensor:
    """Writes `new` into x, and returns x with the history of `new`.

    As under flash-attn's kernel, autograd does not learn of the write. It would refuse one to a leaf or to a
    part of `qkv.unbind()`, where models make it.
    """
    if new.requires_grad:
        written: Tensor = _Overwrite.apply(x, new)
        return written
    x.data.copy_(new)
    return x


class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, new: Tensor) -> Tensor:
        x.data.copy_(new)
        return x

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, gradients[0]
