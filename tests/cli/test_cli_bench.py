import sys

import numpy as np
import pytest
import torch

import eaves
from eaves.cli import figures, main
from eaves.cli.memory import with_peak_growth
from eaves.cli.timing import Timing, in_turns, take_turns

ALL = {"eaves", "torch", "onnxruntime", "openvino"}


@pytest.mark.parametrize(
    ("options", "libraries"),
    [
        ("--shape 2,2,40,16", ALL),
        ("--shape 2,2,40,16 --pattern causal", ALL),
        ("--shape 2,2,40,16 --pattern causal --bias", ALL),
        ("--shape 2,2,7,40,16 --pattern causal", ALL),
        ("--shape 3,2,40,16 --pattern padded", ALL),
        ("--shape 1,2,40,16 --pattern one-pad", ALL),
        ("--shape 1,2,300,16 --pattern window", ALL),
        ("--shape 2,4,1,70,16 --kv-heads 2", ALL),
        ("--shape 1,2,40,16 --softcap 2", ALL - {"openvino"}),
        ("--shape 1,2,40,16 --dtype f16", ALL),
        ("--shape 1,2,40,16 --dtype bf16 --pattern window", ALL - {"onnxruntime"}),
        ("--shape 2,4,40,16 --kv-heads 2 --pattern causal", ALL),
        ("--shape 1,4,1,70,16 --kv-heads 2 --dtype bf16 --kv-dtype fp8", {"eaves", "torch"}),
        ("--shape 1,2,40,16 --train", {"eaves", "torch"}),
        ("--shape 1,2,64,16 --train --dropout 0.1", {"eaves", "torch"}),
    ],
)
def test_every_form_gives_the_right_answer(options, libraries, run_json):
    (result,) = run_json(f"bench --rounds 1 {options}")["results"]
    assert result["left_out"] == []
    assert {entry["library"] for entry in result["contenders"]} == libraries


def test_figures_follow_from_the_rounds(run_json):
    report = run_json("bench small --rounds 3 --threads 1")
    assert report["machine"]["threads"] == torch.get_num_threads() == 1
    (result,) = report["results"]
    ours, *peers = result["contenders"]
    for entry in result["contenders"]:
        assert entry["seconds"] == sorted(entry["rounds"])[1]
        assert entry["gflops"] == pytest.approx(4 * 64**3 / entry["seconds"] / 1e9)
        assert entry["roof_share"] == pytest.approx(result["roof"]["seconds"] / entry["seconds"])
        rivals = [x["seconds"] for x in result["contenders"] if x["library"] == entry["library"]]
        assert entry["best_form"] == (entry["seconds"] == min(rivals))
    for entry in peers:
        assert entry["eaves_speedup"] == pytest.approx(entry["seconds"] / ours["seconds"])


def test_a_wrong_answer_of_ours_is_not_timed_and_fails(spoil_drop_in, run_json):
    spoil_drop_in(lambda out: out * 1.001)
    (result,) = run_json("bench small --rounds 1", status=1)["results"]
    assert "eaves" not in {entry["library"] for entry in result["contenders"]}
    assert "WRONG ANSWER" in result["left_out"][0]


def test_ignoring_dropout_is_a_wrong_answer(monkeypatch, run_json):
    right = eaves.scaled_dot_product_attention
    monkeypatch.setattr(eaves, "scaled_dot_product_attention", lambda q, k, v, **_: right(q, k, v))
    run_json("bench --shape 1,2,64,16 --dropout 0.1 --rounds 1", status=1)


def test_a_loss_is_as_plain_as_a_win(monkeypatch, capsys):
    def ours_is_slow(timers, rounds, after_round):
        return {key: Timing((4.0 if getattr(key, "library", "") == "eaves" else 1.0,)) for key in timers}

    monkeypatch.setattr("eaves.cli.measure.take_turns", ours_is_slow)
    assert main(["bench", "small", "--markdown"]) == 0
    text = capsys.readouterr().out
    assert "| small | eaves | 4.00 s |" in text
    assert "| 4.00x SLOWER |" in text
    assert "ahead of the best peer on 0 of 1, and BEHIND on small" in text
    assert figures.verdict(4.0).text == "4.00x faster"


