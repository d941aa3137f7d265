"""The rules of the SDK's runners, and how what a failed worker left behind becomes findings."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from workbench.core.findings import Finding, Line
from workbench.core.platform.environment import TIMEOUT_VARIABLE, find_devices
from workbench.core.platform.installed_sdk import Sdk
from workbench.core.rules import COMPILER_CODE, RULES, Rule
from workbench.runners.sdk.process import Supervisor

_SEEN = "AWS's SDK said so"

COMPILER_ERROR = Rule(
    "compiler-error",
    "sdk-error",
    "The compiler stops with a code that no rule has, or that several share",
    "Look the code up under 'Neuron Compiler Error Codes' in AWS's documentation",
    inherent=_SEEN,
)
SDK_ERROR = Rule(
    "sdk-exception",
    "sdk-error",
    "AWS's SDK raises an exception",
    "AWS's SDK raised this; compare with runner='emulator'",
    inherent=_SEEN,
)
SDK_CRASH = Rule(
    "sdk-crash",
    "sdk-crash",
    "The SDK's process ends without a result",
    "If memory ran out, try a smaller kernel; otherwise this is a fault in the SDK",
    inherent="The process has ended",
)
TIMEOUT = Rule(
    "timeout",
    "timeout",
    "The SDK takes too long, and is stopped",
    f"Raise {TIMEOUT_VARIABLE} if it needs more",
    inherent="The limit is the workbench's",
)
NO_DEVICE = Rule(
    "no-device",
    "no-device",
    "The machine has no Neuron device, or no driver that suits the runtime",
    "Install or upgrade aws-neuronx-dkms, on a Trainium instance",
    inherent=_SEEN,
)
NO_RUNTIME = Rule(
    "no-runtime",
    "no-runtime",
    "The kernel compiles, but `nrtpy` or libnrt is missing",
    inherent=_SEEN,
)
DEVICE_BUSY = Rule(
    "device-busy",
    "device-busy",
    "The NeuronCores are not available",
    "Another process holds the NeuronCores, and `neuron-ls` lists it. End it, or choose a "
    "free core with NEURON_RT_VISIBLE_CORES",
    inherent=_SEEN,
)
MISSING_TOOL = Rule(
    "missing-tool",
    "missing-tool",
    "The compiler, the profiler or a library that they need is not installed",
    "`workbench doctor` checks the installation",
    inherent="A program did not start",
)
PROFILER_FAILED = Rule(
    "profiler-failed",
    "profiler-failed",
    "The kernel runs, but measuring it fails in whole or in part",
    inherent=_SEEN,
    runs=True,
)
DEVICE_DIFFERS = Rule(
    "device-differs",
    "device-differs",
    "The output of AWS's simulator or of the device differs from the emulator's",
    "Check both against a reference; wb.probe() tests the emulator",
    inherent="Both ran the same call",
    runs=True,
)
FALLBACK = Rule(
    "fallback",
    "fallback",
    'Under `runner="auto"`, a built-in operation fails or is wrong on the SDK, so the output is '
    "its NumPy reference's",
    "Set WORKBENCH_REQUIRE_NKI=1 to get the error instead",
    inherent="The kernel did not give the output",
    runs=True,
)
INDEX_OUTSIDE = Rule(
    "index-outside-on-device",
    "out-of-bounds",
    "The runtime stops with NRT_EXEC_OOB",
    "An indirect DMA had an index outside its tensor; runner='emulator' names the line",
    inherent=_SEEN,
)
FAILED_VERIFICATION = Rule(
    "failed-verification",
    "wont-compile",
    "The compiler says that an instruction failed verification",
    "An instruction has a form that the hardware lacks, such as a first partition other than "
    "0, 32, 64 or 96",
    inherent=_SEEN,
)

# The emulator cannot foresee these. Its own rules explain the compiler's other codes.
ONLY_THE_COMPILER_FINDS = (
    Rule(
        "too-many-instructions",
        "NCC_EBVF030",
        "The kernel unrolls into too many instructions",
        "Use larger tiles or nl.fori_loop",
    ),
    Rule(
        "cached-artifact-gone",
        "NCC_EVRF059",
        "A kernel's cached file has gone",
        "Clear the NKI cache and run again",
    ),
    Rule(
        "nki-older-than-compiler",
        "NCC_EVRF065",
        "This nki is too old for this neuronx-cc",
        "Install both from one SDK release",
    ),
    Rule(
        "read-before-write-in-compiler",
        "NCC_IBIR182",
        "The compiler finds that something is read before it is written",
        "Stage collectives in named buffers",
        inherent=_SEEN,
    ),
    Rule(
        "used-compiler-folder",
        "NCC_IDRV077",
        "The compiler's folder is not empty",
        "See whether the kernel launches another",
        inherent=_SEEN,
    ),
    Rule(
        "kernel-assertion",
        "NCC_INKI016",
        "A kernel of the NKI Library refuses its arguments",
        "Pass arguments that meet the condition in the message",
        inherent=_SEEN,
    ),
    Rule(
        "unequal-barriers",
        "NCC_IXLV002",
        "The two cores differ in their shared buffers or barriers",
        "At LNC 2 both cores must make the same shared buffers and barriers, in one order",
        inherent=_SEEN,
    ),
)

# Faults of the machine, which say nothing about the kernel.
SET_UP_FAULTS = [
    r.code for r in (DEVICE_BUSY, MISSING_TOOL, NO_DEVICE, NO_RUNTIME, SDK_CRASH, TIMEOUT)
]

# What the SDK prints without a code, the rule that it means, and a closer cure than the rule's.
_SIGNS = (
    (r"Neuron ?Core\(s\) not available", DEVICE_BUSY, None),
    (r"NRT_EXEC_OOB", INDEX_OUTSIDE, None),
    (r"Unable to determine Neuron Driver version|requires Neuron Driver version", NO_DEVICE, None),
    (
        r"neuronx-cc.*(not found|No such file)|No such file.*neuronx-cc|can't open file .*/None'",
        MISSING_TOOL,
        "Install neuronx-cc beside nki; `workbench doctor` gives the command",
    ),
    (r"libarchive\.so", MISSING_TOOL, "The compiler needs the system's package libarchive13"),
    (r"failed verification", FAILED_VERIFICATION, None),
)

_MERE_NOTICE = re.compile(r"\b(WARN|WARNING|INFO|DEBUG)\b")
_SHIPPED_LINE = re.compile(r"(shipped_\w+)\.py(?:\", line |\"?:)(\d+)")
_LONGEST_QUOTE = 400


class Failure:
    """One failed run. Each finding gives the cause, what to do and the path of the full log."""

    def __init__(
        self, supervisor: Supervisor, files: Mapping[str, str], place: tuple[str, int]
    ) -> None:
        self._supervisor = supervisor
        self._log = supervisor.log
        self._files = files
        self._place = place

    def finding(
        self, rule: Rule, cause: str, cure: str | None = None, at: Line | None = None
    ) -> Finding:
        cause = cause.partition(" - Please open")[0].strip().rstrip(".")
        quote = cause if len(cause) <= _LONGEST_QUOTE else cause[:_LONGEST_QUOTE] + " [...]"
        cure = f"{cure or rule.cure}. Full log: {self._log}"
        return rule.finding(quote, [at or self._place], cure)

    def of_error(self, error: str, sdk: Sdk) -> list[Finding]:
        """The worker caught an exception from the SDK."""
        if known := self.recognised(error):
            return known
        place = self._place_in(self._log.read_text(errors="replace"))
        no_runtime = "nki.runtime is not available" in error
        if (no_runtime or re.search(r"\bNRT", error.upper())) and not find_devices().chips:
            cure = "This machine shows no Neuron device: use runner='simulator' or 'emulator'"
            return [self.finding(NO_DEVICE, error, cure, place)]
        if no_runtime:
            return [self.finding(NO_RUNTIME, error, f"To mend it, {sdk.nrtpy_cure}")]
        return [self.finding(SDK_ERROR, error, at=place)]

    def of_program(self, error: OSError) -> Finding:
        """A program did not start, or did not end in time."""
        if isinstance(error, TimeoutError):
            seconds, stage = self._supervisor.seconds, self._supervisor.stage
            return self.finding(TIMEOUT, f"the run was ended after {seconds:g} s, while {stage}")
        return self.finding(MISSING_TOOL, f"a program or a file failed ({error})")

    def of_crash(self, status: int) -> list[Finding]:
        """The worker ended without a result."""
        stage = self._supervisor.stage
        how = f"exit status {status}" if status >= 0 else f"'{signal.strsignal(-status)}'"
        crash = self.finding(SDK_CRASH, f"the SDK's process ended with {how} while {stage}")
        return [*self.recognised(), crash]

    def recognised(self, error: str = "") -> list[Finding]:
        """The compiler's codes and the runtime's known messages, each at its first mention."""
        text = self._log.read_text(errors="replace")
        lines = error.splitlines()
        lines += [line for line in text.splitlines() if not _MERE_NOTICE.search(line)]
        found: dict[str, Finding] = {}
        for line in lines:
            faults = [(code, *_rule_of(code)) for code in COMPILER_CODE.findall(line)]
            faults += [(r.code, r, cure) for sign, r, cure in _SIGNS if re.search(sign, line)]
            for code, rule, cure in faults:
                if code not in found:
                    place = self._place_in(line) or self._place_in(text)
                    found[code] = replace(self.finding(rule, line, cure, place), code=code)
        return list(found.values())

    def _place_in(self, text: str) -> Line | None:
        """The user's line that is mentioned last: in a traceback, the innermost."""
        places = [(m, int(line)) for m, line in _SHIPPED_LINE.findall(text) if m in self._files]
        return (self._files[places[-1][0]], places[-1][1]) if places else None


@cache  # a log may repeat a code on every line
def _rule_of(code: str) -> tuple[Rule, str | None]:
    """The rule behind one of the compiler's codes, and the cure of each cause that is known."""
    rules = [rule for _, rule in sorted(RULES.items()) if code in rule.compiler_codes]
    causes = ". ".join(f"A known cause: {rule.fault}. {rule.cure}" for rule in rules)
    return rules[0] if len(rules) == 1 else COMPILER_ERROR, causes or None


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
