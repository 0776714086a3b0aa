"""The checks that need llama.cpp built from source."""

import functools
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from programs import EAVES, HOME, MODEL, lines, random_model, run, served

BIN = HOME / "build" / "bin"


@pytest.mark.parametrize(
    ("name", "least"), [("FLASH_ATTN_EXT", 5000), ("GATED_DELTA_NET", 30), ("SSM_CONV", 30)]
)
def test_operations(name, least):
    """Each case runs on two CPU back ends. Were the reference not stock, twice as many would be served."""
    done = run(*EAVES, "--", BIN / "test-backend-ops", "-b", "CPU", "-o", name)
    ((passed, cases),) = re.findall(r"(\d+)/(\d+) tests passed", done.stdout)
    count = sum(served(done.stderr))
    print(f"\n{name}: {passed} of {cases} cases pass, and {count} are served", *lines(done.stderr), sep="\n")
    assert least <= count <= int(passed) == int(cases)


def log_probabilities(folder, model, cache, launcher):
    file = folder / f"logits-{len(launcher)}.npz"
    packages = f"{HOME / 'source'}:{HOME / 'packages'}"
    python = ["env", f"PYTHONPATH={packages}", f"LLAMA_CPP_LIB_PATH={BIN}", sys.executable]
    done = run(*launcher, *python, Path(__file__).with_name("logits.py"), file, model, cache)
    assert [count > 0 for count in served(done.stderr)] == [bool(launcher), bool(launcher) and model != MODEL]
    with np.load(file) as saved:
        logits = {job: rows.astype(np.float64) for job, rows in saved.items()}
    return {job: rows - np.log(np.exp(rows).sum(axis=2, keepdims=True)) for job, rows in logits.items()}


def standard_error(by_token):
    """Over the passages: within one, a rounded key moves all later tokens together."""
    return by_token.mean(axis=1).std(ddof=1) / len(by_token) ** 0.5


@pytest.fixture(scope="module")
def model_and_reference(tmp_path_factory):
    @functools.cache
    def prepare(name):
        folder = tmp_path_factory.mktemp("f32")
        model = MODEL if name == "SmolLM2" else random_model(name, folder)
        return model, log_probabilities(folder, model, "f32", [])

    return prepare


CACHES = ["f16", "bf16", "q8_0", "f8_e4m3", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]


@pytest.mark.parametrize(
    ("name", "cache"),
    [*(("SmolLM2", cache) for cache in CACHES), ("tiny-hybrid", "f16"), ("tiny-hybrid", "q8_0")],
)
def test_divergence(model_and_reference, name, cache, tmp_path):
    model, reference = model_and_reference(name)

    def divergence(side, launcher):
        logs = log_probabilities(tmp_path, model, cache, launcher)
        jobs = {job: (np.exp(want) * (want - logs[job])).sum(axis=2) for job, want in reference.items()}
        means = (f"{job} {x.mean():.2e} +-{standard_error(x) / x.mean():.0%}" for job, x in jobs.items())
        print(f"\n{model.stem}, {cache}, {side}:", *means)
        return np.concatenate(list(jobs.values()), axis=1)

    with ThreadPoolExecutor() as pool:
        ours, stocks = pool.map(divergence, ["eaves", "stock"], [[*EAVES, "--"], []])
    # With the others, both have little but the cache's error, and each layer's last bits decide how that
    # rounds.
    assert (ours - stocks).mean() <= (0 if cache in ("bf16", "q8_0") else 3 * standard_error(ours - stocks))
