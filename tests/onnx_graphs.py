"""Small ONNX models in ONNX's own text form, and their comparison with stock ONNX Runtime."""

import ctypes

import numpy as np
import onnx
import onnxruntime

import eaves.onnxruntime
from eaves._core.libraries import onnx_operators

LOWEST = float(np.finfo(np.float32).min)
_counter = ctypes.CDLL(str(onnx_operators())).eaves_onnx_served
_counter.restype = ctypes.c_uint64


def randn(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def padding(lengths, keys, *, left=False):
    mask = (np.arange(keys) < np.array(lengths)[:, None]).astype(np.int64)
    return mask[:, ::-1].copy() if left else mask


def model(body, feeds, *, outputs="out", opset=20, dtype=onnx.TensorProto.FLOAT, functions="", **constants):
    """The inputs have the types and ranks of `feeds`, and any sizes. `constants` become initializers."""
    results = ", ".join(f"float[] {name}" for name in outputs.split())
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "local" : 1]>'
    made = onnx.parser.parse_model(f"{header} graph () => ({results}) {{ {body} }} {functions}")
    for output in made.graph.output:
        output.type.tensor_type.elem_type = dtype
    for name, array in feeds.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        made.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, [None] * array.ndim))
    needed = set(body.replace(",", " ").replace("(", " ").replace(")", " ").split())
    for name in needed.intersection(constants):
        value = constants[name]
        array = np.float32(value) if isinstance(value, float) else value
        made.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return made


def options(threads=2):
    made = onnxruntime.SessionOptions()
    made.intra_op_num_threads, made.log_severity_level = threads, 3
    made.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return made


def sessions(source):
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return [host.InferenceSession(source, options()) for host in (onnxruntime, eaves.onnxruntime)]


def assert_same_results(stock, ours, feeds, *, calls=None, tolerance=2e-5):
    """`calls` is how often the fused kernel must run, since the slow way gives the same numbers."""
    feeds = {x.name: feeds[x.name] for x in stock.get_inputs()}
    before, results = _counter(), ours.run(None, feeds)
    assert (ran := _counter() - before) == (ours.served if calls is None else calls), f"{ran} calls"
    for actual, expected in zip(results, stock.run(None, feeds), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_served(source, *all_feeds, nodes=1, **keywords):
    stock, ours = sessions(source)
    assert ours.report() == f"eaves serves {nodes} of {nodes} attention nodes", ours.report()
    assert ours.served == nodes
    for signature in ("get_inputs", "get_outputs"):
        names = [[(x.name, x.type) for x in getattr(session, signature)()] for session in (stock, ours)]
        assert names[0] == names[1]
    for feeds in all_feeds:
        assert_same_results(stock, ours, feeds, **keywords)


def assert_left(source, feeds, why):
    stock, ours = sessions(source)
    assert ours.served == 0
    assert "serves 0 of 1" in ours.report() and why in ours.report(), ours.report()
    assert_same_results(stock, ours, feeds, tolerance=0)
