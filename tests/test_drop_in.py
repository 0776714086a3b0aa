"""The drop-in has the contract of torch's MATH back end."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from eaves import scaled_dot_product_attention as sdpa
from support import assert_close, leaves, qkv, randn, torch_math

SHAPES = {
    "rank 2": [(3, 4), (5, 4), (5, 6)],
    "rank 3": [(2, 3, 4), (2, 5, 4), (2, 5, 4)],
    "rank 6": [(2, 1, 2, 3, 3, 4), (2, 2, 1, 3, 5, 4), (1, 2, 2, 3, 5, 7)],
    "mixed ranks": [(3, 4), (2, 3, 5, 4), (5, 4)],
    "one query head": [(2, 1, 3, 4), (2, 4, 5, 4), (2, 4, 5, 4)],
    "one key head": [(2, 4, 3, 4), (2, 1, 5, 4), (2, 4, 5, 4)],
    "batch from value": [(1, 2, 3, 4), (1, 2, 5, 4), (3, 2, 5, 4)],
    "no batch": [(0, 2, 3, 4), (0, 2, 5, 4), (0, 2, 5, 4)],
    "no heads": [(2, 0, 3, 4), (2, 0, 5, 4), (2, 0, 5, 4)],
    "no queries": [(2, 2, 0, 4), (2, 2, 5, 4), (2, 2, 5, 4)],
    "no keys": [(2, 2, 3, 4), (2, 2, 0, 4), (2, 2, 0, 4)],
    "no value width": [(2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 0)],
}


def assert_like_torch(*arguments, **options):
    """Compares the results with and without autograd, and the gradients."""
    ours, theirs = leaves(*arguments[:3]), leaves(*(x.double() for x in arguments[:3]))
    masks = [mask.double() if mask.is_floating_point() else mask for mask in arguments[3:]]
    out, expected = sdpa(*ours, *arguments[3:], **options), torch_math(*theirs, *masks, **options)
    assert out.dtype == arguments[0].dtype
    assert torch.equal(out, sdpa(*arguments, **options))
    assert_close(out, expected)
    out.square().sum().backward()
    expected.square().sum().backward()
    for actual, wanted in zip(ours, theirs, strict=True):
        assert_close(actual.grad, torch.zeros_like(wanted) if wanted.grad is None else wanted.grad)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_shapes(shapes, is_causal):
    assert_like_torch(*(randn(*shape, seed=seed) for seed, shape in enumerate(shapes)), is_causal=is_causal)


@pytest.mark.parametrize(
    "shape", [(), (21,), (9, 1), (9, 21), (4, 1, 21), (2, 1, 9, 21), (2, 4, 9, 21)], ids=str
)
def test_masks_broadcast(shape):
    assert_like_torch(*qkv(kv_heads=4), randn(*shape))
    assert_like_torch(*qkv(kv_heads=4), randn(*shape) > -0.3)


def test_key_and_value_may_differ_in_heads():
    q, k, _ = qkv(heads=6, kv_heads=2)
    assert_like_torch(q, k, randn(2, 3, 21, 5), enable_gqa=True, scale=0.3)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 2**-7), (torch.half, 2**-10), (torch.double, 1e-12)]
)
def test_a_float_mask_is_f32_or_of_the_query_dtype(dtype, tolerance):
    tensors = qkv(kv_heads=4, dtype=dtype)
    for mask in (randn(9, 21), randn(9, 21, dtype=dtype)):
        out = sdpa(*tensors, mask)
        assert out.dtype == dtype
        assert_close(out, torch_math(*(x.double() for x in (*tensors, mask))), tolerance)


@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 12)])
def test_causal_bias_objects(make, diagonal):
    tensors = qkv(kv_heads=4)
    assert_close(sdpa(*tensors, make(9, 21)), torch_math(*tensors, torch.ones(9, 21).tril(diagonal).bool()))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=str)
def test_output_has_the_axis_order_of_the_query(order):
    q, k, v = qkv(kv_heads=4)
    back = [order.index(axis) for axis in range(4)]
    q = torch.cat([q, q], -1).permute(order).contiguous().permute(back)[..., :16]
    assert sdpa(q, k, v).stride() == torch.nn.functional.scaled_dot_product_attention(q, k, v).stride()
    assert sdpa(q, k, v[..., :5]).permute(order).is_contiguous()


def test_the_fast_path_never_takes_one_call_for_another():
    # More kinds of call than it remembers, each of them twice.
    for heads in [*range(2, 40)] * 2:
        q, k, v = qkv(2, 3, batch=1, heads=2 * heads, kv_heads=heads, width=2)
        for is_causal in (False, True):
            options = {"is_causal": is_causal, "enable_gqa": True}
            assert_close(sdpa(q, k, v, **options), torch_math(q, k, v, **options))
        with pytest.raises(ValueError, match="enable_gqa"):
            sdpa(q, k, v)


def test_output_is_an_ordinary_tensor():
    assert sdpa(*qkv(kv_heads=4)).resize_(5000).shape == (5000,)


Q, K, V = qkv(kv_heads=4)
MISTAKES = {
    "share a dtype": (TypeError, (Q, K.half(), V.half()), {}),
    "query": (TypeError, (Q.long(), K.long(), V.long()), {}),
    "query must be a torch tensor": (TypeError, ([[1.0]], K, V), {}),
    "query has shape": (ValueError, (Q[0, 0, 0], K, V), {}),
    "key": (ValueError, (Q, K[..., :8], V), {}),
    "enable_gqa": (ValueError, (Q, K[:, :2], V[:, :2]), {}),
    "head": (ValueError, (Q, K[:, :3], V[:, :3]), {"enable_gqa": True}),
    "attn_mask must be None": (ValueError, (Q, K, V, torch.zeros(9, 21)), {"is_causal": True}),
    "attn_mask is f64": (TypeError, (Q, K, V, torch.zeros(9, 21).double()), {}),
    "attn_mask is int64": (TypeError, (Q, K, V, torch.zeros(9, 21).long()), {}),
    "attn_mask is for 9 x 20": (ValueError, (Q, K, V, causal_lower_right(9, 20)), {}),
    "attn_mask": (ValueError, (Q, K, V, torch.zeros(9, 20)), {}),
    "dropout": (ValueError, (Q, K, V), {"dropout_p": 1.5}),
    "is_causal must be a bool": (TypeError, (Q, K, V), {"is_causal": 1}),
    "scale must be a number": (TypeError, (Q, K, V), {"scale": "1"}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_also_runtime_errors(message):
    kind, arguments, options = MISTAKES[message]
    with pytest.raises(kind, match=message) as caught:
        sdpa(*arguments, **options)
    assert isinstance(caught.value, RuntimeError)
