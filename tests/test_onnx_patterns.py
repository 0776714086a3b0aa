"""Attention that is written out in ONNX's basic operators, in many spellings, against stock ONNX Runtime."""

import numpy as np
import onnx
import pytest

from eaves._onnx import files
from onnx_graphs import (
    LOWEST,
    assert_left,
    assert_same_results,
    assert_served,
    model,
    padding,
    randn,
    sessions,
)

B, H, L, S, E = 3, 4, 37, 45, 8
CONSTANTS = {
    "zero": 0.0,
    "one": 1.0,
    "scale": 0.3,
    "cap": 2.0,
    "lowest": LOWEST,
    "low": -1e4,
    "mild": -3.0,
    "minus_inf": -np.inf,
    "i0": 0,
    "i1": 1,
    "i2": 2,
    "i5": 5,
    "first": [0],
    "second": [1],
    "third": [2],
    "last": [-1],
    "middle": [1, 2],
    "sides": [1, 3],
    "merged": [0, 0, -1],
    "flat": [B * H, L, S],
    "stack": [B * H, -1, E],
    "square": [B, H, L, S],
    "groups": [B, 2, 2, S, E],
    "heads": [B, H, S, E],
    "triangle": np.tril(np.ones((64, 64), bool))[None, None],
    "corner": [L, S],
    "origin": [0, 0],
    "matrix": [2, 3],
}
# It gives `s`, the scaled scores, and the masks `real`, `near` and `earlier`.
START = """
    kt = Transpose <perm = [0, 1, 3, 2]> (k)  product = MatMul(q, kt)  s = Mul(product, scale)
    wide = Unsqueeze(mask, middle)  real = Cast <to = 9> (wide)
    q_shape = Shape(q)  k_shape = Shape(k)  queries = Gather(q_shape, i2)  keys = Gather(k_shape, i2)
    rows = Range(i0, queries, i1)  columns = Range(i0, keys, i1)  row = Unsqueeze(rows, second)
    d = Sub(columns, row)  far = Abs(d)  near = LessOrEqual(far, i5)  earlier = LessOrEqual(columns, row)
"""
END = "w = Softmax(x)  out = MatMul(w, v)"
MASKS = {
    "none": "x = Identity(s)",
    "inverted": "f = Cast <to = 1> (wide)  g = Sub(one, f)  m = Mul(g, FILL)  x = Add(s, m)",
    "added": "m = Where(real, zero, FILL)  x = Add(m, s)",
    "replaced": "hidden = Not(real)  x = Where(hidden, FILL, s)",
    "subtracted": "up = Neg(FILL)  m = Where(real, zero, up)  x = Sub(s, m)",
    "causal": "both = And(real, earlier)  e = Expand(both, second)  m = Where(e, zero, FILL)  x = Add(s, m)",
    "window": "both = And(near, real)  m = Where(both, zero, FILL)  x = Add(s, m)",
    "two masks": "a = Where(earlier, s, FILL)  m = Where(real, zero, low)  x = Add(a, m)",
    "either": "both = Or(near, real)  x = Where(both, s, FILL)",
    "bias": "m = Where(real, zero, FILL)  all = Add(bias, m)  x = Add(s, all)",
    "two biases": "a = Add(s, bias)  b = Add(a, bias)  x = Where(real, b, FILL)",
    "scaled later": "m = Where(real, zero, FILL)  a = Add(product, m)  x = Div(a, cap)",
    "capped": "a = Div(s, cap)  b = Tanh(a)  c = Mul(b, cap)  x = Where(real, c, FILL)",
    "lifted": "m = Where(real, zero, FILL)  n = Where(earlier, zero, FILL)  a = Add(s, m)  b = Add(a, n)"
    "  x = Max(b, lowest)",
    "queries too": "own = Unsqueeze(query_mask, sides)  both = Mul(own, wide)  c = Cast <to = 9> (both)"
    "  x = Where(c, s, FILL)",
    "triangle": "full = Expand(FILL, corner)  m = Trilu(full, i1)  x = Add(s, m)",
    "stored": "t = Slice(triangle, origin, corner, matrix)  x = Where(t, s, FILL)",
    "largest taken": "a = Where(real, s, FILL)  top = ReduceMax(a, last)  x = Sub(a, top)",
}


def feeds(*, queries=L, lengths=(S, 20, 0), left=False, size=1, heads=H):
    return {
        "q": randn(B, H, queries, E, seed=1) * np.float32(size),
        "k": randn(B, heads, S, E, seed=2) * np.float32(size),
        "v": randn(B, heads, S, E, seed=3),
        "mask": padding(lengths, S, left=left),
        "query_mask": padding([queries, 9, 0], queries),
        "bias": randn(1, H, queries, S, seed=4),
    }


