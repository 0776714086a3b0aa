"""Functions that tracing can get wrong: large and narrow numbers, aliases, gradients and random numbers."""

import math

import pytest
import torch
from torch.nn import functional

from eaves.torch import flex_attention
from eaves.torch._flex import operators
from flex_reference import at_each_place, blocks, check, dense, learned
from support import assert_close, qkv, randn

N = 40
TIMES = 1.7e9 + torch.arange(N).double()
NANOSECONDS = 1_700_000_000_000_000_000 + torch.arange(N) * 7 % N
BYTES = (torch.arange(N) * 37 % 256).to(torch.uint8)
IDS = (torch.arange(N) * 104_729).int()
NARROW = (0.3 + randn(N, N) / 200).bfloat16()
WORDS = torch.randint(-(2**63), 2**63 - 1, (N, 5), generator=torch.Generator().manual_seed(0))
BITS, POINTS, NO_LIMIT = WORDS.to(torch.uint8), (randn(N, 3) * 4).round(), torch.full((4,), 2**63 - 1)
TINY = torch.tensor([0, 1e-40])


def mixed(x):
    """The finaliser of SplitMix64, with arithmetic shifts."""
    x = (x ^ (x >> 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ (x >> 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ (x >> 31)


MASKS = {
    "f64 times": lambda b, h, i, j: TIMES[j] <= TIMES[i],
    "a window of f64 times": lambda b, h, i, j: (TIMES[i] - TIMES[j]).abs() < 2.5,
    "int64 times": lambda b, h, i, j: NANOSECONDS[j] <= NANOSECONDS[i],
    "f32 buckets beside a large integer": lambda b, h, i, j: ((j * 0.7).long() == i // 2) | (i * 2**24 < j),
    "bytes wrap": lambda b, h, i, j: BYTES[i] - BYTES[j] < 100,
    "an int32 hash": lambda b, h, i, j: (IDS[i] * 1_103_515_245 + IDS[j] * 12_345) % 7 < 3,
    "an int64 hash": lambda b, h, i, j: mixed(i * 40 + j + h) & 3 == 0,
    "bf16 rounds": lambda b, h, i, j: NARROW[i, j] > 0.3,
    "indices in bf16": lambda b, h, i, j: (i * 30 + 1).bfloat16() >= (j * 30 + 2).bfloat16(),
    "a float's floor": lambda b, h, i, j: (j * 0.1) // 0.1 == i,
    "bits of bytes": lambda b, h, i, j: (BITS[i, j >> 3] & (1 << (j & 7))) != 0,
    "bits of words": lambda b, h, i, j: (WORDS[i, j // 16] >> (j + 24 & 63)) & 1 == 1,
    "a sum of truth values": lambda b, h, i, j: (i > j).sum() + (j % 2 == 0).sum() == 2,
    "a distance in space": lambda b, h, i, j: (POINTS[i] - POINTS[j]).square().sum(-1) <= 49,
    "a window with no limit": lambda b, h, i, j: i - j - 1 < NO_LIMIT[h],
    "a sum that overflows": lambda b, h, i, j: j <= i + NO_LIMIT[h],
    "powers of two": lambda b, h, i, j: 2.0 ** ((i * j) % 9) == 128,
    "a quotient at its edge": lambda b, h, i, j: (i * j).float() / 49 >= 1,
    "the sign of zero": lambda b, h, i, j: torch.atan2(-(i - j), -1 - j) > 0,
    "a denormal": lambda b, h, i, j: TINY[(i + j) % 2] > 0,
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_shows_the_keys_that_it_does_in_torch(name):
    q, values = torch.zeros(1, 4, N, 8), torch.eye(N).expand(1, 4, N, N)
    expected = at_each_place(MASKS[name], (1, 4, N, N))
    assert expected.any()
    for queries in (N, 2):
        block_mask = blocks(lambda b, h, i, j: j % 2 == 0, q[:, :, :queries], q)  # Every block is partial.
        block_mask.mask_mod = MASKS[name]
        weights = flex_attention(q[:, :, :queries], q, values, block_mask=block_mask)
        assert torch.equal(weights > 0, expected[:, :, :queries])


def through_an_alias(s, b, h, i, j):
    a = other = s * 1
    other += j / 9
    a.to(a.dtype).mul_(0.5)
    return a


def without_gradient(s, b, h, i, j):
    with torch.no_grad():
        fixed = s * GAIN[h]
    return s * GAIN[h] + fixed


ROWS, COLUMNS, GAIN = learned(N, 24), learned(N, 24, seed=6), learned(4)
DOUBLE_BIAS = (TIMES[None] + randn(N, N)).requires_grad_()
SCORES = {
    "a negative power of an integer": lambda s, b, h, i, j: s + 2 ** (-h - 1) * (i - j),
    "two hidden terms": lambda s, b, h, i, j: (
        torch.logaddexp(*[torch.where(j % 3 > 0, s.detach(), -math.inf)] * 2) + s
    ),
    "a product of rows": lambda s, b, h, i, j: s + torch.dot(ROWS[i], COLUMNS[j]) / 5,
    "a sum over a row": lambda s, b, h, i, j: s * (ROWS[i] * COLUMNS[j]).sum(-1).tanh() + ROWS[j].mean(),
    "equal maxima": lambda s, b, h, i, j: s + torch.stack([GAIN[h], GAIN[h] * 1, ROWS[i, 0], GAIN[h]]).amax(),
    "times in the scores": lambda s, b, h, i, j: s * GAIN[h] + TIMES[j] / 8,
    "a bias of times": lambda s, b, h, i, j: s + DOUBLE_BIAS[i, j],
    "times that cancel": lambda s, b, h, i, j: s - TIMES[i] + DOUBLE_BIAS[i, j],
    "the log of zero, unused": lambda s, b, h, i, j: s + torch.where(i == j, 0, (i - j).abs().log().long()),
    "an alias": through_an_alias,
    "no_grad": without_gradient,
    "no dropout": lambda s, b, h, i, j: functional.dropout(s, 0.5, training=False),
}


@pytest.mark.parametrize("name", SCORES)
def test_a_score_function_and_its_gradients_are_torchs(name):
    check(flex_attention, qkv(N, N), SCORES[name], None, [ROWS, COLUMNS, GAIN, DOUBLE_BIAS])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Rounded(Reversed):
    @staticmethod
    def forward(ctx, x):
        return x.round()


@pytest.mark.parametrize(("function", "plain"), [(Reversed, torch.clone), (Rounded, torch.round)])
def test_a_backward_of_the_users_is_never_dropped(function, plain):
    q, k, v = qkv(kv_heads=4)
    out = flex_attention(q, k, v, lambda s, *_: function.apply(s))
    assert_close(out, dense(q, k, v, lambda s, *_: plain(s))[0])
    with pytest.raises(NotImplementedError, match=r"autograd\.Function"):
        flex_attention(q.requires_grad_(), k, v, lambda s, *_: function.apply(s))


def test_a_backward_of_the_users_on_a_captured_tensor_is_kept():
    def gradient(flex, change):
        out = flex(*qkv(kv_heads=4), lambda s, b, h, i, j: s * change(GAIN)[h])
        return torch.autograd.grad(out.square().sum(), GAIN)[0]

    assert_close(
        gradient(flex_attention, Reversed.apply), -gradient(lambda *x: dense(*x)[0], torch.clone), 1e-4
    )


@pytest.mark.parametrize(
    "draw",
    [
        lambda s: torch.rand(()),
        lambda s: torch.randint(2, (), generator=torch.Generator()),
        lambda s: torch.empty(()).uniform_(),
        lambda s: torch.distributions.Normal(0.0, 1.0).sample(),
        lambda s: functional.dropout(torch.ones(())),
        lambda s: functional.dropout(s),
        torch.rand_like,
    ],
)
def test_one_random_number_never_serves_all_scores(draw):
    with pytest.raises(NotImplementedError, match=r"random|dropout|rand_like"):
        flex_attention(*qkv(kv_heads=4), lambda s, *_: torch.where(draw(s) < 0.5, -math.inf, s))


@pytest.mark.parametrize("view", [torch.detach, lambda x: x.view(1), lambda x: x[None], torch.squeeze])
def test_a_change_through_a_view_is_not_missed(view):
    def score_mod(s, *_):
        own = s * 1
        view(own).mul_(2)
        return own

    with pytest.raises(NotImplementedError, match="another view"):
        flex_attention(*qkv(kv_heads=4), score_mod)


def test_a_captured_tensor_may_change_only_before_it_is_used():
    def score_mod(s, b, h, i, j, late=False):
        table = torch.zeros(21)
        table[3] = 2
        bias = table[j]
        if late:
            table[2:].zero_()
        return s + bias

    inputs = qkv(kv_heads=4)
    assert_close(flex_attention(*inputs, score_mod), dense(*inputs, score_mod)[0])
    with pytest.raises(NotImplementedError, match="after it has used it"):
        flex_attention(*inputs, lambda *place: score_mod(*place, late=True))


def test_what_is_an_error_in_torch_is_one_here():
    inputs = qkv(kv_heads=4)
    with pytest.raises(RuntimeError, match=r"divides an integer by zero, at b=\d, h=\d, q_idx=\d, kv_idx=5"):
        flex_attention(*inputs, lambda s, b, h, i, j: s + i // (j - 5))
    with pytest.raises(RuntimeError, match="negative integer powers"):
        flex_attention(*inputs, lambda s, b, h, i, j: s + (i + 1) ** -1)
    with pytest.raises(IndexError, match="uint8 as an index"):
        flex_attention(*inputs, lambda s, b, h, i, j: s + TIMES[BYTES[j] % 8])
    hides_zero = blocks(lambda b, h, i, j: j != 5, *inputs[:2])
    assert flex_attention(*inputs, lambda s, b, h, i, j: s + i % (j - 5), hides_zero).isfinite().all()


def test_the_score_names_the_type_of_q_as_in_torch():
    seen = []
    flex_attention(*qkv(kv_heads=4, dtype=torch.bfloat16), lambda s, *_: seen.append(s.dtype) or s)
    assert seen == [torch.bfloat16]


def test_a_table_in_fp8_can_be_cast():
    table = randn(21).to(torch.float8_e4m3fn)
    inputs = qkv(kv_heads=4)
    expected, _ = dense(*inputs, lambda s, b, h, i, j: s + table.float()[j])
    assert_close(flex_attention(*inputs, lambda s, b, h, i, j: s + table[j].float()), expected)


# The functions below, as the first release with FlexAttention exported them.
VERSION_1 = """
{"version":1,"scale":null,"score_mod":[["score",[],0,false], ["head",[],0,true], ["query",[],0,true],
["key",[],0,true], ["constant",[],0.0,true], ["constant",[],1000003.0,true], ["mul",[2,5],0,true],
["add",[6,3],0,true], ["constant",[],7.0,true], ["div",[7,8],0,false], ["floor",[9],0,false],
["constant",[],5.0,true], ["remainder",[10,11],0,true], ["load",[1,12],3,false], ["constant",[],0.75,false],
["mul",[3,14],0,false], ["lt",[15,4],0,false], ["constant",[],-1.0,true], ["mul",[15,17],0,false],
["floor",[18],0,false], ["mul",[19,17],0,false], ["floor",[15],0,false], ["select",[16,20,21],0,false],
["detach",[22],0,true], ["mul",[13,23],0,false], ["constant",[],16.0,true], ["div",[24,25],0,false],
["add",[0,26],0,false], ["distance",[],0,true], ["mul",[28,17],0,true], ["lt",[29,4],0,false],
["add",[27,30],0,false]], "mask_mod":[["key",[],0,true], ["constant",[],0.0,true], ["constant",[],3.0,true],
["sub",[1,2],0,true], ["distance",[],0,true], ["constant",[],-1.0,true], ["mul",[4,5],0,true],
["add",[6,3],0,true], ["le",[7,1],0,false], ["constant",[],2.0,true], ["eq",[0,9],0,false],
["eq",[10,1],0,false], ["mul",[8,11],0,false]], "bias":null, "block_size":[128,128],
"block_lists":[4,5,6,7]}
"""


def test_a_program_of_version_1_runs():
    def score_mod(s, b, h, i, j):
        return s + table[h, (i * 1_000_003 + j) // 7 % 5] * (j * 0.75).long() / 16 + (i > j)

    def mask_mod(b, h, i, j):
        return (j <= i + 3) & ~(j == 2)

    table, inputs = learned(4, 5), qkv(30, 30)
    lists = blocks(mask_mod, *inputs[:2]).as_tuple()[2:6]

    def stored(q, k, v, *_, **__):
        return operators._operator([q, k, v, table, *lists], "".join(VERSION_1.split()))[:2]

    check(stored, inputs, score_mod, mask_mod, [table])
