"""`eaves onnx`."""

import argparse
import os
import sys
from pathlib import Path

from eaves._bench.errors import UsageError
from eaves._bench.optional import installed
from eaves._core.libraries import onnx_operators
from eaves.cli import destination

SUMMARY = "rewrite an ONNX model so that eaves computes its attention, for programs in any language"
_EXAMPLE = "eaves onnx model.onnx fast.onnx"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"example: {_EXAMPLE}"
    parser.add_argument("--path", action="store_true", help="print the library for RegisterCustomOpsLibrary")
    parser.add_argument(
        "source", nargs="?", type=Path, metavar="IN.onnx", help="the model, which is only read"
    )
    parser.add_argument("target", nargs="?", type=Path, metavar="OUT.onnx", help="the file to write")


def run(args: argparse.Namespace) -> int:
    if args.path:
        if args.source is not None:
            raise UsageError(f"--path takes no model, but got {str(args.source)!r}")
        sys.stdout.buffer.write(os.fsencode(onnx_operators()) + b"\n")
        sys.stdout.flush()
        return 0
    if args.target is None:
        raise UsageError(f"needs --path, or a model and the file to write, as in: {_EXAMPLE}")
    if not installed("onnx_ir"):
        raise UsageError("rewriting needs the package onnx-ir: pip install onnx-ir")
    from eaves._onnx import files

    destination.check(args.target)
    print(files.convert(args.source, args.target).text(), flush=True)
    return 0