def graph(body, given=None, **keywords):
    return model(START + body, given or feeds(), **CONSTANTS | keywords)


@pytest.mark.parametrize("fill", ["lowest", "minus_inf", "low", "mild"])
@pytest.mark.parametrize("mask", MASKS)
def test_masks(mask, fill):
    """The last text is all padding. Beside -10,000 a score keeps three decimals, whose rounding differs."""
    cases = [feeds(), feeds(left=True), feeds(lengths=[S] * B)]
    cases += [] if mask in ("triangle", "stored") else [feeds(queries=1)]
    is_coarse = fill == "low" or mask == "two masks"
    source = graph(f"{MASKS[mask].replace('FILL', fill)} {END}")
    assert_served(source, *cases, tolerance=2e-3 if is_coarse else 2e-5)
    assert_served(source, cases[2])


def test_a_finite_fill_does_not_hide_a_key_with_a_huge_score():
    given = feeds(lengths=(S, 20, 9))
    given["k"][:, :, -1] = 1e5
    source = graph(f"{MASKS['added'].replace('FILL', 'low')} {END}")
    assert_served(source, given)
    assert np.isclose(sessions(source)[1].run(None, given)[0][1], given["v"][1, :, -1:]).all(-1).any()


@pytest.mark.parametrize("name", "qkv")
def test_nan_behind_a_finite_fill_spreads_as_in_stock(name):
    given = feeds(lengths=(S, 20, 9))
    given[name][1, 2, 30, 3] = np.nan
    assert_served(graph(f"{MASKS['added'].replace('FILL', 'lowest')} {END}"), given)


