"""`eaves.transformers.Cache` against transformers' `DynamicCache`."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForSeq2SeqLM, DynamicCache, EncoderDecoderCache

from eaves.transformers import Cache
from tiny_models import assert_same, batch, eager_and_eaves, generated_logits, tiny_config


@pytest.fixture(scope="module")
def models():
    return eager_and_eaves(tiny_config("llama"))


def is_paged(cache):
    return len(cache) > 0 and all(layer._live_pages() for layer in cache.layers)


def states(length, rows=2):
    return torch.randn(rows, 2, length, 4), torch.randn(rows, 2, length, 6)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt_oss"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_never_leaves_the_pages(model_type, beams):
    eager, ours = eager_and_eaves(tiny_config(model_type))
    cache, inputs = Cache(), batch("left", length=60)
    logits = generated_logits(ours, inputs, tokens=10, num_beams=beams, past_key_values=cache)
    assert is_paged(cache)
    assert_same(logits, generated_logits(eager, inputs, tokens=10, num_beams=beams))


def test_speculative_decoding_crops(models):
    eager, ours = models
    prompt, cache = {"input_ids": torch.arange(3, 99).repeat(1, 2)}, Cache()
    logits = generated_logits(ours, prompt, tokens=8, prompt_lookup_num_tokens=3, past_key_values=cache)
    assert is_paged(cache)
    assert_same(logits, generated_logits(eager, prompt, tokens=8))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
@torch.no_grad()
def test_a_copied_prompt_continues_independently(models, duplicate):
    eager, ours = models
    ids, cache = batch()["input_ids"], Cache()
    ours(ids[:, :6], past_key_values=cache)
    twin = duplicate(cache)
    ours(ids[:, :3], past_key_values=cache)
    assert is_paged(cache)
    assert_same(ours(ids[:, 6:], past_key_values=twin)[0], eager(ids)[0][:, 6:])


def test_gradients_flow_through_the_cache(models):
    def gradient(model, cache):
        ids = batch()["input_ids"]
        with torch.no_grad():
            model(ids[:, :3], past_key_values=cache)
        model(ids[:, 3:6], past_key_values=cache)
        loss = model(ids[:, 6:], past_key_values=cache)[0].square().mean()
        return torch.autograd.grad(loss, list(model.parameters()))

    assert_same(gradient(models[1], Cache()), gradient(models[0], DynamicCache()))


def test_another_attention_implementation_can_use_it(models):
    eager, inputs = models[0], batch("left")
    assert torch.equal(
        generated_logits(eager, inputs, past_key_values=Cache()), generated_logits(eager, inputs)
    )


@torch.no_grad()
def test_states_that_a_model_reads_still_grow_in_place():
    cache = Cache()
    cache.update(*states(100), 0)[0].sum()
    with torch.inference_mode():
        first = cache.update(*states(1), 0)[0]
    assert {cache.update(*states(1), 0)[0].data_ptr() for _ in range(40)} == {first.data_ptr()}


ACTIONS = ["append", "append", "crop", "reorder", "select", "repeat", "read", "reset"]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(1, 70)), max_size=10))
def test_any_history_leaves_what_a_dynamic_cache_holds(history):
    torch.manual_seed(0)
    ours, stock, rows = Cache(), DynamicCache(), 2
    for action, size in [("append", 5), *history, ("append", 1), ("read", 1)]:
        if stock.get_seq_length() == 0 and action != "append":
            continue
        new, order = states(size, rows), torch.randint(rows, (size % 3 + 1,))
        for cache in (ours, stock):
            with torch.no_grad():
                apply(cache, action, size, new, order)
        rows = {"reorder": len(order), "select": len(order), "repeat": 2 * rows}.get(action, rows)
        assert ours.get_seq_length() == stock.get_seq_length()
        if action == "read":
            assert torch.equal(ours.layers[0].keys, stock.layers[0].keys)
            assert torch.equal(ours.layers[0].values, stock.layers[0].values)


def apply(cache, action, size, new, order):
    match action:
        case "append":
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


@torch.no_grad()
def test_returned_states_outlive_appends_but_not_reordering():
    cache, (keys, values) = Cache(), states(3)
    earlier = cache.update(keys, values, 0)[0]
    cache.update(*states(2), 0)
    assert torch.equal(earlier, keys)

    cache.reset()
    earlier = cache.update(keys, values, 0)[0]
    cache.reorder_cache(torch.tensor([1, 0]))
    with pytest.raises(RuntimeError, match="reordered"):
        earlier.sum()


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_one_cache_for_both_attentions_of_an_encoder_decoder_is_an_error(model_type):
    _, ours = eager_and_eaves(tiny_config(model_type), AutoModelForSeq2SeqLM)
    with pytest.raises(ValueError, match="EncoderDecoderCache"):
        generated_logits(ours, batch(), past_key_values=Cache())


def test_t5gemma_rebuilds_its_cross_attention_cache():
    half = tiny_config("t5_gemma_module")
    config = tiny_config("t5gemma", encoder=half, decoder=copy.deepcopy(half))
    eager, ours = eager_and_eaves(config, AutoModelForSeq2SeqLM)
    logits = generated_logits(ours, batch("right"), past_key_values=EncoderDecoderCache(Cache(), Cache()))
    assert_same(logits, generated_logits(eager, batch("right")))


def test_bad_arguments(models):
    with pytest.raises(ValueError, match="offloading"):
        Cache(offloading=True)
    with pytest.raises(TypeError, match="config must be"):
        Cache(models[1])
