"""`eaves bench --model` on tiny random models, saved to a folder."""

import pytest
import torch
import transformers

import eaves.transformers
from eaves.cli import main

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
WHISPER = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 20}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, num_key_value_heads=2, max_position_embeddings=200, **SIZES)
    ),
    "bert": lambda: transformers.BertModel(transformers.BertConfig(vocab_size=50, **SIZES)),
    "vit": lambda: transformers.ViTModel(transformers.ViTConfig(image_size=48, **SIZES)),
    "whisper": lambda: transformers.WhisperModel(transformers.WhisperConfig(**WHISPER)),
}


def saved(kind, folder):
    torch.manual_seed(0)
    MODELS[kind]().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("kind", "jobs"),
    [
        ("llama", ["prefill", "one-pad", "follow-up", "decode", "decode-bf16", "chat"]),
        ("bert", ["encode", "encode-padded"]),
        ("vit", ["encode"]),
        ("whisper", ["encode"]),
    ],
)
def test_jobs_suit_the_kind_of_model(kind, jobs, tmp_path, run_json):
    report = run_json("bench --rounds 1 --model", saved(kind, tmp_path))
    assert [job["name"] for job in report["jobs"]] == jobs
    for job in report["jobs"]:
        assert job["error"] < (2e-2 if job["name"] == "decode-bf16" else 1e-5)
        stock, ours = (job["timings"][side]["seconds"] for side in ("sdpa", "eaves"))
        assert job["eaves_speedup"] == pytest.approx(stock / ours)


def test_a_cache_that_spoils_the_outputs_is_caught(tmp_path, run_json, monkeypatch):
    class Spoiling(eaves.transformers.Cache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys, -values, *args, **kwargs)

    monkeypatch.setattr(eaves.transformers, "Cache", Spoiling)
    command = "bench --job decode --job decode-bf16 --context 20 --model"
    report = run_json(command, saved("llama", tmp_path), status=1)
    assert [(job["description"], job["timings"]) for job in report["jobs"]] == [
        ("16 steps on 20 cached", {})
    ] * 2


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("bert", "--job decode", "only encode, encode-padded"),
        ("llama", "--context 500", "200 positions"),
        ("vit", "--context 5", "for text models"),
        (None, "", "cannot load the model"),
    ],
)
def test_a_bad_request_names_its_cause(kind, options, message, tmp_path, capsys):
    folder = saved(kind, tmp_path) if kind else str(tmp_path)
    assert main(["bench", "--model", folder, *options.split()]) == 2
    assert message in capsys.readouterr().err
