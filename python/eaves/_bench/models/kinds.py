"""Loads a model and chooses the jobs that suit its kind."""

import functools
import os
from typing import Any

import torch
import transformers

import eaves.transformers
from eaves._bench.errors import UsageError, one_line
from eaves._bench.models import decoder, encoder
from eaves._bench.models.job import STOCK, Jobs


def jobs_of(name: str, context: int | None) -> Jobs:
    eaves.transformers.register()
    library: Any = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    try:
        config = library.AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        where = "" if os.path.isdir(name) else "there is no such folder, and as a name on the hub it gave "
        raise UsageError(f"cannot load the model {name!r}: {where}{one_line(error)}") from error
    generates = any(x.endswith(("ForCausalLM", "LMHeadModel")) for x in config.architectures or ())

    @functools.cache
    def load(side: str, dtype: torch.dtype) -> Any:
        kind = library.AutoModelForCausalLM if generates else library.AutoModel
        model = kind.from_pretrained(name, attn_implementation=side, dtype=dtype).eval()
        model = model.get_encoder() if config.is_encoder_decoder and not generates else model
        if side != STOCK:
            # Where its weights happen to lie in memory changes a model's speed by several per cent.
            model.load_state_dict(load(STOCK, dtype).state_dict(), assign=True)
        return model

    torch.manual_seed(0)
    if generates:
        return decoder.jobs(load, _fitted(config, context, decoder.CONTEXT, decoder.FOLLOW_UP))
    takes = load(STOCK, torch.float32).main_input_name
    if takes == "input_ids":
        return encoder.text_jobs(load, config, _fitted(config, context, encoder.CONTEXT, 0))
    if context is not None:
        raise UsageError(f"--context is for text models, and {name} takes {takes}")
    if takes == "pixel_values" and hasattr(config, "image_size"):
        return encoder.image_jobs(load, config)
    if takes == "input_features" and hasattr(config, "num_mel_bins"):
        return encoder.speech_jobs(load, config)
    raise UsageError(f"{name} takes {takes}; there are jobs for text, image and Whisper-like models only")


def _fitted(config: Any, asked: int | None, default: int, to_follow: int) -> int:
    """The context's length, which with `to_follow` more tokens must fit the model's positions."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    context = asked or default
    if positions is None or context + to_follow <= positions:
        return context
    if asked is None and positions > to_follow:
        return int(positions - to_follow)
    needed = f"{context} tokens and {to_follow} to follow" if to_follow else f"{context} tokens"
    raise UsageError(f"--context: the model has {positions} positions, too few for {needed}")
