"""The hook around each forward pass of a model that has chosen eaves."""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from transformers import EncoderDecoderCache, PreTrainedModel

from eaves.transformers._attention import batching
from eaves.transformers._caches.cache import Cache
from eaves.transformers._deferred import is_traced
from eaves.transformers._documents import running
from eaves.transformers._models import is_chosen
from eaves.transformers._packing.forward import Call, may_be_packed, run_packed

_in_pass: ContextVar[tuple[Cache, ...]] = ContextVar("in_pass", default=())
"""The caches that the models around the running one were given."""


def watching_passes(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a model's `forward`, to keep packed documents apart and to tell our caches of each pass."""
    parameters = list(inspect.signature(stock).parameters.values())[1:]
    names = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
    has_head = "labels" in names or "start_positions" in names
    has_decoder = "decoder_input_ids" in names

    def keeping_apart(model: PreTrainedModel, args: Any, kwargs: dict[str, Any], traced: bool) -> Any:
        arguments = {**dict(zip(names, args)), **kwargs} if args else kwargs  # noqa: B905
        # Continuous batching keeps its requests apart by itself, and a bad call is for Python to refuse.
        is_ours = batching.KEYWORD not in kwargs and len(arguments) == len(args) + len(kwargs)
        if is_ours and may_be_packed(arguments, traced):
            call = Call(model, functools.partial(stock, model), has_head, has_decoder, traced)
            return run_packed(call, arguments)
        return stock(model, *args, **kwargs)

    @functools.wraps(stock)
    def forward(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if not is_chosen(self.config) and running.pending is None:
            return stock(self, *args, **kwargs)
        if is_traced():
            for cache in _our_caches((*args, *kwargs.values())):
                cache._begin_compiled_pass(self)
            return keeping_apart(self, args, kwargs, traced=True)
        outer = _in_pass.get()
        caches = tuple(cache for cache in _our_caches((*args, *kwargs.values())) if cache not in outer)
        if not caches:
            return keeping_apart(self, args, kwargs, traced=False)
        for cache in caches:
            cache._begin_pass(self)
        token = _in_pass.set(outer + caches)
        try:
            result = keeping_apart(self, args, kwargs, traced=False)
        finally:
            _in_pass.reset(token)
        for cache in caches:
            cache._end_pass()
        return result

    return forward


def _our_caches(values: Iterable[object]) -> list[Cache]:
    found = []
    for value in values:
        if isinstance(value, Cache):
            found.append(value)
        elif isinstance(value, EncoderDecoderCache):
            found += _our_caches((value.self_attention_cache, value.cross_attention_cache))
    return found
