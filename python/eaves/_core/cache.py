"""Keys and values kept between decoding steps."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eaves import _native
from eaves._core import cache_file, torch_layer
from eaves._core.arrays import (
    LONG_NAMES,
    NUMBER_BYTES,
    Array,
    Floats,
    Integers,
    dtype_name,
    empty,
    row_bytes,
    storage_name,
)
from eaves._core.attention import draw_seed
from eaves._core.cache_file import AnyPath, Damaged
from eaves._core.pickles import check_version

_KIND = "eaves.KVCache"
_FIELDS: dict[str, type | tuple[type, ...]] = {
    "dtype": str,
    **dict.fromkeys(("kv_heads", "head_dim", "value_dim"), int),
    **dict.fromkeys(("k_scale", "v_scale"), (list, NoneType)),
    **dict.fromkeys(("rotate_k", "rotate_v", "as_tensors"), bool),
}
# The types with fewer than 16 bits a number, in which keys are centred by default.
_SMALL_FORMATS = tuple(name for name, size in NUMBER_BYTES.items() if size < 2)


class KVCache:
    """Paged keys and values for a batch of sequences. It grows without copying what it holds.

    `copy.copy` and `copy.deepcopy` both give an independent cache, which shares pages until either writes.

    Args:
        batch: The number of sequences.
        kv_heads: The number of key/value heads.
        head_dim: The width of a key.
        dtype: The stored type, as torch's, as NumPy's or by name; or a block format, such as `"q8_0"`.
        value_dim: The width of a value; by default `head_dim`.
        k_scale: A float or `[kv_heads]`. Keys are stored divided by it, to fit fp8's range.
        v_scale: The same for values.
        rotate_k: Stores keys after a Hadamard rotation, so that a block format loses less to outlier
            channels. Every method still takes and gives real values.
        rotate_v: The same for values.
        center_k: Stores each head's keys relative to their mean where they share a large offset, which would
            take up the format's precision. By default it does so in fp8 and the block formats.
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
        rotate_k: bool = False,
        rotate_v: bool = False,
        center_k: bool | None = None,
    ) -> None:
        widths = (head_dim, head_dim if value_dim is None else value_dim)
        name = storage_name(dtype)
        center_k = name in _SMALL_FORMATS if center_k is None else center_k
        self._pages = _native.Cache(
            batch, kv_heads, widths, name, (k_scale, v_scale), (rotate_k, rotate_v), center_k
        )
        self._as_tensors = _is_torch_dtype(dtype)

    @property
    def lengths(self) -> list[int]:
        """The number of tokens in each sequence."""
        return self._pages.lengths()

    @property
    def nbytes(self) -> int:
        """The memory that its pages take."""
        return self._pages.nbytes()

    def append(self, k: Array, v: Array, counts: Integers | None = None) -> None:
        """Adds `[batch, kv_heads, n, width]` keys and values: all n, or the first `counts[i]` of item i.

        A finite number beyond the stored type's range is a `ValueError`, and the cache stays as it was.
        """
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

    def keep_last(self, tokens: Integers) -> None:
        """Drops all but each sequence's last tokens, as a window allows. The first one kept becomes key 0."""
        self._pages.keep_last(tokens)

    def reorder(self, indices: Integers) -> None:
        """Makes item i the former item `indices[i]`, as in beam search. Items may repeat or be left out."""
        self._pages.reorder(indices)

    def read(self, dtype: object = None) -> tuple[Any, Any]:
        """A dense copy `(k, v)` of the real values, `[batch, kv_heads, longest, width]`, padded with zeros.

        They are tensors if `dtype` is torch's, else NumPy arrays. By default it is the cache's, but f32 for a
        cache that is fp8, in blocks, scaled, rotated or centred.
        """
        if dtype is not None:
            name, as_tensors = dtype_name("dtype", dtype), _is_torch_dtype(dtype)
        else:
            form, as_tensors = self._pages.form(), self._as_tensors
            changed = any(
                form[option] for option in ("k_scale", "v_scale", "rotate_k", "rotate_v", "center_k")
            )
            exact = ("f64",) if changed else ("f64", "bf16", "f16")
            name = form["dtype"] if form["dtype"] in exact else "f32"
        if name.startswith("fp8"):
            raise TypeError(f"dtype is {dtype!r}; real values are read as f32, bf16, f16 or f64")
        if torch := as_tensors and sys.modules.get("torch"):
            element = getattr(torch, LONG_NAMES[name])
            return self._pages.read(lambda shape: torch.empty(shape, dtype=element, device="cpu"))
        return self._pages.read(lambda shape: empty(shape, [0, 1, 2, 3], name))

    def save(self, path: AnyPath) -> None:
        """Writes a safetensors file, with the stored bits. If that fails, `path` is left as it was."""
        cache_file.write(path, _KIND, *taken_apart(self))

    @classmethod
    def load(cls, path: AnyPath) -> KVCache:
        """The cache that `save` wrote. A file that is damaged, foreign or too new is a `ValueError`."""
        with cache_file.opened(path, _KIND) as file:
            check_saved(file, file.description)
            return put_together(file.description, file.array, cls)

    def __getstate__(self) -> tuple[int, dict[str, Any], dict[str, NDArray[Any]]]:
        return cache_file.VERSION, *taken_apart(self)

    def __setstate__(self, state: tuple[int, dict[str, Any], dict[str, NDArray[Any]]]) -> None:
        version, description, arrays = state
        check_version(self, version, cache_file.VERSIONS)
        vars(self).update(vars(put_together(description, arrays.__getitem__)))

    def __copy__(self) -> KVCache:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _pages=self._pages.copy())
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> KVCache:
        return self.__copy__()

    def __repr__(self) -> str:
        return f"KVCache(lengths={self.lengths}, dtype={self._pages.form()['dtype']})"


