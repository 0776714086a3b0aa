"""A cache's layer, which moves its keys and values between pages and tensors.

Without a format, they are in pages until other code needs them, and in tensors from then on. With a format,
other code gets copies, and the next change stores whatever has become of those.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from eaves._torch.versions import is_jit_tracing
from eaves.transformers._caches import formats
from eaves.transformers._caches.cropping import cropped_copy
from eaves.transformers._caches.formats import Format
from eaves.transformers._caches.pages import Copies, Pages, obstacle_to_pages, stored_in
from eaves.transformers._caches.tensors import KEYS, VALUES, Tensors
from eaves.transformers._deferred import CPU, is_traced, outside_graph
from eaves.transformers._versions import is_recording_past, length_after_crop


class Layer(DynamicLayer):  # type: ignore[no-untyped-call]
    """Holds every token. It refuses bad arguments before it changes."""

    def __init__(self, format: Format | None = None, **kwargs: Any) -> None:
        self.format = format
        self.storage: Pages | Tensors = Tensors()
        super().__init__(**kwargs)  # type: ignore[no-untyped-call]
        self.reset()  # The base class has assigned None to the keys and values.

    def hold(self, storage: Pages | Tensors) -> None:
        """Makes these its states."""
        self.storage = storage
        if isinstance(storage, Pages):
            self.dtype, self.device, self.is_initialized = storage.dtype, CPU, True
        elif (keys := storage.states[KEYS]) is not None:
            self.lazy_initialization(keys, keys)

    def contents(self) -> Pages | Tensors:
        """The storage, brought up to date with what other code has done to the states."""
        storage = self.storage
        if isinstance(storage, Copies):
            pages = storage.stored()
            if pages is not None and storage.is_assigned:
                self.hold(pages)
            return pages or Tensors()
        if isinstance(storage, Pages):
            storage.check_unwritten()
            return storage if storage.unpacked is None else self._as_tensors()
        return storage

    def settle(self) -> Pages | Tensors:
        """The same, before a change. Copies that were handed out no longer stand for the layer."""
        self.storage = self.contents()
        return self.storage

    def _as_tensors(self) -> Tensors:
        storage = self.storage
        if self.format is not None and not isinstance(storage, Copies):
            storage = Copies(self.format, storage if isinstance(storage, Pages) else None)
        elif isinstance(storage, Pages):
            storage = Tensors(*storage.unpack(), storage.reader)
        self.storage = storage
        return storage

    def _hand_out(self, which: int) -> Tensor | None:
        if self.format is not None and (is_traced() or type(self.storage) is Tensors):
            return self.storage.read()[which]  # A graph cannot lend copies, and an empty layer has none.
        return self._as_tensors().hand_out(which)

    @property
    def keys(self) -> Tensor | None:
        return self._hand_out(KEYS)

    @keys.setter
    def keys(self, states: Tensor | None) -> None:
        self._as_tensors().assign(KEYS, states)

    @property
    def values(self) -> Tensor | None:
        return self._hand_out(VALUES)

    @values.setter
    def values(self, states: Tensor | None) -> None:
        self._as_tensors().assign(VALUES, states)

    def describe(self) -> str:
        storage = self.contents()
        if isinstance(storage, Tensors):
            return storage.describe()
        return "pages" if self.format is None else formats.describe(self.format)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self.storage.step(key_states, value_states) or self._append(key_states, value_states)

    def _append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.format is None:
            return self._append_as_given(keys, values)
        append = outside_graph(self._append_in_format) if is_traced() else self._append_in_format
        states: tuple[Tensor, Tensor] = append(self.format, keys, values, is_traced())
        return states

    def _append_as_given(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        obstacle = obstacle_to_pages(keys, values)
        if obstacle is None and (pages := self._as_pages(keys, values)):
            pages.append(keys, values)
            return pages.stand_ins()

        tensors = self._as_tensors()
        tensors.check(keys, values)
        tensors.obstacle = obstacle
        is_as_meant = obstacle is None and tensors.reader == "latent attention"
        if not is_traced() and not is_as_meant and tensors.states[KEYS] is not None:
            warnings.warn(
                f"an eaves cache is not in its pages, but in slower {self.describe()}", stacklevel=1
            )
        return tensors.append(keys, values)

    def _as_pages(self, new_keys: Tensor, new_values: Tensor) -> Pages | None:
        """Pages that can take the new states. Tensors move into them if nothing else has needed those."""
        storage = self.contents()
        if isinstance(storage, Pages):
            return storage if storage.dtype is new_keys.dtype else None
        keys, values = storage.states
        if keys is None or values is None:
            pages = Pages.shaped_for(new_keys, new_values)
        elif storage.reader is None and keys.dtype is new_keys.dtype and not obstacle_to_pages(keys, values):
            pages = Pages.shaped_for(keys, values)
            pages.append(keys, values)
        else:
            return None
        self.storage = pages
        return pages

    def _append_in_format(
        self, format: Format, keys: Tensor, values: Tensor, traced: bool
    ) -> tuple[Tensor, Tensor]:
        if traced and (type(keys) is not Tensor or is_jit_tracing()):
            raise ValueError("a cache with a dtype cannot be exported or traced: it is not made of tensors")
        storage = self.settle()
        pages = stored_in(format, keys, values, after=storage if isinstance(storage, Pages) else None)
        self.hold(pages)
        visible = self._visible(pages, keys.shape[2])
        # Pages have no derivative for the queries, and f64 cannot be mixed with another type.
        is_mixed = (keys.dtype is torch.float64) != (format["dtype"] == "f64")
        return (
            visible.read_watched() if traced or is_mixed or torch.is_grad_enabled() else visible.stand_ins()
        )

    def _visible(self, pages: Pages, added: int) -> Pages:
        """What attention is to see of pages that have just grown."""
        return pages

    def get_seq_length(self) -> int:
        return self.storage.length

    def reset(self) -> None:
        self.storage, self.is_initialized = Tensors(), False

    def check_crop(self, tokens_to_remove: int) -> None:
        """Raises what `crop` would, and changes nothing."""
        self.contents()

    def crop(self, tokens_to_remove: int) -> None:
        length = self.get_seq_length()
        if (kept := length_after_crop(length, tokens_to_remove)) != length:
            before = self.storage
            self.settle().crop(kept)
            self._keep_copies(before, slice(kept))

    def _keep_copies(self, before: Pages | Tensors, rows: slice) -> None:
        """After a crop, other code may go on writing to its copies, as to a `DynamicLayer`'s states."""
        if isinstance(before, Copies) and not before.is_assigned and isinstance(self.storage, Pages):
            self.storage = before.narrowed(self.storage, rows)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.settle().select(indices)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.settle().batch).repeat_interleave(repeats))


