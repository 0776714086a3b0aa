"""The libraries that eaves is timed against, and the forms in which each can run a workload."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from eaves.cli.contenders import onnx_runtime, open_vino, pytorch
from eaves.cli.contenders.forms import Contender, Form, folded
from eaves.cli.optional import installed


@dataclass(frozen=True)
class Peer:
    name: str
    packages: tuple[str, ...]
    forms: dict[str, Form]

    def contenders(self) -> Iterator[Contender]:
        for name, form in self.forms.items():
            yield Contender(self.name, name, form)
            yield Contender(self.name, f"{name}, folded", functools.partial(folded, form))


PEERS = (
    Peer("torch", ("torch",), {"sdpa": pytorch.fused, "unfused": pytorch.unfused}),
    Peer(
        "onnxruntime",
        ("onnx", "onnxruntime"),
        {
            "Attention": onnx_runtime.attention,
            "MHA": onnx_runtime.multi_head,
            "GQA": onnx_runtime.grouped,
        },
    ),
    Peer("openvino", ("openvino",), {"sdpa": open_vino.sdpa, "per group": open_vino.per_group}),
)


def installed_peers() -> list[Peer]:
    return [peer for peer in PEERS if installed(*peer.packages)]
