"""ONNX Runtime's GroupQueryAttention: causal, over a cache, and perhaps with rotary positions."""

from eaves._onnx.fused.lowering import END, FLOAT, Lowering, for_items, keys, only, positions, split
from eaves._onnx.nodes import MICROSOFT, Declined
from eaves._onnx.recipe import Term, cut, reshape, size, step

_ATTRIBUTES = "do_rotary kv_num_heads local_window_size num_heads rotary_interleaved scale softcap"


def attention(node: Lowering) -> None:
    node.check(11, 3, (0, 1, 2, 3, 4, 7, 8, 10), _ATTRIBUTES)
    past_k, past_v, rotated_width = node.optional(3), node.optional(4), _rotated_width(node)
    if any(x is not None and x.dtype != FLOAT for x in (node.operand(0), past_k, past_v)):
        raise Declined("its cache is not in f32")
    heads = node.attribute("num_heads"), node.attribute("kv_num_heads"), node.attribute("kv_num_heads")
    queries, total = size(node.operand(0), 1), reshape(node.operand(6))
    lengths = step("Add", for_items(node.operand(5)), 1)
    # A first prompt has its padding at the end.
    first = step("Where", step("Equal", queries, total), 0, step("Sub", lengths, queries))

    arrays = _arrays(node, heads)
    if rotated_width:
        places = node.computed(step("Add", step("Range", queries), reshape(first, -1, 1)), "Integers")
        options = {
            "interleaved": node.attribute("rotary_interleaved", 0),
            "rotary_embedding_dim": rotated_width,
        }
        for place in range(2):
            inputs = node.computed(arrays[place]), places, node.operand(7), node.operand(8)
            arrays[place] = node.add(
                f"{MICROSOFT}.RotaryEmbedding", *inputs, num_heads=heads[place], **options
            )
    q, k, v = map(split, arrays, heads)
    sizes = reshape(first, -1, 1), total if past_k is None else step("Max", total, size(past_k, 2))
    k, v = (cut(node.cached(*each, *sizes), 2, 0, total) for each in ((k, past_k, 1), (v, past_v, 2)))

    scores, own = node.scores(q, k), positions(q, first)
    if (bias := node.optional(10)) is not None:
        scores = step("Add", scores, cut(bias, 3, 0, total))
    scores = only(step("Less", keys(k), lengths), only(step("LessOrEqual", keys(k), own), scores))
    if (window := node.attribute("local_window_size", -1)) >= 0:
        scores = only(step("Greater", keys(k), step("Sub", own, window)), scores)
    node.finish(scores, v, empty_is_zero=True)


def _rotated_width(node: Lowering) -> int:
    if not node.attribute("do_rotary"):
        return 0
    shape = node.operand(7).shape
    if node.optional(9) is not None or not shape or not isinstance(angles := shape[-1], int):
        raise Declined("it rotates by positions of its own, or by a table of unknown width")
    return 2 * angles


def _arrays(node: Lowering, heads: tuple[int, int, int]) -> list[Term]:
    """Queries, keys and values, with their heads side by side. They may come in one array."""
    if node.optional(1) is not None:
        return [node.operand(place) for place in range(3)]
    packed, ends = reshape(node.operand(0), 0, 0, sum(heads), -1), (0, heads[0], heads[0] + heads[1], END)
    return [reshape(cut(packed, 2, *ends[place : place + 2]), 0, 0, -1) for place in range(3)]
