"""The jobs of a language model. Both sides are fed the same random tokens, so that their logits compare."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

import eaves.transformers
from eaves._bench.models.job import EAVES, STOCK, Job, Jobs, Run

CONTEXT, FOLLOW_UP = 4000, 128
_DECODE_STEPS, _CHAT_PROMPT = 16, 32


def jobs(load: Callable[[str, torch.dtype], Any], context: int) -> Jobs:
    stock = load(STOCK, torch.float32)
    new_stock_cache: Any = transformers.DynamicCache
    tokens = torch.randint(stock.config.get_text_config().vocab_size, (1, context + FOLLOW_UP))
    prompt, follow_up = tokens[:, :context], tokens[:, context:]
    steps = torch.split(follow_up[:, -_DECODE_STEPS:], 1, dim=1)
    parameters = inspect.signature(stock.forward).parameters
    cache_keyword = "cache" if "cache" in parameters else "past_key_values"  # before transformers renamed it
    # As in `generate`, only the last position's logits are computed.
    options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in parameters else {})

    @functools.cache
    def history() -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each layer's keys and values for the prompt, computed once for all jobs and both sides."""
        cache = new_stock_cache()
        stock(prompt, **{cache_keyword: cache}, **options)
        return [(layer.keys, layer.values) for layer in cache.layers]

    def feeding(
        chunks: Sequence[torch.Tensor], *, cached: bool, dtype: torch.dtype = torch.float32, **extra: Any
    ) -> Callable[[str], Run]:
        def prepare(side: str) -> Run:
            model = load(side, dtype)
            cache = (eaves.transformers.Cache if side == EAVES else new_stock_cache)(config=model.config)
            for layer, (keys, values) in enumerate(history() if cached else ()):
                cache.update(keys.to(dtype), values.to(dtype), layer)
            forward = functools.partial(model, **{cache_keyword: cache}, **options, **extra)
            return lambda: torch.cat([forward(chunk).logits[:, -1] for chunk in chunks])

        return prepare

    one_pad = torch.ones_like(prompt)
    one_pad[0, 0] = 0
    decode = feeding(steps, cached=True)
    decode_work = f"{_DECODE_STEPS} steps on {context} cached"
    return {
        "prefill": Job(f"{context} tokens", feeding([prompt], cached=False)),
        "one-pad": Job(
            f"{context} tokens, one a pad", feeding([prompt], cached=False, attention_mask=one_pad)
        ),
        "follow-up": Job(f"{FOLLOW_UP} tokens on {context} cached", feeding([follow_up], cached=True)),
        "decode": Job(decode_work, decode),
        "decode-bf16": Job(
            decode_work, feeding(steps, cached=True, dtype=torch.bfloat16), in_f32=lambda: decode(STOCK)()
        ),
        "chat": Job(
            f"{_CHAT_PROMPT} tokens, then {_DECODE_STEPS} steps",
            feeding([follow_up[:, :_CHAT_PROMPT], *steps], cached=False),
        ),
    }
