"""Seeded random recipes of moves and masks, against the same nodes in stock ONNX Runtime."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest

from eaves._core.libraries import onnx_operators
from onnx_graphs import LOWEST, options, randn


class Builder:
    """Makes a graph and its recipe together. NumPy only keeps track of the shapes."""

    def __init__(self, seed, feeds):
        self.random, self.feeds = random.Random(seed), feeds
        self.shapes, self.nodes, self.lines = [x.shape for x in feeds], [], []

    def add(self, operator, operands, shape, listed=(), **attributes):
        names = [f"v{index}" for index in (*operands, len(self.shapes))]
        self.nodes.append(onnx.helper.make_node(operator, names[:-1], names[-1:], **attributes))
        self.lines.append(f"{operator} {','.join(map(str, operands))} {','.join(map(str, listed))}")
        self.shapes.append(tuple(shape))
        return len(self.shapes) - 1

    def constant(self, value):
        kind = {list: "ints", int: "int", float: "float"}[type(value)]
        index = self.add(
            "Constant", [], np.shape(value), np.ravel(value).tolist(), **{f"value_{kind}": value}
        )
        name = {"ints": "Integers", "int": "Integer", "float": "Float"}[kind]
        self.lines[-1] = self.lines[-1].replace("Constant", name)
        return index

    def apply(self, operator, *operands, **attributes):
        shape = np.broadcast_shapes(*(self.shapes[x] for x in operands))
        return self.add(operator, operands, shape, attributes.values(), **attributes)

    def reshape(self, x, shape):
        return self.add("Reshape", [x, self.constant(list(shape))], shape, [0])

    def move(self, x):
        shape, pick = self.shapes[x], self.random.choice
        kind, axis = pick(["reshape", "transpose", "slice", "expand"]), pick(range(len(shape)))
        if kind == "reshape":
            sizes, left = [], int(np.prod(shape))
            for _ in range(pick([1, 2, 3])):
                sizes.append(pick([size for size in range(1, left + 1) if left % size == 0]))
                left //= sizes[-1]
            return self.reshape(x, [*sizes, left])
        if kind == "transpose":
            order = self.random.sample(range(len(shape)), len(shape))
            return self.add("Transpose", [x], [shape[i] for i in order], order, perm=order)
        if kind == "slice":
            step = pick([1, 1, 2, -1, -2])
            start, end = pick(range(-shape[axis], shape[axis])), 999 * (1 if step > 0 else -1)
            sizes = [*shape[:axis], len(range(shape[axis])[start:end:step]), *shape[axis + 1 :]]
            return self.add("Slice", [x, *(self.constant([n]) for n in (start, end, axis, step))], sizes)
        sizes = [*shape[:axis], 2, *shape[axis:]]
        narrow = self.reshape(x, [*shape[:axis], 1, *shape[axis:]])
        return self.add("Expand", [narrow, self.constant(sizes)], sizes)

    def moves(self, x):
        for _ in range(self.random.choice(range(4))):
            x = self.move(x)
        return x

    def compare(self, result):
        inputs = [
            onnx.helper.make_tensor_value_info(
                f"v{i}", onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
            for i, x in enumerate(self.feeds)
        ]
        recipe, out = "\n".join([*self.lines, f"Return {result}"]), f"v{result}"
        ours = onnx.helper.make_node("Floats", [x.name for x in inputs], [out], domain="eaves", recipe=recipe)
        versions = [onnx.helper.make_opsetid(*each) for each in (("", 20), ("eaves", 1))]
        registered, results = options(), []
        registered.register_custom_ops_library(str(onnx_operators()))
        registered.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        for nodes in ([ours], self.nodes):
            graph = onnx.helper.make_graph(
                nodes, "g", inputs, [onnx.helper.make_tensor_value_info(out, 1, None)]
            )
            source = onnx.helper.make_model(graph, opset_imports=versions, ir_version=10).SerializeToString()
            feeds = {f"v{i}": x for i, x in enumerate(self.feeds)}
            results += onnxruntime.InferenceSession(source, registered).run(None, feeds)
        np.testing.assert_allclose(*results, atol=2e-5, rtol=2e-5, err_msg=recipe, strict=True)


@pytest.mark.parametrize("seed", range(60))
def test_moves(seed):
    builder = Builder(seed, [randn(2, 3, 4, 6)])
    x = builder.moves(builder.move(0))
    builder.compare(builder.moves(builder.apply("Mul", x, builder.constant(2.0))))


@pytest.mark.parametrize("seed", range(150))
def test_attention(seed):
    pick = random.Random(seed).choice
    b, h, rows, keys = pick([1, 2]), pick([1, 3]), pick([1, 6, 20]), pick([1, 6, 20])

    def some_axes():
        return [pick([1, size]) for size in (b, h, rows, keys)]

    feeds = [
        randn(b, h, rows, 4, seed=1),
        randn(b, pick([1, h]), 4, keys, seed=2),
        randn(pick([1, b]), h, keys, 5),
    ]
    feeds += [np.arange(rows)[:, None] * pick([1, 1, 2]) + pick([0, 3]), np.arange(keys)]
    feeds += [randn(*some_axes(), seed=i) > -0.7 for i in range(2)] + [
        randn(*some_axes(), seed=i) for i in (7, 8)
    ]
    builder = Builder(seed, feeds)
    apply, constant = builder.apply, builder.constant

    def condition(depth=2):
        kind = pick(["input", "position", "distance", *["Not", "And", "Or", "Xor"] * bool(depth)])
        if kind == "position":
            return apply(pick(["Less", "GreaterOrEqual", "Equal"]), *pick([(3, 4), (4, 3)]))
        if kind == "distance":
            return apply("LessOrEqual", apply("Abs", apply("Sub", 3, 4)), constant(pick([0, 4])))
        return (
            pick([5, 6])
            if kind == "input"
            else apply(kind, *(condition(depth - 1) for _ in range(2 - (kind == "Not"))))
        )

    scores = builder.add("MatMul", [0, 1], (b, h, rows, keys))
    for _ in range(pick(range(4))):
        fill, kind = constant(pick([LOWEST, -np.inf, -1e30, -2.0])), pick(range(6))
        scores = [
            lambda x, fill: apply("Where", condition(), x, fill),
            lambda x, fill: apply("Add", x, apply("Where", condition(), constant(0.0), fill)),
            lambda x, fill: apply("Add", apply("Where", condition(), 7, fill), x),
            lambda x, _: apply("Add", x, 8),
            lambda x, _: apply("Mul", x, constant(0.5)),
            lambda x, _: apply("Max", x, constant(LOWEST)),
        ][kind](scores, fill)
    weights = builder.add("Softmax", [scores], (b, h, rows, keys), [-1, 0, 0])
    builder.compare(builder.moves(builder.add("MatMul", [weights, 2], (b, h, rows, 5))))