SPELLINGS = {
    "nan to zero": "x = Where(real, s, minus_inf)  a = Softmax(x)  n = IsNaN(a)  w = Where(n, zero, a)"
    "  out = MatMul(w, v)",
    "casts and dropout": "a = Softmax(s)  b = Cast <to = 1> (a)  w = Dropout(b)  out = MatMul(w, v)",
    "merged heads": "w = Softmax(s)  o = MatMul(w, v)  t = Transpose <perm = [0, 2, 1, 3]> (o)"
    "  out = Reshape(t, merged)",
    "heads in the batch": "a = Where(real, s, lowest)  x = Reshape(a, flat)  w = Softmax(x)"
    "  u = Reshape(v, stack)  out = MatMul(w, u)",
    "scaled operands": "a = Mul(q, scale)  b = Div(kt, cap)  x = MatMul(a, b) " + END,
    "einsum": 'x = Einsum <equation = "bhkd,bhqd->bhqk"> (k, q)  w = Softmax(x)'
    '  out = Einsum <equation = "bhqk, bhkd -> bqhd"> (w, v)',
    "einsum with dots": 'x = Einsum <equation = "...qd,...kd->...qk"> (q, k)  w = Softmax(x)'
    '  out = Einsum <equation = "...kd,...qk->...qd"> (v, w)',
    "fused product": "x = com.microsoft.FusedMatMul <alpha = 0.25, transB = 1> (q, k) " + END,
    "measured": "x = Identity(s)  sizes = Shape(x)  w = Softmax(x)  o = MatMul(w, v)"
    "  some = Shape <start = 0, end = 2> (o)  all = Concat <axis = 0> (some, last)  out = Reshape(o, all)"
    "  other = Cast <to = 1> (sizes)",
    "in a branch": "go = Greater(queries, i1)  out = If(go) <then_branch = a () => (float[] y) "
    "{ p = MatMul(q, kt)  w = Softmax(p)  y = MatMul(w, v) }, "
    "else_branch = b () => (float[] z) { z = Neg(q) }>",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(spelling):
    outputs = "out other" if spelling == "measured" else "out"
    assert_served(graph(SPELLINGS[spelling], outputs=outputs), feeds())


def test_a_function_of_the_model():
    function = """<domain: "local", opset_import: ["" : 20]>
        Weigh (x, v) => (out) { w = Softmax(x)  out = MatMul(w, v) }"""
    assert_served(graph("out = local.Weigh(s, v)", functions=function), feeds())


def operators(source):
    rewritten = onnx.load_from_string(files.in_memory(source.SerializeToString(), 0, {})[1])
    return {node.op_type for node in rewritten.graph.node}


def test_repeated_heads_and_masks_are_not_made():
    body = """
        k5 = Unsqueeze(k, third)  k_all = Expand(k5, groups)  k4 = Reshape(k_all, heads)
        v5 = Unsqueeze(v, third)  v_all = Expand(v5, groups)  v4 = Reshape(v_all, heads)
        keys_t = Transpose <perm = [0, 1, 3, 2]> (k4)  a = MatMul(q, keys_t)
        both = And(near, real)  full = Expand(both, square)  m = Where(full, zero, lowest)  x = Add(a, m)
        w = Softmax(x)  o = MatMul(w, v4)  out = Transpose <perm = [0, 2, 1, 3]> (o)
    """
    given = feeds(heads=2)
    source = model(
        START.replace("product = MatMul(q, kt)  s = Mul(product, scale)", "") + body, given, **CONSTANTS
    )
    assert_served(source, given)
    assert operators(source) == {"Attention", "Cast", "Gather", "Range", "Shape", "Unsqueeze"}


@pytest.mark.parametrize("empty", ["B", "L"])
def test_empty_inputs(empty):
    given = {
        name: x[:0] if empty == "B" else x for name, x in feeds(queries=L if empty == "B" else 0).items()
    }
    assert_served(graph(f"x = Where(real, s, lowest) {END}"), given, calls=0)


def test_other_shapes_than_attention_has_are_computed_too():
    """The rewriter cannot know these sizes: one query's score is broadcast to a bias's keys."""
    given = feeds() | {"k": randn(B, H, 1, E)}
    assert_served(graph(f"x = Add(s, bias) {END}", given), given, calls=0)


def test_shapes_that_do_not_fit_are_an_error_that_names_them():
    _, ours = sessions(graph(f"x = Add(s, bias) {END}"))
    with pytest.raises(
        Exception, match=r"eaves: shapes \[3, 4, 37, 45\] and \[1, 4, 2, 45\] do not broadcast"
    ):
        ours.run(None, feeds() | {"bias": randn(1, H, 2, S)})


def test_half_precision():
    given = {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in feeds().items()}
    numbers = {"scale": np.float16(0.3), "low": np.float16(-65504), "zero": np.float16(0)}
    body = "m = Where(real, zero, low)  x = Add(s, m)  y = Cast <to = 1> (x)  z = Softmax(y)"
    source = graph(f"{body}  w = Cast <to = 10> (z)  out = MatMul(w, v)", given, dtype=10, **numbers)
    assert_served(source, given | {"mask": padding([S, 20, 3], S)}, tolerance=2e-3)


REFUSALS = {
    "weights are an output": ("other = Softmax(s)  out = MatMul(other, v)", "an output of the model"),
    "scores are read": (f"x = Identity(s)  other = Neg(x) {END}", "also read by Neg"),
    "another axis": ("w = Softmax <axis = 2> (s)  out = MatMul(w, v)", "along the last axis"),
    "a factor for each score": (f"x = Mul(s, bias) {END}", "scores pass through Mul"),
    "an activation": (f"x = Relu(s) {END}", "scores pass through Relu"),
    "a cap after the bias": (f"a = Add(s, bias)  x = Tanh(a) {END}", "scores pass through Tanh"),
    "a floor": (f"x = Max(s, mild) {END}", "scores pass through Max"),
    "scores twice": (f"x = Add(s, s) {END}", "scores pass through Add"),
    "masked weights": ("a = Softmax(s)  w = Mul(a, bias)  out = MatMul(w, v)", "weights pass through Mul"),
    "nan to one": (
        "a = Softmax(s)  n = IsNaN(a)  w = Where(n, one, a)  out = MatMul(w, v)",
        "weights pass through Where",
    ),
    "weights on the right": (
        "w = Softmax(s)  qt = Transpose <perm = [0, 1, 3, 2]> (q)  out = MatMul(qt, w)",
        "not multiplied with values",
    ),
    "doubles": (
        "x = Cast <to = 11> (s)  a = Softmax(x)  w = Cast <to = 1> (a)  out = MatMul(w, v)",
        "cast to double",
    ),
    "quantised": (f"a = QuantizeLinear(s, scale)  x = DequantizeLinear(a, scale) {END}", "are quantised"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_what_is_not_proved_equal_is_left_with_its_reason(case):
    body, why = REFUSALS[case]
    assert_left(graph(body, outputs="out other" if "other =" in body else "out"), feeds(), why)


def test_a_default_for_an_input_is_no_constant():
    source = graph(f"x = Identity(s) {END}")
    source.graph.input.append(onnx.helper.make_tensor_value_info("scale", onnx.TensorProto.FLOAT, []))
    stock, ours = sessions(source)
    assert ours.served == 1
    assert_same_results(stock, ours, feeds())
    given = feeds() | {"scale": np.array(0.7, np.float32)}
    np.testing.assert_allclose(ours.run(None, given)[0], stock.run(None, given)[0], atol=2e-5)


def test_a_classifier_is_no_attention():
    given = {"x": randn(5, E)}
    source = model("a = MatMul(x, weights)  out = Softmax(a)", given, weights=randn(E, 3))
    assert sessions(source)[1].report() == "no attention was found in the model"
