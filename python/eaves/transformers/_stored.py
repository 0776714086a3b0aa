"""Layers that store keys and values in a type that the user chose, and so never leave their pages.

Pickles name these classes by this module, and hold their attributes.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from eaves._core.arrays import storage_name
from eaves._core.cache import SMALL_FORMATS, KVCache
from eaves.transformers._cropping import cropped_copy, length_after_crop
from eaves.transformers._deferred import is_traced, outside_graph
from eaves.transformers._pages import KEYS, VALUES, Pages

# Where rotation helps; docs/precision.md has the measurements.
_KEYS_ROTATED = SMALL_FORMATS
_VALUES_ROTATED = ("fp8-e4m3fn", "q4_0")


def storage_for(
    dtype: object, flags: dict[str, bool | None], scales: dict[str, float | None]
) -> dict[str, Any] | None:
    """The options of `KVCache` that a cache's arguments stand for. `center_k` may be left to the layers."""
    for name, flag in flags.items():
        if not isinstance(flag, bool | None):
            raise TypeError(f"{name} must be a bool or None, got {type(flag).__name__}")
    if dtype is None:
        for name, value in (flags | scales).items():
            if value is not None and value is not False:
                raise ValueError(f"{name} needs a dtype to store in")
        return None
    name = storage_name(dtype)
    defaults = {"rotate_k": name in _KEYS_ROTATED, "rotate_v": name in _VALUES_ROTATED, "center_k": None}
    options: dict[str, Any] = {"dtype": name, **scales}
    options |= {option: defaults[option] if flag is None else flag for option, flag in flags.items()}
    checked = KVCache(0, 1, 32, **options)._pages.form()
    return options | {option: checked[option] and checked[option][0] for option in scales}


def _is_same(a: Tensor, b: Tensor) -> bool:
    """By their bits, so that a NaN is no change."""
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[b.dtype.itemsize]
    return a.dtype is b.dtype and torch.equal(a.detach().view(bits), b.view(bits))


class StoredLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """Keeps one layer's states in lasting pages. All code but eaves' attention gets copies."""

    _lent: tuple[Tensor, Tensor] | None = None
    """The copies that `keys` and `values` give until the layer next changes. Writes to them are stored."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._pages: Pages | None = None
        self._assigned: dict[int, Tensor | None] = {}
        """Keys or values that are to replace the stored ones. They are set one at a time."""
        self.is_initialized = False

    @classmethod
    def of(cls, stock: Any, options: dict[str, Any]) -> "StoredLayer":
        """Takes over the states of one of transformers' layers."""
        layer = cls(options)
        layer._take(stock)
        return layer

    def _take(self, stock: Any) -> None:
        self.keys, self.values = stock.keys, stock.values
        self.pages()

    def storage(self) -> str:
        if self.pages() is None:
            return "empty"
        rotated = [name for name in ("keys", "values") if self._options[f"rotate_{name[0]}"]]
        return f"{self._options['dtype']} pages" + (f", with rotated {' and '.join(rotated)}" * bool(rotated))

    @property
    def nbytes(self) -> int:
        pages = self.pages()
        return 0 if pages is None else pages.store.nbytes

    def pages(self) -> Pages | None:
        """The pages, once they hold any states that were assigned or written to."""
        if self._pages is not None:
            self._pages.check_unwritten()
        if self._assigned or self._is_written():
            keys, values = self.keys, self.values
            self._pages = None if keys is None or values is None else self._appended(None, keys, values)
            self._lent, self._assigned = None if self._assigned else self._lent, {}
        return self._pages

    def _is_written(self) -> bool:
        """Compares the contents, as a write through NumPy or `data` leaves no other trace."""
        if self._lent is None or self._pages is None:
            return False
        return not all(map(_is_same, self._lent, self._pages.read()))

    def take_back(self) -> Pages | None:
        """The same, for a change after which the copies no longer stand for the layer."""
        pages, self._lent = self.pages(), None
        return pages

    def _empty_pages(self, keys: Tensor, values: Tensor) -> Pages:
        options = self._options
        if options.get("center_k") is None and options["dtype"] in ("bf16", "f16"):
            options = options | {"center_k": keys.dtype.itemsize > 2}
        pages, old = Pages.shaped_for(keys, values, options), self._pages
        # With their old centres, the keys that are stored again round to the same numbers.
        is_alike = old and (old.batch, old.heads, old.widths) == (pages.batch, pages.heads, pages.widths)
        if old and is_alike and pages.store._pages.form()["center_k"]:
            pages.store._pages.set_centers(old.store._pages.centers())
        return pages

    def _appended(self, pages: Pages | None, keys: Tensor, values: Tensor) -> Pages:
        if torch.is_grad_enabled() and (keys.requires_grad or values.requires_grad):
            raise ValueError(
                f"the keys require a gradient, but a cache with dtype={self._options['dtype']!r} has none; "
                "use torch.no_grad() or torch.inference_mode()"
            )
        if keys.dim() != 4 or values.dim() != 4:
            shapes = f"{list(keys.shape)} and {list(values.shape)}"
            raise ValueError(f"keys and values must be [batch, heads, tokens, width], got {shapes}")
        pages = pages or self._empty_pages(keys, values)
        pages.append(keys, values)
        pages.dtype = keys.dtype
        self.lazy_initialization(keys, values)
        return pages

    def _states(self, which: int) -> Tensor | None:
        if which in self._assigned:
            return self._assigned[which]
        if self._pages is None:
            return None
        if is_traced():
            return self._pages.read()[which]
        if self._lent is None:
            with torch.inference_mode(False):
                self._lent = self._pages.read()
        return self._lent[which]

    @property
    def keys(self) -> Tensor | None:
        return self._states(KEYS)

    @keys.setter
    def keys(self, states: Tensor | None) -> None:
        self._assigned[KEYS] = states

    @property
    def values(self) -> Tensor | None:
        return self._states(VALUES)

    @values.setter
    def values(self, states: Tensor | None) -> None:
        self._assigned[VALUES] = states

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        pages = self._pages
        is_settled = not self._assigned and self._lent is None
        if pages is not None and is_settled and (states := pages.step(key_states, value_states)):
            return states
        return self._update_outside_graph(key_states, value_states)

    def _update_outside_graph(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        update = outside_graph(self._update) if is_traced() else self._update
        states: tuple[Tensor, Tensor] = update(keys, values, is_traced())
        return states

    def _update(self, keys: Tensor, values: Tensor, traced: bool) -> tuple[Tensor, Tensor]:
        if traced and (type(keys) is not Tensor or torch._C._is_tracing()):
            raise ValueError("a cache with a dtype cannot be exported or traced: it is not made of tensors")
        self._pages = self._appended(self.take_back(), keys, values)
        shown = self._shown(self._pages, keys.shape[2])
        # Pages have no derivative for the queries, and f64 cannot be mixed with another type.
        mixed = (keys.dtype is torch.float64) != (self._options["dtype"] == "f64")
        return shown.read_watched() if traced or mixed or torch.is_grad_enabled() else shown.states()

    def _shown(self, pages: Pages, added: int) -> Pages:
        """What attention is to see of pages that have just grown."""
        return pages

    def get_seq_length(self) -> int:
        keys = self._assigned.get(KEYS) if self._assigned else None
        if keys is not None:
            return keys.shape[-2]
        return 0 if self._pages is None or KEYS in self._assigned else self._pages.length

    def reset(self) -> None:
        self._pages, self._lent, self._assigned, self.is_initialized = None, None, {}, False

    def check_crop(self, tokens_to_remove: int) -> None:
        """Raises what `crop` would, and changes nothing."""
        self.pages()

    def crop(self, tokens_to_remove: int) -> None:
        length = self.get_seq_length()
        kept = length_after_crop(length, int(tokens_to_remove))
        if kept != length and (pages := self.take_back()):
            pages.crop(kept)

    def batch_select_indices(self, indices: Tensor) -> None:
        if pages := self.take_back():
            pages.select(indices)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if pages := self.take_back():
            pages.select(torch.arange(pages.batch).repeat_interleave(repeats))

    def __getstate__(self) -> dict[str, Any]:
        self.pages()
        return {**vars(self), "_lent": None}


class StoredWindowLayer(StoredLayer, DynamicSlidingWindowLayer):  # type: ignore[no-untyped-call]
    """Holds and shows the same tokens as transformers' sliding layer, and copies them as often."""

    record_past = False  # Older releases do not have it.

    def __init__(self, options: dict[str, Any], sliding_window: int) -> None:
        super().__init__(options)
        DynamicSlidingWindowLayer.__init__(self, sliding_window)
        self.reset()  # It has assigned None to the states.

    @classmethod
    def of(cls, stock: Any, options: dict[str, Any]) -> "StoredWindowLayer":
        layer = cls(options, stock.sliding_window)
        layer.cumulative_length = stock.cumulative_length
        layer._take(stock)
        return layer

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._update_outside_graph(key_states, value_states)

    def _shown(self, pages: Pages, added: int) -> Pages:
        self.cumulative_length += added
        if not self.record_past:
            self._pages = pages.last(self.sliding_window - 1)
        return pages.last(self.sliding_window - 1 + added)

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def reset(self) -> None:
        super().reset()
        self.cumulative_length = 0

    def _cropped_indices(self, pages: Pages, tokens_to_remove: int) -> Any:
        """Has transformers crop the tokens' indices, since its rules differ between releases."""
        stock: Any = DynamicSlidingWindowLayer(self.sliding_window)
        stock.keys = stock.values = torch.arange(pages.length).view(1, 1, -1, 1)
        stock.is_initialized, stock.record_past = True, self.record_past
        stock.cumulative_length = self.cumulative_length
        return cropped_copy(stock, tokens_to_remove)

    def check_crop(self, tokens_to_remove: int) -> None:
        if pages := self.pages():
            self._cropped_indices(pages, tokens_to_remove)

    def crop(self, tokens_to_remove: int) -> None:
        if (pages := self.take_back()) is None:
            return
        stock = self._cropped_indices(pages, tokens_to_remove)
        kept = stock.keys.flatten().tolist()
        pages.crop(kept[-1] + 1 if kept else 0)
        self._pages, self.cumulative_length = pages.last(len(kept)), stock.cumulative_length
