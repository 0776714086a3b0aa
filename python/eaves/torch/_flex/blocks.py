"""From the lists of blocks in a `BlockMask` to the core's state for each block."""

from collections.abc import Sequence

import torch
from torch import Tensor

FULL, PARTIAL = 1, 2


def states(lists: Sequence[Tensor], rows: int, columns: int, partial: int) -> Tensor:
    """`lists` has counts and indices: of the partial blocks, which get that state, and of any full ones."""
    # What lies past a row's count goes to a spare column.
    dense = torch.zeros(*lists[0].shape, columns + 1, dtype=torch.int32, device="cpu")
    for counts, indices, state in zip(lists[::2], lists[1::2], (partial, FULL), strict=False):
        listed = torch.arange(indices.shape[-1], device="cpu") < counts[..., None]
        if (listed & ((indices < 0) | (indices >= columns))).any():
            raise IndexError(f"block_mask lists a block of keys out of range; there are {columns}")
        dense.scatter_(-1, torch.where(listed, indices, columns).long().expand(*dense.shape[:-1], -1), state)
    return dense[..., :rows, :columns]
