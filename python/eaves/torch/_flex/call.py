"""A call of FlexAttention as the text that its operator, and so an exported program, holds."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from eaves.torch._flex.graph import INT, REAL, Graph, Node

_VERSION = 2


class Call(NamedTuple):
    """It refers to the operator's tensors by index. Those start with q, k and v."""

    scale: float | None
    # Empty where they change nothing.
    score_mod: tuple[Node, ...]
    mask_mod: tuple[Node, ...]
    # A tensor that is added after score_mod.
    bias: int | None
    # The size of a block, and the tensors that `blocks.states` takes.
    block_size: Sequence[int]
    block_lists: Sequence[int]

    def text(self) -> str:
        return json.dumps({"version": _VERSION, **self._asdict()}, separators=(",", ":"))


@lru_cache(maxsize=256)
def parse(text: str) -> Call:
    fields = json.loads(text)
    if (version := fields.pop("version")) not in (1, _VERSION):
        raise ValueError(
            f"this program's FlexAttention has format {version}; a later eaves is needed to run it"
        )
    for name in ("score_mod", "mask_mod"):
        nodes = [Node(op, tuple(operands), *rest) for op, operands, *rest in fields[name]]
        fields[name] = _from_version_1(nodes) if version == 1 and nodes else tuple(nodes)
    return Call(**fields)


def _from_version_1(nodes: Sequence[Any]) -> tuple[Node, ...]:
    """In place of a type, its nodes say whether they are integers. And it has no casts."""
    graph, new = Graph(), list[int]()

    def as_integer(node: int) -> int:
        return node if graph.nodes[node].type == INT else graph.add("to_int", INT, node)

    for op, old, number, is_integer in nodes:
        operands, type = [new[operand] for operand in old], INT if is_integer else REAL
        if is_integer or op == "load":
            operands = [as_integer(operand) for operand in operands]
        is_constant = op == "constant"
        new.append(
            graph.constant(number, type) if is_constant else graph.add(op, type, *operands, number=number)
        )
    return graph.extract(new[-1])
