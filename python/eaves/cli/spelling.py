"""Reads the values of options in the spellings that people use."""

import argparse
import re
from collections.abc import Callable, Sequence

_LIBRARY = re.compile(r"^(torch|numpy|np|jnp|ml_dtypes)\.")
_OTHER_TYPE_NAMES = {
    "f32": ("fp32", "float32", "float", "single"),
    "bf16": ("bfloat16", "bfloat"),
    "f16": ("fp16", "float16", "half"),
    "fp8": ("f8", "float8", "e4m3", "e4m3fn", "f8e4m3", "fp8-e4m3", "fp8-e4m3fn", "float8-e4m3fn"),
    "q8_0": ("q8",),
    "q4_0": ("q4",),
    "int16": ("i16",),
    "int8": ("i8",),
}
_TYPES = {other: name for name, others in _OTHER_TYPE_NAMES.items() for other in others}
_SIZES = re.compile(r"[\d,x()\[\]]+", re.IGNORECASE)
_BETWEEN_SIZES = re.compile(r"\s*[,x*\N{MULTIPLICATION SIGN}]\s*|\s+")


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"needs a positive whole number, got {text!r}")
    return int(text)


def counts(text: str) -> tuple[int, ...]:
    """Positive numbers between commas or spaces, in the order given and each once."""
    parts = text.replace(",", " ").split() or [text]
    return tuple(dict.fromkeys(map(positive, parts)))


def name(text: str) -> str:
    """The names of workloads, patterns and jobs are in lower case, with hyphens."""
    return text.strip().lower().replace("_", "-")


def type_among(choices: Sequence[str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        bare = name(_LIBRARY.sub("", text.strip().lower()))
        if (short := _TYPES.get(bare, bare.replace("-", "_"))) not in choices:
            raise argparse.ArgumentTypeError(f"needs one of {', '.join(choices)}, got {text!r}")
        return short

    return read


def shape(text: str) -> tuple[int, ...]:
    """B,H,S,E or B,H,L,S,E as batch, heads, queries, keys and width."""
    parts = _BETWEEN_SIZES.split(text.lower().strip().removeprefix("torch.size").strip("()[], "))
    if len(parts) not in (4, 5):
        raise argparse.ArgumentTypeError(f"needs B,H,S,E or B,H,L,S,E, as in 1,8,512,64, got {text!r}")
    sizes = [positive(part) for part in parts]
    return (*sizes[:3], *sizes[-2:])


def with_whole_lists(argv: Sequence[str]) -> list[str]:
    """Rejoins a shape or thread counts that the shell split. No workload's name looks like a number."""
    words: list[str] = []
    for word in argv:
        if words[-2:-1] in (["--shape"], ["--threads"]) and _SIZES.fullmatch(word):
            words[-1] += f" {word}"
        else:
            words.append(word)
    return words
