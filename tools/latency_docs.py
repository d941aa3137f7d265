"""Rewrite the generated parts of the latency docs: the tables and the validation plot."""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path

import workbench as wb
from workbench.core.platform.ops import OPS, Rate
from workbench.core.platform.targets import INSTANCES, TARGETS, Instance, Target
from workbench.studies.validation import STORED, Report
from workbench.studies.validation.timings import SOURCES

DOCS = Path(__file__).parent.parent / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def number(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return " x ".join(map(str, value))
    return f"{value:,}" if isinstance(value, int) else f"{value:,.5g}"


def figures_of(kind: type, holders: dict[str, object]) -> str:
    rows = [
        [
            f"`{field.name}`",
            *(number(getattr(holder, field.name)) for holder in holders.values()),
            field.metadata["basis"],
            field.metadata["source"],
        ]
        for field in fields(kind)
        if field.metadata
    ]
    return table(["figure", *holders, "basis", "source"], rows)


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
    return "\n\n".join(f"## {title}\n\n{body}" for title, body in sections.items())


def outside_sources() -> str:
    rows = [
        [f"`{s.repository}`", f"`{s.commit}`", s.nki_version, s.times] for s in SOURCES.values()
    ]
    return table(["kernels", "commit", "NKI", "times"], rows)


def problems(report: Report) -> str:
    rows = []
    for name in dict.fromkeys(row.problem for row in report.kernels):
        own = Report(tuple(row for row in report.kernels if row.problem == name))
        ratios = [1 + row.error for row in own.kernels]
        cells = own.figures()
        columns = cells["timings"], cells["median error"], f"{min(ratios):.2f} to {max(ratios):.2f}"
        rows.append([name, own.kernels[0].role, *columns, cells["inside range_ns"]])
    header = ["problem", "role", "timings", "median error", "modelled / measured", "inside range"]
    return table(header, sorted(rows, key=lambda row: row[1] == "open"))


def replace_generated(page: Path, part: str, body: str) -> None:
    pattern = re.compile(rf"(<!-- {part}, generated.*?-->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(
        pattern.sub(lambda found: f"{found[1]}\n{body}\n\n{found[2]}", page.read_text())
    )


def store(report: Report) -> None:
    if report.missing:
        raise SystemExit("\n".join(["The stored table needs every kernel:", *report.missing]))
    records = (
        {
            "total_ns": round(row.modelled_ns),
            "range_ns": list(map(round, row.range_ns)),
            "busy_ns": {engine: round(ns) for engine, (_, ns) in row.busy_ns.items()},
        }
        for row in report.kernels
    )
    STORED.write_text("".join(f"{json.dumps(record)}\n" for record in records))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outside", type=Path, help="first time the checkouts in this folder")
    if folder := parser.parse_args().outside:
        store(wb.validation.validate(outside=folder))
    report = wb.validation.validate()
    tables = table(*report.summary_cells()), problems(report)
    replace_generated(DOCS / "hardware-figures.md", "figures", figures())
    replace_generated(DOCS / "validation.md", "sources", outside_sources())
    replace_generated(DOCS / "validation.md", "outside", "\n\n".join(tables))
    (DOCS / "images" / "validation.png").write_bytes(wb.plot.validation(report)._repr_png_())


if __name__ == "__main__":
    main()