class WindowLayer(Layer, DynamicSlidingWindowLayer):  # type: ignore[no-untyped-call]
    """Holds and shows the same tokens as transformers' sliding layer, but in a format."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._append(key_states, value_states)

    def _visible(self, pages: Pages, added: int) -> Pages:
        self.cumulative_length += added
        if not is_recording_past(self):
            self.storage = pages.last(self.sliding_window - 1)
        return pages.last(self.sliding_window - 1 + added)

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def reset(self) -> None:
        super().reset()
        self.cumulative_length = 0

    def _cropped_indices(self, pages: Pages, tokens_to_remove: int) -> Any:
        """One of transformers' layers that held the tokens' indices, after its own rules have cropped it."""
        stock: Any = DynamicSlidingWindowLayer(self.sliding_window)
        stock.keys = stock.values = torch.arange(pages.length).view(1, 1, -1, 1)
        stock.is_initialized, stock.record_past = True, is_recording_past(self)
        stock.cumulative_length = self.cumulative_length
        return cropped_copy(stock, tokens_to_remove)

    def check_crop(self, tokens_to_remove: int) -> None:
        if isinstance(pages := self.contents(), Pages):
            self._cropped_indices(pages, tokens_to_remove)

    def crop(self, tokens_to_remove: int) -> None:
        before = self.storage
        if isinstance(pages := self.settle(), Pages):
            stock = self._cropped_indices(pages, tokens_to_remove)
            kept = stock.keys.flatten().tolist()
            end = kept[-1] + 1 if kept else 0
            pages.crop(end)
            self.storage, self.cumulative_length = pages.last(len(kept)), stock.cumulative_length
            self._keep_copies(before, slice(end - len(kept), end))


def new_layer(format: Format | None, window: int | None, seen: int) -> Any:
    """An empty layer. Without a format, a sliding one is transformers' own."""
    if window is None:
        return Layer(format)
    layer = WindowLayer(format, sliding_window=window) if format else DynamicSlidingWindowLayer(window)
    layer.cumulative_length = seen
    return layer


def in_place_of(stock: Any, format: Format | None) -> Any:
    """Our layer with the states of one of transformers', or that one itself if we have none of its kind."""
    if type(stock) is DynamicLayer:
        layer = Layer(format)
    elif type(stock) is DynamicSlidingWindowLayer and format is not None:
        layer = new_layer(format, stock.sliding_window, stock.cumulative_length)
    else:
        return stock
    if stock.keys is not None and stock.values is not None:
        states = stock.keys, stock.values
        layer.hold(Tensors(*states) if format is None else stored_in(format, *states))
    return layer


def to_plain(layer: Layer) -> dict[str, Any]:
    """A layer as a pickle holds it: in a `KVCache` if it has a format, else in tensors with no spare room."""
    storage, store, dtype = layer.contents(), None, None
    states: list[Tensor | None] = [None, None]
    if isinstance(storage, Tensors):
        states = [None if each is None else each.clone() for each in storage.states]
    elif layer.format is None:
        states = [*storage.read()]
    else:
        store, dtype = storage.store, storage.dtype
    return {
        "format": layer.format,
        "window": getattr(layer, "sliding_window", None),
        "seen": layer.get_seq_length(),
        "record_past": is_recording_past(layer),
        "states": states,
        "store": store,
        "model_dtype": dtype,
    }


def from_plain(plain: dict[str, Any]) -> Layer:
    layer = new_layer(plain["format"], plain["window"], plain["seen"])
    if plain["record_past"]:
        layer.record_past = True
    if plain["store"] is None:
        layer.hold(Tensors(*plain["states"]))
    else:
        layer.hold(Pages(plain["store"], plain["model_dtype"], is_permanent=True))
    return layer  # type: ignore[no-any-return]
