"""Rules as data: each has its evidence, from which its severity and its reach follow.

Rules are module-level constants, alone or in a dict or tuple, beside the code that applies them.
tools/rule_docs.py finds them there for the manual.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, lru_cache
from typing import Protocol

from workbench.core.findings import ERROR, WARNING, Finding, KernelError, Stack
from workbench.core.platform.capabilities import CHIPS, Scope
from workbench.core.platform.nki_versions import ALL_VERSIONS
from workbench.core.platform.targets import Target

DOCUMENTED, REPORTED, INHERENT, WORKS = "documented", "reported", "inherent", "works"
EVERYWHERE = "everywhere"
_LEAD_IN = {DOCUMENTED: "Documented in", REPORTED: "Reported in", WORKS: "Works in"}


@dataclass(frozen=True)
class Evidence:
    kind: str
    source: str
    scope: Scope

    def __str__(self) -> str:
        statement = f"{_LEAD_IN[self.kind]} {self.source}" if self.kind != INHERENT else self.source
        return f"{statement} ({self.scope})" if str(self.scope) else statement


def documented(source: str, chips: str = "", nki: str = "") -> Evidence:
    """AWS states the rule: in a guide, a reference, release notes or its kernel library."""
    return Evidence(DOCUMENTED, source, Scope(chips, nki))


def reported(source: str, chips: str = "", nki: str = "") -> Evidence:
    """Someone met the fault on a compiler or a device. Give one party's reports one `source`."""
    return Evidence(REPORTED, source, Scope(chips, nki))


def works(source: str, chips: str = "", nki: str = "") -> Evidence:
    """A counter-example: AWS's own library, or a kernel tested on a device, breaks the rule."""
    return Evidence(WORKS, source, Scope(chips, nki))


def inherent(reason: str) -> Evidence:
    """The fault is in the kernel's own logic, or the limit is the emulator's, on any compiler."""
    return Evidence(INHERENT, reason, Scope())


class Setting(Protocol):
    """What a kernel is checked for. A `Trace` is one."""

    @property
    def target(self) -> Target | str: ...
    @property
    def nki_version(self) -> str: ...


@dataclass(frozen=True, eq=False)
class Rule:
    code: str  # of its findings
    fault: str  # what breaks it, as a sentence for the manual, without the full stop
    cure: str  # likewise; a form that is known to work wherever the rule holds
    evidence: Sequence[Evidence]
    _: KW_ONLY
    runs: bool = False  # the kernel compiles and runs all the same, so this is never an error

    def severity(self, target: Target | str, nki_version: str) -> str | None:
        """None where no evidence covers this chip and version: there the rule does not hold."""
        kinds = {item.kind for item in self.evidence if item.scope.covers(target, nki_version)}
        if not kinds - {WORKS}:
            return None
        return WARNING if self.runs or WORKS in kinds or not self._established else ERROR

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
        message = self._message(problem, "", cure)
        return Finding(self.code, ERROR, message, tuple(stack), 1, self.evidence_in_words)

    def fatal(
        self, problem: str, stack: Sequence[tuple[str, int]] = (), cure: str | None = None
    ) -> KernelError:
        return KernelError([self.finding(problem, stack, cure)])

    def _message(self, problem: str, doubt: str, cure: str | None) -> str:
        return ". ".join(filter(None, (problem, doubt, self.cure if cure is None else cure)))

    def _doubt(self, target: Target | str, nki_version: str) -> str:
        """Why a fault that would stop the kernel is only a warning."""
        for item in self.evidence:
            if item.kind == WORKS and item.scope.covers(target, nki_version):
                return f"Sources differ: it works in {item.source}"
        if self.runs or self._established:
            return ""
        return "Sources differ: this rests on one report, and AWS does not document it"

    @cached_property
    def evidence_in_words(self) -> str:
        return ". ".join(map(str, self.evidence))


@lru_cache(maxsize=256)  # a line in a loop breaks its rule on every turn
def _breach(
    rule: Rule, target: Target | str, nki_version: str, problem: str, stack: Stack, cure: str | None
) -> tuple[Finding, ...]:
    severity = rule.severity(target, nki_version)
    if severity is None:
        return ()
    message = rule._message(problem, rule._doubt(target, nki_version), cure)
    return (Finding(rule.code, severity, message, stack, 1, rule.evidence_in_words),)
