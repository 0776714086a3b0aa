"""A transformers cache that appends in place."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from eaves import KVCache
from eaves.transformers._deferred import Deferred, is_traced

_PAGED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_KEYS, _VALUES = 0, 1


class Cache(DynamicCache):
    """A `DynamicCache` that does not copy its contents for each new token.

    Args:
        config: The model's configuration. Needed for models with recurrent or other special layers; with
            it, sliding-window layers are transformers' own, which forget what has left the window.
        offloading: Must be False. Some models pass it when they rebuild a cache.
    """

    def __init__(self, config: PreTrainedConfig | None = None, *, offloading: bool = False) -> None:
        if offloading:
            raise ValueError("offloading must be False: an eaves cache is in CPU memory already")
        if config is not None and not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config must be a model's configuration or None, got {type(config).__name__}")
        super().__init__(config=config)
        self.layers = [InPlaceLayer() if type(layer) is DynamicLayer else layer for layer in self.layers]
        if self.layer_class_to_replicate is not None:
            self.layer_class_to_replicate = InPlaceLayer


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
        """Leaves the pages for ordinary tensors, for good: who needs them once needs them at every step."""
        if self.unpacked is None:
            self.unpacked = self.store.read()
            del self.store
        return self.unpacked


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
    paired = value.pages is pages and (key.which, value.which) == (_KEYS, _VALUES)
    current = key.moment == value.moment == (pages.length, pages.rearrangements)
    return pages if paired and current and pages.unpacked is None else None


class _Growing:
    """An ordinary tensor of states, as the start of a buffer with room for more."""

    def __init__(self, states: Tensor | None = None) -> None:
        self.states = states
        self._buffer: Tensor | None = None

    def check(self, new: Tensor, name: str) -> None:
        if self.states is not None and _row_shape(self.states) != _row_shape(new):
            raise ValueError(
                f"new {name} must match the cached {tuple(self.states.shape)} in all but length, "
                f"got {tuple(new.shape)}"
            )

    def append(self, new: Tensor) -> Tensor:
        old = self.states
        if old is None:
            self.states = new.clone()
        elif _is_recorded() or old.dtype != new.dtype:
            self.states, self._buffer = torch.cat([old, new], dim=-2), None
        else:
            start, end = old.shape[-2], old.shape[-2] + new.shape[-2]
            if self._buffer is None or self._buffer.shape[-2] < end:
                # An inference tensor could not be written to outside inference mode.
                with torch.inference_mode(False):
                    self._buffer = new.new_empty(*new.shape[:-2], end + end // 2, new.shape[-1])
                self._buffer[..., :start, :] = old
            self._buffer[..., start:end, :] = new
            self.states = self._buffer[..., :end, :]
        return self.states

    def drop_last(self, count: int) -> None:
        if self.states is not None:
            self.states = self.states[..., :-count, :]


def _row_shape(states: Tensor) -> tuple[int, ...]:
    return (*states.shape[:-2], states.shape[-1])


def _is_recorded() -> bool:
    """Whether autograd or a tracer is watching. Neither can follow a write into pages or spare room."""
    return is_traced() or torch.is_grad_enabled()


def _fit_for_pages(keys: Tensor, values: Tensor) -> bool:
    return (
        not _is_recorded()
        and keys.dtype is values.dtype
        and keys.dtype in _PAGED_DTYPES
        and keys.is_cpu
        and keys.dim() == 4
        and keys.shape[:3] == values.shape[:3]
        and not torch.is_autocast_enabled("cpu")
    )


class InPlaceLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """Keeps one layer's states in pages while only eaves reads them, and in growing tensors otherwise."""

    def __init__(self, **kwargs: Any) -> None:
        self._pages: Pages | None = None
        self._tensors = [_Growing(), _Growing()]
        super().__init__()  # type: ignore[no-untyped-call]

    def _unpaged(self) -> list[_Growing]:
        if self._pages is not None:
            self._tensors = [_Growing(states) for states in self._pages.unpack()]
            self._pages = None
        return self._tensors

    def _live_pages(self) -> Pages | None:
        return self._pages if self._pages is not None and self._pages.unpacked is None else None

    @property
    def keys(self) -> Tensor | None:
        return self._unpaged()[_KEYS].states

    @keys.setter
    def keys(self, states: Tensor | None) -> None:
        self._unpaged()[_KEYS] = _Growing(states)

    @property
    def values(self) -> Tensor | None:
        return self._unpaged()[_VALUES].states

    @values.setter
    def values(self, states: Tensor | None) -> None:
        self._unpaged()[_VALUES] = _Growing(states)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.device, self.is_initialized = key_states.device, True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if _fit_for_pages(key_states, value_states):
            if self._pages is None and self._tensors[_KEYS].states is None:
                self._pages = Pages(key_states, value_states)
            pages = self._live_pages()
            if pages is not None and pages.dtype is key_states.dtype:
                pages.store.append(key_states, value_states)
                pages.length += key_states.shape[2]
                return PagedStates.of(pages, _KEYS), PagedStates.of(pages, _VALUES)
        keys, values = self._unpaged()
        keys.check(key_states, "keys")
        values.check(value_states, "values")
        return keys.append(key_states), values.append(value_states)

    def get_seq_length(self) -> int:
        if self._pages is not None:
            return self._pages.length
        keys = self._tensors[_KEYS].states
        return 0 if keys is None else keys.shape[-2]

    def reset(self) -> None:
        self._pages = None
        super().reset()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove >= 0:
            super().crop(tokens_to_remove)
        elif (pages := self._live_pages()) is not None:
            length = max(pages.length + int(tokens_to_remove), 0)
            pages.store.crop([length] * pages.batch)
            pages.length = length
            pages.rearrangements += 1
        else:
            for tensor in self._unpaged():
                tensor.drop_last(-tokens_to_remove)

    def batch_select_indices(self, indices: Tensor) -> None:
        if (pages := self._live_pages()) is None:
            super().batch_select_indices(indices)
            return
        rows = torch.arange(pages.batch)[indices].tolist()
        pages.store.reorder(rows)
        pages.batch = len(rows)
        pages.rearrangements += 1

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if (pages := self._live_pages()) is None:
            super().batch_repeat_interleave(repeats)
        else:
            self.batch_select_indices(torch.arange(pages.batch).repeat_interleave(repeats))

    def __deepcopy__(self, memo: dict[int, Any]) -> "InPlaceLayer":
        """Shares the pages until either side writes to them."""
        twin = InPlaceLayer()
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds ordinary tensors without spare room, and the original keeps its pages."""
        if (pages := self._live_pages()) is not None:
            states = list(pages.store.read())
        else:
            states = [None if part is None else part.clone() for part in (self.keys, self.values)]
        return {**vars(self), "_pages": None, "_tensors": [_Growing(part) for part in states]}
