"""The ggml plug-in in hosts that say odd things, on a thread with 48 KB of stack. None may crash."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import eaves
from eaves.cli.ggml.launch import plugin

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the plug-in is for Linux")

SERVED, FAILED, DECLINED = "1 0 1", "1 -1 0", "0 -1 0"


@pytest.fixture
def host(tmp_path):
    def build(*macros):
        program, source = tmp_path / "host", Path(__file__).with_name("mock_ggml.c")
        flags = [f"-D{macro}" for macro in macros]
        subprocess.run(["cc", *flags, source, "-rdynamic", "-ldl", "-lpthread", "-o", program], check=True)

        def run(job, **variables):
            command = [program, plugin(), str(job)]
            done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout.strip(), done.stderr

        return run

    return build


def test_a_sound_host_is_served_on_every_back_end(host):
    run = host()
    for backend in eaves.backends():
        for queries in (1, 100):
            for compute in ("auto", "int16"):
                result, log = run(queries, EAVES_BACKEND=backend, EAVES_GGML_COMPUTE=compute)
                assert result == SERVED and log.startswith("eaves: served 1 attention operations")


def test_null_arguments(host):
    assert host()("nulls")[0] == "1"


@pytest.mark.parametrize(
    ("macro", "cause"),
    [
        ("VERSION=NULL", "has no version"),
        ("VERSION=(char *)1", "has no version"),
        ("VERSION=unterminated()", "has no version"),
        (f'VERSION="1.0.0-{"x" * 100}"', "has no version"),
        ('VERSION=""', "the plug-in knows"),
        (r'VERSION="\xff\n\e[2J"', "the plug-in knows"),
        ('VERSION="1.0.99999999999"', "the plug-in knows"),
        ('VERSION="1.1.0"', "this is ggml 1.1.0"),
        ("ggml_version=other", "exports no ggml_version"),
        ("ggml_backend_get_device=other", "exports no ggml_backend_get_device"),
        ("ggml_graph_node=other", "exports no ggml_graph_node"),
        ("DATA=NULL", "another interface"),
        ("DATA=tensor->view[1]", "another interface"),
        ("DATA=tensor->sources[0]->data", "another interface"),
        ("OP_NAME=NULL", "no names for its operations"),
        ("OP_NAME=(char *)1", "no names for its operations"),
        ("TYPE_NAME=NULL", "no names for its types"),
        ("BUFFER_TYPE=NULL", "no buffer type"),
    ],
    ids=lambda text: text[:30],
)
def test_it_is_off_in_a_host_that_it_cannot_know(host, macro, cause):
    result, log = host(macro)(100)
    (line,) = log.splitlines()
    assert result == "off" and cause in line and line.isprintable()


@pytest.mark.parametrize(
    ("macros", "expected", "cause"),
    [
        (['OP_NAME=(op ? NULL : "NONE")'], DECLINED, "does not support"),
        (['TYPE_NAME=(type ? NULL : "f32")', "EDIT=k.type = 4"], DECLINED, "keys of type 4"),
        (["NODE=NULL"], FAILED, "a null node"),
        (["NODE_COUNT=-1"], "1 0 0", "no work"),
        (["EDIT=k.data = NULL"], FAILED, "has no memory"),
        (["EDIT=out.data = NULL"], FAILED, "has no memory"),
        (["EDIT=q.data = (char *)q.data + 1"], FAILED, "aligned"),
        (["EDIT=out.sources[1] = NULL"], DECLINED, "source"),
        (["EDIT=k.sizes[1] = -1"], DECLINED, "empty"),
        (["EDIT=k.sizes[1] = INT64_MAX"], DECLINED, "more elements"),
        (["EDIT=k.sizes[2] = 3"], DECLINED, "must divide"),
        (["EDIT=k.strides[1] = 1ul << 62"], FAILED, "overflow"),
        (["EDIT=threads = -1"], SERVED, "served"),
        (["EDIT=threads = INT_MAX"], SERVED, "served"),
    ],
    ids=str,
)
def test_an_odd_graph_gets_a_result_or_a_reason(host, macros, expected, cause):
    result, log = host(*macros)(100)
    assert result == expected and cause in log and "panicked" not in log
