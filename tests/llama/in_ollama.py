"""conda-forge's Ollama, whose ggml is altered and has no version. Its cloud features are off."""

import re

import pytest
from programs import EAVES, HOME, SERVING, lines, random_model, run
from servers import ask, free_port, serving

OLLAMA = HOME / "ollama" / "bin" / "ollama"


@pytest.fixture(scope="module")
def modelfile(tmp_path_factory):
    model = random_model("tiny", tmp_path_factory.mktemp("model"))
    model.with_name("Modelfile").write_text(f"FROM ./{model.name}\n")
    return model.with_name("Modelfile")


def generate(launcher, modelfile, home, own_engine):
    """The text, and the server's log."""
    home.mkdir()
    port, log = free_port(), home / "log"
    variables = {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NEW_ENGINE": str(int(own_engine)),
    }
    options = {"temperature": 0, "num_predict": 8, "num_thread": 2, "num_ctx": 512}
    body = {"model": "random", "prompt": "the eaves", "raw": True, "stream": False, "options": options}
    with serving([*launcher, OLLAMA, "serve"], (port, "/api/version"), log, **variables):
        run(OLLAMA, "create", "random", "-f", modelfile, **variables)
        text = ask(port, "/api/generate", body)["response"]
    return text, log.read_text()


@pytest.mark.parametrize("own_engine", [False, True], ids=["llama.cpp's engine", "its own engine"])
def test_it_is_served_and_generates_as_stock(modelfile, tmp_path, own_engine):
    expected, _ = generate([], modelfile, tmp_path / "stock", own_engine)
    text, log = generate([*EAVES, "--"], modelfile, tmp_path / "eaves", own_engine)
    assert text == expected and re.fullmatch("[a-z]{8}", text)
    (line,) = lines(log)
    assert line.startswith(SERVING)
