"""Each option of `attention` alone and all together, with checks of the result and of the gradients."""

import torch

import eaves
import reference
from support import assert_close, assert_matches_reference, leaves, qkv, randn

# (queries, keys): decode, a few queries, and prefill within one tile and across several.
SIZES = [(1, 300), (3, 65), (17, 17), (70, 33), (131, 259)]


def variants(queries, keys):
    """Options for the inputs of `qkv(queries, keys)`."""
    holes = randn(2, 1, queries, keys, seed=4) > 1
    single = {
        "mask": {"mask": randn(2, 4, queries, keys, seed=5) > -0.5},
        "bias": {"bias": randn(4, queries, keys, seed=6).masked_fill(holes[0], -torch.inf)},
        "causal": {"causal": True},
        "window": {"window": (40, 3)},
        "kv_lens": {"kv_lens": [keys - 2, keys // 3]},
        "q_offset": {"causal": True, "q_offset": torch.tensor([keys // 2, -2])},
        "scale": {"scale": 0.4},
        "softcap": {"softcap": 1.5},
        "alibi": {"alibi_slopes": torch.tensor([0.25, 0.0625, 0.01, 0.0])},
        "sinks": {"sinks": torch.tensor([2.0, -1.0, 0.5, 4.0])},
        "kv_scales": {"k_scale": [0.5, 1.25], "v_scale": 1.5},
    }
    return {
        "plain": {},
        **single,
        "key_mask": {"mask": ~holes[:, :, :1]},
        "key_bias": {"bias": randn(keys, seed=7)},
        "open_window": {"window": (None, 5)},
        "all": {name: value for options in single.values() for name, value in options.items()},
    }


NAMES = list(variants(1, 1))


def check_result(name, size, dtype=torch.float32, tolerance=1e-5):
    assert_matches_reference(
        *qkv(*size, width=24, value_width=19, dtype=dtype), tolerance, **variants(*size)[name]
    )


def gradients(function, tensors, options):
    """The gradients for q, k, v, bias and sinks of a loss that weighs both out and lse."""
    learned = {name: options[name] for name in ("bias", "sinks") if name in options}
    inputs = leaves(*tensors, *learned.values())
    out, lse = function(*inputs[:3], **options | dict(zip(learned, inputs[3:], strict=True)))
    d_out, d_lse = randn(*out.shape, seed=8).to(torch.bfloat16), randn(*lse.shape, seed=9)
    return torch.autograd.grad((out, lse), inputs, (d_out.to(out.dtype), d_lse.to(lse.dtype)))


def with_lse(*arrays, **options):
    return eaves.attention(*arrays, return_lse=True, **options)


def check_gradients(name, size, dtype=torch.float32, tolerance=3e-5):
    tensors, options = qkv(*size, width=24, value_width=19, dtype=dtype), variants(*size)[name]
    expected = gradients(reference.attention, tensors, options)
    for actual, wanted in zip(gradients(with_lse, tensors, options), expected, strict=True):
        assert actual.dtype == wanted.dtype
        assert_close(actual, wanted, tolerance)
