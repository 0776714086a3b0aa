"""Small questions about the nodes and values of a graph."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

DOMAIN = "eaves"
MICROSOFT = "com.microsoft"
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
LOWEST = float(np.finfo(np.float32).min)
_SMALL = 16


class Declined(Exception):
    """Why some attention stays with ONNX Runtime."""


def name(node: ir.Node | None) -> str:
    """The operator's, with its domain unless that is ONNX's own."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def attribute(node: ir.Node, key: str, default: Any = None) -> Any:
    return node.attributes[key].value if key in node.attributes else default


def optional(node: ir.Node, place: int) -> ir.Value | None:
    return node.inputs[place] if place < len(node.inputs) else None


def operand(node: ir.Node, place: int) -> ir.Value:
    value = optional(node, place)
    if value is None:
        raise Declined(f"input {place} of a {node.op_type} is missing")
    return value


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that need more of it than its shape."""
    return [node for node in value.consumers() if name(node) != "Shape"]


def is_stored(value: ir.Value) -> bool:
    return value.const_value is not None or name(value.producer()) == "Constant"


def numbers(value: ir.Value | None) -> NDArray[Any] | None:
    """Those of a small constant. An initializer that is also an input is only a default."""
    if value is None or value.is_graph_input() or not is_stored(value):
        return None
    node = value.producer()
    if node is not None and "sparse_value" in node.attributes:
        return None
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or isinstance(tensor, ir.ExternalTensor) or tensor.size > _SMALL:
        return None
    return tensor.numpy()


def number(value: ir.Value | None) -> Any:
    """That of a constant with one element, or None."""
    array = numbers(value)
    return array.item() if array is not None and array.size == 1 else None
