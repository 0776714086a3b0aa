"""One layer's keys and values in pages, and the tensors that stand for them in a model."""

import copy
import weakref
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from eaves._core.cache import KVCache, put_together, taken_apart
from eaves._torch.versions import make_wrapper_subclass
from eaves.transformers._caches.formats import Format
from eaves.transformers._caches.tensors import KEYS, VALUES, Reader, Tensors
from eaves.transformers._deferred import CPU, Deferred, is_traced, outside_graph

PAGED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _Snapshot:
    """Receives a copy of the pages before a crop or a reordering, if any stand-in still refers to it."""

    store: KVCache | None = None


_Version: TypeAlias = tuple[int, _Snapshot]
"""The length that stand-ins have, and their snapshot. Each decoding step makes one, so it is a bare tuple."""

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


def obstacle_to_pages(keys: Tensor, values: Tensor) -> str | None:
    """Why a layer without a format cannot put these states in pages."""
    if is_traced():
        return "the step is compiled or traced"
    if torch.is_grad_enabled():
        return "gradients are enabled"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is enabled"
    if keys.dtype is not values.dtype or keys.dtype not in PAGED_DTYPES:
        return "keys and values are not both f32, bf16 or f16"
    if not (keys.is_cpu and keys.dim() == 4 and keys.shape[:3] == values.shape[:3]):
        return "keys and values are not both [batch, heads, tokens, width] on the CPU"
    return None


