"""A report's front page."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from markupsafe import Markup

from workbench.core.process.files import replacing
from workbench.core.showable import Card, Facts, Table, badge, code
from workbench.display.cards.markup import html
from workbench.display.reports.pages import Page

_DOCUMENT = Markup(
    '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
    '<meta name="color-scheme" content="light dark"><title>NKI workbench report</title></head>'
    '<body style="font-family:sans-serif;margin:2em">{}</body></html>\n'
)


def write_index(pages: Sequence[Page], parameters: Mapping[str, str], folder: Path) -> Path:
    passed = sum(page.seconds is not None and not page.failure for page in pages)
    body = Card(
        "NKI workbench report",
        Facts({name: code(value) for name, value in parameters.items()}),
        Table(("notebook", "result", "wall time", ""), [*map(_row, pages)], right=[2]),
        note=f"{passed} of {len(pages)} notebooks ran to their end",
        tone="good" if passed == len(pages) else "error",
    )
    path = folder / "index.html"
    with replacing(path) as file:
        file.write(_DOCUMENT.format(html(body)).encode())
    return path


def _row(page: Page) -> tuple[object, ...]:
    if page.seconds is None:
        return page.name, badge("not run"), "", ""
    link = Markup('<a href="{}">{}</a>').format(quote(page.html.name), page.name)
    result = badge("failed", "error") if page.failure else badge("ok", "good")
    return link, result, f"{page.seconds:.0f} s", code(page.failure)
