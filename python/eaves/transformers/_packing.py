"""Where the documents of a forward pass are, and how its masks and linear layers learn that."""

import threading

import torch
from torch import Tensor

_FAR = 2**62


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
        """A model has taken it upon itself to keep them apart."""
        self.is_masked = False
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

    def spans(self) -> list[tuple[int, int, int]]:
        """The row, the first token and the end of each document."""
        spans = []
        for row, begins in enumerate(self.begins):
            cuts = [0, *begins.nonzero()[:, 0].tolist(), len(begins)]
            spans += [(row, cuts[i], cuts[i + 1]) for i in range(len(cuts) - 1)]
        return spans

    def restarted(self, positions: Tensor) -> Tensor:
        """Positions that count through whole rows, shifted so that each document's begin as the row's do."""
        positions = positions.expand(*positions.shape[:-2], *self.begins.shape)
        at_first = positions.gather(-1, self.firsts().expand_as(positions))
        return positions - at_first + positions[..., :1]


class _Running(threading.local):
    """Not a `ContextVar`, which torch.compile cannot trace."""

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
        torch._assert_async(holds, message)
    elif not holds:
        raise ValueError(message)
