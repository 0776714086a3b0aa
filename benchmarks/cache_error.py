"""Prints how far each cache format moves a model's predictions from an f32 cache's, as Markdown tables.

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

FORMATS = ("f16", "bf16", "fp8-e4m3fn", "fp8-e5m2", *BLOCK_BYTES)
MODELS = ("EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
# center_k, rotate_k and rotate_v
WAYS = {
    "as they are": (False, False, False),
    "keys rotated": (False, True, False),
    "keys centred": (True, False, False),
    "centred and rotated": (True, True, False),
    "values rotated too": (True, True, True),
}


def predictions(model: Any, tokens: torch.Tensor, cache: eaves.transformers.Cache) -> torch.Tensor:
    """As in decoding from the first token on, in few passes.

    Each query reads the stored keys, its own included. The centres are chosen as the length reaches a power
    of two, so a token that does so comes alone, and they know no later key.
    """
    cuts = sorted({2**power - less for power in range(tokens.shape[1].bit_length()) for less in (0, 1)})
    steps = itertools.pairwise(sorted({*cuts, tokens.shape[1]}))
    logits = torch.cat([model(tokens[:, start:end], cache=cache).logits[0] for start, end in steps])
    return logits.log_softmax(-1)


def divergence(exact: torch.Tensor, other: torch.Tensor) -> float:
    """The mean over the tokens, in nats. Small ones need f64, and rows that sum to one in it."""
    total = 0.0
    for first in range(0, len(exact), 64):
        p, q = (rows[first : first + 64].double().log_softmax(-1) for rows in (exact, other))
        total += float((p.exp() * (p - q)).sum())
    return total / len(exact)


def print_table(name: str, most_tokens: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eaves", dtype=torch.float32)
    text = " ".join(" ".join(pydoc_data.topics.topics[topic] for topic in ("objects", "class")).split())
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :most_tokens]
    full = eaves.transformers.Cache()
    exact = predictions(model, tokens, full)

    print(f"\n{name}, {tokens.shape[1]} tokens\n")
    print("| format | size |", " | ".join(WAYS), "|\n|---|---:|" + "---:|" * len(WAYS))
    for dtype in FORMATS:
        cells, default = [], eaves.transformers.Cache(dtype=dtype, center_k=True)._storage
        for center_k, rotate_k, rotate_v in WAYS.values():
            cache = eaves.transformers.Cache(
                dtype=dtype, center_k=center_k, rotate_k=rotate_k, rotate_v=rotate_v
            )
            stored = predictions(model, tokens, cache)
            agreement = (stored.argmax(-1) == exact.argmax(-1)).float().mean()
            bold = "**" * (cache._storage == default)
            cells.append(f"{bold}{divergence(exact, stored):.1e}{bold} ({agreement:.1%})")
        print(f"| {dtype} | {cache.nbytes / full.nbytes:.0%} |", " | ".join(cells), "|", flush=True)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=MODELS)
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()

    eaves.transformers.register()
    for name in args.model:
        print_table(name, args.tokens)


if __name__ == "__main__":
    main()
