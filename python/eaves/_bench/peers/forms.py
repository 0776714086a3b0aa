"""What the contenders share. A form is one way to run a workload; it gives a call, or None if it cannot."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eaves._bench.arrays import Array, as_float64, as_numpy, stored
from eaves._bench.errors import ContenderError
from eaves._bench.inputs import Inputs, visible
from eaves._bench.workloads import Workload

Call = Callable[[], Any]
Form = Callable[[Workload, Inputs, int], Call | None]


@dataclass(frozen=True)
class Contender:
    """One form of one library. It can be pickled, to run in a worker."""

    library: str
    form: str
    make: Form
    is_users: bool = False
    compiles: bool = False  # `make` may take minutes

    @property
    def name(self) -> str:
        return f"{self.library} ({self.form})"


def folded(form: Form, w: Workload, inputs: Inputs, threads: int) -> Call | None:
    """Decode with each group of heads folded into query rows: often a peer's faster form."""
    if w.queries != 1 or w.heads == w.kv_heads or w.pattern != "full" or w.bias or w.score or w.train:
        return None
    rows = replace(w, heads=w.kv_heads, queries=w.heads // w.kv_heads)
    q = inputs.q.reshape(w.batch, w.kv_heads, -1, w.width)
    try:
        call = form(rows, replace(inputs, q=q), threads)
    except ContenderError:  # a refusal, which the form itself has reported
        return None
    return None if call is None else lambda: call().reshape(w.batch, w.heads, 1, w.value_width)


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
        return functools.partial(function, q, k, v, **options)
    import torch

    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    return lambda: torch.autograd.grad(function(*leaves, **options), leaves, q)
