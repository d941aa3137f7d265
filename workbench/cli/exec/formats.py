"""A command's findings for other programs: as JSON, or as SARIF for code scanning."""

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from workbench.core.findings import Finding
from workbench.core.process.files import replacing
from workbench.core.release import __version__
from workbench.core.rules import RULES

FORMAT, VERSION = "nki-workbench findings", 2
_SARIF_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_CELL = re.compile(r"(.*\.ipynb) cell (\d+)", re.IGNORECASE | re.DOTALL)

# Takes the text for people, the findings, and further members for the JSON.
Writer = Callable[[str, Sequence[Finding], dict[str, Any]], None]


def add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=("text", "json", "sarif"),
        default="text",
        help="json and sarif take standard output, and send all else to standard error",
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the report to a file")


@contextlib.contextmanager
def report_writer(arguments: argparse.Namespace) -> Iterator[Writer]:
    """Opens the destination first, so that a bad one is refused before a long run."""
    root, output = Path.cwd(), arguments.output
    if output and output.suffix.lower() in (".py", ".ipynb"):
        raise ValueError(f"--output {output} would replace source code with a report")
    parts: list[str] = []

    def write(text: str, findings: Sequence[Finding], facts: dict[str, Any]) -> None:
        if arguments.format != "text":
            build = _as_sarif if arguments.format == "sarif" else _as_json
            text = json.dumps(build(findings, facts, root), indent=2)
        parts.append(f"{text}\n")

    if output:
        with replacing(output) as file:
            yield write
            file.write("".join(parts).encode(errors="backslashreplace"))
    elif arguments.format == "text":
        yield write
    else:
        with stdout_to_stderr():
            yield write
        sys.stdout.writelines(parts)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """By file descriptor too, which child processes inherit."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _place(file: str, line: int, root: Path) -> dict[str, Any]:
    """With a path from the working folder where that holds the file, as repositories want."""
    cell = _CELL.fullmatch(file)
    path = Path(os.path.normpath(root / (cell[1] if cell else file)))
    name = (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
    return {"file": name if file else "", **({"cell": int(cell[2])} if cell else {}), "line": line}


def finding_record(finding: Finding, root: Path) -> dict[str, Any]:
    return {
        "rule": finding.rule,
        "code": finding.code,
        "severity": finding.severity,
        "message": finding.message,
        **_place(finding.file, finding.line, root),
        "count": finding.count,
        "stack": [_place(file, line, root) for file, line in finding.stack],
        "evidence": finding.evidence,
        "accepted": finding.accepted,
    }


def _as_json(findings: Sequence[Finding], facts: dict[str, Any], root: Path) -> dict[str, Any]:
    records = [finding_record(finding, root) for finding in findings]
    return {"format": FORMAT, "version": VERSION, **facts, "findings": records}


def _as_sarif(findings: Sequence[Finding], facts: dict[str, Any], root: Path) -> dict[str, Any]:
    findings = [f for f in findings if not f.accepted]  # GitHub ignores SARIF's suppressions
    rules = list(map(_sarif_rule, dict.fromkeys(finding.rule for finding in findings)))
    run = {
        "tool": {"driver": {"name": "nki-workbench", "version": __version__, "rules": rules}},
        "results": [_sarif_result(finding, root) for finding in findings],
        "properties": facts,
    }
    return {"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}


def _sarif_rule(name: str) -> dict[str, Any]:
    if name not in RULES:  # a child process may have run another release
        return {"id": name}
    rule = RULES[name]
    addresses = [item.address for item in rule.evidence if item.address]
    return {
        "id": name,
        "shortDescription": {"text": rule.fault},
        "fullDescription": {"text": f"{rule.fault}."},
        "help": {"text": ". ".join(filter(None, (rule.cure, rule.evidence_in_words)))},
        **({"helpUri": addresses[0]} if addresses else {}),
        "properties": {"tags": [rule.code]},
    }


def _sarif_result(finding: Finding, root: Path) -> dict[str, Any]:
    stack = finding.stack or [("", 0)]  # GitHub refuses a file with a result that has no place
    locations = [_sarif_location(**_place(file, line, root)) for file, line in stack]
    result = {
        "ruleId": finding.rule,
        "level": finding.severity,
        "message": {"text": finding.message},
        "locations": locations[:1],
        "occurrenceCount": finding.count,
        "properties": {"code": finding.code, "evidence": finding.evidence},
    }
    if len(locations) > 1:
        result["stacks"] = [{"frames": [{"location": location} for location in locations]}]
    return result


def _sarif_location(file: str, line: int, cell: int | None = None) -> dict[str, Any]:
    uri = Path(file).as_uri() if Path(file).is_absolute() else quote(os.fsencode(file or "."))
    physical: dict[str, Any] = {"artifactLocation": {"uri": uri}}
    if cell:  # a region counts the lines of the file, which for a notebook is JSON
        return {"physicalLocation": physical, "message": {"text": f"cell {cell}, line {line}"}}
    if line > 0:
        physical["region"] = {"startLine": line}
    return {"physicalLocation": physical}
