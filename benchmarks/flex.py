"""What `eaves bench` cannot show of FlexAttention: a new function's first call, and memory in training."""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor

from eaves._bench.memory import with_peak_growth
from eaves.torch import flex_attention

HEADS, WIDTH = 8, 64


def learned_table(tokens: int) -> tuple[Tensor, Callable[..., Tensor]]:
    table = torch.randn(HEADS, 2 * tokens, requires_grad=True)
    return table, lambda score, item, head, query, key: score + table[head, query - key + tokens]


def first_call(tokens: int) -> None:
    q, k, v = torch.randn(3, 1, HEADS, tokens, WIDTH)
    (_, score_mod), times = learned_table(tokens), []
    for _ in range(6):
        start = time.perf_counter()
        flex_attention(q, k, v, score_mod)
        times.append(time.perf_counter() - start)
    print(f"{tokens} tokens: {times[0]:.3f} s for the process's first call, then {min(times[1:]):.3f} s")


def training_memory(tokens: int) -> None:
    q, k, v = (torch.randn(1, HEADS, tokens, WIDTH, requires_grad=True) for _ in range(3))
    table, score_mod = learned_table(tokens)

    def step() -> list[Tensor]:
        out = flex_attention(q, k, v, score_mod)
        return [out, *torch.autograd.grad(out, (q, k, v, table), q)]

    # torch loads much of itself on its first backward pass.
    torch.autograd.grad(table * 2, table, table)
    results, growth = with_peak_growth(step)
    if growth is None:
        raise SystemExit("peak memory is known only on Linux")
    extra = growth - sum(x.nbytes for x in results)
    print(f"{tokens} tokens, forward and backward: {extra / 1e6:.1f} MB beyond inputs, outputs and gradients")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    first_call(4096)
    training_memory(16384)


if __name__ == "__main__":
    main()
