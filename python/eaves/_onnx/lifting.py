"""Turns the nodes that lead up to attention into steps of its recipe."""

import onnx_ir as ir

from eaves._onnx.facts import ELEMENTWISE, Facts
from eaves._onnx.nodes import FLOATS, attribute, name, numbers, operand, optional
from eaves._onnx.recipe import Operand, Term, constant, step


class Lifter:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        # For each value that some recipe makes needless, a term of the same shape.
        self.shapes: dict[ir.Value, Term] = {}
        self._masks: dict[ir.Value, Term] = {}

    def input(self, value: ir.Value) -> Term:
        """The value itself, or its numbers if it is a scalar or a short list."""
        array = numbers(value)
        if array is not None and (array.ndim, array.dtype.kind) in ((0, "f"), (0, "b"), (0, "i"), (1, "i")):
            return constant(array.tolist())
        return value

    def mask(self, value: ir.Value) -> Term:
        """A mask or a bias, from before it grew."""
        node = value.producer()
        if node is None or value not in self.facts.wide:
            return self.input(value)
        if value not in self._masks:
            self._masks[value] = self.shapes[value] = self._mask_step(node, value)
        return self._masks[value]

    def heads(self, value: ir.Value, scalars: list[tuple[str, Term]] | None = None) -> Term:
        """Queries, keys or values, from before they were copied.

        Their multiplications and divisions by a scalar are left out and added to `scalars`, if that is given.
        """
        node = value.producer()
        if node is None or value not in self.facts.copied or value.is_graph_output():
            return value
        if scaled := self.facts.scaled(node):
            if scalars is None:
                return value
            scalars.append((node.op_type, self.input(scaled[1])))
            self.shapes[value] = self.heads(scaled[0], scalars)
        else:
            self.shapes[value] = self.moved(node, self.heads(operand(node, 0), scalars), value)
        return self.shapes[value]

    def moved(self, node: ir.Node, data: Term, out: ir.Value) -> Term:
        """One output of a node that only moves the elements of `data`."""
        operator, axis = name(node), attribute(node, "axis", 0)
        lists: list[Operand] = [None if x is None else self.input(x) for x in node.inputs[1:]]
        # Older opsets have these operands as attributes.
        keys = ("starts", "ends", "axes", "split")
        lists += [list(attribute(node, key)) for key in keys if key in node.attributes]
        attributes = {
            "Gather": [axis],
            "Reshape": [attribute(node, "allowzero", 0)],
            "Split": [axis, node.outputs.index(out), len(node.outputs)],
            "Transpose": attribute(node, "perm", ()),
        }
        return (
            data
            if operator == "Identity"
            else step(operator, data, *lists, attributes=attributes.get(operator, ()))
        )

    def _mask_step(self, node: ir.Node, out: ir.Value) -> Term:
        operator, first = name(node), operand(node, 0)
        if operator == "ConstantOfShape":
            fill = attribute(node, "value")
            return step("Expand", 0.0 if fill is None else fill.numpy().item(), self.input(first))
        if operator == "Trilu":
            diagonal = None if optional(node, 1) is None else self.input(operand(node, 1))
            return step(operator, self.mask(first), diagonal, attributes=[attribute(node, "upper", 1)])
        if operator == "Cast":
            to = ir.DataType.FLOAT if attribute(node, "to") in FLOATS else attribute(node, "to")
            return step(operator, self.mask(first), attributes=[int(to)])
        if operator in ELEMENTWISE:
            return step(operator, *(self.mask(operand(node, place)) for place in range(len(node.inputs))))
        return self.moved(node, self.mask(first), out)
