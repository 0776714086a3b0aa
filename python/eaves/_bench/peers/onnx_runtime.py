"""ONNX Runtime's three attention operators, each as a model of one node."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eaves._bench.arrays import Array, as_numpy
from eaves._bench.inputs import Inputs
from eaves._bench.optional import require
from eaves._bench.peers.forms import Call, additive_mask
from eaves._bench.workloads import WINDOW, Workload

_VENDOR = "com.microsoft"


def attention(w: Workload, inputs: Inputs, threads: int) -> Call | None:
    if not _is_supported(w):
        return None
    q, k, v = (as_numpy(x) for x in (inputs.q, inputs.k, inputs.v))
    bias = additive_mask(w, inputs) if w.bias else None
    mask = inputs.mask if bias is None else bias.astype(q.dtype)
    causal = int(w.is_causal and not w.bias)
    return _run("Attention", [q, k, v, mask], threads, is_causal=causal, softcap=w.softcap or 0.0)


def multi_head(w: Workload, inputs: Inputs, threads: int) -> Call | None:
    """Padding goes in as lengths, and a mask that it has no word for as a bias."""
    if not _is_supported(w) or w.dtype != "f32" or w.heads != w.kv_heads or w.softcap or w.latent:
        return None
    lengths = _lengths(w) if w.pattern == "padded" else None
    bias = additive_mask(w, inputs) if w.has_mask and lengths is None else inputs.bias
    arrays = [_tokens_first(inputs.q), inputs.k, inputs.v, None, lengths, bias]
    attributes = {"domain": _VENDOR, "num_heads": w.heads, "unidirectional": int(w.is_causal)}
    return _heads_first(_run("MultiHeadAttention", arrays, threads, **attributes), w)


def grouped(w: Workload, inputs: Inputs, threads: int) -> Call | None:
    """The last L keys are the new ones. As in generation, past and present share one buffer."""
    is_causal = w.queries == 1 or w.pattern not in ("full", "padded", "prefix")
    # Several new tokens can follow past ones only in a batch of one.
    fits = w.queries in (1, w.keys) or (w.queries < w.keys and w.batch == 1)
    if not (_is_supported(w) and is_causal and fits and w.width % 8 == 0) or w.latent:
        return None
    lengths = _lengths(w)
    cache = [np.array(as_numpy(x)) for x in (inputs.k, inputs.v)]  # copies, since it writes to them
    new = (np.stack([item[:, n - w.queries : n] for item, n in zip(x, lengths, strict=True)]) for x in cache)
    total = np.array([w.keys], np.int32)
    arrays: list[Array | None] = [*map(_tokens_first, (inputs.q, *new)), *cache, lengths - 1, total]
    if (w.bias or w.pattern in ("one-pad", "documents")) and (bias := additive_mask(w, inputs)) is not None:
        arrays += [None, None, None, bias.astype(cache[0].dtype)]
    session, feed = _session(
        "GroupQueryAttention",
        arrays,
        3,
        threads,
        domain=_VENDOR,
        num_heads=w.heads,
        kv_num_heads=w.kv_heads,
        local_window_size=WINDOW if w.pattern == "window" else -1,
        softcap=w.softcap or 0.0,
    )
    binding, out = session.io_binding(), np.empty_like(feed["in0"])
    for name, x in feed.items():
        binding.bind_input(name, "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)
    for index, x in enumerate((out, *cache)):
        binding.bind_output(f"out{index}", "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)

    def call(_bound_by_address: object = feed) -> Array:
        session.run_with_iobinding(binding)
        return out

    return _heads_first(call, w)


def _is_supported(w: Workload) -> bool:
    w = w.without_blocks()
    return not (w.train or w.dropout or w.kv_dtype or w.page_size or w.score) and w.dtype in ("f32", "f16")


def _lengths(w: Workload) -> NDArray[np.int32]:
    """Where the keys of each batch item end."""
    return np.broadcast_to(w.key_range()[1][:, 0, -1, 0], w.batch).astype(np.int32)


def _tokens_first(x: Array) -> NDArray[Any]:
    return as_numpy(x.swapaxes(1, 2)).reshape(x.shape[0], x.shape[2], -1)


def _heads_first(call: Call, w: Workload) -> Call:
    return lambda: call().reshape(w.batch, w.queries, w.heads, w.width).swapaxes(1, 2)


def _run(op: str, arrays: Sequence[Array | None], threads: int, **attributes: Any) -> Call:
    session, feed = _session(op, arrays, 1, threads, **attributes)
    return lambda: session.run(None, feed)[0]


def _session(
    op: str, arrays: Sequence[Array | None], outputs: int, threads: int, **attributes: Any
) -> tuple[Any, dict[str, NDArray[Any]]]:
    """The session, and its inputs by name: in0, in1 and so on. The outputs are out0, out1 and so on."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime, helper = require("onnxruntime", op), require("onnx", op).helper
    names = ["" if x is None else f"in{i}" for i, x in enumerate(arrays)]
    feed = {name: as_numpy(x) for name, x in zip(names, arrays, strict=True) if name}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    element = declared[0].type.tensor_type.elem_type
    results = [helper.make_tensor_value_info(f"out{i}", element, None) for i in range(outputs)]
    node = helper.make_node(op, names, [result.name for result in results], **attributes)
    model = helper.make_model(
        helper.make_graph([node], op, declared, results),
        opset_imports=[helper.make_opsetid("", 23), helper.make_opsetid(_VENDOR, 1)],
        ir_version=10,
    )
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]), feed
