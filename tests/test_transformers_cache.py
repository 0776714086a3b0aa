"""`eaves.transformers.Cache` against transformers' `DynamicCache`."""

import copy
import pickle
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForSeq2SeqLM, DynamicCache, EncoderDecoderCache

from eaves.transformers import Cache
from tiny_models import (
    assert_same,
    batch,
    compiled,
    eager_and_eaves,
    generated_logits,
    needs_recent_transformers,
    skip_unless_served,
    skip_without_special_layers,
    tiny_config,
    tiny_t5gemma,
    using,
)


@pytest.fixture(scope="module")
def models():
    return eager_and_eaves(tiny_config("llama"))


def is_paged(cache):
    return len(cache) > 0 and all(layer.describe() == "pages" for layer in cache.layers)


def states(length, rows=2):
    return torch.randn(rows, 2, length, 4), torch.randn(rows, 2, length, 6)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt_oss"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_never_leaves_the_pages(model_type, beams):
    eager, ours = eager_and_eaves(tiny_config(model_type))
    cache, inputs = Cache(), batch("left", length=60)
    logits = generated_logits(ours, inputs, tokens=10, num_beams=beams, cache=cache)
    assert is_paged(cache)
    assert_same(logits, generated_logits(eager, inputs, tokens=10, num_beams=beams))


def test_speculative_decoding_crops(models):
    eager, ours = models
    prompt, cache = {"input_ids": torch.arange(3, 99).repeat(1, 2)}, Cache()
    logits = generated_logits(ours, prompt, tokens=8, prompt_lookup_num_tokens=3, cache=cache)
    assert is_paged(cache)
    assert_same(logits, generated_logits(eager, prompt, tokens=8))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
@torch.no_grad()
def test_a_copied_prompt_continues_independently(models, duplicate):
    eager, ours = models
    ids, cache = batch()["input_ids"], Cache()
    ours(ids[:, :6], **using(cache))
    twin = duplicate(cache)
    ours(ids[:, :3], **using(cache))
    assert is_paged(cache)
    assert_same(ours(ids[:, 6:], **using(twin))[0], eager(ids)[0][:, 6:])


def test_gradients_flow_through_the_cache(models):
    def gradient(model, cache):
        ids = batch()["input_ids"]
        with torch.no_grad():
            model(ids[:, :3], **using(cache))
        model(ids[:, 3:6], **using(cache))
        loss = model(ids[:, 6:], **using(cache))[0].square().mean()
        return torch.autograd.grad(loss, list(model.parameters()))

    assert_same(gradient(models[1], Cache()), gradient(models[0], DynamicCache()))


def test_another_attention_implementation_can_use_it(models):
    eager, inputs = models[0], batch("left")
    assert torch.equal(generated_logits(eager, inputs, cache=Cache()), generated_logits(eager, inputs))


@torch.no_grad()
def test_states_that_a_model_reads_still_grow_in_place():
    cache = Cache()
    cache.update(*states(100), 0)[0].sum()
    with torch.inference_mode():
        first = cache.update(*states(1), 0)[0]
    assert {cache.update(*states(1), 0)[0].data_ptr() for _ in range(40)} == {first.data_ptr()}


ACTIONS = ["append", "append", "crop", "reorder", "select", "repeat", "read", "reset", "pickle", "record"]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(1, 70)), max_size=10))
def test_any_history_leaves_what_a_dynamic_cache_holds(history):
    torch.manual_seed(0)
    ours, stock, rows = Cache(), DynamicCache(), 2
    for action, size in [("append", 5), *history, ("append", 1), ("read", 1)]:
        if stock.get_seq_length() == 0 and action != "append":
            continue
        new, order = states(size, rows), torch.randint(rows, (size % 3 + 1,))
        size = min(size, stock.get_seq_length())
        for cache in (ours, stock):
            with torch.set_grad_enabled(action == "record"):
                apply(cache, action, size, new, order)
        if action == "pickle":
            ours = pickle.loads(pickle.dumps(ours))
        elif action == "reset":
            stock = DynamicCache()  # In older releases, its own `reset` leaves zeros.
        rows = {"reorder": len(order), "select": len(order), "repeat": 2 * rows}.get(action, rows)
        assert ours.get_seq_length() == stock.get_seq_length()
        if action == "read":
            assert torch.equal(ours.layers[0].keys, stock.layers[0].keys)
            assert torch.equal(ours.layers[0].values, stock.layers[0].values)


