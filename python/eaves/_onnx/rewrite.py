"""Goes through a model, and hands each attention that it can to eaves."""

import contextlib
from collections.abc import Iterator, Mapping

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, ShapeInferencePass, TopologicalSortPass

from eaves._onnx import fused, unfused
from eaves._onnx.editing import Editor
from eaves._onnx.facts import Facts
from eaves._onnx.lifting import Lifter
from eaves._onnx.nodes import DOMAIN, MICROSOFT, Declined, name
from eaves._onnx.outcome import Outcome


def rewrite(model: ir.Model, threads: int = 0, refusals: Mapping[str, str] = {}) -> Outcome:
    """In place. `threads` is the session's, or 0. `refusals` has a reason for each operator to leave."""
    if any(_is_candidate(node) for function in model.functions.values() for node in function.all_nodes()):
        InlinePass(lambda function: function.domain not in ("", MICROSOFT))(model)
    outcome = Outcome(served=sum(name(node) == f"{DOMAIN}.Attention" for node in model.graph.all_nodes()))
    if not any(map(_is_candidate, model.graph.all_nodes())):
        return outcome

    # ONNX Runtime takes nodes in any order, and its offline optimizer makes use of that.
    TopologicalSortPass()(model)
    with _inferred_shapes(model):
        editor = Editor(model, threads)
        editor.remove_unused({})  # A node whose result is unused must not count as a reader.
        lifter = Lifter(Facts(model))
        for node in [node for node in model.graph.all_nodes() if _is_candidate(node)]:
            try:
                if name(node) in refusals:
                    raise Declined(refusals[name(node)])
                (unfused if name(node) == "Softmax" else fused).serve(node, lifter, editor)
                outcome.served += 1
            except Declined as why:
                outcome.left.setdefault(str(why), []).append(node.name or node.outputs[0].name or "")
        editor.remove_unused(lifter.shapes)
    return outcome


def _is_candidate(node: ir.Node) -> bool:
    is_softmax = name(node) in ("Softmax", f"{MICROSOFT}.BiasSoftmax", f"{MICROSOFT}.QLinearSoftmax")
    return unfused.is_attention(node) if is_softmax else fused.is_attention(node)


@contextlib.contextmanager
def _inferred_shapes(model: ir.Model) -> Iterator[None]:
    """Infers types and shapes for the block. Then only new values keep theirs, without invented names."""
    declared = {
        x: (x.type, x.shape)
        for graph in model.graphs()
        for x in ir.convenience.create_value_mapping(graph).values()
    }
    symbols = {str(size) for _, shape in declared.values() for size in shape or ()}
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
    yield
    for node in model.graph.all_nodes():
        for out in node.outputs:
            if out in declared:
                out.type, out.shape = declared[out]
            elif out.shape is not None:
                out.shape = ir.Shape(
                    size if isinstance(size, int) or str(size) in symbols else None for size in out.shape
                )
