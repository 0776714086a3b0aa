"""The checks that need llama.cpp built from source."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from programs import EAVES, HOME, run, served

BIN = HOME / "build" / "bin"


def test_operations():
    """The program fails if any case that the device supports does."""
    done = run(*EAVES, "--", BIN / "test-backend-ops", "-b", "eaves", "-o", "FLASH_ATTN_EXT")
    ((passed, supported),) = re.findall(r"(\d+)/(\d+) tests passed", done.stdout)
    print(f"\n{passed} of {supported} cases pass")
    assert served(done.stderr) >= int(passed) == int(supported) >= 4000


def log_probabilities(folder, cache, launcher):
    file = folder / "logits.npz"
    packages = f"{HOME / 'source'}:{HOME / 'packages'}"
    python = ["env", f"PYTHONPATH={packages}", f"LLAMA_CPP_LIB_PATH={BIN}", sys.executable]
    done = run(*launcher, *python, Path(__file__).with_name("logits.py"), file, cache)
    assert bool(served(done.stderr)) == bool(launcher)
    with np.load(file) as saved:
        logits = {job: rows.astype(np.float64) for job, rows in saved.items()}
    return {job: rows - np.log(np.exp(rows).sum(axis=1, keepdims=True)) for job, rows in logits.items()}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return log_probabilities(tmp_path_factory.mktemp("f32"), "f32", [])


@pytest.mark.parametrize("cache", ["f16", "bf16", "q8_0", "q4_0"])
def test_divergence(reference, tmp_path, cache):
    def divergence(name, launcher):
        logs = log_probabilities(tmp_path, cache, launcher)
        by_token = {job: (np.exp(want) * (want - logs[job])).sum(axis=1) for job, want in reference.items()}
        print(f"\n{cache}, {name}:", *(f"{job} {tokens.mean():.2e}" for job, tokens in by_token.items()))
        return np.concatenate(list(by_token.values())).mean()

    assert divergence("eaves", [*EAVES, "--"]) <= divergence("stock", [])
