"""Attention that is written out as two products around a Softmax."""

import onnx_ir as ir

from eaves._onnx import products
from eaves._onnx.editing import Editor
from eaves._onnx.lifting import Lifter
from eaves._onnx.nodes import (
    FLOATS,
    LOWEST,
    Declined,
    attribute,
    is_stored,
    is_used,
    name,
    number,
    operand,
    optional,
    readers,
)
from eaves._onnx.recipe import Term, step, transpose

_UNCHANGING = ("Cast", "Identity", "Reshape")
# The operands through which scores can pass on their way to the Softmax.
_CARRIERS: dict[str, tuple[int, ...]] = {"Add": (0, 1), "Mul": (0, 1), "Max": (0, 1), "Where": (1, 2)}
_CARRIERS |= dict.fromkeys(("Div", "Sub", "Tanh", *_UNCHANGING), (0,))
_QUANTISED = ("DequantizeLinear", "MatMulInteger", "MatMulIntegerToFloat", "QLinearMatMul", "QuantizeLinear")
_MOST_STEPS = 14
_NEARBY = 24


def is_attention(softmax: ir.Node) -> bool:
    """Whether its result soon meets another computed array in a product, as a classifier's does not."""
    values = set(softmax.outputs)
    for _ in range(_NEARBY):
        nodes = {node for value in values for node in readers(value) if name(node) not in ("ArgMax", "TopK")}
        products_ = [node for node in nodes if "MatMul" in node.op_type or node.op_type == "Einsum"]
        if any(
            not is_stored(operand(node, 3 if node.op_type == "QLinearMatMul" else 1)) for node in products_
        ):
            return True
        values = {out for node in nodes.difference(products_) for out in node.outputs}
    return False


def serve(softmax: ir.Node, lifter: Lifter, editor: Editor) -> None:
    """Changes nothing if it declines."""
    match = _Match(lifter)
    term = match.softmax(softmax)
    term, last = match.weighted(term, softmax.outputs[0])
    term, last = match.transposed(term, last)
    dtype = match.checked_type(last)
    lifter.shapes.update(match.values)
    before = last.producer() or softmax
    editor.replace(before, last, editor.compute(before, "Attention", term), dtype)


def _path(value: ir.Value | None, steps: int = _MOST_STEPS) -> list[ir.Value] | None:
    """The values from a product of queries and keys to this one."""
    node = None if value is None else value.producer()
    if value is None or node is None or steps == 0:
        return None
    if name(node) in products.OPERATORS:
        return None if is_stored(operand(node, 1)) else [value]
    paths = (_path(optional(node, place), steps - 1) for place in _CARRIERS.get(name(node), ()))
    return next(([*path, value] for path in paths if path), None)


def _obstacle(node: ir.Node, what: str) -> Declined:
    if node.op_type in _QUANTISED:
        return Declined(f"its {what} are quantised")
    return Declined(f"its {what} pass through {node.op_type}")


def _why_no_path(value: ir.Value) -> Declined:
    while (node := value.producer()) is not None and name(node) in _CARRIERS:
        value = operand(node, _CARRIERS[name(node)][0])
    if node is None or name(node) in products.OPERATORS:
        return Declined("its scores are no product of queries and keys")
    return _obstacle(node, "scores")


