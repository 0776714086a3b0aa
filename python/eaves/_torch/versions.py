"""What differs between releases of torch, or may: its version, and the private names that eaves uses.

The exception is the patch of FlexAttention, which works inside that module of torch and names its parts.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

OLDEST = "2.6"
_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))

if tuple(map(int, OLDEST.split("."))) > _RELEASE:
    raise ImportError(f"eaves needs torch {OLDEST} or later, but {torch.__version__} is installed")


def _find(path: str) -> Any:
    """The object at `torch.<path>`, or None."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _optional(path: str, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    return _find(path) or otherwise


def _required(path: str) -> Any:
    """If it is missing, only the features that use it fail."""

    def missing(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"eaves needs torch.{path} for this, but torch {torch.__version__} has none")

    return _optional(path, missing)


# Direct calls use these, to save time or to learn what no public function tells. Where one is missing, a
# public one stands in, or else the answer that sends a call through the dispatcher, which is always right.


def _empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# What inductor's graphs allocate with. It skips the dispatcher, which is most of `torch.empty`'s time.
empty_strided = _optional("_C._dynamo.guards._empty_strided_cpu", _empty_strided)
is_autocasting = _optional("_C._is_any_autocast_enabled", functools.partial(torch.is_autocast_enabled, "cpu"))
has_storage = _optional("_C._has_storage", lambda _: False)
has_dispatch_mode = _optional("_C._len_torch_dispatch_stack", lambda: True)
has_transform = _optional("_C._are_functorch_transforms_active", lambda: True)
has_amx = _optional("cpu._is_amx_tile_supported", lambda: False)
is_jit_tracing = _optional("_C._is_tracing", _optional("jit.is_tracing", lambda: False))
is_batched = _optional("_C._functorch.is_batchedtensor", lambda _: False)
is_grad_tracking = _optional("_C._functorch.is_gradtrackingtensor", lambda _: False)
is_exporting = _optional("compiler.is_exporting", lambda: False)
# Negative unless tensors may carry forward-mode tangents.
dual_level: Callable[[], int] = functools.partial(getattr, torch.autograd.forward_ad, "_current_level", 0)
increment_version = torch.autograd.graph.increment_version
# Each returns something true while operators are being recorded or transformed.
TRACERS = (has_dispatch_mode, is_jit_tracing, has_transform)

# Traced calls, the patch and FlexAttention use these.
assert_async = _required("_assert_async")
compile_id = _required("_guards.CompileContext.current_compile_id")
dispatch_modes = _required("utils._python_dispatch._get_current_dispatch_mode_stack")
disabled_torch_function = _required("_C._disabled_torch_function_impl")
disable_subclass_functions = _required("_C.DisableTorchFunctionSubclass")
is_alias_of = _required("_C._is_alias_of")
is_forward_grad_enabled = _required("_C._is_fwd_grad_enabled")
keys_after = _required("_C._dispatch_keyset_full_after")
make_wrapper_subclass = _required("Tensor._make_wrapper_subclass")
# A `torch.library.Library` whose kernels are removed when its `with` block ends.
scoped_library = _required("library._scoped_library")
tree_map_only = _required("utils._pytree.tree_map_only")
# `torch.vmap` itself imports the compiler in torch 2.6.
vmap_impl = _required("_functorch.vmap.vmap_impl")
_disable_dynamo = _required("_compile._disable_dynamo")
_disable_dispatch_modes = _required("utils._python_dispatch._disable_current_modes")
_disable_torch_function = _required("_C.DisableTorchFunction")


def hidden_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Where torch.compile skips a function, it would go on to compile the kernels that it calls."""
    disabled = _disable_dynamo(kernel)

    def hidden(*args: Any, **kwargs: Any) -> Any:
        # `disabled` imports dynamo, which takes seconds.
        return (disabled if "torch._dynamo" in sys.modules else kernel)(*args, **kwargs)

    return hidden


@contextmanager
def unrecorded() -> Iterator[None]:
    """Hides work that is no part of a call from the tracers and modes that may be active."""
    with _disable_torch_function(), _disable_dispatch_modes():
        yield


def find_operator(name: str) -> Any:
    """The default overload of `namespace.name`, or None while this torch has not defined it."""
    return _find(f"ops.{name}.default")


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Releases add arguments to operators, so a kernel reads them by name. Those left out have defaults."""
    names = (argument.name for argument in operator._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def call_at_key(operator: Any, key: torch.DispatchKey, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs the C++ kernel that the operator has for this dispatch key."""
    return operator._op_dk(key, *args, **kwargs)


def forget_kernels(*operators: Any) -> None:
    """The dispatcher that tracing uses remembers which kernel each key led to. None is skipped."""
    for operator in filter(None, operators):
        operator._dispatch_cache.clear()


def tag_compiler_caches(tag: str, *, present: bool) -> None:
    """Adds a tag to the keys of the caches on disk, or removes it. torch 2.6 has no such caches."""
    if (current := _find("compiler.config.cache_key_tag")) is not None:
        _find("compiler.config").cache_key_tag = current.replace(tag, "") + (tag if present else "")


def keep_in_graphs(check: Any) -> None:
    """Before torch 2.9, Inductor drops each assertion, and with it the operator that feeds it."""
    if _RELEASE < (2, 9):
        effects = _required("_higher_order_ops.effects")
        effects._register_effectful_op(check, effects._EffectType.ORDERED)
        # Or a graph without gradients would lose its effects too.
        torch.fx.node.has_side_effect(torch.ops.prims._sink_tokens.default)


def compiler_saves_nothing() -> bool:
    """Whether a compiled backward pass recomputes the whole forward pass."""
    return bool(_find("_functorch.config.activation_memory_budget") == 0)


@functools.cache
def rounds_once(dtype: torch.dtype) -> bool:
    """Whether an f64 is rounded straight to this narrow float. Older releases go by way of f32."""
    with unrecorded():
        return torch.tensor(1 + torch.finfo(dtype).eps / 2 + 2**-40, dtype=torch.float64).to(dtype).item() > 1


@functools.cache
def slope_at_bound(name: str, is_tensor: bool) -> float:
    """The gradient that `clamp_min` or `fmax` gives a number that equals the bound: once 1, and now less."""
    found: list[Any] = []

    def probe() -> None:
        x, bound = torch.zeros((), requires_grad=True), torch.zeros(()) if is_tensor else 0
        found.append(getattr(torch, name)(x, bound).grad_fn(torch.ones(())))

    # A new thread is outside all of the caller's modes, hooks and transforms.
    thread = threading.Thread(target=probe)
    thread.start()
    thread.join()
    (slopes,) = found
    return float(slopes[0] if isinstance(slopes, tuple) else slopes)
