"""What every call that torch has to see shares: the operators, their derivative and dropout's seeds."""

from eaves._torch import versions  # noqa: F401  It refuses an old torch, before any module here can fail on one.
