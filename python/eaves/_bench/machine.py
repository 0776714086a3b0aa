"""The machine and the software that a result was measured on."""

import platform
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

import eaves
from eaves import _native
from eaves._bench.optional import installed

_PACKAGES = ("eaves", "numpy", "torch", "onnxruntime", "openvino", "transformers")


@dataclass(frozen=True)
class Machine:
    cpu: str
    backend: str
    threads: int
    packages: dict[str, str]

    def describe(self, counts: Sequence[int] = ()) -> str:
        """`counts` are those of a run with several numbers of threads."""
        threads = threads_text(*counts or [self.threads])
        packages = ", ".join(f"{name} {version}" for name, version in self.packages.items())
        return f"{self.cpu}, {self.backend} back end, {threads}; {packages}."


def threads_text(*counts: int) -> str:
    return "1 thread" if counts == (1,) else f"{', '.join(map(str, counts))} threads"


def most_threads() -> int:
    """eaves's own limit, or EAVES_NUM_THREADS: what it grants a call that has work for any number."""
    plenty = 1 << 13
    x = np.broadcast_to(np.zeros((64, 64), np.float32), (plenty, 1, 64, 64))
    return eaves.explain(x, x, x, threads=plenty).threads


def set_up(threads: int | None) -> Machine:
    """Gives torch the thread count that everything else in the run gets, and describes the result."""
    threads = threads or _native.default_threads()
    set_torch_threads(threads)
    one = np.zeros((1, 1), np.float32)
    packages = {name: _package_version(name) for name in _PACKAGES if installed(name)}
    return Machine(_cpu_name(), eaves.explain(one, one, one).backend, threads, packages)


def set_torch_threads(threads: int) -> None:
    if installed("torch"):
        import torch

        torch.set_num_threads(threads)


def _package_version(name: str) -> str:
    if name == "eaves":
        return eaves.__version__
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:  # a build under another name, such as onnxruntime-gpu
        return "of unknown version"


def _cpu_name() -> str:
    name = ""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        name = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    elif (info := Path("/proc/cpuinfo")).exists():
        lines = info.read_text().splitlines()
        name = next((line.partition(":")[2] for line in lines if line.startswith("model name")), "")
    return name.strip() or platform.processor() or platform.machine()
