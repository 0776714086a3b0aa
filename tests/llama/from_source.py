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
    return {job: rows - np.log(np.exp(rows).sum(axis=2, keepdims=True)) for job, rows in logits.items()}


def standard_error(by_token):
    """Over the passages: within one, a rounded key moves all later tokens together."""
    return by_token.mean(axis=1).std(ddof=1) / len(by_token) ** 0.5


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return log_probabilities(tmp_path_factory.mktemp("f32"), "f32", [])


@pytest.mark.parametrize("cache", ["f16", "bf16", "q8_0", "q4_0"])
def test_divergence(reference, tmp_path, cache):
    def divergence(name, launcher):
        logs = log_probabilities(tmp_path, cache, launcher)
        jobs = {job: (np.exp(want) * (want - logs[job])).sum(axis=2) for job, want in reference.items()}
        means = (f"{job} {x.mean():.2e} +-{standard_error(x) / x.mean():.0%}" for job, x in jobs.items())
        print(f"\n{cache}, {name}:", *means)
        return np.concatenate(list(jobs.values()), axis=1)

    excess = divergence("eaves", [*EAVES, "--"]) - divergence("stock", [])
    # With these, both have little but the cache's error, and each layer's last bits decide how that rounds.
    assert excess.mean() <= (3 * standard_error(excess) if cache in ("f16", "q4_0") else 0)
