"""`attn_implementation="eaves"` against eager attention, on tiny random models."""

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForSeq2SeqLM, EncoderDecoderCache

from eaves.transformers import Cache, _attention
from tiny_models import VOCABULARY, assert_same, batch, eager_and_eaves, generated_logits, tiny_config

DECODERS = {
    "llama": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "opt": {},
    "qwen3": {},
    "gpt_bigcode": {},
    "mistral": {},  # window
    "gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1},  # softcap, alternating windows
    "gpt_oss": {},  # sinks
    "llama4_text": {},  # chunks
    "falcon": {"alibi": True},
    "deepseek_v3": {"num_key_value_heads": 4},  # narrower values than keys
    "diffllama": {},  # splits the cached values
    "jetmoe": {},  # repeats the cached keys
    "doge": {},  # computes a mask from the cached values
    "gemma3n_text": {  # layers read other layers' keys
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "inkling2_text": {"unpadded_vocab_size": VOCABULARY},  # a sink for each query, position bias
}
ENCODERS = ["bert", "distilbert", "roberta", "albert", "modernbert", "clip_text_model", "splinter"]
ENCODER_DECODERS = ["t5", "bart", "marian", "switch_transformers", "pegasus_x"]


@pytest.fixture(scope="module", params=DECODERS)
def decoders(request):
    return eager_and_eaves(tiny_config(request.param, **DECODERS[request.param]))


@pytest.fixture
def calls(monkeypatch):
    """The key and the options of each call of `eaves.attention`."""
    seen, attention = [], _attention.attention

    def spy(q, k, v, **options):
        seen.append((k, options))
        return attention(q, k, v, **options)

    monkeypatch.setattr(_attention, "attention", spy)
    return seen


@torch.no_grad()
def assert_same_at_real_tokens(eager, ours, inputs):
    real = inputs["attention_mask"].bool()
    assert_same(ours(**inputs)[0][real], eager(**inputs)[0][real])


@pytest.mark.parametrize("padding", [None, "left", "right"])
def test_decoder_forward(decoders, padding, calls):
    assert_same_at_real_tokens(*decoders, batch(padding))
    assert calls


@pytest.mark.parametrize("padding", [None, "left"])
def test_decoder_generation_with_each_cache(decoders, padding):
    eager, ours = decoders
    inputs = batch(padding)
    want = generated_logits(eager, inputs)
    assert_same(generated_logits(ours, inputs), want)
    assert_same(generated_logits(ours, inputs, past_key_values=Cache(ours.config)), want)
    if ours.config.model_type == "falcon":
        return  # Its ALiBi cannot be used with a static cache.
    static = {"cache_implementation": "static"}
    assert_same(generated_logits(ours, inputs, **static), generated_logits(eager, inputs, **static))


@pytest.mark.parametrize("model_type", ENCODERS)
def test_encoders(model_type, calls):
    models = eager_and_eaves(tiny_config(model_type), AutoModel)
    for padding in (None, "left", "right"):
        assert_same_at_real_tokens(*models, batch(padding))
    assert calls


@pytest.mark.parametrize("model_type", ENCODER_DECODERS)
def test_encoder_decoders(model_type, calls):
    eager, ours = eager_and_eaves(tiny_config(model_type), AutoModelForSeq2SeqLM)
    for inputs in (batch(), batch("right")):
        want = generated_logits(eager, inputs, num_beams=2)
        assert_same(generated_logits(ours, inputs, num_beams=2), want)
        cache = EncoderDecoderCache(Cache(), Cache())
        assert_same(generated_logits(ours, inputs, num_beams=2, past_key_values=cache), want)
    assert calls


def test_vision_encoder(calls):
    eager, ours = eager_and_eaves(tiny_config("vit", image_size=16, patch_size=4), AutoModel)
    pixels = torch.randn(2, 3, 16, 16)
    assert_same(ours(pixels)[0], eager(pixels)[0])
    assert calls


@pytest.mark.parametrize("model_type", ["bloom", "xglm"])
def test_a_model_with_its_own_attention_stays_right_and_says_so(model_type):
    eager, ours = eager_and_eaves(tiny_config(model_type))
    inputs = batch("left")
    with pytest.warns(UserWarning, match="has no effect"):
        logits = generated_logits(ours, inputs, past_key_values=Cache())
    assert_same(logits, generated_logits(eager, inputs))


def test_padding_and_window_arrive_as_structure_and_keys_unrepeated(calls):
    _, ours = eager_and_eaves(tiny_config("mistral"))
    ours(**batch("left"))
    key, options = calls[0]
    assert key.shape[1] == 2
    assert (options["causal"], options["window"], options["mask"].shape) == (True, (3, None), (2, 1, 1, 11))
    assert "bias" not in options


def test_packed_sequences():
    eager, ours = eager_and_eaves(tiny_config("llama"))
    inputs = {"input_ids": batch()["input_ids"], "use_cache": False}
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0, 1, 2, 3]])
    assert_same(ours(**inputs, position_ids=positions)[0], eager(**inputs, position_ids=positions)[0])


def test_a_callers_own_mask():
    eager, ours = eager_and_eaves(tiny_config("llama"))
    ids = batch()["input_ids"]
    shown = (torch.rand(2, 1, 11, 11) < 0.5) | torch.eye(11, dtype=torch.bool)
    additive = torch.where(shown, 0, torch.finfo().min)
    want = eager(ids, attention_mask=additive)[0]
    assert_same(ours(ids, attention_mask=additive)[0], want)
    assert_same(ours(ids, attention_mask=shown)[0], want)


def gradients(model, inputs):
    model.zero_grad()
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    model(**inputs, labels=labels).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss", "inkling2_text", "t5"])
def test_gradients(model_type):
    config = tiny_config(model_type, **DECODERS.get(model_type, {}))
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    eager, ours = eager_and_eaves(config, auto_class)
    assert_same(gradients(ours, batch("right")), gradients(eager, batch("right")))


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_follows_the_seed_through_checkpointing(reentrant):
    model = eager_and_eaves(tiny_config("gpt2", attn_pdrop=0.5, resid_pdrop=0, embd_pdrop=0))[1].train()

    def seeded(seed):
        torch.manual_seed(seed)
        return gradients(model, batch("right") | {"use_cache": False})

    first, other = seeded(0), seeded(1)
    assert not any(torch.allclose(first[name], other[name]) for name in first)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(seeded(0), first)


def test_autocast():
    eager, ours = eager_and_eaves(tiny_config("llama", initializer_range=0.05))
    with torch.autocast("cpu", torch.bfloat16):
        logits = generated_logits(ours, batch("left"), tokens=1, past_key_values=Cache())
    torch.testing.assert_close(logits, generated_logits(eager, batch("left"), tokens=1), rtol=0, atol=0.02)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_compiled_as_one_graph(model_type):
    torch.compiler.reset()
    eager, ours = eager_and_eaves(tiny_config(model_type, **DECODERS[model_type]))
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_same_at_real_tokens(eager, compiled, batch("left"))


def test_compiled_generation_with_a_static_cache():
    torch.compiler.reset()
    eager, ours = eager_and_eaves(tiny_config("llama"))
    ours.forward = torch.compile(ours.forward, backend="aot_eager", fullgraph=True)
    logits = generated_logits(ours, batch("left"), tokens=12, cache_implementation="static")
    assert_same(logits, generated_logits(eager, batch("left"), tokens=12))


def test_attention_weights_are_refused():
    _, ours = eager_and_eaves(tiny_config("llama"))
    with pytest.raises(ValueError, match="output_attentions"):
        ours(**batch(), output_attentions=True)
