"""Models in conda-forge's llama.cpp. Stock's own results are the reference."""

import ctypes
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from programs import EAVES, HOME, LAYERS, MODEL, SERVING, TEXT, lines, random_model, run, served
from servers import ask, free_port, serving

import eaves

BIN = HOME / "conda" / "bin"
# The model is sure of what follows.
PROMPT = "".join(f"{number}, " for number in range(140, 156)) + "156,"
COMPLETE = [BIN / "llama-completion", "-m", MODEL, "-c", 512, "-no-cnv", "--no-display-prompt", "--no-warmup"]
GREEDY = [*COMPLETE, "--temp", 0, "-n", 10, "-p", PROMPT]
BRIEF = [*COMPLETE, "-n", 1, "-p", "Once upon a time"]


@pytest.fixture(scope="module")
def stock():
    done = run(*GREEDY)
    assert "157" in done.stdout and not lines(done.stderr)
    return done.stdout


@pytest.mark.parametrize(
    "options", [["-t", 2], ["-ctk", "q8_0", "-ctv", "bf16"], ["-ctk", "q5_1", "-ctv", "iq4_nl"]]
)
def test_every_layer_is_served_and_the_text_is_stocks(stock, options):
    done = run(*EAVES, "--", *GREEDY, *options)
    assert done.stdout == stock and served(done.stderr) == (10 * LAYERS, 0)
    assert lines(done.stderr)[0].startswith(SERVING) and len(lines(done.stderr)) == 2


def test_the_variables_are_enough_and_so_is_the_path_alone(stock):
    variables = dict(line.split("=", 1) for line in run(*EAVES, "--env").stdout.splitlines())
    assert served(run(*BRIEF, **variables).stderr) == (LAYERS, 0)
    alone = run(*BRIEF, "-ot", "^$=CPU", GGML_BACKEND_PATH=variables["GGML_BACKEND_PATH"])
    assert served(alone.stderr) == (LAYERS, 0)


def test_a_hybrid_model(tmp_path):
    command = [*GREEDY, "-m", random_model("tiny-hybrid", tmp_path), "-t", 2]
    done = run(*EAVES, "--", *command)
    assert done.stdout == run(*command).stdout and len(set(done.stdout.strip())) > 2
    # Two layers of attention for each token, and the prompt's six convolutions and delta rules.
    assert served(done.stderr) == (10 * 2, 6 + 6)


def server(launcher, port, options, log):
    command = [*launcher, BIN / "llama-server", "--host", "127.0.0.1", "--port", port, *options]
    return serving(command, (port, "/health"), log)


def test_an_embedding_model(tmp_path):
    """Through the server: on a busy machine, llama-embedding exits before it has printed all its numbers."""
    texts = ["The eaves keep the rain off the wall.", " ".join(TEXT.read_text().split()[:150])]
    model, log = ["-m", HOME / "minilm.gguf", "--embedding", "--no-warmup"], tmp_path / "log"

    def embed(launcher, *options):
        with server(launcher, port := free_port(), [*model, *options], log):
            return [item["embedding"] for item in ask(port, "/v1/embeddings", {"input": texts})["data"]]

    expected = embed([], "-fa", "off")
    np.testing.assert_allclose(embed([*EAVES, "--"]), expected, atol=1e-3)
    assert served(log.read_text()) == (6, 0)


@pytest.mark.parametrize(
    ("options", "variables", "cause"),
    [
        (["-fa", "off"], {}, "flash attention is off"),
        ([], {"EAVES_GGML_COMPUTE": "fast"}, 'EAVES_GGML_COMPUTE is "fast"'),
    ],
)
def test_idleness_is_explained(options, variables, cause):
    log = run(*EAVES, "--", *BRIEF, *options, **variables).stderr
    assert cause in lines(log)[0] and served(log) == (0, 0)


def test_the_comparison():
    bench = [BIN / "llama-bench", "-m", MODEL, "-p", 8, "-n", 1, "-d", 0, "-r", 1, "-t", 1, "--no-warmup"]
    tests = json.loads(run(*EAVES, "--compare", "--rounds", 1, "--json", "--", *bench).stdout)["tests"]
    assert [(test["settings"]["n_prompt"], len(test["tokens_per_second"])) for test in tests] == [
        (8, 3),
        (0, 3),
    ]


def serve(launcher, options, log):
    """For three requests at once, the log-probability of each first token, and the texts."""
    port, options = free_port(), ["-m", MODEL, "-c", 1024, *options]
    prompts = [TEXT.read_text()[200:400], "1, 2, 3, 4, 5, 6,", "Monday, Tuesday, Wednesday,"]
    bodies = [{"prompt": prompt, "n_predict": 4, "temperature": 0, "n_probs": 1} for prompt in prompts]
    with server(launcher, port, options, log), ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(pool.map(lambda body: ask(port, "/completion", body), bodies))
    return [reply["completion_probabilities"][0]["logprob"] for reply in replies], [
        r["content"] for r in replies
    ]


@pytest.mark.parametrize("options", [[], ["-np", 4, "--no-kv-unified"]], ids=["one cache", "a cache each"])
def test_the_server_answers_parallel_requests_as_stock_does(tmp_path, options):
    log = tmp_path / "log"
    expected_odds, expected_texts = serve([], ["-fa", "off", *options], log)
    odds, texts = serve([*EAVES, "--"], options, log)
    assert texts == expected_texts
    assert odds == pytest.approx(expected_odds, abs=0.02)
    assert served(log.read_text())[0] >= 4 * LAYERS


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"])
def test_blocks_have_the_bytes_that_ggml_writes(format):
    normal = np.random.default_rng(0).standard_normal((2000, 32))
    x = np.vstack([normal, normal + 3, normal * 1e-6, normal * 1e4, normal**3]).astype(np.float32)
    ours = eaves.quantize(x, format).data
    theirs = np.zeros_like(ours)
    quantise = getattr(ctypes.CDLL(BIN.parent / "lib" / "libggml-base.so"), f"quantize_row_{format}_ref")
    quantise(x.ctypes, theirs.ctypes, ctypes.c_int64(x.size))
    np.testing.assert_array_equal(ours, theirs)
