"""How the command line words a failure."""


class UsageError(Exception):
    """A request that cannot be served; its message is shown without a traceback."""


def one_line(error: Exception) -> str:
    """Somebody else's exception, short enough for a note under a table."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= 200 else text[:197] + "..."
