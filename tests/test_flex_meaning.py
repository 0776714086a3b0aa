"""Each operation that FlexAttention's functions may use, in each type, against eager torch.

A function's value is read exactly from the lse of a row that sees one key.
"""

import itertools
import math
import operator
import os
import random

import pytest
import torch
from torch.nn import functional

from eaves.torch import flex_attention
from eaves.torch._flex import functions
from flex_reference import at_each_place, blocks

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")

SEED, CASES = os.environ.get("EAVES_TEST_SEED", "0"), int(os.environ.get("EAVES_TEST_CASES", "60"))
# The whole product of operations, types and kinds of operands takes minutes, so a short run samples it.
SHARE = min(CASES / 600, 1)

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [*INTEGERS, *FLOATS, torch.uint16, torch.uint32]
EDGES = [
    0,
    -0.0,
    1,
    -1,
    2,
    3,
    -3,
    0.5,
    -0.5,
    2.5,
    0.1,
    0.3,
    -0.7,
    7,
    8,
    31,
    64,
    100,
    127,
    -128,
    255,
    257.5,
    1e-3,
]
LARGE = [
    32767,
    -40000,
    2**25 + 2**17 + 1,
    2**31 - 1,
    -(2**31),
    2654435761,
    2**53 + 1,
    2**63 - 1,
    -(2**63),
    -(3**39),
]
NUMBERS = [0, 1, 2, 3, 4, -1, -2, 7, 300, 2**33 + 1, True, 0.1, 0.3, 0.5, -0.5, 2.0, -3.7, math.inf]


def edges(dtype, large):
    """Small ones stay in f32 registers, and large ones need f64 or packed integers."""
    if dtype.is_floating_point:
        more = (
            [*LARGE, 1e12, 1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40, math.inf, -math.inf, math.nan]
            if large
            else []
        )
        return torch.tensor([*EDGES, *more], dtype=torch.float64).to(dtype)
    return torch.tensor([*map(int, EDGES), *(LARGE if large else [])]).to(dtype)


def named(text, module=torch):
    return {name: getattr(module, name) for name in text.split()}


def methods(text):
    return {name: operator.methodcaller(name) for name in text.split()}


def reflected(text):
    return {f"r{name}": lambda x, y, name=name: getattr(operator, name)(y, x) for name in text.split()}


def in_place(name):
    return lambda x, y: getattr(operator, name)(x.clone(), y)


def defined(x):
    """A float that any integer type can be cast from. For others, torch's result depends on the CPU."""
    return x.float().nan_to_num().clamp(-100, 100) if x.is_floating_point() else x


