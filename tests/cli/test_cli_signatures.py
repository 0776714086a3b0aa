"""A user's kernel gets the calls that its signature can express."""

import functools
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from eaves._bench.errors import ContenderError
from eaves._bench.inputs import make_inputs
from eaves._bench.peers import user
from eaves._bench.reference import exact_answer
from eaves._bench.verify import answer_of, checked_error
from eaves._bench.workloads import Workload

PLAIN = Workload("plain", 2, 4, 4, 24, 24, 8)
CALLS = {
    "plain": PLAIN,
    "train": replace(PLAIN, train=True),
    "causal": replace(PLAIN, pattern="causal"),
    "padded": replace(PLAIN, pattern="padded"),
    "bias": replace(PLAIN, bias=True),
    "grouped": replace(PLAIN, kv_heads=2),
    "dropout": replace(PLAIN, dropout=0.2),
}


def first(Q, K, V):
    return torch.softmax(Q @ K.mT / Q.shape[-1] ** 0.5, -1) @ V


class Layer(torch.nn.Module):
    def forward(self, q, k, v, is_causal=False):
        return sdpa(q, k, v, is_causal=is_causal)


def error_of(kernel, w):
    torch.manual_seed(0)
    inputs = make_inputs(w)
    call = user.call_of(kernel, w, inputs)
    call()
    return checked_error(answer_of(call), exact_answer(w, inputs), w, is_ours=False)


@pytest.mark.parametrize(
    ("kernel", "more"),
    [
        (first, ""),
        (functools.wraps(first)(lambda *args, **options: first(*args, **options)), ""),
        (lambda q, k, v, /, block=64: first(q, k, v), ""),
        (lambda q, k, v, scale: sdpa(q, k, v, scale=scale), ""),
        (Layer(), "causal"),
        (lambda q, k, v, attn_mask: sdpa(q, k, v, attn_mask), "causal padded bias"),
        (lambda q, k, v, *, enable_gqa: sdpa(q, k, v, enable_gqa=enable_gqa), "grouped"),
        (lambda q, k, v, dropout_p=0.0: sdpa(q, k, v, dropout_p=dropout_p), "dropout"),
        (lambda q, k, v, **options: sdpa(q, k, v, **options), " ".join(CALLS)),
        (functools.wraps(first)(lambda q, k, v, **options: sdpa(q, k, v, **options)), " ".join(CALLS)),
        (sdpa, " ".join(CALLS)),
    ],
)
def test_a_call_is_right_or_skipped_for_the_argument_that_it_needs(kernel, more):
    needs = {"causal": "is_causal", "grouped": "enable_gqa", "dropout": "dropout_p"}
    for name, w in CALLS.items():
        if name in ("plain", "train", *more.split()):
            assert error_of(kernel, w) < (1 if w.dropout else 1e-5)
        else:
            with pytest.raises(ContenderError, match=f"needs the argument {needs.get(name, 'attn_mask')}"):
                error_of(kernel, w)


def test_a_kernel_that_hides_its_signature_gets_only_needed_keywords_once_it_refuses():
    def opaque(*args, **options):
        return Layer()(*args, **options)

    assert error_of(opaque, PLAIN) < 1e-5
    assert error_of(opaque, CALLS["causal"]) < 1e-5
    with pytest.raises(TypeError, match="enable_gqa"):
        error_of(opaque, CALLS["grouped"])


@pytest.mark.parametrize(
    ("kernel", "cause"), [(lambda q, k, v, block: q, "'block'"), (lambda qkv: qkv, "too many positional")]
)
def test_a_signature_that_fits_no_call_is_explained(kernel, cause):
    with pytest.raises(ContenderError, match=cause):
        error_of(kernel, PLAIN)
