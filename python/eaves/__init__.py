"""Exact, fused attention for CPUs."""

from __future__ import annotations

import importlib
from types import ModuleType

from eaves import _migration, _native  # noqa: F401
from eaves._core import arrays as _arrays
from eaves._core import contract as _contract
from eaves._core import torch_layer as _torch_layer
from eaves._core.attention import attention, attention_varlen, merge
from eaves._core.blocks import Quantized, quantize
from eaves._core.cache import KVCache
from eaves._core.drop_in import scaled_dot_product_attention
from eaves._core.linear import causal_conv1d, gated_delta_rule
from eaves._core.pickles import publish as _publish
from eaves._core.plan import Plan, Step, backends, compute_types, explain, kernels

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
    "kernels",
    "merge",
    "quantize",
    "scaled_dot_product_attention",
]
__version__: str = _native.VERSION


# The layers below get what lies above them from here. These two import torch, so they run only once a call
# has met a tensor. They use import statements, which torch.compile can trace.
def _load_torch_versions() -> ModuleType:
    from eaves._torch import versions

    return versions


def _load_torch_layer() -> _torch_layer.TorchLayer:
    from eaves._torch import layer

    return layer


_torch_layer.load = _load_torch_layer
_native.connect(
    array_helpers=_arrays,
    quantized=Quantized,
    translate=_contract.translate,
    load_torch_versions=_load_torch_versions,
    load_torch_layer=_load_torch_layer,
)
_publish(globals())


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> ModuleType:
    # These import their hosts, so they load on first use.
    if name in ("distributed", "flash_attn", "onnxruntime", "torch", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