OPERATORS = "add sub mul truediv floordiv mod and_ or_ xor lshift rshift"
# These give the same bits as torch.
EXACT_UNARY = {
    **named("""abs absolute neg negative positive sign sgn floor ceil trunc fix round frac square reciprocal
    isnan isinf isfinite logical_not bitwise_not nan_to_num relu clone detach zeros_like ones_like"""),
    **named("relu6 hardtanh softsign", functional),
    **named("invert pos", operator),
    **methods("bool half bfloat16 float double cpu contiguous"),
    **{
        name: lambda x, name=name: getattr(defined(x), name)()
        for name in ("byte", "char", "short", "int", "long")
    },
    "to": lambda x: x.to("cpu", torch.float16),
    "type": lambda x: x.type(torch.bfloat16),
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float32),
    "full_like": lambda x: torch.full_like(x, 2.7),
    "new_full": lambda x: x.new_full((), 100.3),
    "new_tensor": lambda x: x.new_tensor(0.3),
    "new_zeros": lambda x: x.new_zeros(()),
    "new_ones": lambda x: x.new_ones((), dtype=torch.int8),
    "hardtanh in place": lambda x: functional.hardtanh(x.clone(), 1, 3, inplace=True),
    "nan_to_num with numbers": lambda x: x.nan_to_num(0.3, neginf=-7),
    "signbit": lambda x: torch.signbit(x.nan_to_num()),  # A NaN's sign differs between CPUs.
}
EXACT_BINARY = {
    **named("""add sub subtract rsub mul multiply div divide true_divide floor_divide remainder fmod
    minimum maximum fmin fmax clamp_min clamp_max clamp clip heaviside lt le gt ge eq ne less less_equal
    greater greater_equal not_equal logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor
    bitwise_left_shift bitwise_right_shift"""),
    **{f"operator {name}": getattr(operator, name) for name in f"{OPERATORS} lt le gt ge eq ne".split()},
    **reflected(OPERATORS),
    **{f"i{name}": in_place(f"i{name.rstrip('_')}") for name in OPERATORS.split()},
    **{name: lambda x, y, name=name: getattr(torch, name)(x, other=y) for name in ("min", "max")},
    "div floor": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "div trunc": lambda x, y: x.div(other=y, rounding_mode="trunc"),
    "add alpha": lambda x, y: torch.add(x, y, alpha=2),
    "sub alpha": lambda x, y: torch.sub(input=x, other=y, alpha=-4),
    "copysign": lambda x, y: torch.copysign(x, y.nan_to_num() if torch.is_tensor(y) else y),
    "clamp both": lambda x, y: x.clamp(min=y, max=y),
    "where": lambda x, y: torch.where(x > 2, x, y),
    "where method": lambda x, y: x.where(x < 2, y),
    "masked_fill": lambda x, y: x.masked_fill(x > 2, y),
    "type_as": lambda x, y: defined(x).type_as(y),
}
# These differ in their last bits, as torch's own do between CPUs.
ROUNDED_UNARY = {
    **named("""sqrt rsqrt exp exp2 expm1 log log2 log10 log1p erf erfc sin cos tan asin acos atan sinh
    cosh tanh asinh acosh atanh arcsin arccos arctan arcsinh arccosh arctanh sigmoid logit deg2rad"""),
    **named(
        "silu mish selu elu celu softplus logsigmoid leaky_relu hardsigmoid hardswish tanhshrink", functional
    ),
    "expit": torch.special.expit,
    "gelu": lambda x: functional.gelu(x.clamp(max=1e4)),  # Some of torch's kernels give NaN for inf.
    "gelu tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "logit eps": lambda x: x.logit(0.125),
    "elu alpha": lambda x: functional.elu(x, 0.3),
    "celu alpha": lambda x: functional.celu(x, 0.3),
    "leaky_relu slope": lambda x: functional.leaky_relu(x, 0.3),
    "softplus beta": lambda x: functional.softplus(x, 0.3, 2),
}
ROUNDED_BINARY = {
    **named("pow float_power atan2 arctan2 hypot xlogy logaddexp"),
    **reflected("pow"),
    "operator pow": operator.pow,
    "ipow": in_place("ipow"),
    "lerp": lambda x, y: torch.lerp(x, y, 0.3) + torch.lerp(y, x, 0.75),
    "addcmul": lambda x, y: torch.addcmul(x, y, y, value=3),
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y, value=3),
}
# Of two rows of six numbers.
OF_ROWS = {
    **{
        name: lambda x, y, name=name: getattr(x, name)()
        for name in ("sum", "mean", "amin", "min", "max", "any")
    },
    "sum dim": lambda x, y: x.view(2, 3).sum(-1)[1],
    "sum dtype": lambda x, y: torch.sum(x, dim=0, keepdim=True, dtype=torch.float32)[0],
    "amax": lambda x, y: x.reshape(2, 3).amax(dim=0)[2],
    "all": lambda x, y: (x == y).all(0),
    "prod": lambda x, y: x[:2].prod() + y[1::2].float().prod(),
    "dot": torch.dot,
    "matmul": lambda x, y: (x.view(2, 3) @ y.view(3, 2))[1][0] + torch.matmul(x[:3], y.view(3, 2))[1],
    "scaled": lambda x, y: (x * 0.3)[2] + (y / 0.7)[-1],
    "broadcast": lambda x, y: (x[:, None] - y[None, ..., :2])[4][1],
    "transpose": lambda x, y: (
        x.view(2, 3).transpose(0, 1).flatten()[1] - x.view(3, 2).t().T.permute(1, 0)[1][0]
    ),
    "squeeze": lambda x, y: x.unsqueeze(0).expand(2, 6)[1:].squeeze(0).flip(0)[1],
    "view_as": lambda x, y: x.view(2, 3).view_as(y)[4] + x[0].expand_as(y)[3],
    "unbind": lambda x, y: [*x][4] - y.unbind()[1] + x.split(4)[1][0] * y.chunk(2)[1][2],
    "stack": lambda x, y: torch.stack([x[0], y[1]])[1] + torch.cat([x, y])[7] + torch.concat((y, x))[3],
}


