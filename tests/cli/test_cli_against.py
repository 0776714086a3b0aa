"""Users' kernels and peers that misbehave are named, and the command goes on."""

import functools
from pathlib import Path
from xml.etree import ElementTree

import pytest
import samples

from eaves._bench import peers
from eaves._bench.errors import ContenderError
from eaves._bench.guard import tasks
from eaves._bench.guard.worker import Worker
from eaves._bench.peers import open_vino
from eaves._bench.peers.forms import Contender
from eaves._bench.workloads import WORKLOADS
from eaves.cli import main


@pytest.fixture(autouse=True)
def no_peers(monkeypatch):
    monkeypatch.setattr(peers, "PEERS", ())


def libraries(result):
    return {entry["library"] for entry in result["contenders"]}


def test_a_right_kernel_is_timed_and_its_prints_stay_out_of_the_report(capfd):
    command = "bench --shape 2,4,40,16 --kv-heads 2 --pattern padded --rounds 2 --markdown"
    assert main([*command.split(), "--against", "samples:chatty"]) == 0
    printed = capfd.readouterr()
    assert r"|  | samples\:chatty (yours) | " in printed.out
    assert "noise" not in printed.out
    assert "more noise" in printed.err


FAULTS = {
    "samples:slightly_wrong": ("wrong", "relative error against float64 is 1.0e-03"),
    "samples:right_once": ("wrong", "relative error"),
    "samples:drops_an_axis": ("wrong", "its shape is (2, 8, 16), not (1, 2, 8, 16)"),
    "samples:returns_nothing": ("wrong", "returned NoneType"),
    "samples:raises": ("raised", "RuntimeError: ?[31m<script> *boom*"),
    "samples:calls_sys_exit": ("raised", "SystemExit: 3"),
    "samples:scribbles": ("modified", "(key)"),
    "samples:scribbles_on_the_bias": ("modified", "(attn_mask)"),
    "samples:segfaults": ("crashed", "SIGSEGV"),
    "samples:aborts_while_timed": ("crashed", "SIGABRT"),
    "samples:exits": ("crashed", "exit status 0"),
    "samples:missing": ("import", "AttributeError"),
    "samples:not_a_function": ("import", "not a function"),
    "no_such_module:f": ("import", "ModuleNotFoundError"),
}


@pytest.mark.usefixtures("numpy_workers")
def test_each_fault_is_named_and_harms_no_other_kernel(run_json):
    against = [f"--against={name}" for name in (*FAULTS, "samples:right")]
    (result,) = run_json("bench --shape 1,2,8,16 --bias --rounds 2", *against)["results"]
    assert libraries(result) == {"eaves", "samples:right"}
    failures = {failure["library"]: failure for failure in result["failures"]}
    assert {name: x["kind"] for name, x in failures.items()} == {name: x[0] for name, x in FAULTS.items()}
    for name, (_, words) in FAULTS.items():
        assert words in failures[name]["reason"]
    assert len(result["left_out"]) == len(FAULTS)


@pytest.mark.usefixtures("numpy_workers")
def test_a_kernel_that_hangs_is_ended(run_json):
    (result,) = run_json("bench small --rounds 1 --timeout 2 --against samples:hangs")["results"]
    assert [failure["kind"] for failure in result["failures"]] == ["hung"]
    assert libraries(result) == {"eaves"}


@pytest.mark.usefixtures("numpy_workers")
def test_an_import_that_crashes_is_tried_once(run_json, tmp_path, monkeypatch):
    (tmp_path / "fatal.py").write_text(
        "import os\nprint('x', file=open('tries', 'a'), flush=True)\nos._exit(7)"
    )
    monkeypatch.chdir(tmp_path)
    for result in run_json("bench small medium --rounds 1 --against fatal:f")["results"]:
        (failure,) = result["failures"]
        assert failure["kind"] == "import"
        assert "exit status 7" in failure["reason"]
    assert (tmp_path / "tries").read_text() == "x\n"


