"""Steps over a cache that holds packed documents, against eager attention on the last document alone."""

import copy
import json
import pickle

import pytest
import torch
from transformers import DynamicCache, StaticCache

from eaves.transformers import Cache
from tiny_models import (
    assert_same,
    batch,
    compiled,
    eager_and_eaves,
    generated_logits,
    needs_recent_transformers,
    tiny_config,
    using,
)

IDS = batch(length=20)["input_ids"][:1]
POSITIONS = torch.cat([torch.arange(5), torch.arange(7)])[None]
LABELS = torch.tensor([[0] * 5 + [1] * 7])
CACHES = {
    "dynamic": lambda config: DynamicCache(config=config),
    "static": lambda config: StaticCache(config=config, max_cache_len=24),
    "ours": Cache,
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def llamas():
    return eager_and_eaves(tiny_config("llama"))


def run(model, cache, first, end, **marks):
    marks = {name: torch.as_tensor(mark) for name, mark in marks.items()}
    return model(IDS[:, first:end], **using(cache), use_cache=True, **marks).logits


def after_prompt(model, kind="dynamic"):
    cache = CACHES[kind](model.config)
    run(model, cache, 0, 12, position_ids=POSITIONS)
    return cache


def alone(eager, first, end, kept=1):
    return eager(IDS[:, first:end]).logits[:, -kept:]


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "llama4_text"])
def test_steps_go_on_with_the_last_document_or_begin_another(model_type, kind):
    eager, ours = eager_and_eaves(
        tiny_config(model_type, **{"sliding_window": 9} if model_type == "gemma2" else {})
    )
    cache = after_prompt(ours, kind)
    assert_same(run(ours, cache, 12, 13, position_ids=[[7]]), alone(eager, 5, 13))
    assert_same(run(ours, cache, 13, 15), alone(eager, 5, 15, 2))
    got = run(ours, cache, 15, 18, position_ids=[[10, 0, 1]])
    assert_same(got, torch.cat([alone(eager, 5, 16), alone(eager, 16, 18, 2)], 1))
    assert_same(run(ours, cache, 18, 19, attention_mask=[[1] * 19]), alone(eager, 16, 19))
    assert_same(run(ours, cache, 19, 20, position_ids=[[0]]), alone(eager, 19, 20))


def test_a_step_stays_in_the_pages(llamas):
    cache = after_prompt(llamas[1], "ours")
    run(llamas[1], cache, 12, 13)
    assert cache.report() == "layers 0, 1: pages"


@pytest.mark.parametrize(
    "marks",
    [
        {"seq_idx": [[0, 0, 1, 1]]},
        {"seq_idx": [[0] * 7 + [1] * 2]},
        {"cu_seq_lens_q": [0, 2, 4], "cu_seq_lens_k": [0, 7, 9]},
    ],
)
def test_marks_over_a_plain_cache(llamas, marks):
    (eager, ours), cache = llamas, DynamicCache()
    run(ours, cache, 0, 5)
    assert cache.get_seq_length() == 5 and getattr(cache, "_eaves_packed", None) is None
    assert_same(run(ours, cache, 5, 9, **marks), torch.cat([alone(eager, 0, 7, 2), alone(eager, 7, 9, 2)], 1))


@pytest.mark.parametrize(("label", "first"), [(4, 5), (9, 12)])
def test_a_label_goes_on_or_is_new(llamas, label, first):
    (eager, ours), cache = llamas, DynamicCache()
    run(ours, cache, 0, 12, seq_idx=LABELS + 3)
    assert_same(run(ours, cache, 12, 13, seq_idx=[[label]]), alone(eager, first, 13))


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"seq_idx": [[0, 0]]}, "only the last can go on"),
        ({"seq_idx": LABELS}, "a label for each new token"),
        ({"seq_idx": [[0] * 3 + [1] * 11]}, "saw each other"),
        ({"cu_seq_lens_q": [0, 1, 2]}, "must rise from 0"),
        ({"cu_seq_lens_q": [0, 1, 2], "cu_seq_lens_k": [0, 5, 14]}, "the same document"),
    ],
)
def test_marks_that_the_cache_cannot_follow_leave_it_as_it_was(llamas, marks, message):
    (eager, ours), cache = llamas, after_prompt(llamas[1])
    with pytest.raises(ValueError, match=message):
        run(ours, cache, 12, 14, **marks)
    assert_same(run(ours, cache, 12, 13), alone(eager, 5, 13))