class Pages:
    """A `KVCache` and what has become of it, shared by a layer and the stand-ins that it has handed out.

    Args:
        store: Its items are equally long.
        dtype: The type in which the model has the states.
        is_permanent: Other code gets copies, and the pages stay. Otherwise they are unpacked for it.
    """

    def __init__(self, store: KVCache, dtype: torch.dtype, is_permanent: bool = False) -> None:
        form, lengths = store._pages.form(), store.lengths
        self.store, self.dtype, self.is_permanent = store, dtype, is_permanent
        self.batch, self.heads, self.length = len(lengths), form["kv_heads"], max(lengths, default=0)
        self.widths: tuple[int, int] = (form["head_dim"], form["value_dim"])
        self.causal_length = 0
        """The length at which self-attention last read them."""
        self.unpacked: tuple[Tensor, Tensor] | None = None
        """The tensors that have replaced the store. The layer takes them over when it is next used."""
        self.reader: Reader | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Sets what a copy does not take from its original."""
        self.latest: _Version | None = None
        """The version of the stand-ins for exactly what the pages hold, if there are any."""
        self._snapshot = _Snapshot()
        self._watched: list[tuple[Tensor, int]] = []
        """The version counters of copies that stand for the pages in a model, and their first values."""
        self._handle = None if self.is_permanent or self.unpacked else _handle_of(self.store)

    @classmethod
    def shaped_for(cls, keys: Tensor, values: Tensor, format: Format | None = None) -> "Pages":
        """Empty pages of the states' own type, or permanent ones in this format."""
        batch, heads, _, width = keys.shape
        store = KVCache(batch, heads, width, value_dim=values.shape[3], **format or {"dtype": keys.dtype})
        return cls(store, keys.dtype, is_permanent=format is not None)

    @property
    def nbytes(self) -> int:
        return self.store.nbytes

    def append(self, keys: Tensor, values: Tensor) -> None:
        self.store.append(keys, values)
        self.length += keys.shape[2]
        self.latest = None

    def step(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor] | None:
        """`append` and `stand_ins`, with the checks made natively. Does nothing if the step is unusual."""
        if is_dynamo_compiling() or self.unpacked or keys.dtype is not self.dtype or torch.is_grad_enabled():
            return None
        if self._watched:
            self.check_unwritten()
        added = self.store._pages.append_step(keys, values)
        if added is None:
            return None
        self.length += added
        return self.stand_ins()

    def stand_ins(self) -> tuple[Tensor, Tensor]:
        """Tensors without elements, which stand for the keys and values that are held now."""
        batch, heads, length, dtype = self.batch, self.heads, self.length, self.dtype
        key_width, value_width = self.widths
        keys = make_wrapper_subclass(PagedKeys, (batch, heads, length, key_width), dtype=dtype, device=CPU)
        values = make_wrapper_subclass(
            PagedValues, (batch, heads, length, value_width), dtype=dtype, device=CPU
        )
        self.latest = version = (length, self._snapshot)
        keys.origin = values.origin = (self, version, [])
        return keys, values

    def note_attention(self, causal: bool) -> None:
        """Catches cross-attention that has appended to a decoder's own keys, as transformers lets it."""
        if causal:
            self.causal_length = self.length
        elif 0 < self.causal_length < self.length:
            raise ValueError(
                "self-attention and cross-attention have both appended to one cache; "
                "an encoder-decoder model needs EncoderDecoderCache(Cache(), Cache())"
            )

    def crop(self, length: int) -> None:
        self._take_snapshot()
        self.store.crop([length] * self.batch)
        self.length = length

    def select(self, indices: Tensor) -> None:
        rows = torch.arange(self.batch)[indices].tolist()
        self._take_snapshot()
        self.store.reorder(rows)
        self.batch = len(rows)

    def _take_snapshot(self) -> None:
        """Lets go of the snapshot first, so that it survives only if a stand-in holds it."""
        held, self._snapshot, self.latest = weakref.ref(self._snapshot), _Snapshot(), None
        if (snapshot := held()) is not None:
            snapshot.store = copy.copy(self.store)

    def last(self, count: int) -> "Pages":
        """These pages if they hold no more than `count` tokens, and else a copy of the last `count`."""
        if self.length <= count:
            return self
        description, arrays = taken_apart(self.store)
        for name in "kv":
            by_item = arrays[name].reshape(self.heads, self.batch, self.length, arrays[name].shape[2])
            arrays[name] = by_item.swapaxes(0, 1)[:, :, self.length - count :]
        arrays["lengths"] = arrays["lengths"].clip(max=count)
        pages = Pages(put_together(description, arrays.__getitem__), self.dtype, self.is_permanent)
        pages._watched = self._watched
        return pages

    def read(self) -> tuple[Tensor, Tensor]:
        """Copies of the real values, in the model's type."""
        read = outside_graph(self.store.read) if is_dynamo_compiling() else self.store.read
        states: tuple[Tensor, Tensor] = read(self.dtype)
        return states

    def read_watched(self) -> tuple[Tensor, Tensor]:
        """As `read`, for code that may write to the copies. `check_unwritten` then tells if it has."""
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

    def unpack(self, reader: Reader | None = None) -> tuple[Tensor, Tensor]:
        """Gives up the pages for ordinary tensors."""
        if self.unpacked is None:
            if torch.compiler.is_compiling():
                sizes = (self.batch, self.heads, self.length, *self.widths)
                self.unpacked = _read_pages(self._handle, *sizes, self.dtype)
            else:
                self.unpacked = self.read()
            self.latest = None
            del self.store
        if reader is not None and self.reader != "latent attention":
            self.reader = reader
        return self.unpacked

    def __getstate__(self) -> dict[str, Any]:
        self.check_unwritten()
        own = ("latest", "_snapshot", "_watched", "_handle")
        return {name: value for name, value in vars(self).items() if name not in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()


def stored_in(
    format: Format, keys: Tensor, values: Tensor, after: Pages | None = None, replacing: Pages | None = None
) -> Pages:
    """Appends states to the permanent pages that they come `after`, or to new ones."""
    if torch.is_grad_enabled() and (keys.requires_grad or values.requires_grad):
        raise ValueError(
            f"the keys require a gradient, but a cache with dtype={format['dtype']!r} has none; "
            "use torch.no_grad() or torch.inference_mode()"
        )
    if keys.dim() != 4 or values.dim() != 4:
        shapes = f"{list(keys.shape)} and {list(values.shape)}"
        raise ValueError(f"keys and values must be [batch, heads, tokens, width], got {shapes}")
    pages = after or _empty_pages(format, keys, values, replacing)
    pages.append(keys, values)
    pages.dtype = keys.dtype
    return pages


def _empty_pages(format: Format, keys: Tensor, values: Tensor, old: Pages | None) -> Pages:
    if format["center_k"] is None and format["dtype"] in ("bf16", "f16"):
        format = format | {"center_k": keys.dtype.itemsize > 2}
    pages = Pages.shaped_for(keys, values, format)
    # With their old centres, the keys that are stored again round to the same numbers.
    is_alike = old and (old.batch, old.heads, old.widths) == (pages.batch, pages.heads, pages.widths)
    if old and is_alike and pages.store._pages.form()["center_k"]:
        pages.store._pages.set_centers(old.store._pages.centers())
    return pages


class Copies(Tensors):
    """The storage of a layer with a format while other code has its states, and may change them."""

    def __init__(self, format: Format, pages: Pages | None) -> None:
        super().__init__()
        if pages is not None:
            with torch.inference_mode(False):  # Other code may write to them in any mode.
                self.states = [*pages.read()]
        self._format, self._pages = format, pages
        self.is_assigned = False

    def assign(self, which: int, states: Tensor | None) -> None:
        self.states[which], self.is_assigned = states, True

    def narrowed(self, pages: Pages, rows: slice) -> "Copies":
        """Views of these rows, which are all that `pages` now hold."""
        narrow = Copies(self._format, None)
        narrow.states, narrow._pages = [x if x is None else x[..., rows, :] for x in self.states], pages
        return narrow

    def stored(self) -> Pages | None:
        """Pages that hold what the tensors hold now, or None if either tensor is missing."""
        (keys, values), pages = self.states, self._pages
        if pages is not None:
            pages.check_unwritten()
        if keys is None or values is None:
            return None
        # A write through NumPy or `data` leaves no trace but the contents.
        if pages is None or self.is_assigned or not all(map(_has_same_bits, (keys, values), pages.read())):
            self._pages = stored_in(self._format, keys, values, replacing=pages)
        return self._pages


def _has_same_bits(a: Tensor, b: Tensor) -> bool:
    """Unlike `torch.equal`, this does not take a NaN for a change."""
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[b.dtype.itemsize]
    return a.dtype is b.dtype and torch.equal(a.detach().view(bits), b.view(bits))


class PagedStates(Deferred):
    """One layer's keys or values on their way from the cache to the attention function."""

    which: ClassVar[int]
    origin: tuple[Pages, _Version, list[Tensor]]
    """The keys and the values share this. The list has their copies, if they had to be copied."""

    def dense(self, reader: Reader = "other code") -> Tensor:
        pages, version, copies = self.origin
        length, snapshot = version
        if not copies and snapshot.store is not None:
            copies += snapshot.store.read(self.dtype)
        elif not copies and pages.is_permanent:
            copies += pages.read_watched() if version is pages.latest else pages.read()
        return (copies or pages.unpack(reader))[self.which][:, :, :length]


class PagedKeys(PagedStates):
    which = KEYS


class PagedValues(PagedStates):
    which = VALUES


def pages_behind(key: Tensor, value: Tensor) -> Pages | None:
    """The pages whose present contents are exactly `key` and `value`, if there are any."""
    if type(key) is PagedKeys and type(value) is PagedValues:
        pages, version, copies = origin = key.origin
        if origin is value.origin and version is pages.latest and not copies:
            return pages
    return None
