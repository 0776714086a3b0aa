"""Exact, fused attention for CPUs."""

from __future__ import annotations

import importlib
from types import ModuleType

from . import _native
from ._attention import attention, attention_varlen, merge
from ._cache import KVCache
from ._drop_in import scaled_dot_product_attention
from ._linear import causal_conv1d, gated_delta_rule
from ._plan import Plan, Step, backends, compute_types, explain
from ._quantized import Quantized, quantize

__all__ = [
    "KVCache",
    "Plan",
    "Quantized",
    "Step",
    "attention",
    "attention_varlen",
    "backends",
    "causal_conv1d",
    "compute_types",
    "explain",
    "gated_delta_rule",
    "merge",
    "quantize",
    "scaled_dot_product_attention",
]
__version__: str = _native.VERSION


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> ModuleType:
    # These import torch or transformers, so they load on first use.
    if name in ("distributed", "flash_attn", "torch", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
