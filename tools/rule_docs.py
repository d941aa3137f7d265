"""Writes docs/rules.md from every `Rule` in the package."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import workbench
from workbench.core.findings import ERROR, WARNING
from workbench.core.rules import Rule

PAGE = Path(__file__).resolve().parent.parent / "docs" / "rules.md"
FOLDERS = ("analysis", "emulator", "runners")  # those that apply rules

INTRODUCTION = """\
# Rules

`python -m tools.rule_docs` writes this page from the rules themselves, and a test fails when it is
out of date. [Findings](findings.md) explains how evidence sets a rule's severity and its reach.

There are {count} rules, listed under the codes of their findings. Each is silent on the chips and
NKI versions that its row does not name. inf2 counts as trn1, and "legacy" is `neuronxcc.nki`. Where
a row has no cure, each finding's message gives its own.
"""


def _rules_in(value: Any) -> Iterator[Rule]:
    if isinstance(value, Rule):
        yield value
    elif isinstance(value, dict | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _rules_in(item)


def all_rules() -> list[Rule]:
    found: set[Rule] = set()
    for folder in FOLDERS:
        package = importlib.import_module(f"{workbench.__name__}.{folder}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            names = vars(importlib.import_module(module.name))
            found.update(_rules_in({k: v for k, v in names.items() if not k.startswith("__")}))
    return sorted(found, key=lambda rule: (rule.code.startswith("NCC_"), rule.code, rule.fault))


def _row(rule: Rule) -> str:
    reach = [(severity, rule.where(severity)) for severity in (ERROR, WARNING)]
    cells = (
        rule.fault,
        ". ".join(f"**{severity}**: {where}" for severity, where in reach if where),
        rule.cure,
        rule.evidence_in_words,
    )
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def page() -> str:
    rules = all_rules()
    text = INTRODUCTION.format(count=len(rules))
    for code, alike in groupby(rules, lambda rule: rule.code):
        text += f"\n## `{code}`\n\n| Fault | Where | Cure | Evidence |\n|---|---|---|---|\n"
        text += "".join(map(_row, alike))
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
