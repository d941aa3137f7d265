"""Writes the part of docs/emulator.md that says which of NKI's public names are emulated."""

from __future__ import annotations

import ast
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tools.generated import with_generated
from workbench.runners.nki_module import emulated_modules

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "emulator.md"
TESTS = ROOT / "tests" / "emulator"
PREFIXES = {"nki": "nki", "nki.language": "nl", "nki.isa": "nisa", "NkiTensor": "NkiTensor"}

_OWN_STREAM = "Right distribution, but not the device's stream"
_NO_COMPILE = "Runs, with `wont-compile`"
_OPERATOR = "Only as an instruction's `op`"
NOTES = {
    **dict.fromkeys(
        ["nl.rand", "nl.dropout", "nisa.rng", "nisa.rand2", "nisa.dropout"], _OWN_STREAM
    ),
    **dict.fromkeys(["nl.divide", "nl.mod", "nl.fmod"], _NO_COMPILE),
    **dict.fromkeys(["nl.average", "nl.bypass", "nl.prelu"], _OPERATOR),
    "nl.dynamic_range": "`wont-compile` from NKI 0.7",
    "nki.compiler.CompileConfig": "Checked, and changes neither values nor modelled times",
    "nki.MultiRankExecutionError": "Never raised: a rank's own error is",
    "nl.NkiTensor": "Made by `nl.ndarray` and views, not by its constructor",
    "NkiTensor.ap": "`partition_axes` only for `dma_transpose`. Such a view, or one with a "
    "run-time stride or count, cannot be viewed again",
    "nisa.NkiValidationError": "Only for a nested kernel's configuration",
}


class Status(NamedTuple):
    name: str
    emulated: bool
    named_in_a_test: bool

    @property
    def note(self) -> str:
        return NOTES.get(self.name, "") if self.emulated else "Not emulated"


def spellings(path: Path) -> list[str]:
    """Each `nl.x`, `nisa.x` and `nki.x` in a file. In the tests of views, any other `.x` too."""
    found = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in PREFIXES.values():
            found.append(ast.unparse(node))
        elif path.name == "test_views.py" and isinstance(node, ast.Attribute):
            found.append(f"NkiTensor.{node.attr}")
    return found


def statuses() -> dict[str, list[Status]]:
    """By NKI version."""
    modules = emulated_modules()
    owners = {**modules, "NkiTensor": modules["nki.language"].NkiTensor}
    named = {name for path in TESTS.rglob("test_*.py") for name in spellings(path)}

    def status(owner: str, name: str) -> Status:
        spelt = f"{PREFIXES.get(owner, owner)}.{name}"
        return Status(spelt, hasattr(owners[owner], name), spelt in named)

    versions = tomllib.loads((ROOT / "tools" / "nki_names.toml").read_text())
    return {
        version: [status(owner, name) for owner, names in listed.items() for name in names.split()]
        for version, listed in versions.items()
    }


def page() -> str:
    counts, limited = [], defaultdict(list)
    for version, names in statuses().items():
        present = sum(status.emulated for status in names)
        place = "in NKI 0.6" if version == "0.6" else f"new in {version}"
        counts.append(f"{present} of the {len(names)} {place}")
        for status in names:
            if status.note:
                limited[status.note].append(f"`{status.name}`")
    rows = [f"| {', '.join(names)} | {note} |" for note, names in limited.items()]
    summary = f"The names that exist here are {', '.join(counts)}. These have limits:"
    body = "\n".join([summary, "", "| Name | Limit |", "|---|---|", *rows])
    return with_generated(PAGE.read_text(), "names", body)


if __name__ == "__main__":
    PAGE.write_text(page())
