"""`eaves ggml`, with scripts in place of llama.cpp. tools/test-llama runs the real programs."""

import json
import os
import signal
import subprocess
import sys

import pytest

from eaves.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the plug-in is for Linux")

ECHO = "print(json.dumps([sys.argv[1:], dict(os.environ)])); sys.exit(7)"
BENCH = """
option = lambda name: sys.argv[sys.argv.index(name) + 1]
ours = "GGML_BACKEND_PATH" in os.environ
if ours:
    print(os.environ.get("SAYS", "eaves: served 3 attention operations"), file=sys.stderr)
rate = 90 if ours else {"0": 30, "1": 20}[option("-fa")]
print(json.dumps([
    dict(n_prompt=512, n_gen=0, n_depth=int(depth), n_threads=int(threads), flash_attn=option("-fa"),
         backends="eaves" * ours, avg_ts=rate - 1, samples_ts=[rate - 2, rate])
    for depth in option("-d").split(",") for threads in "12"
]))
"""


@pytest.fixture
def script(tmp_path):
    def write(name, code):
        path = tmp_path / name
        path.write_text(f"#!{sys.executable} -S\nimport json, os, sys\n{code}\n")
        path.chmod(0o755)
        return str(path)

    return write


@pytest.fixture
def plugin(capfd):
    assert main(["ggml", "--path"]) == 0
    (path,), errors = (text.splitlines() for text in capfd.readouterr())
    assert os.path.isabs(path) and not errors
    return path


def test_the_program_gets_the_plugin_and_its_own_words(script, plugin, capfd):
    words = ["--shape", "1", "2", "--json", "--", "$(a b); *", "", "-h"]
    assert main(["ggml", "--", script("llama server", ECHO), *words]) == 7
    out, errors = capfd.readouterr()
    arguments, variables = json.loads(out)
    assert arguments == words
    assert (variables["GGML_BACKEND_PATH"], variables["LLAMA_ARG_FLASH_ATTN"]) == (plugin, "on")
    assert "never loaded the plug-in" in errors
    assert not os.path.exists(variables["EAVES_GGML_RECEIPT"])


@pytest.mark.parametrize(("given", "added"), [([], ["-fa", "1"]), (["--flash_attn", "0"], [])])
def test_llama_bench_is_told_by_an_option(script, capfd, given, added):
    main(["ggml", "--", script("llama-bench", ECHO), *given])
    assert json.loads(capfd.readouterr().out)[0] == given + added


@pytest.mark.parametrize(
    ("version", "cause"), [("1.1.0", "this is ggml 1.1.0"), ("1.0.0", "exports no ggml_backend_get_device")]
)
def test_the_plugin_declines_a_ggml_that_it_does_not_know(script, tmp_path, capfd, version, cause):
    library = tmp_path / "libggml-base.so"
    source = f'const char *ggml_version(void) {{ return "{version}"; }}'
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source.encode(), check=True)
    host = f"""
import ctypes
ctypes.CDLL({str(library)!r})
plugin = ctypes.CDLL(os.environ["GGML_BACKEND_PATH"])
print(plugin.ggml_backend_score(), plugin.ggml_backend_init())
"""
    assert main(["ggml", "--", script("host", host)]) == 0
    out, errors = capfd.readouterr()
    (line,) = errors.splitlines()
    assert out == "0 0\n" and cause in line


def test_statuses_are_a_shells(script, tmp_path, capfd):
    assert main(["ggml", "--", script("killed", "os.kill(os.getpid(), 9)")]) == 137
    assert main(["ggml", "--", str(tmp_path)]) == 126
    assert main(["ggml", "--", str(tmp_path / "absent")]) == 127
    assert "absent': No such file" in capfd.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_reach_the_program(script, number):
    waits = f"import signal\nsignal.pthread_sigmask(signal.SIG_BLOCK, [{int(number)}])\nprint(flush=True)\n"
    server = script("server", f"{waits}sys.exit(signal.sigtimedwait([{int(number)}], 60).si_signo)")
    # A test runner in the background ignores interrupts, and would pass that on.
    start = (
        "import signal, sys; signal.signal(2, signal.SIG_DFL); from eaves.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", start, "ggml", "--", server]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as launcher:
        launcher.stdout.readline()
        launcher.send_signal(number)
    assert launcher.returncode == number


@pytest.mark.parametrize(("options", "gain"), [([], 3), (["-ctv", "f16,q8_0"], 4.5)])
def test_the_gain_is_over_the_faster_form_that_stock_can_run(script, capfd, options, gain):
    assert main(["ggml", "--compare", "--rounds", "1", "--json", "--", script("bench", BENCH), *options]) == 0
    tests = json.loads(capfd.readouterr().out)["tests"]
    assert [test["settings"]["n_depth"] for test in tests] == [0, 0, 2048, 2048, 8192, 8192]
    assert {test["gain"] for test in tests} == {gain}


def test_the_table_names_the_settings_that_vary(script, capfd):
    assert main(["ggml", "--compare", "--markdown", "--", script("bench", BENCH), "-d", "64"]) == 0
    assert "| 2 | prompt of 512 | 64 | 20.0 | 30.0 | 90.0 | 3.00x |" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("words", "code", "variables", "cause"),
    [
        ([], None, {}, "needs --path or a program"),
        (["--compare"], None, {}, "needs a llama-bench command"),
        (["--path", "--"], "", {}, "runs no program"),
        (["--json", "--"], "", {}, "need --compare"),
        (["--"], "", {"GGML_BACKEND_PATH": "/lib/other.so"}, "already names '/lib/other.so'"),
        (["--compare", "--"], "print('hello')", {}, "printed none of its results"),
        (["--compare", "--"], "sys.exit('no such model')", {}, "no such model"),
        (["--compare", "--"], BENCH, {"SAYS": "eaves: the plug-in is off"}, "the plug-in is off"),
    ],
)
def test_a_bad_request_names_its_cause(script, capfd, monkeypatch, words, code, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["ggml", *words, *([] if code is None else [script("program", code)])]) == 2
    assert cause in capfd.readouterr().err
