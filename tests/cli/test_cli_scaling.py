"""`eaves bench` with several thread counts."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch

from eaves._bench import scaling
from eaves._bench.guard import runners, tasks
from eaves._bench.results import Entry, Measurement
from eaves._bench.scaling import Curve, Point
from eaves._bench.timing import Timing
from eaves._bench.workloads import WORKLOADS
from eaves.cli import main, spelling
from eaves.cli.scaling import text
from eaves.cli.scaling.chart import chart

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def no_peers(monkeypatch):
    monkeypatch.setattr(runners, "installed_peers", list)


def curve(seconds, w=WORKLOADS["gpt2"]):
    """Beside each time of eaves are peers that take two and three times as long."""

    def point(threads, time):
        factors = {"eaves": 1, "openvino": 3, "torch": 2}
        timings = {Entry(name, "x", 0, None): Timing((time * n,)) for name, n in factors.items()}
        return Point(threads, Measurement(w, timings), Timing((time,)), threads)

    return Curve(w, [point(*item) for item in seconds.items()])


@pytest.mark.parametrize("words", [["2,1,4"], ["2, 1, 4,"], ["2,1,2,4,1"], ["2,", "1,", "4"], [*"214"]])
def test_counts_in_any_usual_spelling(words):
    _, typed, workload = spelling.with_whole_lists(["--threads", *words, "gpt2"])
    assert (spelling.counts(typed), workload) == ((2, 1, 4), "gpt2")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench --threads 1,0", "positive whole number, got '0'"),
        ("bench --threads 1,-2", "positive whole number, got '-2'"),
        ("bench --threads 1,two", "positive whole number, got 'two'"),
        ("bench --threads ,", "positive whole number, got ','"),
        ("bench --threads 1,1025", "at most 1024 threads"),
        (f"bench --threads 1,{10**30}", "at most 1024 threads"),
        ("bench --threads 1,2 --svg missing/x.svg", "not a writable folder"),
        ("bench --threads 1,2 --svg .", "not a regular file"),
        ("bench --threads 2 --svg x.svg", "needs several thread counts"),
        ("bench --threads 1,2 --svg x.svg --list", "does not go with --list"),
        ("bench --threads 1,2 --model gpt2", "--model takes one count"),
        *((f"{name} --threads 1,2", "takes one count") for name in ("check", "explain", "roofline")),
    ],
)
def test_a_bad_request_is_refused_before_any_timing(command, message, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("eaves._bench.machine.set_up", lambda _: pytest.fail("it began to measure"))
    try:
        status = main(command.split())
    except SystemExit as error:
        status = error.code
    assert status == 2 and message in capsys.readouterr().err


def test_a_count_above_the_variable_is_refused():
    command = [sys.executable, "-m", "eaves", "bench", "small", "--threads", "1,2,3"]
    done = subprocess.run(
        command, env=os.environ | {"EAVES_NUM_THREADS": "2"}, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert "asks for 3, but eaves runs at most 2 threads" in done.stderr


def test_a_repeated_count_is_one_count(no_peers, run_json):
    assert list(run_json("bench small --rounds 1 --threads 1,1,"))[3:] == ["machine", "results"]


def test_every_library_gets_each_count(monkeypatch, run_json, tmp_path):
    worker, given, path = runners._peers_worker(), [], tmp_path / "scaling.svg"
    post = worker.post

    def record(function, *arguments):
        if function is tasks.prepare:
            given.append(arguments[1])
        post(function, *arguments)

    monkeypatch.setattr(worker, "post", record)
    report = run_json("bench --shape 1,4,128,32 --rounds 1 --threads 2,1 --svg", path)
    two, one = report["scaling"][0]["points"]
    assert given == report["thread_counts"] == [two["threads_used"], one["threads_used"]] == [2, 1]
    assert (report["machine"]["threads"], report["results"]) == (2, [two["result"]])
    assert one["speedup"] == pytest.approx(two["timing"]["seconds"] / one["timing"]["seconds"])
    assert one["efficiency"] == pytest.approx(2 * one["speedup"])
    assert "torch" in {entry["library"] for entry in one["result"]["contenders"]}
    assert report["files"] == [str(path)]
    assert f"custom, 1 thread: {one['speedup']:.2f}x" in path.read_text()


def test_the_counts_take_turns_and_torch_follows(no_peers, monkeypatch, run_json):
    monkeypatch.setattr(scaling, "best_of_burst", lambda *_: turns.append(torch.get_num_threads()) or 1.0)
    turns = []
    report = run_json("bench --shape 1,1,8,8 --rounds 2 --threads 1,3,2")
    assert turns == [1, 3, 2, 1, 3, 2]
    assert [point["threads_used"] for point in report["scaling"][0]["points"]] == [1, 1, 1]


@pytest.mark.parametrize(("counts", "bars"), [("1,2", 1), ("2,1", 0)])
def test_a_wrong_answer_on_one_count_is_not_timed(counts, bars, no_peers, spoil_drop_in, tmp_path, capsys):
    spoil_drop_in(lambda out: out * torch.get_num_threads())
    assert main(["bench", "small", "--rounds", "1", "--threads", counts, "--svg", f"{tmp_path}/x.svg"]) == 1
    out = capsys.readouterr().out
    assert re.search(r" 2 +- +WRONG", out) and "small on 2 threads: eaves (drop-in) is left out" in out
    assert out.count("x #") == bars
    assert f"{counts.replace(',', ', ')} threads;" in out


def test_the_table_and_the_bars():
    curves = [curve({2: 6.0, 8: 2.0, 1: 12.0})]
    assert text.table(curves).texts()[1:] == [
        ["gpt2", "2", "2", "6.00 s", "-", "1.00x", "100%", "torch", "12.0 s", "2.00x faster"],
        ["", "8", "8", "2.00 s", "-", "3.00x", "75%", "torch", "4.00 s", "2.00x faster"],
        ["", "1", "1", "12.0 s", "-", "0.50x", "100%", "torch", "24.0 s", "2.00x faster"],
    ]
    (block,) = text.bars(curves)
    assert [line.split() for line in block.splitlines()[1:]] == [
        ["1", "0.50x", "#" * 7],
        ["2", "1.00x", "#" * 14],
        ["8", "3.00x", "#" * 42 + "." * 14],
    ]


def test_the_chart_has_perfect_scaling_on_the_ideal_line_and_text_as_text():
    name = "<script>&"
    curves = [curve({2: 4.0, 8: 1.0}, replace(WORKLOADS["gpt2"], name=name)), curve({2: 4.0, 8: 3.0})]
    root = ElementTree.fromstring(chart("<b>CPU", [2, 8], curves))
    words = {element.text for element in root.iter(f"{SVG}text")}
    assert {name, "gpt2", "ideal", "Scaling of eaves on <b>CPU", "speed-up over 2 threads"} <= words
    paths = list(root.iter(f"{SVG}path"))
    (ideal,) = (path.get("d") for path in paths if path.get("stroke-dasharray"))
    assert [path.get("d") == ideal for path in paths if path.get("stroke-width") == "2"] == [True, False]
