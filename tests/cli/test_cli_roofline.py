import itertools
import re
from xml.etree import ElementTree

import pytest

from eaves.cli import main
from eaves.cli.report import Table
from eaves.cli.roofline.ceilings import Ceilings
from eaves.cli.roofline.chart import Dot, chart
from eaves.cli.roofline.page import page

CEILINGS = Ceilings({"f32": 200, "bf16": 390, "int16": 400}, {"memory": 20})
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
    assert f"f32 peak {report['ceilings']['gflops']['f32']:.0f} GFLOP/s" in labels


def test_labels_of_crowded_dots_do_not_collide():
    dots = [Dot(library, f"case-{n}", 128, 150 + n) for library in LIBRARIES for n in range(6)]
    labels = labels_of(chart(CEILINGS, dots))
    assert len(labels) == len(dots) + 4
    places = [[float(label.get(key)) for key in ("x", "y", "textLength")] for label in labels]
    for (x, y, length), (other_x, other_y, other_length) in itertools.combinations(places, 2):
        assert abs(y - other_y) >= 12 or x + length <= other_x or other_x + other_length <= x


def test_names_stay_plain_text():
    name = '<b class="x">&'
    drawing = chart(CEILINGS, [Dot(name, name, 10, 50)])
    assert f"{name} {name}" in {label.text for label in labels_of(drawing)}
    table = Table([name])
    table.add_section([[name]])
    assert "<b " not in page(name, drawing, [name, table])


@pytest.mark.parametrize("destination", [".", "missing/page.html"])
def test_a_bad_destination_is_refused(destination, tmp_path, capsys):
    assert main(["roofline", "-o", str(tmp_path / destination)]) == 2
    assert "cannot write" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
