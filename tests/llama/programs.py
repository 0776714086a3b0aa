"""Running llama.cpp's programs. tools/test-llama fetches them, and names the test files of this folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ["LLAMA_HOME"])
MODEL = HOME / "smollm2-f32.gguf"
LAYERS = 30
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


def served(log: str) -> int:
    found = re.search(r"eaves: served (\d+) attention operations", log)
    return int(found[1]) if found else 0
