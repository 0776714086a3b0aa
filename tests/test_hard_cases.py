"""Small inputs that attention kernels are known to get wrong."""

import mmap

import numpy as np
import pytest
import torch

import eaves
import reference
from eaves import scaled_dot_product_attention as sdpa
from support import assert_close, leaves, qkv, randn, run_python, torch_math

LOWEST = torch.finfo(torch.float32).min


def column(*values):
    return torch.tensor(values).view(1, 1, -1, 1)


def test_masked_row_gives_zeros_and_zero_gradients():
    q, k, v = leaves(*qkv(kv_heads=4))
    mask = torch.ones(9, 21, dtype=torch.bool)
    mask[4] = False
    out = sdpa(q, k, v, mask)
    out[:, :, 4].sum().backward()
    assert not out[:, :, 4].any()
    assert not any(x.grad.any() for x in (q, k, v))


def test_masked_blocks_before_the_first_visible_key():
    q, k, v = qkv(640, 640, batch=1, heads=1, kv_heads=1)
    bias = torch.ones(640, 640).tril().triu(-9).log()
    assert_close(sdpa(q, k, torch.ones_like(v), bias), torch.ones_like(q), 1e-6)


def test_finite_fill_hides_nothing():
    q, k, v = leaves(*qkv(3, 5, kv_heads=4))
    out = sdpa(q, k, v, torch.full((3, 5), LOWEST))
    out.sum().backward()
    assert_close(out, v.mean(2, keepdim=True).expand_as(out))
    assert_close(v.grad, torch.full_like(v, 0.6))


def test_nan_query_is_not_hidden():
    q, k, v = qkv(3, 5, kv_heads=4)
    assert sdpa(q * torch.nan, k, v).isnan().all()


def test_nan_in_a_masked_value_does_not_leak():
    q, k, v = qkv(3, 5, kv_heads=4)
    v[:, :, 4] = torch.nan
    assert_close(sdpa(q, k, v, torch.arange(5) < 4), torch_math(q, k[:, :, :4], v[:, :, :4]))


@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_odd_scales(scale):
    tensors = qkv(kv_heads=4)
    expected, _ = reference.attention(*tensors, causal=True, q_offset=0, scale=scale)
    assert_close(sdpa(*tensors, is_causal=True, scale=scale), expected)


def test_very_low_scores():
    assert sdpa(column(1.0), column(-3e5, -3e5), column(1.0, 3.0), scale=1).item() == 2


def test_the_drop_in_aligns_top_left_and_attention_bottom_right():
    tensors = column(0.0), column(0.0, 0.0, 0.0), column(1.0, 2.0, 3.0)
    assert sdpa(*tensors, is_causal=True).item() == 1
    assert eaves.attention(*tensors, causal=True).item() == pytest.approx(2)


@pytest.mark.parametrize("queries", [1, 65])
def test_softcap_leaves_the_padding_of_a_tile_hidden(queries):
    out = eaves.attention(torch.zeros(queries, 8), torch.zeros(65, 8), torch.ones(65, 8), softcap=1.0)
    assert_close(out, torch.ones(queries, 8), 1e-6)


def test_head_groups_are_consecutive():
    v = torch.tensor([10.0, 20.0]).view(1, 2, 1, 1)
    assert sdpa(torch.zeros(1, 4, 1, 1), v * 0, v, enable_gqa=True).flatten().tolist() == [10, 10, 20, 20]


def test_key_and_value_lengths_must_agree():
    with pytest.raises(ValueError, match=r"(?s)5.*6"):
        sdpa(randn(1, 1, 3, 4), randn(1, 1, 5, 4), randn(1, 1, 6, 4))


def test_keys_without_heads():
    with pytest.raises(ValueError, match="head"):
        sdpa(*qkv(kv_heads=0), enable_gqa=True)


def test_no_width_gives_the_mean():
    q, k, v = qkv(kv_heads=4, width=0, value_width=8)
    assert_close(sdpa(q, k, v), v.mean(2, keepdim=True).expand(2, 4, 9, 8))


@pytest.mark.parametrize("queries", [1, 40])
def test_strides_change_nothing(queries):
    q, k, v = qkv(queries, 150, kv_heads=4)
    q = q[:1].expand_as(q)
    reversed_values = v.flip(2, 3).numpy()[:, :, ::-1, ::-1]
    assert torch.equal(sdpa(q, k.mT.contiguous().mT, reversed_values), sdpa(q.contiguous(), k, v))


def test_scratch_fits_any_thread_count_in_a_fresh_process():
    code = """
        import hashlib, os, numpy as np, eaves
        rng = np.random.default_rng(0)
        q, k, v = (rng.standard_normal((1, 8, length, 64), np.float32) for length in (1, 2048, 2048))
        for threads in range(1, 49):
            if os.fork() == 0:
                print(hashlib.sha256(eaves.attention(q, k, v, threads=threads)).hexdigest(), flush=True)
                os._exit(0)
            assert os.wait()[1] == 0
    """
    digests = run_python(code).split()
    assert digests == digests[:1] * 48


def test_offsets_past_two_to_the_31():
    stride = 2**31 + 64
    # Only the pages that are touched take memory.
    memory = mmap.mmap(-1, 2 * (stride + 16))
    far = np.ndarray((2, 16), np.float16, memory, strides=(2 * stride, 2))
    far[:] = randn(2, 16).numpy()
    near = far.copy()
    np.testing.assert_array_equal(sdpa(far, far, far), sdpa(near, near, near))
