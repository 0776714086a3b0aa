"""What this CPU can run, and what a call would run."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from eaves import _native
from eaves._core import torch_layer
from eaves._core.arrays import Array, is_tensor
from eaves._core.blocks import Quantized
from eaves._core.pickles import Versioned


@dataclass(frozen=True, kw_only=True)
class Step(Versioned):
    """One stage of the kernel, with the types that it reads and the type that it makes."""

    name: str
    operands: str
    result: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(Versioned):
    """How a call runs. Printing it gives a table.

    Attributes:
        backend: The instruction set, one of `backends()`.
        kernel: `prefill`, `decode`, `mixed` (items differ) or `none` (nothing to compute).
        kernel_name: The kernel that multiplies, one of `kernels()`, or `portable-f64`.
        compute: The type of the multiplications: `f32`, `f64`, or another of `compute_types()`.
        tile_queries: Queries per tile.
        tile_keys: Keys per tile.
        tasks: The pieces of work that the threads share.
        threads: The threads that run them.
        scratch_bytes: Memory used beside the arguments and results.
        skipped: The share of tiles, from 0 to 1, in which no key is visible.
        flush_denormals: Whether denormal numbers count as zero.
        steps: The kernel's stages in order, conversions included.
    """

    backend: str
    kernel: str
    kernel_name: str = "unknown"  # in the pickle of an earlier release
    compute: str
    tile_queries: int
    tile_keys: int
    tasks: int
    threads: int
    scratch_bytes: int
    skipped: float
    flush_denormals: bool
    steps: tuple[Step, ...]
    _text: str = field(compare=False)

    def __repr__(self) -> str:
        return self._text

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain values, ready for JSON."""
        fields = asdict(self)
        del fields["_text"]
        return {**fields, "steps": list(fields["steps"])}


def explain(q: Array, k: Array | Quantized, v: Array | Quantized, **options: Any) -> Plan:
    """The plan that `attention(q, k, v, **options)` would run.

    With `cu_seqlens_q` and `cu_seqlens_k` among the options, it is that of `attention_varlen`.
    """
    if is_tensor(q) and _native.is_intercepted([q]):
        q, k, v = torch_layer.load().autocast_inputs(q, k, v, options)
    fields = _native.explain(q, k, v, options)
    steps = tuple(
        Step(name=name, operands=operands, result=result) for name, operands, result in fields.pop("steps")
    )
    text = fields.pop("text")
    return Plan(**fields, steps=steps, _text=text)


def backends() -> list[str]:
    """The back ends that this CPU runs, best first. `EAVES_BACKEND` forces one."""
    return _native.backends()


def kernels() -> list[str]:
    """The kernels that this CPU runs, such as `avx2-int16`. `EAVES_KERNEL` forces one."""
    return _native.kernels()


def compute_types() -> list[str]:
    """The values of `compute` that the back end in use has."""
    return _native.compute_types()
