"""Starts and ends the routing of torch's attention to eaves."""

import threading
from collections import Counter
from contextlib import ExitStack

from eaves.torch import _checkpoints, _kernels, _report, _varlen_kernels
from eaves.torch._report import Route


class Patch:
    """An active routing of torch's attention to eaves, as returned by `patch`.

    Attributes:
        calls: How many calls took each `Route` while this patch was active.
    """

    def __init__(self) -> None:
        self.calls: Counter[Route] = Counter()

    def undo(self) -> None:
        """Ends this patch. torch's own kernel returns once no patch is active."""
        global _installed
        with _lock:
            _report.patches = tuple(other for other in _report.patches if other is not self)
            if not _report.patches and _installed is not None:
                _installed.close()
                _installed = None

    def report(self) -> str:
        """`calls` as a table, the most frequent route first."""
        return _report.table(self.calls)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


_lock = threading.Lock()
_installed: ExitStack | None = None


def _install() -> ExitStack:
    """Registers all the kernels or none. Closing the result removes them."""
    from eaves.torch._flex import patching  # It imports torch's FlexAttention, which is slow.

    with ExitStack() as undo:
        _kernels.install(undo)
        _varlen_kernels.install(undo)
        _checkpoints.install(undo, patch)
        patching.install(undo)
        return undo.pop_all()


def patch() -> Patch:
    """Routes torch's `scaled_dot_product_attention`, `flex_attention` and `varlen_attn` to eaves.

    The patch holds in every thread until its `undo()`, or to the end of a `with` block. Patches nest. Calls
    that eaves does not serve go to torch, and `Patch.report()` tells which and why.
    """
    global _installed
    started = Patch()
    with _lock:
        if _installed is None:
            _installed = _install()
        _report.patches = (*_report.patches, started)
    return started
