"""Writes docs/rules.md from workbench/core/rules.toml."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby
from pathlib import Path

from workbench.core.findings import ERROR, WARNING
from workbench.core.rules import RULES, Evidence, Rule

PAGE = Path(__file__).resolve().parent.parent / "docs" / "rules.md"

INTRODUCTION = """\
# Rules

`python -m tools.rule_docs` writes this page from the rules themselves, and a test fails when it is
out of date. [Findings](findings.md) explains how evidence sets a rule's severity and its reach.

There are {count} rules, listed under the codes of their findings. A finding shows its rule's name
in brackets, and that name is the anchor of its row, as in `rules.md#no-such-operator`.
Each rule is silent on the chips and NKI versions that its row does not name. inf2 counts as trn1,
and "legacy" is `neuronxcc.nki`. Where a row has no cure, each finding's message gives its own.
"""


def all_rules() -> list[Rule]:
    return sorted(
        RULES.values(), key=lambda rule: (rule.code.startswith("NCC_"), rule.code, rule.name)
    )


def _cited(item: Evidence) -> str:
    words = str(replace(item, address=""))
    return f"[{words}]({item.address})" if item.address else words


def _row(rule: Rule) -> str:
    reach = [(severity, rule.where(severity)) for severity in (ERROR, WARNING)]
    cells = (
        f'<a id="{rule.name}"></a>`{rule.name}`',
        rule.fault,
        ". ".join(f"**{severity}**: {where}" for severity, where in reach if where),
        rule.cure,
        ". ".join(map(_cited, rule.evidence)),
    )
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def page() -> str:
    rules = all_rules()
    text = INTRODUCTION.format(count=len(rules))
    for code, alike in groupby(rules, lambda rule: rule.code):
        text += (
            f"\n## `{code}`\n\n| Rule | Fault | Where | Cure | Evidence |\n|---|---|---|---|---|\n"
        )
        text += "".join(map(_row, alike))
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
