"""ONNX Runtime's MultiHeadAttention, and its Attention and QAttention, which hold the projections too."""

import onnx_ir as ir

from eaves._onnx.fused.lowering import END, Lowering, for_items, keys, only, positions, split
from eaves._onnx.nodes import LOWEST, MICROSOFT, Declined
from eaves._onnx.recipe import Operand, Term, cut, reshape, size, step, transpose

_ATTRIBUTES = "mask_filter_value num_heads scale unidirectional"
# A mask and its number of axes.
Mask = tuple[ir.Value, int] | None


def attention(node: Lowering) -> None:
    node.check(8, 3, (0, 1, 2, 3, 5, 6, 7), _ATTRIBUTES)
    mask, heads, is_flat = _mask(node, 4), node.attribute("num_heads"), node.rank(1, (3, 4)) == 3
    arrays, past_k, past_v = list(map(node.operand, range(3))), node.optional(6), node.optional(7)
    if not is_flat and (past_k is not None or node.returns_cache()):
        raise Declined("its keys come by heads, and have a cache as well")

    if (bias := node.optional(3)) is not None:
        width = size(arrays[0], 2)
        ends: list[Term | int] = [0, width, step("Add", width, width), END]
        for place in range(3 if is_flat else 1):
            arrays[place] = node.add(
                "Add", arrays[place], node.computed(cut(bias, 0, *ends[place : place + 2]))
            )
    q, k, v = map(node.lifter.heads, arrays)
    if is_flat:
        k, v = node.cached(split(k, heads), past_k, 1), node.cached(split(v, heads), past_v, 2)
    _finish(node, split(q, heads), k, v, mask, node.optional(5), 0 if past_k is None else size(past_k, 2))


def projected(node: Lowering) -> None:
    node.check(6, 2, (0, 1, 2, 4, 5), f"{_ATTRIBUTES} qkv_hidden_sizes")
    mask, bias = _mask(node, 3), node.optional(2)
    qkv = node.add("MatMul", node.operand(0), node.operand(1))
    qkv = qkv if bias is None else node.add("Add", qkv, bias)
    _from_projection(node, qkv, mask, node.optional(4), node.optional(5))


def quantised(node: Lowering) -> None:
    node.check(9, 2, (2, 3, 4, 8), _ATTRIBUTES)
    mask = _mask(node, 5)
    qkv = node.add(f"{MICROSOFT}.MatMulIntegerToFloat", *map(node.optional, (0, 1, 3, 4, 6, 7, 2)))
    _from_projection(node, qkv, mask, node.optional(8), None)


def _mask(node: Lowering, place: int) -> Mask:
    return None if node.optional(place) is None else (node.operand(place), node.rank(place, (1, 2, 3)))


def _from_projection(
    node: Lowering, qkv: ir.Value, mask: Mask, past: ir.Value | None, bias: ir.Value | None
) -> None:
    heads, widths = node.attribute("num_heads"), node.attribute("qkv_hidden_sizes")
    parts = (
        step("Split", qkv, list(widths) if widths else None, attributes=[2, part, 3]) for part in range(3)
    )
    q, k, v = (split(part, heads) for part in parts)
    if past is not None or node.returns_cache():
        new = transpose(cut(reshape(qkv, 0, 0, 3, heads, -1), 2, 1, 3), 2, 0, 3, 1, 4)
        both = node.cached(new, past, 1)
        k, v = (step("Gather", both, part, attributes=[0]) for part in range(2))
    _finish(node, q, k, v, mask, bias, 0 if past is None else size(past, 3))


def _visible(node: Lowering, mask: ir.Value, rank: int, k: Term) -> Term:
    """By a mask of ones, or by each item's end and then perhaps each item's start."""
    if rank == 1:
        items, count = size(k, 0), size(mask, 0)
        last = for_items(cut(mask, 0, step("Sub", count, items), count))
        starts = step("Where", step("Equal", count, step("Add", items, items)), last, 0)
        ends = for_items(cut(mask, 0, 0, items))
        return step("And", step("Less", keys(k), ends), step("GreaterOrEqual", keys(k), starts))
    visible = step("Unsqueeze", step("Greater", node.lifter.mask(mask), 0), [1, 2][: 4 - rank])
    # One column stands for no mask.
    return step("Or", visible, step("Equal", size(mask, 1), 1)) if rank == 2 else visible


def _finish(
    node: Lowering, q: Term, k: Term, v: Term, mask: Mask, bias: ir.Value | None, past: Operand
) -> None:
    scores = node.scores(q, k)
    if bias is not None:
        scores = step("Add", scores, node.lifter.mask(bias))
    if mask is not None:
        fill = node.attribute("mask_filter_value", -1e4)
        scores = step("Add", scores, step("Where", _visible(node, *mask, k), 0.0, fill))
    if node.attribute("unidirectional"):
        # The last query sees every key, however many there are.
        is_last = step("Equal", positions(q, 1), size(q, 2))
        ends = step("Where", is_last, step("Sub", size(k, 2), 1), positions(q, past))
        scores = only(step("LessOrEqual", keys(k), ends), scores, LOWEST)
    node.finish(scores, v, empty_is_zero=False)
