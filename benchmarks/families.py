"""Times linear and latent attention beside transformers' own, alone and in models with random weights."""

import argparse
import copy
import inspect
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import eaves
import eaves.transformers
from eaves.transformers._versions import cache_argument

TOKENS, STEPS = 2000, 8
# A name, and the calls of transformers and of eaves.
Job = tuple[str, Callable[[], torch.Tensor], Callable[[], torch.Tensor]]


def delta_rule(dtype: torch.dtype) -> Iterator[Job]:
    for name, stock, tokens in [
        ("delta rule, 2,048 tokens", qwen.torch_chunk_gated_delta_rule, 2048),
        ("delta rule, one step", qwen.torch_recurrent_gated_delta_rule, 1),
        ("by channel, 512 tokens", kimi.chunk_kimi_delta_attention, 512),
        ("by channel, one step", kimi.recurrent_kimi_delta_attention, 1),
    ]:
        q, k, v = torch.randn(3, 1, tokens, 16, 128, dtype=dtype)
        g = -torch.rand(1, tokens, 16, *[128] * ("channel" in name))
        inputs, state = (q, k, v, g, torch.rand(1, tokens, 16, dtype=dtype)), torch.randn(1, 16, 128, 128)
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        theirs = partial(inspect.unwrap(stock), *inputs, **options)
        ours = partial(
            eaves.gated_delta_rule, *(x.transpose(1, 2) for x in inputs), state=state, normalize_qk=True
        )
        yield name, lambda: theirs()[0], lambda: ours()[0].transpose(1, 2)  # noqa: B023  Each is used at once.


def both(model_type: str, dtype: torch.dtype, **sizes: int) -> list[Any]:
    config = transformers.AutoConfig.for_model(model_type, vocab_size=1000, hidden_size=1024, **sizes)
    auto: Any = transformers.AutoModel
    stock, ours = (
        auto.from_config(copy.deepcopy(config), attn_implementation=name, dtype=dtype).eval()
        for name in ("sdpa", "eaves")
    )
    ours.load_state_dict(stock.state_dict())
    return [stock, ours]


def model_jobs(name: str, stock: Any, ours: Any) -> Iterator[Job]:
    ids = torch.randint(1000, (1, TOKENS))
    caches: dict[Any, Any] = {
        stock: partial(transformers.DynamicCache, config=stock.config),
        ours: partial(eaves.transformers.Cache, ours.config),
    }
    filled: dict[Any, Any] = {}

    def prefill(model: Any) -> Any:
        filled[model] = caches[model]()
        return model(ids, **cache_argument(filled[model]))[0]

    def decode(model: Any) -> Any:
        return [model(token, **cache_argument(filled[model]))[0] for token in ids[:, :STEPS].chunk(STEPS, 1)][
            -1
        ]

    yield f"{name}, prefill of {TOKENS:,}", partial(prefill, stock), partial(prefill, ours)
    yield f"{name}, {STEPS} decode steps", partial(decode, stock), partial(decode, ours)


def jobs(dtype: torch.dtype) -> Iterator[Job]:
    yield from delta_rule(dtype)
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    yield from model_jobs(
        "Qwen3.5", *both("qwen3_5_text", dtype, num_hidden_layers=4, intermediate_size=3584, **heads)
    )
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 512}
    yield from model_jobs(
        "DeepSeek-V3", *both("deepseek_v3", dtype, num_hidden_layers=2, intermediate_size=3584, **heads)
    )


def seconds(call: Callable[[], object]) -> float:
    """The mean of a burst, of at least one call."""
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < 0.05:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    eaves.transformers.register()
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16):
        for name, theirs, ours in jobs(dtype):
            expected, got = theirs().float(), ours().float()
            if (error := (got - expected).norm() / expected.norm()) > 8 * torch.finfo(dtype).eps + 1e-4:
                raise SystemExit(f"{name}: the results differ by {error:.1e}")
            pairs = [(seconds(theirs), seconds(ours)) for _ in range(rounds)]
            stock, own = (statistics.median(times) * 1e3 for times in zip(*pairs, strict=True))
            ratios = sorted(a / b for a, b in pairs)
            gains = f"{statistics.median(ratios):6.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(f"{name:32} {dtype!s:15} stock {stock:9.3f} ms  eaves {own:9.3f} ms {gains}", flush=True)


if __name__ == "__main__":
    main()
