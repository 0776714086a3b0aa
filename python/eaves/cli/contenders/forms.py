"""What the contenders share. A form is one way to run a workload; it gives a call, or None if it cannot."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eaves.cli.arrays import Array, as_float64, as_numpy, stored
from eaves.cli.inputs import Inputs, visible
from eaves.cli.workloads import Workload

Call = Callable[[], Any]
Form = Callable[[Workload, Inputs, int], Call | None]


def folded(form: Form) -> Form:
    """Decode with each group of heads folded into query rows: often a peer's faster form."""

    def folded_form(w: Workload, inputs: Inputs, threads: int) -> Call | None:
        if w.queries != 1 or w.heads == w.kv_heads or w.pattern != "full" or w.bias or w.train:
            return None
        rows = replace(w, heads=w.kv_heads, queries=w.heads // w.kv_heads)
        q = inputs.q.reshape(w.batch, w.kv_heads, -1, w.width)
        call = form(rows, replace(inputs, q=q), threads)
        return None if call is None else lambda: call().reshape(w.batch, w.heads, 1, w.width)

    return folded_form


def additive_mask(w: Workload, inputs: Inputs) -> NDArray[np.float32] | None:
    """The bias and the mask as one array, for libraries that take only one."""
    if inputs.bias is None:
        return None if inputs.mask is None else np.where(as_numpy(inputs.mask), 0, -np.inf).astype(np.float32)
    return np.where(visible(w), as_float64(inputs.bias), -np.inf).astype(np.float32)


def sdpa_options(w: Workload, inputs: Inputs) -> dict[str, Any]:
    """The keywords of `scaled_dot_product_attention`, torch's or ours."""
    bias = additive_mask(w, inputs) if w.bias else None
    return {
        "attn_mask": inputs.mask if bias is None else stored(bias, w.dtype),
        "dropout_p": w.dropout,
        "is_causal": w.is_causal and not w.bias,
        "enable_gqa": w.heads != w.kv_heads,
    }


def bound(
    function: Callable[..., Array], w: Workload, q: Array, k: Array, v: Array, options: dict[str, Any]
) -> Call:
    """A call of `function`; for training, with its backward pass, where q stands in as the gradient."""
    if not w.train:
        return lambda: function(q, k, v, **options)
    import torch

    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    return lambda: torch.autograd.grad(function(*leaves, **options), leaves, q)
