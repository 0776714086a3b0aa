"""Each python block of the README and the docs runs by itself."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FENCED = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def blocks():
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]:
        text = page.read_text(encoding="utf-8")
        for match in FENCED.finditer(text):
            line = text.count("\n", 0, match.start(2))
            # The blank lines make a traceback's line numbers those of the page.
            yield pytest.param(page, "\n" * line + textwrap.dedent(match[2]), id=f"{page.name}:{line}")


def test_the_docs_have_examples():
    assert list(blocks())


@pytest.mark.parametrize(("page", "code"), list(blocks()))
def test_example(page, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code, page, "exec"), {"__name__": "__main__"})
