"""Running a program with the plug-in loaded and flash attention on."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import eaves
from eaves._bench.errors import UsageError

VARIABLE = "GGML_BACKEND_PATH"
FLASH_ATTENTION = ("-fa", "--flash-attn")
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as in a shell


def plugin() -> Path:
    path = Path(eaves.__file__).absolute().with_name("libeaves_ggml.so")
    if not path.is_file():
        raise UsageError(f"the plug-in, which needs 64-bit Linux, is not installed: there is no {path}")
    return path


def environment() -> dict[str, str]:
    """This process's, with the plug-in."""
    other = os.environ.get(VARIABLE)
    if other and Path(other).name != plugin().name:
        raise UsageError(f"{VARIABLE} already names {other!r}, and ggml loads only one plug-in that way")
    return os.environ | {VARIABLE: str(plugin())}


def has_option(command: Sequence[str], names: Sequence[str]) -> bool:
    """llama.cpp reads underscores in a long option as hyphens."""
    return any(word.replace("_", "-") in names for word in command[1:])


def run(command: list[str]) -> int:
    """Becomes the program, so that a supervisor's signals reach it. Returns only if it cannot start."""
    variables, name = environment(), command[0]
    if not has_option(command, FLASH_ATTENTION):
        variables.setdefault("LLAMA_ARG_FLASH_ATTN", "on")
        if Path(name).name.startswith("llama-bench"):  # which reads no variables
            command = [*command, "-fa", "1"]
    # A llama.cpp with its CPU back end linked in looks for plug-ins only to resolve an option that names a
    # device or a buffer type. This override matches no tensor.
    if not has_option(command, ("-ot", "--override-tensor")):
        variables.setdefault("LLAMA_ARG_OVERRIDE_TENSOR", "^$=CPU")
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(name, command, variables)
    except OSError as error:
        print(f"eaves ggml: error: cannot run {name!r}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
