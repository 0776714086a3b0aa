"""The roofline's HTML page: one file, with no script and nothing to fetch."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from eaves.cli.report import Cell, Table

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff;
       max-width: 920px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h2 { margin-top: 2.5rem; font-size: 1.2rem; }
svg { width: 100%; height: auto; }
.table { overflow-x: auto; margin: 1.5rem 0; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
tbody { border-top: 1px solid #d0d7de; }
th, td { padding: 0.2rem 0.6rem; text-align: right; white-space: nowrap; }
.text { text-align: left; }
.text + .text { white-space: normal; overflow-wrap: anywhere; min-width: 7rem; }
.good { color: #1a7f37; }
.bad { color: #cf222e; font-weight: bold; }
.strong { font-weight: bold; }
@media (max-width: 800px) { table { font-size: 13px; } th, td { padding: 0.2rem 0.35rem; } }
"""


@dataclass(frozen=True)
class Section:
    heading: str
    blocks: Sequence[Table | str]
    drawing: str = ""  # SVG markup; everything else is plain text


def page(machine: str, sections: Sequence[Section]) -> str:
    parts = []
    for section in sections:
        parts += [f"<h2>{escape(section.heading)}</h2>", section.drawing]
        parts += [f"<p>{escape(x)}</p>" if isinstance(x, str) else _table(x) for x in section.blocks]
    body = "\n".join(parts)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>eaves roofline</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>Attention under this machine's roof</h1>
<p>{escape(machine)}</p>
{body}
</body>
</html>
"""


def _table(table: Table) -> str:
    def row(tag: str, cells: Sequence[Cell]) -> str:
        marked = ""
        for index, cell in enumerate(cells):
            kind = "text" if index < table.text_columns else "figure"
            marked += f'<{tag} class="{kind} {cell.tone}">{escape(cell.text)}</{tag}>'
        return f"<tr>{marked}</tr>\n"

    head = row("th", [Cell(column) for column in table.columns])
    sections = ("".join(row("td", cells) for cells in section) for section in table.sections)
    body = "".join(f"<tbody>{rows}</tbody>" for rows in sections)
    return f'<div class="table"><table><thead>{head}</thead>{body}</table></div>'
