"""What awkward layouts and masks cost over a plain call, and the smallest call over torch's."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as by_torch

from eaves import scaled_dot_product_attention as by_eaves
from eaves._bench.timing import Comparison, interleave, timer_of

# A name, the call, and what it is compared with.
Job = tuple[str, Callable[[], Tensor], Callable[[], Tensor]]


def swapped(x: Tensor, first: int, second: int) -> Tensor:
    """The same values, with two axes swapped in memory."""
    return x.transpose(first, second).contiguous().transpose(first, second)


def trained(attend: Callable[..., Tensor], x: Tensor) -> Tensor:
    out = attend(x, x, x)
    return torch.autograd.grad(out, x, out)[0]


def jobs() -> Iterator[Job]:
    q, (k, v) = torch.randn(1, 32, 1, 128), torch.randn(2, 1, 8, 16384, 128)
    step = partial(by_eaves, q, enable_gqa=True)
    dense = partial(step, k, v)
    yield "decode, a token-major cache", partial(step, *(swapped(x, 1, 2) for x in (k, v))), dense
    yield "decode, transposed keys", partial(step, swapped(k, 2, 3), v), dense

    for heads, kv_heads, width in ((1, 1, 64), (8, 8, 64), (32, 8, 128), (128, 1, 128)):
        q, (k, v) = torch.randn(1, heads, 1, width), torch.randn(2, 1, kv_heads, 100_000, width)
        step, seen = partial(by_eaves, q, enable_gqa=True), torch.rand(1, 100_000) < 0.02
        gathered = partial(step, *(x[:, :, seen[0]] for x in (k, v)))
        yield f"2% of the keys, {heads}/{kv_heads} heads", partial(step, k, v, seen), gathered

    (q, k, v), bias = torch.randn(3, 2, 8, 512, 64), torch.randn(1, 8, 512, 512)
    large, hidden = partial(by_eaves, q, k, v), torch.ones(512, 512, dtype=torch.bool).triu(1)
    lowest, infinite = (bias[0, 0].mul(0).masked_fill(hidden, x) for x in (torch.finfo().min, -torch.inf))
    yield "large, transposed keys", partial(by_eaves, q, swapped(k, 2, 3), v), large
    yield "large, a bias with heads innermost", partial(large, swapped(bias, 1, 3)), partial(large, bias)
    yield "large, a causal mask of finfo.min", partial(large, lowest), partial(large, infinite)

    x = torch.randn(1, 1, 4, 8)
    yield "(1, 1, 4, 8), over torch", partial(by_eaves, x, x, x), partial(by_torch, x, x, x)
    x = x.clone().requires_grad_()
    yield "the same with gradients", partial(trained, by_eaves, x), partial(trained, by_torch, x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds
    for name, call, plain in jobs():
        torch.testing.assert_close(call(), plain(), atol=1e-4, rtol=1e-4)
        times = interleave({"call": timer_of(call), "plain": timer_of(plain)}, rounds, lambda: None)
        both = Comparison(times["call"], times["plain"])
        print(f"{name:36} {both.ours.median * 1e6:8.1f} us  {1 / both.speedup:.2f}{', tied' * both.is_tie}")


if __name__ == "__main__":
    main()
