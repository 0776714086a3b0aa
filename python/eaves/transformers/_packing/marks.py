"""The three ways in which a model's arguments mark packed documents: lengths, labels and positions."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from eaves.transformers._attention.mask import StructuredMask, is_ours, shown_by
from eaves.transformers._caches.packed import Starts
from eaves.transformers._documents import both_lengths, changes, check_lengths, numbered, require

EXPLICIT = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")


def by_lengths(cu_q: Any, cu_k: Any, shape: tuple[int, int], cached: int, traced: bool) -> Tensor:
    """`[B, cached + L]`, True at each token that begins a further document."""
    batch, length = shape
    cu_q, cu_k = both_lengths(cu_q, cu_k)
    if cached and not traced and cu_q.tolist() == cu_k.tolist() == [*range(0, batch * length + 1, length)]:
        return torch.zeros(batch, cached + length, dtype=torch.bool)  # They say nothing but the rows' length.
    check_lengths(cu_q, cu_k, batch * length, batch * (cached + length), traced)
    of_keys = numbered(cu_k, batch, cached + length)
    require(
        (numbered(cu_q, batch, length) == of_keys[:, cached:]).all(),
        "cu_seq_lens_q and cu_seq_lens_k must give each new token the same document as a query and as a key",
        traced,
    )
    return changes(of_keys)


def by_labels(
    labels: Tensor, shape: tuple[int, int], cached: Any, held: Starts, traced: bool
) -> tuple[Tensor, Tensor | None]:
    """Where documents begin, and the labels of the new tokens."""
    batch, length = shape
    fits = labels.dim() == 2 and (len(labels) == 1 or len(labels) == batch)
    if fits and labels.shape[1] != length and not isinstance(cached, Tensor):
        if labels.shape[1] == cached + length:
            return changes(labels).expand(batch, -1), labels[:, cached:]
    elif fits and labels.shape[1] == length:
        first, last = labels[:, :1], held[max(held)]
        is_new = (first != last if last is not None else torch.zeros_like(first, dtype=torch.bool)) & (
            cached > 0
        )
        earlier = torch.tensor([label for label in held.values() if label is not None], dtype=labels.dtype)
        message = "seq_idx names a document of the cache that is not its last, and only the last can go on"
        require(~(is_new & torch.isin(first, earlier)).any(), message, traced)
        return (changes(labels) | (is_new & (torch.arange(length) == 0))).expand(shape), labels
    message = "seq_idx must have a label for each new token, or for each cached and each new token"
    require((labels == labels[..., :1]).all(), message, traced)
    return torch.zeros(shape, dtype=torch.bool), None


def by_positions(positions: Tensor, real: Tensor, follows: Tensor) -> Tensor:
    """`[B, L]`, True where a real token's position starts again. `follows` says which rows have cached ones.

    A position starts again if it falls back to its row's first or below, or to 0, unless the row is shuffled.
    The lowest twice in a row is a document of one token, unless other positions repeat too or all are equal.
    """
    indices = torch.arange(positions.shape[1])
    latest = torch.where(real, indices, -1).cummax(1).values
    previous = torch.where(indices > 0, latest.roll(1, 1), -1)
    has_previous = real & (previous >= 0)
    steps = positions - positions.gather(1, previous.clamp(min=0))
    falls, repeats = has_previous & (steps < 0), has_previous & (steps == 0)

    def anywhere(flags: Tensor) -> Tensor:
        return flags.any(1, keepdim=True)

    def least(among: Tensor) -> Tensor:
        return torch.where(among, positions, positions.amax(1, keepdim=True)).amin(1, keepdim=True)

    def recurs(position: Tensor) -> Tensor:
        return (real & (positions == position)).sum(1, keepdim=True) > 1

    first, lowest = least(real & ~has_previous), least(real)
    counts = anywhere(has_previous & (steps == 1)) & ~anywhere(has_previous & (steps > 1))
    is_shuffled = ~counts & ~recurs(first) & ~recurs(lowest) & anywhere(falls & (positions > lowest))
    restarts = falls & (positions <= first.clamp(min=0)) & ~is_shuffled

    # A row that falls to one last position may be padded with it, which says nothing of its documents.
    last_change = torch.where(has_previous & ~repeats, indices, -1).amax(1, keepdim=True)
    body = real & ~((indices >= last_change) & anywhere(falls & (indices == last_change)))
    is_higher = positions > least(body)
    may_repeat = anywhere(body & is_higher) & ~anywhere(body & repeats & is_higher)
    is_single = repeats & ~is_higher & may_repeat & (~follows | (positions == 0))
    return restarts | is_single | (real & ~has_previous & follows & (positions == 0))


def along_text(positions: object, shape: tuple[int, int]) -> Tensor | None:
    """`[B, L]` positions, of a model with one axis or several. None for what has another shape."""
    if not isinstance(positions, Tensor) or not 1 <= positions.dim() <= 3:
        return None
    if positions.dim() == 3:
        # Of four axes, the first is the text's. The others may fall within an image.
        positions = positions[0] if len(positions) == 4 else positions.amax(0)
    positions = positions.reshape(-1, positions.shape[-1])
    fits = positions.shape[1] == shape[1] and (len(positions) == 1 or len(positions) == shape[0])
    return positions.expand(shape) if fits else None


def within_images(positions: Tensor) -> Tensor:
    """True where axes differ and none is the text's. A pass that begins there may fall below its first."""
    if positions.dim() < 3 or len(positions) == 4:
        return torch.zeros((), dtype=torch.bool)
    return positions.amax(0) != positions.amin(0)


def prepared(mask: object) -> Tensor | None:
    """A mask with a row for each query, which a model passes on as it is: the widest, if it has several."""
    if isinstance(mask, dict):
        return prepared(mask.get("full_attention", next(iter(mask.values()), None)))
    return mask if isinstance(mask, Tensor) and len(mask.shape) > 2 else None


def real_tokens(mask: object, shape: tuple[int, int], cached: int | Tensor) -> tuple[Tensor, Tensor]:
    """Which of the `[B, L]` tokens are no padding, and which rows have such tokens in the cache, `[B, 1]`."""
    full = prepared(mask)
    if type(full) is StructuredMask:
        mask, full = full.padding, None
    if full is not None and is_ours(full):
        # A real token sees a key that the one before it does not: its own.
        shown = shown_by(full)[:, 0].expand(*shape, -1)
        real = (shown & ~pad(shown, (0, 0, 1, 0))[:, :-1]).any(2)
        return real, (shown[:, :1].sum(2) > 1) & (cached > 0)
    everywhere = torch.ones(shape, dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return everywhere, everywhere[:, :1] & (cached > 0)
    shown = mask != 0
    if shown.shape[1] == shape[1]:
        return everywhere & shown, everywhere[:, :1] & (cached > 0)
    own = shown[:, (torch.arange(shape[1]) + cached).clamp(max=shown.shape[1] - 1)]
    return everywhere & own, (shown & (torch.arange(shown.shape[1]) < cached)).any(1, keepdim=True)


def divides(mask: Tensor) -> Tensor:
    """`[B, L]`, True where no key is seen both by a query before this one and by this or a later one."""
    shown = shown_by(mask)
    shown = shown.any(1) if shown.dim() == 4 else shown
    before = pad(shown, (0, 0, 1, 0))[:, :-1].cummax(1).values
    return ~(before & shown.flip(1).cummax(1).values.flip(1)).any(2)
