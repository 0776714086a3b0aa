"""Every option of `attention` against float64, on every back end."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import eaves
import reference
import variants
from support import assert_close, assert_matches_reference, qkv, randn, run_python


@pytest.mark.parametrize("size", variants.SIZES, ids=str)
@pytest.mark.parametrize("name", variants.NAMES)
def test_result_and_lse(name, size):
    variants.check_result(name, size)


@pytest.mark.parametrize("name", variants.NAMES)
def test_f64_is_computed_in_f64(name):
    variants.check_result(name, (37, 150), torch.float64, 1e-12)


@pytest.mark.parametrize("backend", eaves.backends()[1:])
def test_other_back_ends(backend):
    code = """
        import eaves, support, variants
        for size in variants.SIZES:
            for name in variants.NAMES:
                variants.check_result(name, size)
            variants.check_gradients("all", size)
        print(eaves.explain(*support.qkv()).backend)
    """
    assert run_python(code, EAVES_BACKEND=backend) == backend


@pytest.mark.parametrize("kernel", eaves.kernels())
def test_the_environment_forces_any_kernel(kernel):
    code = """
        import os, numpy as np, eaves
        q, k, v = np.random.default_rng(0).standard_normal((3, 2, 5, 32), np.float32)
        weights = np.exp(q @ k.swapaxes(1, 2) / 32**0.5)
        expected = weights / weights.sum(-1, keepdims=True) @ v
        # Some kernels take only their own type.
        if os.environ["EAVES_KERNEL"].endswith(("-int16", "-int8")):
            k, v = eaves.quantize(k, "q8_0"), eaves.quantize(v, "q8_0")
        elif os.environ["EAVES_KERNEL"].endswith("-f16"):
            k, v = k.astype(np.float16), v.astype(np.float16)
        np.testing.assert_allclose(eaves.attention(q, k, v), expected, atol=0.05)
        print(eaves.explain(q, k, v).kernel_name)
    """
    assert run_python(code, EAVES_KERNEL=kernel, EAVES_BACKEND="") == kernel


@pytest.mark.parametrize(
    ("kernel", "cause"), [("abacus", "this CPU runs only"), (eaves.kernels()[-1], "belongs to portable")]
)
def test_a_kernel_that_cannot_be_forced_is_named(kernel, cause):
    if kernel != "abacus" and len(eaves.backends()) == 1:
        pytest.skip("this CPU has only one back end")
    code = """
        import numpy as np, eaves
        try:
            eaves.attention(*np.ones((3, 2, 2), np.float32))
        except ValueError as error:
            print(error)
    """
    message = run_python(code, EAVES_KERNEL=kernel, EAVES_BACKEND=eaves.backends()[0])
    assert all(words in message for words in ("EAVES_KERNEL", kernel, cause))


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    queries=st.integers(1, 210),
    keys=st.integers(1, 300),
    width=st.integers(1, 70),
    value_width=st.integers(1, 70),
    chosen=st.sets(st.sampled_from(variants.NAMES[:-1]), max_size=5),
)
def test_random_shapes_and_combinations(queries, keys, width, value_width, chosen):
    table = variants.variants(queries, keys)
    options = {name: value for variant in sorted(chosen) for name, value in table[variant].items()}
    assert_matches_reference(*qkv(queries, keys, width=width, value_width=value_width), **options)


def test_per_item_options_follow_the_batch_axes():
    q, k, v = qkv(batch=6)
    lengths = torch.tensor([[21, 0, 4], [9, 20, 1]])
    split = [x.unflatten(0, (2, 3)) for x in (q, k, v)]
    out = eaves.attention(*split, kv_lens=lengths, causal=True)
    assert_close(out.flatten(0, 1), reference.attention(q, k, v, kv_lens=lengths, causal=True)[0])
    with pytest.raises(ValueError, match=r"kv_lens has shape \[3, 2\]"):
        eaves.attention(*split, kv_lens=lengths.T)


def test_varlen_equals_each_sequence_alone():
    q_ends, k_ends = [0, 5, 5, 6, 80, 83], [0, 9, 12, 150, 224, 224]
    q, k, v = randn(83, 4, 16, seed=1), randn(224, 2, 16, seed=2), randn(224, 2, 8, seed=3)
    options = {"causal": True, "window": (30, None), "softcap": 3.0, "sinks": [0.0, 1.0, 2.0, 3.0]}
    out, lse = eaves.attention_varlen(q, k, v, torch.tensor(q_ends).int(), k_ends, return_lse=True, **options)
    for item in range(5):
        rows, keys = slice(*q_ends[item : item + 2]), slice(*k_ends[item : item + 2])
        alone = reference.attention(
            *(x.transpose(0, 1)[None] for x in (q[rows], k[keys], v[keys])), **options
        )
        assert_close(out[rows], alone[0][0].transpose(0, 1))
        assert_close(lse[rows], alone[1][0].T)


@pytest.mark.parametrize("sinks", [None, [1.0, -2.0, 0.0, 3.0]])
@pytest.mark.parametrize("differentiable", [False, True])
def test_merge_equals_one_call(sinks, differentiable):
    q, k, v = qkv(keys=50)
    q.requires_grad_(differentiable)
    mask = randn(9, 50) > 0
    mask[0], mask[1, :20] = False, False
    cuts = [slice(0, 20), slice(20, 20), slice(20, 50)]
    parts = [variants.with_lse(q, k[:, :, cut], v[:, :, cut], mask=mask[:, cut]) for cut in cuts]
    parts[1] = parts[1][0] + torch.nan, parts[1][1]
    merged = eaves.merge(*zip(*parts, strict=True), sinks=sinks)
    whole = reference.attention(q, k, v, mask=mask, sinks=sinks)
    assert_close(merged[0], whole[0])
    assert_close(merged[1], whole[1])
    if differentiable:
        assert_close(*(torch.autograd.grad(out.square().sum(), q)[0] for out, _ in (merged, whole)))


def test_explain_describes_the_call():
    plan = eaves.explain(*qkv(1024, 1024, batch=1), causal=True, threads=1, flush_denormals=False)
    assert (plan.kernel, plan.compute, plan.threads, plan.flush_denormals) == ("prefill", "f32", 1, False)
    assert plan.backend in eaves.backends()
    assert 0.2 < plan.skipped < 0.5
    assert plan.backend in str(plan)
    assert plan.to_dict()["steps"][0].keys() == {"name", "operands", "result"}
    assert eaves.explain(*qkv(1, 1024)).kernel == "decode"
    assert eaves.explain(*qkv(dtype=torch.float64)).compute == "f64"
