"""ONNX Runtime's three attention operators, each as a model of one node."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eaves.cli.arrays import Array, as_numpy
from eaves.cli.contenders.forms import Call, additive_mask
from eaves.cli.inputs import Inputs
from eaves.cli.optional import require
from eaves.cli.workloads import WINDOW, Workload

_VENDOR = "com.microsoft"


def attention(w: Workload, inputs: Inputs, threads: int) -> Call | None:
    if not _is_supported(w):
        return None
    q, k, v = (as_numpy(x) for x in (inputs.q, inputs.k, inputs.v))
    bias = additive_mask(w, inputs) if w.bias else None
    mask = inputs.mask if bias is None else bias.astype(q.dtype)
    causal = int(w.is_causal and not w.bias)
    return _run("Attention", [q, k, v, mask], 1, threads, is_causal=causal, softcap=w.softcap or 0.0)


def multi_head(w: Workload, inputs: Inputs, threads: int) -> Call | None:
    if not _is_supported(w) or w.dtype != "f32" or w.pattern != "full" or w.heads != w.kv_heads or w.softcap:
        return None
    arrays = [_tokens_first(inputs.q), inputs.k, inputs.v, None, None, inputs.bias]
    return _heads_first(_run("MultiHeadAttention", arrays, 1, threads, domain=_VENDOR, num_heads=w.heads), w)


def grouped(w: Workload, inputs: Inputs, threads: int) -> Call | None:
    if not _is_supported(w) or w.pattern not in ("causal", "window") or w.queries != w.keys or w.bias:
        return None
    last_keys, total = np.full(w.batch, w.keys - 1, np.int32), np.array([w.keys], np.int32)
    call = _run(
        "GroupQueryAttention",
        [*(_tokens_first(x) for x in (inputs.q, inputs.k, inputs.v)), None, None, last_keys, total],
        3,
        threads,
        domain=_VENDOR,
        num_heads=w.heads,
        kv_num_heads=w.kv_heads,
        local_window_size=WINDOW if w.pattern == "window" else -1,
        softcap=w.softcap or 0.0,
    )
    return _heads_first(call, w)


def _is_supported(w: Workload) -> bool:
    return not (w.train or w.dropout or w.kv_dtype or w.page_size) and w.dtype in ("f32", "f16")


def _tokens_first(x: Array) -> NDArray[Any]:
    return as_numpy(x.swapaxes(1, 2)).reshape(x.shape[0], x.shape[2], -1)


def _heads_first(call: Call, w: Workload) -> Call:
    return lambda: call().reshape(w.batch, w.queries, w.heads, w.width).swapaxes(1, 2)


def _run(op: str, arrays: Sequence[Array | None], outputs: int, threads: int, **attributes: Any) -> Call:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime, helper = require("onnxruntime", op), require("onnx", op).helper
    names = ["" if x is None else f"in{i}" for i, x in enumerate(arrays)]
    feed = {name: as_numpy(x) for name, x in zip(names, arrays, strict=True) if name}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    result = helper.make_tensor_value_info("out0", declared[0].type.tensor_type.elem_type, None)
    node = helper.make_node(op, names, [f"out{i}" for i in range(outputs)], **attributes)
    model = helper.make_model(
        helper.make_graph([node], op, declared, [result]),
        opset_imports=[helper.make_opsetid("", 23), helper.make_opsetid(_VENDOR, 1)],
        ir_version=10,
    )
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feed)[0]