def taken_apart(cache: KVCache) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """A description that JSON can hold, and the arrays `k`, `v`, `lengths` and `centers`."""
    pages = cache._pages.copy()  # Another thread may be appending.
    k, v = pages.read_stored(lambda shape: np.empty(shape, np.uint8))
    description = {**pages.form(), "as_tensors": cache._as_tensors}
    centers = np.frombuffer(pages.centers(), "<f4").reshape(
        -1, description["kv_heads"], description["head_dim"]
    )
    return description, {"k": k, "v": v, "lengths": np.array(pages.lengths(), np.int64), "centers": centers}


def put_together(
    description: dict[str, Any], array: Callable[[str], NDArray[Any]], kind: type[KVCache] = KVCache
) -> KVCache:
    """Undoes `taken_apart`. The keys and values may also be `[batch, kv_heads, longest, bytes]`."""
    lengths = array("lengths").tolist()
    cache = _described(description, len(lengths), kind)
    if description.get("center_k"):
        try:
            cache._pages.set_centers(array("centers").tobytes())
        except ValueError as error:
            raise Damaged(error) from None
    cache._pages.append_stored(array("k"), array("v"), lengths)
    return cache


def _described(description: dict[str, Any], batch: int, kind: type[KVCache] = KVCache) -> KVCache:
    options = {"center_k": False, **description}  # Version 1 has no centres.
    as_tensors = options.pop("as_tensors")
    cache = kind(batch, **options)
    cache._as_tensors = as_tensors
    return cache


def check_saved(file: cache_file.Reader, description: Any, prefix: str = "") -> list[int]:
    """Checks that a file's tensors are the cache that it describes, and returns the lengths."""
    form = cache_file.fields(description, _FIELDS | ({"center_k": bool} if file.version > 1 else {}))
    (batch,) = file.shape(f"{prefix}lengths", "I64", 1)
    try:
        dtype = _described(form, batch)._pages.form()["dtype"]
    except (TypeError, ValueError) as error:
        raise Damaged(error) from None
    lengths: list[int] = file.array(f"{prefix}lengths").tolist()
    if min(lengths, default=0) < 0:
        raise Damaged(f"'{prefix}lengths' holds {min(lengths)}")
    heads = form["kv_heads"]
    rows = [heads, sum(lengths)] if file.version > 1 else [batch, heads, max(lengths, default=0)]
    for name, width in ((f"{prefix}k", form["head_dim"]), (f"{prefix}v", form["value_dim"])):
        needed = [*rows, row_bytes(dtype, width)]
        if (shape := file.shape(name, "U8", len(needed))) != needed:
            raise Damaged(f"{name!r} has shape {shape}, but its description and lengths need {needed}")
    if file.version > 1:
        shape, key = file.shape(f"{prefix}centers", "F32", 3), [heads, form["head_dim"]]
        if shape not in ([0, *key], [batch * form["center_k"], *key]):
            raise Damaged(f"'{prefix}centers' has shape {shape}, which does not fit its description")
    return lengths


def _is_torch_dtype(dtype: object) -> bool:
    return type(dtype).__module__ == "torch"


def _refuse_gradients(**arguments: object) -> None:
    if _native.is_intercepted(list(arguments.values())):
        for name in torch_layer.load().differentiated(arguments):
            raise ValueError(f"{name} requires a gradient, but a KVCache has none; use torch.no_grad()")
