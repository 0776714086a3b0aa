"""Running llama.cpp's programs. tools/test-llama fetches them, and names the test files of this folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ["LLAMA_HOME"])
MODEL = HOME / "smollm2-f32.gguf"
LAYERS = 30
SERVING = "eaves: serving attention on ggml's threads"
EAVES = [sys.executable, "-m", "eaves", "ggml"]
TEXT = Path(__file__).parents[2] / "LICENSE-APACHE"
# On a busy machine, waiting at ggml's barriers makes a run many times slower. One test asks for more threads.
os.environ.setdefault("LLAMA_ARG_THREADS", "1")


def run(*command: object, **variables: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def served(log: str) -> tuple[int, int]:
    """The operations of attention, and of linear attention."""
    found = re.search(r"eaves: served (\d+) attention operations(?: and (\d+) of linear attention)?", log)
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def lines(log: str) -> list[str]:
    return re.findall(r"eaves: .*", log)


def random_model(shape: str, folder: Path) -> Path:
    script, model = Path(__file__).parents[2] / "benchmarks" / "random_gguf.py", folder / f"{shape}.gguf"
    run(sys.executable, script, shape, model, "--f32")
    return model