@pytest.mark.usefixtures("numpy_workers")
def test_a_kernel_is_not_blamed_for_what_its_signature_lacks(run_json):
    (result,) = run_json("bench --shape 1,1,8,8 --softcap 2 --rounds 1 --against samples:right")["results"]
    assert [failure["kind"] for failure in result["failures"]] == ["unsupported"]


@pytest.mark.usefixtures("numpy_workers")
def test_a_plain_kernel_runs_what_it_can_and_the_rest_is_explained(run_json, tmp_path):
    (tmp_path / "first.py").write_text(
        "import eaves\ndef attention(Q, K, V): return eaves.attention(Q, K, V)"
    )
    name = f"{tmp_path}/first.py:attention"
    small, causal = run_json("bench small --shape 1,1,8,8 --pattern causal --rounds 1 --against", name)[
        "results"
    ]
    assert (libraries(small), small["left_out"]) == ({"eaves", name}, [])
    assert [failure["kind"] for failure in causal["failures"]] == ["unsupported"]
    assert "needs the argument is_causal or attn_mask" in causal["left_out"][0]


def test_a_failing_peer_is_named_and_the_others_are_timed(run_json, monkeypatch):
    order = (samples.chatty, samples.segfaults, samples.scribbles, samples.slightly_wrong, samples.chatty)
    faulty = [
        peers.Peer(name, (), {"f": functools.partial(samples.form, kernel)})
        for name, kernel in zip("abcde", order, strict=True)
    ]
    monkeypatch.setattr(peers, "PEERS", faulty)
    (result,) = run_json("bench small --rounds 1")["results"]
    assert libraries(result) == {"eaves", "a", "e"}
    failures = [(failure["library"], failure["kind"]) for failure in result["failures"]]
    assert failures == [("b", "crashed"), ("c", "modified"), ("d", "wrong")]


def test_openvino_runs_without_importing_its_telemetry(tmp_path, monkeypatch):
    # A stand-in for the sender, so that even a failure of this test sends nothing.
    marker = tmp_path / "imported"
    (tmp_path / "openvino_telemetry.py").write_text(f"open({str(marker)!r}, 'w').close()\nraise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    worker = Worker()
    worker.post(tasks.prepare, WORKLOADS["small"], 1)
    answer = worker.call(60, tasks.answer, Contender("openvino", "sdpa", open_vino.sdpa))
    worker.stop()
    assert answer.arrays[0].shape == (1, 1, 64, 64)
    assert not marker.exists()


@pytest.mark.usefixtures("numpy_workers", "trusted_figures")
def test_a_name_is_plain_text_everywhere(tmp_path, monkeypatch, capsys):
    module = "<i>[red]*&|"
    (tmp_path / f"{module}.py").write_text("from samples import right as f")
    monkeypatch.chdir(tmp_path)
    command = ["roofline", "small", "--rounds", "1", "--svg", "chart.svg", "--against", f"{module}:f"]
    assert main(command) == 0
    assert f"{module}:f (yours)" in capsys.readouterr().out
    html = Path("roofline.html").read_text(encoding="utf-8")
    assert "<i>" not in html
    assert "&lt;i&gt;[red]*&amp;|:f (yours)" in html
    assert f"{module}:f small" in {element.text for element in ElementTree.parse("chart.svg").iter()}
    assert main([*command, "--markdown"]) == 0
    assert r"| \<i\>\[red\]\*\&\|\:f (yours) |" in capsys.readouterr().out


def test_a_crash_is_seen_while_a_child_of_the_kernel_holds_the_pipe():
    worker = Worker()
    # The child lives until the worker's standard input closes.
    script = "import os, select\nif not os.fork(): select.select([3], [], [], 30)\nos._exit(5)"
    with pytest.raises(ContenderError, match="exit status 5"):
        worker.call(20, exec, script, {})
    assert worker.call(20, abs, -1) == 1
    worker.stop()
