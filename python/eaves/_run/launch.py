"""Becomes the program, so that its process, its signals and its status are those of `python`.

A watcher stays behind to print the report, since the program may end by a signal or by `os._exit`. On
Windows, this process is the watcher and the program its child.
"""

import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from eaves._core import processes
from eaves._run import report, tally


def become(arguments: Sequence[str]) -> NoReturn:
    folder, command = Path(tempfile.mkdtemp(prefix="eaves-run-")), [sys.executable, *arguments]
    if sys.platform == "win32":
        started = time.monotonic()
        try:
            sys.exit(processes.stand_in_for(command, _environment("0 0 0", folder)))
        finally:
            _report(folder, started)

    ours, watchers = socket.socketpair()
    # The watcher is a grandchild, so that the program finds no child that it has not made.
    if (child := os.fork()) == 0:
        try:
            os.setsid()
            if os.fork() == 0:
                ours.close()
                _watch(watchers, folder)
        finally:
            os._exit(0)
    os.waitpid(child, 0)

    ours.set_inheritable(True)
    channel = f"{os.getpid()} {ours.fileno()} {os.fstat(ours.fileno()).st_ino}"
    processes.become(command, _environment(channel, folder))


def _environment(channel: str, folder: Path) -> dict[str, str]:
    search = filter(None, [str(Path(__file__).absolute().with_name("boot")), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(search), tally.VARIABLE: f"{channel} {folder}"}


def _watch(channel: socket.socket, folder: Path) -> None:
    started = time.monotonic()
    # A supervisor may signal every process of a service.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # Whoever is at the other end of a pipe must see the program close it.
    os.closerange(0, 2)
    os.closerange(3, channel.fileno())
    os.closerange(channel.fileno() + 1, min(os.sysconf("SC_OPEN_MAX"), 1 << 20))  # macOS may set no limit
    try:
        channel.recv(1)
    finally:
        _report(folder, started)


def _report(folder: Path, started: float) -> None:
    try:
        text = report.text(tally.read(folder), time.monotonic() - started)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    os.write(2, text.encode(errors="backslashreplace"))
