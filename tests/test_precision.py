"""Storage types, compute types and denormals."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import eaves
import reference
import variants
from support import assert_close, assert_matches_reference, multiplies_floats_in, qkv, rms

SIXTEEN_BIT = [torch.bfloat16, torch.float16]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
SIZES = [(1, 300), (131, 259)]


def needs(compute):
    return pytest.mark.skipif(not multiplies_floats_in(compute), reason=f"this CPU has no {compute} products")


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("dtype", SIXTEEN_BIT + FP8, ids=str)
def test_keys_and_values_in_a_type_of_their_own(dtype, size):
    q, k, v = qkv(*size, width=40)
    assert_matches_reference(q, k.to(dtype), v.to(dtype), **variants.variants(*size)["all"])


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("dtype", SIXTEEN_BIT, ids=str)
def test_the_output_is_rounded_once(dtype, size):
    tensors = qkv(*size, dtype=dtype)
    out, lse = eaves.attention(*tensors, compute="f32", return_lse=True)
    wide = eaves.attention(*tensors, compute="f32", out_dtype=torch.float32)
    assert (out.dtype, lse.dtype, wide.dtype) == (dtype, torch.float32, torch.float32)
    assert torch.equal(out, wide.to(dtype))
    assert_close(wide, reference.attention(*tensors)[0])


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.float16])
def test_every_code_keeps_its_value(dtype, queries):
    """Each item has one key, so its output is that key's value, and its lse the key itself."""
    size = np.dtype(dtype).itemsize
    codes = np.arange(256**size).astype(f"u{size}").view(dtype).reshape(-1, 1, 256)
    q = np.zeros((len(codes), queries, 256), np.float32)
    out = eaves.attention(q, np.zeros_like(codes), codes)
    np.testing.assert_array_equal(out, np.broadcast_to(codes.astype(np.float32), out.shape))

    keys = codes[0].reshape(256, 1, 1)
    keys = keys[np.isfinite(keys.astype(np.float32)).ravel()]
    _, lse = eaves.attention(np.ones((len(keys), queries, 1), np.float32), keys, keys, return_lse=True)
    np.testing.assert_allclose(lse[:, 0], keys.astype(np.float32).ravel(), rtol=1e-6)


@pytest.mark.parametrize("queries", [1, 40])
def test_denormals_are_flushed_unless_asked(queries):
    q, k, v = torch.zeros(queries, 8), torch.zeros(1, 8), torch.full((1, 8), 1e-40)
    assert not eaves.attention(q, k, v).any()
    assert torch.equal(eaves.attention(q, k, v, flush_denormals=False), v.expand_as(q))


def test_auto_is_never_int16_and_bf16_only_for_bf16_inputs():
    q, k, v = qkv(512, 512, width=64, dtype=torch.bfloat16)
    assert eaves.explain(q, k, v).compute in ("f32", "bf16")
    assert eaves.explain(q.float(), k, v).compute == "f32"
    assert eaves.explain(q, k, v, flush_denormals=False).compute == "f32"


def test_f64_takes_only_auto():
    with pytest.raises((ValueError, TypeError), match=r"compute.*auto"):
        eaves.attention(*qkv(dtype=torch.float64), compute="f32")


@pytest.mark.parametrize("compute", ["f32", "bf16", pytest.param("int16", marks=needs("int16"))])
def test_a_compute_type_runs_or_is_refused(compute):
    tensors = qkv(512, 512, width=64, dtype=torch.bfloat16)
    if compute in eaves.compute_types():
        assert eaves.explain(*tensors, compute=compute).compute == compute
    else:
        with pytest.raises(ValueError, match=r"compute.*f32"):
            eaves.attention(*tensors, compute=compute)


@needs("bf16")
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_bf16_error_is_at_most_twice_that_of_torch(size):
    tensors = qkv(*size, kv_heads=4, width=64, dtype=torch.bfloat16)
    exact, _ = reference.attention(*tensors)
    theirs = torch.nn.functional.scaled_dot_product_attention(*tensors)
    assert rms(eaves.attention(*tensors, compute="bf16"), exact) <= 2 * rms(theirs, exact)


@needs("int16")
@pytest.mark.parametrize("outlier", [1, 12])
@pytest.mark.parametrize("causal", [False, True])
def test_int16_error_is_under_half_that_of_rounding_to_bf16(causal, outlier):
    tensors = qkv(512, 512, batch=1, width=64)
    for tensor, channels in zip(tensors, ([3, 40], [3, 17], [5, 60]), strict=True):
        tensor[..., channels] *= outlier
    assert eaves.explain(*tensors, causal=causal, compute="int16").compute == "int16"
    exact, _ = reference.attention(*tensors, causal=causal)
    rounded, _ = reference.attention(*(x.bfloat16() for x in tensors), causal=causal)
    assert rms(eaves.attention(*tensors, causal=causal, compute="int16"), exact) < rms(rounded, exact) / 2


@pytest.mark.parametrize("compute", [pytest.param(name, marks=needs(name)) for name in ("bf16", "int16")])
def test_narrow_products_keep_hidden_keys_hidden_and_bits_stable(compute):
    q, k, v = qkv(300, 300, width=64, dtype=torch.bfloat16)
    options = {"compute": compute, "mask": torch.arange(300) != 77, "out_dtype": torch.float32}
    clean = eaves.attention(q, k, v, threads=1, **options)
    for poison in (1e30, torch.nan):
        k[:, :, 77], v[:, :, 77] = poison, poison
        assert torch.equal(eaves.attention(q, k, v, threads=3, **options), clean)


def math_attention(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)


@pytest.mark.parametrize("queries", [1, 128])
@pytest.mark.parametrize("width", [128, 256, 576, 1024])
def test_wide_keys_with_large_scores_keep_the_promised_error(width, queries):
    q, k, v = qkv(queries, 256, kv_heads=4, width=width)
    exact, _ = reference.attention(q * 8, k, v)
    assert rms(eaves.attention(q * 8, k, v), exact) <= 2 * rms(math_attention(q * 8, k, v), exact) + 1e-7


@pytest.mark.parametrize("queries", [1, 128])
@pytest.mark.parametrize("keys", [64, 128, 1000])
def test_many_equal_weights_keep_the_promised_error(keys, queries):
    q, k, v = qkv(queries, keys, batch=8, kv_heads=4, width=64)
    k[:, :, 2:], v = k[:, :, 1:2], v + 10
    exact, _ = reference.attention(q, k, v)
    assert rms(eaves.attention(q, k, v), exact) <= 2 * rms(math_attention(q, k, v), exact) + 1e-7
