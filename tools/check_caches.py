"""Checks `eaves.transformers.Cache` on every causal model that the installed transformers can build small.

A bare, loaded or interrupted cache must give the logits of the model's own cache, or an error. Give it the
names of some families, or none for all. It takes some minutes.
"""

import copy
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import eaves.transformers
from eaves.transformers import Cache
from tiny_models import tiny_config

TOKENS = torch.randint(3, 99, (1, 14), generator=torch.Generator().manual_seed(0))
STEPS = (slice(7), slice(7, 8), slice(8, 9), slice(9, 13), slice(13, 14))
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16}
LATENT = {"num_key_value_heads": 4}
SETTINGS = {
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], HYBRID),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"], LATENT),
    **dict.fromkeys(["axk1", "axk2", "longcat_flash", "minicpm3", "sarvam_mla", "youtu"], LATENT),
    "kimi_linear": LATENT | {"layer_types": ["linear_attention", "full_attention"]},
    "bamba": {"attn_layer_indices": [0], "mamba_n_heads": 4, "mamba_d_head": 16},
    "zamba2": {"layers_block_type": ["hybrid", "linear_attention"], "n_mamba_heads": 2},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 32, "attention_window_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["full_attention", "conv"]},
}
MOST_PARAMETERS = 30_000_000


def build(config, implementation):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=implementation).eval()


def logits(model, cache, steps=STEPS):
    return [model(TOKENS[:, step], past_key_values=cache, use_cache=True).logits for step in steps]


def agree(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return all(torch.allclose(a, b, rtol=1e-3, atol=1e-3, equal_nan=True) for a, b in pairs)


def interrupt(*_):
    raise KeyboardInterrupt


def faults(config, model, expected, path):
    if not agree(logits(model, Cache(model.config)), expected):
        yield "a configured cache gives other logits"
    try:
        if not agree(logits(model, Cache()), expected):
            yield "a bare cache gives other logits"
    except ValueError as error:
        if "Cache(model.config)" not in str(error):
            raise

    logits(model, cache := Cache(model.config), STEPS[:2])
    try:
        cache.save(path)
    except ValueError as error:
        print(f"  not saved: {error}")
    else:
        again = build(config, model.config._attn_implementation)
        if not agree(logits(again, Cache.load(path, config), STEPS[2:]), expected[2:]):
            yield "a loaded cache gives other logits"

    if cache._is_partial and model.config._attn_implementation != "eaves":
        return  # An interrupt may leave the model's own states changed, and the cache as it was.
    stacks = [x for x in model.get_decoder().modules() if isinstance(x, torch.nn.ModuleList)]
    for index, layer in enumerate(stacks[0] if stacks else ()):
        for done in (0, 2):
            logits(model, cache := Cache(model.config), STEPS[:done])
            with layer.register_forward_pre_hook(interrupt):
                try:
                    logits(model, cache, STEPS[done : done + 1])
                    continue
                except KeyboardInterrupt:
                    pass
            # Without eaves' hook, a pass that every layer of the cache has seen counts as done.
            lengths = {int(x.get_seq_length()) for x in cache.layers if hasattr(x, "get_seq_length")}
            done += model.config._attn_implementation != "eaves" and lengths == {STEPS[done].stop}
            try:
                if not agree(logits(model, cache, STEPS[done:]), expected[done:]):
                    yield f"other logits after an interrupt before layer {index} of pass {done}"
            except RuntimeError as error:
                if "interrupted" not in str(error):
                    print(f"  interrupted before layer {index} of pass {done}: {error!s:.100}")


@torch.no_grad()
def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    eaves.transformers.register()
    checked, failed = 0, []
    for family in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        for implementation in ("eaves", "eager"):
            try:
                config = tiny_config(family, **SETTINGS.get(family, {}))
                with torch.device("meta"):
                    if build(config, implementation).num_parameters() > MOST_PARAMETERS:
                        raise ValueError("too large")
                model = build(config, implementation)
                expected = logits(model, own := DynamicCache(config=model.config))
                if not any(own.get_seq_length(index) for index in range(len(own))):
                    raise ValueError("it does not use the cache")
            except Exception as error:
                print(f"{family} on {implementation}: left out, {error!s:.60}".splitlines()[0], flush=True)
                continue
            try:
                with tempfile.TemporaryDirectory() as folder:
                    found = list(faults(config, model, expected, Path(folder) / "cache"))
            except Exception as error:
                found = [f"{type(error).__name__}: {error!s:.200}"]
            print(f"{family} on {implementation}: {'; '.join(found) or 'ok'}", flush=True)
            checked, failed = checked + 1, failed + [family] * bool(found)
    print(f"{checked} checked, {len(failed)} failed: {' '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
