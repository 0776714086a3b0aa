"""Every change that eaves makes to transformers, and its undoing. docs/transformers.md lists them too."""

import functools
import gc
import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import transformers
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig, PreTrainedModel

from eaves.transformers import _versions
from eaves.transformers._attention import batching
from eaves.transformers._attention.function import attention_forward
from eaves.transformers._attention.mask import make_mask
from eaves.transformers._caches import packed
from eaves.transformers._layers import latent, linear
from eaves.transformers._models import configured_modules, is_chosen
from eaves.transformers._passes import watching_passes

_ABSENT = object()


class _Patch(NamedTuple):
    owner: Any
    """A class, a module or a dictionary."""
    name: str
    wrap: Callable[[Any], Any]
    """Makes the replacement from what is there."""


def _patches_of_library() -> Iterator[_Patch]:
    """Those that `register` applies."""
    from transformers.generation.continuous_batching import ContinuousBatchingManager
    from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

    yield _Patch(transformers.AttentionInterface._global_mapping, "eaves", lambda _: attention_forward)
    yield _Patch(transformers.AttentionMaskInterface._global_mapping, "eaves", lambda _: make_mask)
    for name in ("post_init", "set_attn_implementation", "__setstate__"):
        yield _Patch(PreTrainedModel, name, _then_attaching)
    yield _Patch(PreTrainedConfig, "_attn_implementation", _watching_choice)
    yield _Patch(transformers.Cache, "reset", packed.forgetting_documents)
    yield _Patch(WhisperGenerationMixin, "generate", _restoring_choice)
    if _versions.restricts_batching(ContinuousBatchingManager):
        yield _Patch(ContinuousBatchingManager, "switch_to_cb_friendly_attn", batching.allowing_eaves)


def _patches_of_model(kind: type) -> Iterator[_Patch]:
    """Those of a model's class, once one of its models has chosen eaves."""
    yield _Patch(kind, "forward", watching_passes)


def _patches_of_layer(layer: nn.Module) -> Iterator[_Patch]:
    """Those that a layer of such a model needs."""
    kind: Any = type(layer)
    if linear.is_linear(layer):
        yield _Patch(kind, "forward", linear.serving_layer)
        module = sys.modules[inspect.unwrap(kind.forward).__module__]
        for name in linear.FUNCTIONS.keys() & vars(module).keys():
            yield _Patch(module, name, functools.partial(linear.serving_function, name))
        for norm in filter(linear.is_gated_norm, layer.children()):
            yield _Patch(type(norm), "forward", linear.serving_norm)
    elif latent.is_latent(kind) and latent.is_known(kind):
        yield _Patch(kind, "expand_kv", latent.deferring_expansion)


class _Applied(NamedTuple):
    patch: _Patch
    original: object
    """`_ABSENT` if the owner had no such entry, or inherited it."""
    replacement: object


_applied: list[_Applied] = []
_refusals: list[RemovableHandle] = []


def register() -> None:
    """Enables `attn_implementation="eaves"`. Calling it again does no harm."""
    was_registered = bool(_applied)
    _apply(_patches_of_library())
    if not was_registered:
        while _refusals:
            _refusals.pop().remove()
        for model in _models_on_eaves():
            _attach(model)


def unregister() -> None:
    """Restores all that eaves has changed in transformers.

    A model that has still chosen eaves then raises an error, until it chooses again or `register` is called.
    """
    if not _applied:
        return
    while _applied:
        (owner, name, _), original, replacement = _applied.pop()
        # If other code has since wrapped ours, that must stay. Ours then only passes calls on.
        if _own_entry(owner, name) is replacement:
            _set_entry(owner, name, original)
    # transformers makes no mask for a name that it does not know, so a model that computes attention itself
    # would see future tokens. The children have the hook too, since a direct call of `forward` skips it.
    for model in _models_on_eaves():
        refuse = functools.partial(_refuse_if_chosen, model.config)
        _refusals.extend(module.register_forward_pre_hook(refuse) for module in (model, *model.children()))


def is_ours(value: object) -> bool:
    """Whether it is a replacement that is in place."""
    return any(value is each.replacement for each in _applied)


def _apply(patches: Iterable[_Patch]) -> None:
    for patch in patches:
        owner, name, wrap = patch
        original = _own_entry(owner, name)
        stock = getattr(owner, name, None) if original is _ABSENT else original
        if not is_ours(stock):
            _applied.append(_Applied(patch, original, wrap(stock)))
            _set_entry(owner, name, _applied[-1].replacement)


def _own_entry(owner: Any, name: str) -> object:
    return (owner if isinstance(owner, dict) else vars(owner)).get(name, _ABSENT)


def _set_entry(owner: Any, name: str, value: object) -> None:
    write, delete = (operator.setitem, operator.delitem) if isinstance(owner, dict) else (setattr, delattr)
    if value is _ABSENT:
        delete(owner, name)
    else:
        write(owner, name, value)


def _attach(model: PreTrainedModel) -> None:
    """Patches classes and not objects, so that copies and pickles of a model hold none of our code."""
    for _, module, config in configured_modules(model):
        if isinstance(module, PreTrainedModel) and (is_chosen(config) or is_chosen(model.config)):
            _apply(_patches_of_model(type(module)))
        elif is_chosen(config):
            _apply(_patches_of_layer(module))
            if linear.is_linear(module):
                linear.remember_config(module, config)


def _subclasses(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _models_on_eaves() -> list[PreTrainedModel]:
    """Asks the garbage collector, since a model may have been unpickled while nothing was watching."""
    kinds = {id(kind) for kind in _subclasses(PreTrainedModel)}
    models = (each for each in gc.get_objects() if id(type(each)) in kinds)
    return [model for model in models if is_chosen(vars(model).get("config"))]


def _refuse_if_chosen(config: PreTrainedConfig, *_: object) -> None:
    if is_chosen(config) and not _applied:
        raise RuntimeError(
            'this model still has attn_implementation="eaves" after eaves.transformers.unregister(); '
            "choose another implementation, or call register() again"
        )


def _then_attaching(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a method after which a model may have chosen eaves."""

    @functools.wraps(stock)
    def method(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        result = stock(model, *args, **kwargs)
        if _applied:
            _attach(model)
        return result

    return method


def _watching_choice(stock: Any) -> Any:
    """Wraps a configuration's property. A choice that is written there names no model, only its classes."""

    def choose(config: PreTrainedConfig, value: object) -> None:
        stock.fset(config, value)
        if is_chosen(config) and _applied:
            for kind in _subclasses(PreTrainedModel):
                if kind.config_class is type(config) and "forward" in vars(kind):
                    _apply(_patches_of_model(kind))

    return stock.setter(choose)


def _restoring_choice(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps Whisper's `generate`, which sets eager attention for word timestamps and leaves it so."""

    @functools.wraps(stock)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        was_chosen = is_chosen(self.config)
        try:
            return stock(self, *args, **kwargs)
        finally:
            if was_chosen:
                self.config._attn_implementation = "eaves"

    return generate