class _Match:
    def __init__(self, lifter: Lifter) -> None:
        self.lifter, self.facts = lifter, lifter.facts
        # The scores, weights and result on their way, none of which will be made, and the nodes that do it.
        self.values: dict[ir.Value, Term] = {}
        self.nodes: set[ir.Node] = set()
        # Those that are floats, with the scores' type unless a Cast is among the nodes.
        self.inputs: list[ir.Value] = []

    def keep(self, node: ir.Node, term: Term) -> Term:
        self.nodes.add(node)
        self.values[node.outputs[0]] = term
        return term

    def is_last_axis(self, axis: int | None, value: ir.Value) -> bool:
        return axis is not None and axis + 1 in (0, self.facts.rank(value))

    def softmax(self, node: ir.Node) -> Term:
        flattens, scores = self.facts.opset < 13, operand(node, 0)
        axis = attribute(node, "axis", 1 if flattens else -1)
        if not self.is_last_axis(axis, scores):
            raise Declined("its Softmax is not known to run along the last axis")
        path = _path(scores)
        if path is None:
            raise _why_no_path(scores)
        nodes = [producer for value in path if (producer := value.producer()) is not None]
        term = self.keep(nodes[0], self.product(nodes[0]))
        for place in range(1, len(path)):
            before, after = ([name(x) for x in part] for part in (nodes[1:place], nodes[place + 1 :]))
            term = self.keep(nodes[place], self.changed(nodes[place], path[place - 1], term, before, after))
        return self.keep(node, step("Softmax", term, attributes=[axis, int(flattens), 0]))

    def product(self, node: ir.Node) -> Term:
        product = products.read(node)
        scalars: list[tuple[str, Term]] = []
        if product.result_order:
            raise Declined("its scores are transposed")
        self.inputs += [product.left, product.right]
        q = transpose(self.lifter.heads(product.left, scalars), *product.left_order)
        term = step("MatMul", q, transpose(self.lifter.heads(product.right, scalars), *product.right_order))
        for operator, scalar in [*scalars, *[("Mul", product.factor)] * (product.factor != 1)]:
            term = step(operator, term, scalar)
        return term

    def changed(
        self, node: ir.Node, scores: ir.Value, term: Term, before: list[str], after: list[str]
    ) -> Term:
        """The scores after a node. `before` and `after` name the other operators on their way."""
        operator = name(node)
        if operator in _UNCHANGING:
            return self.unchanged(node, term, "scores")
        others = [x for x in node.inputs if x is not None and x is not scores]
        is_last = set(after) <= set(_UNCHANGING)
        if operator == "Sub" and is_last and (largest := self.maximum_of(scores, others)):
            self.keep(largest, step("Slice", term, 0, 1, -1))
            return term
        is_exact = len(others) == len(node.inputs) - 1 and {
            "Mul": all(map(self.facts.is_single, others)),
            "Div": all(map(self.facts.is_single, others)),
            "Sub": all(map(self.facts.is_mask, others)),
            "Max": is_last and list(map(number, others)) == [LOWEST],
            "Tanh": set(before) <= {"Mul", "Div", *_UNCHANGING},
        }.get(operator, True)
        if not is_exact:
            raise _obstacle(node, "scores")
        self.inputs += others[operator == "Where" :]
        return step(
            operator, *(term if x is scores else self.lifter.mask(x) for x in node.inputs if x is not None)
        )

    def maximum_of(self, scores: ir.Value, values: list[ir.Value]) -> ir.Node | None:
        """The node of the only value, if that is each row's largest score, which a Softmax subtracts."""
        node = values[0].producer() if values else None
        if node is None or name(node) != "ReduceMax" or node.inputs[0] is not scores:
            return None
        axes = attribute(node, "axes") or [number(optional(node, 1))]
        return (
            node
            if attribute(node, "keepdims", 1) and len(axes) == 1 and self.is_last_axis(axes[0], scores)
            else None
        )

    def unchanged(self, node: ir.Node, term: Term, what: str) -> Term:
        old, new = operand(node, 0), node.outputs[0]
        if name(node) == "Cast":
            if attribute(node, "to") not in FLOATS or old.dtype is None:
                raise Declined(f"its {what} are cast to {ir.DataType(attribute(node, 'to')).name.lower()}")
            return term
        lengths = [x.shape[-1] if x.shape else None for x in (old, new)]
        if all(isinstance(length, int) for length in lengths) and lengths[0] != lengths[1]:
            raise Declined(f"its {what} are reshaped along the keys")
        return self.lifter.moved(node, term, new)

    def weighted(self, term: Term, weights: ir.Value) -> tuple[Term, ir.Value]:
        """Follows the weights to their product with the values."""
        while True:
            nodes = {name(node): node for node in readers(weights)}
            node = next((nodes[key] for key in (*products.OPERATORS, "Where") if key in nodes), None)
            node = node or next(iter(nodes.values()), None)
            if node is None:
                raise Declined("its weights are an output of the model")
            if name(node) in products.OPERATORS:
                return self.keep(node, self.with_values(node, weights, term)), node.outputs[0]
            if (test := nodes.get("IsNaN")) and _zeroes_nan(node, test, weights):
                self.keep(test, term)
                term = step("NanToZero", term)
            elif name(node) in _UNCHANGING and node.inputs[0] is weights:
                term = self.unchanged(node, term, "weights")
            elif not _is_idle_dropout(node):
                raise _obstacle(node, "weights")
            self.keep(node, term)
            weights = node.outputs[0]

    def with_values(self, node: ir.Node, weights: ir.Value, term: Term) -> Term:
        product = products.read(node, weights)
        if (
            product.left is not weights
            or product.right is weights
            or product.left_order
            or product.factor != 1
        ):
            raise Declined("its weights are not multiplied with values along the keys")
        self.inputs.append(product.right)
        v = transpose(self.lifter.heads(product.right), *product.right_order)
        return transpose(step("MatMul", term, v), *product.result_order)

    def transposed(self, term: Term, result: ir.Value) -> tuple[Term, ir.Value]:
        """Follows the result to its last Transpose, so that it is written where it will be read."""
        value, pending = result, []
        while not value.is_graph_output() and len(nodes := readers(value)) == 1:
            node = nodes[0]
            if name(node) not in ("Identity", "Reshape", "Transpose") or node.graph is not result.graph:
                break
            pending.append(node)
            value = node.outputs[0]
            if name(node) == "Transpose":
                for each in pending:
                    term = self.keep(each, self.lifter.moved(each, term, each.outputs[0]))
                result, pending = value, []
        return term, result

    def checked_type(self, result: ir.Value) -> ir.DataType:
        """The result's type, if nothing else needs what will no longer be made."""
        for value in self.values.keys() - {result}:
            if value.is_graph_output():
                raise Declined("its scores or weights are an output of the model")
            for node in readers(value):
                if node not in self.nodes or node.graph is not result.graph:
                    raise Declined(f"its scores or weights are also read by {node.op_type}")
        floats = [value for value in (*self.values, *self.inputs) if value.dtype != ir.DataType.BOOL]
        types = {value.dtype for value in floats}
        if None in types:
            types = (types - {None}) or {self.facts.only_float}
            if types != {ir.DataType.FLOAT}:
                raise Declined("the types of its arrays are not known")
        if others := types.difference(FLOATS):
            raise Declined(f"it is computed in {min(str(dtype).lower() for dtype in others)}")
        return result.dtype or ir.DataType.FLOAT


def _zeroes_nan(node: ir.Node, test: ir.Node, weights: ir.Value) -> bool:
    if name(node) != "Where":
        return False
    condition, zero, other = node.inputs
    return (
        condition is test.outputs[0]
        and other is weights
        and number(zero) == 0
        and not (zero and zero.shape and len(zero.shape) > 1)
    )


def _is_idle_dropout(node: ir.Node) -> bool:
    training = optional(node, 2)
    is_idle = training is None or number(training) is False
    return name(node) == "Dropout" and is_idle and not any(map(is_used, node.outputs[1:]))
