"""Times `nn.TransformerEncoder`, with MiniLM's sizes and random weights, as it is and under `patch()`."""

import argparse

import torch

import eaves.torch
from eaves._bench.timing import Comparison, interleave, seconds_of

# Texts, tokens, and the share of those that the shortest text has.
JOBS = [(1, 16, 1), (8, 128, 1), (4, 512, 1), (16, 256, 0.1), (1, 2048, 1)]


def row(encoder: torch.nn.Module, texts: int, tokens: int, shortest: float, rounds: int) -> list[str]:
    x, lengths = torch.randn(texts, tokens, 384), torch.linspace(shortest * tokens, tokens, texts)
    padding = torch.arange(tokens) >= lengths[:, None] if shortest < 1 else None

    def stock() -> float:
        return seconds_of(lambda: encoder(x, src_key_padding_mask=padding))

    def patched() -> float:
        with eaves.torch.patch():
            return stock()

    times = interleave({"stock": stock, "eaves": patched}, rounds, lambda: None)
    gain = Comparison(times["eaves"], times["stock"])
    return [f"{texts} x {tokens:,}{', padded' * (shortest < 1)}", *map(str, times.values()), str(gain)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds
    layer = torch.nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 6).eval()
    print("texts x tokens | stock | eaves | speed-up")
    with torch.no_grad():
        for job in JOBS:
            print(" | ".join(row(encoder, *job, rounds)), flush=True)


if __name__ == "__main__":
    main()
