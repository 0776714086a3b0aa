"""Runs a model on each packed document alone, which keeps them apart in every kind of layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.utils.generic import ModelOutput

from eaves.transformers._documents import Packing, Span
from eaves.transformers._versions import CACHE_NAMES

_OF_ROWS = ("encoder_hidden_states", "encoder_attention_mask", "lang_ids")
"""Arguments that all documents of a row share."""
_LEFT_OUT = ("cache_position", "logits_to_keep")
"""A model counts the first by itself, and its head applies the second."""
_STATES = (*CACHE_NAMES, "state", "mems", "past_buckets_states")


def run_separately(
    forward: Callable[..., Any], arguments: dict[str, Any], packing: Packing, refusal: str
) -> Any:
    """Returns what one pass would. `refusal` opens the error for what cannot be cut or joined."""
    spans, shape = packing.spans(), (len(packing.begins), packing.begins.shape[1])
    caches = [value for value in arguments.values() if isinstance(value, transformers.Cache)]
    kept = {
        name: value
        for name, value in arguments.items()
        if name not in _LEFT_OUT and not isinstance(value, transformers.Cache)
    }
    calls = [{name: _part(name, x, span, shape, refusal) for name, x in kept.items()} for span in spans]
    results = [forward(**call) for call in calls]
    return _Joiner(spans, shape, caches, refusal).join("result", results)


def _part(name: str, value: Any, span: Span, shape: tuple[int, int], refusal: str) -> Any:
    """One document's share of an argument."""
    if _is_setting(value):
        return value
    if name == "attention_mask" and isinstance(value, dict):
        return {kind: _part(name, mask, span, shape, refusal) for kind, mask in value.items()}
    if isinstance(value, Tensor):
        tokens = slice(span.first, span.end)

        def row(axis: int) -> slice:
            return slice(None) if value.shape[axis] == 1 else slice(span.row, span.row + 1)

        if name in _OF_ROWS:
            return value[row(0)]
        if name == "position_ids":
            return value[tokens] if value.dim() == 1 else value[..., row(-2), tokens]
        if name == "attention_mask" and value.dim() > 2:
            return value[row(0)][..., slice(None) if value.shape[-2] == 1 else tokens, tokens]
        if value.shape[:2] in (shape, (1, shape[1])) and "pixel" not in name:
            return value[row(0), tokens].contiguous()
    raise ValueError(f"{refusal}, and cannot tell which part of `{name}` belongs to which")


def _is_setting(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return all(isinstance(each, int) for each in value)
    return value is None or isinstance(value, (int, float, str)) or getattr(value, "ndim", None) == 0


class _Joiner:
    def __init__(self, spans: list[Span], shape: tuple[int, int], caches: list[Any], refusal: str) -> None:
        self._spans, self._shape, self._caches, self._refusal = spans, shape, caches, refusal
        self._lengths = [span.end - span.first for span in spans]

    def join(self, name: str, parts: Sequence[Any]) -> Any:
        """One result from those of all documents."""
        last = parts[-1]
        if isinstance(last, transformers.Cache):
            return self._caches[0] if self._caches else last
        if name in _STATES:
            # One that is not transformers' `Cache` cannot be marked, but the last document may go on from it.
            return last if self._shape[0] == 1 else None
        if isinstance(last, ModelOutput):
            fields = {key: self.join(key, [part[key] for part in parts]) for key in last.keys()}  # noqa: SIM118
            return type(last)(**fields)
        if isinstance(last, (tuple, list)):
            return type(last)(self.join(name, each) for each in zip(*parts, strict=True))
        if _is_setting(last) and not isinstance(last, Tensor):
            return last
        is_of_tokens = isinstance(last, Tensor) and "attentions" not in name
        if not is_of_tokens or (joined := self._tensors(name, parts)) is None:
            raise ValueError(f"{self._refusal}, and cannot join their `{name}`")
        return joined

    def _tensors(self, name: str, parts: Sequence[Tensor]) -> Tensor | None:
        if name == "pooler_output":
            # As in one pass, where it comes from the first token of each row.
            return torch.cat([x for x, span in zip(parts, self._spans, strict=True) if span.first == 0])
        if parts[0].dim() == 0:
            return torch.stack([x * n for x, n in zip(parts, self._lengths, strict=True)]).sum() / sum(
                self._lengths
            )
        for axis in range(parts[0].dim() - 1):
            if all(x.shape[axis : axis + 2] == (1, n) for x, n in zip(parts, self._lengths, strict=True)):
                rows = torch.cat(list(parts), axis + 1)
                return rows.view(*rows.shape[:axis], *self._shape, *rows.shape[axis + 2 :])
        # A router's logits have the rows end to end.
        return torch.cat(list(parts)) if [len(x) for x in parts] == self._lengths else None
