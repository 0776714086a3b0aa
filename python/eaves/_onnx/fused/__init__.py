"""The fused attention operators of ONNX and ONNX Runtime, as recipes.

They mean what ONNX Runtime's CPU kernels compute. The schemas leave open what a row with no key gives.
"""

import onnx_ir as ir

from eaves._onnx.editing import Editor
from eaves._onnx.fused import grouped, multi_head, standard
from eaves._onnx.fused.lowering import Lowering
from eaves._onnx.lifting import Lifter
from eaves._onnx.nodes import MICROSOFT, Declined, name

_FORMS = {
    "Attention": standard.attention,
    f"{MICROSOFT}.Attention": multi_head.projected,
    f"{MICROSOFT}.QAttention": multi_head.quantised,
    f"{MICROSOFT}.MultiHeadAttention": multi_head.attention,
    f"{MICROSOFT}.GroupQueryAttention": grouped.attention,
}


def is_attention(node: ir.Node) -> bool:
    return node.domain in ("", MICROSOFT) and node.op_type.endswith("Attention")


def serve(node: ir.Node, lifter: Lifter, editor: Editor) -> None:
    """Changes nothing if it declines: each form checks all that it needs before its first edit."""
    if name(node) not in _FORMS:
        raise Declined(f"eaves has no form of {name(node)}")
    _FORMS[name(node)](Lowering(node, lifter, editor))
