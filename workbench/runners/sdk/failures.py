"""Turns what a failed worker left behind into findings."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace

from workbench.core.findings import ERROR, Finding
from workbench.core.platform.environment import TIMEOUT_VARIABLE, find_devices
from workbench.core.platform.installed_sdk import Sdk
from workbench.runners.sdk.process import Supervisor

# Faults of the machine, which say nothing about the kernel.
SET_UP_FAULTS = ("device-busy", "missing-tool", "no-device", "no-runtime", "sdk-crash", "timeout")

_TOO_LONG = "The kernel unrolls into too many instructions: use larger tiles or nl.fori_loop"
_HBM_FULL = "The tensors do not fit in HBM: make them smaller, or split the launch"
_LNC_DIFFERS = "The kernel and the compiler disagree on the LNC degree: see `workbench lnc`"
_CORES_DIFFER = "At LNC 2 both cores must make the same shared buffers and barriers, in one order"
_HINTS = {
    "NCC_EARG001": "trn1 and inf2 have only LNC 1: pass lnc=1",
    "NCC_EVRF066": _LNC_DIFFERS,
    "NCC_EVRF059": "A cached artifact has gone: clear the NKI cache and run again",
    "NCC_EVRF065": "This nki is too old for this neuronx-cc: install both from one SDK release",
    "NCC_IBIR605": "On trn1, give nisa.activation a (P, 1) tile as the bias of a log",
    "NCC_IBIR229": "The tiles do not fit in SBUF: use smaller ones, or fewer at once",
    "NCC_IBIR182": "Something is read before it is written: stage collectives in named buffers",
    "NCC_IBIR440": "Give each buffer of a collective a name=",
    "NCC_IBCG901": "An immediate may be above 2^31 - 1: pass it in a tensor, or as two halves",
    "NCC_IGCA090": "An output is never stored to",
    "NCC_IDRV077": "The compiler's folder was not empty: the kernel may launch another",
    "NCC_INKI003": "The kernel must return its outputs",
    "NCC_INKI016": "A kernel of the NKI Library refused its arguments",
    "NCC_IXLV002": _CORES_DIFFER,
    "NCC_ILLC059": _CORES_DIFFER,
    **dict.fromkeys(("NCC_EBVF030", "NCC_EVRF007", "NCC_EXTP004"), _TOO_LONG),
    **dict.fromkeys(("NCC_EOOM001", "NCC_EOOM002", "NCC_EVRF009", "NCC_EXSP001"), _HBM_FULL),
}
_OTHER_CODE = "Look the code up under 'Neuron Compiler Error Codes' in AWS's documentation"

# What the SDK prints without a code, the finding that it means, and what to do.
_UNCODED_FAULTS = (
    (
        r"Neuron ?Core\(s\) not available",
        "device-busy",
        "Another process holds the NeuronCores, and `neuron-ls` lists it. End it, or choose a "
        "free core with NEURON_RT_VISIBLE_CORES",
    ),
    (
        r"NRT_EXEC_OOB",
        "out-of-bounds",
        "An indirect DMA had an index outside its tensor; runner='emulator' names the line",
    ),
    (
        r"Unable to determine Neuron Driver version|requires Neuron Driver version",
        "no-device",
        "Install or upgrade aws-neuronx-dkms, on a Trainium instance",
    ),
    (
        r"neuronx-cc.*(not found|No such file)|No such file.*neuronx-cc|can't open file .*/None'",
        "missing-tool",
        "Install neuronx-cc beside nki; `workbench doctor` gives the command",
    ),
    (r"libarchive\.so", "missing-tool", "The compiler needs the system's package libarchive13"),
    (
        r"failed verification",
        "wont-compile",
        "An instruction has a form that the hardware lacks, such as a first partition other than "
        "0, 32, 64 or 96",
    ),
)

_COMPILER_CODE = re.compile(r"\bNCC_[A-Z]{3,4}\d{3}\b")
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

    def finding(self, code: str, cause: str, hint: str, *place: str | int) -> Finding:
        cause = cause.partition(" - Please open")[0].strip().rstrip(".")
        quote = cause if len(cause) <= _LONGEST_QUOTE else cause[:_LONGEST_QUOTE] + " [...]"
        message = f"{quote}. {hint}. Full log: {self._log}"
        return Finding(code, ERROR, message, (place or self._place,))  # type: ignore[arg-type]

    def of_error(self, error: str, sdk: Sdk) -> list[Finding]:
        """The worker caught an exception from the SDK."""
        if known := self.recognised(error):
            return known
        place = self._place_in(self._log.read_text(errors="replace"))
        no_runtime = "nki.runtime is not available" in error
        if (no_runtime or re.search(r"\bNRT", error.upper())) and not find_devices().chips:
            hint = "This machine shows no Neuron device: use runner='simulator' or 'emulator'"
            return [self.finding("no-device", error, hint, *place)]
        if no_runtime:
            return [self.finding("no-runtime", error, f"To mend it, {sdk.nrtpy_cure}")]
        hint = "AWS's SDK raised this; compare with runner='emulator'"
        return [self.finding("sdk-error", error, hint, *place)]

    def of_program(self, error: OSError) -> Finding:
        """A program did not start, or did not end in time."""
        if isinstance(error, TimeoutError):
            seconds, stage = self._supervisor.seconds, self._supervisor.stage
            cause = f"the run was ended after {seconds:g} s, while {stage}"
            return self.finding("timeout", cause, f"Raise {TIMEOUT_VARIABLE} if it needs more")
        hint = "`workbench doctor` checks the installation"
        return self.finding("missing-tool", f"a program or a file failed ({error})", hint)

    def of_crash(self, status: int) -> list[Finding]:
        """The worker ended without a result."""
        stage = self._supervisor.stage
        how = f"exit status {status}" if status >= 0 else f"'{signal.strsignal(-status)}'"
        hint = "If memory ran out, try a smaller kernel; otherwise this is a fault in the SDK"
        crash = self.finding("sdk-crash", f"the SDK's process ended with {how} while {stage}", hint)
        return [*self.recognised(), crash]

    def recognised(self, error: str = "") -> list[Finding]:
        """The compiler's codes and the runtime's known messages, each at its first mention."""
        text = self._log.read_text(errors="replace")
        lines = error.splitlines()
        lines += [line for line in text.splitlines() if not _MERE_NOTICE.search(line)]
        found: dict[str, Finding] = {}
        for line in lines:
            faults = [(c, _HINTS.get(c, _OTHER_CODE)) for c in _COMPILER_CODE.findall(line)]
            faults += [(c, hint) for sign, c, hint in _UNCODED_FAULTS if re.search(sign, line)]
            for code, hint in faults:
                if code not in found:
                    place = self._place_in(line) or self._place_in(text)
                    found[code] = self.finding(code, line, hint, *place)
        return list(found.values())

    def _place_in(self, text: str) -> tuple[str, int] | tuple[()]:
        """The user's line that is mentioned last: in a traceback, the innermost."""
        places = [(m, int(line)) for m, line in _SHIPPED_LINE.findall(text) if m in self._files]
        return (self._files[places[-1][0]], places[-1][1]) if places else ()


def explained_by(faults: Sequence[Finding], emulated: Sequence[Finding]) -> list[Finding]:
    """The SDK's faults, then the emulator's findings. The compiler seldom names a line, so a
    fault that the emulator knows by the same code takes the emulator's."""

    def located(fault: Finding) -> Finding:
        twins = [f for f in emulated if fault.code == f.code or fault.code in f.message]
        places = [(twin.file, twin.line) for twin in twins]
        if not (twins and fault.code.startswith("NCC_")) or (fault.file, fault.line) in places:
            return fault
        return replace(fault, stack=twins[0].stack)

    return [*map(located, faults), *emulated]
