"""`eaves run`."""

import argparse
import os
import re

from eaves._bench.errors import UsageError
from eaves._run import launch

SUMMARY = "run a Python program as it is, with eaves's attention in torch, ONNX Runtime and llama-cpp-python"
_EXAMPLES = "eaves run app.py, or: eaves run -m package"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "eaves run SCRIPT [ARGS ...]\n       eaves run -m MODULE [ARGS ...]"
    parser.add_argument("program", nargs="*", metavar="...", help="what you would type after `python`")


def run(args: argparse.Namespace) -> int:
    """Does not return: the program replaces this process."""
    if not args.program:
        raise UsageError(f"needs a program, as in: {_EXAMPLES}")
    if re.fullmatch(r"python[\d.]*", args.program[0]) and not os.path.exists(args.program[0]):
        raise UsageError(f"takes the place of {args.program[0]}, so leave that out: {_EXAMPLES}")
    launch.become(args.program)
