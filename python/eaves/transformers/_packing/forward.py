"""Decides once where the documents of a forward pass are, and keeps them apart in the best way that is right.

The outermost model reads the marks. The model that holds the layers then runs once, with the documents in its
masks and linear layers, or on each document in turn. Where it can do neither, that is an error.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from eaves.transformers._attention.mask import StructuredMask, chunk_size_of, confined, is_ours
from eaves.transformers._caches import packed
from eaves.transformers._documents import Packing, require, running
from eaves.transformers._layers import linear
from eaves.transformers._packing import families, marks
from eaves.transformers._packing.separate import run_separately

_Forward = Callable[..., Any]
_Arguments = dict[str, Any]

_MARKS = (*marks.EXPLICIT, "max_length_q", "max_length_k")
_REFUSAL = "eaves cannot keep packed documents apart here: "


class Call(NamedTuple):
    """A model's forward pass, without its arguments."""

    model: Any
    forward: _Forward
    has_head: bool
    has_decoder: bool
    """Whether it is a whole encoder-decoder."""
    traced: bool


class _Decision(NamedTuple):
    packing: Packing
    """The documents of the new tokens."""
    held: packed.Starts
    """The documents in the cache."""
    labels: Tensor | None
    """The `seq_idx` of the new tokens."""


def may_be_packed(arguments: _Arguments, traced: bool) -> bool:
    """Whether a pass may have to do with packed documents. Every decoding step asks, so this is quick."""
    if running.pending is not None or running.confining is not None:
        return True
    if running.is_decided:
        return False
    if any(name in arguments for name in marks.EXPLICIT):
        return True
    cache, positions = packed.cache_among(arguments.values()), arguments.get("position_ids")
    if packed.is_marked(cache):
        return True
    if not isinstance(positions, Tensor) or not positions.dim():
        return False
    if traced:
        return True
    if positions.shape[-1] == 1:
        return 0 in positions.flatten().tolist()
    rises = bool((positions.diff() > 0).all())
    return not rises or (bool((positions == 0).any()) and packed.length_of(cache, traced) > 0)


def run_packed(call: Call, arguments: _Arguments) -> Any:
    """Runs the pass so that no document sees another."""
    model, forward, traced = call.model, call.forward, call.traced
    shape, pending = _shape_of_tokens(model, arguments), running.pending
    if pending is not None and shape is not None and shape == pending.begins.shape:
        pending.traced = pending.traced or traced  # A compiler may have only one of the two models.
        return _serve(call, arguments, pending)
    if shape is None:
        return _within(forward, arguments, pending=pending, decided=running.is_decided)

    cache = packed.cache_among(arguments.values())
    packing, held, labels = _decide(model, arguments, shape, cache, traced)
    is_explicit = any(arguments.get(name) is not None for name in marks.EXPLICIT)
    arguments = {name: value for name, value in arguments.items() if name not in _MARKS}
    if _is_plain(packing):
        result = _within(forward, arguments, decided=is_explicit)
    else:
        result = _serve(call, arguments, packing)
        if not packing.is_served:
            _refuse(packing, f"{type(model).__name__} does not hand its tokens as they are to its layers")
    if cache is None and isinstance(result, (dict, tuple)):
        cache = packed.cache_among(result.values() if isinstance(result, dict) else result)
    if cache is not None and not (traced and _is_step(packing)):
        packed.remember(cache, packing, held, labels, traced)
    return result


def _shape_of_tokens(model: Any, arguments: _Arguments) -> tuple[int, int] | None:
    """`(B, L)`, or None for a model of images or sound, which has no documents."""
    ids, embeds = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if ids is None and embeds is None:
        ids = arguments.get("decoder_input_ids")
    if isinstance(ids, Tensor) and ids.dim() == 2 and ids.numel():
        return ids.shape[0], ids.shape[1]
    if isinstance(embeds, Tensor) and embeds.dim() == 3 and _is_of_text(model.config):
        return embeds.shape[0], embeds.shape[1]
    return None


