"""Packages that the command line uses when they are installed."""

import importlib
import importlib.util
from typing import Any

from eaves._bench.errors import UsageError


def installed(*names: str) -> bool:
    return all(importlib.util.find_spec(name) is not None for name in names)


def check_installed(name: str, purpose: str) -> None:
    if not installed(name):
        raise UsageError(f"{purpose} needs the package {name}: pip install {name}")


def require(name: str, purpose: str) -> Any:
    check_installed(name, purpose)
    return importlib.import_module(name)
