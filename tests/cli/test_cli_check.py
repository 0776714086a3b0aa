import json
import subprocess
import sys

import pytest
import torch

from eaves._bench import accuracy
from eaves.cli import main


def test_every_case_matches_float64_and_torch(run_json):
    report = run_json("check")
    cases = {case["workload"]["name"]: case for case in report["cases"]}
    assert set(cases) == {w.name for w in accuracy.CASES}
    for name in ("small", "medium", "large"):
        assert 0 < cases[name]["against_float64"] < 2e-6
        assert cases[name]["against_torch"] < 2e-6


def one_entry_off(by):
    def change(out):
        out[0, 0, -1, -1] += by
        return out

    return change


@pytest.mark.parametrize("change", [one_entry_off(1e-4), one_entry_off(torch.nan), lambda out: out[0]])
def test_a_mismatch_fails_the_command(change, spoil_drop_in, monkeypatch, run_json, capsys):
    monkeypatch.setattr(accuracy, "CASES", accuracy.CASES[:1])
    spoil_drop_in(change)
    assert [case["ok"] for case in run_json("check", status=1)["cases"]] == [False]
    assert main(["check"]) == 1
    assert "MISMATCH in small" in capsys.readouterr().out


def test_disagreeing_with_torch_alone_fails_too(monkeypatch, run_json):
    monkeypatch.setattr(accuracy, "CASES", accuracy.CASES[:1])
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, *_, **__: q)
    (case,) = run_json("check", status=1)["cases"]
    assert case["against_float64"] < case["limit"] < case["against_torch"]


def run_with_numpy_alone(*argv, before=""):
    script = f"""
import runpy, sys
sys.modules.update(dict.fromkeys("torch rich ml_dtypes onnx onnxruntime openvino transformers".split()))
{before}
runpy.run_module("eaves", run_name="__main__")
"""
    return subprocess.run([sys.executable, "-c", script, *map(str, argv)], capture_output=True, text=True)


def test_check_needs_only_numpy():
    done = run_with_numpy_alone("check")
    assert done.returncode == 0, done.stderr
    assert "match float64 (PyTorch is not installed)" in done.stdout
    assert "bf16: not run: bf16 arrays need torch or ml_dtypes" in done.stdout


def test_a_mismatch_reaches_the_exit_status_of_the_process():
    spoil = "import eaves; eaves.scaled_dot_product_attention = lambda q, *a, **k: q"
    done = run_with_numpy_alone("check", before=spoil)
    assert done.returncode == 1
    assert "MISMATCH in small, medium, large" in done.stdout


def test_the_other_commands_need_only_numpy(tmp_path):
    bench = run_with_numpy_alone("bench", "small", "train", "--rounds", 1, "--threads", 1, "--json")
    small, train = json.loads(bench.stdout)["results"]
    assert [entry["library"] for entry in small["contenders"]] == ["eaves"]
    assert train["left_out"] == ["not run: gradients need torch"]

    shrink = "from eaves._bench.roofline import ceilings; ceilings.MEMORY_BYTES = 1 << 22"
    shrink += "; from eaves._bench.roofline import survey; survey.ATTEMPTS = 1"
    page = tmp_path / "page.html"
    roofline = run_with_numpy_alone("roofline", "small", "--rounds", 1, "-o", page, before=shrink)
    assert roofline.returncode == 0, roofline.stderr
    assert "eaves small" in page.read_text(encoding="utf-8")

    assert "prefill" in run_with_numpy_alone("explain", "small").stdout
    model = run_with_numpy_alone("bench", "--model", tmp_path)
    assert (model.returncode, model.stdout) == (2, "")
    assert "pip install torch" in model.stderr
