"""`eaves.torch.flex_attention` against the dense formula, and against torch's eager one."""

import inspect
import math
import random

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.attention import flex_attention as stock
from torch.utils.flop_counter import FlopCounterMode

from eaves.torch import flex_attention
from flex_reference import blocks, check, dense, learned, mask_mods, score_mods, with_gradients
from support import assert_close, needs_torch, qkv, randn, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*(flex_attention called without|return_lse is deprecated)")

# Queries, keys and key heads: prefill with one head in the lanes and with several, and decode.
SHAPES = [(150, 200, 4), (70, 131, 2), (2, 300, 1)]
SCORE_MODS, MASK_MODS = list(score_mods(1, 1, 1, 1)), list(mask_mods(1, 1, 1))


@pytest.mark.parametrize(("queries", "keys", "kv_heads"), SHAPES)
@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_functions(name, queries, keys, kv_heads):
    score_mod, captured = score_mods(2, 4, queries, keys)[name]
    inputs = qkv(queries, keys, kv_heads=kv_heads)
    check(flex_attention, inputs, score_mod, None, captured)
    check(flex_attention, inputs, score_mod, mask_mods(2, queries, keys)["window"], captured)


@pytest.mark.parametrize("size", [128, 16, (48, 7), (1, 300)])
@pytest.mark.parametrize("name", MASK_MODS)
def test_mask_functions(name, size):
    for queries, keys, kv_heads in SHAPES:
        check(
            flex_attention,
            qkv(queries, keys, kv_heads=kv_heads),
            None,
            mask_mods(2, queries, keys)[name],
            (),
            size,
        )


@pytest.mark.parametrize("name", ["alibi", "t5", "graph", "causal"])
def test_values_are_those_of_torchs_eager_function(name):
    inputs, (score_mod, _) = qkv(70, 131), score_mods(2, 4, 70, 131)[name]
    block_mask = blocks(mask_mods(2, 70, 131)["documents"], *inputs[:2])
    with torch.no_grad():
        for ours, theirs in zip(
            *(
                f(*inputs, score_mod, block_mask, 0.3, True, True)
                for f in (flex_attention, stock.flex_attention)
            ),
            strict=True,
        ):
            assert_close(ours, theirs)


UNARY = """abs acos asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor frac log log10 log1p
log2 neg reciprocal round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc isnan isinf isfinite
logical_not acosh logit nan_to_num signbit deg2rad"""
ACTIVATIONS = """elu gelu hardtanh leaky_relu logsigmoid relu relu6 silu softplus softsign mish selu celu
hardsigmoid hardswish tanhshrink"""
BINARY = """add sub mul div pow atan2 hypot maximum minimum fmod remainder logaddexp lt le gt ge eq ne
logical_and logical_or logical_xor copysign fmax fmin xlogy"""
ON_INTEGERS = "add sub mul div floor_divide remainder fmod bitwise_and bitwise_or bitwise_xor maximum minimum"


@pytest.mark.parametrize("name", [*UNARY.split(), *ACTIVATIONS.split(), *BINARY.split()])
def test_each_function_and_its_derivative(name):
    function = getattr(functional if name in ACTIVATIONS.split() else torch, name)
    is_positive = name in ("log", "log10", "log2", "sqrt", "rsqrt", "pow", "reciprocal", "acosh")
    reach = 0.9 if name in ("acos", "asin", "atanh", "log1p", "tan") else 7
    x = randn(20, dtype=torch.float64).tanh() * reach
    x, y = (x.abs() + 1.1 if is_positive else x).requires_grad_(), learned(30)
    operands = 2 if name in BINARY.split() else 1

    def score_mod(s, b, h, i, j):
        first, second = x[i].sigmoid() if name == "logit" else x[i], y[j] + s / 8
        arguments = first, second.exp() if name == "xlogy" else second
        return s * (function(*arguments[:operands]) * 1.0).div(8).tanh()

    check(flex_attention, qkv(20, 30, dtype=torch.float64), score_mod, None, [x, y], tolerance=1e-6)
    if operands == 1:
        check(flex_attention, qkv(20, 30), score_mod, None, [x])


