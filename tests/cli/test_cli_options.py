"""Options in the spellings that people use."""

import subprocess
import sys
from dataclasses import asdict

import pytest

from eaves._bench.models.source import located
from eaves._bench.workloads import WORKLOADS
from eaves.cli import main


@pytest.fixture
def listed(run_json):
    return lambda *words: run_json("bench --list", *words)["workloads"]


@pytest.mark.parametrize(
    ("field", "value", "spellings"),
    [
        ("dtype", "f32", "f32 F32 fp32 float32 torch.float32 torch.float np.float32"),
        ("dtype", "bf16", "BF16 bfloat16 BFloat16 torch.bfloat16 ml_dtypes.bfloat16"),
        ("dtype", "f16", "fp16 FP16 float16 half torch.half numpy.float16"),
        ("kv_dtype", "fp8", "FP8 e4m3 fp8_e4m3 float8_e4m3fn torch.float8_e4m3fn"),
        ("compute", "int16", "INT16 i16 torch.int16"),
        ("compute", "bf16", "bfloat16"),
        ("pattern", "follow-up", "follow_up Follow-Up"),
    ],
)
def test_names_in_any_usual_spelling(field, value, spellings, listed):
    for text in spellings.split():
        (w,) = listed("--shape", "1,2,8,16", f"--{field.replace('_', '-')}", text)
        assert w[field] == value


@pytest.mark.parametrize(
    "words",
    [
        ["1x8x512x64"],
        ["1X8X512X512X64"],
        ["1 \N{MULTIPLICATION SIGN} 8 \N{MULTIPLICATION SIGN} 512 \N{MULTIPLICATION SIGN} 64"],
        ["1*8*512*64"],
        ["(1, 8, 512, 64)"],
        ["[1,8,512,64,]"],
        ["torch.Size([1, 8, 512, 64])"],
        ["1", "8", "512", "64"],
        ["1,", "8,", "512,", "64"],
        ["1", "x", "8", "x", "512", "x", "64"],
    ],
)
def test_a_shape_in_any_usual_spelling(words, listed):
    small, w = listed("--shape", *words, "small")
    assert small["name"] == "small"
    assert [w[size] for size in ("batch", "heads", "queries", "keys", "width")] == [1, 8, 512, 512, 64]


def test_traits_change_named_workloads(listed):
    changed = [asdict(WORKLOADS[name]) | {"dtype": "bf16"} for name in ("gpt2", "decode-in-cache")]
    assert listed("GPT2", "decode_in_cache", "gpt2", "--dtype", "bfloat16") == changed
    assert {w["dtype"] for w in listed("--dtype", "half")} == {"f16"}
    assert listed("decode-fp8", "--kv-dtype", "bf16")[0]["kv_dtype"] is None


def test_beside_a_shape_traits_leave_named_workloads_alone(listed):
    assert [w["dtype"] for w in listed("small", "--shape", "1,1,8,8", "--dtype", "f16")] == ["f32", "f16"]


def test_a_changed_workload_is_spelled_out_under_the_table(capsys):
    assert main(["bench", "small", "--dtype", "float16", "--rounds", "1"]) == 0
    assert "small: B=1 H=1 L=64 S=64 E=64 f16." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("./missing", "there is no folder"),
        ("../missing", "there is no folder"),
        ("~/missing", "there is no folder"),
        ("missing/", "there is no folder"),
        ("a/b/c", "there is no folder"),
        ("my models/x", "there is no folder"),
        ("empty", "has no config.json"),
        ("model.gguf", "it is a file"),
    ],
)
def test_a_wrong_path_to_a_model_is_called_so(name, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "empty").mkdir()
    (tmp_path / "model.gguf").touch()
    assert main(["bench", "--model", name]) == 2
    assert cause in capsys.readouterr().err


def test_a_wrong_path_fails_before_the_slow_imports(tmp_path):
    script = """import sys, eaves.cli
print(eaves.cli.main(["bench", "--model", "./missing"]), {"torch", "transformers"} & set(sys.modules))"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "2 set()\n"


def test_hub_names_pass_and_home_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "config.json").touch()
    assert located("~") == str(tmp_path)
    for name in ("gpt2", "Qwen/Qwen2.5-0.5B"):
        assert located(name) == name
