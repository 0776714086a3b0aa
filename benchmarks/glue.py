"""Prints what a model's decoding step spends in `eaves.transformers`, beside the attention that it calls.

Glue is the cache's `update`, the attention function and the mask function, less the native attention call.
The two are timed in alternate steps, so that neither includes the other's timers.
"""

import argparse
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import transformers

import eaves.transformers
from eaves.transformers._attention.function import attention_forward
from eaves.transformers._attention.mask import make_mask
from eaves.transformers._versions import cache_argument

Function = Callable[..., Any]
Wrapper = Callable[[Function], Function]


def set_interfaces(attention: Function, mask: Function) -> None:
    transformers.AttentionInterface.register("eaves", attention)
    transformers.AttentionMaskInterface.register("eaves", mask)


class Decoder:
    """Decodes one token at a time after a context of random keys and values."""

    def __init__(self, name: str, context: int, dtype: str | None) -> None:
        eaves.transformers.register()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="eaves", dtype=torch.float32
        )
        self.cache: Any = eaves.transformers.Cache(dtype=dtype) if dtype else eaves.transformers.Cache()
        config = self.model.config
        for layer in range(config.num_hidden_layers):
            self.cache.update(*torch.randn(2, 1, config.num_key_value_heads, context, config.head_dim), layer)
        self.step()

    def step(self) -> None:
        self.model(torch.tensor([[100]]), **cache_argument(self.cache))

    def step_with_hooks(self, wrap: Wrapper) -> None:
        """Wraps the three functions through which transformers reaches eaves."""
        set_interfaces(wrap(attention_forward), wrap(make_mask))
        self.cache.update = wrap(self.cache.update)
        self.step()
        del self.cache.update
        set_interfaces(attention_forward, make_mask)

    def step_with_kernels(self, wrap: Wrapper) -> None:
        """Wraps the attention methods of each layer's native cache."""
        stores = [layer.storage.store for layer in self.cache.layers]
        natives = [store._pages for store in stores]
        for store, native in zip(stores, natives, strict=True):
            methods = {name: getattr(native, name) for name in dir(native) if not name.startswith("_")}
            attending = {name: wrap(method) for name, method in methods.items() if name.startswith("attend")}
            store._pages = SimpleNamespace(**methods | attending)
        self.step()
        for store, native in zip(stores, natives, strict=True):
            store._pages = native


def seconds_in(step: Callable[[Wrapper], None]) -> float:
    parts = []

    def timed(function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            parts.append(time.perf_counter() - start)
            return result

        return call

    step(timed)
    return sum(parts)


def work_in(step: Callable[[Wrapper], None]) -> Counter[str]:
    """Unlike times, these counts are the same on a busy machine."""
    counts: Counter[str] = Counter()
    names = {"call": "Python calls", "c_call": "calls of built-in functions", "opcode": "bytecodes"}

    def count(event: str) -> None:
        if event in names:
            counts[names[event]] += 1

    def trace(frame: FrameType, event: str, _: object) -> Any:
        frame.f_trace_opcodes = True
        count(event)
        return trace

    def counted(function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            sys.settrace(trace)
            sys.setprofile(lambda _, event, __: count(event) if event == "c_call" else None)
            result = function(*args, **kwargs)
            sys.setprofile(None)
            sys.settrace(None)
            counts[names["c_call"]] -= 1  # That of `setprofile`.
            return result

        return call

    def labelled(function: Function) -> Function:
        return torch.profiler.record_function("glue")(function)

    step(counted)
    with torch.profiler.profile() as profile:
        step(labelled)
    counts["torch operators"] = sum(len(x.cpu_children) for x in profile.events() or () if x.name == "glue")
    return counts


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--context", type=int, default=1000, help="cached tokens")
    parser.add_argument("--steps", type=int, default=50, help="timed steps of each kind; 0 only counts")
    parser.add_argument("--dtype", help="of the cache")
    args = parser.parse_args()

    decoder = Decoder(args.model, args.context, args.dtype)
    if args.steps:
        kinds = (decoder.step_with_hooks, decoder.step_with_kernels)
        rounds = [[seconds_in(step) for step in kinds] for _ in range(args.steps)]
        whole, kernel = (statistics.median(column) * 1e3 for column in zip(*rounds, strict=True))
        print(f"a step: attention {kernel:.3f} ms, glue {whole - kernel:.3f} ms, or {whole / kernel - 1:.0%}")
    for name, count in work_in(decoder.step_with_hooks).items():
        print(f"{name} for each layer: {count / len(decoder.cache.layers):.1f}")


if __name__ == "__main__":
    main()
