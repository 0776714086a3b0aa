"""What a cache must remember of the documents in it.

That is plain data in its attribute `_eaves_packed`, which copies, pickles and files carry: either the
`starts` and `labels` of its documents, the same in every row, or why it is `closed` to further steps.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
import transformers
from torch import Tensor

from eaves.transformers._deferred import is_traced
from eaves.transformers._documents import Packing, require

Starts: TypeAlias = dict[int, int | None]
"""The first token of each document in a cache, with the document's `seq_idx` where that is known."""

_COMPILED = "a compiled pass put them there"
_REFUSAL = (
    "eaves cannot go on from a cache that holds packed documents, because {}; reset it or use a new one"
)


def forgetting_documents(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wraps transformers' `Cache.reset`. The length cannot tell of a reset: a closed cache may be empty."""

    @functools.wraps(stock)
    def reset(self: Any) -> None:
        stock(self)
        forget(self)

    return reset


def forget(cache: Any) -> None:
    if is_marked(cache):
        cache._eaves_packed = cache._eaves_compiled = None


def cache_among(values: Iterable[object]) -> Any:
    """The cache of a model's own tokens, among its arguments or its results."""
    for value in values:
        if isinstance(value, transformers.Cache):
            return getattr(value, "self_attention_cache", value)
    return None


def length_of(cache: Any, traced: bool) -> Any:
    if cache is None:
        return 0
    if traced:
        return cache.get_seq_length() + 0  # A static cache gives its own counter, which the pass changes.
    # A first layer that holds no keys may count nothing.
    counting = (each for each in (cache, *getattr(cache, "layers", ())) if hasattr(each, "get_seq_length"))
    return next((length for each in counting if (length := int(each.get_seq_length()))), 0)


def is_marked(cache: object) -> bool:
    return getattr(cache, "_eaves_packed", None) is not None or _compiled_flag(cache) is not None


def _compiled_flag(cache: object) -> Tensor | None:
    """Whether a compiled pass has left packed documents, which its graph can only say in a tensor."""
    return getattr(cache, "_eaves_compiled", None)


def record_of(cache: Any) -> Any:
    """What the cache knows, as plain data, or None if it holds one document in each row."""
    if (flag := _compiled_flag(cache)) is not None:
        cache._eaves_compiled = None
        if flag:
            close(cache, _COMPILED)
    return getattr(cache, "_eaves_packed", None)


def restore(cache: Any, record: Any) -> None:
    if record is not None:
        cache._eaves_packed = record


def recall(cache: Any, cached: int | Tensor, traced: bool) -> Starts:
    """The documents among the `cached` tokens. Raises an error if no step may follow them."""
    if traced and (flag := _compiled_flag(cache)) is not None:
        require(~flag, _REFUSAL.format(_COMPILED), traced)
    record = getattr(cache, "_eaves_packed", None) if traced else record_of(cache)
    if record is None:
        return {0: 0}
    if "closed" in record:
        require(torch.tensor(False), _REFUSAL.format(record["closed"]), traced)
        return {0: 0}
    held = dict(zip(record["starts"], record["labels"], strict=True))
    if isinstance(cached, Tensor):
        return held  # A static cache cannot be cropped.
    return {start: label for start, label in held.items() if start < cached} or {0: 0}


def remember(cache: Any, packing: Packing, held: Starts, labels: Tensor | None, traced: bool) -> None:
    """Adds the documents of a pass, with their `[B, L]` labels, to those `held` before it."""
    if is_traced() and not torch.compiler.is_dynamo_compiling():
        message = "an exported model cannot tell its cache of packed documents; use use_cache=False"
        require(~packing.begins.any(), message, traced=True)
        return
    if traced:
        cache._eaves_compiled = packing.begins.any()
        return
    if not (packing.begins == packing.begins[:1]).all():
        close(cache, "its rows are cut in different places, and may since have been reordered")
        return
    cached, held = int(packing.cached), dict(held)
    for index in packing.begins[0].nonzero()[:, 0].tolist():
        held[cached + index] = len(held)
    if labels is not None:
        for start in (start for start in held if start >= cached):
            column = labels[:, start - cached].unique().tolist()  # type: ignore[no-untyped-call]
            held[start] = column[0] if len(column) == 1 else None
    cache._eaves_packed = None if held == {0: 0} else {"starts": list(held), "labels": list(held.values())}
    if packing.closed:
        close(cache, packing.closed)


def close(cache: Any, why: str) -> None:
    """Has the cache refuse further steps, for this reason."""
    cache._eaves_packed = {"closed": why}
