"""Running a program with the plug-in loaded, which the native launcher does."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from eaves._bench.errors import UsageError
from eaves._core import processes
from eaves._core.libraries import GGML_PLUGIN, ggml_launcher


def variables() -> dict[str, str]:
    """Those that put the plug-in into a program which is started from this environment."""
    done = subprocess.run([ggml_launcher(), "--env"], capture_output=True, check=False)
    if done.returncode:
        raise UsageError(os.fsdecode(done.stderr).removeprefix("eaves-ggml: error: ").strip())
    lines = os.fsdecode(done.stdout).split("\n")[:-1]
    return {name: value for name, _, value in (line.partition("=") for line in lines)}


def stock_environment() -> dict[str, str]:
    """This process's, without the plug-in."""
    others = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
    preloads = others.get("LD_PRELOAD", "").replace(":", " ").split()
    return others | {"LD_PRELOAD": ":".join(entry for entry in preloads if Path(entry).name != GGML_PLUGIN)}


def run(command: Sequence[str]) -> NoReturn:
    processes.become([str(ggml_launcher()), "--", *command], os.environ)
