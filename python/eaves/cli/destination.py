"""The files that a command writes."""

import os
from pathlib import Path

from eaves._bench.errors import UsageError
from eaves._core.files import replacing


def check(path: Path) -> None:
    """Fails before the measuring, not after it."""
    folder = path.resolve().parent
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is not a regular file")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write {path}: {folder} is not a writable folder")


def write(path: Path, text: str) -> None:
    with replacing(path.resolve()) as file:
        file.write(text.encode())
