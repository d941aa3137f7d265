"""Rewrite the generated parts of the latency docs: the tables and the validation plot."""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields
from operator import attrgetter
from pathlib import Path

import workbench as wb
from tests.studies.validation.cases import INSTRUCTIONS, KERNELS, STAMP, modelled_ns
from tools.generated import with_generated
from workbench.core.platform.ops import OPS, Rate
from workbench.core.platform.targets import CALIBRATED, INSTANCES, TARGETS, Instance, Target
from workbench.studies.validation import STORED, Report, modelled, published

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
_COLUMNS = "timings", "median error", "within 20%", "inside range_ns", "median error of busy times"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *others = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *others])


def number(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return " x ".join(map(str, value))
    return f"{value:,}" if isinstance(value, int) else f"{value:,.5g}"


def figures_of(kind: type, holders: dict[str, object]) -> str:
    """The figures that differ between the holders, and then those that all share."""
    differing, shared = [], []
    for field in (field for field in fields(kind) if field.metadata):
        values = [number(getattr(holder, field.name)) for holder in holders.values()]
        name, origin = f"`{field.name}`", (field.metadata["basis"], field.metadata["source"])
        if len(set(values)) > 1:
            differing.append([name, *values, *origin])
        else:
            shared.append([name, values[0], *origin])
    first = table(["figure", *holders, "basis", "source"], differing)
    return f"{first}\n\n{table(['figure', 'on all', 'basis', 'source'], shared)}"


def rates(by_op: dict[str, Rate]) -> str:
    ops = defaultdict(list)
    for op, rate in by_op.items():
        ops[rate].append(f"`{op}`")
    rows = [[", ".join(own), f"{r.cycles:.3g}", r.basis, r.source] for r, own in ops.items()]
    return table(["instruction", "cycles an element", "basis", "source"], rows)


def figures() -> str:
    sections = {
        "Each physical core": figures_of(Target, dict(TARGETS)),
        "Vector and Scalar rates": rates(
            {n: op.rate for n, op in OPS.items() if op.rate and not op.divides}
        ),
        "GpSimd rates": rates({n: op.gpsimd_rate for n, op in OPS.items() if op.gpsimd_rate}),
        "Instances": figures_of(Instance, dict(INSTANCES)),
    }
    return "\n\n".join(f"### {title}\n\n{body}" for title, body in sections.items())


def by_project(report: Report) -> str:
    rows = []
    for api, own_api in report.by(attrgetter("api")).items():
        parts = own_api.by(attrgetter("source"))
        aside = Report(tuple(row for row in own_api.kernels if row.role == "set aside"))
        if api == "today's API":
            parts["Of Tilebench, those set aside"] = aside
        for name, part in parts.items():
            ratios, cells = [1 + row.error for row in part.kernels], part.figures()
            span = f"{min(ratios):.2f} to {max(ratios):.2f}"
            rows.append([name, api, *(cells[key] for key in _COLUMNS), span])
    return table(["project", "API", *_COLUMNS, "modelled / measured"], rows)


def headline(report: Report) -> str:
    """For the README."""
    current = report.by(attrgetter("api"))["today's API"]
    aside = Report(tuple(row for row in current.kernels if row.role == "set aside"))
    parts = {"Cases that changed nothing, mostly elementwise": aside}
    for api, part in report.by(attrgetter("api")).items():
        parts[f"All of {'the ' if 'legacy' in api else ''}{api}, in view during design"] = part
    return " ".join(
        f"{name}: median error {cells['median error']}, "
        f"{cells['within 20%']} within 20%, the worst {cells['worst factor']} times off."
        for name, part in parts.items()
        for cells in [part.figures()]
    )


def stamp() -> dict[str, object]:
    """What shows, without any checkout, that the model has changed since the table was stored."""
    calibrated = [f.name for f in fields(Target) if f.metadata.get("basis") == CALIBRATED]
    figures = {name: [getattr(chip, name) for chip in TARGETS.values()] for name in calibrated}
    times = {case.name: round(modelled_ns(case)) for case in (*KERNELS, *INSTRUCTIONS)}
    return {"figures": figures, "times": times}


def replace_generated(page: Path, part: str, body: str) -> None:
    page.write_text(with_generated(page.read_text(), part, body))


def store(folder: Path) -> None:
    if missing := {point.unavailable(folder) for point in published()} - {""}:
        raise SystemExit("\n".join(["The stored table needs every kernel:", *missing]))
    STORED.write_text("".join(f"{json.dumps(modelled(p, folder))}\n" for p in published()))
    STAMP.write_text(json.dumps(stamp(), indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outside", type=Path, help="first time the checkouts in this folder")
    if folder := parser.parse_args().outside:
        store(folder)
    report = wb.validation.validate()
    tables = table(*report.summary_cells()), by_project(report)
    replace_generated(DOCS / "latency.md", "figures", figures())
    replace_generated(DOCS / "latency.md", "outside", "\n\n".join(tables))
    readme = ROOT / "README.md"
    row = r"(\[The latency model\]\(docs/latency.md#accuracy\).*? \| ).*"
    readme.write_text(re.sub(row, rf"\g<1>{headline(report)} |", readme.read_text()))
    (DOCS / "images" / "validation.png").write_bytes(wb.plot.validation(report)._repr_png_())


if __name__ == "__main__":
    main()
