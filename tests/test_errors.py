"""A bad argument is named in a ValueError or TypeError, and nothing is written."""

import numpy as np
import pytest
import torch

import eaves
from support import qkv

Q, K, V = qkv()

MISTAKES = [
    ("q", None),
    ("q", Q.int()),
    ("q", Q.to(torch.float8_e5m2)),
    ("q", Q.numpy().astype(np.complex64)),
    ("q", Q[0, 0, 0]),
    ("k", K[..., :3]),
    ("k", torch.zeros(3, 2, 21, 16)),
    ("k", K.double()),
    ("v", V[:, :, :20]),
    ("v", V.half()),
    ("mask", torch.ones(9, 21)),
    ("mask", torch.ones(9, 20, dtype=torch.bool)),
    ("bias", torch.ones(9, 21, dtype=torch.bool)),
    ("bias", torch.ones(3, 9, 21)),
    ("causal", "yes"),
    ("window", 4),
    ("window", (1, 2, 3)),
    ("window", (1.5, 2)),
    ("kv_lens", 22),
    ("kv_lens", -1),
    ("kv_lens", [1, 2, 3]),
    ("kv_lens", [1.0, 2.0]),
    ("kv_lens", [[1], 2]),
    ("kv_lens", torch.tensor([True, False])),
    ("q_offset", 1 << 70),
    ("scale", "1"),
    ("softcap", 0.0),
    ("softcap", float("nan")),
    ("alibi_slopes", [1.0, 2.0, 3.0]),
    ("sinks", torch.ones(2, 2)),
    ("dropout_p", -0.1),
    ("dropout_p", float("nan")),
    ("seed", 0.5),
    ("k_scale", 0.0),
    ("k_scale", [1.0, 1.0, 1.0]),
    ("v_scale", -1.0),
    ("v_scale", float("inf")),
    ("page_table", torch.zeros(2, 1)),
    ("compute", "int4"),
    ("compute", 32),
    ("threads", 0),
    ("threads", -2),
    ("out_dtype", torch.int8),
    ("out_dtype", torch.float16),
]


@pytest.mark.parametrize(("name", "value"), MISTAKES, ids=[name for name, _ in MISTAKES])
def test_a_mistake_is_named_and_out_is_untouched(name, value):
    out = torch.full_like(Q, 7)
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        eaves.attention(**{"q": Q, "k": K, "v": V, name: value}, out=out)
    assert out.eq(7).all()


@pytest.mark.parametrize("name", ["attn_mask", "cu_seqlens_q"])
def test_an_unknown_option_is_named_even_if_it_is_none(name):
    with pytest.raises(TypeError, match=name):
        eaves.attention(Q, K, V, **{name: None})


@pytest.mark.parametrize("work", [0, 1 << 30], ids=["with the GIL", "without it"])
def test_a_panic_is_an_ordinary_exception(work):
    with pytest.raises(RuntimeError, match="internal error in eaves: a broken invariant"):
        eaves._native.rehearse_panic("a broken invariant", work)
    assert eaves.attention(Q, K, V).isfinite().all()


def test_a_negative_window_says_so():
    with pytest.raises(ValueError, match=r"window.*negative.*None.*-1"):
        eaves.attention(Q, K, V, window=(-1, 0))


def test_out_must_have_the_shape_of_the_result():
    with pytest.raises(ValueError, match=r"\bout\b"):
        eaves.attention(Q, K, V, out=torch.zeros(2, 4, 9, 15))


@pytest.mark.parametrize(
    ("message", "ends", "options"),
    [
        ("cu_seqlens_q", [0, 5, 3, 9], {}),
        ("cu_seqlens_q", [0, 3, 5, 10], {}),
        ("cu_seqlens", [0, 9], {}),
        ("cu_seqlens_q", None, {}),
        ("kv_lens", [0, 3, 5, 9], {"kv_lens": 1}),
        ("casual is not an option", [0, 3, 5, 9], {"casual": True}),
    ],
)
def test_varlen_mistakes(message, ends, options):
    packed = torch.zeros(9, 2, 4)
    with pytest.raises((ValueError, TypeError), match=message):
        eaves.attention_varlen(packed, packed, packed, ends, [0, 3, 5, 9], **options)


@pytest.mark.parametrize(
    ("outs", "lses"), [([], []), ([Q, Q], [Q[..., 0]]), ([Q, K], [Q[..., 0], K[..., 0]]), (None, None)]
)
def test_merge_mistakes(outs, lses):
    with pytest.raises((ValueError, TypeError), match=r"outs|lses"):
        eaves.merge(outs, lses)
