"""A transformers cache that appends in place.

Pickles name `Cache`, `InPlaceLayer` and `_Growing` by this module, and hold their attributes. So these stay
here, and a new attribute needs a default on its class.
"""

import copy
import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from eaves._core.cache_file import VERSION, VERSIONS, AnyPath
from eaves.transformers import _identity as identity
from eaves.transformers._cropping import length_after_crop
from eaves.transformers._deferred import is_traced
from eaves.transformers._guarded import GuardedCache
from eaves.transformers._pages import KEYS, VALUES, Pages
from eaves.transformers._progress import Progress
from eaves.transformers._stored import StoredLayer, StoredWindowLayer, storage_for

PAGED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PARTIAL = "its model keeps recurrent states in its own modules"
_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
_READ = "code other than eaves' attention has used the keys or values"


class Cache(GuardedCache):
    """A `DynamicCache` that does not copy its contents for each new token.

    Args:
        ddp_cache_data: Each layer's `(keys, values)` to start from, in any form that `DynamicCache` takes.
            The configuration may stand here instead.
        config: The model's configuration. Needed for models with recurrent or other special layers; with
            it, sliding-window layers are transformers' own, which forget what has left the window.
        offloading: Must be False. Some models pass it when they rebuild a cache.
        offload_only_non_sliding: Has no effect without offloading.
        dtype: The type to store keys and values in: a torch dtype, fp8 included, or `"q8_0"` or `"q4_0"`.
            By default it is the model's.
        rotate_k: With `dtype`, whether keys are stored after a Hadamard rotation. By default they are in the
            formats where that was measured to help.
        rotate_v: The same for values.
        center_k: With `dtype`, whether keys that share a large offset are stored relative to their mean. By
            default they are in any type of 16 bits or fewer that is narrower than the model's.
        k_scale: With `dtype`, a number that keys are stored divided by, to fit fp8's range.
        v_scale: The same for values.
    """

    _storage: dict[str, Any] | None = None
    """The options of each layer's `KVCache`, if a `dtype` was given."""
    _identity: identity.Identity | None = None
    _has_met_model = False
    _source: str | None = None
    """The file that it was loaded from, until a model has been compared with that file's."""
    _is_partial = False
    """Whether its model keeps states of the sequence in its own modules."""
    _lending: tuple[StoredLayer, ...] = ()
    """The layers that had lent no copies when the running pass began."""

    def __init__(
        self,
        ddp_cache_data: Iterable[tuple[Tensor | None, ...]] | PreTrainedConfig | None = None,
        config: PreTrainedConfig | None = None,
        offloading: bool = False,
        offload_only_non_sliding: bool = False,
        *,
        dtype: object = None,
        rotate_k: bool | None = None,
        rotate_v: bool | None = None,
        center_k: bool | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
    ) -> None:
        if offloading:
            raise ValueError("offloading must be False: an eaves cache is in CPU memory already")
        data: Any = ddp_cache_data
        if isinstance(data, (PreTrainedConfig, str, Mapping)) or not isinstance(data, (Iterable, type(None))):
            if config is not None:
                raise TypeError(f"ddp_cache_data must hold (keys, values) pairs, got {type(data).__name__}")
            data, config = None, data
        if config is not None and not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config must be a model's configuration or None, got {type(config).__name__}")
        flags = {"rotate_k": rotate_k, "rotate_v": rotate_v, "center_k": center_k}
        self._storage = storage_for(dtype, flags, {"k_scale": k_scale, "v_scale": v_scale})
        self._progress = Progress()
        self._identity = None if config is None else identity.of_config(config)
        super().__init__(data, config=config)
        self.layers = [self._in_place_of(layer) for layer in self.layers]
        if self.layer_class_to_replicate is not None:
            stored: Any = self._storage and functools.partial(StoredLayer, self._storage)
            self.layer_class_to_replicate = stored or InPlaceLayer

    def _in_place_of(self, stock: Any) -> Any:
        if self._storage is None:
            return InPlaceLayer.of(stock) if type(stock) is DynamicLayer else stock
        if type(stock) is DynamicSlidingWindowLayer:
            return StoredWindowLayer.of(stock, self._storage)
        return StoredLayer.of(stock, self._storage) if type(stock) is DynamicLayer else stock

    def _begin_pass(self, model: PreTrainedModel) -> None:
        """Called before the outermost forward pass of a model that runs on eaves."""
        self._meet(model)
        self._progress.begin(self)
        self._progress.is_unseen = self._is_partial
        if self._storage:
            self._lending = tuple(x for x in self.layers if isinstance(x, StoredLayer) and x._lent is None)

    def _begin_compiled_pass(self, model: PreTrainedModel) -> None:
        """A graph cannot give the cache other layers, as `_meet` does."""
        config, is_bare = model.config, self.layer_class_to_replicate is not None
        if is_bare and not self._has_met_model and getattr(config, "sliding_window", None):
            slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
            if slides and not config.is_encoder_decoder and not _masks_windows(type(model)):
                raise ValueError(
                    f"a compiled {type(model).__name__} needs Cache(model.config) for its window"
                )

    def _end_pass(self) -> None:
        """Called once that pass has returned normally."""
        # Cross-attention reads its layers at every step, and their copies would otherwise stay.
        for layer in self._lending:
            if layer._lent is not None:
                layer.take_back()
        self._lending = ()
        self._progress.end()

    def _meet(self, model: PreTrainedModel) -> None:
        """Learns which model the states are of, or checks it against a file's."""
        if self._has_met_model:
            return
        known, given = self._identity, identity.of_model(model)
        if self._source and known and (difference := identity.difference(known, given)):
            raise ValueError(f"{self._source} was not saved from this model: {difference}")
        if self.layer_class_to_replicate is not None and not any(self.is_sliding) and _evicts_by_cache(model):
            configured: list[Any] = Cache(model.config, **self._storage or {}).layers
            for layer, (keys, values, _) in zip(configured, self, strict=False):
                if keys is not None:
                    layer.update(keys, values)
            self.layers, self.layer_class_to_replicate = configured, None
        self._is_partial = _keeps_states(model)
        self._identity, self._source, self._has_met_model = given, None, True

    @property
    def nbytes(self) -> int:
        """The memory that the layers' states take, with spare room. A shared page counts for each holder."""
        return sum(
            layer.nbytes if isinstance(layer, _OURS) else _bytes_in(vars(layer)) for layer in self.layers
        )

    def save(self, path: AnyPath) -> None:
        """Writes a safetensors file, with the stored bits. If that fails, `path` is left as it was."""
        from eaves.transformers import _saving

        _saving.save(self, path)

    @classmethod
    def load(cls, path: AnyPath, config: PreTrainedConfig | None = None) -> "Cache":
        """The cache that `save` wrote. Another model's is refused: here by `config`, and when it is used."""
        from eaves.transformers import _saving

        return _saving.load(cls, path, config)

    def report(self) -> str:
        """Where the layers keep their keys and values, and why any are not in pages: a line for each way."""
        groups: dict[str, list[str]] = {}
        for index, layer in enumerate(self.layers):
            ours = isinstance(layer, _OURS)
            storage = layer.storage() if ours else f"transformers' {type(layer).__name__}"
            groups.setdefault(storage, []).append(str(index))
        lines = [f"layers {', '.join(indices)}: {storage}" for storage, indices in groups.items()]
        return "\n".join(lines) or "no layers yet"

    def crop(self, *args: int, **kwargs: int) -> None:
        """As in `DynamicCache`, but of all layers or none. It may take back a pass that was interrupted."""
        (argument,) = *args, *kwargs.values()  # Its name differs between releases.
        if self._is_partial and argument:
            raise ValueError(f"this cache cannot be cropped: {PARTIAL}")
        self._crop(argument)
        if self._is_empty():
            self._source, self._has_met_model = None, False

    def reset(self) -> None:
        self._progress.is_torn = True
        # Older releases of transformers only zero a sliding layer's states, which then outnumber its tokens.
        for layer in self.layers:
            if type(layer) is DynamicSlidingWindowLayer:
                layer.keys, layer.values, layer.is_initialized = None, None, False
        super().reset()  # type: ignore[no-untyped-call]
        self._source, self._has_met_model = None, False
        self._progress.end()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_version": VERSION, "_lending": ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("_version", 1)) not in VERSIONS:
            raise ValueError(f"this Cache was pickled in format version {version}; upgrade eaves to open it")
        vars(self).update({"_progress": Progress(), **state})


