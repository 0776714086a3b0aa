"""What a command found, and its printing as a rich or plain table, as Markdown or as JSON."""

import json
import math
import re
import sys
from dataclasses import dataclass, field
from typing import Literal

from eaves._bench.optional import installed

JSON_VERSION = 1
Tone = Literal["", "good", "bad", "strong"]
_STYLES = {"": "", "good": "green", "bad": "bold red", "strong": "bold"}


@dataclass(frozen=True)
class Cell:
    text: str
    tone: Tone = ""


@dataclass
class Table:
    columns: list[str]
    text_columns: int = 1  # these come first and are aligned left; the rest hold figures
    sections: list[list[list[Cell]]] = field(default_factory=list)

    def add_section(self, rows: list[list[Cell | str]]) -> None:
        self.sections.append([[Cell(x) if isinstance(x, str) else x for x in row] for row in rows])

    def rows(self) -> list[list[Cell]]:
        return [row for section in self.sections for row in section]

    def texts(self) -> list[list[str]]:
        """The header and every row."""
        return [self.columns, *([cell.text for cell in row] for row in self.rows())]


@dataclass(frozen=True)
class Report:
    data: dict[str, object]  # for --json
    blocks: list[Table | str]  # for people: tables and paragraphs
    ok: bool = True


def show(report: Report, command: str, form: str) -> None:
    if form == "json":
        header = {"version": JSON_VERSION, "command": command, "ok": report.ok}
        print(json.dumps(_finite(header | report.data), indent=2, allow_nan=False))
    elif form == "markdown":
        print("\n\n".join(_markdown(block) for block in report.blocks))
    else:
        for block in report.blocks:
            if isinstance(block, str):
                print(block)
            elif installed("rich"):
                _print_rich(block)
            else:
                print(_plain(block))
    sys.stdout.flush()


def _finite(value: object) -> object:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _markdown(block: Table | str) -> str:
    if isinstance(block, str):
        return f"```text\n{block}\n```" if "\n" in block else _literal(block)
    header, *rows = ([_literal(text) for text in row] for row in block.texts())
    rule = ["---" if index < block.text_columns else "---:" for index in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _literal(text: str) -> str:
    """Names and error messages come from users, and must not turn into Markdown, HTML or an emoji."""
    return re.sub(r"[\\`*_\[\]<>&|~$]|:(?=\S)", r"\\\g<0>", text)


def _plain(table: Table) -> str:
    header, *rows = table.texts()
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join(
            text.ljust(widths[index]) if index < table.text_columns else text.rjust(widths[index])
            for index, text in enumerate(row)
        ).rstrip()
        for row in (header, ["-" * width for width in widths], *rows)
    )


def _print_rich(table: Table) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

    drawn = RichTable(box=box.HORIZONTALS, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(table.columns):
        drawn.add_column(column, justify="left" if index < table.text_columns else "right", overflow="fold")
    for section in table.sections:
        for row in section:
            drawn.add_row(*(Text(cell.text, _STYLES[cell.tone]) for cell in row))
        drawn.add_section()
    # A file or a pipe has no width to fit.
    Console(width=None if sys.stdout.isatty() else 200).print(drawn)
