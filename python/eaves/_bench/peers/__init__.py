"""The libraries that eaves is timed against, and the forms in which each can run a workload."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from eaves._bench.optional import installed
from eaves._bench.peers import onnx_runtime, open_vino, pytorch
from eaves._bench.peers.flex import Flex
from eaves._bench.peers.forms import Contender, Form, folded


@dataclass(frozen=True)
class PeerOptions:
    """Who runs beside eaves and the installed peers, and on what terms."""

    kernels: tuple[str, ...] = ()  # the user's, as module:function
    ggml: str | None = None  # the path of llama.cpp's library
    may_compile: bool = True
    timeout: float | None = None


@dataclass(frozen=True)
class Peer:
    name: str
    packages: tuple[str, ...]
    forms: dict[str, Form]

    def contenders(self, may_compile: bool) -> Iterator[Contender]:
        for name, form in self.forms.items():
            if isinstance(form, Flex):
                yield Contender(self.name, name, replace(form, may_compile=may_compile), compiles=True)
            else:
                yield Contender(self.name, name, form)
                yield Contender(self.name, f"{name}, folded", functools.partial(folded, form))


PEERS = (
    Peer(
        "torch",
        ("torch",),
        {
            "sdpa": pytorch.fused,
            "unfused": pytorch.unfused,
            "flex": Flex(),
            "flex, small blocks": Flex(fitted=True),
        },
    ),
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
