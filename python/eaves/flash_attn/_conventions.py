"""What flash-attn's arguments mean in the options of `eaves.attention`."""

from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from eaves._torch import ragged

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
        "window": ragged.window(window_size),
        "softcap": None if softcap <= 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }


def fit_window(options: dict[str, Any], keys: int) -> None:
    """flash-attn opens a side of at least `keys`, and then ends an open right side there if the left ends.

    The keys that a row sees change only where there are more queries than keys, and `causal` is off.
    """
    left, right = (None if side is None or side >= keys else side for side in options["window"])
    options["window"] = left, keys if right is None and left is not None else right


def has_window(options: dict[str, Any]) -> bool:
    return any(side is not None for side in options["window"])


def shifts_lse(options: dict[str, Any]) -> bool:
    """Under a causal band, flash-attn's ALiBi adds `slope * key`, and leaves out `-slope * query`."""
    left, right = options["window"]
    return options["alibi_slopes"] is not None and left is None and (options["causal"] or right == 0)


def batched_lse(lse: Tensor, options: dict[str, Any], keys: int | Tensor) -> Tensor:
    """flash-attn's form of an lse `[B, H, L]`, where each item has `keys` keys, an int or `[B, 1, 1]`."""
    if shifts_lse(options):
        positions = keys + torch.arange(-lse.shape[-1], 0, device="cpu")
        lse = lse + options["alibi_slopes"].to(lse.dtype)[..., None] * positions
    return _with_empty_rows(lse)


def packed_lse(lse: Tensor, options: dict[str, Any], cu_q: Tensor, cu_k: Tensor) -> Tensor:
    """flash-attn's form of an lse `[tokens, H]`, which is `[H, tokens]`."""
    if shifts_lse(options):
        tokens, slopes = torch.arange(lse.shape[0], device="cpu"), options["alibi_slopes"].to(lse.dtype)
        sequences = torch.searchsorted(cu_q[1:-1].contiguous(), tokens, right=True)
        positions = tokens + (cu_k.diff() - cu_q[1:])[sequences]
        lse = lse + (slopes if slopes.dim() == 1 else slopes[sequences]) * positions[:, None]
    return _with_empty_rows(lse.T)


def _with_empty_rows(lse: Tensor) -> Tensor:
    """flash-attn has +inf where a row's sum is zero or NaN."""
    return torch.where(lse > -torch.inf, lse, torch.inf).contiguous()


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
