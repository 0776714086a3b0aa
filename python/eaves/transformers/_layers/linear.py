"""Serves the delta rule and its convolution, which transformers has no interface for.

Its layers call functions of their module by name. Those are wrapped, and go to eaves only while a layer runs
whose model has chosen it.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eaves import _native
from eaves.transformers._deferred import is_traced
from eaves.transformers._documents import Packing, require, running
from eaves.transformers._models import is_chosen, names_used_by
from eaves.transformers._versions import is_recording_past

RULES = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SILU = ("silu", "swish")
# The layers do not keep their model's configuration, which says whether eaves is chosen.
_CONFIG = "_eaves_config"
# The elements of a block for each thread, so that the norm's temporaries stay in L2.
_NORM_BLOCK = 1 << 16
_UNSERVED = "eaves cannot keep packed documents apart in {}, which has left eaves' kernels in this pass"

_Function = Callable[..., Any]


@dataclass(frozen=True)
class _Step:
    """The call of a layer that is running on eaves."""

    layer: torch.nn.Module
    boundaries: Tensor | None
    """Where the documents in its one row begin and end, if it is packed."""


_step: ContextVar[_Step | None] = ContextVar("step", default=None)


def is_linear(layer: torch.nn.Module) -> bool:
    return any(name in RULES for name in names_used_by(layer))


def is_gated_norm(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith("RMSNormGated")


def remember_config(layer: torch.nn.Module, config: object) -> None:
    vars(layer)[_CONFIG] = config


def obstacle(layer: torch.nn.Module) -> str | None:
    """Why a layer keeps transformers' own path, whatever its inputs."""
    if not is_chosen(vars(layer).get(_CONFIG)):
        return 'attn_implementation is not "eaves"'
    return "the model is in training" if layer.training else None


def obstacle_to_packing(layer: torch.nn.Module, arguments: dict[str, Any], packing: Packing) -> str | None:
    """Why a layer cannot keep documents apart in one pass. Only eaves' kernels know their boundaries."""
    if not packing.begins.any():
        return None  # The last document goes on from the cache's state, which is its own.
    inputs = [x for x in arguments.values() if isinstance(x, Tensor) and x.is_floating_point()]
    if obstacle(layer) or torch.is_grad_enabled() or not _can_serve(*inputs, *layer.parameters()):
        return "runs on transformers' own path, which carries its state from one document to the next"
    if len(packing.begins) > 1 or packing.cached:
        return "takes packed documents only in a prompt of one row"
    layers = (each for value in arguments.values() for each in getattr(value, "layers", ()))
    return "is recording its past" if any(map(is_recording_past, layers)) else None


def obstacle_to_steps(model: torch.nn.Module, packing: Packing) -> str | None:
    """Why the states that one pass leaves in a cache are not the last document's alone."""
    last = packing.spans()[-1]
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Conv1d) and last.end - last.first < module.kernel_size[0]:
            return f"the last is shorter than the convolution {name}, whose state holds the one before it"
    return None


def serving_layer(stock: _Function) -> _Function:
    """Wraps a layer's `forward`, during which the wrapped functions go to eaves."""

    @functools.wraps(stock)
    def forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_traced() or obstacle(self):
            packing = running.confining
            if packing is not None:
                require(~packing.begins.any(), _UNSERVED.format(type(self).__name__), is_traced())
            return stock(self, *args, **kwargs)
        token = _step.set(_Step(self, _boundaries(running.confining)))
        try:
            return stock(self, *args, **kwargs)
        finally:
            _step.reset(token)

    return forward


def serving_function(name: str, stock: _Function) -> _Function:
    """Wraps one of the `FUNCTIONS`."""
    return _preferring(FUNCTIONS[name], stock, mixes_tokens=True)


def serving_norm(stock: _Function) -> _Function:
    """Wraps a gated norm's `forward`."""
    return _preferring(functools.partial(_norm_in_blocks, stock), stock, mixes_tokens=False)


