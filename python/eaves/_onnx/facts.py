"""What is known of each value before a model runs, and what is worth leaving to a recipe.

Ranks and single elements are proved. The rest are guesses, which change only the speed: a recipe is right
for any input.
"""

import onnx_ir as ir

from eaves._onnx.nodes import FLOATS, MICROSOFT, attribute, is_stored, name, number, optional

ARITHMETIC = {"Abs", "Add", "Div", "Max", "Min", "Mul", "Neg", "Sub"}
COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
ELEMENTWISE = {*ARITHMETIC, *COMPARISONS, "And", "Cast", "Not", "Or", "Where", "Xor"}
# ONNX Runtime only renames the memory for these, and copies it for the others.
FREE_MOVES = {"Identity", "Reshape", "Squeeze", "Unsqueeze"}
MOVES = {*FREE_MOVES, "Expand", "Gather", "Slice", "Split", "Transpose"}
_SAME_SHAPE = {*ELEMENTWISE, "Pow", "Reciprocal", "Softmax", "Sqrt", "Tanh"}
_PICKS = {"Concat", "Flatten", "Gather", "GatherElements", "GatherND", "Pad", "ScatterND", "Tile", "Trilu"}
_INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)
_READABLE = (*FLOATS, *_INTEGERS, ir.DataType.BOOL)


