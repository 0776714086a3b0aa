"""The options that several commands share, and the workloads that they select."""

import argparse
import difflib
from collections.abc import Sequence

from eaves.cli.errors import UsageError
from eaves.cli.workloads import ITEM_BYTES, PATTERNS, WORKLOADS, Workload

SHAPE_TRAITS = ("dtype", "kv_dtype", "pattern", "compute", "bias", "softcap", "train", "dropout")
_MOST_SECONDS = 1_000_000


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"needs a positive whole number, got {text!r}")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    """B,H,S,E or B,H,L,S,E as batch, heads, queries, keys and width."""
    sizes = [positive(size) for size in text.split(",")]
    if len(sizes) not in (4, 5):
        raise argparse.ArgumentTypeError(f"needs B,H,S,E or B,H,L,S,E, got {text!r}")
    return (*sizes[:3], *sizes[-2:])


def _kernel(text: str) -> str:
    module, _, function = text.partition(":")
    if not (module and function and text.isprintable()):
        raise argparse.ArgumentTypeError(f"needs MODULE:FUNCTION, got {text!r}")
    return text


def _seconds(text: str) -> int:
    if positive(text) > _MOST_SECONDS:
        raise argparse.ArgumentTypeError(f"can be {_MOST_SECONDS} at most, got {text!r}")
    return int(text)


def add_kernels(parser: argparse.ArgumentParser) -> None:
    own = parser.add_argument_group("your own kernel")
    own.add_argument(
        "--against",
        type=_kernel,
        action="append",
        metavar="MODULE:FUNCTION",
        help="also check and time this function, called as torch's scaled_dot_product_attention; repeatable",
    )
    own.add_argument(
        "--timeout",
        type=_seconds,
        metavar="SECONDS",
        help="a kernel or peer that is silent this long has hung (default: 60, or more for a slow workload)",
    )


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=positive, metavar="N", help="for every library (default: all)")


def add_rounds(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--rounds", type=positive, metavar="N", help=f"turns for each (default: {default})")


def add_workloads(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="WORKLOAD", help=f"see `eaves bench --list` (default: {default})"
    )
    own = parser.add_argument_group("your own workload")
    own.add_argument("--shape", type=_shape, metavar="B,H,[L,]S,E", help="batch, heads, queries, keys, width")
    own.add_argument("--kv-heads", type=positive, metavar="N", help="key and value heads (default: H)")
    own.add_argument("--dtype", choices=("f32", "bf16", "f16"), help="type of q, k and v (default: f32)")
    own.add_argument("--kv-dtype", choices=tuple(ITEM_BYTES), help="another type for k and v")
    own.add_argument("--pattern", choices=PATTERNS, help="which keys a query sees (default: full)")
    own.add_argument("--compute", choices=("auto", "f32", "bf16", "int16"), help="type of eaves's products")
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
    if args.shape is None:
        refuse(args, ("kv_heads", *SHAPE_TRAITS), "needs --shape")
        return [_named(name) for name in dict.fromkeys(args.names or default)]
    return [*map(_named, dict.fromkeys(args.names)), _own(args)]


def _named(name: str) -> Workload:
    if name not in WORKLOADS:
        guess = "".join(f" (did you mean {x}?)" for x in difflib.get_close_matches(name, WORKLOADS, 1))
        raise UsageError(f"no workload is called {name!r}{guess}; `eaves bench --list` shows them")
    return WORKLOADS[name]


def _own(args: argparse.Namespace) -> Workload:
    batch, heads, queries, keys, width = args.shape
    traits = {trait: getattr(args, trait) for trait in SHAPE_TRAITS if getattr(args, trait) is not None}
    if args.kv_dtype == (args.dtype or "f32"):
        del traits["kv_dtype"]
    w = Workload("custom", batch, heads, args.kv_heads or heads, queries, keys, width, **traits)
    if w.heads % w.kv_heads:
        raise UsageError(f"--kv-heads must divide the {w.heads} query heads, got {w.kv_heads}")
    if not 0 <= w.dropout < 1:
        raise UsageError(f"--dropout must be at least 0 and below 1, got {w.dropout}")
    if w.softcap is not None and not 0 < w.softcap < float("inf"):
        raise UsageError(f"--softcap must be positive and finite, got {w.softcap}")
    if w.train and w.kv_dtype:
        raise UsageError("--train needs q, k and v of one type; leave out --kv-dtype")
    if w.flops() == 0:
        raise UsageError(f"no query sees a key in this shape with --pattern {w.pattern}")
    return w
