"""What the fused operators have in common. Queries, keys and values are `[items, heads, rows, width]`."""

import math
from typing import Any

import onnx_ir as ir

from eaves._onnx.editing import Editor
from eaves._onnx.lifting import Lifter
from eaves._onnx.nodes import FLOATS, Declined, attribute, is_used, operand, optional
from eaves._onnx.recipe import Operand, Term, reshape, size, step, transpose

FLOAT = ir.DataType.FLOAT
# As the end of a slice.
END = 1 << 62
# What an attribute that eaves does not know is when it has no effect.
_IDLE: dict[str, tuple[object, ...]] = {
    "left_window_size": (-1,),
    "right_window_size": (-1,),
    "smooth_softmax": (-1, 0),
    "k_quant_type": ("NONE",),
    "v_quant_type": ("NONE",),
    **dict.fromkeys(("do_rotary", "kv_cache_bit_width", "past_present_share_buffer", "qk_output"), (0,)),
}


def split(x: Term, heads: int) -> Term:
    return transpose(reshape(x, 0, 0, heads, -1), 0, 2, 1, 3)


def for_items(x: Term) -> Term:
    return reshape(x, -1, 1, 1, 1)


def positions(q: Term, first: Operand) -> Term:
    return step("Add", reshape(step("Range", size(q, 2)), -1, 1), first)


def keys(k: Term) -> Term:
    return step("Range", size(k, 2))


def only(visible: Term, scores: Term, fill: float = -math.inf) -> Term:
    return step("Where", visible, scores, fill)


class Lowering:
    def __init__(self, node: ir.Node, lifter: Lifter, editor: Editor) -> None:
        self.node, self.lifter, self.editor = node, lifter, editor
        self.dtype = FLOAT

    def attribute(self, key: str, default: Any = None) -> Any:
        return attribute(self.node, key, default)

    def operand(self, place: int) -> ir.Value:
        return operand(self.node, place)

    def optional(self, place: int) -> ir.Value | None:
        return optional(self.node, place)

    def check(self, inputs: int, outputs: int, floats: tuple[int, ...], attributes: str) -> None:
        """Declines later inputs and outputs, and other attributes. `floats` have the result's type."""
        node = self.node
        for key in node.attributes.keys() - set(attributes.split()):
            if self.attribute(key) not in _IDLE.get(key, ()):
                raise Declined(f"its {node.op_type} has the attribute {key}")
        if extra := [place for place, x in enumerate(node.inputs) if place >= inputs and x is not None]:
            raise Declined(f"its {node.op_type} has an input {extra[0]}, which eaves does not take")
        if any(map(is_used, node.outputs[outputs:])):
            raise Declined("its scores or weights are an output")
        values = [x for x in (node.outputs[0], *map(self.optional, floats)) if x is not None]
        dtype = next((x.dtype for x in values if x.dtype is not None), self.lifter.facts.only_float)
        if dtype is None or dtype not in FLOATS:
            raise Declined(f"it is computed in {str(dtype or 'a type that is not known').lower()}")
        self.dtype = dtype
        for value in values:
            value.dtype = value.dtype or dtype

    def rank(self, place: int, allowed: tuple[int, ...]) -> int:
        rank = self.lifter.facts.rank(self.operand(place))
        if rank is None or rank not in allowed:
            raise Declined(
                f"input {place} of its {self.node.op_type} has {rank or 'an unknown number of'} axes"
            )
        return rank

    def returns_cache(self) -> bool:
        return any(map(is_used, self.node.outputs[1:]))

    def add(self, operator: str, *inputs: ir.Value | None, **attributes: int) -> ir.Value:
        """The f32 result of a new node of ONNX Runtime's."""
        inputs = tuple(x and self.editor.widened(self.node, x) for x in inputs)
        return self.editor.add(self.node, operator, inputs, FLOAT, **attributes)

    def computed(self, term: Term, kind: str = "Floats") -> ir.Value:
        return term if isinstance(term, ir.Value) else self.editor.compute(self.node, kind, term)

    def give(self, place: int, value: ir.Value) -> None:
        if any(map(is_used, self.node.outputs[place : place + 1])):
            self.editor.replace(self.node, self.node.outputs[place], value, self.dtype)

    def cached(self, new: Term, past: ir.Value | None, place: int, *lengths: Term) -> Term:
        """The past rows and the new, which are also that output. `lengths` count the kept rows, and all."""
        if past is None and not self.returns_cache():
            return new
        kept = 0 if past is None else size(past, -2)
        lengths = lengths or (step("Add", kept, 0), step("Add", kept, size(new, -2)))
        past = past or self.editor.add(self.node, "Constant", [], FLOAT, value=ir.tensor(0.0, FLOAT))
        present = self.editor.compute(self.node, "Append", new, *lengths, first=past)
        self.give(place, present)
        return present

    def scores(self, q: Term, k: Term) -> Term:
        product = step("MatMul", q, transpose(step("Groups", k, size(q, 1)), 1, 0))
        if scale := self.attribute("scale"):
            product = step("Mul", product, scale)
        else:
            product = step("Div", product, step("Sqrt", step("Cast", size(q, 3), attributes=[int(FLOAT)])))
        cap = self.attribute("softcap", 0.0)
        return step("Mul", step("Tanh", step("Div", product, cap)), cap) if cap > 0 else product

    def finish(self, scores: Term, v: Term, *, empty_is_zero: bool, merges_heads: bool = True) -> None:
        weights = step("Softmax", scores, attributes=[-1, 0, int(empty_is_zero)])
        out: Term = step("MatMul", weights, step("Groups", v, size(scores, 1)))
        out = reshape(transpose(out, 0, 2, 1, 3), 0, 0, -1) if merges_heads else out
        self.give(0, self.editor.compute(self.node, "Attention", out))
