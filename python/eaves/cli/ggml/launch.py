"""Running a program with the plug-in loaded."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from eaves._bench.errors import UsageError
from eaves._core.libraries import GGML_PLUGIN, ggml_plugin

VARIABLE = "GGML_BACKEND_PATH"
FLASH_ATTENTION = ("-fa", "--flash-attn")
_OLLAMA_SWITCH = "OLLAMA_FLASH_ATTENTION"
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as in a shell


def variables() -> dict[str, str]:
    """Those that put the plug-in into a program which is started from this environment."""
    path, other = ggml_plugin(), os.environ.get(VARIABLE)
    if other and Path(other).name != path.name:
        raise UsageError(f"{VARIABLE} already names {other!r}, and ggml loads only one plug-in that way")
    if unusable := set(str(path)) & set(":;\n"):
        raise UsageError(f"the loader cannot preload {str(path)!r}, whose path has {min(unusable)!r} in it")
    # ggml looks for plug-ins only if its CPU back end is one too. Preloaded, ours starts by itself.
    ours = {VARIABLE: str(path), "LD_PRELOAD": ":".join([*_other_preloads(), str(path)])}
    if " " in str(path):  # which parts the entries of LD_PRELOAD, but not those of LD_LIBRARY_PATH
        ours["LD_PRELOAD"] = ":".join([*_other_preloads(), path.name])
        ours["LD_LIBRARY_PATH"] = ":".join(
            filter(None, [str(path.parent), os.environ.get("LD_LIBRARY_PATH")])
        )
    return ours | {_OLLAMA_SWITCH: os.environ.get(_OLLAMA_SWITCH, "1")}


def stock_environment() -> dict[str, str]:
    """This process's, without the plug-in."""
    others = {name: value for name, value in os.environ.items() if name != VARIABLE}
    return others | {"LD_PRELOAD": ":".join(_other_preloads())}


def _other_preloads() -> list[str]:
    entries = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    return [entry for entry in entries if Path(entry).name != GGML_PLUGIN]


def has_option(command: Sequence[str], names: Sequence[str]) -> bool:
    """llama.cpp reads underscores in a long option as hyphens."""
    return any(word.replace("_", "-") in names for word in command[1:])


def run(command: list[str]) -> int:
    """Becomes the program, so that a supervisor's signals reach it. Returns only if it cannot start."""
    environment, name = os.environ | variables(), command[0]
    # Its default is off in older releases, and it reads no variables.
    if Path(name).name.startswith("llama-bench") and not has_option(command, FLASH_ATTENTION):
        command = [*command, "-fa", "1"]
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(name, command, environment)
    except OSError as error:
        print(f"eaves ggml: error: cannot run {name!r}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
