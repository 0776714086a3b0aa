"""What keeps a pickle readable when the package changes: public names, and a version in each state."""

from collections.abc import Container, Mapping
from typing import Any

_VERSION = 1


def publish(namespace: Mapping[str, Any]) -> None:
    """Makes pickle store a package's exports under its name, not that of the module that defines them."""
    for name in namespace["__all__"]:
        namespace[name].__module__ = namespace["__name__"]


def check_version(target: object, version: int, known: Container[int]) -> None:
    if version not in known:
        kind = type(target).__name__
        raise ValueError(f"this {kind} was pickled in format version {version}; upgrade eaves to open it")


class Versioned:
    """Is pickled as a version and its attributes. One that is added later needs a default in the class."""

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        return _VERSION, vars(self)

    def __setstate__(self, state: tuple[int, dict[str, Any]] | dict[str, Any]) -> None:
        # The first releases stored the attributes alone.
        version, attributes = (1, state) if isinstance(state, dict) else state
        check_version(self, version, range(1, _VERSION + 1))
        vars(self).update(attributes)
