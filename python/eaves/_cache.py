"""Keys and values kept between decoding steps."""

from __future__ import annotations

import sys
from typing import Any

from . import _native
from ._arrays import LONG_NAMES, Array, Floats, Integers, dtype_name, empty
from ._attention import draw_seed


class KVCache:
    """Paged keys and values for a batch of sequences. It grows without copying what it holds.

    `copy.copy` and `copy.deepcopy` both give an independent cache, which shares pages until either writes.

    Args:
        batch: The number of sequences.
        kv_heads: The number of key/value heads.
        head_dim: The width of a key.
        dtype: The stored type, as torch's, as NumPy's or by name.
        value_dim: The width of a value; by default `head_dim`.
        k_scale: A float or `[kv_heads]`. Keys are stored divided by it, to fit fp8's range.
        v_scale: The same for values.
    """

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        head_dim: int,
        *,
        dtype: object,
        value_dim: int | None = None,
        k_scale: Floats | None = None,
        v_scale: Floats | None = None,
    ) -> None:
        value_dim = head_dim if value_dim is None else value_dim
        self._pages = _native.Cache(batch, kv_heads, head_dim, value_dim, dtype, k_scale, v_scale)
        self._dtype = dtype
        self._scaled = k_scale is not None or v_scale is not None

    @property
    def lengths(self) -> list[int]:
        """The number of tokens in each sequence."""
        return self._pages.lengths()

    @property
    def nbytes(self) -> int:
        """The memory that its pages take."""
        return self._pages.nbytes()

    def append(self, k: Array, v: Array, counts: Integers | None = None) -> None:
        """Adds `[batch, kv_heads, n, width]` keys and values: all n, or the first `counts[i]` of item i."""
        _refuse_gradients(k=k, v=v)
        self._pages.append(k, v, counts)

    def attend(self, q: Array, **options: Any) -> Any:
        """`attention` of `[batch, H, L, head_dim]` queries over each sequence's keys.

        The cache sets `kv_lens`, `page_table` and the scales. A mask or bias spans the longest sequence.
        """
        _refuse_gradients(q=q, **options)
        draw_seed(q, options)
        return self._pages.attend(q, options)

    def crop(self, lengths: Integers) -> None:
        """Shortens each sequence to its new length, as after rejected speculative tokens."""
        self._pages.crop(lengths)

    def reorder(self, indices: Integers) -> None:
        """Makes item i the former item `indices[i]`, as in beam search. Items may repeat or be left out."""
        self._pages.reorder(indices)

    def read(self) -> tuple[Any, Any]:
        """A dense copy `(k, v)` of the real values, `[batch, kv_heads, longest, width]`, padded with zeros.

        They are tensors if `dtype` was torch's, else NumPy arrays; in f32 if the cache is fp8 or scaled.
        """
        dtype = dtype_name("dtype", self._dtype)
        if (self._scaled and dtype != "f64") or dtype.startswith("fp8"):
            dtype = "f32"
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(self._dtype, torch.dtype):
            element = getattr(torch, LONG_NAMES[dtype])
            return self._pages.read(lambda shape: torch.empty(shape, dtype=element, device="cpu"))
        return self._pages.read(lambda shape: empty(shape, [0, 1, 2, 3], dtype))

    def __copy__(self) -> KVCache:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _pages=self._pages.copy())
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> KVCache:
        return self.__copy__()

    def __repr__(self) -> str:
        return f"KVCache(lengths={self.lengths}, dtype={dtype_name('dtype', self._dtype)})"


def _refuse_gradients(**arguments: object) -> None:
    if _native.is_intercepted(list(arguments.values())):
        from . import _dispatch

        for name in _dispatch.differentiated(arguments):
            raise ValueError(f"{name} requires a gradient, but a KVCache has none; use torch.no_grad()")
