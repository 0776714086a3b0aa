"""The CPU kernels that a patch gives to the operators behind torch's `varlen_attn`.

They are registered by name, which the dispatcher allows before an operator is defined. So the patch need not
import torch's module, which takes seconds, and where there is no such module they are never called.
"""

from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from eaves._torch import versions
from eaves.torch._report import Route, count
from eaves.torch._serving import laid_out_like
from eaves.torch._varlen import varlen_attn

_NAMESPACE = "torch_attn"
_PLAIN, _OUT = "_varlen_attn", "_varlen_attn_out"
_POSITIONAL = ("query", "key", "value", "cu_seq_q", "cu_seq_k", "max_q", "max_k")
# They choose among torch's GPU kernels.
_HINTS = ("backend", "return_lse")
_WITH_LSE = SimpleNamespace(lse=True)


def install(undo: ExitStack) -> None:
    undo.callback(_forget_kernels)
    library = undo.enter_context(versions.scoped_library(_NAMESPACE, "IMPL"))
    # On the autograd key, eaves' own derivative takes the place of torch's.
    library.impl(_PLAIN, _kernel, "AutogradCPU")
    library.impl(_PLAIN, _kernel, "CPU")
    library.impl(_OUT, _out_kernel, "CPU")
    _forget_kernels()


def _operator(name: str) -> Any:
    return versions.find_operator(f"{_NAMESPACE}.{name}")


def _forget_kernels() -> None:
    versions.forget_kernels(_operator(_PLAIN), _operator(_OUT))


def _serve(arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    options = {name: x for name, x in arguments.items() if x is not None and name not in _POSITIONAL + _HINTS}
    if options.pop("is_causal", False):
        options["window_size"] = (options.get("window_size", (-1, -1))[0], 0)
    out, lse = varlen_attn(*(arguments[name] for name in _POSITIONAL), return_aux=_WITH_LSE, **options)
    count(Route("eaves"))
    return out, lse.float()  # The operators declare f32, which a compiled graph relies on.


@versions.hidden_from_dynamo
def _kernel(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
    arguments = versions.named_arguments(_operator(_PLAIN), args, kwargs)
    out, lse = _serve(arguments)
    query = arguments["query"]
    # It also relies on the result being laid out like the query.
    if out.shape == query.shape:
        out = laid_out_like(query, out)
    return out, lse, torch.zeros(2, dtype=torch.uint64, device="cpu")  # The state of a dropout that it lacks.


@versions.hidden_from_dynamo
def _out_kernel(*args: Any, **kwargs: Any) -> Tensor:
    arguments = versions.named_arguments(_operator(_OUT), args, kwargs)
    target, query = arguments.pop("out"), arguments["query"]
    shape = [*query.shape[:-1], *arguments["value"].shape[-1:]]
    if list(target.shape) != shape:
        raise ValueError(f"out has shape {list(target.shape)}; it must be {shape}")
    if target.dtype != query.dtype:
        raise TypeError(f"out is {target.dtype}; it must be query's dtype, {query.dtype}")
    out, lse = _serve(arguments)
    target.copy_(out)
    return lse
