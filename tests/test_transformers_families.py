"""Every family with linear or latent attention, against eager attention, on tiny random models."""

import copy
import importlib
import itertools
import pickle
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModel, DynamicCache

import eaves.transformers
from eaves import _native
from eaves.transformers import Cache, report
from eaves.transformers._layers import latent, linear
from tiny_models import (
    SPECIAL_LAYERS,
    assert_same,
    batch,
    compiled,
    eager_and_eaves,
    generated_logits,
    needs_recent_transformers,
    tiny_config,
)

pytestmark = needs_recent_transformers

_FULL, _INDEXED = ({"layer_types": ["linear_attention", f"{kind}_attention"]} for kind in ("full", "indexed"))
LINEAR = {
    **dict.fromkeys(["lara_mini", "olmo_hybrid", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"], _FULL),
    **dict.fromkeys(["qwen4_text", "qwen4_moe_text", "qwen4_exp_text"], _INDEXED),
}
BOTH = {"bailing_hybrid": _FULL, "kimi_linear": _FULL, "glm5_next_text": _INDEXED | {"qk_rope_head_dim": 0}}
_ONLY_LATENT = """axk1 axk2 deepseek_v2 deepseek_v3 deepseek_v32 dots3_note_text glm4_moe_lite glm_moe_dsa
hy_v4 hy_v4_vl_text longcat_flash minicpm3 mistral4 mistral_large4_text youtu"""
LATENT = {name: {} for name in _ONLY_LATENT.split()}
LATENT["mistral4"] = {"head_dim": 16}
LATENT["hy_v4_vl_text"] = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
}
FAMILIES = LINEAR | BOTH | LATENT


def models(name, auto_class=transformers.AutoModelForCausalLM):
    heads = {} if name in LINEAR else {"num_key_value_heads": 4}
    return eager_and_eaves(
        tiny_config(name, SPECIAL_LAYERS, **heads | copy.deepcopy(FAMILIES[name])), auto_class
    )


@pytest.fixture
def served(monkeypatch):
    """The names of the kernels that have run, in order."""
    names = []

    def spy_on(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: names.append(name) or function(*arguments))

    spy_on(_native, "gated_delta_rule")
    spy_on(_native, "causal_conv1d")
    spy_on(latent.Latent, "absorb")
    return names


@torch.no_grad()
def conversation(model, cache, cuts=(0, 20, 21, 23, 24, 25, 34), padding="left"):
    """The last states of the real tokens, over a prompt, single steps and follow-ups."""
    inputs, states = batch(padding, 34), []
    for first, end in itertools.pairwise(cuts):
        ids, mask = inputs["input_ids"][:, first:end], inputs["attention_mask"][:, :end]
        states.append(model(ids, attention_mask=mask, cache=cache, use_cache=True)[0][mask[:, first:] == 1])
    return torch.cat(states)


def test_no_family_is_left_out():
    folder = Path(transformers.__file__).parent / "models"
    marks = (*linear.RULES, "def expand_kv")
    found = {
        path.parent.name
        for path in folder.glob("*/modeling_*.py")
        if any(map(path.read_text().__contains__, marks))
    }
    assert found == {name.removesuffix("_text") for name in FAMILIES}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_padded_conversation(name, served):
    eager, ours = models(name, AutoModel)
    expected = conversation(eager, DynamicCache(config=eager.config))
    assert not served
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "an eaves cache")
        for cache in (Cache(ours.config), DynamicCache(config=ours.config)):
            assert_same(conversation(ours, cache), expected)
    steps = 2 * 6
    assert served.count("gated_delta_rule") == (0 if name in LATENT else steps)
    assert served.count("causal_conv1d") >= (0 if name in LATENT else steps)
    assert ("absorb" in served) == (name not in LINEAR)
    assert ("linear attention on eaves:" in report(ours)) == (name not in LATENT)
    assert ("latent attention on eaves:" in report(ours)) == (name not in LINEAR)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LINEAR | BOTH)
