"""Real weights, downloaded by name: eaves against stock attention."""

import pytest
import torch
import transformers
from transformers import AutoTokenizer, EncoderDecoderCache

import eaves
import eaves.torch
import eaves.transformers
import reference
from eaves.transformers import Cache
from eaves.transformers._attention import function as attention_function
from support import multiplies_floats_in
from tiny_models import assert_same, using

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = [
    "Rain runs off the roof and drips from the eaves.",
    "Swallows build their nests of mud under the edge of a roof, where the wall stays dry all summer.",
]
GREEDY = {"do_sample": False, "max_new_tokens": 12}


def load(auto_class, name, **options):
    eaves.transformers.register()
    return auto_class.from_pretrained(name, dtype=torch.float32, **options)


def stock_and_eaves(model, run):
    results = []
    for name in ("sdpa", "eaves"):
        model.set_attn_implementation(name)
        assert model.config._attn_implementation == name
        with torch.no_grad():
            results.append(run())
    return results


@pytest.fixture(scope="module")
def smollm():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    return load(transformers.AutoModelForCausalLM, SMOLLM), tokenizer


def test_smollm_gives_the_same_greedy_tokens(smollm):
    model, tokenizer = smollm
    chats = [[{"role": "user", "content": f"Say this in other words: {text}"}] for text in SENTENCES]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    stock, ours = stock_and_eaves(model, lambda: model.generate(**inputs, **GREEDY))
    assert torch.equal(ours, stock)
    assert torch.equal(model.generate(**inputs, **GREEDY, **using(Cache())), stock)
    assert torch.equal(model.generate(**inputs, **GREEDY, cache_implementation="static"), stock)


def test_int16_products_beat_bf16_inputs_on_real_activations(smollm, monkeypatch):
    if not multiplies_floats_in("int16"):
        pytest.skip("this back end multiplies in f32 even where int16 is permitted")
    model, tokenizer = smollm
    layers = []

    def record(*qkv, **options):
        layers.append(qkv)
        return eaves.attention(*qkv, **options)

    monkeypatch.setattr(attention_function, "attention", record)
    model.set_attn_implementation("eaves")
    text = " ".join(f"Day {day}. {SENTENCES[day % 2]}" for day in range(30))
    with torch.no_grad():
        model.model(tokenizer(text, return_tensors="pt").input_ids[:, :512], use_cache=False)

    assert len(layers) == model.config.num_hidden_layers
    for qkv in layers[::3]:
        assert eaves.explain(*qkv, causal=True, compute="int16").compute == "int16"
        exact = reference.attention(*qkv, causal=True)[0]
        rounded = reference.attention(*(x.bfloat16() for x in qkv), causal=True)[0]
        ours = eaves.attention(*qkv, causal=True, compute="int16")
        assert (ours - exact).norm() < (rounded - exact).norm() / 2


def test_minilm_embeddings_by_name_and_by_patch():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = load(transformers.AutoModel, name)
    inputs = AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    with eaves.torch.patch() as patch:
        patched = model(**inputs)[0]
    stock, ours = stock_and_eaves(model, lambda: model(**inputs)[0])
    assert patch.calls == {("eaves", ""): model.config.num_hidden_layers}
    assert_same(ours, stock)
    assert_same(patched, stock)


def test_whisper():
    name = "openai/whisper-tiny"
    model = load(transformers.AutoModelForSpeechSeq2Seq, name)
    seconds = torch.arange(32000) / 16000
    chirp = torch.sin(2000 * seconds**2).numpy()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(chirp, sampling_rate=16000, return_tensors="pt").input_features

    def transcribe():
        encoded = model.model.encoder(features)
        return encoded[0], model.generate(encoder_outputs=encoded, language="en", **GREEDY)

    (stock_states, stock_tokens), (states, tokens) = stock_and_eaves(model, transcribe)
    assert (states - stock_states).norm() < 1e-4 * stock_states.norm()
    assert torch.equal(tokens, stock_tokens)


def test_flan_t5_beam_search():
    name = "google/flan-t5-small"
    prompts = [f"Translate to German: {text}" for text in SENTENCES]
    inputs = AutoTokenizer.from_pretrained(name)(prompts, padding=True, return_tensors="pt")
    stock = load(transformers.AutoModelForSeq2SeqLM, name).generate(**inputs, **GREEDY, num_beams=2)
    model = load(transformers.AutoModelForSeq2SeqLM, name, attn_implementation="eaves")
    for cache in (None, EncoderDecoderCache(Cache(), Cache())):
        assert torch.equal(model.generate(**inputs, **GREEDY, num_beams=2, **using(cache)), stock)


def test_distilbert_fine_tuning_losses():
    name = "distilbert/distilbert-base-uncased"
    inputs = AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    no_dropout = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}

    def losses(implementation):
        torch.manual_seed(0)
        auto_class = transformers.AutoModelForSequenceClassification
        model = load(auto_class, name, attn_implementation=implementation, **no_dropout).train()
        # Only attention learns, so that the losses depend on its gradients alone.
        for weight_name, weight in model.named_parameters():
            weight.requires_grad_(any(part in weight_name for part in ("q_lin", "k_lin", "v_lin")))
        optimizer, history = torch.optim.SGD(model.parameters(), lr=0.2), []
        for _ in range(4):
            optimizer.zero_grad()
            loss = model(**inputs, labels=torch.tensor([0, 1])).loss
            loss.backward()
            optimizer.step()
            history.append(loss.item())
        return history

    stock = losses("sdpa")
    assert stock[-1] < 0.95 * stock[0]
    assert losses("eaves") == pytest.approx(stock, rel=1e-4)
