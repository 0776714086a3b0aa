"""The ggml plug-in in a mock of ggml that changes, on threads with 48 KB of stack. Each result is right."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import eaves
from eaves._core.libraries import ggml_plugin

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the mock is for Linux")

OURS, STOCKS = "right by eaves", "right by stock"
# It opens each library privately, as llama-cpp-python does.
PROGRAM = "import ctypes, sys\nfor path in sys.argv[2:]: ctypes.CDLL(path).run(int(sys.argv[1]))"


@pytest.fixture
def build(tmp_path):
    def build(*macros):
        library = tmp_path / f"libmock{len(list(tmp_path.iterdir()))}.so"
        flags = [*(f"-D{macro}" for macro in macros), "-shared", "-fPIC", "-Wl,-z,relro,-z,now", "-w"]
        source = Path(__file__).with_name("mock_ggml.c")
        subprocess.run(["cc", source, *flags, "-ldl", "-lm", "-lpthread", "-o", library], check=True)
        return library

    return build


def run(*libraries, queries=20, by="GGML_BACKEND_PATH", **variables):
    """What the mocks say, and the plug-in's lines."""
    command = [sys.executable, "-S", "-c", PROGRAM, str(queries), *libraries]
    variables = os.environ | variables | {by: str(ggml_plugin())}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr.splitlines()


@pytest.mark.parametrize("by", ["GGML_BACKEND_PATH", "LD_PRELOAD"])
def test_a_sound_host_is_served_on_every_back_end(build, by):
    mock = build()
    for backend in eaves.backends():
        for queries, compute in [(1, "auto"), (100, "auto"), (100, "int16")]:
            assert run(mock, queries=queries, by=by, EAVES_BACKEND=backend, EAVES_GGML_COMPUTE=compute) == (
                OURS,
                [
                    f"eaves: serving attention on ggml's threads (ggml 1.0.0, {backend})",
                    f"eaves: served 1 attention operations (ggml 1.0.0, {backend})",
                ],
            )


def test_it_is_silent_in_a_program_without_ggml():
    assert run(by="LD_PRELOAD") == ("", [])


def test_a_second_copy_of_ggml_keeps_its_own_functions(build):
    assert run(build(), build("TABLE_START=void *more[3]"), by="LD_PRELOAD")[0] == f"{OURS}\n{STOCKS}"


@pytest.mark.parametrize(
    "macro",
    [
        'VERSION="7.1.0"',
        "VERSION=NULL",
        "VERSION=(char *)1",
        "VERSION=unterminated()",
        r'VERSION="\xff\n\e[2J"',
        "ggml_version=other",
        "FIRST_OP=120",
        "TABLE_START=void *more[5]",
        "TENSOR_END=char more[100]",
        "THREADS=1",
        "THREADS=40",
        "EDIT=backend = ggml_backend_dev_init(ggml_backend_reg_dev_get(plugin, 0), NULL)",
    ],
)
def test_it_serves_through_harmless_changes(build, macro):
    result, lines = run(build(macro))
    assert result == OURS and len(lines) == 2 and all(map(str.isprintable, lines))


@pytest.mark.parametrize("by", ["GGML_BACKEND_PATH", "LD_PRELOAD"])
@pytest.mark.parametrize(
    ("macro", "cause"),
    [
        ("TENSOR_START=int first[2]", "tensors"),
        ("TENSOR_START=char first[5000]", "tensors"),
        ("BEFORE_OP=int more", "tensors"),
        ("PARAMETERS=32", "tensors"),
        ("SOURCES=12", "tensors"),
        ("SOURCES=6", "tensors"),
        ("CUSTOM_START=void *first", "tensors"),
        ("OP_NAME=NULL", "tensors"),
        ("OP_NAME=(char *)1", "tensors"),
        ("TYPE_NAME=NULL", "tensors"),
        ('TYPE_NAME=(type ? "f32" : "f16")', "tensors"),
        ("TABLE=*table", "CPU back end of ggml 1.0.0"),
        ("TABLE_START=void *more[600]", "CPU back end of ggml 1.0.0"),
        ("QUALIFIER=const", "CPU back end of ggml 1.0.0"),
        ("ggml_custom_4d=other", "has no ggml_custom_4d"),
        ("ggml_backend_cpu_reg=other", "no CPU back end"),
    ],
)
def test_it_is_off_in_a_host_that_it_cannot_know(build, macro, cause, by):
    result, (line,) = run(build(macro), by=by)
    assert result == STOCKS and line.startswith("eaves: the plug-in is off") and cause in line


@pytest.mark.parametrize(
    ("macro", "cause"),
    [
        ("SCORE=(dot * scale * 1.1f)", "gives another result for a sample of it with f32 keys"),
        ("SCORE=(keys == KEYS ? dot * scale : NAN)", "gives another result"),
        ("EDIT=k->type = 4", "keys of type 4"),
        ("EDIT=out->sources[6] = k", "source that the plug-in does not know"),
        ("EDIT=out->parameters[9] = 1", "parameter that the plug-in does not know"),
        ("EDIT=k->strides[3] = -8", "larger than memory"),
        ("EDIT=make_reference(backend)", "no work"),
        ('OP_NAME=(tensor->op == CUSTOM ? "CUSTOM" : "FLASH_ATTN_2")', "no work"),
    ],
)
def test_a_node_that_it_cannot_know_stays_with_ggml(build, macro, cause):
    result, lines = run(build(macro))
    assert result == STOCKS and cause in lines[0] and not any("serv" in line for line in lines)


def test_the_settings(build):
    mock = build()
    assert run(mock, queries=1, EAVES_GGML_MIN_KEYS="300")[0] == OURS
    for variables, cause in [
        ({"EAVES_GGML_MIN_KEYS": " 301"}, "single tokens over a short context"),
        ({"EAVES_GGML_COMPUTE": "fast"}, 'EAVES_GGML_COMPUTE is "fast"'),
    ]:
        result, (line,) = run(mock, queries=1, **variables)
        assert result == STOCKS and cause in line