def test_the_gated_norm_in_blocks(name, dtype, monkeypatch):
    ours, sizes = models(name, AutoModel)[1].to(dtype), []
    whole, rsqrt = conversation(ours, Cache(ours.config), (0, 34)), torch.rsqrt
    monkeypatch.setattr(torch, "rsqrt", lambda x: sizes.append(x.numel()) or rsqrt(x))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(linear, "_NORM_BLOCK", 7 * 16)
    assert_same(conversation(ours, Cache(ours.config), (0, 34)), whole)
    assert min(sizes) <= 14


SOME = ["qwen3_5_text", "kimi_linear", "deepseek_v3"]


@pytest.mark.parametrize("name", SOME)
def test_beams(name):
    eager, ours = models(name)
    expected = generated_logits(eager, batch("left"), 6, num_beams=3)
    assert_same(generated_logits(ours, batch("left"), 6, num_beams=3, cache=Cache(ours.config)), expected)


@pytest.mark.parametrize("name", SOME)
def test_a_cache_is_saved_copied_and_pickled(name, tmp_path):
    eager, ours = models(name, AutoModel)
    expected, cache = conversation(eager, DynamicCache(config=eager.config)), Cache(ours.config)
    done = len(conversation(ours, cache, (0, 20, 21, 23)))
    cache.save(tmp_path / "cache")
    twins = (
        Cache.load(tmp_path / "cache", ours.config),
        copy.deepcopy(cache),
        pickle.loads(pickle.dumps(cache)),
    )
    for own in (*twins, cache):
        assert_same(conversation(ours, own, (23, 24, 25, 34)), expected[done:])


def test_a_file_with_linear_layers_is_checked(tmp_path):
    (_, ours), path = models("qwen3_5_text", AutoModel), tmp_path / "cache"
    cache = Cache(ours.bfloat16().config)
    cache.save(path)
    assert torch.equal(*(conversation(ours, own, (0, 20)) for own in (Cache.load(path), cache)))
    cache.save(path)
    assert torch.equal(*(conversation(ours, own, (20, 21, 25)) for own in (Cache.load(path), cache)))
    with pytest.raises(ValueError, match="layer 0 is linear, and the config's is full"):
        Cache.load(path, tiny_config("llama"))
    path.write_bytes(path.read_bytes().replace(b"layers.0.recurrent.0", b"layers.0.recurrent.7"))
    with pytest.raises(ValueError, match=r"damaged: it has no tensor 'layers\.0\.recurrent\.0'"):
        Cache.load(path)


@pytest.mark.parametrize("name", SOME)
def test_in_bf16_the_error_is_no_larger_than_eagers(name):
    eager, ours = models(name, AutoModel)
    exact = conversation(eager, DynamicCache(config=eager.config))
    errors = [
        (conversation(x.bfloat16(), Cache(x.config)) - exact).abs().median()
        for x in (ours, copy.deepcopy(eager))
    ]
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize("marks", [("cu_seq_lens_q", "cu_seq_lens_k"), ("seq_idx",), ()])
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("name", SOME[:2])
def test_packed_documents_stay_apart_in_one_pass(name, use_cache, marks, served):
    (eager, ours), documents = models(name), batch(length=20)["input_ids"][:1].split([7, 1, 12], 1)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    packed = collate([{"input_ids": ids[0].tolist()} for ids in documents])
    with torch.no_grad():
        logits = ours(
            **{key: packed[key] for key in ("input_ids", "position_ids", *marks)}, use_cache=use_cache
        ).logits
        assert_same(logits, torch.cat([eager(ids).logits for ids in documents], 1))
    assert served.count("gated_delta_rule") == 1


@torch.no_grad()
@pytest.mark.parametrize("name", SOME[:2])
def test_linear_layers_go_on_from_the_last_document_or_refuse(name):
    (eager, ours), ids = models(name), batch(length=14)["input_ids"][:1]

    def step_after(*lengths):
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        return ours(ids[:, 12:], cache=ours(ids[:, :12], position_ids=positions).cache).logits

    assert_same(step_after(5, 7), eager(ids[:, 5:]).logits[:, 7:])
    with pytest.raises(ValueError, match="shorter than the convolution"):
        step_after(11, 1)


