"""The peak resident memory of one call, whichever library allocates it. Linux only."""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")
_PROCESS = Path("/proc/self")
_RESET_PEAK = "5"  # proc_pid_clear_refs(5)


def with_peak_growth(call: Callable[[], Result]) -> tuple[Result, int | None]:
    """The call's result, and the most bytes by which the process grew meanwhile, where that is known."""
    if sys.platform != "linux":
        return call(), None
    try:
        _release_free_memory()
        (_PROCESS / "clear_refs").write_text(_RESET_PEAK)
        before = _data_bytes("VmRSS")
    except (OSError, KeyError):
        return call(), None
    result = call()
    return result, max(0, _data_bytes("VmHWM") - before)


def _release_free_memory() -> None:
    """glibc keeps freed pages resident, and a call that reused them would seem to need none."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)


def _data_bytes(field: str) -> int:
    """A resident size less the mapped files, since a library's code is paged in on its first call."""
    lines = (line.split() for line in (_PROCESS / "status").read_text(errors="replace").splitlines())
    kilobytes = {words[0].rstrip(":"): int(words[1]) for words in lines if words[-1:] == ["kB"]}
    return 1024 * (kilobytes[field] - kilobytes["RssFile"])
