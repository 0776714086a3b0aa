"""Packed documents under `"eaves"`, against eager attention on each document alone."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModel, AutoModelForImageTextToText

import reference
from eaves.transformers import Cache
from eaves.transformers._attention.function import attention_forward
from eaves.transformers._attention.mask import make_mask
from packed_inputs import LENGTHS, MARKS, alone, documents, packed, with_gradients
from tiny_models import (
    VOCABULARY,
    assert_same,
    compiled,
    eager_and_eaves,
    enable_checkpointing,
    needs_recent_transformers,
    tiny_config,
    using,
)


@pytest.fixture(scope="module")
def llamas():
    return eager_and_eaves(tiny_config("llama"))


@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("use_cache", [True, False])
def test_each_way_of_marking_documents(llamas, marks, use_cache):
    eager, ours = llamas
    out = ours(**packed(marks), use_cache=use_cache)[0]
    assert_same(with_gradients(ours, out), with_gradients(eager, alone(eager)))


@pytest.mark.parametrize("model_type", ["mistral", "gemma2", "gpt_oss", "gpt2", "llama4_text"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_windows_chunks_softcap_and_sinks_apply_within_a_document(model_type, use_cache):
    eager, ours = eager_and_eaves(tiny_config(model_type))
    out = ours(**packed("everything"), use_cache=use_cache)[0]
    assert_same(with_gradients(ours, out), with_gradients(eager, alone(eager)))


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
@pytest.mark.parametrize("marks", ["lengths", "positions"])
def test_encoders(model_type, marks):
    eager, ours = eager_and_eaves(tiny_config(model_type), AutoModel)
    assert_same(ours(**packed(marks), attention_mask=torch.ones(1, sum(LENGTHS)))[0], alone(eager))


@torch.no_grad()
def test_a_paged_cache_keeps_its_pages(llamas):
    eager, ours = llamas
    cache = Cache()
    assert_same(ours(**packed("everything"), **using(cache))[0], alone(eager))
    assert cache.report() == "layers 0, 1: pages"


@pytest.mark.parametrize("use_cache", [True, False])
def test_each_row_has_its_own_documents(llamas, use_cache):
    eager, ours = llamas
    ids = torch.cat(documents()).repeat(2, 1)
    positions = torch.cat([packed("positions")["position_ids"], torch.arange(sum(LENGTHS))[None]])
    want = torch.cat([alone(eager), eager(ids[1:])[0]])
    assert_same(ours(ids, position_ids=positions, use_cache=use_cache)[0], want)


def test_lengths_beside_padding(llamas):
    eager, ours = llamas
    real = torch.arange(sum(LENGTHS))[None] < sum(LENGTHS) - 2
    assert_same(ours(**packed("everything"), attention_mask=real)[0][real], alone(eager)[real])


@pytest.mark.parametrize("marks", ["lengths", "positions"])
def test_compiled(llamas, marks):
    eager, ours = llamas
    assert_same(compiled(ours, "eager")(**packed(marks))[0], alone(eager))


def test_an_exported_model_takes_any_length(llamas):
    eager, ours = llamas
    inputs = packed("positions", [4, 4]) | {"use_cache": False}
    length = {1: torch.export.Dim("length", max=64)}
    shapes = {"input_ids": length, "position_ids": length, "use_cache": None}
    program = torch.export.export(ours, (), inputs, dynamic_shapes=shapes, strict=False).module()
    assert_same(program(**packed("positions"), use_cache=False)[0], alone(eager))


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_repeats_under_checkpointing(reentrant):
    model = eager_and_eaves(tiny_config("gpt2", attn_pdrop=0.5))[1].train()

    def seeded():
        torch.manual_seed(0)
        return with_gradients(model, model(**packed("everything"), use_cache=False)[0])

    want = seeded()
    enable_checkpointing(model, reentrant)
    assert_same(seeded(), want)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if type(leaf) is torch.Tensor]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("use_cache", [True, False])
def test_no_tensor_is_quadratic(marks, use_cache):
    _, model = eager_and_eaves(tiny_config("gemma2"))
    with LargestTensor() as largest:
        model(**packed(marks, [600, 400]), use_cache=use_cache)[0].sum().backward()
    assert largest.elements == 1000 * VOCABULARY


@needs_recent_transformers
@pytest.mark.parametrize("use_cache", [True, False])
def test_nor_is_one_if_a_multimodal_model_makes_the_masks(use_cache):
    vision = tiny_config("siglip_vision_model", image_size=8, patch_size=4)
    config = tiny_config("gemma3", text_config=tiny_config("gemma3_text"), vision_config=vision)
    eager, ours = eager_and_eaves(config, AutoModelForImageTextToText)
    assert_same(ours(**packed("positions"), use_cache=use_cache)[0], alone(eager))
    with LargestTensor() as largest:
        ours(**packed("positions", [600, 400]), use_cache=use_cache)
    assert largest.elements == 1000 * VOCABULARY


def test_an_image_encoder_ignores_the_lengths_of_the_text():
    """Even where it happens to have as many tokens: here five."""
    vision = tiny_config("clip_vision_model", image_size=8, patch_size=4)
    config = tiny_config("llava", text_config=tiny_config("llama"), vision_config=vision, image_token_index=2)
    eager, ours = eager_and_eaves(config, AutoModelForImageTextToText)
    ids, pixels, lengths = torch.tensor([[2, 2, 2, 2, 7]]), torch.randn(1, 3, 8, 8), torch.tensor([0, 4, 5])
    want = torch.cat([eager(ids[:, :4], pixel_values=pixels)[0], eager(ids[:, 4:])[0]], 1)
    assert_same(ours(ids, pixel_values=pixels, cu_seq_lens_q=lengths, cu_seq_lens_k=lengths)[0], want)


@pytest.mark.parametrize(("causal", "masked"), [(False, False), (True, False), (True, True)])
def test_queries_and_keys_may_be_cut_differently(causal, masked):
    torch.manual_seed(0)
    q, (k, v), sinks = torch.randn(1, 4, 5, 8), torch.randn(2, 1, 2, 12, 8), torch.randn(1, 4, 5, 1)
    cu_q, cu_k = [0, 2, 2, 5], [0, 6, 8, 12]
    mask = make_mask(1, 5, 12, q_offset=7) if masked else None
    lengths = {"cu_seq_lens_q": cu_q, "cu_seq_lens_k": cu_k}
    out, _ = attention_forward(torch.nn.Module(), q, k, v, mask, is_causal=causal, sinks=sinks, **lengths)
    for (a, b), (c, d) in zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True):
        want, lse = reference.attention(q[:, :, a:b], k[:, :, c:d], v[:, :, c:d], causal=causal)
        want = want * torch.sigmoid(lse[..., None] - sinks[:, :, a:b])
        assert_same(out[:, a:b], want.float().transpose(1, 2))


@pytest.mark.parametrize("lengths", [[0, 5, 12], [0, 5, 14], [5, 6, 13], [0, 6, 5, 13], [[0, 5, 13]], [13]])
def test_lengths_that_do_not_fit_are_an_error(llamas, lengths):
    inputs = packed("lengths") | dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor(lengths))
    with pytest.raises(ValueError, match="cu_seq_lens_q and cu_seq_lens_k must"):
        llamas[1](**inputs)


def test_an_encoder_refuses_lengths_that_do_not_fit():
    _, ours = eager_and_eaves(tiny_config("bert"), AutoModel)
    inputs = packed("lengths") | dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 5, 12]))
    with pytest.raises(ValueError, match="cu_seq_lens_q and cu_seq_lens_k must"):
        ours(**inputs)


@pytest.mark.parametrize("marks", [{"cu_seq_lens_q": (0, 1, 4)}, {"seq_idx": torch.tensor([[0, 1, 1, 1]])}])
def test_a_layer_refuses_marks_if_it_has_keys_beyond_them(marks):
    q, k = torch.randn(1, 2, 4, 8), torch.randn(1, 2, 6, 8)
    with pytest.raises(ValueError, match=r"(cu_seq_lens_k|seq_idx) must"):
        attention_forward(torch.nn.Module(), q, k, k, make_mask(1, 4, 6, 2), is_causal=True, **marks)


def test_documents_over_cached_keys_are_refused_beside_a_dense_mask():
    q, k = torch.randn(1, 2, 4, 8), torch.randn(1, 2, 6, 8)
    lengths = {"cu_seq_lens_q": [0, 2, 4], "cu_seq_lens_k": [0, 3, 6]}
    with pytest.raises(ValueError, match="cached keys"):
        attention_forward(torch.nn.Module(), q, k, k, make_mask(1, 4, 6, 2) + 0, is_causal=True, **lengths)
