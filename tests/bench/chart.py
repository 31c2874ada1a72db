"""The comparison as SVG: a bar for each measure that has an aim, on a logarithmic scale."""

import math
from html import escape

from bench.report import Results, measured

_WIDTH, _ROW_HEIGHT, _TOP = 850, 24, 56
# Where Kafka stands, and the width of a factor of ten.
_LEVEL_X, _DECADE = 370, 165


def draw(results: Results) -> str:
    rows = [row for row in measured(results) if row.aim]
    bottom = _TOP + len(rows) * _ROW_HEIGHT
    title = "Times better than Apache Kafka. A tick marks each aim."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 12}" '
        f'font-family="sans-serif" font-size="13" fill="#222"><title>{title}</title>',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="12" y="22" font-weight="bold">{title}</text>',
    ]
    for factor in (1, 3, 10, 30, 100):
        parts.append(f'<path d="M{_x(factor)} {_TOP - 4}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{_x(factor)}" y="{_TOP - 10}" text-anchor="middle">{factor}</text>')
    for n, row in enumerate(rows):
        advantage, y = row.advantage(results), _TOP + n * _ROW_HEIGHT
        colour = "#2a7ab0" if advantage >= row.aim else "#d9822b"
        label, after = escape(row.label.rsplit(",", 1)[0]), _x(max(advantage, row.aim)) + 6
        parts += [
            f'<text x="12" y="{y + 15}">{label}</text>',
            f'<path d="M{_LEVEL_X} {y + 11}H{_x(advantage)}" stroke="{colour}" stroke-width="14"/>',
            f'<path d="M{_x(row.aim)} {y + 1}v20" stroke="#222" stroke-width="2"/>',
            f'<text x="{after}" y="{y + 15}">{advantage:.1f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def _x(factor: float) -> int:
    return round(_LEVEL_X + _DECADE * math.log10(min(max(factor, 0.25), 400)))
