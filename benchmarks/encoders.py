"""Times text encoders in ONNX Runtime: as they are, after its offline optimizer, and with eaves.

MiniLM is downloaded. ModernBERT has three layers of random weights, and is exported three ways into --folder.
"""

import argparse
import multiprocessing
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from eaves._bench.timing import Comparison, interleave, timer_of

DOWNLOADS = {"minilm": "model", "minilm-int8": "model_quantized"}
# transformers' attention, and the opset. The older exporter makes opset 17.
EXPORTS = {"modern": ("sdpa", 20), "modern-op": ("sdpa", 23), "modern-eager": ("eager", 17)}
# Texts, tokens, and the share of those that the shortest text has.
Size = tuple[int, int, float]
JOBS: dict[str, list[Size]] = {
    "minilm": [(1, 16, 1), (8, 128, 1), (16, 256, 0.1), (8, 512, 1)],
    "minilm-int8": [(8, 512, 1)],
    "modern": [(1, 2048, 1), (1, 4096, 1)],
    "modern-op": [(1, 2048, 1)],
    "modern-eager": [(4, 1024, 0.1)],
}


def texts(count: int, tokens: int, shortest: float) -> dict[str, NDArray[np.int64]]:
    mask = (np.arange(tokens) < np.linspace(shortest * tokens, tokens, count)[:, None]).astype(np.int64)
    ids = mask * np.random.default_rng(0).integers(200, 1000, mask.shape)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def export(name: str, path: Path) -> None:
    import torch
    import transformers

    attention, opset = EXPORTS[name]
    tokens = dict.fromkeys((f"{kind}_token_id" for kind in ("pad", "bos", "eos", "cls", "sep")), 0)
    sizes = {"num_hidden_layers": 3, "vocab_size": 1000}
    config = transformers.AutoConfig.for_model("modernbert", attn_implementation=attention, **sizes, **tokens)
    auto: Any = transformers.AutoModel

    class Hidden(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = auto.from_config(config)

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
            return self.model(input_ids, attention_mask)[0]

    names, axes = ["input_ids", "attention_mask"], {0: "texts", 1: "tokens"}
    example = tuple(torch.from_numpy(texts(2, 200, 0.5)[key]) for key in names)
    options: dict[str, Any] = {"dynamo": False, "dynamic_axes": dict.fromkeys([*names, "out"], axes)}
    if opset > 17:
        options = {"dynamic_shapes": (axes, axes), "external_data": False, "verbose": False}
    torch.manual_seed(0)
    with torch.no_grad():
        model = Hidden().eval()
        torch.onnx.export(
            model, example, path, input_names=names, output_names=["out"], opset_version=opset, **options
        )


def files(name: str, folder: Path) -> tuple[Path, Path]:
    """The model, and the offline optimizer's version of it."""
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    path, optimized = folder / f"{name}.onnx", folder / f"{name}-optimized.onnx"
    if name in DOWNLOADS:
        path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{DOWNLOADS[name]}.onnx"))
    elif not path.exists():
        export(name, path)
    if not optimized.exists():
        fusions, width = FusionOptions("bert"), 384 if name in DOWNLOADS else 768
        # That fusion fails on ModernBERT's norms, which have no bias.
        fusions.enable_skip_layer_norm = name in DOWNLOADS
        optimize_model(str(path), "bert", 12, width, fusions).save_model_to_file(str(optimized))
    return path, optimized


def runner(path: Path, with_eaves: bool, size: Size) -> Callable[[], Any]:
    host = onnxruntime
    if with_eaves:
        import eaves.onnxruntime as host
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = len(os.sched_getaffinity(0)), 3
    session = host.InferenceSession(path, options)
    feeds = {x.name: texts(*size)[x.name] for x in session.get_inputs()}
    return lambda: session.run(None, feeds)[0]


def peak_megabytes(path: Path, with_eaves: bool, size: Size) -> int:
    runner(path, with_eaves, size)()
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def row(path: Path, optimized: Path, size: Size, rounds: int) -> list[str]:
    forms = {
        "stock": (path, False),
        "optimized": (optimized, False),
        "eaves": (path, True),
        "both": (optimized, True),
    }
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        memory = [pool.apply(peak_megabytes, (*forms[form], size)) for form in ("stock", "eaves")]
    runs = {form: runner(*arguments, size) for form, arguments in forms.items()}
    results = {form: run() for form, run in runs.items()}
    error = np.linalg.norm(results["eaves"] - results["stock"]) / np.linalg.norm(results["stock"])
    times = interleave({form: timer_of(run) for form, run in runs.items()}, rounds, lambda: None)
    best = min(times["stock"], times["optimized"], key=lambda timing: timing.median)
    gains = [
        Comparison(times["eaves"], times["stock"]),
        *(Comparison(times[x], best) for x in ("eaves", "both")),
    ]
    return [
        *(str(times[form]) for form in ("stock", "optimized", "eaves")),
        *map(str, gains),
        f"{memory[0]:,} to {memory[1]:,} MB",
        f"{error:.0e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=Path("target/encoders"))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    gains = "over stock | over the faster | eaves on the optimized"
    print(f"model | texts x tokens | stock | optimized | eaves | {gains} | peak memory | off by")
    for name in args.names or JOBS:
        paths = files(name, args.folder)
        for size in JOBS[name]:
            job = f"{size[0]} x {size[1]:,}{', padded' * (size[2] < 1)}"
            print(" | ".join([name, job, *row(*paths, size, args.rounds)]), flush=True)


if __name__ == "__main__":
    main()
