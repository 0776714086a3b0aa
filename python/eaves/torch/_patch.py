"""Starts and ends the routing of torch's attention to eaves."""

import threading
from collections import Counter
from typing import Any

from eaves.torch import _kernels, _report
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
        global _library
        with _lock:
            _report.patches = tuple(other for other in _report.patches if other is not self)
            if not _report.patches and _library is not None:
                _kernels.uninstall(_library)
                _library = None

    def report(self) -> str:
        """`calls` as a table, the most frequent route first."""
        return _report.table(self.calls)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


_lock = threading.Lock()
_library: Any = None


def patch() -> Patch:
    """Routes `torch.nn.functional.scaled_dot_product_attention` to eaves, in every thread.

    The patch lasts until its `undo()`, or to the end of a `with` block. Patches nest. Calls that eaves
    does not serve go to torch, and `Patch.report()` tells which and why.
    """
    global _library
    started = Patch()
    with _lock:
        if _library is None:
            _library = _kernels.install()
        _report.patches = (*_report.patches, started)
    return started
