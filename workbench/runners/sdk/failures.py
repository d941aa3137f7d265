"""The rules of the SDK's runners, and how what a failed worker left behind becomes findings."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from workbench.core.findings import Finding, Line
from workbench.core.platform.environment import TIMEOUT_VARIABLE, find_devices
from workbench.core.platform.installed_sdk import Sdk
from workbench.core.rules import COMPILER_CODE, RULES, Rule
from workbench.runners.sdk.process import Supervisor

# Faults of the machine, which say nothing about the kernel, by their codes.
SET_UP_FAULTS = {
    "device-busy": "Another process holds the NeuronCores, and `neuron-ls` lists it. End it, or "
    "choose a free core with NEURON_RT_VISIBLE_CORES",
    "missing-tool": "`workbench doctor` checks the installation. The compiler must be beside nki, "
    "and needs the system's package libarchive13",
    "no-device": "Install or upgrade aws-neuronx-dkms, on a Trainium instance",
    "no-runtime": "`workbench doctor` says how to install it",
    "sdk-crash": "If memory ran out, try a smaller kernel; otherwise this is a fault in the SDK",
    "timeout": f"Raise {TIMEOUT_VARIABLE} if it needs more",
}
# The emulator cannot foresee these. Its own rules explain the compiler's other codes.
_CURES = SET_UP_FAULTS | {
    "out-of-bounds": "An indirect DMA had an index outside its tensor",
    "wont-compile": "The hardware lacks this form, such as a first partition of 16",
    "NCC_EBVF030 NCC_EVRF007 NCC_EXTP004": "Too many instructions: use larger tiles or fori_loop",
    "NCC_EVRF059 NCC_EMNK001": "A kernel's cached file has gone: clear the NKI cache",
    "NCC_EVRF065": "This nki is too old for this neuronx-cc: install both from one SDK release",
    "NCC_IBIR182": "Something is read before it is written: stage collectives in named buffers",
    "NCC_IDRV077": "The compiler's folder is not empty: see whether the kernel launches another",
    "NCC_INKI016": "A kernel of the NKI Library refuses arguments that fail this condition",
    "NCC_IXLV002": "At LNC 2 both cores must make the same shared buffers and barriers, in order",
}
_LOOK_UP = "Look the code up under 'Neuron Compiler Error Codes' in AWS's documentation"

# What the SDK prints without a compiler's code, by the code that it gets.
_SIGNS = {
    "device-busy": r"Neuron ?Core\(s\) not available",
    "no-device": r"Unable to determine Neuron Driver version|requires Neuron Driver version",
    "missing-tool": r"neuronx-cc.*(not found|No such file)|No such file.*neuronx-cc"
    r"|can't open file .*/None'|libarchive\.so",
    "out-of-bounds": "NRT_EXEC_OOB",
    "wont-compile": "failed verification",
}

_MERE_NOTICE = re.compile(r"\b(WARN|WARNING|INFO|DEBUG)\b")
_SHIPPED_LINE = re.compile(r"(shipped_\w+)\.py(?:\", line |\"?:)(\d+)")
_LONGEST_QUOTE = 400


@dataclass
class Failure:
    """One failed run. Each finding gives the cause, what to do and the path of the full log."""

    supervisor: Supervisor
    files: Mapping[str, str]
    place: Line

    def finding(self, code: str, cause: str, cure: str = "", at: Line | None = None) -> Finding:
        cause = cause.partition(" - Please open")[0].strip().rstrip(".")
        quote = cause if len(cause) <= _LONGEST_QUOTE else cause[:_LONGEST_QUOTE] + " [...]"
        rule, usual_cure = _rule_of(code)
        cure = f"{cure or usual_cure}. Full log: {self.supervisor.lasting_log}"
        return replace(rule.finding(quote, [at or self.place], cure), code=code)

    def of_error(self, error: str, sdk: Sdk) -> list[Finding]:
        """The worker caught an exception from the SDK."""
        if known := self.recognised(error):
            return known
        place = self._place_in(self.supervisor.log.read_text(errors="replace"))
        no_runtime = "nki.runtime is not available" in error
        if (no_runtime or re.search(r"\bNRT", error.upper())) and not find_devices().chips:
            cure = "This machine shows no Neuron device: use runner='simulator' or 'emulator'"
            return [self.finding("no-device", error, cure, place)]
        if no_runtime:
            return [self.finding("no-runtime", error, f"To mend it, {sdk.nrtpy_cure}")]
        return [self.finding("sdk-error", error, RULES["sdk-error"].cure, place)]

    def of_program(self, error: OSError) -> Finding:
        """A program did not start, or did not end in time."""
        if isinstance(error, TimeoutError):
            seconds, stage = self.supervisor.seconds, self.supervisor.stage
            return self.finding("timeout", f"the run was ended after {seconds:g} s, while {stage}")
        return self.finding("missing-tool", f"a program or a file failed ({error})")

    def of_crash(self, status: int) -> list[Finding]:
        """The worker ended without a result."""
        how = f"exit status {status}" if status >= 0 else f"'{signal.strsignal(-status)}'"
        cause = f"the SDK's process ended with {how} while {self.supervisor.stage}"
        return [*self.recognised(), self.finding("sdk-crash", cause)]

    def recognised(self, error: str = "") -> list[Finding]:
        """The compiler's codes and the runtime's known messages, each at its first mention."""
        text = self.supervisor.log.read_text(errors="replace")
        lines = error.splitlines()
        lines += [line for line in text.splitlines() if not _MERE_NOTICE.search(line)]
        found: dict[str, Finding] = {}
        for line in lines:
            signs = [code for code, sign in _SIGNS.items() if re.search(sign, line)]
            for code in COMPILER_CODE.findall(line) + signs:
                if code not in found:
                    place = self._place_in(line) or self._place_in(text)
                    found[code] = self.finding(code, line, at=place)
        return list(found.values())

    def _place_in(self, text: str) -> Line | None:
        """The user's line that is mentioned last: in a traceback, the innermost."""
        places = [(m, int(line)) for m, line in _SHIPPED_LINE.findall(text) if m in self.files]
        return (self.files[places[-1][0]], places[-1][1]) if places else None


def _rule_of(code: str) -> tuple[Rule, str]:
    """The rule behind a code, and the cure of each cause that is known."""
    rules = [rule for _, rule in sorted(RULES.items()) if code in rule.compiler_codes]
    causes = ". ".join(f"A known cause: {rule.fault}. {rule.cure}" for rule in rules)
    own = next((cure for codes, cure in _CURES.items() if code in codes.split()), _LOOK_UP)
    return rules[0] if len(rules) == 1 else RULES["sdk-error"], causes or own


def explained_by(faults: Sequence[Finding], emulated: Sequence[Finding]) -> list[Finding]:
    """The SDK's faults, then the emulator's findings. The compiler seldom names a line, so a
    fault that the emulator knows by the same code takes the emulator's."""

    def located(fault: Finding) -> Finding:
        twins = [
            f for f in emulated if f.is_in((fault.rule, fault.code)) or fault.code in f.message
        ]
        places = [(twin.file, twin.line) for twin in twins]
        if not (twins and fault.code.startswith("NCC_")) or (fault.file, fault.line) in places:
            return fault
        return replace(fault, stack=twins[0].stack)

    return [*map(located, faults), *emulated]
