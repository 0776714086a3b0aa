"""Prints how far each cache format moves a model's predictions from an f32 cache's, as a Markdown table.

The text is from the language reference, which comes with Python: its sections on objects and on classes.
"""

import argparse
import itertools
import pydoc_data.topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import eaves.transformers
from eaves._core.arrays import BLOCK_BYTES
from eaves.transformers._versions import cache_argument

FORMATS = ("f16", "bf16", "fp8-e4m3fn", "fp8-e5m2", *BLOCK_BYTES)
MODELS = ("EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
SWITCHES = ("center_k", "rotate_k", "rotate_v")


def predictions(model: Any, tokens: torch.Tensor, cache: eaves.transformers.Cache) -> torch.Tensor:
    """As in decoding from the first token on, in few passes.

    Each query reads the stored keys, its own included. The centres are chosen as the length reaches a power
    of two, so a token that does so comes alone, and they know no later key.
    """
    cuts = sorted({2**power - less for power in range(tokens.shape[1].bit_length()) for less in (0, 1)})
    steps = itertools.pairwise(sorted({*cuts, tokens.shape[1]}))
    logits = torch.cat(
        [model(tokens[:, start:end], **cache_argument(cache)).logits[0] for start, end in steps]
    )
    return logits.log_softmax(-1)


def divergence(exact: torch.Tensor, other: torch.Tensor) -> float:
    """The mean KL divergence, in nats."""
    total = 0.0
    for p, q in zip(torch.split(exact, 64), torch.split(other, 64), strict=True):
        p, q = p.double().log_softmax(-1), q.double().log_softmax(-1)
        total += float((p.exp() * (p - q)).sum())
    return total / len(exact)


def measure(name: str, args: argparse.Namespace) -> tuple[list[str], list[str]]:
    """For each format, its size beside f32's, and its divergence with the share of top tokens kept."""
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eaves", dtype=torch.float32)
    text = " ".join(" ".join(pydoc_data.topics.topics[topic] for topic in ("objects", "class")).split())
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, : args.tokens]
    exact = predictions(model, tokens, full := eaves.transformers.Cache())
    sizes, errors = [], []
    for dtype in args.format:
        cache = eaves.transformers.Cache(
            dtype=dtype, **{switch: getattr(args, switch) for switch in SWITCHES}
        )
        stored = predictions(model, tokens, cache)
        agreement = (stored.argmax(-1) == exact.argmax(-1)).float().mean()
        sizes.append(f"{cache.nbytes / full.nbytes:.0%}")
        errors.append(f"{divergence(exact, stored):.1e} ({agreement:.1%})")
    return sizes, errors


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=MODELS)
    parser.add_argument("--format", nargs="+", default=FORMATS)
    parser.add_argument("--tokens", type=int, default=512)
    for switch in SWITCHES:
        parser.add_argument(f"--{switch.replace('_', '-')}", action=argparse.BooleanOptionalAction)
    args = parser.parse_args()

    eaves.transformers.register()
    sizes, errors = zip(*(measure(name, args) for name in args.model), strict=True)
    print("| format | size |", " | ".join(args.model), "|\n|---|---:|" + "---:|" * len(args.model))
    for row in zip(args.format, sizes[0], *errors, strict=True):
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
