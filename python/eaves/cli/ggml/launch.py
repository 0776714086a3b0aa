"""Running a program with the plug-in loaded and flash attention on."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import eaves
from eaves.cli.errors import UsageError

VARIABLE = "GGML_BACKEND_PATH"
FLASH_ATTENTION = ("-fa", "--flash-attn")
_NOT_EXECUTABLE, _NOT_FOUND, _SIGNALLED = 126, 127, 128  # as in a shell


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
    """Returns the program's status."""
    variables, name = environment(), command[0]
    if not has_option(command, FLASH_ATTENTION):
        variables.setdefault("LLAMA_ARG_FLASH_ATTN", "on")
        if Path(name).name.startswith("llama-bench"):  # which reads no variables
            command = [*command, "-fa", "1"]
    # A llama.cpp with its CPU back end linked in looks for plug-ins only to resolve an option that names a
    # device or a buffer type. This override matches no tensor.
    if not has_option(command, ("-ot", "--override-tensor")):
        variables.setdefault("LLAMA_ARG_OVERRIDE_TENSOR", "^$=CPU")
    with tempfile.NamedTemporaryFile(prefix="eaves-ggml-") as receipt:
        try:
            status = _wait_for(command, variables | {"EAVES_GGML_RECEIPT": receipt.name})
        except OSError as error:
            print(f"eaves ggml: error: cannot run {name!r}: {error.strerror}", file=sys.stderr)
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        if not receipt.read(1):
            print(
                f"eaves: {name!r} never loaded the plug-in, as ggml_backend_load_all() would", file=sys.stderr
            )
    return status if status >= 0 else _SIGNALLED - status


def _wait_for(command: list[str], variables: dict[str, str]) -> int:
    """Passes signals on, so that this process can be stopped as if it were the program."""
    from_keyboard = (signal.SIGINT, signal.SIGQUIT)
    numbers = (*from_keyboard, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    program: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, _: object) -> None:
        if program is None:
            early.append(number)
        # A terminal has sent it to both, and llama-server takes a second interrupt as an order to abort.
        elif not (number in from_keyboard and _is_in_foreground()):
            program.send_signal(number)

    # One that is ignored, as under nohup, stays so for the program.
    before = {n: signal.signal(n, forward) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        # Descriptors that the shell opened, as for `-f <(...)`, must reach the program.
        program = subprocess.Popen(command, env=variables, close_fds=False)
        for number in early:
            program.send_signal(number)
        return program.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
