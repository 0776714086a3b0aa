"""The hook around a model's forward pass."""

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, EncoderDecoderCache

from eaves.transformers import Cache
from tiny_models import batch, eager_and_eaves, tiny_config, using


class Listening(Cache):
    heard = ()

    def _begin_pass(self, model):
        self.heard += (type(model).__name__,)
        super()._begin_pass(model)

    def _end_pass(self):
        self.heard += ("end",)
        super()._end_pass()


@torch.no_grad()
def test_a_cache_hears_of_the_outermost_pass_and_of_its_normal_end():
    (eager, ours), cache = eager_and_eaves(tiny_config("llama")), Listening()
    ids = batch()["input_ids"]
    ours(ids, **using(cache))
    eager(ids, **using(cache))
    ours.model.forward(ids, None, None, cache)
    with pytest.raises(IndexError):
        ours(ids + 1000, **using(cache))
    assert cache.heard == ("LlamaForCausalLM", "end", "LlamaModel", "end", "LlamaForCausalLM")


@torch.no_grad()
def test_both_caches_of_an_encoder_decoder_hear():
    _, ours = eager_and_eaves(tiny_config("bart"), AutoModelForSeq2SeqLM)
    caches = Listening(), Listening()
    ours(**batch(), **using(EncoderDecoderCache(*caches)))
    assert [cache.heard for cache in caches] == [("BartForConditionalGeneration", "end")] * 2
