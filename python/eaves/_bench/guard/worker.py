"""A second Python process that runs calls for this one, and whose crashes and hangs become exceptions."""

import contextlib
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any, TypeVar, cast

from eaves._bench.errors import ContenderError

Result = TypeVar("Result")
# A new interpreter, because the thread pools of this one would not survive a fork.
_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from eaves._bench.guard.server import serve; serve()"
_POSTED_SECONDS = 600.0
_POLL_SECONDS = 0.2
_CLOSED = object()


class Worker:
    """Starts on first use, and anew after a crash. Functions travel by name, and values as pickles."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._posted = 0

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def post(self, function: Callable[..., object], *arguments: object) -> None:
        """Starts a preparation. The next `call` waits for it, outside its own time limit."""
        self._send(function, arguments, _POSTED_SECONDS)
        self._posted += 1

    def call(self, seconds: float, function: Callable[..., Result], *arguments: object) -> Result:
        """Raises `ContenderError` if the function raises, ends its process or outlasts `seconds`."""
        try:
            while self._posted:
                self._posted -= 1
                if isinstance(prepared := self._receive(_POSTED_SECONDS), ContenderError):
                    raise prepared
            self._send(function, arguments, seconds)
            outcome = self._receive(seconds)
        except BaseException:
            self.stop()
            raise
        if isinstance(outcome, ContenderError):
            raise outcome
        return cast(Result, outcome)

    def stop(self) -> None:
        process, self._process, self._posted = self._process, None, 0
        if process is not None:
            process.kill()
            process.wait()
            with contextlib.suppress(OSError):
                cast(IO[bytes], process.stdin).close()

    def _send(self, function: Callable[..., object], arguments: tuple[object, ...], seconds: float) -> None:
        if self._process is None:
            command = [sys.executable, "-c", _BOOT, *map(str, sys.path)]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._replies = queue.SimpleQueue()
            threading.Thread(target=_relay, args=(self._process.stdout, self._replies), daemon=True).start()
        requests = cast(IO[bytes], self._process.stdin)
        with contextlib.suppress(OSError):  # it has died, and `_receive` will say how
            requests.write(pickle.dumps((function, arguments, seconds)))
            requests.flush()

    def _receive(self, seconds: float) -> object:
        assert self._process is not None
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                if (reply := self._replies.get(timeout=_POLL_SECONDS)) is not _CLOSED:
                    return reply
            # The pipe alone cannot tell: a kernel's own children may hold it open.
            if (status := self._process.poll()) is not None:
                raise ContenderError("crashed", f"it CRASHED its process ({_cause(status)})")
        raise ContenderError("hung", f"it HUNG: no answer in {seconds:.0f} s (see --timeout)")


def _relay(pipe: IO[bytes], replies: "queue.SimpleQueue[Any]") -> None:
    """Runs on a thread, because not every system can wait for a pipe with a time limit."""
    with pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            replies.put(pickle.load(pipe))
    replies.put(_CLOSED)


def _cause(status: int) -> str:
    names = {-number: number.name for number in signal.Signals}
    return names.get(status, f"exit status {status}")
