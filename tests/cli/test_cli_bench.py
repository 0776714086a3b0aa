import sys

import numpy as np
import pytest
import torch

import eaves
from eaves._bench import measure, peers
from eaves._bench.memory import with_peak_growth
from eaves._bench.probes import Probe
from eaves._bench.timing import Comparison, Timing, interleave, interleave_bursts
from eaves.cli import figures, main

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
    ours, *others = result["contenders"]
    for entry in result["contenders"]:
        assert entry["seconds"] == sorted(entry["rounds"])[1]
        assert entry["gflops"] == pytest.approx(4 * 64**3 / entry["seconds"] / 1e9)
        assert entry["roof_share"] == pytest.approx(result["roof"]["seconds"] / entry["seconds"])
        rivals = [x["seconds"] for x in result["contenders"] if x["library"] == entry["library"]]
        assert entry["best_form"] == (entry["seconds"] == min(rivals))
    for entry in others:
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


def test_a_loss_is_as_plain_as_a_win(made_up_rounds, capsys):
    made_up_rounds((1.0,), eaves=(4.0,))
    assert main(["bench", "small", "--markdown"]) == 0
    text = capsys.readouterr().out
    assert "| small | eaves | 4.00 s |" in text
    assert "| 4.00x SLOWER |" in text
    assert "ahead of the best peer on 0 of 1, and BEHIND on small" in text


@pytest.mark.parametrize(
    ("ours", "theirs", "text"),
    [
        ((1.0,), (4.0,), "4.00x faster"),
        ((1.0,), (1.004,), "tied"),
        ((0.8, 1.0, 1.2), (1.08,) * 3, "tied"),
        ((1.08,) * 3, (0.8, 1.0, 1.2), "tied"),
        ((0.9, 1.0, 1.1), (1.0, 1.08, 1.16), "tied"),  # only the two spreads together reach
        ((0.98, 1.0, 1.02), (1.06, 1.08, 1.1), "1.08x faster"),
        ((1.06, 1.08, 1.1), (0.98, 1.0, 1.02), "1.08x SLOWER"),
    ],
)
def test_a_speed_up_within_its_spread_is_a_tie(ours, theirs, text):
    assert figures.verdict(Comparison(Timing(ours), Timing(theirs))).text == text


@pytest.fixture
def made_up_rounds(monkeypatch):
    """Replaces every timing with the rounds that are given for its library or probe."""

    def make_up(others, **rounds):
        def timings(bursts, *_):
            return {key: Timing(rounds.get(getattr(key, "library", key), others)) for key in bursts}

        monkeypatch.setattr(measure, "interleave_bursts", timings)

    return make_up


def test_a_tie_is_no_win_and_keeps_its_figure_in_json(made_up_rounds, run_json, capsys):
    made_up_rounds((3.0,), eaves=(0.8, 1.0, 1.2), torch=(1.08,))
    assert main(["bench", "small"]) == 0
    assert "ahead of the best peer on 0 of 1, and tied on small." in capsys.readouterr().out
    (result,) = run_json("bench small")["results"]
    found = {x["library"]: (x["eaves_speedup"], x["tie"]) for x in result["contenders"]}
    assert (found["eaves"], found["torch"], found["openvino"]) == ((None, None), (1.08, True), (3.0, False))


@pytest.mark.parametrize(
    ("options", "peaks", "products"),
    [
        ("--dtype bf16", {"f32": 100, "bf16": 200, "int16": 400}, "bf16"),
        ("--dtype bf16 --compute f32", {"f32": 100, "bf16": 200}, "bf16"),
        ("--dtype bf16 --kv-dtype fp8", {"f32": 100, "bf16": 200}, "bf16"),
        ("--dtype bf16 --kv-dtype f32", {"f32": 100, "bf16": 200}, "f32"),
        ("--dtype bf16", {"f32": 100, "bf16": 50}, "f32"),
        ("--dtype bf16", {"f32": 100}, "f32"),
        ("--dtype f16", {"f32": 100, "bf16": 200}, "f32"),
        ("--kv-dtype bf16", {"f32": 100, "bf16": 200, "int16": 400}, "f32"),
        ("--compute int16", {"f32": 100, "bf16": 800, "int16": 400}, "int16"),
    ],
)
def test_the_roof_is_that_of_the_products_that_the_inputs_allow(
    options, peaks, products, made_up_rounds, monkeypatch, run_json, capsys
):
    monkeypatch.setattr(peers, "PEERS", ())
    monkeypatch.setattr(measure, "product_types", lambda: list(peaks))
    monkeypatch.setattr(measure, "multiply_probe", lambda kind, _: Probe(None, peaks[kind] * 1e9))
    # Ours takes as long as its 4 * 64**3 operations would at 40 GFLOP/s.
    made_up_rounds((1.0,), eaves=(4 * 64**3 / 40e9,), read=(1e-9,))
    command = f"bench small {options}"
    (result,) = run_json(command)["results"]
    assert (result["roof"]["products"], result["roof"]["bound"]) == (products, "compute")
    assert result["contenders"][0]["roof_share"] == pytest.approx(40 / peaks[products])
    assert main(command.split()) == 0
    assert (f"The peak is that of {products} products" in capsys.readouterr().out) == (products != "f32")


@pytest.mark.parametrize(("running", "peak"), [("bf16x3", 250), ("int8", 300)])
def test_the_roof_takes_in_the_products_that_really_run(running, peak, made_up_rounds, monkeypatch, run_json):
    peaks = {"f32": 100, "int16": 200, "int8": 600, "bf16x3": 250}
    monkeypatch.setattr(peers, "PEERS", ())
    monkeypatch.setattr(measure, "products_of", lambda *_: running)
    monkeypatch.setattr(measure, "product_types", lambda: list(peaks))
    monkeypatch.setattr(measure, "multiply_probe", lambda kind, _: Probe(None, peaks[kind] * 1e9))
    made_up_rounds((1.0,), eaves=(4 * 64**3 / 40e9,), read=(1e-9,))
    (result,) = run_json("bench small")["results"]
    assert result["roof"]["products"] == running
    assert result["contenders"][0]["roof_share"] == pytest.approx(40 / peak)


def test_a_share_above_the_roof_is_explained(made_up_rounds, capsys):
    made_up_rounds((1.0,), torch=(0.5,))
    assert main(["bench", "small"]) == 0
    assert "Above the roof: small." in capsys.readouterr().out


def test_contenders_are_interleaved_and_the_best_of_a_burst_counts():
    order, seconds = [], iter([0.3, 0.1, 0.7, 0.2, 0.4, 0.9])
    timers = {name: lambda name=name: order.append(name) or next(seconds) for name in "ab"}
    timings = interleave(timers, 2, lambda: order.append("|"))
    assert "".join(order) == "aab|aab|"
    assert (timings["a"].rounds, timings["b"].rounds) == ((0.1, 0.2), (0.7, 0.9))


def test_one_that_gives_up_loses_its_turns_and_its_timing():
    seconds = iter([0.1, None])
    assert list(interleave_bursts({"a": lambda _: next(seconds), "b": lambda _: 1.0}, 3, lambda: None)) == [
        "b"
    ]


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
        ("bench --no-compile --model x", "--no-compile does not go with --model"),
        ("bench --ggml missing.so", "--ggml: there is no"),
        ("roofline --ggml .", "holds no libggml-cpu.so"),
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
