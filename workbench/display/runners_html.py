"""Cards for a comparison of runners."""

from __future__ import annotations

from workbench.comparison import COLUMNS, Comparison
from workbench.display.markup import badge, card, paragraph, table
from workbench.showable import to_html

_TONES = {"equal": "good", "differs": "warning", "failed": "error"}


@to_html.register
def _comparison(comparison: Comparison) -> str:
    rows = [
        (runner, badge(verdict, _TONES.get(verdict, "")), *times)
        for runner, verdict, *times in comparison.rows()
    ]
    return card(
        comparison.kernel,
        table(COLUMNS, rows, right=(2, 3)),
        *map(paragraph, comparison.remarks()),
        note=f"on {comparison.target}",
        tone="good" if comparison.agree else "warning",
    )
