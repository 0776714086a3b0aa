"""Times single attention nodes in ONNX Runtime, as they are and with eaves. These show where eaves loses."""

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime

import eaves.onnxruntime
from eaves._bench.timing import Comparison, interleave, timer_of

HEADER = '<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>'
DENSE = "float[b, h, l, e] q, float[b, h, e, s] k, float[b, h, s, e] v"
PLAIN = f"""plain ({DENSE}) => (float[b, h, l, e] out) {{
    scores = MatMul(q, k)  weights = Softmax(scores)  out = MatMul(weights, v)
}}"""
BIASED = f"""biased ({DENSE}, float[1, h, l, s] first, float[b, 1, l, s] second) => (float[b, h, l, e] out) {{
    scores = MatMul(q, k)  once = Add(scores, first)  twice = Add(once, second)
    weights = Softmax(twice)  out = MatMul(weights, v)
}}"""
DECODE = """decode (
    float[1, 1, 576] q, float[1, 1, 192] k, float[1, 1, 192] v, float[1, 3, s, 64] past_k,
    float[1, 3, s, 64] past_v, int32[1] last, int32 total
) => (float[1, 1, 576] out, float[1, 3, t, 64] all_k, float[1, 3, t, 64] all_v) {
    out, all_k, all_v = com.microsoft.GroupQueryAttention <num_heads = 9, kv_num_heads = 3> (
        q, k, v, past_k, past_v, last, total
    )
}"""
Feeds = dict[str, Any]


def normal(**shapes: tuple[int, ...]) -> Feeds:
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}


def jobs() -> Iterator[tuple[str, str, Feeds]]:
    yield "one head of 8 tokens", PLAIN, normal(q=(1, 1, 8, 8), k=(1, 1, 8, 8), v=(1, 1, 8, 8))
    for keys in (256, 4000):
        new, past = (1, 1, 192), (1, 3, keys, 64)
        lengths = {"last": np.array([keys - 1], np.int32), "total": np.array(keys, np.int32)}
        feeds = normal(q=(1, 1, 576), k=new, v=new, past_k=past, past_v=past) | lengths
        yield f"GroupQueryAttention, 9/3 heads, one query on {keys:,} keys", DECODE, feeds
    dense = normal(q=(4, 12, 256, 64), k=(4, 12, 64, 256), v=(4, 12, 256, 64))
    biases = normal(first=(1, 12, 256, 256), second=(4, 1, 256, 256))
    yield "4 x 256 tokens, 12 heads, with two dense biases", BIASED, dense | biases


def runner(host: Any, graph: str, feeds: Feeds) -> tuple[Callable[[], None], Any]:
    """The call and its result. A cache grows in place, which is stock's fastest form."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = host.InferenceSession(onnx.parser.parse_model(HEADER + graph).SerializeToString(), options)
    if getattr(session, "served", 1) != 1:
        raise SystemExit(session.report())
    bound = session.io_binding()
    bound.bind_output("out")
    for name, array in feeds.items():
        value = onnxruntime.OrtValue.ortvalue_from_numpy(array)
        bound.bind_ortvalue_input(name, value)
        if name.startswith("past_"):
            bound.bind_ortvalue_output(name.replace("past", "all"), value)
    run = partial(session.run_with_iobinding, bound)
    run()
    return run, bound.copy_outputs_to_cpu()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds
    print("node | stock | eaves | speed-up")
    for name, graph, feeds in jobs():
        (stock, want), (ours, got) = (runner(host, graph, feeds) for host in (onnxruntime, eaves.onnxruntime))
        np.testing.assert_allclose(got, want, atol=1e-4)
        times = interleave({"stock": timer_of(stock), "eaves": timer_of(ours)}, rounds, lambda: None)
        gain = Comparison(times["eaves"], times["stock"])
        print(name, *times.values(), gain, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
