"""What flash-attn's arguments mean in the options of `eaves.attention`."""

from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from eaves import _ragged

BATCHED = ("batch", "tokens", "heads", "width")


def translate(
    batch: int,
    heads: int,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """Both libraries line the last query up with the last key, so positions need no option."""
    if not isinstance(softcap, (float, int, Real)):
        raise TypeError(f"softcap must be a number, but got {type(softcap).__name__}")
    if alibi_slopes is not None:
        if not isinstance(alibi_slopes, Tensor):
            raise TypeError(f"alibi_slopes must be a tensor, but got {type(alibi_slopes).__name__}")
        if alibi_slopes.shape != ((heads,) if alibi_slopes.dim() == 1 else (batch, heads)):
            raise ValueError(
                f"alibi_slopes has shape {list(alibi_slopes.shape)}; it must be {[heads]} or {[batch, heads]}"
            )
        alibi_slopes = alibi_slopes.detach() if batch else None
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": _ragged.window(window_size),
        "softcap": None if softcap <= 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }


def without_gradient(out: Tensor, cause: str, *inputs: Tensor | None) -> Tensor:
    """Inference outside `no_grad` works, as on a GPU, but a backward pass does not silently miss a part."""
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    if not wanted or not torch.is_grad_enabled():
        return out
    guarded: Tensor = _NoGradient.apply(out, cause, *wanted)
    return guarded


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, cause: str, *inputs: Tensor) -> Tensor:
        ctx.cause = cause
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> NoReturn:
        raise NotImplementedError(f"{ctx.cause} has no backward pass, as in flash-attn")
