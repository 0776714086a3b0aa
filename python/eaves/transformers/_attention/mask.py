"""The function registered with `AttentionMaskInterface`, and the mask that it returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from eaves.transformers._attention.documents import Documents, in_chunks
from eaves.transformers._attention.pattern import Pattern, pattern_of
from eaves.transformers._deferred import Deferred, is_traced
from eaves.transformers._documents import Packing, running
from eaves.transformers._models import needs_bool_masks, takes_bool_masks, warn_if_unreached


class StructuredMask(Deferred):
    """Options of `eaves.attention` to the attention function; eager attention's mask to all other code.

    The additive form is the one that every model understands: some add the mask to scores of their own,
    where a bool mask would be silently wrong.
    """

    options: dict[str, Any]
    extent: tuple[int, int]
    """The numbers of queries and keys. Reading `shape` would take a call of `__torch_function__`."""
    documents: Tensor | None = None
    """`[B, L]`: attention also stays within these, and within each `chunk_size` tokens of them."""
    chunk_size: int | None = None
    corner = (0, 0)
    """The first query and the first key, among the tokens that `documents` numbers."""
    padding: Tensor | None = None
    """The 2-D mask that it was made from."""
    hides_nothing = False
    """Known to show every key, so that a decoding step need look no further."""
    _additive: Tensor | None = None
    _whole: "StructuredMask | None" = None
    """The mask of which it is the slice `_block`. As with a view, a write to either shows in both."""
    _block: tuple[slice, ...]

    def fits(self, queries: int, keys: int) -> bool:
        """Whether the structure says what the mask says, for a call of this size."""
        if self._is_written():
            return False
        if self.extent == (queries, keys):
            return True
        # Layers differ in length once a cache or a prompt has been pruned. "sdpa" has no mask in these cases.
        plain = not self.options or (self.options.keys() == {"causal"} and queries <= keys)
        return plain and self.documents is None

    def _is_written(self) -> bool:
        if self._whole is not None:
            return self._whole._is_written()
        return self._additive is not None and self._additive._version != 0

    def documents_within(self, marked: Documents | None = None) -> Documents | None:
        """Its own documents and chunks, which cut the `marked` ones further."""
        if self.documents is None:
            return marked
        numbers, (queries, keys), (first_query, first_key) = self.documents, self.extent, self.corner
        if marked is not None:
            if marked.of_keys.shape != numbers.shape:
                raise ValueError(
                    "eaves cannot honour cu_seq_lens_k or seq_idx beside a part of a chunked mask"
                )
            numbers = numbers + marked.of_keys  # Both rise, so their sum changes wherever either does.
        if self.chunk_size is not None:
            numbers = in_chunks(numbers, self.chunk_size)
        return Documents(numbers[:, first_query:][:, :queries], numbers[:, first_key:][:, :keys])

    def __getitem__(self, index: Any) -> Tensor:
        """A block of rows, queries and keys keeps its structure."""
        block = _block_of(index, self.shape)
        if block is None:
            return self.dense()[index]
        rows, _, queries, keys = block
        part = StructuredMask.shaped([each.stop - each.start for each in block], self.dtype)
        part.extent, part._whole, part._block = (part.shape[2], part.shape[3]), self, block
        back, ahead = self.options.get("window", (None, None))
        (all_queries, all_keys), (first_query, first_key) = self.extent, self.corner
        first = self.options.get("q_offset", all_keys - all_queries) + queries.start - keys.start
        part.options = _band_options(
            Pattern(back, 0 if self.options.get("causal") else ahead), first, *part.extent
        )
        if (mask := self.options.get("mask")) is not None:
            part.options["mask"] = mask[
                tuple(slice(None) if n == 1 else x for n, x in zip(mask.shape, block, strict=True))
            ]
        if self.documents is not None:
            part.documents, part.chunk_size = self.documents[rows], self.chunk_size
            part.corner = (first_query + queries.start, first_key + keys.start)
        return part

    def narrow(self, dim: int, start: Any, length: int) -> Tensor:  # type: ignore[override]
        if type(start) is not int or not 0 <= start <= start + length <= self.shape[dim]:
            return self.dense().narrow(dim, start, length)
        return self[(slice(None),) * (dim % 4) + (slice(start, start + length),)]

    def detach(self) -> Tensor:
        """Keeps the structure through reentrant checkpointing, whose second pass must equal the first."""
        return self

    def dense(self) -> Tensor:
        if self._whole is not None:
            return self._whole.dense()[self._block]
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
        if (documents := self.documents_within()) is not None:
            visible = visible & documents.mask()
        return visible & self.options["mask"] if "mask" in self.options else visible


def _block_of(index: Any, shape: torch.Size) -> tuple[slice, ...] | None:
    """An index as a plain slice for each axis. None unless it selects a block that has elements."""
    parts = list(index) if isinstance(index, tuple) else [index]
    gaps = [at for at, part in enumerate(parts) if part is Ellipsis]
    at = gaps[0] if gaps else len(parts)
    parts[at : at + 1] = [slice(None)] * (len(shape) - len(parts) + len(gaps[:1]))
    if len(parts) != len(shape) or not all(type(part) is slice for part in parts):
        return None
    bounds = [part.indices(size) for part, size in zip(parts, shape, strict=True)]
    if any(step != 1 or stop <= start for start, stop, step in bounds):
        return None
    return tuple(slice(start, stop) for start, stop, _ in bounds)


def is_ours(mask: Tensor) -> bool:
    """Whether `make_mask` made it. It then says nothing of documents, as a caller's own mask would."""
    return getattr(mask, "is_from_eaves", False)


