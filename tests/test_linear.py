"""`gated_delta_rule` and `causal_conv1d`, against their formulas in float64."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from eaves import causal_conv1d, gated_delta_rule
from linear_reference import by_tokens, convolved
from support import assert_close, randn, rms, run_python

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}


def inputs(length, width=32, value_width=48, *, batch=2, per_channel=False, dtype=torch.float32):
    q, k = (randn(batch, 2, length, width, seed=seed) / width**0.5 for seed in (1, 2))
    g = -randn(batch, 4, length, *[width] * per_channel, seed=4).exp() / 8
    v, beta = randn(batch, 4, length, value_width, seed=3), randn(batch, 4, length, seed=5).sigmoid()
    return [q.to(dtype), k.to(dtype), v.to(dtype), g, beta.to(dtype)]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    "sizes", [(0, 8, 8), (1, 128, 128), (3, 5, 3), (70, 1, 1), (150, 72, 100), (40, 300, 270)]
)
def test_the_delta_rule(sizes, per_channel, dtype):
    arrays, state = inputs(*sizes, per_channel=per_channel, dtype=dtype), randn(2, 4, *sizes[1:])
    for options in ({"normalize_qk": True}, {"state": state, "scale": 0.7, "normalize_qk": sizes[1] < 9}):
        (out, new), expected = gated_delta_rule(*arrays, **options), by_tokens(*arrays, **options)
        assert (out.dtype, new.dtype) == (dtype, torch.float32)
        assert_close(out, expected[0], TOLERANCES[dtype])
        assert_close(new, expected[1], 2e-5)
    assert torch.equal(state, randn(2, 4, *sizes[1:]))


@pytest.mark.parametrize("decay", [0, 1e-3, 1, 30, 1e4, 3e38, math.inf])
@pytest.mark.parametrize("per_channel", [False, True])
def test_any_decay_is_as_exact_as_torch_in_f32(decay, per_channel):
    q, k, v, g, beta = inputs(400, per_channel=per_channel)
    arrays = q, k, v, torch.where(g < -0.1, -decay, 0.0), 2 * beta
    exact, single = (by_tokens(*arrays, normalize_qk=True, dtype=x) for x in (torch.float64, torch.float32))
    for ours, theirs, right in zip(gated_delta_rule(*arrays, normalize_qk=True), single, exact, strict=True):
        assert rms(ours, right) <= 2 * rms(theirs, right) + 1e-7


@pytest.mark.parametrize("per_channel", [False, True])
def test_bits_do_not_depend_on_threads_batch_layout_or_cuts(per_channel):
    arrays = inputs(100, 64, 160, per_channel=per_channel)
    whole = gated_delta_rule(*arrays, normalize_qk=True, threads=1)
    tokens_first = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in arrays]
    outs, state = [], None
    for first, end in itertools.pairwise([0, 1, 2, 5, 50, 99, 100]):
        out, state = gated_delta_rule(*(x[:, :, first:end] for x in arrays), normalize_qk=True, state=state)
        outs.append(out)
    for other in (gated_delta_rule(*tokens_first, normalize_qk=True, threads=5), (torch.cat(outs, 2), state)):
        assert all(map(torch.equal, whole, other))
    alone = gated_delta_rule(*(x[1:] for x in arrays), normalize_qk=True)
    assert all(torch.equal(a[1:], b) for a, b in zip(whole, alone, strict=True))


def test_a_step_takes_a_state_of_any_layout():
    arrays, state = inputs(1, 40, 64), randn(2, 4, 40, 128)
    for own in (state[..., :64], state[..., ::2], state[..., :64].mT.contiguous().mT, state[:1, :1, :1, :64]):
        own = own.expand(2, 4, 40, 64)
        for ours, expected in zip(
            gated_delta_rule(*arrays, state=own), by_tokens(*arrays, state=own), strict=True
        ):
            assert_close(ours, expected, 2e-5)


def test_a_sequence_that_outlasts_one_task():
    arrays = [x[:, :1] for x in inputs(4200, 256, 256, batch=1)]
    state = gated_delta_rule(*(x[:, :, :4000] for x in arrays), threads=1)[1]
    expected = by_tokens(*(x[:, :, 4000:] for x in arrays), state=state)
    out, state = gated_delta_rule(*arrays, threads=1)
    assert_close(out[:, :, 4000:], expected[0])
    assert_close(state, expected[1])


def test_packed_sequences_have_states_of_their_own():
    bounds, arrays, state = [0, 7, 7, 8, 90], inputs(90, batch=1), randn(4, 4, 32, 48)
    arrays[2][:, :, 7] = math.nan
    out, new = gated_delta_rule(*arrays, state=state, cu_seqlens=torch.tensor(bounds).int())
    for index, (first, end) in enumerate(itertools.pairwise(bounds)):
        expected = by_tokens(*(x[:, :, first:end] for x in arrays), state=state[index, None])
        assert_close(out[:, :, first:end], expected[0])
        assert_close(new[index, None], expected[1])


def test_nan_reaches_no_earlier_token_and_denormals_count_as_zero():
    q, k, v, g, beta = inputs(20)
    k[:, :, 11] = math.nan
    out, _ = gated_delta_rule(q, k, v, g, beta)
    assert out[:, :, :11].isfinite().all() and out[:, :, 11:].isnan().all()
    assert not gated_delta_rule(q, q, v * 1e-40, g, beta)[1].any()


def test_numpy_arrays_give_numpy_arrays():
    arrays = inputs(9)
    for ours, expected in zip(
        gated_delta_rule(*(x.numpy() for x in arrays)), by_tokens(*arrays), strict=True
    ):
        assert isinstance(ours, np.ndarray)
        assert_close(ours, expected)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("length", "channels", "taps", "kept"),
    [(0, 5, 4, 3), (1, 600, 4, 4), (2, 3, 4, 9), (1100, 270, 4, 3), (40, 17, 1, 0), (70, 40, 64, 63)],
)
def test_the_convolution(length, channels, taps, kept, dtype):
    x, state = randn(2, length, channels, dtype=dtype), randn(2, kept, channels, seed=1, dtype=dtype)
    weight, bias = randn(channels, taps, seed=2, dtype=dtype), randn(channels, seed=3)
    for arguments, options in [
        ((x, weight), {}),
        ((x.mT.contiguous().mT, weight, bias), {"state": state, "activation": "silu"}),
    ]:
        (out, new), expected = causal_conv1d(*arguments, **options), convolved(*arguments, **options)
        assert_close(out, expected[0], TOLERANCES[dtype])
        assert torch.equal(new.double(), expected[1])


def test_the_convolution_keeps_packed_sequences_apart():
    bounds = [0, 2, 2, 1030, 1031, 3500, 4096, 5121]
    x, weight, state = randn(1, 5121, 20), randn(20, 4, seed=1), randn(7, 3, 20, seed=2)
    out, new = causal_conv1d(x, weight, state=state, cu_seqlens=bounds)
    for index, (first, end) in enumerate(itertools.pairwise(bounds)):
        expected = convolved(x[:, first:end], weight, state=state[index, None])
        assert_close(out[:, first:end], expected[0])
        assert_close(new[index, None], expected[1])


def test_silu_of_large_numbers():
    x = torch.tensor([-3e38, -200, -88.5, 0, 88.5, 200, 3e38, math.inf, math.nan]).view(1, -1, 1)
    assert_close(causal_conv1d(x, torch.ones(1, 1), activation="swish")[0], functional.silu(x))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": randn(2, 9, 32)}, ValueError, r"q has shape \[2, 9, 32\]"),
        ({"k": randn(2, 2, 9, 31)}, ValueError, "k has shape"),
        ({"v": randn(2, 4, 8, 48)}, ValueError, "v has shape"),
        ({"g": randn(2, 4, 9, 48)}, ValueError, "g has shape"),
        ({"beta": randn(2, 4, 9, 1)}, ValueError, "beta has shape"),
        (dict.fromkeys("qk", randn(2, 3, 9, 32)), ValueError, "must divide"),
        (dict.fromkeys("qk", randn(2, 0, 9, 32)), ValueError, "must divide"),
        (dict.fromkeys("qk", randn(2, 2, 9, 0)), ValueError, "0 wide"),
        ({"q": randn(2, 2, 9, 32).double()}, TypeError, "q is f64"),
        ({"g": None}, TypeError, "g"),
        ({"state": randn(2, 4, 32, 48).half()}, TypeError, "state is f16"),
        ({"state": randn(2, 4, 48, 32)}, ValueError, "state has shape"),
        ({"cu_seqlens": [0, 9]}, ValueError, "must be 1"),
        ({"scale": math.nan}, ValueError, "scale"),
        ({"normalize_qk": "no"}, TypeError, "normalize_qk"),
        ({"threads": 0}, ValueError, "threads"),
        ({"beta": randn(2, 4, 9).requires_grad_()}, ValueError, "beta requires a gradient"),
    ],
)
def test_wrong_arguments_of_the_delta_rule(change, error, message):
    with pytest.raises(error, match=message):
        gated_delta_rule(**dict(zip(("q", "k", "v", "g", "beta"), inputs(9), strict=True)) | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": randn(6, 1, 4)}, "weight has shape"),
        ({"weight": randn(5, 4)}, "weight has shape"),
        ({"weight": randn(6, 65)}, "65 taps"),
        ({"bias": randn(5)}, "bias has shape"),
        ({"state": randn(1, 2, 6)}, "holds 2 inputs"),
        ({"state": randn(2, 3, 6)}, "state has shape"),
        ({"cu_seqlens": [0, 5, 3, 9]}, "never decrease"),
        ({"cu_seqlens": [0, 8]}, "token count"),
        ({"activation": "relu"}, "activation"),
        ({"weight": randn(6, 4).requires_grad_()}, "weight requires a gradient"),
    ],
)
def test_wrong_arguments_of_the_convolution(change, message):
    with pytest.raises(ValueError, match=message):
        causal_conv1d(**{"x": randn(1, 9, 6), "weight": randn(6, 4)} | change)


def test_both_compile_into_one_graph():
    def layer(x, weight, q, k, g, beta):
        mixed, inputs = causal_conv1d(x, weight, activation="silu", cu_seqlens=[0, 4, 9])
        v = mixed.view(1, 9, 4, 48).transpose(1, 2)
        return inputs, *gated_delta_rule(q, k, v, g, beta, cu_seqlens=[0, 4, 9])

    q, k, _, g, beta = inputs(9, batch=1)
    arguments = randn(1, 9, 192), randn(192, 4), q.transpose(1, 2).contiguous().transpose(1, 2), k, g, beta
    torch.compiler.reset()
    assert all(map(torch.equal, torch.compile(layer, fullgraph=True)(*arguments), layer(*arguments)))


def test_ctrl_c_ends_a_long_call():
    code = """
        import signal, numpy as np, eaves
        ones = lambda *shape: np.broadcast_to(np.float32(0.01), (1, 1, *shape))
        keys, gates = ones(1 << 20, 1 << 18), ones(1 << 20)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            eaves.gated_delta_rule(keys, keys, ones(1 << 20, 16), -gates, gates)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_python(code) == "interrupted"
