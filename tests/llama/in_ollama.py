"""conda-forge's Ollama, whose ggml has no version. Its model is made here, and its cloud features are off."""

import re

import gguf
import numpy as np
import pytest
from programs import EAVES, HOME, run
from servers import ask, free_port, serving

OLLAMA = HOME / "ollama" / "bin" / "ollama"
WIDTH = 64


@pytest.fixture(scope="module")
def modelfile(tmp_path_factory):
    """One layer of random weights, with a token for each byte and letter."""
    folder, random = tmp_path_factory.mktemp("model"), np.random.default_rng(0)
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= dict.fromkeys("▁abcdefghijklmnopqrstuvwxyz", kinds.NORMAL)
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_context_length(512)
    writer.add_block_count(1)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_rope_dimension_count(WIDTH)
    writer.add_rope_freq_base(1e4)
    writer.add_layer_norm_rms_eps(1e-5)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", random.standard_normal((WIDTH, WIDTH), np.float32) / 8)
    embedding, output = random.standard_normal((2, len(tokens), WIDTH), np.float32)
    output[:-26] = 0  # So it writes letters.
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", output)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (folder / "Modelfile").write_text("FROM ./model.gguf\n")
    return folder / "Modelfile"


def generate(launcher, modelfile, home, own_engine):
    """The text, and the server's log."""
    home.mkdir()
    port, log = free_port(), home / "log"
    variables = {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_FLASH_ATTENTION": "1",
        "OLLAMA_NEW_ENGINE": str(int(own_engine)),
    }
    options = {"temperature": 0, "num_predict": 8, "num_thread": 1}
    body = {"model": "random", "prompt": "the eaves", "raw": True, "stream": False, "options": options}
    with serving([*launcher, OLLAMA, "serve"], (port, "/api/version"), log, **variables):
        run(OLLAMA, "create", "random", "-f", modelfile, **variables)
        text = ask(port, "/api/generate", body)["response"]
    return text, log.read_text()


@pytest.mark.parametrize("own_engine", [False, True], ids=["llama.cpp's engine", "its own engine"])
def test_it_generates_as_stock_and_the_plugin_says_why(modelfile, tmp_path, own_engine):
    expected, _ = generate([], modelfile, tmp_path / "stock", own_engine)
    text, log = generate([*EAVES, "--"], modelfile, tmp_path / "eaves", own_engine)
    assert text == expected and re.fullmatch("[a-z]{8}", text)
    assert set(re.findall("eaves: .*", log)) == {
        "eaves: the plug-in is off, because this ggml has no version"
    }
