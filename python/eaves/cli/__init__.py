"""The `eaves` command. Only `main` is public; the modules of this package may change in any release."""

import argparse
import os
import sys
from collections.abc import Sequence

import eaves
from eaves._bench.errors import UsageError
from eaves.cli import bench, check, explain, ggml, onnx, roofline, run, spelling
from eaves.cli.report import show

__all__ = ["main"]

_REPORTING = {"check": check, "bench": bench, "roofline": roofline, "explain": explain, "ggml": ggml}
_COMMANDS = {"run": run, **_REPORTING, "onnx": onnx}
_WRONG_ANSWER, _BAD_REQUEST, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="eaves", description="Exact, fused attention for CPUs.")
    parser.add_argument("--version", action="version", version=f"eaves {eaves.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        module.add_arguments(command)
        command.set_defaults(run=module.run, form="text")
        if name in _REPORTING:
            output = command.add_argument_group("output").add_mutually_exclusive_group()
            for form, text in (("json", "print one JSON object"), ("markdown", "print Markdown")):
                output.add_argument(
                    f"--{form}", dest="form", action="store_const", const=form, default="text", help=text
                )
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    """Another program's arguments and the names of files stay as typed."""
    if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
        return argparse.Namespace(command="run", run=run.run, program=words[1 + (words[1:2] == ["--"]) :])
    return _parser().parse_args(
        words if words[:1] in (["ggml"], ["onnx"]) else spelling.with_whole_lists(words)
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line and returns its exit status: 1 for a wrong answer, 2 for a bad request.

    `run SCRIPT` and `ggml -- PROGRAM` do not return: the program replaces this process.
    """
    args = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        report = args.run(args)
        if isinstance(report, int):
            return report
        show(report, args.command, args.form)
    except BrokenPipeError:
        # Python flushes stdout once more at exit, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (UsageError, ValueError, TypeError, OSError, MemoryError) as error:
        print(f"eaves {args.command}: error: {str(error) or type(error).__name__}", file=sys.stderr)
        return _BAD_REQUEST
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0 if report.ok else _WRONG_ANSWER
