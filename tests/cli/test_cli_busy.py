"""The roofline checks its own figures. All of them are made up here."""

import re
import time
from collections import Counter
from dataclasses import dataclass

import pytest

from eaves._bench import probes
from eaves._bench.results import Entry, Measurement
from eaves._bench.roofline import survey
from eaves._bench.roofline.ceilings import Ceilings
from eaves._bench.roofline.loops import Profile, with_roofs
from eaves._bench.timing import Timing
from eaves.cli import main


@dataclass(frozen=True)
class Figures:
    """By default those of an idle machine. Rates are in GFLOP/s, over the call's operations."""

    core_share: float = 0.97
    ceiling: float = 100
    peak: float = 100  # as the workload's own rounds saw it
    call: float = 60
    untimed: float = 60
    timed: float = 59
    loops: float = 65
    bandwidth: float = 1000


@pytest.fixture
def script(monkeypatch, tmp_path):
    """Each attempt sees the next figures, and the last ones stay. `medium` always has sound ones."""
    monkeypatch.chdir(tmp_path)

    def play(*attempts, narrow=None):
        queue, taken = list(attempts), Counter()

        def peaks(f32):
            return {"f32": f32} | ({"bf16": narrow} if narrow else {})

        def figures(w):
            return Figures() if w.name == "medium" else queue[0]

        def measure_all(workloads, *_):
            taken.update(w.name for w in workloads)
            ours = Entry("eaves", "drop-in", 0.0, None)
            return [
                Measurement(w, {ours: Timing((w.flops() / 1e9 / x.call,))}, peaks=peaks(x.peak))
                for w, x in zip(workloads, map(figures, workloads), strict=True)
            ]

        def measure_ceilings(*_):
            taken["ceilings"] += 1
            return [Ceilings(1, peaks(queue[0].ceiling), {"memory": queue[0].bandwidth}, {"memory": 1 << 30})]

        def profile(w, ceilings, *_):
            x, work = figures(w), w.flops() / 1e9
            totals = [("QK", work / x.loops, w.flops(), w.flops() / 50, 0)]
            loops = with_roofs(totals, ceilings[-1], "bf16" if narrow else "f32", "memory")
            return Profile(w, ceilings[-1], "memory", work / x.timed, work / x.untimed, loops)

        def core_share(_):
            return (queue.pop(0) if len(queue) > 1 else queue[0]).core_share

        for function in (measure_all, measure_ceilings, profile, core_share):
            monkeypatch.setattr(survey, function.__name__, function)
        return taken

    return play


FAULTS = {
    "other work took 60% of the cores": Figures(core_share=0.4),
    "the f32 peak was 70.0 GFLOP/s, and 100 GFLOP/s": Figures(ceiling=70),
    "large: QK ran at 135% of the f32 peak": Figures(loops=135),
    "large: the call ran at 120% of the f32 peak": Figures(peak=50),
    "large: the loops add up to 200% of their call": Figures(untimed=29, timed=29, loops=30),
    "large: the loops add up to 150% of their call": Figures(timed=39, loops=40),
    "large: the call took 17.9 ms, and 35.8 ms": Figures(call=30),
    "large: the call took 17.9 ms, and 53.7 ms": Figures(timed=20),
}


@pytest.mark.parametrize("failed", FAULTS)
def test_figures_that_keep_failing_give_no_diagnosis(failed, script, run_json, tmp_path):
    script(FAULTS[failed])
    report = run_json("roofline medium large")
    assert (report["too_busy"], report["attempts"]) == (True, 3)
    assert any(failed in text for text in report["failed_checks"])
    assert "TOO BUSY" in report["warnings"][0]
    assert [result["profile"] for result in report["results"]] == [None, None]


def test_the_text_the_page_and_the_chart_all_say_so(script, tmp_path, capsys):
    script(Figures(loops=135))
    assert main(["roofline", "large", "--svg", "calls.svg", "--loops-svg", "loops.svg"]) == 0
    printed = capsys.readouterr().out
    for text in (printed, (tmp_path / "roofline.html").read_text(encoding="utf-8")):
        assert "THE MACHINE WAS TOO BUSY" in text
        assert "binds it" not in text
        assert "bound by" not in text
    assert "too busy" in (tmp_path / "calls.svg").read_text(encoding="utf-8")
    assert "loops.svg was not written" in printed
    assert not (tmp_path / "loops.svg").exists()


@pytest.mark.parametrize(
    ("first", "again"),
    [
        (Figures(), []),
        (Figures(bandwidth=0.5), []),  # a nearer cache may serve a loop
        (Figures(timed=40, loops=50), []),  # the timers' cost on tiny heads
        (Figures(core_share=0.4), ["ceilings"]),
        (Figures(core_share=0.4, call=30), ["ceilings", "large"]),  # the call once the cores are free
        (Figures(loops=135), ["ceilings"]),
        (Figures(call=30), ["large"]),
    ],
)
def test_only_what_failed_is_measured_again(first, again, script, run_json):
    taken = script(first, Figures())
    report = run_json("roofline medium large")
    assert taken == Counter(["ceilings", "medium", "large", *again])
    assert (report["too_busy"], report["warnings"], report["attempts"]) == (False, [], 1 + len(again))
    final = Figures() if again else first
    assert report["results"][1]["profile"]["loops"][0]["gflops"] == pytest.approx(final.loops)


def test_a_backward_pass_may_outlast_its_forward_loops(script, run_json):
    script(Figures(call=20))
    assert not run_json("roofline train")["too_busy"]


@pytest.mark.parametrize("figures", [Figures(ceiling=85), Figures(peak=85)])
def test_the_highest_peak_that_was_seen_stands(figures, script, run_json):
    script(figures)
    report = run_json("roofline large")
    assert report["ceilings"]["gflops"]["f32"] == 100
    assert report["results"][0]["contenders"][0]["roof_share"] == pytest.approx(0.6)
    assert report["results"][0]["profile"]["loops"][0]["roof_share"] == pytest.approx(0.65)


def test_bf16_calls_and_loops_lie_under_the_bf16_peak(script, run_json, tmp_path):
    script(Figures(call=129, untimed=129, timed=129, loops=140), narrow=200)
    (result,) = run_json("roofline large-bf16 --svg calls.svg")["results"]
    assert result["contenders"][0]["roof_share"] == pytest.approx(129 / 200)
    assert result["profile"]["loops"][0]["roof_share"] == pytest.approx(140 / 200)
    drawing = (tmp_path / "calls.svg").read_text(encoding="utf-8")
    flats = re.findall(r'd="M\S+ (\S+)L\S+ \1" stroke="\S+" stroke-width="(\d)"', drawing)
    assert [width for _, width in flats] == ["1", "2"]  # f32, then bf16


def test_threads_that_get_no_core_have_no_share(monkeypatch):
    monkeypatch.setattr(probes, "multiply_probe", lambda *_: probes.Probe(lambda: time.sleep(1e-3), 1))
    assert probes.core_share(2) < 0.5
