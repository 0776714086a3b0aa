"""`attn_implementation="eaves"` against eager attention, on tiny random models."""

import runpy

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForSeq2SeqLM, EncoderDecoderCache

import eaves.transformers
from eaves.transformers import Cache
from eaves.transformers._attention import function as attention_function
from tiny_models import (
    VOCABULARY,
    assert_same,
    batch,
    compiled,
    eager_and_eaves,
    enable_checkpointing,
    generated_logits,
    needs_recent_transformers,
    skip_unless_served,
    skip_without_special_layers,
    tiny_config,
    tiny_t5gemma,
)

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
    config = tiny_config(request.param, **DECODERS[request.param])
    skip_unless_served(config)
    return eager_and_eaves(config)


@pytest.fixture
def calls(monkeypatch):
    """The key and the options of each call of the kernel."""
    seen = []

    def spy_on(function):
        def spy(q, k, *arguments, **options):
            seen.append((k, options))
            return function(q, k, *arguments, **options)

        monkeypatch.setattr(attention_function, function.__name__, spy)

    spy_on(attention_function.attention)
    spy_on(attention_function.attend_packed)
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
    if ours.config.model_type == "lfm2":
        skip_without_special_layers()
    assert_same(generated_logits(ours, inputs, cache=Cache(ours.config)), want)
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
    skip_unless_served(tiny_config(model_type))
    eager, ours = eager_and_eaves(tiny_config(model_type), AutoModelForSeq2SeqLM)
    for inputs in (batch(), batch("right")):
        want = generated_logits(eager, inputs, num_beams=2)
        assert_same(generated_logits(ours, inputs, num_beams=2), want)
        cache = EncoderDecoderCache(Cache(), Cache())
        assert_same(generated_logits(ours, inputs, num_beams=2, cache=cache), want)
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
        logits = generated_logits(ours, inputs, cache=Cache())
    assert_same(logits, generated_logits(eager, inputs))


def test_padding_and_window_arrive_as_structure_and_keys_unrepeated(calls):
    _, ours = eager_and_eaves(tiny_config("mistral"))
    ours(**batch("left"))
    key, options = calls[0]
    assert key.shape[1] == 2
    assert (options["causal"], options["window"], options["mask"].shape) == (True, (3, None), (2, 1, 1, 11))
    assert "bias" not in options


@pytest.mark.parametrize("length", [4, 5, 6])
def test_an_encoder_about_as_long_as_its_window(length):
    eager, ours = eager_and_eaves(tiny_t5gemma(), AutoModel)
    assert_same_at_real_tokens(eager.encoder, ours.encoder, batch(length=length))


@torch.no_grad()
def test_a_decoder_that_names_a_window_and_sees_past_it():
    settings = {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 8, "global_head_dim": 8}
    text = tiny_config("diffusion_gemma_text", top_k_experts=2, **settings)
    config = tiny_config("diffusion_gemma", text_config=text, vision_config=tiny_config("gemma4_vision"))
    eager, ours = eager_and_eaves(config, AutoModel)
    inputs = {"input_ids": batch(length=9)["input_ids"], "decoder_input_ids": batch(length=6)["input_ids"]}
    assert_same(ours(**inputs)[0], eager(**inputs)[0])


def test_sparse_attention_by_indices():
    config = tiny_config("deepseek_v32", num_key_value_heads=4, index_topk=4, index_head_dim=16)
    assert_same_at_real_tokens(*eager_and_eaves(config), batch("left"))


@torch.no_grad()
def test_a_model_that_takes_every_mask_for_bool():
    """Its eager attention gives NaN, so "sdpa" is the reference."""
    _, model = eager_and_eaves(
        tiny_config("nemotron_asr_streaming_encoder", num_key_value_heads=4), AutoModel
    )
    features = torch.randn(2, 64, model.config.num_mel_bins)
    ours = model(features)[0]
    model.set_attn_implementation("sdpa")
    assert_same(ours, model(features)[0])


