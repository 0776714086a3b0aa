"""Where the documents of a forward pass are, and how its masks and linear layers learn that."""

import itertools
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eaves._torch.checks import require_in_graph

_FAR = 2**62


class Span(NamedTuple):
    """The place of one document among the `[B, L]` tokens."""

    row: int
    first: int
    end: int


class Packing:
    """The documents of the `[B, L]` tokens of a pass, which follow `cached` others.

    Under a compiler its values are unknown, so it also stands for a pass with one document in each row.
    """

    def __init__(self, begins: Tensor, cached: int | Tensor, start: int, traced: bool) -> None:
        self.begins = begins
        """True at each token that begins a document, other than the first of its row."""
        self.cached = cached
        self.start = start
        """Where the last document in the cache begins."""
        self.traced = traced
        self.has_positions = False
        """The caller gave `position_ids`, which are then used as they are."""
        self.is_served = False
        """Some model has undertaken to keep the documents apart."""
        self.is_masked = False
        """The documents have reached a mask of that model."""
        self.closed: str | None = None
        """Why no step can follow over the cache, if none can."""

    def is_packed(self) -> Tensor:
        return self.begins.any() | (self.start > 0)

    def numbers(self) -> Tensor:
        return self.begins.cumsum(1)

    def indices(self) -> Tensor:
        """`[L]`, the place of each token in its row, counting the cached ones."""
        return torch.arange(self.begins.shape[1]) + self.cached

    def firsts(self) -> Tensor:
        """`[B, L]`, the place at which each token's document begins."""
        return torch.where(self.begins, self.indices(), self.start).cummax(1).values

    def visible(self, keys: Tensor) -> Tensor:
        """`[B, 1, L, S]`, True where the key at each of these places is of the token's own document."""
        is_last = torch.nn.functional.pad(self.begins, (0, 1))[:, 1:]
        lasts = torch.where(is_last, self.indices(), _FAR).flip(1).cummin(1).values.flip(1)
        return ((keys >= self.firsts()[..., None]) & (keys <= lasts[..., None]))[:, None]

    def spans(self) -> list[Span]:
        spans = []
        for row, begins in enumerate(self.begins):
            cuts = [0, *begins.nonzero()[:, 0].tolist(), len(begins)]
            spans += [Span(row, first, end) for first, end in itertools.pairwise(cuts)]
        return spans

    def restarted(self, positions: Tensor) -> Tensor:
        """Positions that count through whole rows, shifted so that each document's begin as the row's do."""
        positions = positions.expand(*positions.shape[:-2], *self.begins.shape)
        at_first = positions.gather(-1, self.firsts().expand_as(positions))
        return positions - at_first + positions[..., :1]


class _Running(threading.local):
    """The state of this thread's forward pass. It is not a `ContextVar`, which torch.compile cannot trace."""

    def __init__(self) -> None:
        self.pending: Packing | None = None
        """What a model with a head has decided, for the model inside it."""
        self.confining: Packing | None = None
        """What the masks and the linear layers of the running model must keep apart."""
        self.is_decided = False
        """A model around the running one has read the marks."""


running = _Running()


def require(holds: Tensor, message: str, traced: bool) -> None:
    """A compiled graph cannot branch on a value, so there the error is raised by the graph itself."""
    if traced:
        require_in_graph(holds, message)
    elif not holds:
        raise ValueError(message)


def changes(numbers: Tensor) -> Tensor:
    """True where a number differs from the one before it in its row."""
    # By whole rows, since under torch.export a shorter slice would narrow the lengths that a program takes.
    return (numbers != numbers.roll(1, 1)) & (torch.arange(numbers.shape[1]) > 0)


def both_lengths(cu_q: Any, cu_k: Any) -> tuple[Tensor, Tensor]:
    """The lengths of the queries and of the keys. If one is missing, it is the same as the other."""
    return torch.as_tensor(cu_k if cu_q is None else cu_q), torch.as_tensor(cu_q if cu_k is None else cu_k)


def check_lengths(cu_q: Tensor, cu_k: Tensor, queries: int, keys: int, traced: bool) -> None:
    if cu_q.dim() != 1 or cu_q.shape != cu_k.shape or len(cu_q) < 2:
        raise ValueError(
            "cu_seq_lens_q and cu_seq_lens_k must each have one axis, with one entry more than there are "
            f"documents, but have shapes {list(cu_q.shape)} and {list(cu_k.shape)}"
        )
    fit = _covers(cu_q, queries) & _covers(cu_k, keys)
    rule = "cu_seq_lens_q and cu_seq_lens_k must rise from 0 to the numbers of queries and keys"
    if not traced and not fit:
        rule += f", {queries} and {keys}, but are {cu_q} and {cu_k}"
    require(fit, rule, traced)


def _covers(cu_seqlens: Tensor, tokens: int) -> Tensor:
    return (cu_seqlens[0] == 0) & (cu_seqlens[-1] == tokens) & (cu_seqlens.diff() >= 0).all()


def numbered(cu_seqlens: Tensor, batch: int, length: int) -> Tensor:
    """`[B, L]`, the document of each token. The lengths count the tokens of all rows, end to end."""
    tokens = torch.arange(batch * length).view(batch, length)
    return torch.searchsorted(cu_seqlens.long(), tokens, right=True)