def _keeps_states(model: object) -> bool:
    """RecurrentGemma does, in its recurrent layers."""
    return hasattr(model, "_setup_cache")


def _evicts_by_cache(model: PreTrainedModel) -> bool:
    """Whether a model has windows but no mask for them, and so relies on its cache to forget.

    One that keeps states itself leaves layers empty, and makes its mask for one of those.
    """
    text = model.config.get_text_config(decoder=True)
    if not (getattr(text, "sliding_window", None) or getattr(text, "attention_chunk_size", None)):
        return False
    is_masked = not _keeps_states(model) and _masks_windows(type(model.get_decoder()))  # type: ignore[no-untyped-call]
    return not is_masked and not model.config.is_encoder_decoder and any(DynamicCache(config=text).is_sliding)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _masks_windows(kind: type) -> bool:
    modules = [vars(sys.modules[base.__module__]) for base in kind.__mro__]
    return not _keeps_states(kind) and any(name in names for names in modules for name in _WINDOW_MASKS)


def _bytes_in(value: object) -> int:
    """Of the tensors in one of transformers' layers. Those with no axes are its counters."""
    if isinstance(value, Tensor):
        return value.untyped_storage().nbytes() if value.dim() else 0
    parts = list(value.values()) if isinstance(value, dict) else value
    return sum(map(_bytes_in, parts)) if isinstance(parts, (list, tuple)) else 0