def test_contenders_take_turns_and_the_best_of_a_burst_counts():
    order, seconds = [], iter([0.3, 0.1, 0.7, 0.2, 0.4, 0.9])
    timers = {name: lambda name=name: order.append(name) or next(seconds) for name in "ab"}
    timings = in_turns(timers, 2, lambda: order.append("|"))
    assert "".join(order) == "aab|aab|"
    assert (timings["a"].rounds, timings["b"].rounds) == ((0.1, 0.2), (0.7, 0.9))


def test_one_that_gives_up_loses_its_turns_and_its_timing():
    seconds = iter([0.1, None])
    assert list(take_turns({"a": lambda _: next(seconds), "b": lambda _: 1.0}, 3, lambda: None)) == ["b"]


def test_spread_ignores_one_outlier():
    assert Timing((9, 10, 10, 11, 500)).spread == pytest.approx(0.05)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_sees_a_temporary_and_forgets_it():
    total, growth = with_peak_growth(lambda: np.ones(1 << 23).sum())
    assert total == 1 << 23
    assert growth == pytest.approx(1 << 26, rel=0.1)
    assert with_peak_growth(lambda: None)[1] < 1 << 22


def test_list_names_the_workloads(run_json):
    names = {w["name"] for w in run_json("bench --list")["workloads"]}
    assert {"small", "llama-int16", "decode-paged", "large-denormal", "train-dropout"} <= names


def test_explain_reports_the_plan_of_the_call(run_json):
    (entry,) = run_json("explain --shape 1,4,1,600,32 --kv-heads 2 --threads 1")["plans"]
    q, k = torch.zeros(1, 4, 1, 32), torch.zeros(1, 2, 600, 32)
    assert entry["plan"] == eaves.explain(q, k, k, threads=1).to_dict()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench lage", "did you mean large"),
        ("bench small --dtype float64", "needs one of f32, bf16, f16, got 'float64'"),
        ("bench small --kv-dtype float8_e5m2", "needs one of f32, bf16, f16, fp8"),
        ("bench gpt2 --kv-heads 5", "gpt2: --kv-heads must divide the 12 query heads"),
        ("bench strided --kv-heads 2", "strided: q, k and v are views of one array"),
        ("bench decode-paged --train", "does not go with paged keys"),
        ("bench decode-fp8 --train", "one type, not bf16 and fp8"),
        ("bench --shape 1,,8,8", "positive whole number, got ''"),
        ("bench --shape 1,4,8,8 --kv-heads 3", "must divide the 4 query heads"),
        ("bench --shape 1,4,8,8 --dropout 1", "--dropout must be"),
        ("bench --shape 1,4,8,8 --softcap nan", "--softcap must be"),
        ("bench --shape 1,1,1,8 --pattern one-pad", "no query sees a key"),
        ("bench --job decode", "--job needs --model"),
        ("bench small --model x", "do not go with --model"),
        ("bench --against kernel", "needs MODULE:FUNCTION"),
        ("bench --against a:b --model x", "--against does not go with --model"),
        ("bench --timeout 99999999999", "at most"),
        ("roofline --svg roofline.html", "different files"),
        ("bench --shape 1,2,3", "needs B,H,S,E"),
        ("bench --shape 1,2,0,3", "positive whole number"),
        ("check --threads -1", "positive whole number"),
        ("explain --json --markdown", "not allowed with"),
    ],
)
def test_a_bad_request_names_its_cause(command, message, capsys):
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(command.split()))
    printed = capsys.readouterr()
    assert (stop.value.code, printed.out) == (2, "")
    assert message in printed.err
