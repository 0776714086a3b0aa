"""ONNX's own Attention, from opset 23."""

import onnx_ir as ir

from eaves._onnx.fused.lowering import Lowering, for_items, keys, only, positions, split
from eaves._onnx.nodes import Declined
from eaves._onnx.recipe import Operand, size, step

_ATTRIBUTES = "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision"


def attention(node: Lowering) -> None:
    node.check(7, 3, (0, 1, 2, 4, 5), _ATTRIBUTES)
    mask, past_k, past_v, lengths = map(node.optional, range(3, 7))
    if mask is not None and mask.dtype not in (ir.DataType.BOOL, node.dtype):
        raise Declined("its mask is not known to be of bools or of the scores' type")
    if node.attribute("scale") == 0 or node.operand(2).dtype != node.dtype:
        raise Declined("its scale is zero, or its values have a type of their own")
    heads, groups = node.attribute("q_num_heads"), node.attribute("kv_num_heads")
    is_flat = bool(heads and groups) and node.rank(0, (3, 4)) == 3

    q, k, v = (node.lifter.heads(node.operand(place)) for place in range(3))
    if is_flat:
        q, k, v = map(split, (q, k, v), (heads, groups, groups))
    k, v = node.cached(k, past_k, 1), node.cached(v, past_v, 2)
    first: Operand = 0 if past_k is None else size(past_k, 2)
    scores = node.scores(q, k)
    if mask is not None and mask.dtype == ir.DataType.BOOL:
        scores = only(node.lifter.mask(mask), scores)
    elif mask is not None:
        scores = step("Add", scores, node.lifter.mask(mask))
    if lengths is not None:
        scores = only(step("Less", keys(k), for_items(lengths)), scores)
        first = step("Sub", for_items(lengths), size(q, 2))
    if node.attribute("is_causal"):
        scores = only(step("LessOrEqual", keys(k), positions(q, first)), scores)
    node.finish(scores, v, empty_is_zero=True, merges_heads=is_flat)
