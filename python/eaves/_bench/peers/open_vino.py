"""OpenVINO's attention operator, as a model of one node."""

import sys
from dataclasses import replace
from typing import Any, cast

from eaves._bench.arrays import Array, as_bits, from_bits, stored
from eaves._bench.inputs import Inputs
from eaves._bench.optional import require
from eaves._bench.peers.forms import Call, additive_mask
from eaves._bench.workloads import Workload

_TELEMETRY = ("openvino.tools.ovc", "openvino_telemetry")


def sdpa(w: Workload, inputs: Inputs, threads: int) -> Call | None:
    if w.train or w.dropout or not w.without_blocks().is_standard or w.kv_heads not in (1, w.heads):
        return None
    openvino = _import_without_telemetry()
    element = getattr(openvino.Type, w.dtype)
    mask = additive_mask(w, inputs)  # with a bool mask, it gives wrong answers on some CPUs
    arrays = [as_bits(x) for x in (inputs.q, inputs.k, inputs.v)]
    if mask is not None:
        arrays.append(as_bits(stored(mask, w.dtype)))
    parameters = [openvino.opset13.parameter(list(x.shape), element) for x in arrays]
    node = openvino.opset13.scaled_dot_product_attention(*parameters, causal=w.is_causal and not w.bias)
    core = openvino.Core()
    is_native = w.dtype == "bf16" and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    # Left to itself, OpenVINO multiplies f32 inputs in bf16, pins the caller's thread, and runs one thread
    # to a core however many it is given.
    config = {
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        "INFERENCE_PRECISION_HINT": "bf16" if is_native else "f32",
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(openvino.Model([node], parameters), "CPU", config).create_infer_request()
    for index, array in enumerate(arrays):
        request.set_input_tensor(index, openvino.Tensor(array, openvino.Shape(array.shape), element))

    def call(_shared_with_the_request: object = arrays) -> Array:
        return from_bits(request.infer(share_outputs=True)[0], w.dtype)

    return call


def per_group(w: Workload, inputs: Inputs, threads: int) -> Call | None:
    """The operator has no groups, but it broadcasts one key head: each group becomes a batch item."""
    if w.kv_heads in (1, w.heads) or w.pattern == "padded" or w.bias:
        return None
    groups = replace(w, batch=w.batch * w.kv_heads, heads=w.heads // w.kv_heads, kv_heads=1)
    q, k, v = (x.reshape(groups.batch, -1, *x.shape[2:]) for x in (inputs.q, inputs.k, inputs.v))
    call = sdpa(groups, replace(inputs, q=q, k=k, v=v), threads)
    return None if call is None else lambda: call().reshape(*inputs.q.shape[:-1], w.value_width)


def _import_without_telemetry() -> Any:
    """openvino imports its model converter if it can, and that import reports itself over the network.

    The converter and the sender stay unimportable: this runs in the peers' worker, which needs neither.
    """
    for name in _TELEMETRY:
        sys.modules.setdefault(name, cast(Any, None))
    return require("openvino", "timing OpenVINO")