def _asking_for_config(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(cache: Cache, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(cache, *args, **kwargs)
        except (IndexError, ValueError) as error:
            if cache.layer_class_to_replicate is None:
                raise
            raise ValueError(
                "this model has recurrent, convolutional or other special layers, "
                "so its cache needs the configuration: use Cache(model.config)"
            ) from error

    return call


# The methods that serve special layers differ between releases of transformers.
for _name in dir(DynamicCache):
    if any(word in _name for word in ("_state", "_compress", "_indexer", "is_recording")):
        setattr(Cache, _name, _asking_for_config(getattr(GuardedCache, _name)))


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

    def has_room(self, more: int) -> bool:
        if self._buffer is None or self.states is None:
            return False
        return self.states.shape[-2] + more <= self._buffer.shape[-2]

    def append(self, new: Tensor) -> Tensor:
        old = self.states
        if old is None:
            self.states = new.clone()
        elif _is_recorded() or old.dtype != new.dtype:
            self.states, self._buffer = torch.cat([old, new], dim=-2), None
        else:
            start, end = old.shape[-2], old.shape[-2] + new.shape[-2]
            if self._buffer is None or not self.has_room(new.shape[-2]):
                self._buffer = _with_room([old], new.shape[-2])
            self._buffer[..., start:end, :] = new
            self.states = self._buffer[..., :end, :]
        return self.states

    def drop_last(self, count: int) -> None:
        if self.states is not None:
            self.states = self.states[..., :-count, :]

    def leave_buffer(self) -> None:
        """Has the next append move the states, so that those which were handed out stay as they are."""
        self._buffer = None


def _with_room(parts: list[Tensor], more: int) -> Tensor:
    """A buffer that starts with these side by side, and has room for more rows and then some."""
    *leading, length, _ = parts[0].shape
    widths = [part.shape[-1] for part in parts]
    # An inference tensor could not be written to outside inference mode.
    with torch.inference_mode(False):
        buffer = parts[0].new_empty(*leading, (length + more) * 3 // 2, sum(widths))
    for part, to in zip(parts, buffer[..., :length, :].split_with_sizes(widths, -1), strict=True):
        to.copy_(part)
    return buffer


def _make_room_side_by_side(keys: _Growing, values: _Growing, more: int) -> None:
    if keys.states is not None and values.states is not None and not keys.has_room(more):
        buffer, width = _with_room([keys.states, values.states], more), keys.states.shape[-1]
        keys._buffer, values._buffer = buffer[..., :width], buffer[..., width:]


def _row_shape(states: Tensor) -> tuple[int, ...]:
    return (*states.shape[:-2], states.shape[-1])


def _is_recorded() -> bool:
    """Whether autograd or a tracer is watching. Neither can follow a write into pages or spare room."""
    return is_traced() or torch.is_grad_enabled()


def _obstacle_to_pages(keys: Tensor, values: Tensor) -> str | None:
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


class InPlaceLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """Keeps one layer's states in pages while only eaves reads them, and in growing tensors otherwise."""

    _why_unpaged = "it has had no step since it was filled or loaded"
    _is_exposed = False
    """Other code has had the states, and so the layer stays in tensors: it would need them at every step."""
    _is_latent = False
    """That code is our latent attention, which reads the keys and values as the two parts of one row."""

    def __init__(self, **kwargs: Any) -> None:
        self._pages: Pages | None = None
        self._tensors = [_Growing(), _Growing()]
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def of(cls, stock: DynamicLayer) -> "InPlaceLayer":
        """Takes over the states of one of transformers' layers."""
        layer = cls()
        if stock.keys is not None and stock.values is not None:
            layer.lazy_initialization(stock.keys, stock.values)
            layer._tensors = [_Growing(stock.keys), _Growing(stock.values)]
        return layer

    def storage(self) -> str:
        if self._is_latent or (self._pages is not None and self._pages.is_latent):
            return "one tensor, which latent attention reads in place"
        if self._pages is not None:
            return "pages" if self._pages.unpacked is None else f"tensors, since {_READ}"
        if self._tensors[KEYS].states is None:
            return "empty"
        return f"tensors, since {_READ if self._is_exposed else self._why_unpaged}"

    @property
    def nbytes(self) -> int:
        if self._pages is None:
            held = [tensor.states for tensor in self._tensors if tensor.states is not None]
            return _bytes_in({states.untyped_storage().data_ptr(): states for states in held})
        return _bytes_in(self._pages.unpacked) if self._pages.unpacked else self._pages.store.nbytes

    def _unpaged(self) -> list[_Growing]:
        if self._pages is not None:
            self._is_exposed, self._is_latent = self._pages.unpacked is not None, self._pages.is_latent
            self._tensors = [_Growing(states) for states in self._pages.unpack()]
            self._pages = None
        return self._tensors

    def _exposed(self) -> list[_Growing]:
        tensors = self._unpaged()
        if tensors[KEYS].states is not None or tensors[VALUES].states is not None:
            self._is_exposed = True
        for tensor in tensors:
            tensor.leave_buffer()
        return tensors

    def _live_pages(self) -> Pages | None:
        return self._pages if self._pages is not None and self._pages.unpacked is None else None

    @property
    def keys(self) -> Tensor | None:
        return self._exposed()[KEYS].states

    @keys.setter
    def keys(self, states: Tensor | None) -> None:
        self._unpaged()[KEYS] = _Growing(states)
        self._exposed()

    @property
    def values(self) -> Tensor | None:
        return self._exposed()[VALUES].states

    @values.setter
    def values(self, states: Tensor | None) -> None:
        self._unpaged()[VALUES] = _Growing(states)
        self._exposed()

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self._pages is not None and (states := self._pages.step(key_states, value_states)):
            return states
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        obstacle = _obstacle_to_pages(key_states, value_states)
        if obstacle is None:
            if self._pages is None:
                self._enter_pages(key_states, value_states)
            pages = self._live_pages()
            if pages is not None and pages.dtype is key_states.dtype:
                pages.append(key_states, value_states)
                return pages.states()

        keys, values = self._unpaged()
        keys.check(key_states, "keys")
        values.check(value_states, "values")
        self._why_unpaged = obstacle or "the dtype of the keys has changed"
        if self._is_latent and obstacle is None:
            _make_room_side_by_side(keys, values, key_states.shape[-2])
        elif keys.states is not None and not is_traced():
            warnings.warn(f"an eaves cache is not in its pages, but in slower {self.storage()}", stacklevel=1)
        return keys.append(key_states), values.append(value_states)

    def _enter_pages(self, new_keys: Tensor, new_values: Tensor) -> None:
        """Moves the tensors into pages, if they are ours alone and of the new states' kind."""
        keys, values = (tensor.states for tensor in self._tensors)
        if keys is None or values is None:
            self._pages = Pages.shaped_for(new_keys, new_values)
        elif not self._is_exposed and keys.dtype is new_keys.dtype and not _obstacle_to_pages(keys, values):
            pages = Pages.shaped_for(keys, values)
            pages.append(keys, values)
            self._pages, self._tensors = pages, [_Growing(), _Growing()]

    def get_seq_length(self) -> int:
        if self._pages is not None:
            return self._pages.length
        keys = self._tensors[KEYS].states
        return 0 if keys is None else keys.shape[-2]

    def reset(self) -> None:
        self._pages, self._tensors = None, [_Growing(), _Growing()]
        self.is_initialized = self._is_exposed = self._is_latent = False

    def check_crop(self, tokens_to_remove: int) -> None:
        """A full layer can follow any crop."""

    def crop(self, tokens_to_remove: int) -> None:
        length = self.get_seq_length()
        kept = length_after_crop(length, int(tokens_to_remove))
        if kept == length:
            return
        if (pages := self._live_pages()) is not None:
            pages.crop(kept)
        else:
            for tensor in self._unpaged():
                tensor.drop_last(length - kept)
                if not self._is_latent:  # That keeps nothing from one step to the next.
                    tensor.leave_buffer()

    def batch_select_indices(self, indices: Tensor) -> None:
        if (pages := self._live_pages()) is not None:
            pages.select(indices)
        else:
            self._replace_tensors(lambda states: states[indices, ...])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if (pages := self._live_pages()) is not None:
            self.batch_select_indices(torch.arange(pages.batch).repeat_interleave(repeats))
        else:
            self._replace_tensors(lambda states: states.repeat_interleave(repeats, dim=0))

    def _replace_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        self._tensors = _changed(self._unpaged(), change)

    def __deepcopy__(self, memo: dict[int, Any]) -> "InPlaceLayer":
        """Shares the pages until either side writes to them."""
        twin = InPlaceLayer()
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds ordinary tensors without spare room, and the original keeps its pages."""
        if (pages := self._live_pages()) is not None:
            tensors = [_Growing(states) for states in pages.read()]
        else:
            tensors = _changed(self._unpaged(), Tensor.clone)
        kept = {
            name: value
            for name, value in vars(self).items()
            if name not in ("_why_unpaged", "_is_exposed", "_is_latent")
        }
        return {**kept, "_pages": None, "_tensors": tensors}


_OURS = (InPlaceLayer, StoredLayer)


def _changed(tensors: list[_Growing], change: Callable[[Tensor], Tensor]) -> list[_Growing]:
    return [_Growing(None if tensor.states is None else change(tensor.states)) for tensor in tensors]
