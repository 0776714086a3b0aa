"""The hook around each forward pass of a model that has chosen eaves."""

import functools
from contextvars import ContextVar
from typing import Any

from transformers import EncoderDecoderCache, PreTrainedModel

from eaves.transformers._cache import Cache
from eaves.transformers._deferred import is_traced
from eaves.transformers._models import is_chosen

_in_pass: ContextVar[tuple[Cache, ...]] = ContextVar("in_pass", default=())
"""The caches that the models around the running one were given."""


def attach(kind: type[PreTrainedModel]) -> None:
    """Wraps the class, not a model, so that copies and pickles of a model hold nothing of it."""
    stock: Any = kind.forward
    if getattr(stock, "_eaves_hook", None) is stock:
        return

    @functools.wraps(stock)
    def forward(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if is_traced() or not is_chosen(self.config):
            return stock(self, *args, **kwargs)
        outer = _in_pass.get()
        caches = tuple(cache for cache in _our_caches(*args, *kwargs.values()) if cache not in outer)
        if not caches:
            return stock(self, *args, **kwargs)
        for cache in caches:
            cache._begin_pass(self)
        token = _in_pass.set(outer + caches)
        try:
            result = stock(self, *args, **kwargs)
        finally:
            _in_pass.reset(token)
        for cache in caches:
            cache._end_pass()
        return result

    forward._eaves_hook = forward  # type: ignore[attr-defined]
    kind.forward = forward


def _our_caches(*values: object) -> list[Cache]:
    found = []
    for value in values:
        if isinstance(value, Cache):
            found.append(value)
        elif isinstance(value, EncoderDecoderCache):
            found += _our_caches(value.self_attention_cache, value.cross_attention_cache)
    return found