class Facts:
    def __init__(self, model: ir.Model) -> None:
        self.opset: int = model.opset_imports.get("", 0)
        self._ranks: dict[ir.Value, int | None] = {}
        self._singles: set[ir.Value] = set()
        self._masks: set[ir.Value] = set()
        # Masks that ONNX Runtime has to make in full. All layers can then share its work.
        self._dense: set[ir.Value] = set()
        # Masks, and biases with masks in them, that may have grown by broadcasting.
        self.wide: set[ir.Value] = set()
        # Queries, keys and values that would be copied on their way.
        self.copied: set[ir.Value] = set()

        values = [*model.graph.inputs]
        self._masks.update(x for x in values if x.dtype in _INTEGERS or "mask" in (x.name or ""))
        self._dense.update(x for x in values if (self.rank(x) or 0) > 2)
        for node in model.graph.all_nodes():
            values += [x for x in (*node.inputs, *node.outputs) if x is not None]
            if optional(node, 0) is not None:
                self._learn(node, [x for x in node.inputs if x is not None])
        floats = {x.dtype for x in values if x.dtype is not None and x.dtype.is_floating_point()}
        self.only_float = floats.pop() if len(floats) == 1 else None

    def rank(self, value: ir.Value) -> int | None:
        return self._ranks.get(value) if value.shape is None else len(value.shape)

    def is_single(self, value: ir.Value) -> bool:
        return value in self._singles or (value.shape is not None and all(size == 1 for size in value.shape))

    def is_scalar(self, value: ir.Value) -> bool:
        """Whether multiplying by it changes no shape."""
        return self.is_single(value) and (self.rank(value) or 0) <= 1

    def is_mask(self, value: ir.Value) -> bool:
        """Whether it probably holds only a few different numbers."""
        return value in self._masks or value.dtype == ir.DataType.BOOL or self.is_single(value)

    def is_move(self, node: ir.Node) -> bool:
        if name(node) == "Gather":
            return (index := optional(node, 1)) is not None and self.rank(index) == 0
        return name(node) in MOVES

    def scaled(self, node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
        """The array and the scalar, if the node multiplies or divides the one by the other."""
        orders = {"Mul": (node.inputs, node.inputs[::-1]), "Div": (node.inputs,)}.get(name(node), ())
        return next(
            ((x, by) for x, by in orders if x is not None and by is not None and self.is_scalar(by)), None
        )

    def _learn(self, node: ir.Node, inputs: list[ir.Value]) -> None:
        operator, first = name(node), inputs[0]
        data = inputs if operator in (*ELEMENTWISE, "Concat") else inputs[:1]
        is_mask = all(map(self.is_mask, data)) and self._keeps_mask(node, data)
        for place, out in enumerate(node.outputs):
            self._ranks[out] = self._rank_of(node, inputs, place)
            if self._gives_single(node, inputs):
                self._singles.add(out)
                continue
            if is_mask:
                self._masks.add(out)
            if self._can_wait(node, data):
                if self._widens(node, data) or self.wide.intersection(data):
                    self.wide.add(out)
                if self._dense.intersection(data):
                    self._dense.add(out)
            elif self._makes_dense(node, data):
                self._dense.add(out)
            is_copy = operator not in FREE_MOVES or first in self.copied
            if (self.is_move(node) and is_copy) or self.scaled(node):
                self.copied.add(out)

    def _rank_of(self, node: ir.Node, inputs: list[ir.Value], place: int) -> int | None:
        operator, ranks = name(node), [self.rank(x) for x in inputs]
        if operator == "Transpose":
            return len(attribute(node, "perm", ())) or ranks[0]
        if operator == f"{MICROSOFT}.EmbedLayerNormalization":
            return 1 if place == 1 else 3
        if operator == "Reshape" and (shape := inputs[-1].shape) is not None and shape.is_static():
            return shape.numpy()[0] if len(shape) == 1 else None
        known = [rank for rank in ranks if rank is not None]
        if len(known) == len(ranks) and (
            operator in _SAME_SHAPE or (operator == "MatMul" and min(known) > 1)
        ):
            return max(known)
        return None

    def _gives_single(self, node: ir.Node, inputs: list[ir.Value]) -> bool:
        operator, is_of_shape = name(node), name(inputs[0].producer()) == "Shape"
        if operator == "Shape":
            return _takes_one(attribute(node, "start", 0), attribute(node, "end", 1 << 31))
        if operator == "Slice" and is_of_shape and len(inputs) > 2:
            step = optional(node, 4)
            return _takes_one(number(inputs[1]), number(inputs[2])) and (step is None or number(step) == 1)
        if operator == "Gather" and is_of_shape:
            return self.is_scalar(inputs[-1])
        if operator in ("Identity", "Squeeze", "CastLike"):
            return self.is_scalar(inputs[0])
        return operator in _SAME_SHAPE and all(map(self.is_scalar, inputs))

    def _keeps_mask(self, node: ir.Node, data: list[ir.Value]) -> bool:
        if name(node) in ("Add", "Sub") and data[0].dtype in _INTEGERS:  # else they are positions
            return any(map(self.is_single, data))
        return name(node) in (*ELEMENTWISE, *MOVES, *_PICKS, "ConstantOfShape")

    def _widens(self, node: ir.Node, data: list[ir.Value]) -> bool:
        if name(node) in ELEMENTWISE:
            return name(node) == "Where" or sum(not self.is_single(x) for x in data) > 1
        return name(node) in ("ConstantOfShape", "Expand", "Trilu") or (
            name(node) == "Slice" and is_stored(data[0])
        )

    def _makes_dense(self, node: ir.Node, data: list[ir.Value]) -> bool:
        is_large = data[0].dtype in FLOATS or (self.rank(node.outputs[0]) or 3) > 2
        has_grown = any(x in self.wide or x in self._dense for x in data)
        return is_large and has_grown and name(node) in (*_PICKS, *ELEMENTWISE)

    def _can_wait(self, node: ir.Node, data: list[ir.Value]) -> bool:
        """Whether a recipe can do this node of a mask, with no work for each score."""
        operator, out = name(node), node.outputs[0]
        if any(x.dtype not in _READABLE for x in (*data, out)):
            return False
        if self.is_move(node) or operator == "ConstantOfShape":
            return True
        if operator == "Where" and all(map(self.is_single, data[1:])):
            return True
        if self._dense.intersection(data) or operator not in (*ELEMENTWISE, "Trilu"):
            return False
        if operator == "Cast" and out.dtype == ir.DataType.FLOAT16 and data[0].dtype == ir.DataType.FLOAT:
            return False  # it rounds
        if operator in ARITHMETIC:
            is_exact = out.dtype in FLOATS or (out.dtype == ir.DataType.INT64 and operator != "Div")
            if not is_exact or (operator in ("Max", "Min") and len(data) != 2):
                return False
        if all(x.dtype not in FLOATS for x in (*data, out)) or all(map(self.is_mask, data)):
            return True
        return operator in ("Add", "Where") and sum(not self.is_mask(x) for x in data) == 1


def _takes_one(start: int | None, end: int | None) -> bool:
    """Whether this slice of a shape has one size in it."""
    if start is None or end is None:
        return False
    return end >= 1 << 30 if start == -1 else end == start + 1
