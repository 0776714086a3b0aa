"""What `FlopCounterMode` counts for eaves' operators: as for torch's fused kernel, hidden keys included."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from eaves._torch import block_operators  # noqa: F401  It defines its operators.
from eaves._torch.operators import unpack
from eaves.torch._flex import operators  # noqa: F401  Likewise.


def _flops(out: Tensor, operands: tuple[Any, ...], key_products: int, value_products: int) -> int:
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
    return 2 * scores * (key_products * q.shape[-1] + value_products * out.shape[-1])


def _forward(*operands: Any, out_val: tuple[Tensor, ...]) -> int:
    return _flops(out_val[0], operands, 1, 1)


def _block_forward(k_format: object, v_format: object, *operands: Any, out_val: tuple[Tensor, ...]) -> int:
    return _flops(out_val[0], operands, 1, 1)


def _backward(*arguments: Any, out_val: object) -> int:
    _, _, out, _, _, *operands = arguments
    # The scores again, dQ and dK; dP and dV.
    return _flops(out, tuple(operands), 3, 2)


def _flex_flops(out: Tensor, tensors: list[Tensor], key_products: int, value_products: int) -> int:
    keys, width = tensors[1].shape[-2:]
    return 2 * out.shape[:-1].numel() * keys * (key_products * width + value_products * out.shape[-1])


def _flex_forward(tensors: list[Tensor], call: str, out_val: tuple[Tensor, ...]) -> int:
    return _flex_flops(out_val[0], tensors, 1, 1)


def _flex_backward(*arguments: Any, out_val: object) -> int:
    _, _, out, _, tensors, _, _ = arguments
    return _flex_flops(out, tensors, 3, 2)


register_flop_formula(torch.ops.eaves.attention, get_raw=True)(_forward)
register_flop_formula(torch.ops.eaves.block_attention, get_raw=True)(_block_forward)
register_flop_formula(torch.ops.eaves.attention_backward, get_raw=True)(_backward)
register_flop_formula(torch.ops.eaves.flex_attention, get_raw=True)(_flex_forward)
register_flop_formula(torch.ops.eaves.flex_attention_backward, get_raw=True)(_flex_backward)
