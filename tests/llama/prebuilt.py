"""SmolLM2 in conda-forge's llama.cpp. Stock's own results are the reference."""

import ctypes
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from programs import EAVES, HOME, LAYERS, MODEL, TEXT, run, served
from servers import ask, free_port, serving

import eaves

BIN = HOME / "conda" / "bin"
# Over 256 tokens, so that generation is served too. The model is sure of what follows.
PROMPT = "".join(f"{number}, " for number in range(100, 156)) + "156,"
COMPLETE = [BIN / "llama-completion", "-m", MODEL, "-c", 512, "-no-cnv", "--no-display-prompt", "--no-warmup"]
GREEDY = [*COMPLETE, "--temp", 0, "-n", 10, "-p", PROMPT]
BRIEF = [*COMPLETE, "-n", 1, "-p", "Once upon a time"]


def lines(log):
    return re.findall(r"eaves: .*", log)


@pytest.fixture(scope="module")
def stock():
    done = run(*GREEDY)
    assert "157" in done.stdout and not lines(done.stderr)
    return done.stdout


@pytest.mark.parametrize("options", [["-t", 2], ["-fa", "auto", "-ctk", "q8_0", "-ctv", "bf16"]])
def test_every_layer_is_served_and_the_text_is_stocks(stock, options):
    done = run(*EAVES, "--", *GREEDY, *options)
    assert done.stdout == stock
    assert served(done.stderr) == 10 * LAYERS
    assert "ggml's threads" in done.stderr


@pytest.mark.parametrize(
    ("options", "variables", "cause"),
    [
        (["-fa", "off"], {}, "flash attention is off"),
        (["-ctk", "q5_1"], {}, "keys of type q5_1"),
        ([], {"EAVES_GGML_COMPUTE": "fast"}, 'EAVES_GGML_COMPUTE is "fast"'),
    ],
)
def test_idleness_is_explained(options, variables, cause):
    log = run(*EAVES, "--", *BRIEF, *options, **variables).stderr
    assert cause in lines(log)[0] and not served(log)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('const char *ggml_version(void) { return "7.1.0"; }', "this is ggml 7.1.0"),
        # To the plug-in, whose probe holds pointers a word apart, a tensor has gained a field.
        (
            "#include <stddef.h>\n"
            "size_t ggml_get_data(size_t *words) { return words[words[31] - words[30] == 8 ? 32 : 31]; }",
            "another interface",
        ),
    ],
    ids=["version", "layout"],
)
def test_an_unknown_ggml_runs_as_stock(tmp_path, source, cause):
    (tmp_path / "other.c").write_text(source)
    run("cc", "-shared", "-fPIC", "-o", tmp_path / "other.so", tmp_path / "other.c")
    (line,) = lines(run(*EAVES, "--", "env", f"LD_PRELOAD={tmp_path / 'other.so'}", *BRIEF).stderr)
    assert cause in line


def test_the_comparison():
    bench = [BIN / "llama-bench", "-m", MODEL, "-p", 8, "-n", 1, "-d", 0, "-r", 1, "-t", 1, "--no-warmup"]
    tests = json.loads(run(*EAVES, "--compare", "--rounds", 1, "--json", "--", *bench).stdout)["tests"]
    assert [(test["settings"]["n_prompt"], len(test["tokens_per_second"])) for test in tests] == [
        (8, 3),
        (0, 3),
    ]


def serve(launcher, options, log):
    """For three requests at once, the log-probability of each first token, and the texts."""
    port = free_port()
    command = [
        *launcher,
        BIN / "llama-server",
        "-m",
        MODEL,
        "-c",
        1024,
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    prompts = [TEXT.read_text()[200:400], "1, 2, 3, 4, 5, 6,", "Monday, Tuesday, Wednesday,"]
    bodies = [{"prompt": prompt, "n_predict": 4, "temperature": 0, "n_probs": 1} for prompt in prompts]
    with serving(command + options, (port, "/health"), log), ThreadPoolExecutor(len(bodies)) as pool:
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
    assert served(log.read_text()) >= 2 * LAYERS


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"])
def test_blocks_have_the_bytes_that_ggml_writes(format):
    normal = np.random.default_rng(0).standard_normal((2000, 32))
    x = np.vstack([normal, normal + 3, normal * 1e-6, normal * 1e4, normal**3]).astype(np.float32)
    ours = eaves.quantize(x, format).data
    theirs = np.zeros_like(ours)
    quantise = getattr(ctypes.CDLL(BIN.parent / "lib" / "libggml-base.so"), f"quantize_row_{format}_ref")
    quantise(x.ctypes, theirs.ctypes, ctypes.c_int64(x.size))
    np.testing.assert_array_equal(ours, theirs)
