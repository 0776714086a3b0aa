"""The released names. Programs rely on each, so this list may only grow."""

import dataclasses
import inspect

import pytest

import eaves

MODULES = {
    "": "KVCache Plan Quantized Step attention attention_varlen backends causal_conv1d compute_types "
    "explain gated_delta_rule kernels merge quantize scaled_dot_product_attention",
    "distributed": "attention",
    "flash_attn": "flash_attn_func flash_attn_kvpacked_func flash_attn_qkvpacked_func flash_attn_varlen_func "
    "flash_attn_varlen_kvpacked_func flash_attn_varlen_qkvpacked_func flash_attn_with_kvcache install",
    "onnxruntime": "InferenceSession Patch patch",
    "torch": "Patch Route flex_attention patch varlen_attn",
    "transformers": "Cache register report unregister",
}
PARAMETERS = {
    eaves.scaled_dot_product_attention: "query key value attn_mask dropout_p is_causal * scale enable_gqa",
    eaves.attention: "q k v * mask bias causal window kv_lens q_offset scale softcap alibi_slopes "
    "sinks dropout_p seed k_scale v_scale page_table compute flush_denormals threads "
    "return_lse out out_dtype",
    eaves.attention_varlen: "q k v cu_seqlens_q cu_seqlens_k options",
    eaves.gated_delta_rule: "q k v g beta * scale state normalize_qk cu_seqlens threads",
    eaves.causal_conv1d: "x weight bias * state activation cu_seqlens threads",
    eaves.merge: "outs lses * sinks",
    eaves.explain: "q k v options",
    eaves.KVCache: "batch kv_heads head_dim * dtype value_dim k_scale v_scale rotate_k rotate_v center_k",
    eaves.KVCache.append: "self k v counts",
    eaves.KVCache.attend: "self q options",
    eaves.KVCache.crop: "self lengths",
    eaves.KVCache.keep_last: "self tokens",
    eaves.KVCache.reorder: "self indices",
    eaves.KVCache.read: "self dtype",
    eaves.KVCache.save: "self path",
    eaves.KVCache.load: "path",
    eaves.quantize: "x format",
    eaves.Quantized: "data format",
}


def public(names):
    return sorted(name for name in names if not name.startswith("_"))


@pytest.mark.parametrize(("submodule", "names"), MODULES.items(), ids=lambda names: names[:12])
def test_modules(submodule, names):
    module = getattr(eaves, submodule) if submodule else eaves
    assert module.__all__ == names.split()
    assert all(callable(getattr(module, name)) for name in module.__all__)


def test_the_package_lists_nothing_else():
    assert public(dir(eaves)) == eaves.__all__


@pytest.mark.parametrize(("function", "names"), PARAMETERS.items(), ids=[f.__name__ for f in PARAMETERS])
def test_parameters(function, names):
    before, _, after = names.partition("*")
    expected = [(name, False) for name in before.split()] + [(name, True) for name in after.split()]
    assert [
        (p.name, p.kind == p.KEYWORD_ONLY) for p in inspect.signature(function).parameters.values()
    ] == expected


def test_members():
    def fields(kind):
        return " ".join(public(field.name for field in dataclasses.fields(kind)))

    members = "append attend crop keep_last lengths load nbytes read reorder save"
    assert " ".join(public(dir(eaves.KVCache))) == members
    assert " ".join(public(dir(eaves.Quantized))) == "data dequantize format nbytes ndim shape"
    assert fields(eaves.Step) == "name operands result"
    assert fields(eaves.Plan) == (
        "backend compute flush_denormals kernel kernel_name scratch_bytes skipped steps tasks threads "
        "tile_keys tile_queries"
    )