@needs_recent_transformers
@torch.no_grad()
def test_a_model_that_lets_pad_tokens_into_its_state_is_as_under_sdpa():
    config = tiny_config("recurrent_gemma", num_hidden_layers=4, lru_width=32, attention_window_size=4)
    stock, ours = eager_and_eaves(config)
    stock.set_attn_implementation("sdpa")
    assert_same(ours(**batch("left"))[0], stock(**batch("left"))[0])


@torch.no_grad()
@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("kept", [0, 1, 3])
def test_layers_that_share_keys_get_the_last_rows_of_the_mask_as_structure(kept, padding, calls):
    shared = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 8}
    config = tiny_config("gemma4_text", layer_types=["sliding_attention", "full_attention"] * 2, **shared)
    eager, ours = eager_and_eaves(config)
    inputs = batch(padding) | {"logits_to_keep": kept}
    assert_same(ours(**inputs)[0][:, -8:], eager(**inputs)[0][:, -8:])
    assert len(calls) == 4
    for _, options in calls:
        assert "bias" not in options and ("mask" not in options or options["mask"].shape == (2, 1, 1, 11))
    positions = torch.cat([torch.arange(9), torch.arange(2)])[None]
    alone = torch.cat([eager(ids)[0] for ids in inputs["input_ids"].split(9, 1)], 1)
    assert_same(ours(inputs["input_ids"], position_ids=positions, logits_to_keep=kept)[0], alone[:, -kept:])
    assert not any({"mask", "bias"} & options.keys() for _, options in calls[4:])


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
    model = eager_and_eaves(tiny_config("gpt2", attn_pdrop=0.5, resid_pdrop=0.0, embd_pdrop=0.0))[1].train()

    def seeded(seed):
        torch.manual_seed(seed)
        return gradients(model, batch("right") | {"use_cache": False})

    first, other = seeded(0), seeded(1)
    assert not any(torch.allclose(first[name], other[name]) for name in first)
    enable_checkpointing(model, reentrant)
    assert_same(seeded(0), first)


def test_autocast():
    eager, ours = eager_and_eaves(tiny_config("llama", initializer_range=0.05))
    with torch.autocast("cpu", torch.bfloat16):
        logits = generated_logits(ours, batch("left"), tokens=1, cache=Cache())
    torch.testing.assert_close(logits, generated_logits(eager, batch("left"), tokens=1), rtol=0, atol=0.02)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_compiled_as_one_graph(model_type):
    eager, ours = eager_and_eaves(tiny_config(model_type, **DECODERS[model_type]))
    assert_same_at_real_tokens(eager, compiled(ours), batch("left"))


def test_compiled_generation_with_a_static_cache():
    eager, ours = eager_and_eaves(tiny_config("llama"))
    ours.forward = compiled(ours.forward)
    logits = generated_logits(ours, batch("left"), tokens=12, cache_implementation="static")
    assert_same(logits, generated_logits(eager, batch("left"), tokens=12))


def test_attention_weights_are_refused():
    _, ours = eager_and_eaves(tiny_config("llama"))
    with pytest.raises(ValueError, match="output_attentions"):
        ours(**batch(), output_attentions=True)


def test_whisper_returns_to_eaves_after_word_timestamps(calls):
    config = tiny_config("whisper", max_source_positions=16, begin_suppress_tokens=None)
    _, model = eager_and_eaves(config, transformers.AutoModelForSpeechSeq2Seq)
    model.generation_config.alignment_heads = [[1, 0]]
    features = torch.randn(1, config.num_mel_bins, 32)
    assert "token_timestamps" in model.generate(features, max_new_tokens=3, return_token_timestamps=True)
    assert not calls and model.config._attn_implementation == "eaves"
    with pytest.raises(RuntimeError, match="channels"):
        model.generate(features[:, 1:], max_new_tokens=3, return_token_timestamps=True)
    model.generate(features, max_new_tokens=3)
    assert calls


@pytest.mark.parametrize("version", ["4.57.6", "5.0.0", "5.3.0"])
def test_an_older_transformers_is_refused_by_name(version, monkeypatch):
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.raises(ImportError, match=f"needs transformers 5.4.0 or later, but {version} is"):
        runpy.run_path(eaves.transformers._versions.__file__)
