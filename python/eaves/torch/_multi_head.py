"""`aten::_native_multi_head_attention`: the fast path of nn.MultiheadAttention and nn.TransformerEncoder."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from eaves._core.attention import attention, attention_varlen
from eaves._torch import versions
from eaves.torch._routing import Call, reason_for_torch
from eaves.torch._serving import distinct

OPERATOR = torch.ops.aten._native_multi_head_attention.default
# What `mask_type` says that the mask has.
_QUERIES_AND_KEYS, _ITEMS_AND_KEYS, _ALL_AXES = range(3)


class Layer(NamedTuple):
    """The operator's arguments."""

    query: Tensor
    key: Tensor
    value: Tensor
    embed_dim: int
    num_head: int
    qkv_weight: Tensor
    qkv_bias: Tensor
    proj_weight: Tensor
    proj_bias: Tensor
    mask: Tensor | None = None
    need_weights: bool = True
    average_attn_weights: bool = True
    mask_type: int | None = None


def reason_to_leave(layer: Layer) -> str | None:
    """Why torch must serve the call. It also raises the errors."""
    x, width = layer.query, layer.embed_dim
    if layer.need_weights:
        return "nn.MultiheadAttention returns its weights; pass need_weights=False"
    if versions.has_dispatch_mode() or type(x) is not Tensor:
        return "fast path of nn.MultiheadAttention or nn.TransformerEncoder, compiled or traced"
    shapes = [tuple(weight.shape) for weight in layer[5:9]]
    is_usual = (
        layer.key is x is layer.value
        and shapes == [(3 * width, width), (3 * width,), (width, width), (width,)]
        and x.dim() == 3
        and 0 < layer.num_head <= width
        and width % layer.num_head == 0
        and all(weight.dtype == x.dtype for weight in layer[5:9])
    )
    if is_usual and x.is_nested:
        is_usual = layer.mask is None and x.is_contiguous() and bool((_sizes(x)[:, 1] == width).all())
    elif is_usual:
        is_usual = x.size(2) == width and (layer.mask is None or layer.mask.shape == _mask_shape(layer))
    if not is_usual:
        return "fast path of nn.MultiheadAttention, with arguments that the module does not give"
    return reason_for_torch(Call(_rows(x, width), layer.qkv_weight, layer.proj_weight, layer.mask))


def _sizes(nested: Tensor) -> Tensor:
    return nested._nested_tensor_size()


def _rows(x: Tensor, width: int) -> Tensor:
    return x.values().view(-1, width) if x.is_nested else x


def _mask_shape(layer: Layer) -> tuple[int, ...] | None:
    items, length, _ = layer.query.shape
    shapes = {
        _QUERIES_AND_KEYS: (length, length),
        _ITEMS_AND_KEYS: (items, length),
        _ALL_AXES: (items, layer.num_head, length, length),
    }
    return None if layer.mask_type is None else shapes.get(layer.mask_type)


def serve(layer: Layer) -> Tensor:
    x, mask = layer.query, layer.mask
    rows = _rows(x, layer.embed_dim)
    projected = linear(rows, layer.qkv_weight, layer.qkv_bias)
    q, k, v = projected.view(*rows.shape[:-1], 3, layer.num_head, -1).unbind(-3)
    if x.is_nested:
        starts = pad(_sizes(x)[:, 0].cumsum(0), (1, 0))
        heads, out = attention_varlen(q, k, v, starts, starts), torch.empty_like(x)
        torch.addmm(layer.proj_bias, heads.flatten(1), layer.proj_weight.T, out=_rows(out, layer.embed_dim))
        return out

    heads = torch.empty(q.shape, dtype=q.dtype)
    q, k, v, out = (array.transpose(1, 2) for array in (q, k, v, heads))
    if mask is None:
        attention(q, k, v, out=out)
    else:
        # Any number but zero hides a key, as in torch's kernel.
        visible = distinct(mask[:, None, None] if layer.mask_type == _ITEMS_AND_KEYS else mask) == 0
        _, lse = attention(q, k, v, mask=visible, out=out, return_lse=True)
        if (is_empty := lse == -torch.inf).any():
            out[is_empty] = torch.nan
    return linear(heads.flatten(2), layer.proj_weight, layer.proj_bias)
