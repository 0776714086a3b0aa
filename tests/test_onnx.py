"""The Attention cases that ship in the onnx package, expressed with `attention`'s options."""

import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import eaves


@pytest.fixture(scope="module")
def cases():
    # Collecting builds the cases of every operator, and some of those overflow on purpose.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases("Attention")
    return [case for case in found if "_expanded" not in case.name]


def evaluate(attributes, Q, K, V, attn_mask=None, past_key=None, past_value=None, nonpad_kv_seqlen=None):
    def split(x, heads):
        return x if x.ndim == 4 else x.reshape(*x.shape[:2], attributes[heads], -1).swapaxes(1, 2)

    q, k, v = split(Q, "q_num_heads"), split(K, "kv_num_heads"), split(V, "kv_num_heads")
    offset = None if nonpad_kv_seqlen is not None else 0
    if past_key is not None:
        k, v, offset = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2), past_key.shape[2]

    masks = {}
    if attn_mask is not None:
        name, hidden = ("mask", False) if attn_mask.dtype == bool else ("bias", -np.inf)
        padding = np.full((*attn_mask.shape[:-1], k.shape[2] - attn_mask.shape[-1]), hidden, attn_mask.dtype)
        masks[name] = np.concatenate([attn_mask, padding], -1)

    sides = [attributes.get(f"{side}_window_size", -1) for side in ("left", "right")]
    out = eaves.attention(
        q,
        k,
        v,
        causal=bool(attributes.get("is_causal")),
        window=[None if side < 0 else side for side in sides],
        kv_lens=nonpad_kv_seqlen,
        q_offset=offset,
        scale=attributes.get("scale"),
        softcap=attributes.get("softcap") or None,
        **masks,
    )
    return out if Q.ndim == 4 else out.swapaxes(1, 2).reshape(*Q.shape[:2], -1)


def test_the_main_output_of_every_case(cases):
    assert len(cases) >= 93
    for case in cases:
        (node,) = case.model.graph.node
        attributes = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
        for inputs, (expected, *_) in case.data_sets:
            out = evaluate(attributes, **dict(zip(filter(None, node.input), inputs, strict=True)))
            assert out.dtype == expected.dtype, case.name
            # onnx computes its 16-bit answers in 16 bits, so they are themselves two roundings off.
            rtol = max(case.rtol, 2 * float(ml_dtypes.finfo(out.dtype).eps))
            np.testing.assert_allclose(
                out.astype(np.float64), expected.astype(np.float64), rtol, case.atol, err_msg=case.name
            )
