"""Patches a host that the program has imported, so that it counts what it does."""

import atexit
import ctypes
import functools
import itertools
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from eaves import _native
from eaves._core import libraries
from eaves._onnx.outcome import Outcome
from eaves._run.report import IMPORTED, REMARK
from eaves._run.tally import SECONDS, Tally

_SERVED = "calls served by eaves"


@functools.cache
def _tally(started: float) -> Tally:
    tally = Tally(started)
    atexit.register(tally.update)
    return tally


@functools.cache
def patch(module: str, started: float) -> None:
    """A host that cannot be patched runs as it would without eaves, and the report says why."""
    (host, install), tally = _HOSTS[module], _tally(started)
    tally.add((host, IMPORTED))
    try:
        install(host, tally)
    except Exception as error:
        tally.add((host, f"{REMARK}not patched: {error}"))


def _around(owner: Any, name: str, before: Callable[[], None], after: Callable[[], None]) -> None:
    if (stock := getattr(owner, name, None)) is None:
        return

    @functools.wraps(stock)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        before()
        try:
            return stock(*arguments, **keywords)
        finally:
            after()

    setattr(owner, name, wrapper)


def _follow(host: str, tally: Tally, library: ctypes.CDLL, prefix: str) -> None:
    served, nanoseconds = library[f"{prefix}_served"], library[f"{prefix}_nanoseconds"]
    served.restype = nanoseconds.restype = ctypes.c_uint64
    tally.follow((host, _SERVED), served)
    tally.follow((host, SECONDS), lambda: nanoseconds() * 1e-9)


def _torch(host: str, tally: Tally) -> None:
    from eaves.torch import Route, patch

    class Calls(Counter[Route]):
        def __setitem__(self, route: Route, count: int) -> None:
            tally.add((host, f"left to torch: {route.why}" if route.why else _SERVED), count - self[route])
            tally.update()
            super().__setitem__(route, count)

    tally.follow((host, SECONDS), _native.seconds_spent)
    patch().calls = Calls()


def _onnx_runtime(host: str, tally: Tally) -> None:
    from eaves.onnxruntime import _patch

    class Patch(_patch.Patch):
        def _note(self, model: str, outcome: Outcome) -> None:
            tally.add((host, f"{REMARK}{model}: {outcome.text()}"))

    _follow(host, tally, ctypes.CDLL(str(libraries.onnx_operators())), "eaves_onnx")
    _patch.start(Patch())
    for name in ("run", "run_with_iobinding", "run_with_ort_values"):
        _around(sys.modules["onnxruntime"].InferenceSession, name, lambda: None, tally.update)


def _llama(host: str, tally: Tally) -> None:
    package, plugin = sys.modules["llama_cpp"], ctypes.CDLL(str(libraries.ggml_plugin()))
    plugin.eaves_ggml_remark.restype, plugin.eaves_ggml_remark.argtypes = ctypes.c_char_p, [ctypes.c_size_t]
    plugin.eaves_ggml_keep_remarks()
    seen: list[bytes] = []

    def update() -> None:
        for remark in iter(map(plugin.eaves_ggml_remark, itertools.count(len(seen))).__next__, None):
            seen.append(remark)
            tally.add((host, REMARK + remark.decode(errors="replace")))
        tally.update()

    def finish() -> None:
        plugin.eaves_ggml_summarise()
        update()

    _follow(host, tally, plugin, "eaves_ggml")
    atexit.register(finish)
    # ggml has loaded its CPU back end by the time that a context is made.
    for module in (package, package.llama_cpp):
        for name in ("llama_init_from_model", "llama_new_context_with_model"):
            _around(module, name, plugin.ggml_backend_init, update)
        for name in ("llama_decode", "llama_encode"):
            _around(module, name, lambda: None, update)
    # Without it there is no attention node to serve. A program that says False keeps that.
    if "flash_attn" in (defaults := package.Llama.__init__.__kwdefaults__ or {}):
        defaults["flash_attn"] = True


_HOSTS = {
    "torch": ("torch", _torch),
    "onnxruntime": ("ONNX Runtime", _onnx_runtime),
    "llama_cpp": ("llama.cpp", _llama),
}
