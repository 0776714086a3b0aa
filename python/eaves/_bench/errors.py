"""How the command line words a failure."""

from typing import Literal

Kind = Literal["wrong", "raised", "import", "hung", "modified", "crashed", "unsupported", "skipped"]


class UsageError(Exception):
    """A request that cannot be served; its message is shown without a traceback."""


class ContenderError(Exception):
    """Why one contender cannot be timed. The command goes on without it."""

    def __init__(self, kind: Kind, reason: str) -> None:
        super().__init__(kind, reason)
        self.kind, self.reason = kind, reason


def one_line(error: BaseException) -> str:
    """Somebody else's exception, short enough for a note under a table, and without control characters."""
    words = " ".join(f"{type(error).__name__}: {error}".split())
    text = "".join(letter if letter.isprintable() else "?" for letter in words)
    return text if len(text) <= 200 else text[:197] + "..."
