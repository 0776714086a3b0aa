"""`eaves ggml`."""

import argparse
import os
import sys

from eaves._bench.errors import UsageError
from eaves._core.libraries import ggml_plugin
from eaves.cli.ggml import compare, launch
from eaves.cli.report import Report
from eaves.cli.spelling import positive

SUMMARY = "run llama.cpp, or another program that uses ggml, with eaves's attention"
_EXAMPLE = "eaves ggml -- llama-server -m model.gguf"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"example: {_EXAMPLE}"
    job = parser.add_mutually_exclusive_group()
    job.add_argument("--path", action="store_true", help="print the plug-in's path, for GGML_BACKEND_PATH")
    job.add_argument(
        "--env", action="store_true", help="print the variables that it would set, as NAME=value"
    )
    job.add_argument(
        "--compare", action="store_true", help="run the llama-bench command with and without the plug-in"
    )
    parser.add_argument(
        "--rounds",
        type=positive,
        metavar="N",
        help=f"how often --compare runs each (default: {compare.ROUNDS})",
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, help="after --, the program and its arguments")


def run(args: argparse.Namespace) -> Report | int:
    """A report, or the status to end with."""
    command = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not args.compare and (args.rounds or args.form != "text"):
        raise UsageError("--rounds, --json and --markdown need --compare")
    if args.path or args.env:
        if command:
            raise UsageError(f"{'--path' if args.path else '--env'} runs no program, but got {command[0]!r}")
        lines = [str(ggml_plugin())] if args.path else map("=".join, launch.variables().items())
        sys.stdout.buffer.writelines(os.fsencode(line) + b"\n" for line in lines)
        sys.stdout.flush()
        return 0
    if args.compare:
        if not command:
            raise UsageError(
                "needs a llama-bench command, as in: eaves ggml --compare -- llama-bench -m model.gguf"
            )
        return compare.run(command, args.rounds or compare.ROUNDS)
    if not command:
        raise UsageError(f"needs --path, --env or a program, as in: {_EXAMPLE}")
    launch.run(command)