AT_ZERO = {
    "clamp": lambda x, y: x.clamp(0, 1) + 2 * x.clamp(-1, 0),
    "clamp_min and clamp_max": lambda x, y: x.clamp_min(0) + 2 * y.clamp_max(0),
    "clamp by tensors": lambda x, y: x.clamp(min=y) + 2 * x.clamp_max(y) + 4 * x.clamp(y, y + 1),
    "clamp by a constant tensor": lambda x, y: x.clamp(min=torch.zeros_like(x)),
    "extremes": lambda x, y: x.fmax(y) + 2 * x.fmin(y) + 4 * x.maximum(y) + 8 * x.minimum(y),
    "xlogy": lambda x, y: x.xlogy(y + 2),
    "kinks": lambda x, y: x.abs() + x.relu() + functional.hardtanh(y, 0, 1) + functional.leaky_relu(y),
}


@pytest.mark.parametrize("name", AT_ZERO)
def test_a_table_that_starts_at_a_bound_has_torchs_gradient(name):
    x, y = torch.zeros(30, requires_grad=True), torch.zeros(30, requires_grad=True)

    def score_mod(s, b, h, i, j):
        return s + AT_ZERO[name](x[j], y[j]) + y[j]

    check(flex_attention, qkv(20, 30), score_mod, None, [x, y])


def test_the_origin_gives_atan2_no_gradient():
    x = torch.zeros(30, requires_grad=True)
    flex_attention(
        *qkv(20, 30, kv_heads=4), lambda s, b, h, i, j: s + x[j].atan2(x[j])
    ).square().sum().backward()
    assert not x.grad.any()


def test_a_logarithm_sees_a_denormal_power():
    def score_mod(s, b, h, i, j):
        return s + ((-88.0 - j / 4).exp().log() + 88)

    check(flex_attention, qkv(20, 10), score_mod)


def test_a_numpy_array_that_changes_after_its_use_is_refused():
    def score_mod(s, b, h, i, j):
        gain = np.ones(1, np.float32)
        scaled = s * torch.from_numpy(gain)[0]
        gain += 1
        return scaled

    with pytest.raises(NotImplementedError, match="changes a NumPy array"):
        flex_attention(*qkv(4, 4, kv_heads=4), score_mod)


@pytest.mark.parametrize("name", ON_INTEGERS.split())
def test_integers_keep_torchs_signs_and_rounding(name):
    def score_mod(s, b, h, i, j):
        return s + getattr(torch, name)(i - 11, 2 * j - 31) / 16

    check(flex_attention, qkv(20, 30), score_mod)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3), (torch.float64, 1e-6)]
)
@pytest.mark.parametrize(("queries", "keys", "kv_heads"), SHAPES)
def test_other_types(dtype, tolerance, queries, keys, kv_heads):
    table = learned(4, queries + keys).detach().to(dtype).requires_grad_()
    inputs = qkv(queries, keys, kv_heads=kv_heads, width=64, dtype=dtype)
    causal = mask_mods(2, queries, keys)["causal"]

    def score_mod(s, b, h, i, j):
        # The reference would sum the table's gradient in the table's own type.
        return s + (table.double() if torch.is_tensor(s) else table)[h, i - j]

    check(flex_attention, inputs, score_mod, causal, [table], tolerance=tolerance)


INTEGERS = """I+I I-I I*2 -I I//3 I%5 abs(I) I.clamp(-4,9) torch.where(B,I,I) torch.maximum(I,I) B.long()
ids[I%9] (I>>1) i-j j-i+h"""
TRUTHS = "I<I I>=I I==I I!=3 B&B B|B B^B ~B flags[I%9]"
FLOATS = "F+F F-F F*F.tanh() F/3 F.sigmoid() torch.where(B,F,F) (I/64).sin() x[I%9] y[h,I%9] F*B -F"
GRAMMAR = {
    "I": ("b h i j i j 2 -7", INTEGERS),
    "B": ("i<j h>1 j>40", TRUTHS),
    "F": ("s s x[h] y[b,j%9]", FLOATS),
}


