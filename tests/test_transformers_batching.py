"""`generate_batch` on a model loaded with `"eaves"`."""

import pytest
import torch
import transformers

from eaves._torch import ragged
from eaves.transformers._attention.batching import KEYWORD
from eaves.transformers._attention.function import attention_forward
from tiny_models import eager_and_eaves, needs_recent_transformers, tiny_config

pytestmark = needs_recent_transformers

PROMPTS = [list(range(3, 3 + count)) for count in (3, 21, 9, 40, 1)]


def tokens(model):
    settings = transformers.GenerationConfig(max_new_tokens=7, do_sample=False, eos_token_id=-1)
    # Long prompts are cut into parts, which share steps with other requests' decoding.
    batching = transformers.ContinuousBatchingConfig(
        page_size=8, num_blocks=64, max_batch_tokens=16, auto_switch_to_flash=False
    )
    results = model.generate_batch(PROMPTS, settings, batching, warmup=False)
    by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [by_prompt[tuple(prompt)] for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("model_type", "overrides", "stock"),
    [
        ("llama", {}, "sdpa"),
        ("qwen3", {}, "sdpa"),
        ("mistral", {}, "sdpa"),  # a window in each layer
        ("gemma2", {"attn_logit_softcapping": None}, "eager"),  # and in every other
        ("gpt_oss", {}, "eager"),  # sinks
    ],
)
def test_the_tokens_are_the_same(model_type, overrides, stock, monkeypatch):
    theirs, ours = eager_and_eaves(tiny_config(model_type, **overrides))
    theirs.set_attn_implementation(stock)
    requests, attend = [], ragged.attention_varlen

    def spy(q, k, v, cu_q, cu_k, **options):
        assert not {"mask", "bias"} & options.keys()
        requests.append(len(cu_q) - 1)
        return attend(q, k, v, cu_q, cu_k, **options)

    monkeypatch.setattr(ragged, "attention_varlen", spy)
    expected = tokens(theirs)
    assert [len(each) for each in expected] == [7] * len(PROMPTS)
    assert not requests
    assert tokens(ours) == expected
    assert max(requests) > 1
    assert ours.config._attn_implementation == "eaves"


def test_a_softcap_counts_as_it_does_in_generate():
    config = tiny_config("gemma2", attn_logit_softcapping=0.5, query_pre_attn_scalar=1)
    eager, ours = eager_and_eaves(config)
    for prompt, got in zip(PROMPTS, tokens(ours), strict=True):
        expected = eager.generate(
            torch.tensor([prompt]), max_new_tokens=7, do_sample=False, eos_token_id=None
        )
        assert got == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("name", ["attention_mask", "position_bias", "sinks"])
def test_what_a_layer_adds_to_the_scores_is_refused_and_not_dropped(name):
    x, extras = torch.ones(1, 1, 2, 4), {name: torch.zeros(1, 1, 2, 1), KEYWORD: []}
    with pytest.raises(ValueError, match="cannot batch Identity continuously"):
        attention_forward(torch.nn.Identity(), x, x, x, **extras)
