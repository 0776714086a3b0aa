"""Dropout seeds as tensors, which a compiled backward pass must not draw again.

To save memory, torch.compile recomputes parts of the forward graph, random operators among them. It heeds
only the checkpoint policy of a node. The operators here are composite: their bodies run while the graph
that gets partitioned is traced, and set that policy on the nodes that they make.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.fx import traceback

from eaves._torch import versions

_SEEDS = 1 << 62


def draw_seed() -> Tensor:
    """A seed from torch's generator. It stays a tensor, so that a graph draws a new one on each run."""
    traced = torch.compiler.is_dynamo_compiling() or versions.has_dispatch_mode()
    return torch.ops.eaves.draw_seed() if traced else torch.randint(_SEEDS, (), device="cpu")


def keep_seed(seed: Tensor) -> Tensor:
    """The same seed, which a compiled graph saves for its backward pass."""
    same: Tensor = torch.ops.eaves.keep_seed(seed)
    return same


def _draw() -> Tensor:
    if not versions.compiler_saves_nothing():
        return torch.randint(_SEEDS, (), device="cpu")
    # A node with this policy is recomputed from the generator's old state. That would not hold for
    # randint, which inductor replaces by a generator of its own.
    with _policy("PREFER_RECOMPUTE"):
        return torch.empty((), dtype=torch.int64, device="cpu").random_(_SEEDS)


def _keep(seed: Tensor) -> Tensor:
    with _policy("MUST_SAVE"):
        same = torch.maximum(seed, seed)  # Inductor would remove a clone, and its policy with it.
    if versions.compiler_saves_nothing() and torch.is_grad_enabled() and _would_be_drawn_again():
        raise ValueError(
            "at an activation_memory_budget of 0, the backward pass would draw this seed again; "
            "leave it out, or draw it outside the compiled function"
        )
    return same


def _would_be_drawn_again() -> bool:
    """Whether the node that was just traced comes from a random one, whose generator is not replayed."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # It is slow to import.

    mode = get_proxy_mode()
    sources = set[torch.fx.Node]()
    for node in reversed(mode.tracer.graph.nodes) if mode else ():
        if not sources or node in sources:
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if is_random and "recompute" not in node.meta:
                return True
            sources.update([node, *node.all_input_nodes])
    return False


@contextmanager
def _policy(name: str) -> Iterator[None]:
    meta = traceback.get_current_meta()
    # Inside a checkpoint there is a policy already, and torch replays the generator.
    if not traceback.has_preserved_node_meta() or "recompute" in meta:
        yield
        return
    from torch.utils.checkpoint import CheckpointPolicy  # It is slow to import, and only graphs need it.

    meta.update(recompute=CheckpointPolicy[name], ac_graph_id=0)
    try:
        yield
    finally:
        del meta["recompute"], meta["ac_graph_id"]


torch.library.define("eaves::draw_seed", "() -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
torch.library.impl("eaves::draw_seed", "CompositeImplicitAutograd", _draw)
torch.library.define("eaves::keep_seed", "(Tensor seed) -> Tensor")
torch.library.impl("eaves::keep_seed", "CompositeImplicitAutograd", _keep)