def expression(kind, depth, draw):
    form = draw.choice(GRAMMAR[kind][depth > 0].split())
    form = f"i*0+{form}" if form in ("2", "-7") else form
    return (
        "("
        + "".join(expression(c, depth - draw.randint(1, 2), draw) if c in GRAMMAR else c for c in form)
        + ")"
    )


@pytest.mark.parametrize("seed", range(60))
def test_random_functions(seed):
    draw, x, y = random.Random(seed), learned(9), learned(6, 9)
    names = {"torch": torch, "x": x, "y": y, "ids": torch.arange(9) * 5 % 7 - 3, "flags": randn(9) > 0}
    score_mod = eval(f"lambda s, b, h, i, j: s + {expression('F', 4, draw)}", names)
    mask_mod = eval(f"lambda b, h, i, j: {expression('B', 3, draw)}", names)
    inputs = qkv(
        draw.choice([1, 3, 37, 140]), draw.choice([5, 130, 270]), heads=6, kv_heads=draw.choice([1, 2, 6])
    )
    check(flex_attention, inputs, score_mod, mask_mod, [x, y], draw.choice([8, 50, 128]))


def test_many_heads_on_one_key_head_and_keys_shared_by_the_batch():
    q, k, v = qkv(9, 140, heads=20, kv_heads=1, value_width=24)
    score_mod, captured = score_mods(2, 20, 9, 140)["table"]
    check(flex_attention, (q, k[:1], v[:1]), score_mod, mask_mods(2, 9, 140)["dilated by head"], captured)


def test_the_signature_is_torchs():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (flex_attention, stock.flex_attention)
    )
    assert ours[: len(theirs)] == theirs


@needs_torch("AuxRequest")
def test_auxiliary_results():
    q, k, v = qkv(kv_heads=4)
    out, aux = flex_attention(q, k, v, lambda s, *_: s * 2, return_aux=stock.AuxRequest(True, True))
    assert_close(aux.lse, (q @ k.mT / 2).logsumexp(-1))
    assert_close(aux.max_scores, (q @ k.mT / 2).amax(-1))
    assert flex_attention(q, k, v, return_aux=stock.AuxRequest())[1] == (None, None)
    assert out.shape == q.shape


def test_listed_blocks_count_without_a_mask_function():
    q, k, v = qkv(40, 64, kv_heads=4)
    counts, indices = torch.tensor([[[2, 0, 1]]]).int(), torch.tensor([[[[3, 0, 1, 2]] * 3]]).int()
    block_mask = stock.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=16, seq_lengths=(40, 64))
    expected, _ = dense(q, k, v, None, lambda b, h, i, j: (j >= 48) & (i // 16 != 1) | (j < 16) & (i < 16))
    assert_close(flex_attention(q, k, v, block_mask=block_mask), expected)


def test_captured_values_are_read_afresh():
    inputs, state = qkv(kv_heads=4), {"bias": randn(21), "gain": 1.0}
    offset = torch.tensor(0)

    def score_mod(s, b, h, i, j):
        return s * state["gain"] + state["bias"][j]

    def mask_mod(b, h, i, j):
        return j <= i + offset

    block_mask = blocks(mask_mod, *inputs[:2])
    for change in (
        state["bias"].neg_,
        lambda: offset.add_(5),
        lambda: state.update(bias=randn(30), gain=2.0),
    ):
        change()
        assert_close(flex_attention(*inputs, score_mod, block_mask), dense(*inputs, score_mod, mask_mod)[0])


def test_a_function_may_read_the_queries_and_keys():
    def call(flex):
        return lambda q, k, v: flex(q, k, v, lambda s, b, h, i, j: s + q[b, h, i, 0] * k[b, h, j, 1])

    ours = call(lambda *arguments: flex_attention(*arguments, return_lse=True))
    inputs = qkv(kv_heads=4)
    for got, want in zip(
        with_gradients(ours, inputs, []), with_gradients(call(dense), inputs, []), strict=True
    ):
        assert_close(got, want)


@pytest.mark.parametrize("name", ["table", "graph", "learned alibi"])
def test_bits_do_not_depend_on_the_threads(name):
    inputs, (score_mod, captured) = qkv(400, 500), score_mods(2, 4, 400, 500)[name]
    block_mask, before = blocks(mask_mods(2, 400, 500)["prefix"], *inputs[:2]), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            call = lambda *qkv: flex_attention(*qkv, score_mod, block_mask, None, True, True)  # noqa: E731
            results.append(with_gradients(call, inputs, captured))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True))


