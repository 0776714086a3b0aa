"""What each process of a program has counted, in files that stay right however it ends.

A process has two: the numbers, which it maps into memory, and their keys, one to a line.
"""

import contextlib
import json
import mmap
import os
import sys
import threading
import time
from array import array
from collections.abc import Callable
from pathlib import Path

# The main process, its channel to the watcher, that channel's inode, and the folder of these files.
VARIABLE = "EAVES_RUN"
# A host, and what is counted there.
Key = tuple[str, str]
SECONDS = "seconds"
LIFETIME: Key = ("", SECONDS)
_SLOTS = 4096


class Tally:
    def __init__(self, started: float) -> None:
        self._folder = Path(os.environ[VARIABLE].split(" ", 3)[3])
        # Functions that give a total since the process began, and what each gave last.
        self._meters: dict[Key, Callable[[], float]] = {}
        self._last: dict[Key, float] = {}
        self._begin(started)
        if sys.platform != "win32":
            os.register_at_fork(before=self.update, after_in_child=lambda: self._begin(time.monotonic()))

    def _begin(self, started: float) -> None:
        self._started, self._lock = started, threading.RLock()
        self._path = self._folder / os.urandom(8).hex()
        self._slots: dict[Key, int] = {}
        self._numbers: memoryview[float] | None = None

    def add(self, key: Key, amount: float = 1) -> None:
        # The report may be over, and its folder gone.
        with self._lock, contextlib.suppress(OSError):
            if self._numbers is None:
                with self._path.with_suffix(".numbers").open("x+b") as file:
                    file.write(bytes(8 * _SLOTS))
                    file.flush()
                    self._numbers = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
            if key not in self._slots and len(self._slots) < _SLOTS:
                with self._path.with_suffix(".keys").open("a", encoding="ascii") as file:
                    file.write(json.dumps(key) + "\n")
                self._slots[key] = len(self._slots)
            if key in self._slots:
                self._numbers[self._slots[key]] += amount

    def follow(self, key: Key, meter: Callable[[], float]) -> None:
        """Each `update` adds what the meter has gained."""
        with self._lock:
            self._meters[key], self._last[key] = meter, meter()

    def update(self) -> None:
        with self._lock:
            for key, meter in self._meters.items():
                if (total := meter()) != self._last[key]:
                    self.add(key, total - self._last[key])
                    self._last[key] = total
            if self._slots:
                now = time.monotonic()
                self.add(LIFETIME, now - self._started)
                self._started = now


def read(folder: Path) -> list[dict[Key, float]]:
    """Each process's counts."""
    tallies = []
    for path in folder.glob("*.keys"):
        keys = map(json.loads, path.read_text(encoding="ascii").split("\n")[:-1])
        numbers = array("d", path.with_suffix(".numbers").read_bytes())
        tallies.append({(host, what): number for (host, what), number in zip(keys, numbers, strict=False)})
    return tallies