def shown_by(mask: Tensor) -> Tensor:
    """A bool or an additive mask, as bool."""
    return mask > torch.finfo(mask.dtype).min / 2 if mask.is_floating_point() else mask != 0


def chunk_size_of(config: Any) -> int | None:
    is_chunked = "chunked_attention" in (getattr(config, "layer_types", None) or ())
    return config.attention_chunk_size if is_chunked else None


def confined(mask: Any, packing: Packing) -> Any:
    """A mask that was made before a prompt's pass, or a dictionary of them, within the documents."""
    if isinstance(mask, dict):
        return {kind: confined(each, packing) for kind, each in mask.items()}
    if mask is None or mask.dim() < 3:
        return mask
    queries, keys = packing.begins.shape[1], mask.shape[-1]
    if type(mask) is StructuredMask and mask.extent == (queries, keys) and mask.fits(queries, keys):
        numbers, own = torch.nn.functional.pad(packing.begins, (0, keys - queries)).cumsum(1), mask.documents
        if own is None or own.shape == numbers.shape:
            within = StructuredMask.shaped(mask.shape, mask.dtype)
            within.options, within.extent, within.chunk_size = mask.options, mask.extent, mask.chunk_size
            within.documents = numbers if own is None else numbers + own
            return within
    visible = packing.visible(torch.arange(keys))
    hidden = torch.finfo(mask.dtype).min if mask.is_floating_point() else False
    return torch.where(visible if mask.dim() == 4 else visible[:, 0], mask, hidden)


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
    packing = running.pending if running.confining is None else running.confining
    if packing is not None and packing.begins.shape == (batch_size, q_length):
        # An outer model may make the mask for the one inside it. It must exist, to be confined later.
        kwargs = {**kwargs, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        packing = running.confining
    else:
        packing = None
    if packing is not None:
        packing.is_masked = True
    if is_traced() or static_step or not on_cpu or needs_bool_masks(config_class):
        mask = _dense_mask(request, packing, config_class, kwargs)
    else:
        warn_if_unreached(config_class)
        mask = _structured_mask(request, packing, kwargs)
    if mask is not None:
        mask.is_from_eaves = True  # type: ignore[attr-defined]
    return mask


def _visible(request: _Request, packing: Packing | None, kwargs: dict[str, Any]) -> Tensor | None:
    chunk = kwargs.get("local_size")
    if packing is None or chunk is None or chunk != chunk_size_of(kwargs.get("config")):
        chunk = None
    else:
        # transformers counts chunks from the start of the row.
        batch, queries, length, q_offset, kv_offset, _, padding = request
        request = _Request(
            batch, queries, length, q_offset, kv_offset, masking_utils.causal_mask_function, padding
        )
    # Without a mask, causality would rest on `module.is_causal`, which not every architecture sets.
    visible = masking_utils.sdpa_mask(*request, **{**kwargs, "allow_is_causal_skip": False})
    if packing is None or visible is None:
        return visible
    keys = torch.arange(request.keys) + request.kv_offset
    if chunk is not None:
        firsts = packing.firsts()
        if request.padding is not None:
            firsts = firsts.maximum((request.padding.cumsum(1) == 0).sum(1, keepdim=True))
        own = (packing.indices() - firsts) // chunk
        visible = visible & ((keys - firsts[..., None]) // chunk == own[..., None])[:, None]
    return visible & packing.visible(keys)


def _dense_mask(
    request: _Request, packing: Packing | None, config_class: type, kwargs: dict[str, Any]
) -> Tensor | None:
    if not takes_bool_masks(config_class):
        visible = _visible(request, packing, kwargs)
        return None if visible is None else _additive(visible, kwargs.get("dtype", torch.float32))
    plain = request.padding is None and request.mask_function is masking_utils.causal_mask_function
    if plain and request.queries == 1 and kwargs.get("allow_is_causal_skip"):
        return None  # A lone query sees every key, however many each layer has.
    return _visible(request, packing, kwargs)


def _structured_mask(
    request: _Request, packing: Packing | None, kwargs: dict[str, Any]
) -> StructuredMask | None:
    batch, queries, keys, q_offset, kv_offset, mask_function, padding = request
    first_query, first_key = int(q_offset), int(kv_offset)
    pattern = pattern_of(mask_function) if padding is None or padding.dim() == 2 else None
    mask = StructuredMask.shaped((batch, 1, queries, keys), kwargs.get("dtype", torch.float32))
    mask.extent, mask.padding = (queries, keys), padding

    if packing is not None and pattern is not None:
        if first_query == first_key == 0 and queries == keys:
            own = pattern.documents
            pattern = pattern._replace(documents=packing.numbers() + (0 if own is None else own))
        elif pattern.chunk is None and not packing.begins.any():
            # To a step of the last document, those before it are left padding.
            shown = torch.arange(first_key + keys if padding is None else padding.shape[1]) >= packing.start
            padding = shown.expand(batch, -1) if padding is None else shown & padding
        else:
            pattern = None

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

    visible = _visible(request, packing, kwargs)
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
