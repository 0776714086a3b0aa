"""A `Cache` after a change that stopped part-way: it gives the model's own logits, or an error."""

import contextlib
import copy
import functools
import itertools
import pickle
import sys
from pathlib import Path

import pytest
import torch
from transformers import DynamicCache

import eaves.transformers
import tiny_families
from eaves.transformers import Cache
from tiny_models import (
    assert_same,
    batch,
    compiled,
    eager_and_eaves,
    needs_recent_transformers,
    skip_without_special_layers,
    tiny_config,
    using,
)

TOKENS = batch(length=14)["input_ids"]
STEPS = (slice(7), slice(7, 8), slice(8, 11), slice(11, 12))
LINEAR, FULL = "linear_attention", "full_attention"
SETTINGS = {
    "llama": {},
    "gemma2": {},
    "qwen3_5_text": {"layer_types": [LINEAR, FULL, LINEAR], "linear_num_value_heads": 16},
}
STOPPED = pytest.raises(RuntimeError, match="interrupted or failed")


@functools.cache
def models(name):
    if "layer_types" in SETTINGS[name]:
        skip_without_special_layers()
    return eager_and_eaves(tiny_config(name, num_hidden_layers=3, **SETTINGS[name]))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def logits(model, cache, *steps):
    return [model(TOKENS[:, step], **using(cache)).logits for step in steps]


def expected(name):
    eager = models(name)[0]
    return logits(eager, DynamicCache(config=eager.config), *STEPS)


def interrupt(*_):
    raise KeyboardInterrupt


def cut_short(model, cache, step, module):
    with module.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        logits(model, cache, step)


def through_a_file(cache, folder):
    cache.save(folder / "cache")
    return Cache.load(folder / "cache")


@pytest.mark.parametrize("done", [0, 1, 2])
@pytest.mark.parametrize("layer", [1, 2])
@pytest.mark.parametrize("ours", [False, True], ids=["eager", "eaves"])
@pytest.mark.parametrize("name", SETTINGS)
def test_an_interrupt_between_layers_is_an_error_until_reset(name, ours, layer, done, tmp_path):
    model = models(name)[ours]
    cache = Cache(None if name == "llama" else model.config)
    logits(model, cache, *STEPS[:done])
    cut_short(model, cache, STEPS[done], model.model.layers[layer])
    for twin in (
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: through_a_file(x, tmp_path),
    ):
        with STOPPED:
            logits(model, twin(cache), STEPS[done])
    for attempt in (model, models(name)[not ours], model):
        with STOPPED:
            logits(attempt, cache, STEPS[done])
    cache.reset()
    assert_same(logits(model, cache, *STEPS), expected(name))


