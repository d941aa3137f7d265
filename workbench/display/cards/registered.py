"""Gives results their HTML and their pictures, since they may not import `display` themselves."""

from __future__ import annotations

from typing import Any

from workbench.core.findings import FindingList
from workbench.core.showable import Card, to_html
from workbench.display.cards.findings import findings_html
from workbench.display.cards.markup import html
from workbench.studies.sweep.result import Sweep, draw

to_html.register(Card, html)
html.register(FindingList, findings_html)


@draw.register
def _picture(result: Sweep, x: str | None, y: str | None) -> Any:
    from workbench.display.plots.sweep import draw_sweep  # late, as it loads matplotlib

    return draw_sweep(result, x, y)