def observe(function, expected):
    """The function's value at each `(b, h, i, j)` where j is b, and the expected one, as f64."""
    batch, heads, queries = expected.shape
    # The second half of the heads gives the negatives, as a score of +inf gives no lse.
    q, k = torch.zeros(batch, 2 * heads, queries, 1), torch.zeros(batch, 2 * heads, batch, 1)
    block_mask = blocks(lambda b, h, i, j: j == b, q, k) if batch > 1 else None
    is_double = expected.dtype is torch.float64
    # An f32 has 24 bits, so an integer comes in parts.
    parts = [lambda x: x] if expected.is_floating_point() or expected.dtype is torch.bool else PARTS
    (q, k), got, want = (x.double() if is_double else x for x in (q, k)), [], []
    for part in parts[: 1 if expected.double().abs().max() < 2**22 else 3]:

        def score_mod(s, b, h, i, j, part=part):
            value = function(b, h % heads, i, j)
            assert (value.dtype, value.shape) == (expected.dtype, ())
            value = part(value).to(s.dtype)
            return torch.where(h < heads, value, -value)

        plus, minus = flex_attention(q, k, k, score_mod, block_mask, return_lse=True)[1].chunk(2, 1)
        got.append(torch.where(minus == -math.inf, math.inf, plus).double())
        want.append(part(expected).double())
    return torch.stack(got), torch.stack(want)


PARTS = [lambda x: x.long().fmod(2**22), lambda x: (x.long() >> 22) % 2**22, lambda x: x.long() >> 44]


def agrees(function, shape, is_exact, scale=None):
    """Whether both have a result. eaves may refuse only what torch itself is unsure of."""
    try:
        expected = at_each_place(function, (*shape, shape[0])).diagonal(0, 0, 3).movedim(-1, 0)
    except (RuntimeError, TypeError, AttributeError, OverflowError):
        return False
    try:
        (got, want), dtype = observe(function, expected), expected.dtype
    except NotImplementedError as error:
        if "cannot hold" not in str(error) and "a tensor of another type" not in str(error):
            raise
        return False
    # Attention flushes denormal scores.
    relative, absolute = 0, torch.finfo(torch.float64 if dtype is torch.float64 else torch.float32).tiny
    if not is_exact and dtype.is_floating_point:
        relative = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 16)
        absolute = max(relative * (scale or 0), torch.finfo(dtype).tiny)
        # An exponential's error grows with its argument.
        far = want.abs().log().abs().nan_to_num(posinf=0) * want.abs() * relative / 8
        got = torch.where((got - want).abs() <= far * (dtype.itemsize > 2), want, got)
    torch.testing.assert_close(got, want, rtol=relative, atol=absolute, equal_nan=True)
    return True


def sampled(name, cases):
    """All of them, or in a short run enough of them to have some that torch serves."""
    cases = list(cases)
    random.Random(f"{SEED} {name}").shuffle(cases)
    enough, served = max(3, SHARE * len(cases) / 10) if SHARE < 1 else math.inf, 0
    for label, *arguments in cases:
        try:
            served += agrees(*arguments)
        except Exception as error:
            raise AssertionError(f"{name} of {label}, with seed {SEED}") from error
        if served >= enough:
            return
    assert served


@pytest.mark.parametrize("name", [*EXACT_UNARY, *ROUNDED_UNARY])
def test_an_operation_on_one_value(name):
    function = {**EXACT_UNARY, **ROUNDED_UNARY}[name]

    def case(dtype, large):
        x = edges(dtype, large)
        # These take a difference of numbers near 1.
        scale = 1 if name.startswith(("gelu", "tanhshrink", "logit")) else None
        return (dtype, large), lambda b, h, i, j: function(x[i]), (1, 1, len(x)), name in EXACT_UNARY, scale

    sampled(name, itertools.starmap(case, itertools.product(DTYPES, (False, True))))