def apply(cache, action, size, new, order):
    match action:
        case "append" | "record":
            cache.update(*new, 0)
        case "crop":
            cache.crop(-size)
        case "reorder":
            cache.reorder_cache(order)
        case "select":
            cache.batch_select_indices(order)
        case "repeat":
            cache.batch_repeat_interleave(2)
        case "reset":
            cache.reset()


@pytest.mark.parametrize("paged", [True, False])
@torch.no_grad()
def test_a_refused_update_changes_nothing(paged):
    cache, (keys, values) = Cache(), states(3)
    returned = cache.update(keys, values, 0)[0]
    if not paged:
        returned.sum()
    with pytest.raises(ValueError):
        cache.update(states(1)[0], torch.zeros(2, 2, 1, 5), 0)
    assert torch.equal(cache.layers[0].keys, keys)
    assert torch.equal(cache.layers[0].values, values)


CHANGES = {
    "append": lambda cache: None,
    "crop": lambda cache: cache.crop(-2),
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([1, 0])),
    "reset": lambda cache: cache.reset(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("way", ["returned from pages", "returned from tensors", "attribute"])
@pytest.mark.parametrize("dtype", [None, torch.float32], ids=str)
@torch.no_grad()
def test_states_that_were_handed_out_are_kept(dtype, way, change):
    cache, (keys, values) = Cache(dtype=dtype), states(21)
    first = cache.update(keys[:, :, :20], values[:, :, :20], 0)[0]
    if way != "returned from pages":
        first.sum()
    kept = cache.update(keys[:, :, 20:], values[:, :, 20:], 0)
    if way == "attribute":
        kept = cache.layers[0].keys, cache.layers[0].values
    change(cache)
    cache.update(*states(3), 0)
    assert torch.equal(kept[0], keys) and torch.equal(kept[1], values)


@pytest.mark.parametrize("dtype", [None, torch.float32], ids=str)
@torch.no_grad()
def test_a_write_to_the_keys_from_before_a_step_stays_out_of_the_cache(dtype):
    cache, (keys, values) = Cache(dtype=dtype), states(20)
    cache.update(keys, values, 0)[0].sum()
    cache.update(*states(1), 0)
    earlier = cache.layers[0].keys
    cache.update(*states(1), 0)
    earlier.zero_()
    assert torch.equal(cache.layers[0].keys[:, :, :20], keys)


@pytest.mark.parametrize("implementation", ["eager", "eaves"])
@pytest.mark.parametrize("dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("moshi", {}),
        ("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 32, "attention_window_size": 4}),
    ],
)
def test_a_bare_cache_forgets_for_a_model_that_relies_on_that(model_type, settings, dtype, implementation):
    if model_type == "recurrent_gemma":
        skip_without_special_layers()
    skip_unless_served(config := tiny_config(model_type, **settings))
    eager, ours = eager_and_eaves(config)
    model, inputs = ours if implementation == "eaves" else eager, {"input_ids": batch()["input_ids"]}
    assert_same(generated_logits(model, inputs, cache=Cache(dtype=dtype)), generated_logits(eager, inputs))


@needs_recent_transformers
@torch.no_grad()
def test_such_a_model_refuses_a_bare_cache_when_it_is_compiled():
    _, ours = eager_and_eaves(tiny_config("moshi"))
    with pytest.raises(Exception, match=r"needs Cache\(model.config\) for its window"):
        torch.compile(ours, backend="eager", fullgraph=True)(batch()["input_ids"], **using(Cache()))


@torch.no_grad()
def test_pruned_layers_with_padding_are_an_error(models):
    inputs, cache = batch("left"), Cache()
    models[1](inputs["input_ids"][:, :10], inputs["attention_mask"][:, :10], **using(cache))
    layer = cache.layers[1]
    layer.keys, layer.values = layer.keys[:, :, 4:], layer.values[:, :, 4:]
    with pytest.raises(ValueError, match="has shape"):
        models[1](inputs["input_ids"][:, 10:], inputs["attention_mask"], **using(cache))


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_one_cache_for_both_attentions_of_an_encoder_decoder_is_an_error(model_type):
    skip_unless_served(tiny_config(model_type))
    _, ours = eager_and_eaves(tiny_config(model_type), AutoModelForSeq2SeqLM)
    with pytest.raises(ValueError, match="EncoderDecoderCache"):
        generated_logits(ours, batch(), cache=Cache())
    with pytest.raises(RuntimeError, match="EncoderDecoderCache"):  # With gradients, it has no pages.
        ours(**batch(), decoder_input_ids=batch()["input_ids"], **using(Cache()))


def test_t5gemma_rebuilds_its_cross_attention_cache():
    eager, ours = eager_and_eaves(tiny_t5gemma(), AutoModelForSeq2SeqLM)
    logits = generated_logits(ours, batch("right"), cache=EncoderDecoderCache(Cache(), Cache()))
    stock = EncoderDecoderCache(DynamicCache(), DynamicCache())
    assert_same(logits, generated_logits(eager, batch("right"), cache=stock))


def test_bad_arguments(models):
    with pytest.raises(ValueError, match="offloading"):
        Cache(offloading=True)
    with pytest.raises(TypeError, match="config must be"):
        Cache(models[1])
    with pytest.raises(TypeError, match="config must be"):
        Cache("llama")
    with pytest.raises(TypeError, match="pairs"):
        Cache(models[1].config, models[1].config)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
@pytest.mark.parametrize("form", ["pairs", "iterator", "cache", "keyword", "with config", "positional"])
def test_it_is_constructed_as_a_dynamic_cache_is(model_type, form):
    eager, ours = eager_and_eaves(tiny_config(model_type))
    ids, source = batch()["input_ids"], DynamicCache()
    with torch.no_grad():
        eager(ids[:, :6], **using(source))
    pairs = [(keys, values) for keys, values, _ in source]
    cache = {
        "pairs": lambda: Cache(pairs),
        "iterator": lambda: Cache(iter(pairs)),
        "cache": lambda: Cache(source),
        "keyword": lambda: Cache(ddp_cache_data=pairs, offload_only_non_sliding=True),
        "with config": lambda: Cache(pairs, config=ours.config),
        "positional": lambda: Cache(pairs, ours.config, False, False),
    }[form]()
    for keys, _ in pairs:
        keys.zero_()
    with torch.no_grad():
        assert_same(ours(ids[:, 6:], **using(cache))[0], eager(ids)[0][:, 6:])
    assert cache.report().endswith("1: pages")


def test_constructor_data_may_name_a_window_and_need_gradients():
    keys, values = (part.requires_grad_() for part in states(6))
    data = [(keys, values, torch.tensor([4])), (keys, values, None)]
    new, results = states(1), []
    for cache in (Cache(data), DynamicCache(data)):
        returned = [*cache.update(*new, 0), *cache.update(*new, 1)]
        results.append(
            [returned, torch.autograd.grad(sum(x.square().sum() for x in returned), (keys, values))]
        )
    assert_same(*results)


@pytest.mark.parametrize("with_config", [False, True])
def test_a_reset_cache_starts_afresh(with_config):
    eager, ours = eager_and_eaves(tiny_config("gemma2"))
    cache = Cache(ours.config if with_config else None)
    generated_logits(ours, batch(length=7), cache=cache)
    cache.reset()
    assert_same(generated_logits(ours, batch(), cache=cache), generated_logits(eager, batch()))
    assert cache.report().endswith("1: pages")


@pytest.mark.parametrize(
    ("cache_class", "lengths", "compiling"),
    [(Cache, (8, 5), False), (Cache, (5, 8), False), (DynamicCache, (8, 5), False), (Cache, (8, 5), True)],
)
@torch.no_grad()
def test_layers_pruned_to_unequal_lengths(cache_class, lengths, compiling):
    _, model = eager_and_eaves(tiny_config("llama"))
    ids = batch()["input_ids"]

    def step(cache, forward):
        model(ids[:, :10], **using(cache))
        for layer, length in zip(cache.layers, lengths, strict=True):
            layer.keys, layer.values = layer.keys[:, :, -length:], layer.values[:, :, -length:]
        return forward(ids[:, 10:], **using(cache), position_ids=torch.tensor([[10]]))[0]

    ours = step(cache_class(), compiled(model, "eager") if compiling else model)
    model.set_attn_implementation("sdpa")
    assert_same(ours, step(DynamicCache(), model))


@torch.no_grad()
def test_compiled_steps_after_a_plain_prefill(models):
    eager, ours = models
    step = compiled(ours)
    for attempt, ids in enumerate([batch()["input_ids"], batch()["input_ids"].flip(1)]):
        cache = Cache()
        ours(ids[:, :8], **using(cache))
        if attempt:
            cache, original = copy.deepcopy(cache), cache
            original.crop(-3)
        with torch.compiler.set_stance("fail_on_recompile" if attempt else "default"):
            steps = [step(ids[:, 8:9], **using(cache))[0]]
        assert cache.report() == "layers 0, 1: tensors, since the step is compiled or traced"
        steps.append(ours(ids[:, 9:], **using(cache))[0])
        assert is_paged(cache)
        assert_same(torch.cat(steps, 1), eager(ids)[0][:, 8:])


def test_a_cache_in_its_pages_says_so_and_warns_of_nothing(models):
    cache = Cache()
    assert cache.report() == "no layers yet"
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        generated_logits(models[1], batch(), cache=cache)
        assert cache.report() == "layers 0, 1: pages"
        cache.layers[1].keys.sum()
    assert cache.report().startswith("layers 0: pages\nlayers 1: tensors, since code other than")


@pytest.mark.parametrize(
    ("cause", "context", "dtype"),
    [
        ("gradients", torch.enable_grad, torch.float32),
        ("autocast", lambda: torch.autocast("cpu"), torch.float32),
        ("not both f32", torch.no_grad, torch.float64),
        ("other than eaves", torch.no_grad, torch.float32),
    ],
)
@torch.no_grad()
def test_a_step_outside_the_pages_warns_with_the_cause(cause, context, dtype):
    cache, new = Cache(), [part.to(dtype) for part in states(2)]
    with context():
        keys, _ = cache.update(*new, 0)
        if cause == "other than eaves":
            keys.sum()
        with pytest.warns(UserWarning, match=f"not in its pages.*{cause}"):
            cache.update(*new, 0)
    assert cause in cache.report()


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("lfm2", {"layer_types": ["full_attention", "conv"]}),
        ("qwen3_next", {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16}),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1}),
    ],
)
def test_a_bare_cache_on_a_hybrid_model_asks_for_the_configuration(model_type, settings):
    skip_without_special_layers()
    _, ours = eager_and_eaves(tiny_config(model_type, **settings))
    with pytest.raises(ValueError, match=r"Cache\(model.config\)"):
        generated_logits(ours, batch(), cache=Cache())


def test_the_older_name_of_the_argument_works(models, deprecations_allowed):
    eager, ours = models
    cache = Cache()
    logits = generated_logits(ours, batch(), past_key_values=cache)
    assert is_paged(cache)
    assert_same(logits, generated_logits(eager, batch()))
    with torch.no_grad():
        ours(batch()["input_ids"][:, :1], past_key_values=cache)
    assert is_paged(cache) and cache.get_seq_length() == 15


@torch.no_grad()
def test_an_unpickled_layer_moves_into_pages_at_its_next_step():
    cache, (keys, values) = Cache(), states(3)
    cache.update(keys, values, 0)
    loaded = pickle.loads(pickle.dumps(cache))
    assert "loaded" in loaded.report() and is_paged(cache)
    returned = loaded.update(keys, values, 0)
    assert is_paged(loaded)
    assert torch.equal(returned[1], values.repeat(1, 1, 2, 1))


@torch.no_grad()
def test_a_shallow_copy_shares_the_layers():
    cache = Cache()
    cache.update(*states(3), 0)
    assert copy.copy(cache).layers is cache.layers
