"""Multi-head latent attention (DeepSeek-AI, 2024) on the latent itself.

A layer's `expand_kv` projects the whole cached latent to keys and values at every step. Here it gives
stand-ins instead. With few queries, the projection of the keys then moves to the queries, and that of the
values to the output.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from eaves.transformers._caches.pages import PagedStates
from eaves.transformers._caches.tensors import KEYS, VALUES
from eaves.transformers._deferred import Deferred, is_traced
from eaves.transformers._models import is_chosen


class Latent:
    """What one layer's keys and values follow from."""

    def __init__(self, layer: Any, states: tuple[Tensor, Tensor], expand: Callable[..., Any]) -> None:
        self._layer, self._states, self._expand = layer, states, expand
        self.rank, self.shared_width = (x.shape[3] for x in states)
        self.key_width: int = layer.qk_nope_head_dim
        """The part of a head's key that is its own. The rotary part is shared by all heads."""
        self.value_width: int = layer.v_head_dim
        self._weight: Tensor = layer.kv_b_proj.weight.view(-1, self.key_width + self.value_width, self.rank)

    def stand_ins(self) -> tuple[Tensor, Tensor]:
        batch, _, length, _ = self._states[0].shape
        rows, dtype = (batch, len(self._weight), length), self._states[0].dtype
        keys = LatentKeys.shaped((*rows, self.key_width + self.shared_width), dtype)
        values = LatentValues.shaped((*rows, self.value_width), dtype)
        keys.latent = values.latent = self
        return keys, values

    @functools.cached_property
    def expanded(self) -> tuple[Tensor, Tensor]:
        states: tuple[Tensor, Tensor] = self._expand(self._layer, *self._states)
        return states

    def is_cheaper(self, queries: int) -> bool:
        """Whether attending to the latent takes fewer multiplications than expanding it."""
        keys, own = self._states[0].shape[2], self.key_width + self.value_width
        saved, added = (keys - queries) * self.rank * own, queries * keys * (2 * self.rank - own)
        return queries < keys and added < saved and "expanded" not in vars(self)

    def absorb(self, query: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values in the latent's space, where all heads share one key."""
        own, shared = query.tensor_split([self.key_width], -1)
        absorbed = torch.einsum("bhle,her->bhlr", own, self._weight[:, : self.key_width])
        keys = _side_by_side(*self._states)
        return torch.cat([absorbed, shared], -1), keys, keys[..., : self.rank]

    def project(self, out: Tensor) -> Tensor:
        """From `[B, L, H, rank]` to the values' width."""
        return torch.einsum("blhr,her->blhe", out, self._weight[:, self.key_width :]).contiguous()


class _Expanded(Deferred):
    which: ClassVar[int]
    latent: Latent

    def dense(self) -> Tensor:
        return self.latent.expanded[self.which]


class LatentKeys(_Expanded):
    which = KEYS


class LatentValues(_Expanded):
    which = VALUES


def _side_by_side(left: Tensor, right: Tensor) -> Tensor:
    """Joins their rows, without a copy where they lie so already, as in our cache."""
    shares = left.untyped_storage().data_ptr() == right.untyped_storage().data_ptr()
    adjoins = right.storage_offset() == left.storage_offset() + left.shape[3] and left.stride(3) == 1
    if shares and adjoins and left.stride() == right.stride():
        return left.as_strided((*left.shape[:3], left.shape[3] + right.shape[3]), left.stride())
    return torch.cat([left, right], -1)


def is_latent(kind: type) -> bool:
    return hasattr(kind, "expand_kv")


def obstacle(layer: Any) -> str | None:
    """Why a layer always expands its latent, whatever its inputs."""
    if not is_chosen(getattr(layer, "config", None)):
        return 'attn_implementation is not "eaves"'
    if not is_known(layer.__class__):
        return "it expands its latent in a way that eaves does not know"
    projection = layer.kv_b_proj
    is_hooked = projection._forward_hooks or projection._forward_pre_hooks or "forward" in vars(projection)
    if type(projection) is not nn.Linear or is_hooked or projection.bias is not None:
        return "kv_b_proj is not a plain linear layer"
    if type(projection.weight) is not nn.Parameter or projection.weight.dtype.itemsize == 1:
        return "kv_b_proj has quantised or sharded weights"
    return "the model is in training" if layer.training else None


def deferring_expansion(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a layer's `expand_kv`."""

    @functools.wraps(stock)
    def expand_kv(self: Any, *states: Tensor, **named: Tensor) -> Any:
        if named or is_traced() or obstacle(self) or not _can_absorb(self.kv_b_proj.weight, *states):
            return stock(self, *states, **named)
        latent, shared = (x.dense("latent attention") if isinstance(x, PagedStates) else x for x in states)
        return Latent(self, (latent, shared), stock).stand_ins()

    return expand_kv


def _can_absorb(*tensors: Tensor) -> bool:
    if torch.is_autocast_enabled("cpu") or (
        torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    ):
        return False
    return all(x.device.type == "cpu" and x.dtype is tensors[0].dtype for x in tensors)


@functools.cache
def is_known(kind: Any) -> bool:
    """Tries its `expand_kv` on whole numbers, since another release or a subclass may do more there."""
    weight, latent, shared = (
        torch.arange(rows * columns, dtype=torch.float32, device="cpu").view(rows, columns)
        for rows, columns in ((10, 4), (3, 4), (3, 1))
    )
    sizes = {"qk_nope_head_dim": 2, "qk_rope_head_dim": 1, "v_head_dim": 3}
    layer = SimpleNamespace(kv_b_proj=lambda x: x @ weight.T, **sizes)
    own, values = (latent @ weight.T).view(1, 3, 2, 5).transpose(1, 2).tensor_split([2], -1)
    keys = torch.cat([own, shared.expand(1, 2, 3, 1)], -1)
    try:
        got_keys, got_values = kind.expand_kv(layer, latent[None, None], shared[None, None])
        return torch.equal(got_keys, keys) and torch.equal(got_values, values)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False
