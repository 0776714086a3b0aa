"""Tells a model's folder from its name on the hub."""

import os
import re
from pathlib import Path

from eaves._bench.errors import UsageError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def located(name: str) -> str:
    """What to give transformers. It would take a wrong path for a name, and blame that name's characters."""
    path = Path(os.path.expanduser(name))
    if (path / "config.json").is_file():
        return str(path)
    if path.is_dir():
        cause = f"the folder {path.resolve()} has no config.json"
    elif path.exists():
        cause = "it is a file; name the folder that holds config.json and the weights"
    elif not _HUB_NAME.fullmatch(name):
        cause = f"there is no folder {path.resolve()}"
    else:
        return name
    raise UsageError(f"cannot load the model {name!r}: {cause}")
