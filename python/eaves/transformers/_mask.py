"""The function registered with `AttentionMaskInterface`, and the mask that it returns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from eaves.transformers._deferred import Deferred, is_traced
from eaves.transformers._models import takes_bool_masks, warn_if_unreached
from eaves.transformers._pattern import Reach, reach_of


class StructuredMask(Deferred):
    """Options of `eaves.attention` to the attention function; eager attention's mask to all other code.

    The additive form is the one that every model understands: some add the mask to scores of their own,
    where a bool mask would be silently wrong.
    """

    options: dict[str, Any]
    extent: tuple[int, int]
    _additive: Tensor | None = None

    def fits(self, queries: int, keys: int) -> bool:
        """Whether `options` say what the mask says, for a call of this size."""
        untouched = self._additive is None or self._additive._version == 0
        return untouched and self.extent == (queries, keys)

    def dense(self) -> Tensor:
        if self._additive is None:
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
        return visible & self.options["mask"] if "mask" in self.options else visible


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
    """Describes a model's mask by causality, window and padding where it provably is no more than that."""
    # `generate` makes a static cache's masks outside the step, which may be compiled: structure that changes
    # with each token would recompile it. transformers marks such steps in these two ways.
    static_step = isinstance(q_offset, Tensor) or (
        q_length == 1
        and not (kwargs.get("allow_is_causal_skip", True) or kwargs.get("allow_is_bidirectional_skip"))
    )
    # Without a mask, causality would rest on `module.is_causal`, which not every architecture sets.
    kwargs["allow_is_causal_skip"] = False
    request: Any = (batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask)
    config_class: Any = type(kwargs.get("config"))
    dtype = kwargs.get("dtype", torch.float32)
    if is_traced() or static_step or str(kwargs.get("device", "cpu")) != "cpu":
        visible = masking_utils.sdpa_mask(*request, **kwargs)
        return visible if visible is None or takes_bool_masks(config_class) else _additive(visible, dtype)

    warn_if_unreached(config_class)
    reach = reach_of(mask_function)
    if reach is None or (attention_mask is not None and attention_mask.dim() != 2):
        visible = masking_utils.sdpa_mask(*request, **kwargs)
        if visible is None:
            return None
        options = {"mask": visible}
    else:
        first_key = int(kv_offset)
        options = _band_options(reach, int(q_offset) - first_key, q_length, kv_length)
        options |= _padding_options(attention_mask, first_key, kv_length)
        if not options and kwargs.get("allow_is_bidirectional_skip"):
            return None

    mask = StructuredMask.shaped((batch_size, 1, q_length, kv_length), dtype)
    mask.options, mask.extent = options, (q_length, kv_length)
    return mask


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Hides by -inf, which eaves skips. A row with nothing to see stays finite for a model's own softmax."""
    lowest = torch.full((), torch.finfo(dtype).min, dtype=dtype, device=visible.device)
    return torch.where(visible, 0, torch.where(visible.any(-1, keepdim=True), -torch.inf, lowest))


def _band_options(reach: Reach, first_query: int, queries: int, keys: int) -> dict[str, Any]:
    """Leaves out each limit that hides nothing, so that a decoding step passes no options at all."""
    back, ahead = reach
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
