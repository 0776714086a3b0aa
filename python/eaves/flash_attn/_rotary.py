"""The rotary embedding that `flash_attn_with_kvcache` applies."""

from typing import Any

import torch
from torch import Tensor

from eaves._ragged import check_axes, require


def rotate(x: Tensor, cos: Any, sin: Any, positions: Tensor, interleaved: bool) -> Tensor:
    """Turns the leading channels of `[B, L, H, E]` by the angles at `[B, L]` or `[B, 1]` positions."""
    check_axes(("positions", "rotary_dim / 2"), rotary_cos=cos, rotary_sin=sin)
    pairs = cos.shape[1]
    if cos.shape != sin.shape or 2 * pairs > x.shape[-1]:
        raise ValueError(
            f"rotary_cos and rotary_sin have shapes {list(cos.shape)} and {list(sin.shape)}; "
            f"they must be equal, with at most {x.shape[-1] // 2} columns"
        )
    require(positions < cos.shape[0], "rotary_cos and rotary_sin must have a row for each new position")
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[positions][:, :, None].to(wide) for table in (cos, sin))
    axis = -1 if interleaved else -2
    turned = x[..., : 2 * pairs].to(wide).reshape(*x.shape[:-1], *((pairs, 2) if interleaved else (2, pairs)))
    a, b = turned.unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * pairs :]], -1)
