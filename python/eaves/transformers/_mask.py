"""The function registered with `AttentionMaskInterface`, and the mask that it returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from eaves.transformers._deferred import Deferred, is_traced
from eaves.transformers._documents import Documents, in_chunks
from eaves.transformers._models import needs_bool_masks, takes_bool_masks, warn_if_unreached
from eaves.transformers._pattern import Pattern, pattern_of


class StructuredMask(Deferred):
    """Options of `eaves.attention` to the attention function; eager attention's mask to all other code.

    The additive form is the one that every model understands: some add the mask to scores of their own,
    where a bool mask would be silently wrong.
    """

    options: dict[str, Any]
    extent: tuple[int, int]
    documents: Tensor | None = None
    """`[B, L]`: attention also stays within these, and within each `chunk_size` tokens of them."""
    chunk_size: int | None = None
    hides_nothing = False
    """Known to show every key, so that a decoding step need look no further."""
    _additive: Tensor | None = None

    def fits(self, queries: int, keys: int) -> bool:
        """Whether the structure says what the mask says, for a call of this size."""
        if self._additive is not None and self._additive._version != 0:
            return False
        if self.extent == (queries, keys):
            return True
        # Layers differ in length once a cache or a prompt has been pruned. "sdpa" has no mask in these cases.
        plain = not self.options or (self.options.keys() == {"causal"} and queries <= keys)
        return plain and self.documents is None

    def detach(self) -> Tensor:
        """Keeps the structure through reentrant checkpointing, whose second pass must equal the first."""
        return self

    def dense(self) -> Tensor:
        if self._additive is None:
            self.hides_nothing = False  # It may now be written to.
            # An inference tensor has no version counter, by which `fits` notices writes.
            with torch.inference_mode(False):
                shown, hidden = torch.tensor([0, torch.finfo(self.dtype).min], dtype=self.dtype)
                self._additive = torch.where(self._visible().expand(self.shape), shown, hidden)
        return self._additive

    def _visible(self) -> Tensor:
        queries, keys = self.extent
        first = self.options.get("q_offset", keys - queries)
        back, ahead = self.options.get("window", (None, None))
        visible = torch.ones(queries, keys, dtype=torch.bool)
        if self.options.get("causal"):
            visible.tril_(first)
        if ahead is not None:
            visible.tril_(first + ahead)
        if back is not None:
            visible.triu_(first - back)
        if self.documents is not None:
            numbers = (
                self.documents if self.chunk_size is None else in_chunks(self.documents, self.chunk_size)
            )
            visible = visible & Documents.of_tokens(numbers).mask()
        return visible & self.options["mask"] if "mask" in self.options else visible


class _Request(NamedTuple):
    """The leading arguments of transformers' mask builders."""

    batch: int
    queries: int
    keys: int
    q_offset: Any
    kv_offset: Any
    mask_function: Callable[..., Any]
    padding: Tensor | None


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor | None:
    """Describes a model's mask by its structure, where it provably has one."""
    # `generate` makes a static cache's masks outside the step, which may be compiled: structure that changes
    # with each token would recompile it. transformers marks such steps in these two ways.
    static_step = isinstance(q_offset, Tensor) or (
        q_length == 1
        and not (kwargs.get("allow_is_causal_skip", True) or kwargs.get("allow_is_bidirectional_skip"))
    )
    request = _Request(batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask)
    config_class: Any = type(kwargs.get("config"))
    on_cpu = str(kwargs.get("device", "cpu")) == "cpu"
    if is_traced() or static_step or not on_cpu or needs_bool_masks(config_class):
        mask = _dense_mask(request, config_class, kwargs)
    else:
        warn_if_unreached(config_class)
        mask = _structured_mask(request, kwargs)
    if mask is not None and attention_mask is None:
        # Only here may `position_ids` mark documents. A caller's own mask, or padding, can repeat positions.
        mask.is_unpadded = True  # type: ignore[attr-defined]
    return mask


def _visible(request: _Request, kwargs: dict[str, Any]) -> Tensor | None:
    # Without a mask, causality would rest on `module.is_causal`, which not every architecture sets.
    return masking_utils.sdpa_mask(*request, **{**kwargs, "allow_is_causal_skip": False})


def _dense_mask(request: _Request, config_class: type, kwargs: dict[str, Any]) -> Tensor | None:
    if not takes_bool_masks(config_class):
        visible = _visible(request, kwargs)
        return None if visible is None else _additive(visible, kwargs.get("dtype", torch.float32))
    plain = request.padding is None and request.mask_function is masking_utils.causal_mask_function
    if plain and request.queries == 1 and kwargs.get("allow_is_causal_skip"):
        return None  # A lone query sees every key, however many each layer has.
    return _visible(request, kwargs)


def _structured_mask(request: _Request, kwargs: dict[str, Any]) -> StructuredMask | None:
    batch, queries, keys, q_offset, kv_offset, mask_function, padding = request
    first_query, first_key = int(q_offset), int(kv_offset)
    pattern = pattern_of(mask_function) if padding is None or padding.dim() == 2 else None
    mask = StructuredMask.shaped((batch, 1, queries, keys), kwargs.get("dtype", torch.float32))
    mask.extent = (queries, keys)

    if pattern is not None:
        mask.options = _band_options(pattern, first_query - first_key, queries, keys)
        mask.options |= _padding_options(padding, first_key, keys)
        chunked = pattern.chunk is not None and max(first_query + queries, first_key + keys) > pattern.chunk
        if not chunked and pattern.documents is None:
            mask.hides_nothing = not mask.options
            return None if not mask.options and kwargs.get("allow_is_bidirectional_skip") else mask
        documents = pattern.documents
        if documents is None:
            documents = torch.zeros(batch, queries, dtype=torch.long)
        if first_query == first_key == 0 and documents.shape == (batch, queries) == (batch, keys):
            mask.documents, mask.chunk_size = documents.clone(), pattern.chunk
            return mask

    visible = _visible(request, kwargs)
    mask.options = {"mask": visible}
    return None if visible is None else mask


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Hides by -inf, which eaves skips. A row with nothing to see stays finite for a model's own softmax."""
    lowest = torch.full((), torch.finfo(dtype).min, dtype=dtype, device=visible.device)
    return torch.where(visible, 0, torch.where(visible.any(-1, keepdim=True), -torch.inf, lowest))


def _band_options(pattern: Pattern, first_query: int, queries: int, keys: int) -> dict[str, Any]:
    """Leaves out each limit that hides nothing, so that a decoding step passes no options at all."""
    back, ahead = pattern.back, pattern.ahead
    if back is not None and first_query + queries - 1 - back <= 0:
        back = None
    if ahead is not None and first_query + ahead >= keys - 1:
        ahead = None
    options: dict[str, Any] = {}
    if ahead == 0:
        options["causal"], ahead = True, None
    if (back, ahead) != (None, None):
        options["window"] = (back, ahead)
    if options and first_query != keys - queries:
        options["q_offset"] = first_query
    return options


def _padding_options(padding: Tensor | None, first_key: int, keys: int) -> dict[str, Any]:
    if padding is None:
        return {}
    shown: Any = masking_utils.prepare_padding_mask(padding, keys, first_key)
    if shown.shape[1] != keys:
        shown = shown[:, first_key : first_key + keys]
    return {} if shown.all() else {"mask": shown.to(torch.bool, copy=True)[:, None, None]}
