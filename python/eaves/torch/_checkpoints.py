"""Makes a reentrant checkpoint recompute with the library that its forward pass had.

torch restores its generator for that, but eaves and torch drop different weights from the same state. So a
backward pass outside the `with` block of its forward pass would have wrong gradients, and nothing would tell.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch.utils.checkpoint import CheckpointFunction

Scope = Callable[[], AbstractContextManager[object]]


class _Thread(threading.local):
    reason: str | None = None


_thread = _Thread()


def reason_for_torch() -> str | None:
    return _thread.reason


@contextmanager
def _on_torch() -> Iterator[None]:
    outer, _thread.reason = _thread.reason, "checkpoint from before the patch"
    try:
        yield
    finally:
        _thread.reason = outer


def _recompute_within(ctx: Any, scope: Scope) -> None:
    """The first scope that a checkpoint gets is the one that it keeps."""
    function = ctx.run_function

    def recompute(*args: Any) -> Any:
        with scope():
            return function(*args)

    if not hasattr(ctx, "eaves_scope"):
        ctx.run_function, ctx.eaves_scope = recompute, scope


def install(undo: ExitStack, patch: Scope) -> None:
    stock_forward: Any = CheckpointFunction.forward
    stock_backward: Any = CheckpointFunction.backward

    def forward(ctx: Any, *args: Any) -> Any:
        outputs = stock_forward(ctx, *args)
        _recompute_within(ctx, _on_torch if _thread.reason else patch)
        return outputs

    def backward(ctx: Any, *gradients: Any) -> Any:
        _recompute_within(ctx, _on_torch)
        return stock_backward(ctx, *gradients)

    for function in (forward, backward):
        name = function.__name__
        undo.callback(setattr, CheckpointFunction, name, vars(CheckpointFunction)[name])
        setattr(CheckpointFunction, name, staticmethod(function))
