"""What Python runs first in each process of `eaves run`, which puts this folder on PYTHONPATH.

It imports nothing of eaves until the program has imported a host.
"""

import _thread
import atexit
import os
import sys
import time

HOSTS = ("torch", "onnxruntime", "llama_cpp")
STARTED = time.monotonic()


class Hook:
    """Finds nothing by itself. It patches each host once that has been imported."""

    def __init__(self) -> None:
        self.waiting: list[str] = []
        # For each thread, how many modules of hosts and of eaves are half imported. A patch may need any.
        self.unfinished: dict[int, int] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in HOSTS and name.partition(".")[0] != "eaves":
            return None
        finders: list = sys.meta_path[sys.meta_path.index(self) + 1 :]  # type: ignore[type-arg,arg-type]
        specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        # Only a loader that belongs to this one module can be changed.
        if spec is None or getattr(spec.loader, "name", None) != name:
            return spec

        def exec_module(module: object) -> None:
            del spec.loader.exec_module
            thread = _thread.get_ident()
            self.unfinished[thread] = self.unfinished.get(thread, 0) + 1
            try:
                spec.loader.exec_module(module)
                self.waiting += [name] * (name in HOSTS)
            finally:
                self.unfinished[thread] -= 1
            if self.waiting and not self.unfinished[thread]:
                self.patch()

        spec.loader.exec_module = exec_module
        return spec

    def patch(self) -> None:
        names, self.waiting = self.waiting, []
        try:
            from eaves._run import hosts
        except ImportError:  # The program has started a Python that lacks eaves.
            return
        for name in names:
            hosts.patch(name, STARTED)


def wait_for_report(process: int, channel: int, inode: int) -> None:
    """So that it comes before the shell's prompt. The program may have reused the channel's number."""
    try:
        if os.getpid() == process and os.fstat(channel).st_ino == inode:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                if not getattr(stream, "closed", False):
                    stream.flush()
            os.write(channel, b".")
            os.read(channel, 1)
    except (OSError, AttributeError):
        pass


def start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    if "EAVES_RUN" in os.environ:
        sys.meta_path.insert(0, Hook())  # type: ignore[arg-type]
        # It is registered first, and so runs last.
        atexit.register(wait_for_report, *map(int, os.environ["EAVES_RUN"].split(" ", 3)[:3]))

    # This module hides the one that Python would have run.
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    start()
