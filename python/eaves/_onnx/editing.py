"""Puts new nodes into a graph, and removes those that nothing needs any more."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from eaves._onnx.nodes import DOMAIN, MICROSOFT, attribute, is_used, readers
from eaves._onnx.recipe import Term, spell, step

_FLOAT, _INTEGER = ir.DataType.FLOAT, ir.DataType.INT64


class Editor:
    def __init__(self, model: ir.Model, threads: int) -> None:
        self._model, self._threads = model, threads
        self._successors: dict[ir.Value, ir.Value] = {}
        taken = {node.name for node in model.graph.all_nodes()}
        taken |= {key for graph in model.graphs() for key in ir.convenience.create_value_mapping(graph)}
        self._names = (name for count in itertools.count() if (name := f"eaves_{count}") not in taken)

    def add(
        self,
        before: ir.Node,
        operator: str,
        inputs: Sequence[ir.Value | None],
        dtype: ir.DataType,
        **attributes: Any,
    ) -> ir.Value:
        """The output of a new node. `operator` has its domain in front."""
        domain, _, operator = operator.rpartition(".")
        out = ir.val(next(self._names), dtype)
        before.prepend(ir.node(operator, inputs, attributes, domain=domain, outputs=[out], name=out.name))
        if domain in (DOMAIN, MICROSOFT):
            self._model.opset_imports.setdefault(domain, 1)
        return out

    def widened(self, before: ir.Node, value: ir.Value) -> ir.Value:
        """f16 is computed in f32, as ONNX Runtime's own operators do."""
        while value in self._successors:
            value = self._successors[value]
        if value.dtype == ir.DataType.FLOAT16:
            return self.add(before, "Cast", [value], _FLOAT, to=int(_FLOAT))
        return value

    def compute(self, before: ir.Node, kind: str, *results: Term, first: ir.Value | None = None) -> ir.Value:
        """The output of one of eaves's nodes."""
        inputs, recipe = spell(results, first)
        inputs = [self.widened(before, value) for value in inputs]
        options = {"threads": self._threads} if self._threads else {}
        dtype = _INTEGER if kind == "Integers" else _FLOAT
        return self.add(before, f"{DOMAIN}.{kind}", inputs, dtype, recipe=recipe, **options)

    def replace(self, before: ir.Node, old: ir.Value, new: ir.Value, dtype: ir.DataType) -> None:
        """`new` takes the name, the shape and the readers of `old`."""
        new.shape = old.shape
        if dtype != new.dtype:
            new = self.add(before, "Cast", [new], dtype, to=int(dtype))
            new.shape = old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        old.name, new.name = next(self._names), old.name
        self._successors[old] = new

    def remove_unused(self, shapes: Mapping[ir.Value, Term]) -> None:
        """`shapes` has terms for values that need not be computed just to be measured."""
        for node in reversed(list(self._model.graph.all_nodes())):
            if not any(out.is_graph_output() or readers(out) for out in node.outputs):
                for out in filter(shapes.__contains__, node.outputs):
                    for reader in out.consumers():
                        self._measure(reader, shapes[out])
            if not any(map(is_used, node.outputs)):
                _remove(node)

    def _measure(self, node: ir.Node, term: Term) -> None:
        shape = self.compute(node, "Integers", step("Shape", term))
        if "start" in node.attributes or "end" in node.attributes:
            ends = attribute(node, "start", 0), attribute(node, "end", 1 << 31)
            lists = [self.add(node, "Constant", [], _INTEGER, value_ints=[end]) for end in ends]
            shape = self.add(node, "Slice", [shape, *lists], _INTEGER)
        self.replace(node, node.outputs[0], shape, _INTEGER)
        _remove(node)


def _remove(node: ir.Node) -> None:
    inputs = {value for value in node.inputs if value is not None}
    if node.graph is not None:
        node.graph.remove(node, safe=True)
    for value in inputs:
        is_needless = not is_used(value) and not value.is_graph_input()
        if is_needless and value.is_initializer() and value.graph is not None:
            value.graph.initializers.pop(value.name or "")
