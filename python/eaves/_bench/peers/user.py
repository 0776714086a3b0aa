"""A user's own kernel, named as `module:function`, with some or all of the arguments of torch's function."""

import contextlib
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from eaves._bench.arrays import Array, stored
from eaves._bench.errors import ContenderError
from eaves._bench.inputs import Inputs, visible
from eaves._bench.peers.forms import Call, Contender, bound, sdpa_options
from eaves._bench.workloads import Workload

Kernel = Callable[..., Array]
_PURPOSES = {
    "attn_mask": "attn_mask, for its mask or bias",
    "dropout_p": "dropout_p, for its dropout",
    "is_causal": "is_causal or attn_mask, for its causal mask",
    "enable_gqa": "enable_gqa, for its grouped heads",
}


def contenders(name: str) -> list[Contender]:
    """Imports the kernel, so that a failure to do so is told from a failed call."""
    _function(name)
    return [Contender(name, "yours", functools.partial(_form, name), is_users=True)]


@functools.cache
def _function(name: str) -> Kernel:
    module, _, path = name.rpartition(":")
    sys.path.insert(0, os.getcwd())
    if module.endswith(".py") and (file := Path(module).expanduser()).is_file():
        sys.path.insert(0, str(file.resolve().parent))
        module = file.stem
    found: object = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    if not callable(found):
        raise TypeError(f"{path} is of type {type(found).__name__}, not a function")
    return found


def _form(name: str, w: Workload, inputs: Inputs, threads: int) -> Call:
    return call_of(_function(name), w, inputs)


def call_of(kernel: Kernel, w: Workload, inputs: Inputs) -> Call:
    """Raises where the kernel's signature cannot express the workload."""
    if not w.is_standard:
        raise ContenderError(
            "unsupported", "its signature has no softcap, score function, pages or second type for K and V"
        )
    options = sdpa_options(w, inputs)
    if (signature := _signature(kernel)) is None:
        kernel = _sparing(kernel)
    else:
        options = _fitted(options, signature, w)
    return bound(kernel, w, inputs.q, inputs.k, inputs.v, options)


def _signature(kernel: Kernel) -> inspect.Signature | None:
    """A wrapper's own where it has one, else that of what it wraps. A compiled function may show none."""
    function = getattr(kernel, "forward", kernel)  # of a module
    for follow_wrapped in (False, True):
        with contextlib.suppress(ValueError):
            signature = inspect.signature(function, follow_wrapped=follow_wrapped)
            kinds = [parameter.kind for parameter in signature.parameters.values()]
            if kinds[:1] != [inspect.Parameter.VAR_POSITIONAL]:
                return signature
    return None


def _needed(options: dict[str, Any]) -> dict[str, Any]:
    """Those that differ from torch's defaults."""
    return {key: x for key, x in options.items() if (x is not None if key == "attn_mask" else x)}


def _fitted(options: dict[str, Any], signature: inspect.Signature, w: Workload) -> dict[str, Any]:
    def takes(keyword: str) -> bool:
        try:
            signature.bind_partial(None, None, None, **{keyword: None})
        except TypeError:
            return False
        return True

    if options["is_causal"] and not takes("is_causal") and takes("attn_mask"):
        options = options | {"is_causal": False, "attn_mask": stored(visible(w))}
    if (scale := signature.parameters.get("scale")) and scale.default is scale.empty:
        options = options | {"scale": w.width**-0.5}
    fitted = {keyword: value for keyword, value in options.items() if takes(keyword)}
    try:
        signature.bind(None, None, None, **fitted)
    except TypeError as error:
        raise ContenderError("unsupported", f"it cannot be called with q, k and v: {error}") from error
    if lacking := [_PURPOSES[key] for key in _PURPOSES if key in _needed(options) and key not in fitted]:
        raise ContenderError("unsupported", f"this call needs the argument {', and '.join(lacking)}")
    return fitted


def _sparing(kernel: Kernel) -> Kernel:
    """Offers every keyword on the first call and, if that is refused, only the needed ones from then on."""
    choose: Callable[[dict[str, Any]], dict[str, Any]] | None = None

    def call(*arrays: Array, **options: Any) -> Array:
        nonlocal choose
        if choose is None:
            choose = dict
            try:
                return kernel(*arrays, **options)
            except (TypeError, RuntimeError):  # torch's operators raise the second
                choose = _needed
        return kernel(*arrays, **choose(options))

    return call
