"""Draws the serving rates as an SVG bar chart, a panel a workload."""

from collections.abc import Iterator
from html import escape

from scripts.bench.harness import Table, figure

_WIDTH, _LINE, _MARGIN = 640, 22, 16
_BARS_FROM, _LONGEST_BAR, _BAR_HEIGHT = 140, 430, 15
_OURS, _OTHERS = "#1f6feb", "#a8b1bb"


def draw_chart(table: Table) -> str:
    """Every column of numbers is an engine, and the first is ours."""
    shapes, top = [], _MARGIN
    for workload, *cells in table.rows:
        pairs = zip(table.columns[1:], cells, strict=True)
        rates = {name: cell for name, cell in pairs if not isinstance(cell, str)}
        shapes += _panel(f"{workload}, {table.title.lower()}", rates, top)
        top += (len(rates) + 1) * _LINE + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{top}" '
            'font-family="sans-serif" font-size="13" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _panel(title: str, rates: dict[str, float], top: int) -> Iterator[str]:
    yield f'<g font-weight="bold">{_text(_MARGIN, top, title)}</g>'
    for index, (name, rate) in enumerate(rates.items()):
        y, length = top + (index + 1) * _LINE, round(_LONGEST_BAR * rate / max(rates.values()))
        yield _text(_MARGIN, y, name)
        yield (
            f'<rect x="{_BARS_FROM}" y="{y}" width="{length}" height="{_BAR_HEIGHT}" '
            f'fill="{_OTHERS if index else _OURS}"/>'
        )
        yield _text(_BARS_FROM + length + 6, y, figure(rate))


def _text(x: int, top: int, words: str) -> str:
    return f'<text x="{x}" y="{top + _BAR_HEIGHT - 3}">{escape(words)}</text>'