def _preferring(ours: _Function, stock: _Function, mixes_tokens: bool) -> _Function:
    """`ours` returns None for a call that it cannot serve. `stock` knows of no documents."""

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        step = None if is_traced() else _step.get()
        result = None if step is None else ours(step, *args, **kwargs)
        if result is None and mixes_tokens and step is not None and step.boundaries is not None:
            raise ValueError(_UNSERVED.format(type(step.layer).__name__))
        return stock(*args, **kwargs) if result is None else result

    return call


def _boundaries(packing: Packing | None) -> Tensor | None:
    if packing is None or not packing.begins.any():
        return None
    return torch.tensor([0, *(span.end for span in packing.spans())])


def _can_serve(*tensors: Tensor | None) -> bool:
    given = [x for x in tensors if x is not None]
    is_differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in given)
    return (
        all(x.is_cpu and x.dtype in _DTYPES for x in given)
        and not is_differentiated
        and not _native.is_traced(given)
    )


def _fits(boundaries: Tensor | None, batch: int, tokens: int) -> bool:
    return boundaries is None or (batch == 1 and int(boundaries[-1]) == tokens)


def _delta_rule(
    step: _Step,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *others: Any,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None] | None:
    inputs, boundaries = (query, key, value, g, beta), step.boundaries
    if others or not _can_serve(*inputs, initial_state) or not _fits(boundaries, *query.shape[:2]):
        return None
    state = None if initial_state is None else initial_state.float()
    if boundaries is not None and state is not None:
        # A cache holds one state: the first document goes on from it, and the last leaves its own.
        state = torch.cat([state, state.new_zeros(len(boundaries) - 2, *state.shape[1:])])
    heads_first = [x.transpose(1, 2) for x in inputs]
    out, state = _native.gated_delta_rule(heads_first, None, state, use_qk_l2norm_in_kernel, boundaries, None)
    last = state if boundaries is None else state[-1:]
    return out.transpose(1, 2).contiguous(), last if output_final_state else None


def _convolve(
    step: _Step,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor | None:
    batch, tokens, boundaries = len(hidden_states), hidden_states.shape[2], step.boundaries
    if boundaries is not None and (cached := tokens - int(boundaries[-1])) > 0:
        # The cache has put its inputs before the first document.
        boundaries = boundaries + cached * (torch.arange(len(boundaries)) > 0)
    if dilation != 1 or activation not in (None, *_SILU) or not _can_serve(hidden_states, weight, bias):
        return None
    if not _fits(boundaries, batch, tokens):
        return None
    out: Tensor = _native.causal_conv1d(
        (hidden_states.mT, weight), bias, (None, False), bool(activation), boundaries, None
    )[0].mT
    return out


def _convolve_step(
    step: _Step,
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | None:
    if step.boundaries is not None:
        return None
    if activation not in (None, *_SILU) or not _can_serve(hidden_states, conv_state, weight, bias):
        return None
    out: Tensor = _native.causal_conv1d(
        (hidden_states.mT, weight), bias, (conv_state.mT, True), bool(activation), None, None
    )[0].mT
    return out


def _norm_in_blocks(
    stock: _Function, step: _Step, norm: torch.nn.Module, *inputs: Tensor, **named: Any
) -> Tensor | None:
    """The gated norm after the rule. On a whole prompt, each of its operators would fault in fresh pages."""
    block = _NORM_BLOCK * torch.get_num_threads()
    if named or len(inputs) != 2 or inputs[0].numel() <= block or not _can_serve(*inputs, *norm.parameters()):
        return None
    if (shape := inputs[0].shape) != inputs[1].shape:
        return None
    out = inputs[0].new_empty(shape)
    blocks = (torch.split(x.reshape(-1, shape[-1]), max(block // shape[-1], 1)) for x in (out, *inputs))
    for to, states, gate in zip(*blocks, strict=True):
        to.copy_(stock(norm, states, gate))
    return out


FUNCTIONS: dict[str, _Function] = {
    "causal_conv1d_fn": _convolve,
    "causal_conv1d_update": _convolve_step,
    **dict.fromkeys(RULES, _delta_rule),
}
"""The functions that a layer's module may have, and what serves each."""
