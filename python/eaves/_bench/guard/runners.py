"""The command's side of the guard: which worker runs which contenders."""

import atexit
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from eaves._bench.errors import ContenderError
from eaves._bench.guard import tasks
from eaves._bench.guard.worker import Worker
from eaves._bench.machine import set_torch_threads
from eaves._bench.peers import PeerOptions, installed_peers, llama_cpp, user
from eaves._bench.peers.forms import Contender
from eaves._bench.workloads import Workload

Result = TypeVar("Result")
_CLEAR_SECONDS = 30.0


class Runner:
    """A worker and its contenders. When one of them ruins the worker, the others get a new one."""

    library = form = "peers"  # what a failure to load them goes under

    def __init__(self, worker: Worker, contenders: Sequence[Contender]) -> None:
        self._contenders = contenders
        self._worker = worker
        self._workload: tuple[Workload, int] | None = None

    def contenders(self, seconds: float) -> Sequence[Contender]:
        """Raises `ContenderError` if they cannot be loaded in `seconds`."""
        return self._contenders

    @contextlib.contextmanager
    def prepared(self, w: Workload, threads: int) -> Iterator[None]:
        """The worker makes its inputs while the command makes its own."""
        self._workload = (w, threads)
        self._worker.post(tasks.prepare, w, threads)
        yield
        if self._worker.is_running:
            with contextlib.suppress(ContenderError):  # every timing is in by now
                self._worker.call(_CLEAR_SECONDS, tasks.clear)

    def ask(self, seconds: float, function: Callable[..., Result], *arguments: object) -> Result:
        if not self._worker.is_running and self._workload:
            self._worker.post(tasks.prepare, *self._workload)
        try:
            return self._worker.call(seconds, function, *arguments)
        except ContenderError as error:
            if error.kind == "modified":
                self._worker.stop()
            raise


class UserRunner(Runner):
    """Code that the user names has a process to itself: it may patch libraries, or leave threads running."""

    def __init__(self, worker: Worker, library: str, form: str, load: Callable[[], list[Contender]]) -> None:
        super().__init__(worker, [])
        self.library, self.form, self._load = library, form, load
        self._unloadable: ContenderError | None = None

    def contenders(self, seconds: float) -> Sequence[Contender]:
        # An import that fails is tried once, since it may take the whole time limit.
        if self._unloadable is None:
            try:
                return self.ask(seconds, self._load)
            except ContenderError as error:
                self._unloadable = ContenderError("import", f"it cannot be imported: {error.reason}")
        raise self._unloadable


@contextlib.contextmanager
def runners(peer_options: PeerOptions) -> Iterator[list[Runner]]:
    peers = [
        contender for peer in installed_peers() for contender in peer.contenders(peer_options.may_compile)
    ]
    found = [Runner(_peers_worker(), peers)] if peers else []
    named = [(x, "yours", functools.partial(user.contenders, x)) for x in dict.fromkeys(peer_options.kernels)]
    if peer_options.ggml:
        named.insert(0, (llama_cpp.NAME, "flash", functools.partial(llama_cpp.contenders, peer_options.ggml)))
    with contextlib.ExitStack() as cleanup:
        for library, form, load in named:
            worker = Worker()
            cleanup.callback(worker.stop)
            found.append(UserRunner(worker, library, form, load))
        yield found


def start_peers() -> None:
    """Lets their worker import torch while the command does."""
    if installed_peers():
        _peers_worker().post(set_torch_threads, 1)


@functools.cache
def _peers_worker() -> Worker:
    """The peers share one, which stays for the next command of this process: importing them takes seconds."""
    worker = Worker()
    atexit.register(worker.stop)
    return worker
