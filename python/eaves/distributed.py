"""Attention over keys and values that are sharded among the ranks of `torch.distributed`."""

import inspect
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from eaves import _native
from eaves._core.arrays import refuse_masked
from eaves._core.attention import attention as local_attention
from eaves._core.attention import drops_weights, merge
from eaves._torch.context import autocast

__all__ = ["attention"]

_MERGED_LATER = ("out", "out_dtype", "return_lse")
# Options that may differ, as the CPUs may. All others say what is computed, and must be equal everywhere.
_OWN_OPTIONS = (
    *_MERGED_LATER,
    "k_scale",
    "v_scale",
    "compute",
    "flush_denormals",
    "threads",
    "dropout_p",
    "seed",
)
_SHARED_OPTIONS = [name for name in inspect.signature(local_attention).parameters if name not in _OWN_OPTIONS]
_OUTPUT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def attention(
    q: Tensor, k_shard: Tensor, v_shard: Tensor, *, group: dist.ProcessGroup | None = None, **options: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """`eaves.attention` over the shards of all ranks, joined in rank order. Inference only.

    Every rank of `group` calls this with the same `q` and options and with its own shard, which may have
    any length, zero included. Positions, `kv_lens`, `mask` and `bias` refer to the joined keys. Only partial
    outputs and their sums are exchanged, and every rank gets the whole result.

    If one rank's input is bad, it raises its own error and the others a `RuntimeError` that quotes it.
    """
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError(f"group must include this process, but rank {dist.get_rank()} is not in it")
    lengths = _on_every_rank(lambda: _describe(q, k_shard, v_shard, options), group)
    partial = []

    def attend_to_shard() -> tuple[int, object]:
        nonlocal q  # The result has its type.
        q, k, v = autocast(q, k_shard, v_shard)
        local = _shard_options(options, q.shape[-2], lengths, rank)
        wide = torch.float64 if q.dtype == torch.float64 else torch.float32
        out, _, stats = _native.forward(q, k, v, {**local, "return_lse": True, "out_dtype": wide}, True)
        _check_output(options, out.shape)
        partial.append(torch.cat([out, stats], dim=-1).contiguous())
        return 0, out.shape

    _on_every_rank(attend_to_shard, group)
    out, lse = _merge(_gather(partial[0], group), options.get("sinks"))
    target = options.get("out")
    out = out.to(options.get("out_dtype") or q.dtype) if target is None else target.copy_(out)
    return (out, lse) if options.get("return_lse") else out


def _merge(parts: list[Tensor], sinks: Any) -> tuple[Tensor, Tensor]:
    """Joins outputs whose rows end in their largest score and their sum of weights.

    In an lse, a very low bias such as `finfo.min` would swallow the sum. So each lse is first formed
    relative to the row's largest score on any rank.
    """
    maxima, sums = torch.stack([part[..., -2:] for part in parts]).unbind(-1)
    shift = maxima.amax(0).nan_to_num(neginf=0)
    out, lse = merge([part[..., :-2] for part in parts], list(maxima - shift + sums.log()))
    return (out, lse + shift) if sinks is None else merge([out], [lse + shift], sinks=sinks)


def _gather(part: Tensor, group: dist.ProcessGroup | None) -> list[Tensor]:
    parts = [torch.empty_like(part) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, part, group=group)
    return parts


def _on_every_rank(step: Callable[[], tuple[int, object]], group: dist.ProcessGroup | None) -> list[int]:
    """Runs `step`, which returns a number and something that ranks must agree on, and gathers the numbers.

    Either all ranks return or all raise, so none is left waiting in a later exchange.
    """
    failure = None
    try:
        number, shared = step()
        text = repr(shared)
    except Exception as error:
        failure, number, text = error, 0, f"{type(error).__name__}: {error}"
    header = torch.tensor([failure is not None, zlib.crc32(text.encode()), number], device="cpu")
    failed, digests, numbers = torch.stack(_gather(header, group)).T.tolist()
    if not any(failed) and len(set(digests)) == 1:
        return list(numbers)

    texts = [""] * len(failed)
    dist.all_gather_object(texts, text, group=group)
    if failure is not None:
        raise failure
    if any(failed):
        culprit = failed.index(1)
        raise RuntimeError(f"attention failed on rank {culprit} with {texts[culprit]}")
    other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
    raise ValueError(
        f"shapes and options must agree on all ranks, but rank 0 has {texts[0]} "
        f"and rank {other} has {texts[other]}"
    )


def _describe(q: Tensor, k_shard: Tensor, v_shard: Tensor, options: dict[str, Any]) -> tuple[int, object]:
    """This rank's number of keys, and what its call must have in common with the others."""
    arrays = {"q": q, "k_shard": k_shard, "v_shard": v_shard}
    for name, array in arrays.items():
        if not isinstance(array, Tensor):
            raise TypeError(f"{name} must be a torch tensor, got {type(array).__name__}")
        if array.dim() < 2:
            raise ValueError(f"{name} must be [..., length, width], got shape {tuple(array.shape)}")
    for name in options.keys() - {*_OWN_OPTIONS, *_SHARED_OPTIONS}:
        raise TypeError(f"{name} is not an option of eaves.attention")
    for name, value in (arrays | options).items():
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, but this is inference only; use torch.no_grad()")
    if drops_weights(options):
        raise ValueError(f"dropout_p must be 0, as this is inference only; got {options['dropout_p']}")
    if options.get("page_table") is not None:
        raise ValueError("page_table is not supported: k_shard and v_shard must be dense")

    shared = {"q": (tuple(q.shape), q.dtype), "value width": v_shard.shape[-1]}
    for name in _SHARED_OPTIONS:
        value = options.get(name)
        refuse_masked(name, value)
        if name in ("mask", "bias") and value is not None:
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} must be a torch tensor, got {type(value).__name__}")
            shared[name] = tuple(value.shape)
        elif value is not None and value is not False:
            shared[name] = value.tolist() if hasattr(value, "tolist") else value
    return k_shard.shape[-2], shared


