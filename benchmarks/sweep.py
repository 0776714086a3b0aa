"""Looks for cliffs: times the drop-in beside torch on seeded random shapes, and lists the worst."""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

import eaves

WIDTHS = (16, 24, 32, 40, 48, 64, 72, 80, 96, 128, 160, 192, 256)
LAYOUTS = ("dense", "tokens first", "fused", "transposed keys")
DTYPES = (torch.float32, torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Shape:
    batch: int
    kv_heads: int
    group: int
    queries: int
    keys: int
    width: int
    threads: int = 1
    dtype: torch.dtype = torch.float32
    layout: str = "dense"
    causal: bool = False

    def operations(self) -> int:
        return 4 * self.batch * self.kv_heads * self.group * self.queries * self.keys * self.width

    def tensor(self, heads: int, length: int, is_key: bool) -> torch.Tensor:
        random_array = partial(torch.randn, dtype=self.dtype)
        if self.layout == "tokens first":
            return random_array(self.batch, length, heads, self.width).transpose(1, 2)
        if self.layout == "fused":
            return random_array(self.batch, length, 3, heads, self.width)[:, :, 1].transpose(1, 2)
        if self.layout == "transposed keys" and is_key:
            return random_array(self.batch, heads, self.width, length).mT
        return random_array(self.batch, heads, length, self.width)

    def __str__(self) -> str:
        sizes = (
            f"B={self.batch} H={self.kv_heads * self.group}/{self.kv_heads} L={self.queries} S={self.keys}"
        )
        traits = f"{self.dtype}, {self.layout}{', causal' * self.causal}, threads={self.threads}"
        return f"{sizes} E={self.width} {traits}"


def shapes(count: int, seed: int) -> Iterator[Shape]:
    cores, draw = torch.get_num_threads(), random.Random(seed)
    yield from (Shape(1, 1, 1, 4, 4, 8, threads) for threads in (1, cores))
    yield Shape(1, 1, 1, 32768, 32768, 16, cores, causal=True)
    while count:
        keys = round(2 ** draw.uniform(0, 15))
        queries = draw.choice(
            [1, keys, keys, round(2 ** draw.uniform(0, 7)), round(2 ** draw.uniform(0, 15))]
        )
        shape = Shape(
            draw.choice([1, 1, 2, 8, 32]),
            draw.choice([1, 2, 4, 12]),
            draw.choice([1, 1, 1, 2, 3, 4, 7, 16]),
            queries,
            keys,
            draw.choice(WIDTHS),
            draw.choice([1, cores]),
            draw.choice(DTYPES),
            draw.choice(LAYOUTS),
            causal=queries == keys and draw.random() < 0.5,
        )
        if shape.operations() < 1e9 and shape.operations() < 4e7 * min(queries, keys):
            count -= 1
            yield shape


def fastest(call: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < 0.01:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def compare(shape: Shape) -> tuple[float, float]:
    """The seconds of eaves and of torch, each the fastest of three rounds."""
    torch.set_num_threads(shape.threads)
    q = shape.tensor(shape.kv_heads * shape.group, shape.queries, is_key=False)
    k, v = (shape.tensor(shape.kv_heads, shape.keys, is_key) for is_key in (True, False))
    ours, theirs = (
        partial(function, q, k, v, is_causal=shape.causal, enable_gqa=shape.group > 1)
        for function in (eaves.scaled_dot_product_attention, scaled_dot_product_attention)
    )
    limit = 1e-4 if shape.dtype == torch.float32 else 3e-2
    torch.testing.assert_close(ours(), theirs(), atol=limit, rtol=limit)
    our_times, their_times = zip(*[(fastest(ours), fastest(theirs)) for _ in range(3)], strict=True)
    return min(our_times), min(their_times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500, help="random shapes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", type=int, default=20, help="how many of the worst to list")
    args = parser.parse_args()
    times = [(shape, *compare(shape)) for shape in shapes(args.count, args.seed)]
    times.sort(key=lambda row: row[2] / row[1])
    for shape, ours, theirs in times[: args.show]:
        print(f"{theirs / ours:5.2f}x  eaves {ours * 1e6:9.1f} us  torch {theirs * 1e6:9.1f} us  {shape}")
    gains = [theirs / ours for _, ours, theirs in times]
    low, median, high = statistics.quantiles(gains)
    losses = sum(gain < 1 for gain in gains)
    print(f"{len(gains)} shapes, {losses} slower than torch. Speed-up: ", end="")
    print(f"least {gains[0]:.2f}x, quartiles {low:.2f}x, {median:.2f}x and {high:.2f}x")


if __name__ == "__main__":
    main()
