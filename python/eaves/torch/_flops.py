"""What `FlopCounterMode` counts for eaves' operators: as for torch's fused kernel, hidden keys included."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from eaves._torch import block_operators  # noqa: F401  It defines its operators.
from eaves._torch.operators import unpack
from eaves.torch._flex import operators  # noqa: F401  Likewise.

# The products as wide as a key, and those as wide as a value.
_FORWARD = 1, 1
_BACKWARD = 3, 2  # The scores again, dQ and dK; dP and dV.


def _flops(scores: int, q: Tensor, out: Tensor, products: tuple[int, int]) -> int:
    return 2 * scores * (products[0] * q.shape[-1] + products[1] * out.shape[-1])


def _attention_flops(out: Tensor, operands: tuple[Any, ...], products: tuple[int, int]) -> int:
    q, k, _, options = unpack(operands)
    if options["cu_seqlens_q"] is None:
        pages = 1 if options["page_table"] is None else options["page_table"].shape[-1]
        scores = out.shape[:-1].numel() * k.shape[-2] * pages
    elif type(options["cu_seqlens_q"]) is Tensor:
        scores = q.shape[1] * int(
            (options["cu_seqlens_q"].diff().long() * options["cu_seqlens_k"].diff()).sum()
        )
    else:  # A fake tensor has no lengths, so this is the most that it can be.
        scores = q.shape[1] * q.shape[0] * k.shape[0]
    return _flops(scores, q, out, products)


def _flex_flops(out: Tensor, tensors: list[Tensor], products: tuple[int, int]) -> int:
    q, k, *_ = tensors
    return _flops(out.shape[:-1].numel() * k.shape[-2], q, out, products)


def _forward(*operands: Any, out_val: tuple[Tensor, ...]) -> int:
    return _attention_flops(out_val[0], operands, _FORWARD)


def _block_forward(k_format: object, v_format: object, *operands: Any, out_val: tuple[Tensor, ...]) -> int:
    return _attention_flops(out_val[0], operands, _FORWARD)


def _backward(*arguments: Any, out_val: object) -> int:
    _, _, out, _, _, *operands = arguments
    return _attention_flops(out, tuple(operands), _BACKWARD)


def _flex_forward(tensors: list[Tensor], call: str, out_val: tuple[Tensor, ...]) -> int:
    return _flex_flops(out_val[0], tensors, _FORWARD)


def _flex_backward(*arguments: Any, out_val: object) -> int:
    _, _, out, _, tensors, _, _ = arguments
    return _flex_flops(out, tensors, _BACKWARD)


register_flop_formula(torch.ops.eaves.attention, get_raw=True)(_forward)
register_flop_formula(torch.ops.eaves.block_attention, get_raw=True)(_block_forward)
register_flop_formula(torch.ops.eaves.attention_backward, get_raw=True)(_backward)
register_flop_formula(torch.ops.eaves.flex_attention, get_raw=True)(_flex_forward)
register_flop_formula(torch.ops.eaves.flex_attention_backward, get_raw=True)(_flex_backward)
