"""Rewrite each signature in docs/api.md from the code.

To list a new callable, write it there as `wb.name()`, with the prefix that `OWNERS` gives it.
"""

import inspect
import re
from collections.abc import Callable
from pathlib import Path

import workbench as wb
from workbench.kernels import rng

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
OWNERS = {
    "wb": wb,
    "wb.random": wb.random,
    "wb.reduce": wb.reduce,
    "wb.fabric": wb.fabric,
    "wb.validation": wb.validation,
    "wb.plot": wb.plot,
    "wb.testing": wb.testing,
    "rng": rng,
    "g": wb.random.Generator,
}
# Users receive these, and do not make them.
RESULTS = (wb.Run, wb.FindingWarning, wb.reduce.Choice, wb.validation.Report, wb.validation.Row)


def signature(function: Callable[..., object]) -> str:
    listed = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in listed if p.name != "self"]
    return re.sub(r"<class 'numpy\.(\w+)'>", r"np.\1", str(inspect.Signature(bare))).replace(
        "'", '"'
    )


def signatures() -> dict[str, str]:
    """Of every public callable, by the name under which the page lists it."""
    return {
        f"{prefix}.{name}": signature(value)
        for prefix, owner in OWNERS.items()
        for name in getattr(owner, "__all__", None) or dir(owner)
        if not name.startswith("_")
        and callable(value := getattr(owner, name))
        and value not in RESULTS
    }


def page() -> str:
    today = signatures()
    written = r"`((?:wb|rng|g)\.[\w.]+)\([^`]*\)`"
    return re.sub(written, lambda found: f"`{found[1]}{today[found[1]]}`", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
