"""One layer's keys and values in pages, and the tensors that stand for them in a model."""

import copy
import weakref
from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from eaves import KVCache
from eaves._core.cache import put_together, taken_apart
from eaves.transformers._deferred import CPU, Deferred, outside_graph

KEYS, VALUES = 0, 1


class _Era:
    """The time between two crops or reorderings. The states that were handed out in it keep it alive."""

    store: KVCache | None = None
    """The pages as they were at its end."""


_Moment: TypeAlias = tuple[int, _Era]
"""The length of some pages, and when they had it."""
_wrapper: Any = Tensor._make_wrapper_subclass

_STORES: "weakref.WeakValueDictionary[int, KVCache]" = weakref.WeakValueDictionary()


def _handle_of(store: KVCache) -> Tensor:
    """Names a store by a tensor, which a compiled graph takes as an input. So one graph serves any cache."""
    _STORES[id(store)] = store
    return torch.tensor(id(store), device="cpu")


@torch.library.custom_op("eaves::read_pages", mutates_args=())
def _read_pages(
    handle: Tensor, batch: int, heads: int, length: int, key_width: int, value_width: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return _STORES[int(handle)].read(dtype)


@_read_pages.register_fake
def _(
    handle: Tensor, batch: int, heads: int, length: int, key_width: int, value_width: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    keys = handle.new_empty(batch, heads, length, key_width, dtype=dtype)
    return keys, keys.new_empty(batch, heads, length, value_width)


class Pages:
    """A `KVCache` and what has become of it, shared by a layer and the states that it handed out.

    Args:
        store: Its items are equally long.
        dtype: The type in which the model has the states.
        lasting: Other code gets copies, and the pages stay. Otherwise they give way to its tensors.
    """

    is_latent = False
    """Whether latent attention has read them, for which the keys and values are two parts of one row."""

    def __init__(self, store: KVCache, dtype: torch.dtype, lasting: bool = False) -> None:
        form, lengths = store._pages.form(), store.lengths
        self.store, self.dtype, self.lasting = store, dtype, lasting
        self.batch, self.heads, self.length = len(lengths), form["kv_heads"], max(lengths, default=0)
        self.widths: tuple[int, int] = (form["head_dim"], form["value_dim"])
        self._era = _Era()
        self._watched: list[tuple[Tensor, int]] = []
        """The version counters of copies that stand for the pages in a model, and their first values."""
        self.unpacked: tuple[Tensor, Tensor] | None = None
        self.latest: _Moment | None = None
        """That of the states that stand for just what the pages hold, if there are any."""
        self.causal_length = 0
        self._handle = None if lasting else _handle_of(store)

    @classmethod
    def shaped_for(cls, keys: Tensor, values: Tensor, storage: Mapping[str, Any] | None = None) -> "Pages":
        """Empty pages: of the states' own type, or lasting ones with these options of `KVCache`."""
        batch, heads, _, width = keys.shape
        store = KVCache(batch, heads, width, value_dim=values.shape[3], **storage or {"dtype": keys.dtype})
        return cls(store, keys.dtype, storage is not None)

    def append(self, keys: Tensor, values: Tensor) -> None:
        self.store.append(keys, values)
        self.length += keys.shape[2]
        self.latest = None

    def step(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor] | None:
        """`append` and `states`, with the checks made natively. Does nothing unless the step is ordinary."""
        if is_dynamo_compiling() or self.unpacked or keys.dtype is not self.dtype or torch.is_grad_enabled():
            return None
        if self._watched:
            self.check_unwritten()
        added = self.store._pages.append_step(keys, values)
        if added is None:
            return None
        self.length += added
        return self.states()

    def states(self) -> tuple[Tensor, Tensor]:
        """Stand-ins for the keys and values that are held now."""
        batch, heads, length, dtype = self.batch, self.heads, self.length, self.dtype
        key_width, value_width = self.widths
        keys = _wrapper(PagedKeys, (batch, heads, length, key_width), dtype=dtype, device=CPU)
        values = _wrapper(PagedValues, (batch, heads, length, value_width), dtype=dtype, device=CPU)
        self.latest = moment = (length, self._era)
        keys.origin = values.origin = (self, moment, [])
        return keys, values

    def note_reader(self, causal: bool) -> None:
        """Catches cross-attention that has appended to a decoder's own keys, as transformers lets it."""
        if causal:
            self.causal_length = self.length
        elif 0 < self.causal_length < self.length:
            raise ValueError(
                "self-attention and cross-attention have both appended to one cache; "
                "an encoder-decoder model needs EncoderDecoderCache(Cache(), Cache())"
            )

    def crop(self, length: int) -> None:
        self._end_era()
        self.store.crop([length] * self.batch)
        self.length = length

    def select(self, indices: Tensor) -> None:
        rows = torch.arange(self.batch)[indices].tolist()
        self._end_era()
        self.store.reorder(rows)
        self.batch = len(rows)

    def _end_era(self) -> None:
        ended, self._era, self.latest = weakref.ref(self._era), _Era(), None
        if (era := ended()) is not None:
            era.store = copy.copy(self.store)

    def last(self, count: int) -> "Pages":
        """These pages if they hold no more than `count` tokens, and else a copy of the last `count`."""
        if self.length <= count:
            return self
        description, arrays = taken_apart(self.store)
        for name in "kv":
            by_item = arrays[name].reshape(self.heads, self.batch, self.length, arrays[name].shape[2])
            arrays[name] = by_item.swapaxes(0, 1)[:, :, self.length - count :]
        arrays["lengths"] = arrays["lengths"].clip(max=count)
        pages = Pages(put_together(description, arrays.__getitem__), self.dtype, self.lasting)
        pages._watched = self._watched
        return pages

    def read(self) -> tuple[Tensor, Tensor]:
        """Copies of the real values, in the model's type."""
        read = outside_graph(self.store.read) if is_dynamo_compiling() else self.store.read
        states: tuple[Tensor, Tensor] = read(self.dtype)
        return states

    def read_watched(self) -> tuple[Tensor, Tensor]:
        """As `read`, for code that may write to the copies, as `check_unwritten` then tells."""
        if is_dynamo_compiling():
            return self.read()
        # An inference tensor has no version counter.
        with torch.inference_mode(False):
            states = self.read()
            for tensor in states:
                # This shares the counter, and lets the memory go.
                witness = tensor.detach()
                witness.data = tensor.new_empty(0)
                self._watched.append((witness, witness._version))
        return states

    def check_unwritten(self) -> None:
        if any(witness._version != version for witness, version in self._watched):
            raise ValueError(
                "the keys or values that update returned were changed in place, but a cache with a dtype "
                "returns copies; call reset(), and write to cache.layers[i].keys and .values instead"
            )
        self._watched.clear()

    def unpack(self) -> tuple[Tensor, Tensor]:
        """Gives up the pages for ordinary tensors."""
        if self.unpacked is None:
            if torch.compiler.is_compiling():
                sizes = (self.batch, self.heads, self.length, *self.widths)
                self.unpacked = _read_pages(self._handle, *sizes, self.dtype)
            else:
                self.unpacked = self.read()
            self.latest = None
            del self.store
        return self.unpacked

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_era", "_watched", "latest")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _era=_Era(), _watched=[], latest=None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pages":
        twin = object.__new__(Pages)
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        if twin.unpacked is None and not twin.lasting:
            twin._handle = _handle_of(twin.store)
        return twin


class PagedStates(Deferred):
    """One layer's keys or values on their way from the cache to the attention function."""

    which: ClassVar[int]
    origin: tuple[Pages, _Moment, list[Tensor]]
    """Shared by the keys and the values. The list has their copies, if they had to be copied."""

    def dense(self) -> Tensor:
        pages, moment, copies = self.origin
        length, era = moment
        if not copies and era.store is not None:
            copies += era.store.read(self.dtype)
        elif not copies and pages.lasting:
            copies += pages.read_watched() if moment is pages.latest else pages.read()
        return (copies or pages.unpack())[self.which][:, :, :length]

    def as_latent(self) -> Tensor:
        self.origin[0].is_latent = True
        return self.dense()


class PagedKeys(PagedStates):
    which = KEYS


class PagedValues(PagedStates):
    which = VALUES


def pages_behind(key: Tensor, value: Tensor) -> Pages | None:
    """The pages whose present contents are exactly `key` and `value`, if there are any."""
    if type(key) is PagedKeys and type(value) is PagedValues:
        pages, moment, copies = origin = key.origin
        if origin is value.origin and moment is pages.latest and not copies:
            return pages
    return None
