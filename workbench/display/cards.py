"""Draws results as HTML. A plain string is always text; only `Markup` is markup.

Colours are inherited or translucent, so that they suit a light or a dark page. Styles are inline,
as JupyterLab drops style sheets from the outputs of a notebook that has not been trusted yet.
"""

import base64
import linecache
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import singledispatch
from typing import Any

from markupsafe import Markup

from workbench.core import findings, showable
from workbench.core.rules import RULES

# Okabe and Ito's colours. A tone always comes with words, so it never carries the meaning alone.
_TONES = {
    "": (127, 127, 127),
    "good": (0, 158, 115),
    "warning": (230, 159, 0),
    "error": (213, 94, 0),
    "info": (86, 180, 233),
}
_MONOSPACE = "font-family:monospace;font-size:12px"
_LONGEST_UNBROKEN_CELL = 32


def tint(tone: str = "", opacity: float = 0.25) -> str:
    """A CSS colour. `tone` is good, warning, error, info, or empty for grey."""
    red, green, blue = _TONES[tone]
    return f"rgba({red},{green},{blue},{opacity})"


@singledispatch
def html(part: Any) -> Markup:
    if hasattr(part, "_repr_png_"):  # a picture, whose class would load matplotlib
        return image(part._repr_png_(), part.description)
    return Markup() if part is None else Markup.escape(part)


def element(tag: str, style: str, *parts: object) -> Markup:
    opening = Markup('<{} style="{}">').format(tag, style) if style else Markup("<{}>").format(tag)
    return opening + html(parts) + Markup("</{}>").format(tag)


def stacked(parts: Iterable[object]) -> Markup:
    """One below another. A card among them stays folded until the reader asks for it."""

    def block(part: object) -> Markup:
        if isinstance(part, showable.Unprinted):
            return stacked([_revealed(part)])
        if isinstance(part, showable.Card):
            summary = element("summary", "cursor:pointer", part.title)
            return element("details", "margin:4px 0", summary, stacked(part.parts))
        shown = html(part)
        return shown and element("div", "margin:4px 0", shown)

    return Markup().join(map(block, parts))


def pre(*parts: object) -> Markup:
    style = f"{_MONOSPACE};white-space:pre-wrap;overflow-wrap:anywhere;line-height:1.5;margin:4px 0"
    return element("div", style, *parts)


def image(png: bytes, description: str) -> Markup:
    template = Markup('<img src="data:image/png;base64,{}" alt="{}" style="max-width:100%">')
    return template.format(base64.b64encode(png).decode(), description)


def _revealed(unprinted: showable.Unprinted) -> object:
    return unprinted.part() if callable(unprinted.part) else unprinted.part


html.register(showable.Unprinted, lambda unprinted: html(_revealed(unprinted)))
html.register(tuple, lambda parts: Markup().join(map(html, parts)))
html.register(list, stacked)


@html.register
def _card(card: showable.Card) -> Markup:
    heading = element("div", "", element("b", "", card.title), " ", showable.quiet(card.note))
    frame = (
        f"border:1px solid {tint('', 0.4)};border-left:4px solid {tint(card.tone, 0.9)};"
        "border-radius:4px;padding:8px 12px;margin:4px 0;max-width:900px;font-size:13px;"
        "line-height:1.5;overflow:auto"
    )
    # The classes keep MathJax from reading a name with two dollar signs as a formula.
    template = Markup('<div class="tex2jax_ignore mathjax_ignore" style="{}">{}{}</div>')
    return template.format(frame, heading, stacked(card.parts))


@html.register
def _span(span: showable.Span) -> Markup:
    ground = f"background-color:{tint(span.tone, 0.3)}"
    styles = {
        "quiet": "opacity:0.75",
        "code": f"{_MONOSPACE};white-space:pre-wrap",
        "badge": f"{ground};border-radius:3px;padding:1px 6px;white-space:pre",
    }
    return element("span", styles[span.style], span.words)


@html.register
def _meter(meter: showable.Meter) -> Markup:
    width = round(100 * min(max(meter.fraction, 0.0), 1.0))
    filled = element("div", f"width:{width}px;height:8px;background-color:{tint('info', 0.9)}")
    return element("div", f"display:inline-block;width:100px;background-color:{tint()}", filled)


@html.register
def _table(table: showable.Table) -> Markup:
    def cell(tag: str, column: int, part: object) -> Markup:
        style = "padding:1px 14px 1px 0;vertical-align:top;max-width:none;text-align:"
        style += "right" if column in table.right else "left"
        if isinstance(part, str) and len(part) < _LONGEST_UNBROKEN_CELL:
            style += ";white-space:nowrap"
        return element(
            tag, style, showable.code(part) if tag == "td" and column in table.code else part
        )

    def row(tag: str, parts: Sequence[object]) -> Markup:
        cells = (cell(tag, column, part) for column, part in enumerate(parts))
        return element("tr", "background-color:transparent", *cells)

    head = element("thead", "", row("th", table.header)) if table.header else None
    body = element("tbody", "", *(row("td", parts) for parts in table.rows))
    style = "border-collapse:collapse;table-layout:auto;margin:0;font-size:13px;color:inherit"
    return element("table", style, head, body)


