"""The jobs of encoders of text, images and speech, on random inputs."""

from collections.abc import Callable
from typing import Any

import torch

from eaves._bench.models.job import Job, Jobs, Run

Load = Callable[[str, torch.dtype], Any]
CONTEXT = 128
_TEXTS, _IMAGES = 16, 4


def text_jobs(load: Load, config: Any, context: int) -> Jobs:
    tokens = torch.randint(config.vocab_size, (_TEXTS, context))
    lengths = (torch.linspace(0.1, 1, _TEXTS) * context).ceil()
    padding = (torch.arange(context) < lengths[:, None]).long()
    return {
        "encode": _job(f"{_TEXTS} texts of {context} tokens", load, input_ids=tokens),
        "encode-padded": _job(
            f"{_TEXTS} texts padded to {context} tokens", load, input_ids=tokens, attention_mask=padding
        ),
    }


def image_jobs(load: Load, config: Any) -> Jobs:
    size = config.image_size
    height, width = (size, size) if isinstance(size, int) else size
    pixels = torch.randn(_IMAGES, getattr(config, "num_channels", 3), height, width)
    return {"encode": _job(f"{_IMAGES} images of {height} x {width}", load, pixel_values=pixels)}


def speech_jobs(load: Load, config: Any) -> Jobs:
    # The encoder's convolutions halve the number of frames.
    features = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    return {"encode": _job(f"one clip of {features.shape[-1]} frames", load, input_features=features)}


def _job(description: str, load: Load, **inputs: torch.Tensor) -> Job:
    def prepare(side: str) -> Run:
        model = load(side, torch.float32)
        return lambda: model(**inputs).last_hidden_state

    return Job(description, prepare)
