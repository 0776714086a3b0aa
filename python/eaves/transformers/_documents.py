"""Packed documents: the ways in which transformers marks them, and attention that keeps them apart."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eaves import attention_varlen
from eaves.transformers._deferred import is_traced


class Documents(NamedTuple):
    """The document of each query, `[B, L]`, and of each key, `[B, S]`. The numbers rise along a row."""

    of_queries: Tensor
    of_keys: Tensor

    @classmethod
    def of_tokens(cls, numbers: Tensor) -> "Documents":
        return cls(numbers, numbers)

    def mask(self) -> Tensor:
        """`[B, 1, L, S]`, True where a query and a key are of one document."""
        return self.of_queries[:, None, :, None] == self.of_keys[:, None, None, :]

    def cu_seqlens(self) -> tuple[Tensor, Tensor]:
        """Where each document begins, among the queries and among the keys, with the rows end to end."""
        count = int(max(self.of_queries.max(), self.of_keys.max())) + 1
        rows = torch.arange(len(self.of_queries))[:, None] * count
        queries, keys = ((numbers + rows).flatten() for numbers in self)
        present = torch.cat([queries, keys, rows[-1] + count]).unique()  # type: ignore[no-untyped-call]
        return torch.searchsorted(queries, present), torch.searchsorted(keys, present)


def in_chunks(numbers: Tensor, size: int) -> Tensor:
    """Cuts each document into chunks, counted from its own start, and numbers those."""
    numbers = numbers.contiguous()
    index_in_document = torch.arange(numbers.shape[1]) - torch.searchsorted(numbers, numbers)
    return (index_in_document % size == 0).cumsum(1)


def marked_documents(
    module: torch.nn.Module,
    shape: tuple[int, int, int],
    causal: bool,
    by_positions: bool,
    kwargs: dict[str, Any],
) -> Documents | None:
    """The documents that a model's keyword arguments mark, for a call of `(B, L, S)`.

    `by_positions` says whether `position_ids` may mark them.
    """
    cu_q, cu_k, labels = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k"), kwargs.get("seq_idx")
    positions = kwargs.get("position_ids") if by_positions else None
    if cu_q is None and cu_k is None and labels is None and positions is None:
        return None
    # A multimodal model also hands the text's arguments to its image and audio encoders.
    if hasattr(module, "config") and not hasattr(module.config, "vocab_size"):
        return None
    if cu_q is not None or cu_k is not None:
        return _from_lengths(cu_k if cu_q is None else cu_q, cu_q if cu_k is None else cu_k, shape, causal)

    batch, queries, keys = shape
    marks = positions if labels is None else labels
    if queries != keys or queries < 2 or not isinstance(marks, Tensor):
        return None
    if marks.shape != (batch, queries) and marks.shape != (1, queries):
        return None
    # Whole rows, since under torch.export a shorter slice would narrow the lengths that a program takes.
    begins = marks == marks.amin(1, keepdim=True) if labels is None else marks != marks.roll(1, 1)
    if not is_traced() and not begins[:, 1:].any():
        return None
    return Documents.of_tokens(begins.cumsum(1).expand(batch, -1))


def _from_lengths(cu_q: Any, cu_k: Any, shape: tuple[int, int, int], causal: bool) -> Documents | None:
    """A decoder's queries must fit the lengths.

    Another misfit need not be the caller's fault: an encoder may get a decoder's lengths, cross-attention
    has other keys, and some models add keys of their own.
    """
    batch, queries, keys = shape
    cu_q, cu_k = torch.as_tensor(cu_q), torch.as_tensor(cu_k)
    if cu_q.dim() != 1 or cu_q.shape != cu_k.shape or len(cu_q) < 2:
        raise ValueError(
            "cu_seq_lens_q and cu_seq_lens_k must each have one axis, with one entry more than there are "
            f"documents, but have shapes {list(cu_q.shape)} and {list(cu_k.shape)}"
        )
    queries_fit = _spans(cu_q, batch * queries)
    fit = queries_fit & _spans(cu_k, batch * keys)
    rule = "cu_seq_lens_q and cu_seq_lens_k must rise from 0 to the numbers of queries and keys"
    if is_traced():
        if causal:
            torch._assert_async(queries_fit, rule)
    elif not fit:
        problem = f"{rule}, {batch * queries} and {batch * keys}, but are {cu_q} and {cu_k}"
        if causal and (queries == keys or not queries_fit):
            raise ValueError(problem)
        if causal or queries == keys:
            warnings.warn(f"{problem}; this layer ignores them", stacklevel=2)
        return None
    # A traced call cannot branch on `fit`, so lengths that do not fit make all tokens one document.
    return Documents(_numbered(cu_q, batch, queries) * fit, _numbered(cu_k, batch, keys) * fit)


def _spans(cu_seqlens: Tensor, tokens: int) -> Tensor:
    return (cu_seqlens[0] == 0) & (cu_seqlens[-1] == tokens) & (cu_seqlens.diff() >= 0).all()


def _numbered(cu_seqlens: Tensor, batch: int, length: int) -> Tensor:
    tokens = torch.arange(batch * length).view(batch, length)
    return torch.searchsorted(cu_seqlens.long(), tokens, right=True)


def attend_packed(query: Tensor, key: Tensor, value: Tensor, documents: Documents, **options: Any) -> Any:
    """`attention` of `[B, H, L, E]` arrays within each document, with no L x S mask."""
    q, k, v = (states.transpose(1, 2).flatten(0, 1) for states in (query, key, value))
    result = attention_varlen(q, k, v, *documents.cu_seqlens(), **options)

    def unpacked(rows: Tensor) -> Tensor:
        return rows.view(query.shape[0], query.shape[2], *rows.shape[1:]).transpose(1, 2)

    return tuple(map(unpacked, result)) if options.get("return_lse") else unpacked(result)
