"""Prints how far each cache format moves a model's predictions from an f32 cache's, as a Markdown table.

The text is from the language reference, which comes with Python: its sections on objects and on classes.
"""

import argparse
import pydoc_data.topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import eaves.transformers

FORMATS = ("f16", "bf16", "fp8-e4m3fn", "fp8-e5m2", "q8_0", "q4_0")
ROTATIONS = {"not rotated": (False, False), "keys rotated": (True, False), "both rotated": (True, True)}


def predictions(model: Any, tokens: torch.Tensor, cache: eaves.transformers.Cache) -> torch.Tensor:
    """Each query reads the stored keys, its own included, so one pass stands for decoding every token."""
    logits: torch.Tensor = model(tokens, cache=cache).logits[0]
    return logits.log_softmax(-1)


def divergence(exact: torch.Tensor, other: torch.Tensor) -> float:
    """The mean over the tokens, in nats. Small ones need f64, and rows that sum to one in it."""
    total = 0.0
    for first in range(0, len(exact), 64):
        p, q = (rows[first : first + 64].double().log_softmax(-1) for rows in (exact, other))
        total += float((p.exp() * (p - q)).sum())
    return total / len(exact)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()

    eaves.transformers.register()
    model = AutoModelForCausalLM.from_pretrained(args.model, attn_implementation="eaves", dtype=torch.float32)
    text = " ".join(" ".join(pydoc_data.topics.topics[name] for name in ("objects", "class")).split())
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids[:, : args.tokens]
    full = eaves.transformers.Cache()
    exact = predictions(model, tokens, full)

    print(f"{args.model}, {tokens.shape[1]} tokens\n")
    print("| format | size |", " | ".join(ROTATIONS), "|\n|---|---:|" + "---:|" * len(ROTATIONS))
    for dtype in FORMATS:
        cells = []
        for rotate_k, rotate_v in ROTATIONS.values():
            cache = eaves.transformers.Cache(dtype=dtype, rotate_k=rotate_k, rotate_v=rotate_v)
            stored = predictions(model, tokens, cache)
            agreement = (stored.argmax(-1) == exact.argmax(-1)).float().mean()
            cells.append(f"{divergence(exact, stored):.1e} ({agreement:.1%})")
        print(f"| {dtype} | {cache.nbytes / full.nbytes:.0%} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
