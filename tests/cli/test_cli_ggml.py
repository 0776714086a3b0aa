"""`eaves ggml`, with scripts in place of llama.cpp. tools/test-llama runs the real programs."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from eaves._core.libraries import ggml_launcher
from eaves.cli import main

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="they read /proc; tests/artifacts runs anywhere"
)

LAUNCHER = [sys.executable, "-B", "-m", "eaves", "ggml", "--"]
ECHO = "print(json.dumps([sys.argv[1:], dict(os.environ)])); sys.exit(7)"
BENCH = """
option = lambda name: sys.argv[sys.argv.index(name) + 1]
ours = "libeaves_ggml" in open("/proc/self/maps").read()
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


def launch(*command, before=()):
    return subprocess.run([*before, *LAUNCHER, *command], capture_output=True, text=True)


def test_the_program_gets_the_plugin_and_its_own_words(script, plugin):
    words = ["--shape", "1", "2", "--json", "--", "$(a b); *", "", "-h"]
    done = launch(script("llama server", ECHO), *words)
    arguments, variables = json.loads(done.stdout)
    assert (done.returncode, arguments, done.stderr) == (7, words, "")
    assert variables["GGML_BACKEND_PATH"] == variables["LD_PRELOAD"] == plugin
    assert not any(name.startswith("LLAMA_ARG") for name in variables)


def test_the_printed_variables_are_those_that_a_program_gets(script, plugin, capfd, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", f"libm.so.6 {plugin}")
    monkeypatch.setenv("OLLAMA_FLASH_ATTENTION", "0")
    assert main(["ggml", "--env"]) == 0
    printed = dict(line.split("=", 1) for line in capfd.readouterr().out.splitlines())
    assert printed["LD_PRELOAD"] == f"libm.so.6:{plugin}" and printed["OLLAMA_FLASH_ATTENTION"] == "0"
    _, variables = json.loads(launch(script("program", ECHO)).stdout)
    assert printed.items() <= variables.items() and len(printed) == 3


@pytest.fixture
def unpacked(plugin, tmp_path):
    """The native launcher and the plug-in in a folder of this name, as from an archive."""

    def unpack(name):
        (folder := tmp_path / name).mkdir()
        (folder / "libeaves_ggml.so").symlink_to(plugin)
        return Path(shutil.copy(ggml_launcher(), folder))

    return unpack


@pytest.mark.parametrize("name", ["my env", os.fsdecode(b"caf\xe9")])
def test_the_native_launcher_preloads_from_any_folder_and_through_a_link(unpacked, tmp_path, name):
    (link := tmp_path / "link").symlink_to(unpacked(name))
    done = subprocess.run([link, "cat", "/proc/self/maps"], capture_output=True)
    assert b"libeaves_ggml.so" in done.stdout and not done.stderr


def test_the_printed_variables_preload_from_a_path_with_spaces(unpacked):
    lines = subprocess.check_output([unpacked("my env"), "--env"], text=True).splitlines()
    printed = dict(line.split("=", 1) for line in lines)
    done = subprocess.run(["cat", "/proc/self/maps"], env=os.environ | printed, capture_output=True)
    assert b"libeaves_ggml.so" in done.stdout and not done.stderr


@pytest.mark.parametrize(
    ("folder", "words", "variables", "cause"),
    [
        ("a", [], {}, "needs a program"),
        ("a", ["--"], {}, "needs a program"),
        ("a", ["--fast"], {}, 'no option "--fast"'),
        ("a", ["--env", "true"], {}, 'but got "true"'),
        ("a", ["true"], {"GGML_BACKEND_PATH": "/lib/other.so"}, "already names '/lib/other.so'"),
        ("a:b", ["true"], {}, "has ':' in it"),
        ("alone", ["true"], {}, "must lie beside"),
    ],
)
def test_the_native_launcher_names_the_cause(unpacked, folder, words, variables, cause):
    launcher = unpacked(folder)
    if folder == "alone":
        launcher.with_name("libeaves_ggml.so").unlink()
    done = subprocess.run([launcher, *words], env=os.environ | variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr


@pytest.mark.parametrize(("given", "added"), [([], ["-fa", "1"]), (["--flash_attn", "0"], [])])
def test_llama_bench_is_told_by_an_option(script, given, added):
    assert json.loads(launch(script("llama-bench", ECHO), *given).stdout)[0] == given + added


def test_statuses_are_a_shells(script, tmp_path):
    shell = ["sh", "-c", '"$@"; exit $?', "sh"]
    assert launch(script("killed", "os.kill(os.getpid(), 9)"), before=shell).returncode == 137
    assert launch(tmp_path).returncode == 126
    absent = launch(tmp_path / "absent")
    assert absent.returncode == 127 and "absent': No such file" in absent.stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ])
def test_the_launcher_is_the_program_and_a_signal_ends_it(number):
    command = [*LAUNCHER, "sh", "-c", "ulimit -c 0; echo $$; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        assert int(launcher.stdout.readline()) == launcher.pid
        launcher.send_signal(number)
    assert launcher.returncode == -number


def test_it_starts_where_no_file_can_be_written():
    done = launch("echo", "started", before=["sh", "-c", 'ulimit -f 0; exec "$@"', "sh"])
    assert (done.returncode, done.stdout, done.stderr) == (0, "started\n", "")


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
        ([], None, {}, "needs --path, --env or a program"),
        (["--compare"], None, {}, "needs a llama-bench command"),
        (["--path", "--"], "", {}, "runs no program"),
        (["--env", "--"], "", {}, "--env runs no program"),
        (["--json", "--"], "", {}, "need --compare"),
        (["--env"], None, {"GGML_BACKEND_PATH": "/lib/other.so"}, "already names '/lib/other.so'"),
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
