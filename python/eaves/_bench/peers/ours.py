"""eaves as a contender."""

from dataclasses import replace
from typing import Any

import eaves
from eaves import _native
from eaves._bench.arrays import Array
from eaves._bench.errors import UsageError
from eaves._bench.inputs import Inputs
from eaves._bench.optional import installed
from eaves._bench.peers import flex
from eaves._bench.peers.forms import Call, bound, sdpa_options
from eaves._bench.workloads import Workload


def attention_arguments(
    w: Workload, inputs: Inputs, threads: int
) -> tuple[Array, Array, Array, dict[str, Any]]:
    """q, k, v and the keywords of `eaves.attention`."""
    if w.flex:
        raise UsageError(f"{w.name} is a call of FlexAttention, which has no plan or loops to show")
    options = {
        "mask": inputs.mask,
        "bias": inputs.bias,
        "causal": w.is_causal,
        "softcap": w.softcap,
        "alibi_slopes": w.slopes() if w.score == "alibi" else None,
        "dropout_p": w.dropout,
        "compute": w.compute,
        "threads": threads,
    }
    if inputs.pages is None:
        k, v = inputs.blocks or (inputs.k, inputs.v)
        return inputs.q, k, v, options
    paging = {"page_table": inputs.pages.table, "kv_lens": w.keys}
    return inputs.q, inputs.pages.k, inputs.pages.v, options | paging


def products_of(w: Workload, inputs: Inputs) -> str:
    """Those that eaves takes. FlexAttention takes what the same call without its functions does."""
    q, k, v, options = attention_arguments(replace(w, flex=False), inputs, 1)
    return eaves.explain(q, k, v, **options).compute


def eaves_call(w: Workload, inputs: Inputs, threads: int) -> tuple[str, Call]:
    """The form's name and the call: the drop-in with torch's very arguments, wherever that can say it."""
    if w.flex:
        from eaves.torch import flex_attention

        return "flex", bound(flex_attention, w, inputs.q, inputs.k, inputs.v, flex.options(w, inputs))
    # The drop-in has no `threads`: it follows torch's setting, or else the default.
    has_threads = installed("torch") or threads == _native.default_threads()
    if w.is_standard and w.compute == "auto" and has_threads:
        drop_in = eaves.scaled_dot_product_attention
        return "drop-in", bound(drop_in, w, inputs.q, inputs.k, inputs.v, sdpa_options(w, inputs))
    return "attention", bound(eaves.attention, w, *attention_arguments(w, inputs, threads))
