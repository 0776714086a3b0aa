"""`eaves.transformers.Cache` with a dtype of its own, and in files."""

import copy
import json
import pickle

import pytest
import safetensors.numpy
import torch
from transformers import AutoModel, AutoModelForSeq2SeqLM, DynamicCache, EncoderDecoderCache

import eaves
from eaves.transformers import Cache
from eaves.transformers._attention import function
from eaves.transformers._caches.pages import Pages
from support import randn, torch_has
from test_cache_files import parts
from tiny_models import (
    assert_same,
    batch,
    eager_and_eaves,
    generated_logits,
    skip_unless_full_windows_crop,
    skip_without_special_layers,
    tiny_config,
    using,
)

TOKENS = batch(length=14)["input_ids"]
PLAIN = {"rotate_k": False, "rotate_v": False, "center_k": False}


@pytest.fixture(scope="module")
def models():
    """gemma2 has a sliding layer and a full one."""
    return {name: eager_and_eaves(tiny_config(name, head_dim=32)) for name in ("llama", "gemma2")}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Rounding(DynamicCache):
    """What a cache with a dtype means, in transformers' own layers."""

    def __init__(self, config, dtype):
        super().__init__(config=config)
        self.rounded = lambda x: (
            eaves.quantize(x, dtype).dequantize() if isinstance(dtype, str) else x.to(dtype).float()
        )

    def update(self, keys, values, *args, **kwargs):
        return super().update(self.rounded(keys), self.rounded(values), *args, **kwargs)


def logits(model, cache, *parts):
    return torch.cat([model(TOKENS[:, part], **using(cache)).logits for part in parts], 1)


PROMPT, REST = slice(9), (slice(9, 10), slice(10, 13), slice(13, 14))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, "q8_0", "q4_0"], ids=str)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_any_attention_sees_the_rounded_states(models, name, dtype):
    eager, _ = models[name]
    cache = Cache(eager.config, dtype=dtype, **PLAIN)
    expected = logits(eager, Rounding(eager.config, dtype), PROMPT, *REST)
    assert torch.equal(logits(eager, cache, PROMPT, *REST), expected)
    assert cache.report().startswith("layers 0, 1: ") and cache.report().endswith(" pages")


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 2}], ids=str)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_generation_from_rotated_pages(models, name, options):
    """f32 loses nothing, so no rounding can tip the other way."""
    if name == "gemma2" and "num_beams" not in options:
        skip_unless_full_windows_crop()
    eager, ours = models[name]
    inputs = batch("left") if "num_beams" in options else {"input_ids": torch.arange(3, 99).repeat(1, 2)}
    cache = Cache(ours.config, dtype=torch.float32, rotate_k=True, rotate_v=True)
    expected = generated_logits(eager, inputs, num_beams=options.get("num_beams", 1))
    assert_same(generated_logits(ours, inputs, cache=cache, **options), expected)


def test_size_and_default_rotation():
    k, v = randn(2, 1, 2, 256, 64)
    k[..., 3] += 20
    caches = [Cache([(k, v)], dtype=dtype) for dtype in (None, torch.half, "q8_0", "q4_0")]
    assert [cache.nbytes for cache in caches] == [2 * 2 * 256 * size for size in (256, 128, 68, 36)]
    assert ["rotated" in cache.report() for cache in caches] == [False, False, True, True]
    assert "rotated keys" not in Cache([(k, v)], dtype=torch.float8_e4m3fn).report()
    assert (caches[2].layers[0].keys - k).norm() < (eaves.quantize(k, "q8_0").dequantize() - k).norm() / 1.5
    assert caches[2].nbytes == 2 * 2 * 256 * 68  # Reading has left it in its pages.


def test_assigned_states_replace_the_stored_ones():
    k, v = randn(2, 1, 2, 9, 32).half().float()
    cache = Cache([(k, v)], dtype=torch.half)
    layer = cache.layers[0]
    layer.keys = layer.keys[:, :, 4:]
    layer.values = layer.values[:, :, 4:]
    assert cache.get_seq_length() == 5
    assert torch.equal(cache.update(k, v, 0)[1] + 0, torch.cat([v[:, :, 4:], v], 2))
    cache.reset()
    assert (cache.get_seq_length(), cache.nbytes, layer.keys) == (0, 0, None)