def _is_of_text(config: Any) -> bool:
    return hasattr(config, "vocab_size") or getattr(config, "text_config", None) is not None


def _decide(model: Any, arguments: _Arguments, shape: tuple[int, int], cache: Any, traced: bool) -> _Decision:
    cached = packed.length_of(cache, traced)
    held, labels = packed.recall(cache, cached, traced), None
    cu_q, cu_k, seq_idx = (arguments.get(name) for name in marks.EXPLICIT)
    if cu_q is not None or cu_k is not None:
        begins = marks.by_lengths(cu_q, cu_k, shape, 0 if isinstance(cached, Tensor) else cached, traced)
    elif seq_idx is not None:
        begins, labels = marks.by_labels(torch.as_tensor(seq_idx), shape, cached, held, traced)
    else:
        begins = _by_positions(model, arguments, shape, cached)
    if begins.shape[1] != shape[1]:
        # The marks cover the cached tokens too, which were computed with the documents that the cache holds.
        known = torch.isin(torch.arange(cached), torch.tensor(list(held)))
        message = "the marks cut the cached tokens into documents that saw each other when they were computed"
        require((known | ~begins[:, :cached]).all(), message, traced)
        begins = begins[:, cached:]
    packing = Packing(begins, cached, max(held), traced)
    packing.has_positions = arguments.get("position_ids") is not None
    if traced and cache is not None:
        message = "eaves cannot begin a document over a cache that is not empty, in a compiled pass"
        require(~(begins.any() & (cached > 0)), message, traced)
    return _Decision(packing, held, labels)


def _by_positions(model: Any, arguments: _Arguments, shape: tuple[int, int], cached: Any) -> Tensor:
    positions, mask = marks.along_text(arguments.get("position_ids"), shape), arguments.get("attention_mask")
    full = marks.prepared(mask)
    # A caller's own mask says who sees whom, whatever the positions. But it does not reach a convolution.
    is_own = full is not None and not is_ours(full)
    if positions is None or (is_own and not families.has_convolution(model)):
        return torch.zeros(shape, dtype=torch.bool)
    if full is not None and shape[1] == 1:
        return torch.zeros(shape, dtype=torch.bool)
    begins = marks.by_positions(positions, *marks.real_tokens(mask, shape, cached))
    begins = begins & ~marks.within_images(arguments["position_ids"])
    return begins & marks.divides(full) & (cached == 0) if is_own and full is not None else begins


def _is_step(packing: Packing) -> bool:
    """Whether a traced pass is known to begin no document, having been refused otherwise."""
    cached = packing.cached
    return bool(packing.begins.shape[1] == 1 or (not isinstance(cached, Tensor) and cached > 0))


def _is_plain(packing: Packing) -> bool:
    return packing.start == 0 and (_is_step(packing) if packing.traced else not packing.begins.any())


def _within(
    forward: _Forward,
    arguments: _Arguments,
    *,
    pending: Packing | None = None,
    confining: Packing | None = None,
    decided: bool = True,
) -> Any:
    """Runs the model with these values in `running`."""
    before = running.pending, running.confining, running.is_decided
    try:
        running.pending, running.confining, running.is_decided = pending, confining, decided
        return forward(**arguments)
    finally:
        running.pending, running.confining, running.is_decided = before


def _refuse(packing: Packing, why: str) -> None:
    """Under a compiler, only those runs of the graph fail that get packed documents."""
    require(~packing.is_packed(), _REFUSAL + why, packing.traced)