@pytest.mark.parametrize("name", SOME)
def test_switching_back_and_forth(name, served):
    eager, ours = models(name)
    expected = generated_logits(eager, batch())
    for model, implementation in [(ours, "eager"), (eager, "eaves"), (eager, "eager"), (ours, "eaves")]:
        model.set_attn_implementation(implementation)
        served.clear()
        assert_same(generated_logits(copy.deepcopy(model), batch()), expected)
        assert bool(served) == (" on eaves" in report(model)) == (implementation == "eaves")


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", SOME)
def test_gradients_take_transformers_own_path(name, training, served):
    gradients = []
    for model in models(name):
        model.train(training)(**batch(), labels=batch()["input_ids"]).loss.backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    assert_same(*gradients)
    assert not served and ("in training" in report(model)) == training


@pytest.mark.parametrize("name", ["qwen3_5_text", "youtu"])
def test_compiled(name):
    eager, ours = models(name)
    with torch.no_grad():
        assert_same(compiled(ours, "eager")(**batch(), use_cache=False).logits, eager(**batch()).logits)


class Adapted(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "__class__", Adapted),
        lambda layer: layer.register_forward_hook(lambda _, __, out: out.flip(-1)),
        lambda layer: setattr(layer, "bias", torch.nn.Parameter(torch.ones(layer.out_features))),
    ],
)
def test_a_projection_that_is_not_plain_is_not_absorbed(change, served):
    both = models("deepseek_v3", AutoModel)
    for layer in (layer for model in both for layer in model.layers):
        change(layer.self_attn.kv_b_proj)
    assert_same(*(conversation(model, Cache(model.config)) for model in both))
    assert not served and "not a plain linear layer" in report(both[1])


def test_a_layer_that_expands_otherwise_is_not_absorbed():
    stock = importlib.import_module(
        "transformers.models.deepseek_v3.modeling_deepseek_v3"
    ).DeepseekV3Attention

    class Doubled(stock):
        def expand_kv(self, states, shared):
            return stock.expand_kv(self, 2 * states, shared)

    both = models("deepseek_v3", AutoModel)
    for model, name in zip(both, ("eager", "eaves"), strict=True):
        model.layers[0].self_attn.__class__ = Doubled
        model.set_attn_implementation(name)
    assert_same(*(conversation(model, Cache(model.config)) for model in both))
    assert "does not know" in report(both[1])


def test_our_cache_lends_the_latent_without_a_copy(monkeypatch):
    _, ours = models("deepseek_v3", AutoModel)
    cache, joined, join = Cache(ours.config), [], latent._side_by_side
    monkeypatch.setattr(latent, "_side_by_side", lambda *parts: joined.append(join(*parts)) or joined[-1])
    conversation(ours, cache, (0, 20, 21, 22))
    assert joined[-1].data_ptr() == joined[1].data_ptr() == cache.layers[1].keys.data_ptr()
    assert "latent attention reads in place" in cache.report()
    assert cache.nbytes == 2 * joined[-1].untyped_storage().nbytes()


def test_a_latent_in_a_narrower_type(served):
    eager, ours = models("deepseek_v3", AutoModel)
    got, expected = (
        conversation(ours, Cache(ours.config, dtype=torch.float16)),
        conversation(eager, Cache(eager.config)),
    )
    assert "absorb" in served and 0 < (got - expected).abs().max() < 2e-2


def test_the_report_of_a_plain_model():
    eaves.transformers.register()
    eager, ours = eager_and_eaves(tiny_config("llama"))
    assert report(ours) == "attention on eaves: model.layers.0.self_attn, model.layers.1.self_attn"
    assert report(eager).startswith('attention on "eager": ')