WRITES = {
    "an index": lambda x: x[:, :, 3].zero_(),
    "numpy": lambda x: x.numpy()[:, :, 3].fill(0),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_write_to_the_states_is_stored(models, name, write, tmp_path):
    eager, ours = models[name]
    cache, stock = Cache(ours.config, dtype="q8_0", **PLAIN), Rounding(eager.config, "q8_0")
    with torch.inference_mode():
        for own in (cache, stock):
            logits(eager, own, PROMPT)
            keys, values = own.layers[1].keys, own.layers[1].values
            assert cache.nbytes  # This must not end the loan.
            write(keys), write(values)
            own.layers[0].values[:, :, 2] = 0
    cache.save(tmp_path / "cache")
    twins = [Cache.load(tmp_path / "cache"), copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache]
    expected = logits(eager, stock, *REST)
    assert all(torch.equal(logits(eager, twin, *REST), expected) for twin in twins)


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0", torch.float8_e4m3fn], ids=str)
def test_storing_the_states_again_does_not_wear_the_keys(dtype):
    k, v = randn(2, 1, 2, 40, 32)
    layer = Cache([(k + 30, v)], dtype=dtype).layers[0]
    first = layer.keys.clone()
    for _ in range(10):
        layer.keys, layer.values = layer.keys[:, :, 1:], layer.values[:, :, 1:]
        layer.contents()
    assert_same(layer.keys, first[:, :, 10:])


@pytest.mark.parametrize("context", [torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("window", [None, torch.tensor([4])])
def test_a_write_to_what_update_returned_is_an_error(window, context):
    k, v = randn(2, 1, 2, 9, 32)
    cache = Cache([(k, v, window)], dtype="q8_0")
    with context():
        cache.update(k, v, 0)[1].sum()
        cache.update(k, v, 0)[1][:, :, -1] = 0
        with pytest.raises(ValueError, match="changed in place"):
            cache.update(k, v, 0)


def test_cross_attention_keeps_no_copies():
    config = tiny_config("bart")
    _, ours = eager_and_eaves(config, AutoModelForSeq2SeqLM)
    cache = EncoderDecoderCache(Cache(), Cache(dtype=torch.half))
    generated_logits(ours, batch(), cache=cache)
    assert [type(layer.storage) for layer in cache.cross_attention_cache.layers] == [Pages, Pages]


def test_an_overflow_names_the_scale_and_takes_the_pass_back(models):
    _, ours = models["llama"]
    cache, scaled = (Cache(dtype=torch.float8_e4m3fn, v_scale=scale) for scale in (None, 1000))
    logits(ours, cache, PROMPT)
    twin = copy.deepcopy(cache)
    with ours.model.layers[1].self_attn.v_proj.register_forward_hook(lambda *call: call[2] * 1e4):
        with pytest.raises(ValueError, match=r"448\.0 times v_scale"):
            logits(ours, cache, REST[0])
        assert logits(ours, scaled, PROMPT).isfinite().all()
    assert [layer.get_seq_length() for layer in cache.layers] == [9, 9]
    assert torch.equal(logits(ours, cache, *REST), logits(ours, twin, *REST))


@pytest.mark.parametrize("dtype", ["q8_0", torch.bfloat16], ids=str)
@pytest.mark.parametrize("first", [1, 9])
@pytest.mark.parametrize("name", ["qwen2", "gpt_oss"])
def test_a_bias_on_the_keys_costs_no_precision(name, first, dtype):
    """The bias is in a channel that rope all but leaves alone. gpt_oss has sinks and a sliding layer."""
    rope = {"rope_type": "default", "rope_theta": 1e9}
    eager, ours = eager_and_eaves(tiny_config(name, head_dim=32, rope_parameters=rope))
    for layer in (*eager.model.layers, *ours.model.layers):
        layer.self_attn.k_proj.bias[15::16] = 100
    steps = [slice(first), *(slice(index, index + 1) for index in range(first, 14))]
    expected = logits(eager, DynamicCache(config=eager.config), *steps)
    centered, plain = (
        (logits(ours, Cache(ours.config, dtype=dtype, center_k=flag), *steps) - expected).abs().median()
        for flag in (None, False)
    )
    assert centered < plain / 4


def test_autocast_and_compilation_keep_the_stored_type(models):
    _, ours = models["llama"]
    cache = Cache(dtype="q8_0")
    logits(ours, cache, PROMPT)
    twin = copy.deepcopy(cache)
    with torch.autocast("cpu"):
        logits(ours, twin, *REST)
    assert "q8_0 pages" in twin.report() and twin.get_seq_length() == 14

    k, v = randn(2, 2, 2, 1, 32)
    torch.compiler.reset()
    keys = torch.compile(lambda: cache.update(k, v, 0)[0] * 2, backend="eager")()
    assert torch.equal(keys, cache.layers[0].keys * 2) and keys.shape[2] == 10


def test_refusals(models):
    with torch.enable_grad(), pytest.raises(ValueError, match=r"require a gradient.*q8_0.*no_grad"):
        logits(models["llama"][1], Cache(dtype="q8_0"), PROMPT)
    with pytest.raises(ValueError, match="head_dim is 8, but q4_0 needs a multiple of 32"):
        Cache(dtype="q4_0").update(*randn(2, 1, 1, 1, 8), 0)
    with pytest.raises(TypeError, match=r"dtype is torch\.int8.*q8_0"):
        Cache(dtype=torch.int8)
    with pytest.raises(ValueError, match="rotate_k needs a dtype"):
        Cache(rotate_k=True)


def test_a_decoding_step_takes_the_short_way(models, monkeypatch):
    eager, ours = models["llama"]
    cache = Cache()
    logits(ours, cache, PROMPT)
    monkeypatch.delattr(function, "marked_documents")
    monkeypatch.delattr("eaves.transformers._caches.layer.obstacle_to_pages")
    assert_same(logits(ours, cache, REST[0]), logits(eager, DynamicCache(), PROMPT, REST[0])[:, -1:])


@pytest.mark.parametrize("dtype", [None, torch.float8_e5m2, "q4_0"], ids=str)
@pytest.mark.parametrize("configured", [False, True])
def test_a_loaded_copied_or_unpickled_cache_goes_on_with_the_same_bits(models, dtype, configured, tmp_path):
    _, ours = models["gemma2"]
    cache, path = Cache(ours.config if configured else None, dtype=dtype), tmp_path / "cache"
    logits(ours, cache, PROMPT)
    report = cache.report()
    cache.save(path)
    twins = [Cache.load(path), Cache.load(str(path), ours.config)]
    assert [one.report() for one in (cache, *twins)] == [report] * 3
    twins += [copy.deepcopy(twins[0]), pickle.loads(pickle.dumps(cache))]
    expected = logits(ours, cache, *REST)
    for twin in twins:
        assert torch.equal(logits(ours, twin, *REST), expected)
        assert twin.report() == report


def test_layers_that_are_tensors_empty_or_unequal_are_saved(tmp_path):
    pairs = [
        randn(2, 3, 2, 5, 4),
        (None, None),
        randn(2, 3, 1, 2, 6).double(),
        (randn(3, 1, 1, 4), randn(3, 1, 1, 2).half()),
    ]
    cache = Cache()
    for index, (k, v) in enumerate(pairs):
        if k is not None:
            with torch.enable_grad():
                cache.update(k, v, index)
    cache.save(tmp_path / "cache")
    loaded = Cache.load(tmp_path / "cache")
    assert loaded.report().startswith("layers 0: pages\nlayers 1: empty")
    torch.testing.assert_close(
        [(x.keys, x.values) for x in loaded.layers], list(map(tuple, pairs)), rtol=0, atol=0
    )

    Cache(dtype="q8_0").save(tmp_path / "cache")
    loaded = Cache.load(tmp_path / "cache")
    loaded.update(*randn(2, 1, 1, 1, 32), 0)
    assert "q8_0" in loaded.report()


@pytest.fixture
def path(models, tmp_path):
    _, ours = models["gemma2"]
    cache = Cache(ours.config, dtype="q8_0")
    logits(ours, cache, PROMPT)
    cache.save(tmp_path / "cache")
    return tmp_path / "cache"


MISFITS = {
    "2 layers, and the config 3": {"num_hidden_layers": 3},
    "a window of 4, and the config's is a window of 5": {"sliding_window": 5},
    "2 heads of width 32, and the config's 1 of width 32": {"num_key_value_heads": 1},
    "the config's 2 of width 64": {"head_dim": 64},
}
FAULTS = {
    "has seen 9 tokens, but holds": {"cache": None},
    "kind 'ring'": {"kind": "ring"},
    "with a window of 7": {"window": 7},
    "the model's dtypes": {"model_dtypes": ["f32", {}]},
}


def test_another_models_file_or_a_damaged_one_is_refused(path):
    for message, settings in MISFITS.items():
        with pytest.raises(ValueError, match=f"not saved from a model with this config.*{message}"):
            Cache.load(path, tiny_config("gemma2", **{"head_dim": 32} | settings))
    with pytest.raises(ValueError, match=r"open it with eaves\.transformers\.Cache\.load"):
        eaves.KVCache.load(path)
    arrays, metadata = parts(path)
    for message, changes in FAULTS.items():
        description = json.loads(metadata["cache"])
        description["layers"][1] |= changes
        safetensors.numpy.save_file(arrays, path, metadata | {"cache": json.dumps(description)})
        with pytest.raises(ValueError, match=message):
            Cache.load(path)


OTHERS = {
    "is a llama, and this one a qwen2": ("qwen2", {}),
    "10000.0 as rope_parameters.rope_theta": ("llama", {"rope_parameters": {"rope_theta": 5e5}}),
    "rope_type": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "rms_norm_eps": ("llama", {"rms_norm_eps": 1e-3}),
}


@pytest.mark.parametrize("implementation", ["eager", "eaves"])
def test_a_file_knows_its_model(models, implementation, tmp_path):
    def model(config):
        return eager_and_eaves(config)[implementation == "eaves"]

    own, path = models["llama"][implementation == "eaves"], tmp_path / "cache"
    logits(own, cache := Cache(), PROMPT)
    pickle.loads(pickle.dumps(cache)).save(path)
    for message, (name, settings) in OTHERS.items():
        config = tiny_config(name, head_dim=32, **settings)
        with pytest.raises(ValueError, match=f"not saved from a model with this config.*{message}"):
            Cache.load(path, config)
        with pytest.raises(ValueError, match=f"not saved from this model.*{message}"):
            logits(model(config), copy.deepcopy(Cache.load(path)), REST[0])

    tuned, loaded = copy.deepcopy(own), Cache.load(path, own.config)
    tuned.model.layers[1].self_attn.v_proj.weight += 0.01
    with pytest.raises(ValueError, match=r"other weights in layer 1\.self_attn\.v_proj"):
        logits(tuned, loaded, REST[0])
    assert torch.equal(logits(own, loaded, *REST), logits(own, cache, *REST))


def with_adapter(model):
    """As peft names its parts."""
    model.model.layers[1].self_attn.k_proj.lora_A = torch.nn.ModuleDict({"default": torch.nn.Linear(4, 4)})


CHANGES = {
    "embeddings": lambda model: model.model.embed_tokens.weight.add_(0.01),
    "1.mlp.up_proj": lambda model: model.model.layers[1].mlp.up_proj.weight.add_(0.01),
    "4.input_layernorm": lambda model: model.model.layers[4].input_layernorm.weight.mul_(1.1),
    "adapter": with_adapter,
}


@pytest.mark.parametrize("changed", CHANGES)
def test_a_file_or_pickle_knows_the_weights_of_each_layer(changed, tmp_path):
    _, own = eager_and_eaves(tiny_config("llama", num_hidden_layers=6))
    logits(own, cache := Cache(), PROMPT)
    cache.save(tmp_path / "cache")
    CHANGES[changed](tuned := copy.deepcopy(own))
    torch.compiler.reset()
    for model in (tuned, torch.compile(tuned, backend="eager")):
        for stored in (Cache.load(tmp_path / "cache"), pickle.loads(pickle.dumps(cache))):
            with pytest.raises(ValueError, match=f"not saved from this model.*{changed}"):
                logits(model, stored, REST[0])


def test_a_compiled_model_takes_its_own_files_while_its_weights_stay(models, tmp_path):
    own = copy.deepcopy(models["llama"][1])
    logits(own, cache := Cache(), PROMPT)
    torch.compiler.reset()
    model, want = (
        torch.compile(own, backend="aot_eager", fullgraph=torch_has("whole graphs of transformers' models")),
        logits(own, copy.deepcopy(cache), REST[0]),
    )
    # They are more than dynamo would compile a graph for each.
    for path in (tmp_path / str(number) for number in range(10)):
        cache.save(path)
        torch.testing.assert_close(logits(model, Cache.load(path), REST[0]), want)
    CHANGES["embeddings"](own)
    with pytest.raises(ValueError, match="not saved from this model"):
        logits(model, Cache.load(path), REST[0])


@pytest.mark.parametrize("off", [{"disable_adapters": True}, {"active_adapters": ["other"]}], ids=str)
def test_an_adapter_that_is_not_in_use_makes_no_other_model(models, off):
    own = copy.deepcopy(models["llama"][1])
    logits(own, cache := Cache(), PROMPT)
    with_adapter(own)
    vars(own.model.layers[1].self_attn.k_proj).update(off)
    assert torch.equal(logits(own, pickle.loads(pickle.dumps(cache)), *REST), logits(own, cache, *REST))


@pytest.mark.parametrize(
    "name", ["top_k_experts", "num_experts_per_token", "original_max_position_embeddings"]
)
def test_settings_that_resemble_those_of_generation_are_compared(name, tmp_path):
    saved, other = (tiny_config("llama", **{name: value}) for value in (1, 3))
    logits(eager_and_eaves(saved)[1], cache := Cache(), PROMPT)
    cache.save(tmp_path / "cache")
    with pytest.raises(ValueError, match=name):
        Cache.load(tmp_path / "cache", other)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_write_after_a_crop_is_stored(name):
    _, ours = eager_and_eaves(tiny_config(name, sliding_window=64))
    results = []
    for cache in (Cache(ours.config, dtype=torch.float32), DynamicCache(config=ours.config)):
        logits(ours, cache, PROMPT)
        values = cache.layers[0].values
        cache.crop(-2)
        values[:, :, 3] = 0
        results.append(logits(ours, cache, slice(7, 9)))
    torch.testing.assert_close(*results)


def test_the_same_model_in_another_guise_takes_its_file(models, tmp_path):
    _, ours = models["llama"]
    logits(ours, cache := Cache(dtype="q8_0"), PROMPT)
    cache.save(tmp_path / "cache")
    ours.save_pretrained(tmp_path)
    settings = {
        "pad_token_id": 5,
        "use_cache": False,
        "max_position_embeddings": 99,
        "attention_dropout": 0.1,
    }
    for dtype in (torch.bfloat16, torch.half):
        again = AutoModel.from_pretrained(tmp_path, dtype=dtype, attn_implementation="sdpa", **settings)
        again(TOKENS[:, 9:], **using(loaded := Cache.load(tmp_path / "cache", again.config)))
        assert loaded.get_seq_length() == 14


@pytest.mark.parametrize("name", ["whisper", "bart"])
def test_a_decoder_may_have_other_heads_than_its_encoder(name, tmp_path):
    config = tiny_config(name, encoder_attention_heads=2, decoder_attention_heads=4)
    Cache([randn(2, 1, 4, 3, 8)] * 2).save(tmp_path / "cache")
    assert Cache.load(tmp_path / "cache", config).get_seq_length() == 3


def test_a_damaged_file_is_refused_by_its_checksum(path):
    whole = path.read_bytes()
    for content in (whole[:-100] + bytes(100), whole.replace(b"10000.0", b"20000.0")):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"damaged.*checksum"):
            Cache.load(path, tiny_config("gemma2", head_dim=32))


def test_what_a_cache_knows_of_packed_documents_is_kept(path):
    cache = Cache.load(path)
    cache._eaves_packed = {"starts": [0, 4], "labels": [None, 1]}
    pickle.loads(pickle.dumps(copy.deepcopy(cache))).save(path)
    assert Cache.load(path)._eaves_packed == cache._eaves_packed


HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16}


@pytest.mark.parametrize(("name", "settings"), [("qwen3_5_text", HYBRID), ("gemma2", {})])
@pytest.mark.parametrize("more", [0, 3])
def test_a_cache_is_saved_after_speculation(name, settings, more, tmp_path):
    skip_without_special_layers()
    eager, ours = eager_and_eaves(tiny_config(name, **settings))
    cache, prompt = Cache(ours.config), TOKENS[:1, :5].repeat(1, 3)
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "prompt_lookup_num_tokens": 3}
    ids = torch.cat([ours.generate(prompt, **using(cache), **options), TOKENS[:1, :6]], 1)
    if more:  # The layers still record their past, and nothing has trimmed it.
        ours(ids[:, cache.get_seq_length() :][:, :more], **using(cache))
    cache.save(tmp_path / "cache")
    loaded, seen = Cache.load(tmp_path / "cache", ours.config), int(cache.get_seq_length())
    steps = [ours(part, **using(loaded)).logits for part in ids[:, seen:].tensor_split([1, 2], 1)]
    assert_same(torch.cat(steps, 1), eager(ids).logits[:, seen:])


def test_a_model_with_states_of_its_own_has_no_file_and_no_crop(tmp_path):
    skip_without_special_layers()
    _, ours = eager_and_eaves(tiny_config("recurrent_gemma", num_hidden_layers=3, lru_width=32))
    logits(ours, cache := Cache(), slice(3))
    for call in (lambda: cache.save(tmp_path / "cache"), lambda: cache.crop(-1)):
        with pytest.raises(ValueError, match="keeps recurrent states in its own modules"):
            call()


def test_a_layer_of_another_kind_is_refused_by_name(path):
    skip_without_special_layers()
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"layer 0 is a LinearAttentionAndFullAttentionLayer.*pickle"):
        Cache(tiny_config("falcon_h1")).save(path)
    assert path.read_bytes() == before