@pytest.mark.parametrize("dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize("ours", [False, True], ids=["eager", "eaves"])
@pytest.mark.parametrize("way", ["the pass", "more", "by hand"])
def test_a_crop_takes_an_interrupted_pass_back(way, ours, dtype):
    model, cache = models("llama")[ours], Cache(dtype=dtype)
    logits(model, cache, *STEPS[:2])
    cut_short(model, cache, STEPS[2], model.model.layers[2])
    for call in (lambda: logits(model, cache, STEPS[2]), lambda: cache.crop(-2)):
        with pytest.raises(RuntimeError, match=r"crop\(-3\)"):
            call()
    if way == "by hand":
        for layer in cache.layers[:2]:
            layer.crop(-3)
    else:
        cache.crop(-4 if way == "more" else -3)
    done = 1 if way == "more" else 2
    assert_same(logits(model, cache, *STEPS[done:]), expected("llama")[done:])


def test_a_cache_that_is_made_of_an_interrupted_one_is_refused():
    _, ours = models("llama")
    logits(ours, cache := Cache(), STEPS[0])
    cut_short(ours, cache, STEPS[1], ours.model.layers[1])
    with STOPPED:
        Cache(cache, ours.config, dtype=torch.float16)


def test_an_interrupt_after_the_last_layer_counts_and_one_before_the_first_does_not():
    model, cache = models("llama")[1], Cache()
    logits(model, cache, STEPS[0])
    cut_short(model, cache, STEPS[1], model.model.layers[0])
    assert_same(logits(model, cache, STEPS[1]), expected("llama")[1:2])
    cut_short(model, cache, STEPS[2], model.lm_head)
    with STOPPED:
        logits(model, cache, STEPS[2])


@pytest.mark.parametrize("ours", [False, True], ids=["eager", "eaves"])
def test_an_interrupt_that_makes_pruned_layers_level_is_noticed(ours):
    model, cache = models("llama")[ours], Cache()
    logits(model, cache, STEPS[0])
    cache.layers[0].crop(-1)
    cut_short(model, cache, STEPS[1], model.model.layers[1])
    assert {layer.get_seq_length() for layer in cache.layers} == {7}
    with STOPPED:
        logits(model, cache, STEPS[1])


@pytest.mark.parametrize("ours", [False, True], ids=["eager", "eaves"])
def test_an_interrupt_between_the_two_states_of_a_last_linear_layer(ours):
    model = models("qwen3_5_text")[ours]
    logits(model, cache := Cache(model.config), STEPS[0])
    stock = cache.update_recurrent_state
    cache.update_recurrent_state = lambda state, index: interrupt() if index == 2 else stock(state, index)
    with pytest.raises(KeyboardInterrupt):
        logits(model, cache, STEPS[1])
    del cache.update_recurrent_state
    with STOPPED:
        logits(model, cache, STEPS[1])


def test_a_compiled_step_notices_an_earlier_interrupt():
    model, cache = models("llama")[1], Cache()
    logits(model, cache, STEPS[0])
    cut_short(model, cache, STEPS[1], model.model.layers[1])
    torch.compiler.reset()
    new = torch.zeros(2, 2, 1, 8)
    with STOPPED:
        torch.compile(lambda: [cache.update(new, new, index) for index in (0, 1)], backend="eager")()


@needs_recent_transformers
def test_steps_that_change_recurrent_states_in_place_are_not_taken_for_interrupted():
    eaves.transformers.register()
    eager, _ = tiny_families.build("zamba")
    want = logits(eager, DynamicCache(config=eager.config), *STEPS)
    assert_same(logits(eager, Cache(eager.config), *STEPS), want)


@functools.cache
def looping_models():
    """Dory writes its cache's layers 0, 1, 4, 2 and 3, in that order."""
    skip_without_special_layers()
    loop = {"num_hidden_layers": 4, "n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 2}
    eager, ours = eager_and_eaves(tiny_config("dory", layer_types=[FULL] * 4, **loop))
    return eager, ours, logits(eager, DynamicCache(config=eager.config), *STEPS)


@pytest.mark.parametrize("way", ["eager", "eaves", "compiled"])
def test_a_model_that_jumps_back_to_a_skipped_layer_is_not_taken_for_interrupted(way, tmp_path):
    eager, ours, want = looping_models()
    model = eager if way == "eager" else ours
    logits(model, cache := Cache(model.config), *STEPS[:2])
    cache.save(tmp_path / "cache")
    cache = Cache.load(tmp_path / "cache", model.config)
    assert_same(logits(compiled(model, "eager") if way == "compiled" else model, cache, *STEPS[2:]), want[2:])


@pytest.mark.parametrize("done", [0, 2])
@pytest.mark.parametrize("layer", [1, 2, 3])
@pytest.mark.parametrize("ours", [False, True], ids=["eager", "eaves"])
def test_an_interrupt_before_or_after_such_a_jump_is_noticed(ours, layer, done, tmp_path):
    model, want = looping_models()[ours], looping_models()[2]
    logits(model, cache := Cache(model.config), *STEPS[:done])
    cut_short(model, cache, STEPS[done], model.model.layers[layer])
    for twin in (copy.deepcopy, lambda x: through_a_file(x, tmp_path)):
        with STOPPED:
            logits(model, twin(cache), STEPS[done])
    if ours:
        cache.crop(-len(TOKENS[0, STEPS[done]]))
        assert_same(logits(model, cache, *STEPS[done:]), want[done:])


@contextlib.contextmanager
def interrupted_at(line):
    """At the line of that number, among those that run in eaves' or transformers' cache."""
    count, before = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if event == "line" and next(count) == line:
            interrupt()
        path = Path(frame.f_code.co_filename)
        return trace if path.parent.name == "_caches" or path.name == "cache_utils.py" else None

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def states(tokens):
    return torch.arange(2.0 * tokens * 4).view(2, 1, tokens, 4)


CHANGES = {
    "update": lambda cache: cache.update(states(2), -states(2), 0),
    "crop": lambda cache: cache.crop(-1),
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([1, 0])),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("way", ["pages", "tensors", "dtype", "sliding"])
def test_an_interrupt_at_any_line_leaves_all_of_a_change_or_none_or_an_error(way, change):
    def new():
        window = torch.tensor([9]) if way == "sliding" else None
        cache = Cache([(states(3), -states(3), window)] * 2, dtype=torch.half if way == "dtype" else None)
        returned = [cache.update(states(1), -states(1), index)[0] for index in (0, 1)]
        if way == "tensors":
            torch.cat(returned)
        return cache

    def contents(cache):
        shown = [cache.update(states(1), -states(1), index) for index in (0, 1)]
        return [cache.get_seq_length(), *(x.tolist() for pair in shown for x in pair)]

    change(changed := new())
    outcomes, errors = [contents(new()), contents(changed)], 0
    for line in itertools.count():
        cache = new()
        with contextlib.suppress(KeyboardInterrupt):
            with interrupted_at(line):
                change(cache)
            break
        try:
            assert contents(cache) in outcomes
        except RuntimeError as error:
            errors += "interrupted" in str(error)
            assert "interrupted" in str(error)
    assert errors


@pytest.mark.parametrize("dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize("recording", [False, True])
@pytest.mark.parametrize(
    ("name", "kinds"),
    [("gemma2", [FULL, "sliding_attention"]), ("lfm2", [FULL, "conv"]), ("qwen3_5_text", [FULL, LINEAR])],
)
def test_a_crop_that_a_layer_cannot_follow_changes_none(name, kinds, recording, dtype):
    if recording or name != "gemma2":
        skip_without_special_layers()
    eager, ours = eager_and_eaves(tiny_config(name, layer_types=kinds, linear_num_value_heads=16))
    logits(ours, cache := Cache(ours.config, dtype=dtype), STEPS[0])
    if recording:
        cache.activate_past_recording()
    logits(ours, cache, STEPS[1])
    with pytest.raises((RuntimeError, ValueError), match="crop"):
        cache.crop(-4)
    assert_same(logits(ours, cache, STEPS[2])[0], eager(TOKENS).logits[:, STEPS[2]])
