"""flash-attn's rotary embeddings, in torch's operators, for tensors on any device.

The tables `cos` and `sin` are `[positions, rotary_dim / 2]`, and get no gradient. A pair is two neighbouring
channels if `interleaved`, and else one from each half. Channels past `rotary_dim` stay as they are.
"""

from typing import Any

import torch
from torch import Tensor

from eaves.flash_attn._rotary import overwrite, positions_of, rotate, rotate_pairs

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates `[B, L, H, E]`, or `[tokens, H, E]` with `cu_seqlens`, and backwards if `conjugate`.

    Each sequence starts at position `seqlen_offsets`, an int or `[B]`. `max_seqlen` is not read.
    """
    positions, has_position = positions_of(x, seqlen_offsets, cu_seqlens)
    rotated = rotate(x, cos, -sin if conjugate else sin, positions, interleaved)
    if has_position is not None:
        rotated = torch.where(has_position[:, None, None], rotated, x)
    return overwrite(x, rotated) if inplace else rotated


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`apply_rotary`, with the arguments in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place, in `[B, L, 3, H, E]`, or in `[B, L, H + 2 * Hkv, E]` given `num_heads_q`."""
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif (
        qkv.dim() == 4 and num_heads_q is not None and qkv.shape[2] - num_heads_q in range(0, qkv.shape[2], 2)
    ):
        q, k, v = qkv.split([num_heads_q, *[(qkv.shape[2] - num_heads_q) // 2] * 2], 2)  # type: ignore[no-untyped-call]
    else:
        raise ValueError(
            f"qkv has shape {list(qkv.shape)} and num_heads_q is {num_heads_q}; "
            "it must be [B, L, 3, H, E] or [B, L, num_heads_q + 2 * Hkv, E]"
        )
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary(q, cos, sin, seqlen_offsets, interleaved=interleaved)
    k = apply_rotary(k, cos_k, sin_k, seqlen_offsets, interleaved=interleaved)
    return overwrite(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place, in `[B, L, 2, Hkv, E]`."""
    if kv.dim() != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv has shape {list(kv.shape)}; it must be [B, L, 2, Hkv, E]")
    k, v = kv.unbind(2)
    return overwrite(
        kv, torch.stack([apply_rotary(k, cos, sin, seqlen_offsets, interleaved=interleaved), v], 2)
    )


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates `[B, L, H, E]` by each token's angles, `[L, n]` or `[B, L, n]`, which get gradients."""
    return rotate_pairs(x, cos, sin, interleaved)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates every pair by a right angle."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)  # type: ignore[no-untyped-call]
    return torch.stack([-b, a], axis).flatten(-2)


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for `dim` channels, and applies them in place. `scale_base` turns on XPos.

    The private names are flash-attn's too, because models subclass it and use them.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        decay = None if scale_base is None else (self._channels(device) + 0.4 * dim) / (1.4 * dim)
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _channels(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._channels(device) / self.dim).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        kept = self._cos_cached
        suits = kept is not None and (kept.device, kept.dtype) == (device, dtype)
        if suits and seqlen <= self._seq_len_cached and not (self.training and kept.is_inference()):
            return
        # Casting the module to 16 bits rounds its buffers too far for long sequences.
        frequencies = (
            self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        )
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies
        tables = angles.cos(), angles.sin()
        if self.scale is None or self.scale_base is None:
            self._cos_cached, self._sin_cached = (table.to(dtype) for table in tables)
        else:
            growth = self.scale ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_cached, self._sin_cached = ((table * growth).to(dtype) for table in tables)
            self._cos_k_cached, self._sin_k_cached = ((table / growth).to(dtype) for table in tables)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns qkv or, given `kv`, takes `qkv` for q and returns both.

        The tables grow to `max_seqlen` positions, or else to those that the tokens need.
        """
        if max_seqlen is None:
            latest = int(seqlen_offset.max()) if isinstance(seqlen_offset, Tensor) else seqlen_offset
            max_seqlen = latest + qkv.shape[1]
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        for_q = self._cos_cached, self._sin_cached
        for_k = for_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q)
        return (
            apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset),
            apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset),
        )
