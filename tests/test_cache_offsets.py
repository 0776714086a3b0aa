"""A KVCache in a small format: keys that share an offset, and numbers beyond its range."""

import copy
import pickle

import numpy as np
import pytest
import torch

import eaves
import reference
from support import assert_close, qkv, randn, rms

SMALL = ["q8_0", "q4_0", "fp8-e4m3fn", "fp8-e5m2"]
Q, K, V = qkv(70, 150, width=64)
OFFSET = 20 * randn(2, 2, 1, 64, seed=4)


def filled(dtype, k=K + OFFSET, cuts=(), **options):
    cache = eaves.KVCache(2, 2, 64, dtype=dtype, **options)
    for part in zip(k.tensor_split(list(cuts), 2), V.tensor_split(list(cuts), 2), strict=True):
        cache.append(*part)
    return cache


def keys_of(cache):
    return cache.read(torch.float32)[0]


@pytest.mark.parametrize("cuts", [(), (1,), range(1, 150)], ids=["at once", "one first", "one by one"])
@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("dtype", SMALL)
def test_an_offset_costs_little_precision(dtype, rotate, cuts):
    expected = reference.attention(Q, K, V)[0]
    without = rms(filled(dtype, K, rotate_k=rotate).attend(Q), expected)
    assert rms(filled(dtype, cuts=cuts, rotate_k=rotate).attend(Q), expected) < 1.4 * without
    assert rms(filled(dtype, rotate_k=rotate, center_k=False).attend(Q), expected) > 4 * without


@pytest.mark.parametrize("dtype", SMALL)
def test_keys_without_an_offset_are_stored_as_they_are(dtype):
    assert torch.equal(keys_of(filled(dtype, K, range(1, 150))), keys_of(filled(dtype, K, center_k=False)))


VARIANTS = {
    "none": {},
    "softcap": {"softcap": 20.0, "scale": 0.05},
    "softcap and alibi": {"softcap": 20.0, "alibi_slopes": [0.1, 0.2, 0.3, 0.4], "causal": True},
    "sinks": {"sinks": [30.0, 0.0, -1.0, 2.0], "window": (5, 0)},
    "bias": {"bias": randn(4, 1, 150), "mask": randn(2, 1, 1, 150) > 0},
}


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("form", [{}, {"rotate_k": True, "rotate_v": True, "k_scale": [0.5, 2]}], ids=str)
def test_every_result_is_that_of_the_real_keys(form, queries, options):
    cache, q = filled("q8_0", **form), Q[:, :, :queries]
    cache.crop([150, 90])
    out, lse = reference.attention(q, *cache.read(torch.float64), kv_lens=[150, 90], **options)
    # The scores reach about 100, where f32's step is 8e-6.
    assert_close(cache.attend(q, compute="f32", **options), out, 5e-5)
    assert_close(cache.attend(q, compute="f32", return_lse=True, **options)[1], lse, 5e-5)


PADDING = {"zeros": 0, "nan": torch.nan, "large": 1e4, "small noise": K, "large noise": 1e3 * K}


@pytest.mark.parametrize("padding", PADDING.values(), ids=PADDING)
@pytest.mark.parametrize("offset", [0, OFFSET], ids=["no offset", "offset"])
@pytest.mark.parametrize("cuts", [(), (100,)], ids=["at once", "apart"])
def test_padding_does_not_set_the_centre(padding, offset, cuts):
    is_real = torch.arange(150)[:, None] >= 100
    keys = keys_of(filled("q8_0", torch.where(is_real, K + offset, padding), cuts))
    assert rms(keys[:, :, 100:], (K + offset)[:, :, 100:]) < 1.2 * rms(keys_of(filled("q8_0", K)), K)


def test_a_centre_that_was_padding_gives_way_at_once():
    k = torch.where(torch.arange(150)[:, None] >= 70, K, 1e4)
    keys = keys_of(filled("q8_0", k, range(70, 150)))
    # The first real key takes over, doubling the variance. Its giving way in turn adds a third part.
    assert rms(keys[:, :, 70:], K[:, :, 70:]) < 3**0.5 * rms(keys_of(filled("q8_0", K)), K)