@pytest.mark.parametrize("name", [*EXACT_BINARY, *ROUNDED_BINARY])
def test_an_operation_on_two_values(name):
    function, draw = {**EXACT_BINARY, **ROUNDED_BINARY}[name], random.Random(f"{SEED} {name}")
    is_exact = name in EXACT_BINARY

    def of_tables(first, second):
        large = draw.random() < 0.5
        x, y = edges(first, large), edges(second, large)
        if any(word in name for word in ("div", "mod", "remainder")) and not second.is_floating_point:
            y = y.long()[y.long() != 0].to(second)
        x, y = (x.repeat(len(y)), y[:, None].expand(-1, len(x)).flatten())
        return (first, second, large), lambda b, h, i, j: function(x[i], y[i]), (1, 1, len(x)), is_exact

    def of_one(dtype, number, other):
        x, y = edges(dtype, True), number if other is None else torch.tensor(number).to(other)
        return (dtype, y), lambda b, h, i, j: function(x[i], y), (1, 1, len(x)), is_exact

    tables = (of_tables(*pair) for pair in itertools.product(DTYPES, DTYPES))
    numbers = (of_one(dtype, number, None) for dtype in DTYPES for number in NUMBERS)
    tensors = (of_one(dtype, draw.choice(NUMBERS[:-1]), other) for dtype in DTYPES for other in DTYPES)
    sampled(name, itertools.chain(tables, numbers, tensors))


@pytest.mark.parametrize("name", OF_ROWS)
def test_an_operation_on_rows(name):
    def case(first, second):
        generator = torch.Generator().manual_seed(0)
        # Few bits, so that sums are exact in any order.
        x, y = ((torch.randint(-90, 90, (40, 6), generator=generator) / 4) for _ in range(2))
        x, y = (
            (own if dtype.is_floating_point else own.long()).to(dtype)
            for own, dtype in ((x, first), (y, second))
        )
        return (first, second), lambda b, h, i, j: OF_ROWS[name](x[i], y[j + h]), (3, 2, 40), name != "mean"

    sampled(
        name,
        itertools.starmap(case, [*zip(DTYPES, DTYPES, strict=True), *itertools.permutations(DTYPES[:10], 2)]),
    )


def test_every_served_operation_is_listed_here():
    listed = {
        name.split()[0]
        for table in (EXACT_UNARY, EXACT_BINARY, ROUNDED_UNARY, ROUNDED_BINARY, OF_ROWS)
        for name in table
    }
    listed |= {
        "view",
        "reshape",
        "flatten",
        "t",
        "T",
        "permute",
        "unsqueeze",
        "expand",
        "expand_as",
        "flip",
        "split",
        "chunk",
        "cat",
        "concat",
    }
    # test_flex.py has these, and the last two come only from compiled graphs.
    listed |= {"getitem", "embedding", "log_sigmoid", "index", "_to_copy"}
    assert {name for name in (*functions.SERVED, *functions.ALIASES) if not name.startswith("__")} <= listed


def random_function(draw, depth):
    """A function of the indices, and its text."""
    if depth <= 0 or draw.random() < 0.1:
        place = draw.choice(["i", "j", "h", "b", "i - j", "j - i + h", "i * 3 + j", "i + j"])
        index = eval(f"lambda b, h, i, j: {place}")
        if draw.random() < 0.35:
            return index, f"({place})"
        dtype, large = draw.choice(DTYPES[:10]), draw.random() < 0.3
        table = edges(dtype, large)
        return lambda *place: table[index(*place) % len(table)], f"edges({dtype}, {large})[{place}]"
    (x, first), is_unary = random_function(draw, depth - 1), draw.random() < 0.3
    name = draw.choice(list(EXACT_UNARY if is_unary else EXACT_BINARY))
    number = draw.choice(NUMBERS)
    is_fixed = is_unary or draw.random() < 0.3
    y, second = (lambda *_: number, number) if is_fixed else random_function(draw, depth - 1)

    def function(*place):
        result = EXACT_UNARY[name](x(*place)) if is_unary else EXACT_BINARY[name](x(*place), y(*place))
        # Whether the greater of 0 and -0 has a sign differs between torch's own loops.
        picks = any(word in name for word in ("min", "max", "clamp", "clip", "relu", "hardtanh"))
        return result + 0 if picks and result.is_floating_point() else result

    return function, f"{name}({first})" if is_unary else f"{name}({first}, {second})"


def test_random_functions():
    served = 0
    for case in itertools.count():
        draw = random.Random(f"{SEED} {case}")
        function, text = random_function(draw, draw.randint(2, 4))
        try:
            served += agrees(function, (5, 2, draw.choice([1, 2, 40])), True)
        except Exception as error:
            raise AssertionError(f"case {case} of seed {SEED}: {text}") from error
        if served == 2 * CASES:
            return
