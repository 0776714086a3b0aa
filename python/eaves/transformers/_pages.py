"""One layer's keys and values in pages, and the tensors that stand for them in a model."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor

from eaves import KVCache
from eaves.transformers._deferred import Deferred

KEYS, VALUES = 0, 1

_STORES: "weakref.WeakValueDictionary[int, KVCache]" = weakref.WeakValueDictionary()


def _handle_of(store: KVCache) -> Tensor:
    """Names a store by a tensor, which a compiled graph takes as an input. So one graph serves any cache."""
    _STORES[id(store)] = store
    return torch.tensor(id(store), device="cpu")


@torch.library.custom_op("eaves::read_pages", mutates_args=())
def _read_pages(
    handle: Tensor, batch: int, heads: int, length: int, key_width: int, value_width: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return _STORES[int(handle)].read()


@_read_pages.register_fake
def _(
    handle: Tensor, batch: int, heads: int, length: int, key_width: int, value_width: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    keys = handle.new_empty(batch, heads, length, key_width, dtype=dtype)
    return keys, keys.new_empty(batch, heads, length, value_width)


class Pages:
    """A `KVCache` and what has become of it, shared by a layer and the states that it handed out."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.batch, self.heads, _, key_width = keys.shape
        self.widths, self.dtype = (key_width, values.shape[3]), keys.dtype
        self.store = KVCache(self.batch, self.heads, key_width, dtype=self.dtype, value_dim=self.widths[1])
        self.length = 0
        self.rearrangements = 0
        self.unpacked: tuple[Tensor, Tensor] | None = None
        self._causal_length = 0
        self._handle = _handle_of(self.store)

    def append(self, keys: Tensor, values: Tensor) -> None:
        self.store.append(keys, values)
        self.length += keys.shape[2]

    def note_reader(self, causal: bool) -> None:
        """Catches cross-attention that has appended to a decoder's own keys, as transformers lets it."""
        if causal:
            self._causal_length = self.length
        elif 0 < self._causal_length < self.length:
            raise ValueError(
                "self-attention and cross-attention have both appended to one cache; "
                "an encoder-decoder model needs EncoderDecoderCache(Cache(), Cache())"
            )

    def unpack(self) -> tuple[Tensor, Tensor]:
        """Gives up the pages for ordinary tensors."""
        if self.unpacked is None:
            if torch.compiler.is_compiling():
                sizes = (self.batch, self.heads, self.length, *self.widths)
                self.unpacked = _read_pages(self._handle, *sizes, self.dtype)
            else:
                self.unpacked = self.store.read()
            del self.store
        return self.unpacked

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pages":
        twin = object.__new__(Pages)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        if twin.unpacked is None:
            twin._handle = _handle_of(twin.store)
        return twin


class PagedStates(Deferred):
    """One layer's keys or values on their way from the cache to the attention function."""

    pages: Pages
    which: int
    moment: tuple[int, int]

    @classmethod
    def of(cls, pages: Pages, which: int) -> "PagedStates":
        states = cls.shaped((pages.batch, pages.heads, pages.length, pages.widths[which]), pages.dtype)
        states.pages, states.which, states.moment = pages, which, (pages.length, pages.rearrangements)
        return states

    def dense(self) -> Tensor:
        length, rearrangements = self.moment
        if rearrangements != self.pages.rearrangements:
            raise RuntimeError(
                "these keys or values came from an eaves cache that has since been cropped or reordered; "
                "clone them first to keep them"
            )
        return self.pages.unpack()[self.which][:, :, :length]


def pages_behind(key: Tensor, value: Tensor) -> Pages | None:
    """The pages whose present contents are exactly `key` and `value`, if there are any."""
    if not (isinstance(key, PagedStates) and isinstance(value, PagedStates)):
        return None
    pages = key.pages
    paired = value.pages is pages and (key.which, value.which) == (KEYS, VALUES)
    current = key.moment == value.moment == (pages.length, pages.rearrangements)
    return pages if paired and current and pages.unpacked is None else None