def test_centres_follow_their_items(tmp_path):
    cache = filled("q4_0", rotate_k=True)
    before, twin = keys_of(cache), copy.copy(cache)
    alone = eaves.KVCache(1, 2, 64, dtype="q4_0", rotate_k=True)
    alone.append((K + OFFSET)[1:], V[1:])
    assert torch.equal(keys_of(alone), before[1:])

    cache.reorder([1, 1, 0])
    cache.save(tmp_path / "cache")
    for one in (cache, eaves.KVCache.load(tmp_path / "cache"), pickle.loads(pickle.dumps(cache))):
        assert torch.equal(keys_of(one), before[[1, 1, 0]])
    twin.crop([0, 150])
    assert not twin.__getstate__()[2]["centers"][0].any()
    twin.append(K - OFFSET, V, [150, 0])
    assert torch.equal(keys_of(twin)[0], keys_of(filled("q4_0", K - OFFSET, rotate_k=True))[0])


def test_a_key_that_fits_only_without_its_centre_is_stored():
    k = K + 400
    k[:, :, -1, 0] = -400
    for cuts in ((), (149,)):
        torch.testing.assert_close(keys_of(filled("fp8-e4m3fn", k, cuts)), k, rtol=2**-4 * 1.1, atol=0)


# The largest number that each holds, and one that would round to infinity.
RANGES = {
    "fp8-e4m3fn": (448, 465),
    "fp8-e5m2": (57344, 61440),
    "f16": (65504, 65520),
    "bf16": (torch.finfo(torch.bfloat16).max, torch.finfo(torch.float32).max),
    "q8_0": (65504 * 127, 65520 * 127),
    "q4_0": (65504 * 8, 65520 * 8),
    "q5_0": (65504 * 16, 65520 * 16),
    "q4_1": (65504, 65520),
}


@pytest.mark.parametrize("name", "kv")
@pytest.mark.parametrize("dtype", RANGES)
def test_an_overflow_names_the_scale_and_changes_nothing(dtype, name):
    (largest, beyond), cache = RANGES[dtype], filled(dtype)
    before, new = pickle.dumps(cache), {"k": K - OFFSET, "v": V.clone()}
    new[name][1, 1, 140, 5] = -beyond
    with pytest.raises(ValueError, match=f"{name} holds -.*{dtype}.*{name}_scale, which is 1.0 for head 1"):
        cache.append(**new)
    assert pickle.dumps(cache) == before
    cache.append(**new, counts=140)

    new[name][1, 1, 140, 5] = -largest / 2
    scaled = eaves.KVCache(2, 2, 64, dtype=dtype, **{f"{name}_scale": 0.5})
    scaled.append(**new)
    assert scaled.read("f32")["kv".index(name)][1, 1, 140, 5] == pytest.approx(-largest / 2, rel=1e-3)


def test_a_lone_key_and_a_rotated_one_overflow_too():
    large = np.full((1, 1, 1, 64), 100, np.float32)
    with pytest.raises(ValueError, match=r"k holds 1000\.0, but"):
        eaves.KVCache(1, 1, 64, dtype="fp8-e4m3fn").append(10 * large, large)
    with pytest.raises(ValueError, match=r"v holds 800\.0 once rotated"):
        eaves.KVCache(1, 1, 64, dtype="fp8-e4m3fn", rotate_v=True).append(large, large)


@pytest.mark.parametrize("number", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("dtype", RANGES)
def test_what_is_not_finite_stays_so_and_spoils_no_other_key(dtype, number):
    k = K + OFFSET
    k[:, :, [0, 149], 5] = number
    keys = keys_of(filled(dtype, k, (1, 149)))
    assert not keys[:, :, [0, 149], 5].isfinite().any() and keys[:, :, 1:149].isfinite().all()


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_quantize_refuses_what_a_blocks_scale_cannot_hold(format):
    (largest, beyond), x = RANGES[format], np.zeros((300, 64), np.float32)
    x[-1, -1] = largest
    assert eaves.quantize(x, format).dequantize()[-1, -1] == largest
    x[-1, -1] = beyond
    with pytest.raises(ValueError, match=f"{format} holds at most.*k_scale"):
        eaves.quantize(x, format)
