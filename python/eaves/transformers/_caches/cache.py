"""A transformers cache that appends in place."""

import copy
import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from eaves._core.cache_file import AnyPath
from eaves.transformers import _models, _versions
from eaves.transformers._caches import compiled_identity, files, identity, migration, packed
from eaves.transformers._caches.formats import Format, format_of
from eaves.transformers._caches.guarded import GuardedCache
from eaves.transformers._caches.layer import Layer, from_plain, in_place_of, to_plain
from eaves.transformers._caches.pages import Copies
from eaves.transformers._caches.progress import Progress

_PICKLE_VERSION = 2
_PICKLED = {
    "format": "_format",
    "model": "_identity",
    "source": "_source",
    "has_met_model": "_has_met_model",
    "is_partial": "_is_partial",
}
"""The entries of a pickle's state that are attributes as they stand, and those attributes."""
_PARTIAL = "its model keeps recurrent states in its own modules"


class Cache(GuardedCache):
    """A `DynamicCache` that does not copy its contents for each new token.

    Args:
        ddp_cache_data: Each layer's `(keys, values)` to start from, in any form that `DynamicCache` takes.
            The configuration may stand here instead.
        config: The model's configuration. Needed for models with recurrent or other special layers; with
            it, sliding-window layers are transformers' own, which forget what has left the window.
        offloading: Must be False. Some models pass it when they rebuild a cache.
        offload_only_non_sliding: Has no effect without offloading.
        dtype: The type to store keys and values in: a torch dtype, fp8 included, or a block format such as
            `"q8_0"`. By default it is the model's.
        rotate_k: With `dtype`, whether keys are stored after a Hadamard rotation. By default they are in the
            formats where that was measured to help.
        rotate_v: The same for values.
        center_k: With `dtype`, whether keys that share a large offset are stored relative to their mean. By
            default they are in any type of 16 bits or fewer that is narrower than the model's.
        k_scale: With `dtype`, a number that keys are stored divided by, to fit fp8's range.
        v_scale: The same for values.
    """

    _format: Format | None
    _identity: identity.Identity | None
    _has_met_model = False
    _source: str | None = None
    """The file or pickle that it came from, until a model has been compared with the one that filled it."""
    _unchecked: str | None = None
    """That model's identity as JSON, which a compiler takes for a constant."""
    _is_partial = False
    """Whether its model keeps states of the sequence in its own modules."""
    _without_copies: tuple[Layer, ...] = ()
    """The layers with a format that had handed out no copies when the running pass began."""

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
        _check_config(config)
        if isinstance(data, Cache):
            data._progress.check(data)
        self._format = format_of(dtype, rotate_k, rotate_v, center_k, k_scale, v_scale)
        self._progress = Progress()
        self._identity = None if config is None else identity.of_config(config)
        super().__init__(data, config=config)
        self._set_layers([in_place_of(layer, self._format) for layer in self.layers], self._grows)
        if isinstance(data, Cache) and (last_write := data._progress.last_write()):
            self._progress.resume(*last_write)
        packed.restore(self, packed.record_of(data))

    @property
    def _grows(self) -> bool:
        """Whether layers are added as the model asks for them, for want of a configuration."""
        return self.layer_class_to_replicate is not None

    def _set_layers(self, layers: list[Any], grows: bool) -> None:
        make: Any = Layer if self._format is None else functools.partial(Layer, self._format)
        self.layers, self.layer_class_to_replicate = layers, make if grows else None

    def _begin_pass(self, model: PreTrainedModel) -> None:
        """Called before the outermost forward pass of a model that runs on eaves."""
        self._meet(model)
        self._progress.begin(self, changes_other_states=self._is_partial)
        if self._format:
            self._without_copies = tuple(
                layer
                for layer in self.layers
                if isinstance(layer, Layer) and type(layer.storage) is not Copies
            )

    def _begin_compiled_pass(self, model: PreTrainedModel) -> None:
        """As `_meet`, but it refuses a model that needs other layers, which a graph cannot replace."""
        if self._unchecked is not None:
            compiled_identity.compare(self._unchecked, model)
            self._source = self._unchecked = None
        config = model.config
        if self._grows and not self._has_met_model and getattr(config, "sliding_window", None):
            slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
            if slides and not config.is_encoder_decoder and not _models.masks_windows(type(model)):
                raise ValueError(
                    f"a compiled {type(model).__name__} needs Cache(model.config) for its window"
                )

    def _end_pass(self) -> None:
        """Called once that pass has returned normally."""
        # Cross-attention reads its layers at every step, and their copies would otherwise stay.
        for layer in self._without_copies:
            if type(layer.storage) is Copies:
                layer.settle()
        self._without_copies = ()
        self._progress.end()

    def _expect(self, source: str | None) -> None:
        """Has the next model compared with the one that filled this file or pickle, if there is one."""
        self._source, self._unchecked = (
            source,
            json.dumps(self._identity) if source and self._identity else None,
        )

    def _meet(self, model: PreTrainedModel) -> None:
        if self._has_met_model:
            return
        known, given = self._identity, identity.of_model(model)
        if self._source and known and (difference := identity.difference(known, given)):
            raise ValueError(f"{self._source} was not saved from this model: {difference}")
        if self._grows and not any(self.is_sliding) and _models.leaves_window_to_cache(model):
            configured = Cache(model.config, **self._format or {}).layers
            for layer, (keys, values, _) in zip(configured, self, strict=False):
                if keys is not None:
                    layer.update(keys, values)
            self._set_layers(configured, grows=False)
        self._is_partial = _models.keeps_states(model)
        self._identity, self._has_met_model = given, True
        self._expect(None)

    @property
    def nbytes(self) -> int:
        """The memory that the layers' states take, with spare room. A shared page counts for each holder."""
        return sum(
            layer.contents().nbytes if isinstance(layer, Layer) else _bytes_in(vars(layer))
            for layer in self.layers
        )

    def report(self) -> str:
        """Where the layers keep their keys and values, and why any are not in pages: a line for each way."""
        groups: dict[str, list[str]] = {}
        for index, layer in enumerate(self.layers):
            storage = (
                layer.describe() if isinstance(layer, Layer) else f"transformers' {type(layer).__name__}"
            )
            groups.setdefault(storage, []).append(str(index))
        lines = [f"layers {', '.join(indices)}: {storage}" for storage, indices in groups.items()]
        return "\n".join(lines) or "no layers yet"

    def crop(self, *args: int, **kwargs: int) -> None:
        """As in `DynamicCache`, but of all layers or none. It may take back a pass that was interrupted."""
        argument = _versions.crop_argument(args, kwargs)
        if self._is_partial and argument:
            raise ValueError(f"this cache cannot be cropped: {_PARTIAL}")
        self._crop(argument)
        if self._is_empty():
            self._has_met_model = False
            self._expect(None)

    def reset(self) -> None:
        self._progress.is_mid_change = True
        for layer in self.layers:
            _versions.drop_window_states(layer)
        super().reset()  # type: ignore[no-untyped-call]
        packed.forget(self)
        self._has_met_model = False
        self._expect(None)
        self._progress.end()

    def save(self, path: AnyPath) -> None:
        """Writes a safetensors file, with the stored bits. If that fails, `path` is left as it was."""
        self._progress.check(self)
        if self._is_partial:
            raise ValueError(f"this cache cannot be saved: {_PARTIAL}")
        contents = files.Contents(
            format=self._format,
            grows=self._grows,
            layers=self.layers,
            model=self._identity,
            progress=self._progress,
            packed=packed.record_of(self),
        )
        files.save(path, contents)

    @classmethod
    def load(cls, path: AnyPath, config: PreTrainedConfig | None = None) -> "Cache":
        """The cache that `save` wrote. Another model's is refused: here by `config`, and when it is used."""
        _check_config(config)
        saved = files.load(path, config)
        if config is not None and not saved.layers:
            return cls(config, **saved.format or {})
        cache = cls(**saved.format or {})
        cache._set_layers(saved.layers, saved.grows)
        cache._identity = saved.model or (None if config is None else identity.of_config(config))
        cache._progress = saved.progress
        cache._expect(os.fsdecode(path))
        packed.restore(cache, saved.packed)
        return cache

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, tensors, `KVCache`s and transformers' own layers. It names none of our private code."""
        attributes = dict(vars(self))
        for name in (
            *_PICKLED.values(),
            "layers",
            "layer_class_to_replicate",
            "_progress",
            "_without_copies",
            "_unchecked",
        ):
            attributes.pop(name, None)
        return {
            "version": _PICKLE_VERSION,
            **{entry: getattr(self, name) for entry, name in _PICKLED.items()},
            "grows": self._grows,
            "layers": [to_plain(layer) if isinstance(layer, Layer) else layer for layer in self.layers],
            "progress": vars(self._progress),
            "attributes": attributes,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "layer_class_to_replicate" in state:
            state = migration.upgraded(state)
        elif state["version"] != _PICKLE_VERSION:
            raise ValueError(
                f"this Cache was pickled in format version {state['version']}; upgrade eaves to open it"
            )
        vars(self).update(state["attributes"], **{name: state[entry] for entry, name in _PICKLED.items()})
        self._progress = Progress()
        vars(self._progress).update(state["progress"])
        layers = [from_plain(layer) if isinstance(layer, dict) else layer for layer in state["layers"]]
        self._set_layers(layers, state["grows"])
        self._expect("this pickle" if self._has_met_model and not self._is_empty() else self._source)
        self._has_met_model = False

    def __copy__(self) -> "Cache":
        """Shares the layers, as a `DynamicCache`'s shallow copy does."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        """Shares the pages until either side writes to them."""
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def _check_config(config: object) -> None:
    if config is not None and not isinstance(config, PreTrainedConfig):
        raise TypeError(f"config must be a model's configuration or None, got {type(config).__name__}")


def _bytes_in(value: object) -> int:
    """The memory of the tensors in one of transformers' layers. Those with no axes are only its counters."""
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
            if not cache._grows:
                raise
            raise ValueError(
                "this model has recurrent, convolutional or other special layers, "
                "so its cache needs the configuration: use Cache(model.config)"
            ) from error

    return call


for _name in _versions.SPECIAL_METHODS:
    setattr(Cache, _name, _asking_for_config(getattr(GuardedCache, _name)))
