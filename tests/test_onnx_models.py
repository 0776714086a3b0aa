"""Whole models in ONNX Runtime: families as torch exports them, and real files."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import eaves.onnxruntime
from eaves._onnx import files
from onnx_graphs import assert_served, padding

SMALL = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "intermediate_size": 32,
    "vocab_size": 100,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "bert": {},
    "bloom": {},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16},
    "distilbert": {},
    "falcon": {},
    "gemma2": {**GROUPED, "sliding_window": 9, "attn_logit_softcapping": 2.0},
    "gpt2": {},
    "gpt_neo": {"attention_types": [[["local"], 1]], "num_layers": 1, "window_size": 9},
    "llama": GROUPED,
    "modernbert": {"num_hidden_layers": 2, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    "mpnet": {},
    "mpt": {},
    "t5": {"d_ff": 32, "d_kv": 8},
    "xglm": {"ffn_dim": 32},
    "xlm": {},
}
WITH_SDPA = ("bert", "falcon", "gpt2", "llama", "modernbert")
EXPORTS = [
    *((family, "eager", False, 17) for family in FAMILIES),
    *((family, "sdpa", False, 17) for family in WITH_SDPA),
    ("modernbert", "sdpa", True, 20),
    ("modernbert", "sdpa", True, 23),
]


def texts(lengths, tokens, *, left=False):
    mask = padding(lengths, tokens, left=left)
    ids = np.random.default_rng(0).integers(3, 100, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}


class Hidden(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        auto = (
            transformers.T5EncoderModel if config.model_type == "t5" else transformers.AutoModel.from_config
        )
        self.model = auto(config)
        # The usual weights are so small that every key would weigh the same.
        for weights in self.model.parameters():
            torch.nn.init.normal_(weights, std=0.2) if weights.dim() > 1 else None

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def export(path, family, attention, dynamo, opset):
    torch.manual_seed(0)
    settings = SMALL | FAMILIES[family] | {"attn_implementation": attention, "use_cache": False}
    config, names = transformers.AutoConfig.for_model(family, **settings), ["input_ids", "attention_mask"]
    example, axes = texts([20, 13], 20), {0: "texts", 1: "tokens"}
    sizes = {"dynamic_shapes": (axes, axes), "verbose": False}
    if not dynamo:
        sizes = {"dynamic_axes": dict.fromkeys([*names, "out"], axes)}
    inputs = tuple(torch.from_numpy(example[name]) for name in names)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        naming = {"input_names": names, "output_names": ["out"]}
        torch.onnx.export(
            Hidden(config).eval(), inputs, path, dynamo=dynamo, opset_version=opset, **naming, **sizes
        )
    return settings["num_hidden_layers"]


def graph_of(path):
    return onnx.load_from_string(files.in_memory(path, 0, {})[1]).graph


@pytest.mark.parametrize(("family", "attention", "dynamo", "opset"), EXPORTS)
def test_families(tmp_path, family, attention, dynamo, opset):
    path = tmp_path / "model.onnx"
    layers = export(path, family, attention, dynamo, opset)
    cases = texts([37, 20, 0], 37), texts([37, 5], 37, left=True), texts([3], 3)
    if opset == 23:  # Its RotaryEmbedding is exported for one text only.
        cases = texts([20], 37), texts([0], 37)
    assert_served(path, *cases, nodes=layers, tolerance=1e-4)
    assert "Softmax" not in {node.op_type for node in graph_of(path).node}


def minilm(file):
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")


def test_minilm():
    assert_served(minilm("model"), texts([70, 31, 0], 70), texts([4], 4), nodes=6)


def test_minilm_in_int8():
    """Each layer rounds its input to 8 bits, so a last bit can become a whole step."""
    stock, ours = (
        host.InferenceSession(minilm("model_quantized")) for host in (onnxruntime, eaves.onnxruntime)
    )
    exact = onnxruntime.InferenceSession(minilm("model")).run(None, feeds := texts([70, 31, 0], 70))[0]
    errors = [np.linalg.norm(session.run(None, feeds)[0] - exact) for session in (stock, ours)]
    assert ours.served == 6
    assert errors[1] == pytest.approx(errors[0], rel=0.1)


def test_minilm_after_the_offline_optimizer(tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    optimized = optimize_model(minilm("model"), "bert", num_heads=12, hidden_size=384, opt_level=0)
    assert optimized.get_fused_operator_statistics()["Attention"] == 6
    assert_served(optimized.model, texts([70, 31, 1], 70), nodes=6)


def test_minilm_through_fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name, sentences = (
        "Xenova/all-MiniLM-L6-v2",
        ["Rain drips from the eaves. " * 12, "Swallows nest there.", ""],
    )
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384, "onnx/model.onnx")
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        folder = hf_hub_download(name, file).removesuffix(file)
    minilm("model")
    expected = list(TextEmbedding(name, specific_model_path=folder).embed(sentences))
    with eaves.onnxruntime.patch() as patch:
        actual = list(TextEmbedding(name, specific_model_path=folder).embed(sentences))
    assert patch.report().endswith("model.onnx: eaves serves 6 of 6 attention nodes")
    np.testing.assert_allclose(actual, expected, atol=1e-6)
