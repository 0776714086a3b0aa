"""The cases of `eaves check`, and how far eaves's answer to each is from float64 and from torch."""

from dataclasses import dataclass, replace

from eaves._bench.inputs import make_inputs
from eaves._bench.optional import installed
from eaves._bench.peers import pytorch
from eaves._bench.peers.ours import eaves_call
from eaves._bench.reference import arrays_of, exact_answer, largest_error
from eaves._bench.workloads import WORKLOADS, Workload

# Odd lengths leave a partial tile on both axes.
_ODD = Workload("odd", 2, 3, 3, 197, 197, 40)
_DECODE = Workload("decode", 2, 8, 2, 1, 2064, 128)
CASES = (
    *(WORKLOADS[name] for name in ("small", "medium", "large")),
    _ODD,
    replace(_ODD, name="strided", fused_qkv=True),
    replace(_ODD, name="causal", pattern="causal"),
    Workload("grouped", 1, 8, 2, 300, 300, 128, pattern="causal"),
    replace(_ODD, name="padded", pattern="padded"),
    replace(_ODD, name="one-pad", pattern="one-pad"),
    Workload("window", 1, 2, 2, 700, 700, 64, pattern="window"),
    replace(_ODD, name="bias", bias=True),
    replace(_ODD, name="softcap", softcap=2.0),
    _DECODE,
    replace(_DECODE, name="paged", page_size=16),
    Workload("ungrouped", 2, 3, 3, 1, 700, 72),
    Workload("latent", 1, 16, 1, 1, 700, 576, latent=512),
    replace(_DECODE, name="speculative", queries=4, pattern="follow-up"),
    replace(_ODD, name="bf16", dtype="bf16"),
    replace(_ODD, name="f16", dtype="f16"),
    replace(_DECODE, name="fp8", kv_dtype="fp8"),
    replace(_DECODE, name="q8_0", kv_dtype="q8_0", compute="f32"),
    replace(_DECODE, name="q4_0", kv_dtype="q4_0", compute="f32", page_size=16),
    replace(_ODD, name="q4_0-prefill", width=96, kv_dtype="q4_0", compute="f32", pattern="causal"),
    replace(_DECODE, name="q4_0-auto", kv_dtype="q4_0"),
    *(replace(_DECODE, name=f"{name}-auto", kv_dtype=name) for name in ("q4_1", "q5_0", "q5_1", "iq4_nl")),
    replace(_ODD, name="q8_0-auto", width=96, kv_dtype="q8_0"),
    replace(_ODD, name="int16", compute="int16"),
    replace(_ODD, name="int8", width=96, kv_dtype="q8_0", compute="int8"),
    *(replace(_ODD, name=name, compute=name, pattern="causal") for name in ("bf16x2", "bf16x3")),
    replace(_ODD, name="gradients", train=True),
)

# The largest absolute error allowed against float64. Outputs here stay below 4, and mostly below 1.
_LIMITS = {"f32": 1e-5, "int16": 1e-3, "f16": 1e-3, "bf16": 8e-3, "blocks": 8e-3}
_LIMITS |= {"bf16x3": _LIMITS["f32"], "bf16x2": 1e-4, "int8": _LIMITS["blocks"]}


@dataclass(frozen=True)
class Outcome:
    workload: Workload
    limit: float
    against_float64: float
    against_torch: float | None
    torch_against_float64: float | None

    @property
    def ok(self) -> bool:
        # torch may be off by as much in the other direction.
        return self.against_float64 <= self.limit and (self.against_torch or 0) <= 2 * self.limit


def compare(w: Workload, threads: int) -> Outcome:
    inputs = make_inputs(w)
    exact = exact_answer(w, inputs)
    _, call = eaves_call(w, inputs, threads)
    ours = arrays_of(call())
    against_torch = torch_error = None
    if installed("torch") and (
        torch_call := pytorch.fused(w, inputs, threads) or pytorch.unfused(w, inputs, threads)
    ):
        theirs = arrays_of(torch_call())
        against_torch, torch_error = largest_error(ours, theirs), largest_error(theirs, exact)
    limit = _LIMITS["blocks" if w.may_round_to_blocks else w.dtype if w.compute == "auto" else w.compute]
    return Outcome(w, limit, largest_error(ours, exact), against_torch, torch_error)
