"""`register` and `unregister`."""

import copy
import functools
import pickle
import sys

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from eaves import _native
from eaves.transformers import Cache, register, report, unregister
from packed_inputs import alone, packed
from tiny_models import (
    SPECIAL_LAYERS,
    assert_same,
    batch,
    eager_and_eaves,
    generated_logits,
    needs_recent_transformers,
    tiny_config,
)

REFUSED = pytest.raises(RuntimeError, match=r"after eaves\.transformers\.unregister\(\)")


@pytest.fixture(autouse=True)
def registered_afterwards():
    with torch.no_grad():
        yield
    register()


def hybrids():
    """They have linear and latent layers."""
    kinds = ["linear_attention", "full_attention"]
    return eager_and_eaves(
        tiny_config("kimi_linear", SPECIAL_LAYERS, layer_types=kinds, num_key_value_heads=4)
    )


def attributes():
    """Every function and property in transformers' loaded modules, classes and two interfaces."""
    spaces = {
        kind.__name__: kind._global_mapping
        for kind in (transformers.AttentionInterface, transformers.AttentionMaskInterface)
    }
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers."):
            spaces[name] = vars(module)
            classes = (x for x in vars(module).values() if issubclass(type(x), type) and x.__module__ == name)
            spaces |= {f"{name}.{kind.__name__}": vars(kind) for kind in classes}
    return {
        (space, name): value
        for space, names in spaces.items()
        for name, value in names.items()
        if callable(value) or isinstance(value, property)
    }


def changes(before, after):
    return {name for key in before | after if before.get(key) is not after.get(key) for name in key[1:]}


@needs_recent_transformers
def test_transformers_is_restored_exactly():
    models = hybrids()
    unregister()
    before = attributes()
    assert not [key for key, x in before.items() if "/eaves/" in str(getattr(x, "__code__", ""))]
    register()
    patched = attributes()
    assert changes(before, patched) >= {
        *("eaves", "post_init", "set_attn_implementation", "__setstate__", "_attn_implementation", "reset"),
        *("generate", "switch_to_cb_friendly_attn", "forward", "expand_kv", "chunk_kimi_delta_attention"),
    }
    register()
    models[1].set_attn_implementation("eaves")
    assert not changes(patched, attributes())
    for _ in range(2):
        unregister()
        assert not changes(before, attributes())


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_a_model_that_still_has_eaves_fails_until_it_chooses_again(model_type):
    """BLOOM computes attention itself, and would do so with no causal mask."""
    eager, ours = eager_and_eaves(tiny_config(model_type))
    ids = batch()["input_ids"]
    unregister()
    for call in (ours, ours.generate, ours.base_model.forward, copy.deepcopy(ours)):
        with REFUSED:
            call(ids)
    with pytest.raises(ValueError, match="eaves"):
        AutoModelForCausalLM.from_config(tiny_config(model_type), attn_implementation="eaves")
    ours.config._attn_implementation = "eager"
    assert torch.equal(ours(ids).logits, eager(ids).logits)
    assert_same(generated_logits(ours, batch(), cache=Cache()), generated_logits(eager, batch()))


def test_models_that_exist_are_served_after_registering_again():
    eager, ours = eager_and_eaves(tiny_config("gpt_bigcode"))
    stored = pickle.dumps(ours)
    unregister()
    twin = copy.deepcopy(ours)
    register()
    for model in (ours, twin):
        assert_same(model(**packed("positions"))[0], alone(eager))
    assert b"_patches" not in pickle.dumps(ours)

    unregister()
    for model in (ours, twin):
        model.config._attn_implementation = "eager"
    unpickled = pickle.loads(stored)
    register()
    assert_same(unpickled(**packed("positions"))[0], alone(eager))


@needs_recent_transformers
def test_so_are_their_linear_and_latent_layers(monkeypatch):
    (eager, ours), calls, rule = hybrids(), [], _native.gated_delta_rule
    monkeypatch.setattr(_native, "gated_delta_rule", lambda *arguments: calls.append(1) or rule(*arguments))
    unregister()
    register()
    assert_same(generated_logits(ours, batch()), generated_logits(eager, batch()))
    assert calls and "latent attention on eaves:" in report(ours)


def test_a_later_patch_by_other_code_stays(monkeypatch):
    register()
    ours = transformers.PreTrainedModel.post_init
    theirs = functools.wraps(ours)(lambda model: ours(model))
    monkeypatch.setattr(transformers.PreTrainedModel, "post_init", theirs)
    unregister()
    assert transformers.PreTrainedModel.post_init is theirs
    AutoModelForCausalLM.from_config(tiny_config("llama"))
    assert "eaves" not in transformers.AttentionInterface()
    monkeypatch.undo()
    transformers.PreTrainedModel.post_init = ours.__wrapped__
