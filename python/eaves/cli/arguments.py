"""The options that several commands share, and the workloads that they select."""

import argparse
import difflib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from eaves._bench.errors import UsageError
from eaves._bench.peers import PeerOptions
from eaves._bench.peers.ggml import find_library
from eaves._bench.workloads import ITEM_BYTES, PATTERNS, WORKLOADS, Workload
from eaves._core.arrays import BLOCK
from eaves.cli import spelling
from eaves.cli.spelling import positive

TRAITS = ("kv_heads", "dtype", "kv_dtype", "pattern", "compute", "bias", "softcap", "train", "dropout")
_MOST_SECONDS = 1_000_000


def _kernel(text: str) -> str:
    module, _, function = text.rpartition(":")
    if not (module and function and text.isprintable()):
        raise argparse.ArgumentTypeError(f"needs MODULE:FUNCTION, got {text!r}")
    return text


def _seconds(text: str) -> int:
    if positive(text) > _MOST_SECONDS:
        raise argparse.ArgumentTypeError(f"can be {_MOST_SECONDS} at most, got {text!r}")
    return int(text)


def _one_count(text: str) -> int:
    first, *others = spelling.counts(text)
    if others:
        raise argparse.ArgumentTypeError(f"takes one count, got {text!r}; only `eaves bench` takes several")
    return first


def add_kernels(parser: argparse.ArgumentParser) -> None:
    own = parser.add_argument_group("contenders")
    own.add_argument(
        "--against",
        type=_kernel,
        action="append",
        metavar="MODULE:FUNCTION",
        help="also check and time this function, which takes q, k, v and any of torch's keywords; repeatable",
    )
    own.add_argument(
        "--ggml", type=Path, metavar="LIBRARY", help="also time llama.cpp's kernel, from this libggml-cpu"
    )
    own.add_argument(
        "--no-compile",
        action="store_true",
        default=None,
        help="leave out PyTorch's FlexAttention, which takes many seconds to compile for each workload",
    )
    own.add_argument(
        "--timeout",
        type=_seconds,
        metavar="SECONDS",
        help="a kernel or peer that is silent this long has hung (default: 60, or more for a slow workload)",
    )


def peer_options(args: argparse.Namespace) -> PeerOptions:
    library = args.ggml and find_library(args.ggml)
    return PeerOptions(tuple(args.against or ()), library, not args.no_compile, args.timeout)


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=_one_count, metavar="N", help="for every library (default: all)")


def add_rounds(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--rounds", type=positive, metavar="N", help=f"bursts of calls for each (default: {default})"
    )


def add_workloads(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="WORKLOAD", help=f"see `eaves bench --list` (default: {default})"
    )
    own = parser.add_argument_group(
        "your own workload", "Without --shape, the other options change the named workloads."
    )
    own.add_argument(
        "--shape", type=spelling.shape, metavar="B,H,[L,]S,E", help="batch, heads, queries, keys, width"
    )
    own.add_argument("--kv-heads", type=positive, metavar="N", help="key and value heads (default: H)")
    for flag, types, text in (
        ("--dtype", ("f32", "bf16", "f16"), "type of q, k and v (default: f32)"),
        ("--kv-dtype", tuple(ITEM_BYTES), "another type for k and v"),
        (
            "--compute",
            ("auto", "f32", "bf16", "f16", "int16", "int8", "bf16x2", "bf16x3"),
            "type of eaves's products",
        ),
    ):
        own.add_argument(flag, type=spelling.type_among(types), choices=types, help=text)
    own.add_argument(
        "--pattern", type=spelling.name, choices=PATTERNS, help="which keys a query sees (default: full)"
    )
    own.add_argument("--bias", action="store_true", default=None, help="add a dense bias for each head")
    own.add_argument("--softcap", type=float, metavar="CAP", help="cap the scores with tanh")
    own.add_argument("--train", action="store_true", default=None, help="run forward and backward")
    own.add_argument("--dropout", type=float, metavar="P", help="drop this share of the weights")


def refuse(args: argparse.Namespace, options: Sequence[str], reason: str) -> None:
    """An option that would have no effect is an error."""
    for option in options:
        if getattr(args, option) is not None:
            raise UsageError(f"--{option.replace('_', '-')} {reason}")


def selected_workloads(args: argparse.Namespace, default: Sequence[str]) -> list[Workload]:
    """The traits go to `--shape` where there is one, and else to every workload."""
    named = [_named(name) for name in dict.fromkeys(map(spelling.name, args.names))]
    if args.shape is None:
        return [_with_traits(w, args) for w in named or map(_named, default)]
    batch, heads, queries, keys, width = args.shape
    return [*named, _with_traits(Workload("custom", batch, heads, heads, queries, keys, width), args)]


def _named(name: str) -> Workload:
    if name not in WORKLOADS:
        guess = "".join(f" (did you mean {x}?)" for x in difflib.get_close_matches(name, WORKLOADS, 1))
        raise UsageError(f"no workload is called {name!r}{guess}; `eaves bench --list` shows them")
    return WORKLOADS[name]


def _with_traits(w: Workload, args: argparse.Namespace) -> Workload:
    w = replace(w, **{trait: getattr(args, trait) for trait in TRAITS if getattr(args, trait) is not None})
    if w.kv_dtype == w.dtype:
        w = replace(w, kv_dtype=None)
    if conflict := _conflict(w):
        raise UsageError(f"{w.name}: {conflict}" if w.name in WORKLOADS else conflict)
    return w


def _conflict(w: Workload) -> str | None:
    if w.heads % w.kv_heads:
        return f"--kv-heads must divide the {w.heads} query heads, got {w.kv_heads}"
    if not 0 <= w.dropout < 1:
        return f"--dropout must be at least 0 and below 1, got {w.dropout}"
    if w.softcap is not None and not 0 < w.softcap < float("inf"):
        return f"--softcap must be positive and finite, got {w.softcap}"
    if w.blocks and w.width % BLOCK:
        return f"--kv-dtype {w.blocks} needs a width that is a multiple of {BLOCK}, got {w.width}"
    if w.train and w.latent:
        return "--train does not go with values that lie inside the keys"
    if w.train and w.kv_dtype:
        return f"--train needs q, k and v of one type, not {w.dtype} and {w.kv_dtype}; see --kv-dtype"
    if w.train and w.page_size:
        return "--train does not go with paged keys"
    if w.fused_qkv and (w.kv_dtype or w.kv_heads != w.heads):
        return "q, k and v are views of one array, so --kv-heads and --kv-dtype do not apply"
    if w.flex and (w.kv_dtype or w.dropout or w.compute != "auto"):
        return "FlexAttention has no --kv-dtype, --dropout or --compute"
    if w.flops() == 0:
        return f"no query sees a key in this shape with --pattern {w.pattern}"
    return None