def _shard_options(options: dict[str, Any], queries: int, lengths: list[int], rank: int) -> dict[str, Any]:
    """Restates options about the joined keys for one rank's shard."""
    start, length, total = sum(lengths[:rank]), lengths[rank], sum(lengths)
    merged_later = ("sinks", *_MERGED_LATER)
    local = {name: value for name, value in options.items() if name not in merged_later and value is not None}

    kv_lens = _integers("kv_lens", local.get("kv_lens", total))
    if ((kv_lens < 0) | (kv_lens > total)).any():
        raise ValueError(f"kv_lens must be from 0 to the {total} keys of all ranks, got {kv_lens.tolist()}")
    q_offset = _integers("q_offset", local.get("q_offset", kv_lens - queries))
    for name, value in (("kv_lens", (kv_lens - start).clamp(0, length)), ("q_offset", q_offset - start)):
        local[name] = value if value.dim() else int(value)

    for name in ("mask", "bias"):
        if name in local and local[name].dim() and (keys := local[name].shape[-1]) != 1:
            if keys != total:
                raise ValueError(f"{name} must cover the {total} keys of all ranks, got {keys}")
            local[name] = local[name][..., start : start + length]
    return local


def _integers(name: str, value: Any) -> Tensor:
    tensor = torch.as_tensor(value)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, got {tensor.dtype}")
    return tensor.long()


def _check_output(options: dict[str, Any], shape: torch.Size) -> None:
    out, dtype = options.get("out"), options.get("out_dtype")
    if dtype is not None and dtype not in _OUTPUT_DTYPES:
        raise TypeError(f"out_dtype must be one of {_OUTPUT_DTYPES}, got {dtype!r}")
    if out is None:
        return
    if not isinstance(out, Tensor) or out.dtype not in (_OUTPUT_DTYPES if dtype is None else (dtype,)):
        got = out.dtype if isinstance(out, Tensor) else type(out).__name__
        raise TypeError(f"out must be a torch tensor of {dtype or 'floats'}, got {got}")
    if out.shape != shape:
        raise ValueError(f"out must have shape {tuple(shape)}, got {tuple(out.shape)}")
