"""Attention within packed documents."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from eaves import attention_varlen
from eaves.transformers._deferred import is_traced
from eaves.transformers._documents import both_lengths, changes, check_lengths, numbered


class Documents(NamedTuple):
    """The document of each query, `[B, L]`, and of each key, `[B, S]`. The numbers rise along a row."""

    of_queries: Tensor
    of_keys: Tensor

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
    module: torch.nn.Module, shape: tuple[int, int, int], kwargs: dict[str, Any]
) -> Documents | None:
    """The documents that the arguments of a call of `(B, L, S)` mark.

    A model's marks come in its mask instead. These come from a caller that runs a layer by itself.
    """
    cu_q, cu_k, labels = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k"), kwargs.get("seq_idx")
    if cu_q is None and cu_k is None and labels is None:
        return None
    # A multimodal model also hands the text's arguments to its image and audio encoders.
    if hasattr(module, "config") and not hasattr(module.config, "vocab_size"):
        return None
    batch, queries, keys = shape
    if cu_q is not None or cu_k is not None:
        cu_q, cu_k = both_lengths(cu_q, cu_k)
        check_lengths(cu_q, cu_k, batch * queries, batch * keys, is_traced())
        return Documents(numbered(cu_q, batch, queries), numbered(cu_k, batch, keys))
    labels = torch.as_tensor(labels)
    if (labels.shape != (batch, keys) and labels.shape != (1, keys)) or queries > keys:
        raise ValueError(
            f"seq_idx must label the {keys} keys of each row, but has shape {list(labels.shape)}"
        )
    numbers = changes(labels).cumsum(1).expand(batch, -1)
    return Documents(numbers[:, keys - queries :], numbers)


def attend_packed(query: Tensor, key: Tensor, value: Tensor, documents: Documents, **options: Any) -> Any:
    """`attention` of `[B, H, L, E]` arrays within each document, with no L x S mask."""
    q, k, v = (states.transpose(1, 2).flatten(0, 1) for states in (query, key, value))
    result = attention_varlen(q, k, v, *documents.cu_seqlens(), **options)

    def unpacked(rows: Tensor) -> Tensor:
        return rows.view(query.shape[0], query.shape[2], *rows.shape[1:]).transpose(1, 2)

    return tuple(map(unpacked, result)) if options.get("return_lse") else unpacked(result)