def _serve(call: Call, arguments: _Arguments, packing: Packing) -> Any:
    (model, forward, has_head, has_decoder, _), traced = call, packing.traced
    has_inputs = arguments.get("input_ids") is not None or arguments.get("inputs_embeds") is not None
    if has_decoder and has_inputs:
        _refuse(packing, f"the decoder of {type(model).__name__} attends to all documents of its encoder")
        packing.is_served = True
        return _within(forward, arguments)
    is_composite = has_head or has_decoder or getattr(model.config, "text_config", None) is not None
    if is_composite and any(isinstance(x, PreTrainedModel) for x in model.modules() if x is not model):
        return _within(forward, arguments, pending=packing)

    packing.is_served = True
    _refuse_prepared_masks(model, arguments, packing)
    if (why := families.obstacle(model, arguments, packing)) is None:
        positions = _positions(model, arguments, packing)
        for holds, beyond in families.limits(model.config, positions, packing):
            if traced:
                require(holds | ~packing.is_packed(), _uncompiled(model, beyond), traced)
            elif not holds:
                why = beyond
        if why is None:
            return _run_once(model, forward, arguments | {"position_ids": positions}, packing)
    if traced:
        require(~packing.is_packed(), _uncompiled(model, why), traced)
        return _within(forward, arguments)
    return _run_separately(model, forward, arguments, packing, why)


def _refuse_prepared_masks(model: Any, arguments: _Arguments, packing: Packing) -> None:
    """Refuses a mask that was made before the pass, and can no longer be confined to the documents."""
    full = marks.prepared(arguments.get("attention_mask"))
    if full is None:
        return
    why = "its mask was made before the pass, as `generate` does for a static cache"
    if is_ours(full) and (chunk_size_of(model.config) or (packing.traced and type(full) is StructuredMask)):
        _refuse(packing, why)
    # Over a cache, nothing tells which keys the mask is about. A caller's own knows of the cached documents.
    is_obeyed = ~packing.is_packed() if is_ours(full) else ~packing.begins.any()
    require(is_obeyed | (packing.cached == 0), _REFUSAL + why, packing.traced)


def _uncompiled(model: Any, why: str) -> str:
    return f"eaves cannot keep packed documents apart in a compiled {type(model).__name__}, because {why}"


def _positions(model: Any, arguments: _Arguments, packing: Packing) -> Tensor:
    """The caller's positions, or else those that each document would get alone."""
    given: Tensor | None = arguments.get("position_ids")
    if given is None:
        return packing.indices() - packing.firsts()
    if packing.has_positions:
        return given
    message = f"{type(model).__name__} needs position_ids for packed documents over a cache"
    require(~(packing.is_packed() & (packing.cached > 0)), message, packing.traced)
    return packing.restarted(given)


def _run_once(model: Any, forward: _Forward, arguments: _Arguments, packing: Packing) -> Any:
    mask = arguments.get("attention_mask")
    if (full := marks.prepared(mask)) is not None:
        if type(full) is not StructuredMask if packing.traced else packing.cached == 0:
            arguments = arguments | {"attention_mask": confined(mask, packing)}
        packing.is_masked = True
    if not packing.traced and packing.cached == 0:
        packing.closed = linear.obstacle_to_steps(model, packing)
    cache = packed.cache_among(arguments.values())
    if cache is not None and not packing.traced and packing.begins.any():
        packed.close(cache, "the pass that put them there did not end")
    result = _within(forward, arguments, confining=packing, decided=False)
    if not packing.is_masked:
        _refuse(packing, f"{type(model).__name__} has made its masks without transformers' mask functions")
    return result


def _run_separately(model: Any, forward: _Forward, arguments: _Arguments, packing: Packing, why: str) -> Any:
    if packing.cached:
        raise ValueError(
            f"eaves cannot keep packed documents apart over a cache that is not empty, because {why}"
        )
    packing.closed = f"they were run one at a time, as {why}"
    if arguments.get("position_ids") is not None and not packing.has_positions:
        arguments = arguments | {"position_ids": packing.restarted(arguments["position_ids"])}
    # Results are joined by their names.
    as_tuple = not (
        arguments.get("return_dict") or (arguments.get("return_dict") is None and model.config.return_dict)
    )
    result = run_separately(
        lambda **part: _within(forward, part),
        arguments | {"return_dict": True} if as_tuple else arguments,
        packing,
        f"eaves runs {type(model).__name__} on one packed document at a time, because {why}",
    )
    return result.to_tuple() if as_tuple else result
