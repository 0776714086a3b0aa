"""Installs eaves as the kernel of `aten::scaled_dot_product_attention`.

The Python function is left alone. Replacing it would miss names imported earlier, and would break
`causal_lower_right` and every other tensor subclass that recognises the function by identity.
"""

import threading
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eaves import scaled_dot_product_attention
from eaves.torch._routing import reason_for_torch

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_CACHE_TAG = "+eaves"

# Dispatch keys that eaves only counts. torch allows no kernel on "Meta".
_UNSERVED: dict[tuple[str, ...], str] = {
    ("NestedTensorCPU", "AutogradNestedTensor"): "nested tensor",
    ("AutogradMeta",): "device meta",
    **{(key, f"Autograd{key}"): f"device {key.lower()}" for key in ("CUDA", "MPS", "XPU")},
}


class Route(NamedTuple):
    """Where a call ran, `"eaves"` or `"torch"`, and for torch the reason."""

    where: str
    why: str = ""


class Patch:
    """An active routing of torch's attention to eaves, as returned by `patch`.

    Attributes:
        calls: How many calls took each `Route` while this patch was active.
    """

    def __init__(self) -> None:
        self.calls: Counter[Route] = Counter()

    def undo(self) -> None:
        """Ends this patch. torch's own kernel returns once no patch is active."""
        global _active, _library
        with _lock:
            _active = tuple(other for other in _active if other is not self)
            if not _active and _library is not None:
                _uninstall(_library)
                _library = None

    def report(self) -> str:
        """`calls` as a table, the most frequent route first."""
        lines = [f"{count:>8}  {where}  {why}".rstrip() for (where, why), count in self.calls.most_common()]
        return "\n".join(lines) or "no calls"

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


_SERVED = Route("eaves")
_lock = threading.Lock()
_active: tuple[Patch, ...] = ()
_library: Any = None


def patch() -> Patch:
    """Routes `torch.nn.functional.scaled_dot_product_attention` to eaves, in every thread.

    The patch lasts until its `undo()`, or to the end of a `with` block. Patches nest. Calls that eaves
    does not serve go to torch, and `Patch.report()` tells which and why.
    """
    global _active, _library
    started = Patch()
    with _lock:
        if _library is None:
            _library = _install()
        _active = (*_active, started)
    return started


def _install() -> Any:
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    try:
        for key in ("CPU", "AutogradCPU"):
            library.impl(_OPERATOR, _cpu_kernel, key)
        for keys, why in _UNSERVED.items():
            for key in keys:
                library.impl(_OPERATOR, partial(_torch_kernel, why), key)
    except BaseException:
        library._destroy()
        raise
    _tell_compiler(patched=True)
    return library


def _uninstall(library: Any) -> None:
    library._destroy()
    _tell_compiler(patched=False)


def _tell_compiler(*, patched: bool) -> None:
    # The dispatcher that tracing uses remembers which kernel each key led to.
    _OPERATOR._dispatch_cache.clear()
    # The caches on disk key on the graph before kernels are chosen; a tag keeps patched graphs apart.
    tag = torch.compiler.config.cache_key_tag.replace(_CACHE_TAG, "")
    torch.compiler.config.cache_key_tag = tag + _CACHE_TAG if patched else tag


def _cpu_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    why = reason_for_torch(query, key, value, attn_mask)
    if why is not None:
        return _torch_kernel(
            why, query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    for active in _active:
        active.calls[_SERVED] += 1
    return scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _torch_kernel(why: str, *args: Any, **kwargs: Any) -> Tensor:
    for active in _active:
        active.calls[Route("torch", why)] += 1
    out: Tensor = _OPERATOR.decompose(*args, **kwargs)
    return out
