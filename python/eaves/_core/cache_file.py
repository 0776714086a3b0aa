"""The safetensors files that caches are saved in. docs/python.md describes the format."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from eaves._core.files import replacing

VERSION = 2
VERSIONS = (1, VERSION)
_DTYPES = {"uint8": "U8", "int64": "I64", "float32": "F32", "float64": "F64"}
_KINDS = ("eaves.KVCache", "eaves.transformers.Cache")

AnyPath: TypeAlias = str | os.PathLike[str]


def _library() -> Any:
    try:
        import safetensors
    except ImportError as error:
        raise ImportError("loading a cache needs safetensors: pip install safetensors") from error
    return safetensors


def _as_path(path: AnyPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, but got {type(path).__name__}")
    return Path(os.path.expanduser(path))


def write(path: AnyPath, kind: str, description: object, arrays: dict[str, NDArray[Any]]) -> None:
    """Afterwards `path` holds either the old file or the whole new one."""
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
    metadata["checksum"] = _checksum(metadata, {name: _digest(array) for name, array in arrays.items()})
    with replacing(target) as file:
        _serialise(file, arrays, metadata)


def _serialise(file: BinaryIO, arrays: Mapping[str, NDArray[Any]], metadata: dict[str, str]) -> None:
    """The library would either copy the arrays, or use a temporary file of its own that a kill leaves."""
    header: dict[str, Any] = {"__metadata__": metadata}
    # The widest types come first, so that each array is aligned.
    names, end = sorted(arrays, key=lambda name: -arrays[name].itemsize), 0
    for name in names:
        array, start, end = arrays[name], end, end + arrays[name].nbytes
        header[name] = {
            "dtype": _DTYPES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(_bytes_of(arrays[name]))


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _digest(array: NDArray[Any]) -> str:
    shape = ",".join(map(str, array.shape))
    return f"{_DTYPES[array.dtype.name]} {shape} {hashlib.sha256(_bytes_of(array)).hexdigest()}"


def _checksum(metadata: Mapping[str, str], digests: Mapping[str, str]) -> str:
    lines = [metadata[name] for name in ("format", "version", "cache")]
    lines += [f"{name} {digests[name]}" for name in sorted(digests)]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


class Damaged(ValueError):
    """The parts of a file disagree. `opened` adds the file's name."""


class Reader:
    """An open file. Only `array` reads more than its header."""

    def __init__(self, path: Path, file: Any, kind: str) -> None:
        self.path, self._file, self._metadata = path, file, file.metadata() or {}
        self.version = _version(path, self._metadata, kind)
        try:
            self.description = json.loads(self._metadata.get("cache", ""))
        except (RecursionError, ValueError):
            raise Damaged("its description is not JSON") from None
        self._names = set(file.keys())
        self._digests: dict[str, str] = {}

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
        if self.version > 1 and name not in self._digests:
            self._digests[name] = _digest(array)
        return array

    def verify(self) -> None:
        """Checks the arrays that were read, and any others, against the checksum."""
        if self.version == 1 and "checksum" not in self._metadata:
            return
        for name in self._names - self._digests.keys():
            if self._file.get_slice(name).get_dtype() in _DTYPES.values():
                self.array(name)
        is_whole = self._digests.keys() == self._names
        if not is_whole or _checksum(self._metadata, self._digests) != self._metadata.get("checksum"):
            raise Damaged("its contents do not match its checksum")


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
    """Opens a whole file of this kind, in a version that is known. Its checksum is checked on leaving."""
    safetensors, source = _library(), _as_path(path)
    source.open("rb").close()  # For the usual errors, which name the file.
    try:
        with safetensors.safe_open(source, "numpy") as file:
            yield (reader := Reader(source, file, kind))
            reader.verify()
    except safetensors.SafetensorError as error:
        raise ValueError(f"{source} is truncated, damaged or not a safetensors file: {error}") from None
    except Damaged as error:
        raise ValueError(f"{source} is damaged: {error}") from None


def _version(source: Path, metadata: Mapping[str, str], kind: str) -> int:
    found, version = metadata.get("format"), metadata.get("version", "")
    if found not in _KINDS:
        raise ValueError(f"{source} is a safetensors file, but not a cache that eaves saved")
    if found != kind:
        raise ValueError(f"{source} holds an {found}, not an {kind}; open it with {found}.load")
    if version not in map(str, VERSIONS):
        raise ValueError(
            f"{source} has format version {version!r:.20}, but this eaves reads 1 to {VERSION}; "
            "if a newer eaves saved it, upgrade"
        )
    return int(version)
