"""The states of transformers' linear-attention layers, in a cache's file."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from numpy.typing import NDArray

from eaves._core.arrays import dtype_name
from eaves._core.cache_file import Damaged, Reader, fields
from eaves.transformers._versions import LINEAR_LAYER

_KINDS = ("conv", "recurrent")


def taken_apart(layer: Any) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """The type and rank of each state that it holds, and the states, widened to a type that NumPy has."""
    conv = [
        _last_inputs(layer, index) if layer.has_previous_state[index] else None for index in layer.conv_states
    ]
    description, arrays = {}, {}
    for kind, states in zip(_KINDS, (conv, list(layer.recurrent_states.values())), strict=True):
        description[kind] = [
            None if x is None else {"dtype": dtype_name("dtype", x.dtype), "rank": x.dim()} for x in states
        ]
        for index, x in enumerate(states):
            if x is not None:
                wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
                arrays[f"{kind}.{index}"] = wide.contiguous().numpy()
    return description, arrays


def _last_inputs(layer: Any, index: int) -> torch.Tensor:
    """As many as the kernel has weights. A layer that records its past may hold more or fewer."""
    state, size = layer.conv_states[index], layer.conv_kernel_size[index]
    return torch.nn.functional.pad(state, (size - state.shape[-1], 0))


def _held(description: Mapping[str, Any]) -> Iterator[tuple[str, int, Any]]:
    return ((kind, index, x) for kind in _KINDS for index, x in enumerate(description[kind]) if x is not None)


def check(file: Reader, description: Any, prefix: str, dtypes: Mapping[str, torch.dtype]) -> None:
    fields(description, dict.fromkeys(_KINDS, list))
    if not 0 < len(description["conv"]) == len(description["recurrent"]):
        raise Damaged(f"{prefix}conv and {prefix}recurrent must list equally many states")
    for kind, index, state in _held(description):
        name = f"{prefix}{kind}.{index}"
        if fields(state, {"dtype": str, "rank": int})["dtype"] not in dtypes or state["rank"] < 2:
            raise Damaged(f"{name} is described as {state!r:.100}")
        file.shape(name, "F64" if state["dtype"] == "f64" else "F32", state["rank"])


def put_together(
    file: Reader, description: Any, prefix: str, dtypes: Mapping[str, torch.dtype], seen: int
) -> Any:
    layer = LINEAR_LAYER(number_of_states=len(description["conv"]))
    for kind, index, state in _held(description):
        values = torch.tensor(
            file.array(f"{prefix}{kind}.{index}"), dtype=dtypes[state["dtype"]], device="cpu"
        )
        getattr(layer, f"update_{kind}_state")(values, state_idx=index)
    layer.cumulative_length_linear.fill_(seen)
    return layer
