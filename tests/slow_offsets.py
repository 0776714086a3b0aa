"""A real model whose keys share a large offset. pytest runs this file only by name."""

import torch
import transformers
from transformers import AutoTokenizer

from eaves.transformers import Cache
from test_pretrained import SENTENCES, load
from tiny_models import using


@torch.no_grad()
def test_an_8_bit_cache_keeps_a_model_whose_keys_share_an_offset():
    name = "EleutherAI/pythia-70m"
    model = load(transformers.AutoModelForCausalLM, name, attn_implementation="eaves")
    tokens = AutoTokenizer.from_pretrained(name)(" ".join(SENTENCES * 3), return_tensors="pt").input_ids
    exact, default, uncentred = (
        model(tokens, **using(cache)).logits[0].log_softmax(-1)
        for cache in (Cache(), Cache(dtype="q8_0"), Cache(dtype="q8_0", center_k=False))
    )
    divergences = [(exact.exp() * (exact - other)).sum(-1).mean() for other in (default, uncentred)]
    assert divergences[0] < 0.05 < divergences[1]
