"""Starts and ends the rewriting of every new session's model."""

import threading
from collections import Counter

import onnxruntime

from eaves._onnx.outcome import Outcome
from eaves.onnxruntime import _session

_lock = threading.Lock()
_stock: list[object] = []


class Patch:
    """An active patch of `onnxruntime.InferenceSession`, as returned by `patch`."""

    def __init__(self) -> None:
        self._sessions: Counter[tuple[str, str]] = Counter()

    def _note(self, model: str, outcome: Outcome) -> None:
        self._sessions[model, outcome.text()] += 1

    def undo(self) -> None:
        """Ends this patch. Sessions that were made under it go on as they are."""
        with _lock:
            _session.listeners = tuple(other for other in _session.listeners if other != self._note)
            if not _session.listeners and _stock:
                setattr(onnxruntime.InferenceSession, _session.OPEN, _stock.pop())

    def report(self) -> str:
        """For each model that was opened, what is served and why any attention is not."""
        return "\n".join(f"{model}: {text}" for model, text in self._sessions) or "no sessions"

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch() -> Patch:
    """Makes each new `onnxruntime.InferenceSession` run its attention on eaves, under whatever name.

    The patch holds in every thread until its `undo()`, or to the end of a `with` block. Patches nest.
    """
    return start(Patch())


def start(patch: Patch) -> Patch:
    with _lock:
        if not _stock:
            _stock.append(getattr(onnxruntime.InferenceSession, _session.OPEN))
            setattr(onnxruntime.InferenceSession, _session.OPEN, _session.open_model)
        _session.listeners = (*_session.listeners, patch._note)
    return patch