@html.register
def _facts(facts: showable.Facts) -> Markup:
    rows = [
        (element("span", "white-space:pre", showable.quiet(label)), (value,))
        for label, value in facts.values.items()
        if value is not None
    ]
    return html(showable.Table((), rows))


@html.register
def _listing(listing: showable.Listing) -> Markup:
    """Half of the other lines are on each side, where the file has them."""
    line, around, marking = listing.line, listing.around, tint(listing.tone)
    # Python counts only newlines; `splitlines` would also break at a form feed.
    lines = listing.source.removesuffix("\n").split("\n") if listing.source else []
    if not 0 < line <= len(lines):
        return Markup()
    start = max(1, min(line - around, len(lines) - 2 * around))
    shown = textwrap.dedent("\n".join(lines[start - 1 : start + 2 * around])).split("\n")
    digits = len(str(start + len(shown) - 1))
    hanging = f"padding:0 6px 0 {digits + 9}ch;text-indent:-{digits + 8}ch"  # for a wrapped line
    return pre(
        *(
            element(
                "div",
                f"{hanging};background-color:{marking if number == line else 'transparent'}",
                showable.quiet(f"{'>' if number == line else ' '} {number:>{digits}}  "),
                text,
            )
            for number, text in enumerate(shown, start)
        )
    )


_FINDINGS_IN_VIEW = 6
_MOST_FINDINGS = 200
_ADDRESS = re.compile(r"&lt;https://([a-z0-9.-]+)(/\S*?)&gt;")  # once escaped
_MOST_CALLERS = 4


def findings_html(listed: findings.FindingList) -> Markup:
    ordered = findings.grouped(listed.findings)
    shown: list[object] = [_finding(found, listed.sources) for found in ordered[:_MOST_FINDINGS]]
    if len(ordered) > _MOST_FINDINGS:
        shown.append(f"{len(ordered) - _MOST_FINDINGS:,} more are in .findings")
    if len(shown) <= _FINDINGS_IN_VIEW:
        return stacked(shown)
    rest = showable.Card(f"{len(ordered) - _FINDINGS_IN_VIEW:,} more", *shown[_FINDINGS_IN_VIEW:])
    return stacked([*shown[:_FINDINGS_IN_VIEW], rest])


def _finding(finding: findings.Finding, sources: Mapping[str, str] | None) -> list[object]:
    def source(file: str) -> str:
        return "".join(linecache.getlines(file)) if sources is None else sources.get(file, "")

    tone = "" if finding.accepted else findings.tone_of([finding])
    label = showable.badge(
        f"{'accepted' if finding.accepted else finding.severity} {finding.label}", tone
    )
    place = f" {findings.short_place(finding.file, finding.line)}" if finding.file else ""
    repeats = f", {finding.count:,} times" if finding.count > 1 else ""
    return [
        (label, showable.quiet(place, repeats), " ", finding.message),
        showable.Listing(
            source(finding.file), finding.line, tone, around=0 if finding.accepted else 1
        ),
        showable.quiet(f"called from {finding.callers}")
        if isinstance(finding, findings.SharedFinding)
        else callers(finding.stack, source),
        _rule(finding),
    ]


def _rule(finding: findings.Finding) -> object:
    """Its row of the manual, folded. A link would need a copy of that where the notebook is."""
    evidence = finding.evidence and showable.quiet("Evidence: ", _linked(finding.evidence))
    if (rule := RULES.get(finding.rule)) is None:
        return evidence
    reach = {kind: rule.where(kind) or None for kind in (findings.ERROR, findings.WARNING)}
    title = showable.quiet(f"The rule {rule.name}, and its evidence")
    return showable.Card(title, showable.Facts({"fault": rule.fault, **reach}), evidence)


def callers(stack: findings.Stack, source_of: Callable[[str], str]) -> list[object]:
    """The lines that led to a stack's first, innermost first."""
    parts: list[object] = []
    for file, line in stack[1 : 1 + _MOST_CALLERS]:
        parts += [
            showable.quiet(f"called from {findings.short_place(file, line)}"),
            showable.Listing(source_of(file), line),
        ]
    if (hidden := len(stack) - 1 - _MOST_CALLERS) > 0:
        parts.append(showable.quiet(f"and from {hidden} more, which are in .stack"))
    return parts


def _linked(evidence: str) -> Markup:
    """With each address as a link that shows its host. A stored run may hold any text here."""
    link = r'<a href="https://\1\2" target="_blank" rel="noopener noreferrer">\1</a>'
    return Markup(_ADDRESS.sub(link, str(Markup.escape(evidence))))


showable.to_html.register(showable.Card, html)
html.register(findings.FindingList, findings_html)


@showable.draw.register
def _picture(result: showable.Showable, *options: Any) -> Any:
    from workbench.display.plots import studies  # late, as it loads matplotlib

    is_sweep = isinstance(result, studies.Sweep)
    drawing: Callable[..., Any] = studies.draw_sweep if is_sweep else studies.draw_assessment
    return drawing(result, *options)