def test_what_is_hidden_has_no_effect():
    q, k, v = qkv(140, 140, kv_heads=4)
    table = learned(140)

    def visible(b, h, i, j):
        return (j <= i) & (j != 7)

    # Above the diagonal, the root is NaN and the index out of range.
    def results(k, v, distance):
        def score_mod(s, b, h, i, j):
            return s * (distance(i, j) + 0.5).sqrt() / 8 + table[139 - distance(i, j)]

        block_mask = blocks(visible, q, k)
        return with_gradients(
            lambda *qkv: flex_attention(*qkv, score_mod, block_mask, return_lse=True), (q, k, v), [table]
        )

    expected = results(k, v, lambda i, j: (i - j).abs())
    k[:, :, 7], v[:, :, 7] = math.nan, math.inf
    for got, want in zip(results(k, v, lambda i, j: i - j), expected, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize(
    "index",
    [
        lambda b, h, i, j: j + 1,
        lambda b, h, i, j: i - j - 2,
        lambda b, h, i, j: i * j + 10**9,
        lambda b, h, i, j: h + 147,
        lambda b, h, i, j: i + j + 1,
        lambda b, h, i, j: (j / 0.0).long(),
    ],
)
def test_an_index_out_of_range_is_an_error(index, queries):
    inputs, table = qkv(queries, 150, kv_heads=4), torch.zeros(150)
    with pytest.raises(
        IndexError, match=r"score_mod indexes a tensor of shape \[150\] out of range, at b=\d"
    ):
        flex_attention(*inputs, lambda s, *place: s + table[index(*place)])
    block_mask = blocks(lambda b, h, i, j: j % 2 == 0, *inputs[:2])
    block_mask.mask_mod = lambda *place: table[index(*place)] == 0
    with pytest.raises(IndexError, match=r"mask_mod indexes a tensor of shape \[150\] out of range"):
        flex_attention(*inputs, block_mask=block_mask)


def test_an_index_may_not_spill_into_the_next_row():
    table = torch.zeros(5, 20)
    with pytest.raises(IndexError, match="kv_idx=20"):
        flex_attention(*qkv(kv_heads=4), lambda s, b, h, i, j: s * table[h, j])


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, *_: torch.lgamma(s), "no lgamma"),
        (lambda s, *_: s.digamma(), "no digamma"),
        (lambda s, b, h, i, j: s if i > j else -s, "cannot branch"),
        (lambda s, *_: math.exp(s), "not a Python number"),
        (lambda s, b, h, i, j: s + torch.ones(4, 3)[h], "down to one element"),
        (lambda s, b, h, i, j: s + torch.ones(4, 2000)[h].sum(), "a row of at most 1024"),
        (lambda s, b, h, i, j: s + torch.ones(4, 3)[h].cumsum(0)[1], "no cumsum"),
        (lambda s, b, h, i, j: s + s.view(torch.int32), "no view as another type"),
        (lambda s, b, h, i, j: s.to(torch.float8_e4m3fn).float(), "no arithmetic in torch.float8_e4m3fn"),
        (lambda s, b, h, i, j: s.round(decimals=1), "no round with decimals"),
        (lambda s, b, h, i, j: s + torch.ones(30)[i : j + 1].sum(), "no slice that follows a tensor"),
        (lambda s, b, h, i, j: s + (torch.ones(4, 30)[h] * 2)[j], "a row that it has computed"),
        (lambda s, b, h, i, j: s + [1.0, 2.0, 3.0, 4.0][h], "not a Python number"),
        (lambda s, b, h, i, j: s + torch.tensor(h), "no tensor"),
    ],
)
def test_what_eaves_lacks_is_named(score_mod, message):
    with pytest.raises(NotImplementedError, match=message):
        flex_attention(*qkv(kv_heads=4), score_mod)


