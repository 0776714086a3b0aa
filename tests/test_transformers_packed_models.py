"""How the documents of a pass are found, and that every kind of model keeps them apart or refuses."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import pad
from transformers import AutoModel, AutoModelForSeq2SeqLM, DynamicCache

import eaves.transformers
import packed_families
import tiny_families
from packed_inputs import LENGTHS, alone, documents, packed, with_gradients
from tiny_models import (
    assert_same,
    batch,
    compiled,
    eager_and_eaves,
    enable_checkpointing,
    needs_recent_transformers,
    tiny_config,
    using,
)

_SETTINGS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gpt_bigcode": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
}


def models_of(model_type):
    return eager_and_eaves(tiny_config(model_type, **_SETTINGS.get(model_type, {})))


@pytest.fixture(scope="module")
def llamas():
    return models_of("llama")


@needs_recent_transformers
@pytest.mark.parametrize(
    "family",
    [
        "gpt_bigcode",
        "qwen3_5_text",
        "lfm2",
        "mamba",
        "rwkv",
        "mpt",
        "deepseek_v32",
        "cpmant",
        "roberta",
        "llava",
    ],
)
def test_a_sample_of_the_families(family):
    """tools/test-packing tries all."""
    eaves.transformers.register()
    models = tiny_families.build(family)
    found = {case: packed_families.outcome(case, *models) for case in packed_families.CASES}
    assert found.pop("step").startswith(("right", "none", "refused: eaves cannot go on from a cache"))
    assert set(found.values()) == {"right"}


@pytest.mark.parametrize(
    ("positions", "lengths"),
    [
        ([0, 0, 1, 2, 3, 4], [1, 5]),
        ([0, 1, 2, 0, 0, 0], [3, 1, 1, 1]),
        ([2, 3, 4, 2, 3, 4], [3, 3]),
        ([7, 8, 0, 1, 0, 1], [2, 2, 2]),
        ([0, 0, 1, 1, 0, 0], [4, 2]),
        ([0, 2, 5, 0, 3, 4], [3, 3]),
        ([0, 0, 1, 1, 2, 2], [6]),
        ([0, 0, 0, 0, 0, 0], [6]),
        ([0, 2, 4, 6, 8, 9], [6]),
        ([0, 1, 2, 3, 2, 3], [6]),
        ([3, 1, 4, 0, 5, 2], [6]),
        ([3, 1, 4, 2, 5, 0], [6]),
        ([5, 4, 3, 2, 1, 0], [6]),
        ([0, 0, 0, 1, 1, 1], [6]),
        # With pads that no mask hides.
        ([0, 1, 2, 0, 1, -1], [3, 2, 1]),
        ([-1, 0, 1, 2, 0, 1], [4, 2]),
        ([2, 3, 2, 3, 1, 1], [2, 2, 1, 1]),
        ([0, 0, 1, 2, 1, 1], [1, 5]),
        ([4, 5, 0, 1, 2, 1], [2, 3, 1]),
    ],
)
@torch.no_grad()
def test_only_positions_that_start_again_mark_documents(llamas, positions, lengths):
    eager, ours = llamas
    ids, positions = batch(length=6)["input_ids"][:1], torch.tensor([positions])
    parts = zip(ids.split(lengths, 1), positions.split(lengths, 1), strict=True)
    want = torch.cat([eager(own, position_ids=at)[0] for own, at in parts], 1)
    assert_same(ours(ids, position_ids=positions)[0], want)
    assert_same(ours(ids, position_ids=positions, attention_mask=torch.ones_like(ids))[0], want)


@pytest.mark.parametrize(
    "model_type", ["llama", "llama4_text", pytest.param("lfm2", marks=needs_recent_transformers)]
)
@pytest.mark.parametrize("filler", [0, 1])
@torch.no_grad()
def test_the_positions_of_pad_tokens_mark_nothing(model_type, filler):
    eager, ours = models_of(model_type)
    inputs = {name: pad(x, (2, 2), value=filler) for name, x in packed("positions").items()}
    real = pad(torch.ones(1, sum(LENGTHS), dtype=torch.bool), (2, 2))
    assert_same(ours(**inputs, attention_mask=real)[0][real], alone(eager)[0])


@pytest.mark.parametrize("model_type", ["llama", pytest.param("lfm2", marks=needs_recent_transformers)])
@torch.no_grad()
def test_a_callers_own_mask_says_who_sees_whom(model_type):
    (eager, ours), numbers = models_of(model_type), packed("seq_idx")["seq_idx"][0]
    causal = torch.ones(len(numbers), len(numbers), dtype=torch.bool).tril()
    apart = causal & (numbers[:, None] == numbers)

    def logits(model, shown, marks="positions"):
        return model(**packed(marks), attention_mask=torch.where(shown, 0, torch.finfo().min)[None, None])[0]

    joined_at_last = torch.cat([apart[:-1], causal[-1:]])
    assert_same(logits(ours, joined_at_last), logits(eager, joined_at_last))
    assert_same(logits(ours, apart), alone(eager))
    assert_same(logits(ours, causal, "everything"), alone(eager))


@torch.no_grad()
def test_positions_with_several_axes():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    eager, ours = eager_and_eaves(tiny_config("qwen2_vl_text", rope_parameters=rope), AutoModel)
    image_then_text = torch.tensor([[0, 0, 0, 0, 2, 3], [0, 0, 1, 1, 2, 3], [0, 1, 0, 1, 2, 3]])[:, None]
    ids = batch(length=6)["input_ids"]
    want = eager(ids, position_ids=image_then_text.expand(3, 2, 6))[0]
    assert_same(ours(ids[:1], position_ids=image_then_text)[0], want[:1])
    assert_same(ours(ids.view(1, 12), position_ids=image_then_text.repeat(1, 1, 2))[0], want.view(1, 12, -1))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama4_text", {"floor_scale": 4, "attn_scale": 1.0, "no_rope_layers": [1, 0]}),
        ("llama", {"max_position_embeddings": 6, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    ],
)
@torch.no_grad()
def test_arithmetic_that_follows_the_length_of_the_row(model_type, settings):
    eager, ours = eager_and_eaves(tiny_config(model_type, **settings))
    assert_same(ours(**packed("positions"))[0], alone(eager))


@torch.no_grad()
def test_a_layer_that_a_user_adds_may_mix_tokens():
    class Summing(torch.nn.Module):
        def forward(self, states):
            return states.cumsum(1)

    eager, ours = models_of("llama")
    eager.model.layers[0].mlp = ours.model.layers[0].mlp = Summing()
    assert_same(ours(**packed("positions"))[0], alone(eager))


@pytest.mark.parametrize("model_type", ["gpt_bigcode", "lfm2"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_knows_the_documents(model_type, reentrant):
    eager, ours = models_of(model_type)
    enable_checkpointing(ours.train(), reentrant)
    out = ours(**packed("positions"), attention_mask=torch.ones(1, sum(LENGTHS)))[0]
    ours(**batch())
    assert_same(with_gradients(ours, out), with_gradients(eager, alone(eager)))


@torch.no_grad()
def test_the_results_of_separate_documents_are_joined():
    config = tiny_config("jamba", attn_layer_period=2, attn_layer_offset=1)
    eager, ours = eager_and_eaves(config)
    asked = {"output_hidden_states": True, "output_router_logits": True, "use_cache": False}
    each = [eager(ids[None], **asked) for ids in documents()]
    inputs = {name: x.repeat(2, 1) for name, x in packed("positions").items()}
    got = ours(**inputs, **asked, labels=inputs["input_ids"])
    assert_same(got.hidden_states[1], torch.cat([x.hidden_states[1] for x in each], 1).repeat(2, 1, 1))
    assert_same(got.router_logits[0], torch.cat([x.router_logits[0] for x in each] * 2))
    assert_same(ours.model(**inputs, return_dict=False)[0], got.hidden_states[-1])
    with pytest.raises(ValueError, match=r"one packed document at a time.*conv1d.*which part of `extra`"):
        ours(**inputs, extra=torch.ones(3))


def test_an_encoder_decoder_refuses():
    _, ours = eager_and_eaves(tiny_config("bart"), AutoModelForSeq2SeqLM)
    with pytest.raises(ValueError, match="attends to all documents of its encoder"):
        ours(**packed("lengths"), decoder_input_ids=torch.ones(1, 3, dtype=torch.long))


def test_threads_and_exceptions_leave_other_passes_alone():
    eager, ours = models_of("gpt_bigcode")
    plain, barrier = {"input_ids": packed("positions")["input_ids"]}, threading.Barrier(2, timeout=60)
    meeting = ours.transformer.wte.register_forward_hook(lambda _, __, out: (barrier.wait(), out)[1])
    with meeting, ThreadPoolExecutor(2) as pool:
        got = list(pool.map(lambda inputs: ours(**inputs)[0], [packed("positions"), plain]))
    assert_same(got, [alone(eager), eager(**plain)[0]])
    with pytest.raises(IndexError):
        ours(plain["input_ids"] + 1000, position_ids=packed("positions")["position_ids"])
    assert_same(ours(**plain)[0], eager(**plain)[0])


@torch.no_grad()
def test_however_a_model_has_come_to_eaves(monkeypatch):
    eager, ours = models_of("gpt_bigcode")
    stored = pickle.dumps(ours)

    def by_configuration():
        model = copy.deepcopy(eager)
        model.config._attn_implementation = "eaves"
        return model

    for make in (lambda: pickle.loads(stored), lambda: copy.deepcopy(ours), by_configuration):
        for kind in (type(ours), type(ours.transformer)):
            monkeypatch.setattr(kind, "forward", kind.forward.__wrapped__)  # As in a new process.
        assert_same(make().forward(**packed("positions"))[0], alone(eager))


@torch.no_grad()
def test_compiled_chunks_count_from_the_start_of_each_document():
    eager, ours = eager_and_eaves(tiny_config("llama4_text", num_hidden_layers=1, moe_layers=[]))
    assert_same(compiled(ours, "eager")(**packed("positions"))[0], alone(eager))


@needs_recent_transformers
@torch.no_grad()
def test_a_compiled_model_that_needs_one_document_at_a_time_refuses_only_them():
    eager, ours = models_of("lfm2")
    ours, inputs = compiled(ours, "eager"), packed("positions") | {"use_cache": False}
    plain = inputs | {"position_ids": torch.arange(sum(LENGTHS))[None]}
    assert_same(ours(**plain)[0], eager(**plain)[0])
    with pytest.raises(
        RuntimeError, match=r"compiled Lfm2Model, because layers.0.conv.conv \(Conv1d\) mixes"
    ):
        ours(**inputs)


@pytest.mark.parametrize("cached", [4, 5, 6, 9])
@torch.no_grad()
def test_a_pass_that_begins_within_an_image_is_one_document(cached):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    models = eager_and_eaves(tiny_config("qwen2_vl_text", rope_parameters=rope), AutoModel)
    image = [[3, 3 + row, 3 + column] for row in range(3) for column in range(4)]
    positions = torch.tensor([[0] * 3, [1] * 3, [2] * 3, *image, [7] * 3]).T[:, None]
    ids, results = torch.arange(3, 19)[None], []
    for model in models:
        cache = using(DynamicCache())
        model(ids[:, :cached], position_ids=positions[..., :cached], **cache)
        results.append(model(ids[:, cached:], position_ids=positions[..., cached:], **cache)[0])
    assert_same(*results)
