"""The safetensors files that caches are saved in. docs/python.md describes the format."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

VERSION = 1
_KINDS = ("eaves.KVCache", "eaves.transformers.Cache")

AnyPath: TypeAlias = str | os.PathLike[str]


def _library() -> Any:
    try:
        import safetensors.numpy
    except ImportError as error:
        raise ImportError("saving and loading a cache needs safetensors: pip install safetensors") from error
    return safetensors


def _as_path(path: AnyPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, but got {type(path).__name__}")
    return Path(os.path.expanduser(path))


def write(path: AnyPath, kind: str, description: object, arrays: dict[str, NDArray[Any]]) -> None:
    """Writes beside `path` and then renames, so that it holds either the old file or the whole new one."""
    safetensors = _library()
    target = _as_path(path).resolve()  # A link goes on pointing at the file.
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(
            errno.EISDIR, "a cache is saved as one file, but this names a directory", path
        )
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "there is no such directory to save in", str(target.parent))
    if target.exists() and not target.is_file():
        raise OSError(f"{target} is not an ordinary file, so a cache cannot take its place")
    metadata = {"format": kind, "version": str(VERSION), "cache": json.dumps(description)}
    draft = target.with_name(f".eaves-{os.urandom(8).hex()}.partial")
    try:
        draft.touch(exist_ok=False)
        # Some releases of safetensors make their files private, whatever the umask.
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        safetensors.numpy.save_file(arrays, draft, metadata)
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)
        draft.replace(target)
    except safetensors.SafetensorError as error:
        raise OSError(f"could not write {target}: {error}") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


class Damaged(ValueError):
    """The parts of a file disagree. `opened` adds the file's name."""


class Reader:
    """An open file. Only `array` reads more than its header."""

    def __init__(self, path: Path, file: Any, description: Any) -> None:
        self.path, self.description, self._file = path, description, file
        self._names = set(file.keys())

    def shape(self, name: str, dtype: str, rank: int) -> list[int]:
        """The shape of a tensor that must have this safetensors dtype and rank."""
        if name not in self._names:
            raise Damaged(f"it has no tensor {name!r}")
        part = self._file.get_slice(name)
        shape: list[int] = part.get_shape()
        if (part.get_dtype(), len(shape)) != (dtype, rank):
            raise Damaged(f"{name!r} is {part.get_dtype()} {shape}, but must be {dtype} with {rank} axes")
        return shape

    def array(self, name: str) -> NDArray[Any]:
        array: NDArray[Any] = self._file.get_tensor(name)
        return array


def fields(entry: object, types: Mapping[str, type | tuple[type, ...]]) -> dict[str, Any]:
    """A part of the description, which must have just these fields."""
    if not isinstance(entry, dict) or entry.keys() != types.keys():
        raise Damaged(f"its description needs the fields {', '.join(types)}, but has {entry!r:.200}")
    for name, kinds in types.items():
        if type(entry[name]) not in (kinds if isinstance(kinds, tuple) else (kinds,)):
            raise Damaged(f"its description has {entry[name]!r:.200} as {name}")
    return entry


@contextlib.contextmanager
def opened(path: AnyPath, kind: str) -> Iterator[Reader]:
    """Opens a whole file of this kind, in a version that is known."""
    safetensors, source = _library(), _as_path(path)
    source.open("rb").close()  # For the usual errors, which name the file.
    try:
        with safetensors.safe_open(source, "numpy") as file:
            yield Reader(source, file, _description(source, file.metadata() or {}, kind))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{source} is truncated, damaged or not a safetensors file: {error}") from None
    except Damaged as error:
        raise ValueError(f"{source} is damaged: {error}") from None


def _description(source: Path, metadata: Mapping[str, str], kind: str) -> Any:
    found, version = metadata.get("format"), metadata.get("version", "")
    if found not in _KINDS:
        raise ValueError(f"{source} is a safetensors file, but not a cache that eaves saved")
    if found != kind:
        raise ValueError(f"{source} holds an {found}, not an {kind}; open it with {found}.load")
    if version != str(VERSION):
        raise ValueError(
            f"{source} has format version {version!r:.20}, but this eaves reads version {VERSION}; "
            "if a newer eaves saved it, upgrade"
        )
    try:
        return json.loads(metadata.get("cache", ""))
    except (RecursionError, ValueError):
        raise Damaged("its description is not JSON") from None
