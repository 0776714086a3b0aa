"""Paged keys and values: the caller's own pages, and KVCache."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import eaves
import reference
from support import assert_close, qkv, randn

Q, K, V = qkv(3, 300, value_width=10)


def scatter(dense, table, page_size):
    pages = torch.full((table.numel() + 1, dense.shape[1], page_size, dense.shape[3]), torch.nan)
    pages[table] = dense.unflatten(2, (-1, page_size)).transpose(1, 2)
    return pages


def filled(dtype=torch.float32, **scales):
    cache = eaves.KVCache(2, 2, 16, value_dim=10, dtype=dtype, **scales)
    cache.append(K, V)
    return cache


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("page_size", [1, 12, 150])
def test_pages_equal_the_dense_keys(page_size, queries):
    q = randn(2, 4, queries, 16)
    table = torch.randperm(600 // page_size, generator=torch.Generator().manual_seed(0)).view(2, -1)
    k, v = scatter(K, table, page_size), scatter(V, table, page_size)
    table[1, 100 // page_size + 1 :] = -1
    options = {"kv_lens": [300, 100], "causal": True, "window": (200, None)}
    expected, _ = reference.attention(q, K, V, **options)
    for form in (table, table.int().numpy(), table.tolist()):
        assert_close(eaves.attention(q, k, v, page_table=form, **options), expected)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("kv_lens", {"page_table": [[0], [1]]}),
        ("page_table", {"page_table": [[0], [2]], "kv_lens": 1}),
        ("page_table", {"page_table": [[0], [-1]], "kv_lens": 1}),
        ("kv_lens", {"page_table": [[0], [1]], "kv_lens": 301}),
    ],
)
def test_page_mistakes(message, options):
    with pytest.raises(ValueError, match=message):
        eaves.attention(Q, K, V, **options)


def test_appending_in_steps_equals_one_call():
    cache, start = eaves.KVCache(2, 2, 16, value_dim=10, dtype=torch.float32), 0
    assert not cache.attend(Q).any()
    for end in (5, 6, 7, 255, 256, 257, 300):
        cache.append(K[:, :, start:end], V[:, :, start:end])
        options = {"causal": True, "sinks": randn(4), "mask": randn(end) > -1}
        expected = reference.attention(Q, K[:, :, :end], V[:, :, :end], **options)
        for actual, wanted in zip(cache.attend(Q, return_lse=True, **options), expected, strict=True):
            assert_close(actual, wanted)
        start = end
    assert cache.lengths == [300, 300]


def test_counts_make_the_batch_ragged():
    cache = eaves.KVCache(2, 2, 16, value_dim=10, dtype=np.float32)
    cache.append(K, V, counts=[4, 290])
    assert cache.lengths == [4, 290]
    assert_close(cache.attend(Q, causal=True), reference.attention(Q, K, V, kv_lens=[4, 290], causal=True)[0])
    k, _ = cache.read()
    np.testing.assert_array_equal(k[1], K[1, :, :290].numpy())
    assert not k[0, :, 4:].any()


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.half, torch.float8_e4m3fn, torch.float8_e5m2], ids=str
)
def test_narrow_storage_rounds_as_torch_does(dtype):
    scales = torch.tensor([0.5, 0.125])
    cache = filled(dtype, k_scale=scales, v_scale=0.25)
    k, v = cache.read()
    assert torch.equal(k, (K / scales.view(2, 1, 1)).to(dtype).float() * scales.view(2, 1, 1))
    assert torch.equal(v, (V * 4).to(dtype).float() / 4)
    assert_close(cache.attend(Q), reference.attention(Q, k, v)[0])
    assert cache.nbytes < filled().nbytes


def test_reordered_items_grow_apart():
    cache = filled()
    cache.crop([100, 7])
    cache.reorder([1, 1, 0])
    k, v = randn(3, 2, 1, 16), randn(3, 2, 1, 10)
    cache.append(k, v)
    assert cache.lengths == [8, 8, 101]
    keys, _ = cache.read()
    for item, (source, length) in enumerate([(1, 7), (1, 7), (0, 100)]):
        assert torch.equal(keys[item, :, : length + 1], torch.cat([K[source, :, :length], k[item]], 1))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_independent(duplicate):
    cache = filled()
    twin = duplicate(cache)
    twin.crop(10)
    twin.append(-K, -V)
    assert twin.lengths == [310, 310]
    assert all(map(torch.equal, cache.read(), (K, V)))


MISTAKES = {
    "width": lambda cache: cache.append(K, K),
    "lengths differ": lambda cache: cache.append(K, V[:, :, :5]),
    "count too large": lambda cache: cache.append(K, V, counts=[1, 301]),
    "gradient": lambda cache: cache.append(K.clone().requires_grad_(), V),
    "crop longer": lambda cache: cache.crop([1, 301]),
    "index": lambda cache: cache.reorder([0, 2]),
    "query rank": lambda cache: cache.attend(Q[0, 0]),
    "own lengths": lambda cache: cache.attend(Q, kv_lens=3),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_leaves_the_cache_as_it_was(mistake):
    cache = filled()
    with pytest.raises((ValueError, TypeError)):
        mistake(cache)
    assert all(map(torch.equal, cache.read(), (K, V)))


def test_threads_share_a_cache():
    cache, expected = filled(), reference.attention(Q, K, V)[0]

    def step(_):
        # Repeating every key changes no softmax average.
        cache.append(K, V)
        return cache.attend(Q)

    with ThreadPoolExecutor(4) as pool:
        for out in pool.map(step, range(12)):
            assert_close(out, expected)
    assert cache.lengths == [3900, 3900]
