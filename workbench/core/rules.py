"""Rules as data: each has its evidence, from which its severity and its reach follow.

A rule stands whole in rules.toml, since it changes with AWS's releases and not with the code. The
code that applies it knows it by the name that users see.
"""

import difflib
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Protocol

from workbench.core.findings import ERROR, WARNING, Finding, KernelError, Stack
from workbench.core.platform.capabilities import ALL_VERSIONS, CHIPS, NKI_VERSIONS, Scope, is_newer
from workbench.core.platform.targets import Target

DOCUMENTED, REPORTED, INHERENT, WORKS = "documented", "reported", "inherent", "works"
MENDED = "mended"
EVERYWHERE = "everywhere"
_LEAD_IN = {
    DOCUMENTED: "Documented in",
    REPORTED: "Reported in",
    WORKS: "Works in",
    MENDED: "Mended according to",
}

COMPILER_CODE = re.compile(r"\bNCC_[A-Z]{3,4}\d{3}\b")


@dataclass(frozen=True)
class Evidence:
    kind: str
    source: str
    scope: Scope
    address: str = ""

    def __str__(self) -> str:
        statement = f"{_LEAD_IN[self.kind]} {self.source}" if self.kind != INHERENT else self.source
        statement += f" ({self.scope})" if str(self.scope) else ""
        return f"{statement}, at <{self.address}>" if self.address else statement


class Setting(Protocol):
    """What a kernel is checked for. A `Trace` is one."""

    @property
    def target(self) -> Target | str: ...
    @property
    def nki_version(self) -> str: ...


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    code: str
    fault: str
    evidence: Sequence[Evidence]
    cure: str = ""
    runs: bool = False

    @cached_property
    def compiler_codes(self) -> list[str]:
        """Those by which the compiler reports it, as its code, fault and evidence name them."""
        return COMPILER_CODE.findall(f"{self.code} {self.fault} {self.evidence_in_words}")

    def severity(self, target: Target | str, nki_version: str) -> str | None:
        """None where no evidence covers this chip and version: there the rule does not hold."""
        kinds = _kinds(self, target, nki_version)
        if not kinds - {WORKS, MENDED}:
            return WARNING if self._last_reported(target, nki_version) else None
        return WARNING if self.runs or WORKS in kinds or not self._established else ERROR

    def _last_reported(self, target: Target | str, nki_version: str) -> str:
        """The latest earlier version with the fault on this chip, unless it has ended since."""
        last = ""
        for version in (v for v in NKI_VERSIONS if not is_newer(v, nki_version)):
            if kinds := _kinds(self, target, version):
                last = version if kinds - {WORKS, MENDED} else ""
        return last if is_newer(nki_version, last) else ""

    def holds(self, setting: Setting) -> bool:
        return self.severity(setting.target, setting.nki_version) is not None

    def where(self, *severities: str) -> str:
        """In words, the chips and versions on which it has one of these severities."""
        chips_by_versions: dict[str, list[str]] = {}
        for chip in CHIPS:
            if found := [v for v in ALL_VERSIONS if self.severity(chip, v) in severities]:
                chips_by_versions.setdefault(" ".join(found), []).append(chip)
        scopes = (Scope(" ".join(chips), nki) for nki, chips in chips_by_versions.items())
        return "; ".join(str(scope) or EVERYWHERE for scope in scopes)

    @cached_property
    def _established(self) -> bool:
        reporters = {item.source for item in self.evidence if item.kind == REPORTED}
        stated = any(item.kind in (DOCUMENTED, INHERENT) for item in self.evidence)
        return stated or len(reporters) > 1

    def broken(
        self,
        setting: Setting,
        problem: str,
        stack: Sequence[tuple[str, int]] = (),
        cure: str | None = None,
    ) -> tuple[Finding, ...]:
        """The finding for one breach, at the first line of `stack`; or none, out of scope.

        Its message is `problem`, then the rule's cure, unless this breach has a closer one.
        """
        return _breach(self, setting.target, setting.nki_version, problem, tuple(stack), cure)

    def finding(
        self, problem: str, stack: Sequence[tuple[str, int]] = (), cure: str | None = None
    ) -> Finding:
        """For a breach that leaves nothing to compute, which is an error wherever it happens."""
        message = ". ".join(filter(None, (problem, self.cure if cure is None else cure)))
        return Finding(
            self.code, ERROR, message, tuple(stack), 1, self.evidence_in_words, rule=self.name
        )

    def warning(
        self, problem: str, stack: Sequence[tuple[str, int]] = (), cure: str | None = None
    ) -> Finding:
        """For a breach that stops nothing, and that is the same on every chip and version."""
        return replace(self.finding(problem, stack, cure), severity=WARNING)

    def fatal(
        self, problem: str, stack: Sequence[tuple[str, int]] = (), cure: str | None = None
    ) -> KernelError:
        return KernelError([self.finding(problem, stack, cure)])

    def _doubt(self, target: Target | str, nki_version: str) -> str:
        """Why a fault that would stop the kernel is only a warning."""
        for item in self.evidence:
            if item.kind == WORKS and item.scope.covers(target, nki_version):
                return f"Sources differ: it works in {item.source}"
        if last := self._last_reported(target, nki_version):
            return f"This was reported for NKI {last}, and nothing says that it was mended"
        if self.runs or self._established:
            return ""
        return "Sources differ: this rests on one report, and AWS does not document it"

    @cached_property
    def evidence_in_words(self) -> str:
        return ". ".join(map(str, self.evidence))


@lru_cache(maxsize=4096)
def _kinds(rule: Rule, target: Target | str, nki_version: str) -> set[str]:
    return {item.kind for item in rule.evidence if item.scope.covers(target, nki_version)}


def read_rules(text: str) -> dict[str, Rule]:
    tables = tomllib.loads(text)
    sources = tables.pop("sources", {})

    def evidence(item: Mapping[str, str]) -> Evidence:
        (kind,) = {INHERENT, *_LEAD_IN} & item.keys()
        scope = Scope(item.get("chips", ""), item.get("nki", ""))
        return Evidence(kind, item[kind], scope, item.get("address", "").format_map(sources))

    return {
        name: Rule(name, **table | {"evidence": list(map(evidence, table["evidence"]))})
        for name, table in tables.items()
    }


RULES = read_rules(Path(__file__).with_name("rules.toml").read_text("utf-8"))


def why_unknown(name: str) -> str:
    """Empty if `name` is a rule's name or a code, and otherwise what to tell its author."""
    known = {*RULES, *(rule.code for rule in RULES.values())}
    if name in known or COMPILER_CODE.fullmatch(name):
        return ""
    nearest = difflib.get_close_matches(name, known, n=1)
    hint = f", and the nearest is {nearest[0]}" if nearest else ""
    return f"no rule or code has that name{hint}"


@lru_cache(maxsize=256)  # a line in a loop breaks its rule on every turn
def _breach(
    rule: Rule, target: Target | str, nki_version: str, problem: str, stack: Stack, cure: str | None
) -> tuple[Finding, ...]:
    severity = rule.severity(target, nki_version)
    problem = ". ".join(filter(None, (problem, rule._doubt(target, nki_version))))
    return (replace(rule.finding(problem, stack, cure), severity=severity),) if severity else ()
