"""The kernels that a patch registers with torch's dispatcher.

The Python function is left alone. Replacing it would miss names imported earlier, and would break
`causal_lower_right` and every other tensor subclass that recognises the function by identity.
"""

import threading
from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import Tensor

from eaves._core.drop_in import DropInTypeError, DropInValueError
from eaves._torch import versions
from eaves.torch import _checkpoints, _multi_head
from eaves.torch._report import Route, count
from eaves.torch._routing import Call, reason_for_torch
from eaves.torch._serving import serve

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_SERVED = Route("eaves")
_CACHE_TAG = "+eaves"
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
# A call meets its device's autograd key or, where autograd is skipped, BackendSelect. With a kernel on a
# device's own key, torch would take the operator for a primitive and no longer decompose it.
_KEYS = (
    "BackendSelect",
    *(f"Autograd{kind}" for kind in ("CPU", "CUDA", "MPS", "XPU", "Meta", "NestedTensor")),
)
# It computes attention without `_OPERATOR`, and eaves only counts it.
_FUSED = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


class _Thread(threading.local):
    # Whether torch is running a call that has been counted already.
    counted = False


_thread = _Thread()


def install(undo: ExitStack) -> None:
    undo.callback(_tell_compiler, patched=False)
    library = undo.enter_context(versions.scoped_library("aten", "IMPL"))
    for key in _KEYS:
        library.impl(_OPERATOR, _kernel, key)
    library.impl(_FUSED, _fused_kernel, "BackendSelect", with_keyset=True)
    library.impl(_multi_head.OPERATOR, _multi_head_kernel, "BackendSelect", with_keyset=True)
    _tell_compiler(patched=True)


def _tell_compiler(*, patched: bool) -> None:
    # In inference mode a tracer passes none of the keys, and asks the operator for its decomposition.
    if patched:
        _OPERATOR.py_kernels[_COMPOSITE] = _kernel
    else:
        _OPERATOR.py_kernels.pop(_COMPOSITE, None)
    versions.forget_kernels(_OPERATOR, _FUSED, _multi_head.OPERATOR)
    # The caches on disk key on the graph before kernels are chosen; a tag keeps patched graphs apart.
    versions.tag_compiler_caches(_CACHE_TAG, present=patched)


@versions.hidden_from_dynamo
def _kernel(*args: Any, **kwargs: Any) -> Tensor:
    call = Call(*args, **kwargs)
    why = _checkpoints.reason_for_torch() or reason_for_torch(call)
    if why is None:
        try:
            out = serve(call)
        except (DropInValueError, DropInTypeError) as error:
            # torch's fused kernel does not check this, and reads past the end of the keys or drops some.
            if call.key.shape[-2:-1] != call.value.shape[-2:-1]:
                raise
            why = f"eaves refuses it: {error}"
        else:
            count(_SERVED)
            return out
    count(Route("torch", why))
    outer, _thread.counted = _thread.counted, True
    try:
        return cast(Tensor, versions.call_at_key(_OPERATOR, _COMPOSITE, args, kwargs))
    finally:
        _thread.counted = outer


@versions.hidden_from_dynamo
def _fused_kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
    if not _thread.counted:
        count(Route("torch", "kernel chosen in advance, as by vmap or in a graph compiled before the patch"))
    return _FUSED.redispatch(keys & versions.keys_after(torch.DispatchKey.BackendSelect), *args, **kwargs)


@versions.hidden_from_dynamo
def _multi_head_kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
    layer = _multi_head.Layer(*args, **kwargs)
    why = _multi_head.reason_to_leave(layer)
    if why is None:
        out = _multi_head.serve(layer)
        count(_SERVED)
        return out, None
    count(Route("torch", why))
    below = keys & versions.keys_after(torch.DispatchKey.BackendSelect)
    return _multi_head.OPERATOR.redispatch(below, *args, **kwargs)
