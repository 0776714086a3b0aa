import itertools
import math
import re
from xml.etree import ElementTree

import pytest

from eaves._bench.roofline.ceilings import Ceilings, rate_text
from eaves.cli import main
from eaves.cli.drawing.labels import shortened
from eaves.cli.report import Table
from eaves.cli.roofline.chart import Dot, chart
from eaves.cli.roofline.findings import share_text
from eaves.cli.roofline.page import Section, page

pytestmark = pytest.mark.usefixtures("trusted_figures")

CEILINGS = Ceilings(
    2,
    {"scalar": 25, "f32": 200, "bf16": 390, "int16": 400},
    {"L1": 300, "L2": 250, "L3": 200, "memory": 20},
    {},
)
LIBRARIES = ("eaves", "torch", "onnxruntime", "openvino")


def labels_of(svg):
    return [text for text in ElementTree.fromstring(svg).iter() if text.get("class") == "label"]


def test_writes_one_offline_page_and_its_chart(run_json, tmp_path):
    html, svg = tmp_path / "page.html", tmp_path / "chart.svg"
    report = run_json("roofline small --rounds 1 -o", html, "--svg", svg)
    assert sorted(tmp_path.iterdir()) == [svg, html]
    text, drawing = html.read_text(encoding="utf-8"), svg.read_text(encoding="utf-8")
    assert drawing in text
    assert not re.search(r"<script|<link|src=|href=|url\(|@import", text)
    labels = {label.text for label in labels_of(drawing)}
    assert {f"{library} small" for library in LIBRARIES} <= labels
    assert f"f32 peak {rate_text('f32', report['ceilings']['gflops']['f32'])}" in labels


@pytest.mark.parametrize(
    "options", ["--pattern causal", "--train", "--dtype bf16 --kv-dtype fp8", "--bias --dropout 0.1"]
)
def test_each_loop_is_a_dot_with_its_share(options, run_json, tmp_path):
    html, svg = tmp_path / "page.html", tmp_path / "loops.svg"
    report = run_json(
        f"roofline --shape 1,2,96,16 {options} --rounds 1 --threads 2 -o", html, "--loops-svg", svg
    )
    assert (report["one_thread_ceilings"]["threads"], report["ceilings"]["threads"]) == (1, 2)
    levels = [level["name"] for level in report["caches"]["levels"]]
    assert list(report["ceilings"]["gigabytes_per_second"]) == [*levels, "memory"]
    assert {"scalar", "f32"} <= set(report["ceilings"]["gflops"])
    loops = report["results"][0]["profile"]["loops"]
    assert {"pack", "QK", "softmax", "PV", "write-out"} <= {loop["name"] for loop in loops}
    assert sum(loop["share"] for loop in loops) == pytest.approx(1)
    drawing = svg.read_text(encoding="utf-8")
    assert drawing in html.read_text(encoding="utf-8")
    labels = {label.text for label in labels_of(drawing)}
    assert {f"{loop['name']} {share_text(loop['share'])}" for loop in loops} <= labels


def test_the_loops_of_a_wrong_answer_are_not_shown(spoil_drop_in, run_json, tmp_path):
    spoil_drop_in(lambda out: out * 2)
    html = tmp_path / "page.html"
    report = run_json("roofline small --rounds 1 -o", html, "--loops-svg", tmp_path / "loops.svg", status=1)
    assert (report["results"][0]["profile"], report["files"]) == (None, [str(html)])
    assert "WRONG ANSWER" in html.read_text(encoding="utf-8")


def letters_of(label):
    """The middle of each letter."""
    x, y, length = (float(label.get(key)) for key in ("x", "y", "textLength"))
    angle = math.radians(float(label.get("transform", "rotate(0")[7:].split()[0]))
    steps = [length * ((n + 0.5) / len(label.text) - 0.5) for n in range(len(label.text))]
    return [(x + step * math.cos(angle), y + step * math.sin(angle)) for step in steps]


def test_labels_of_crowded_dots_and_lines_do_not_collide():
    dots = [Dot(library, f"{library} case-{n}", 128, 150 + n) for library in LIBRARIES for n in range(6)]
    labels = [letters_of(label) for label in labels_of(chart("", "", CEILINGS, dots))]
    assert len(labels) == len(dots) + 8
    assert all(0 < x < 800 and 0 < y < 600 for letters in labels for x, y in letters)
    for first, second in itertools.combinations(labels, 2):
        assert min(math.dist(a, b) for a in first for b in second) >= 10


def test_names_stay_plain_text():
    name = '<b class="x">&'
    drawing = chart(name, name, CEILINGS, [Dot(name, name, 10, 50)])
    assert name in {label.text for label in labels_of(drawing)}
    table = Table([name])
    table.add_section([[name]])
    assert "<b " not in page(name, [Section(name, [name, table], drawing)])


def test_a_long_name_keeps_both_ends():
    assert shortened("a" * 30 + ":v2", 9) == "aaaa\N{HORIZONTAL ELLIPSIS}a:v2"


@pytest.mark.parametrize("destination", [".", "missing/page.html"])
def test_a_bad_destination_is_refused(destination, tmp_path, capsys):
    assert main(["roofline", "-o", str(tmp_path / destination)]) == 2
    assert "cannot write" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
