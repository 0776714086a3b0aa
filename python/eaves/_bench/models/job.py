"""A piece of work for a model, which runs on either side of the comparison."""

from collections.abc import Callable
from dataclasses import dataclass

from eaves._bench.arrays import Array

STOCK, EAVES = "sdpa", "eaves"  # the values of `attn_implementation`
DECODER_JOBS = ("prefill", "one-pad", "follow-up", "decode", "decode-bf16", "chat")
ENCODER_JOBS = ("encode", "encode-padded")

Run = Callable[[], Array]


@dataclass(frozen=True)
class Job:
    description: str
    prepare: Callable[[str], Run]  # untimed: takes a side, and gives a call that is good for one run
    in_f32: Run | None = None  # the stock f32 output, for a job in a narrower type


Jobs = dict[str, Job]