def test_wrong_arguments():
    q, k, v = qkv(kv_heads=4)
    other = blocks(stock.noop_mask, q[:, :, :5], k)
    broken = blocks(stock.noop_mask, q, k, 4)
    broken.full_kv_indices[0, 0, 0, 0] = 99
    for arguments, error, message in [
        ((q[0], k, v), ValueError, "query"),
        ((q, k[:, :2], v[:, :2]), ValueError, "enable_gqa"),
        ((q, k.double(), v), TypeError, "f64"),
        ((q, k, v, other), TypeError, "score_mod must be a function"),
        ((q, k, v, None, torch.ones(9, 21)), TypeError, "BlockMask"),
        ((q, k, v, None, other), ValueError, "5 queries"),
        ((q, k, v, None, broken), IndexError, "out of range"),
        ((q[:, :3], k[:, :3], v[:, :3], None, blocks(stock.noop_mask, q, k)), ValueError, "block_mask"),
        ((q, k, v, lambda s, *_: None), TypeError, "must return"),
    ]:
        with pytest.raises(error, match=message):
            flex_attention(*arguments)


def test_empty_inputs():
    table = learned(30)
    for queries, keys in [(0, 5), (5, 0)]:
        inputs = [x.requires_grad_() for x in qkv(queries, keys, kv_heads=4)]
        out = flex_attention(*inputs, lambda s, b, h, i, j: s + table[j])
        assert out.shape == (2, 4, queries, 16) and not out.any()
        assert not any(d.any() for d in torch.autograd.grad(out.sum(), [*inputs, table]))


def test_a_second_derivative_is_refused():
    q, k, v = (x.requires_grad_() for x in qkv(kv_heads=4))
    (d_q,) = torch.autograd.grad(flex_attention(q, k, v, lambda s, *_: s.tanh()).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        d_q.sum().backward()


@pytest.mark.parametrize("transform", [torch.func.grad, torch.vmap])
def test_a_transform_is_refused_by_name(transform):
    q, k, v = qkv(kv_heads=4)
    with pytest.raises(NotImplementedError, match=r"torch\.func or torch\.vmap"):
        transform(lambda x: flex_attention(x.reshape(q.shape), k, v).sum())(q[None])


def test_flops_are_counted_as_for_dense_attention():
    q, k, v = (randn(2, 4, *shape).requires_grad_() for shape in ((5, 16), (7, 16), (7, 3)))
    with FlopCounterMode(display=False) as counter:
        out = flex_attention(q, k, v, lambda s, *_: s.tanh())
        assert counter.get_total_flops() == 2 * (2 * 4 * 5 * 7) * (16 + 3)
        out.sum().backward()
    assert counter.get_total_flops() == 2 * (2 * 4 * 5 * 7) * (4 * 16 + 3 * 3)


def test_it_needs_no_compiler():
    code = """
        import sys, torch, eaves.torch
        q = torch.ones(1, 1, 4, 8, requires_grad=True)
        eaves.torch.flex_attention(q, q, q, lambda s, b, h, i, j: s + i - j).sum().backward()
        print("torch._inductor" in sys.modules)
    """
    assert run_python(code, CXX="/bin/false") == "False"
