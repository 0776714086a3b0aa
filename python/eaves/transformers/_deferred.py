"""A tensor whose elements are made only if somebody other than eaves looks at them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from eaves._torch import versions

_Self = TypeVar("_Self", bound="Deferred")

CPU = torch.device("cpu")
_METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point]
    + [Tensor.requires_grad.__set__]  # type: ignore[attr-defined]
)
_COPY_ONLY_IF_NEEDED = frozenset([Tensor.to, Tensor.contiguous, Tensor.type_as, Tensor.cpu])

outside_graph: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable


def is_traced() -> bool:
    """Whether a compiler is recording the model, in which case only ordinary tensors will do."""
    return torch.compiler.is_compiling() or versions.is_jit_tracing()


class Deferred(Tensor):
    """Has a shape and a dtype but no storage. Any operation on it acts on `dense()` instead.

    Model code lies between the places where transformers makes masks or cached states and the attention
    function. Most of it only passes them on; the rest must find the tensor that it expects.
    """

    @classmethod
    def shaped(cls: type[_Self], shape: Sequence[int], dtype: torch.dtype) -> _Self:
        made: _Self = versions.make_wrapper_subclass(cls, shape, dtype=dtype, device=CPU)
        return made

    def dense(self) -> Tensor:
        """The ordinary tensor that this one stands for."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with versions.disable_subclass_functions():
                return func(*args, **kwargs)
        if func in _COPY_ONLY_IF_NEEDED and isinstance(args[0], Deferred):
            probe = torch.empty(0, 0, 0, 0, dtype=args[0].dtype)
            if func(probe, *args[1:], **kwargs) is probe:
                return args[0]
        return _call_on_dense(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _call_on_dense(func, args, kwargs or {})


def _call_on_dense(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = versions.tree_map_only(Deferred, lambda tensor: tensor.dense(), (args, kwargs))
    return func(*args, **kwargs)
