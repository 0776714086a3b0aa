"""The command's side of the guard: which worker runs which contenders."""

import atexit
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from eaves.cli.contenders import installed_peers, user
from eaves.cli.contenders.forms import Contender
from eaves.cli.errors import ContenderError
from eaves.cli.guard import stage
from eaves.cli.guard.worker import Worker
from eaves.cli.workloads import Workload

Result = TypeVar("Result")
_CLEAR_SECONDS = 30.0


class Host:
    """A worker and its contenders. When one of them ruins the worker, the others get a new one."""

    def __init__(self, worker: Worker, contenders: Sequence[Contender]) -> None:
        self.contenders = contenders
        self._worker = worker
        self._scene: tuple[Workload, int] | None = None

    @contextlib.contextmanager
    def staging(self, w: Workload, threads: int) -> Iterator[None]:
        """The worker makes its inputs while the command makes its own."""
        self._scene = (w, threads)
        self._worker.post(stage.prepare, w, threads)
        yield
        if self._worker.is_running:
            with contextlib.suppress(ContenderError):  # every timing is in by now
                self._worker.call(_CLEAR_SECONDS, stage.clear)

    def ask(self, seconds: float, function: Callable[..., Result], *arguments: object) -> Result:
        if not self._worker.is_running and self._scene:
            self._worker.post(stage.prepare, *self._scene)
        try:
            return self._worker.call(seconds, function, *arguments)
        except ContenderError as error:
            if error.kind == "modified":
                self._worker.stop()
            raise


class KernelHost(Host):
    """A user's kernel has a process to itself: it may patch libraries, or leave threads running."""

    def __init__(self, worker: Worker, name: str) -> None:
        super().__init__(worker, [user.contender(name)])
        self._name = name
        self._unloadable: ContenderError | None = None

    def ask(self, seconds: float, function: Callable[..., Result], *arguments: object) -> Result:
        # An import that fails is tried once, since it may take the whole time limit.
        if self._unloadable is None:
            try:
                super().ask(seconds, user.load, self._name)
            except ContenderError as error:
                self._unloadable = ContenderError("import", f"it cannot be imported: {error.reason}")
        if self._unloadable is not None:
            raise self._unloadable
        return super().ask(seconds, function, *arguments)


@contextlib.contextmanager
def hosts(kernels: Sequence[str]) -> Iterator[list[Host]]:
    peers = [contender for peer in installed_peers() for contender in peer.contenders()]
    found = [Host(_peers_worker(), peers)] if peers else []
    with contextlib.ExitStack() as cleanup:
        for name in dict.fromkeys(kernels):
            worker = Worker()
            cleanup.callback(worker.stop)
            found.append(KernelHost(worker, name))
        yield found


@functools.cache
def _peers_worker() -> Worker:
    """The peers share one, which stays for the next command of this process: importing them takes seconds."""
    worker = Worker()
    atexit.register(worker.stop)
    return worker
