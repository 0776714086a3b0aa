"""Prints the relative RMS error against float64 of each storage and compute type, as a Markdown table."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

import eaves
from eaves._bench.probes import product_types
from eaves._core.arrays import BLOCK_BYTES

Inputs = list[torch.Tensor]
Method = Callable[[Inputs], torch.Tensor]
OTHER_PRODUCTS = {"f32": ["bf16x3", "bf16x2", "int16"], "f16": ["bf16x2"], "bf16": ["bf16"]}


def inputs(outlier: float) -> Inputs:
    torch.manual_seed(0)
    tensors = list(torch.randn(3, 1, 8, 1024, 64))
    for tensor, channels in zip(tensors, ([3, 40], [3, 17], [5, 60]), strict=True):
        tensor[..., channels] *= outlier
    return tensors


def stored_as(dtype: torch.dtype, compute: str, tensors: Inputs) -> torch.Tensor:
    out: torch.Tensor = eaves.attention(*(x.to(dtype) for x in tensors), causal=True, compute=compute)
    return out


def cached_as(dtype: torch.dtype, tensors: Inputs) -> torch.Tensor:
    q, k, v = tensors
    is_fp8 = dtype.itemsize == 1
    k_scale, v_scale = (float(x.abs().max()) / torch.finfo(dtype).max if is_fp8 else 1.0 for x in (k, v))
    k, v = (k / k_scale).to(dtype), (v / v_scale).to(dtype)
    out: torch.Tensor = eaves.attention(q, k, v, causal=True, k_scale=k_scale, v_scale=v_scale)
    return out


def in_blocks(format: str, rotated: bool, compute: str, tensors: Inputs) -> torch.Tensor:
    q, k, v = tensors
    batch, heads, _, width = k.shape
    cache = eaves.KVCache(batch, heads, width, dtype=format, rotate_k=rotated, rotate_v=rotated)
    cache.append(k, v)
    out: torch.Tensor = cache.attend(q, causal=True, compute=compute)
    return out


def by_torch(dtype: torch.dtype, tensors: Inputs) -> torch.Tensor:
    q, k, v = (x.to(dtype) for x in tensors)
    return scaled_dot_product_attention(q, k, v, is_causal=True)


def methods() -> dict[tuple[str, str, str], Method]:
    wide = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
    narrow = {**wide, "fp8 e4m3fn": torch.float8_e4m3fn, "fp8 e5m2": torch.float8_e5m2}
    rows: dict[tuple[str, str, str], Method] = {}
    for name, dtype in wide.items():
        for compute in ("f32", *OTHER_PRODUCTS[name]):
            if compute in product_types():
                rows[name, name, compute] = partial(stored_as, dtype, compute)
        rows[name, name, "torch's own"] = partial(by_torch, dtype)
    for name, dtype in narrow.items():
        rows.setdefault(("f32", name, "f32"), partial(cached_as, dtype))
    for format in BLOCK_BYTES:
        rows["f32", format, "f32"] = partial(in_blocks, format, False, "f32")
        rows["f32", f"{format}, rotated", "f32"] = partial(in_blocks, format, True, "f32")
    if "int8" in product_types():
        rows["f32", "q8_0", "int8"] = partial(in_blocks, "q8_0", False, "int8")
    return rows


def main() -> None:
    cases = [inputs(outlier) for outlier in (1, 12)]
    exact = [by_torch(torch.float64, tensors) for tensors in cases]
    print("| q and output | k and v | products | normal inputs | outlier channels |\n|---|---|---|---|---|")
    for names, method in methods().items():
        errors = [
            (method(case) - right).norm() / right.norm() for case, right in zip(cases, exact, strict=True)
        ]
        print("|", " | ".join([*names, *(f"{error:.1e}" for error in errors)]), "|")


if __name__ == "__main__":
    main()
