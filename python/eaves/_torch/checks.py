"""Checks of values, which a graph makes when it runs."""

from typing import Any

import torch
from torch import Tensor

from eaves._torch import versions
from eaves._torch.context import is_traced


def require(holds: Tensor, message: str) -> None:
    """Checks values now, or else when the graph runs."""
    if is_traced(holds) or holds.is_meta:
        require_in_graph(holds, message)
    elif not holds.all():
        raise ValueError(message)


def require_in_graph(holds: Tensor, message: str) -> None:
    """Raises a RuntimeError unless all of `holds` is true, under any compiler or transform.

    torch's own assertion would abort the process where Inductor puts it among OpenMP's threads, and `vmap`
    has no rule for it. Here it only keeps our operator from being pruned. An exported program does without
    ours, so that it opens anywhere.
    """
    passed = holds.all() if versions.is_exporting() else torch.ops.eaves.require(holds, message)
    versions.assert_async(passed, message)


def _require(holds: Tensor, message: str) -> Tensor:
    passed = holds.all()
    if not passed:
        raise RuntimeError(message)
    return passed


def _require_of_batch(_: Any, __: Any, holds: Tensor, message: str) -> tuple[Tensor, None]:
    return torch.ops.eaves.require(holds, message), None


torch.library.define("eaves::require", "(Tensor holds, str message) -> Tensor")
torch.library.impl("eaves::require", "CompositeExplicitAutograd", _require)
torch.library.register_fake("eaves::require", lambda holds, _: holds.new_empty(()))
torch.library.register_vmap("eaves::require", _require_of_batch)
versions.keep_in_graphs(torch.ops.eaves.require.default)