@pytest.mark.parametrize("kind", ["dynamic", "ours"])
def test_copies_and_crops(llamas, kind):
    (eager, ours), cache = llamas, after_prompt(llamas[1], kind)
    assert json.loads(json.dumps(cache._eaves_packed)) == cache._eaves_packed
    for twin in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        assert_same(run(ours, twin, 12, 13), alone(eager, 5, 13))
    cache.crop(-4)
    assert_same(run(ours, cache, 8, 9), alone(eager, 5, 9))
    cache.crop(-6)
    assert_same(run(ours, cache, 3, 7), alone(eager, 0, 7, 4))
    assert_same(run(ours, cache, 7, 8), alone(eager, 0, 8))


@pytest.mark.parametrize("kind", ["static", "ours"])
def test_a_reset_forgets_the_documents(llamas, kind):
    (eager, ours), cache = llamas, after_prompt(llamas[1], kind)
    cache.reset()
    run(ours, cache, 0, 12)
    assert_same(run(ours, cache, 12, 13), alone(eager, 0, 13))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}])
def test_generation_goes_on_with_the_last_document(llamas, options):
    eager, ours = llamas
    got = generated_logits(ours, {"input_ids": IDS[:, :12], "position_ids": POSITIONS}, **options)
    assert_same(got, generated_logits(eager, {"input_ids": IDS[:, 5:12]}, **options))


def test_generation_with_a_static_cache_refuses_the_second_step(llamas):
    (eager, ours), static = llamas, {"cache_implementation": "static"}
    inputs = {"input_ids": IDS[:, :12], "position_ids": POSITIONS}
    assert_same(generated_logits(ours, inputs, 1, **static), alone(eager, 5, 12))
    with pytest.raises(ValueError, match="mask was made before the pass"):
        generated_logits(ours, inputs, **static)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}])
def test_a_padded_prompt_in_parts_is_not_packed(llamas, options):
    (eager, ours), options = llamas, options | {"prefill_chunk_size": 3}
    assert_same(generated_logits(ours, batch("left"), **options), generated_logits(eager, batch("left")))


def test_rows_that_are_cut_differently_close_the_cache(llamas):
    (_, ours), cache = llamas, DynamicCache()
    ids, positions = IDS.expand(2, -1), torch.cat([POSITIONS, torch.arange(12)[None]])
    ours(ids[:, :12], position_ids=positions, **using(cache))
    with pytest.raises(ValueError, match="rows are cut in different places"):
        ours(ids[:, 12:13], **using(cache))


def test_an_interrupted_pass_closes_the_cache():
    (_, ours), cache = eager_and_eaves(tiny_config("llama")), DynamicCache()
    with ours.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        run(ours, cache, 0, 12, position_ids=POSITIONS)
    with pytest.raises(ValueError, match="did not end"):
        run(ours, cache, 12, 13)


@needs_recent_transformers
@pytest.mark.parametrize("kind", ["dynamic", "ours"])
def test_documents_that_ran_one_at_a_time_close_the_cache_until_it_is_reset(kind):
    eager, ours = eager_and_eaves(tiny_config("lfm2", layer_types=["conv", "full_attention"]))
    cache = after_prompt(ours, kind)
    with pytest.raises(ValueError, match=r"one at a time, as layers\.0\.conv\.conv"):
        run(ours, cache, 12, 13)
    cache.reset()
    run(ours, cache, 0, 5)
    with pytest.raises(ValueError, match="over a cache that is not empty"):
        run(ours, cache, 5, 7, position_ids=[[0, 1]])
    assert_same(run(ours, cache, 5, 6), alone(eager, 0, 6))


@needs_recent_transformers
def test_a_compiled_prompt_closes_the_cache_only_if_it_is_packed(tmp_path):
    eager, ours = eager_and_eaves(tiny_config("llama", num_hidden_layers=1))
    graph, cache = compiled(ours, "eager"), DynamicCache(config=ours.config)
    run(graph, cache, 0, 12, position_ids=torch.arange(12)[None])
    assert_same(run(ours, cache, 12, 13), alone(eager, 0, 13))
    with pytest.raises(ValueError, match="a compiled pass put them there"):
        run(ours, after_prompt(graph), 12, 13)
    assert_same(run(graph, after_prompt(ours), 12, 13), alone(eager, 5, 13))
    after_prompt(graph, "ours").save(tmp_path / "cache")
    with pytest.raises(ValueError, match="a compiled pass put them there"):
        run(ours, Cache.load(tmp_path / "cache"), 12, 13)


@pytest.mark.parametrize("kind", ["dynamic", "ours"])
def test_a_cache_that_is_made_of_another_knows_its_documents(llamas, kind):
    eager, ours = llamas
    cache = Cache(after_prompt(ours, kind), ours.config)
    assert_same(run(ours, cache, 12, 13, position_ids=[[7]]), alone(eager, 5, 13))
