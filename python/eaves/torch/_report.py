"""The counts of the active patches."""

from collections import Counter
from typing import NamedTuple, Protocol


class Route(NamedTuple):
    """Where a call ran, `"eaves"` or `"torch"`, and for torch the reason."""

    where: str
    why: str = ""


class Counting(Protocol):
    calls: Counter[Route]


# The active ones. The tuple is replaced whole, so threads read it without a lock.
patches: tuple[Counting, ...] = ()

_NO_CALLS = """no calls
The patch cannot see attention that is written as matrix products, as in nn.MultiheadAttention unless
need_weights=False, and in a transformers model with attn_implementation="eager"."""


def count(route: Route) -> None:
    for patch in patches:
        patch.calls[route] += 1


def table(calls: Counter[Route]) -> str:
    lines = [f"{number:>8}  {where}  {why}".rstrip() for (where, why), number in calls.most_common()]
    return "\n".join(lines) or _NO_CALLS
