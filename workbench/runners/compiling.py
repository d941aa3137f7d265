"""`compile`: AWS's compiler's verdict on a kernel, without a device."""

import contextlib
import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.core import text
from workbench.core.findings import ERROR, Finding, FindingList, Findings, KernelError
from workbench.core.platform.capabilities import LEGACY
from workbench.core.platform.environment import MAX_BYTES_VARIABLE, max_bytes
from workbench.core.platform.installed_sdk import COMPILER, require_sdk
from workbench.core.process.user_code import kernel_name
from workbench.core.showable import Card, Facts, Showable
from workbench.core.values.arrays import PerRank, Spec
from workbench.core.values.dtypes import as_dtype
from workbench.core.values.nested import leaves, map_leaves
from workbench.runners import dispatch
from workbench.runners.emulate import Settings
from workbench.runners.rebind import kernel_options
from workbench.runners.sdk.job import SdkJob
from workbench.runners.sdk.process import SET_UP_FAULTS, explained_by

_ESTIMATE = re.compile(r"Time-aware simulation time:\s*(\d+)")
_OPCODE_ROW = re.compile(r"^[^\w\n]*([A-Z][A-Z\d_()x]+)[^\w\n]+(\d[\d,]*)[^\w\n]*$", re.MULTILINE)


@dataclass(frozen=True, repr=False)
class CompileReport(Showable):
    """`estimate_ns` is the compiler's own model, and no measurement. None if it gave none."""

    kernel: str
    target: str
    lnc: int
    ok: bool
    findings: list[Finding]
    estimate_ns: float | None
    opcodes: dict[str, int]  # the commonest first

    def _card(self) -> Card:
        estimate = None if self.estimate_ns is None else text.duration(self.estimate_ns)
        opcodes = ", ".join(f"{count:,} {name}" for name, count in self.opcodes.items())
        outcome = "compiles" if self.ok else "does not compile"
        return Card(
            self.kernel,
            Facts({"compiler's estimate": estimate, "opcodes": opcodes or None}),
            FindingList(self.findings),
            note=f"{outcome} for {self.target}, LNC {self.lnc}",
            tone="good" if self.ok else "error",
        )


def compile(
    kernel: Any,
    /,
    *args: Any,
    target: str | None = None,
    lnc: int | None = None,
    **kernel_kwargs: Any,
) -> CompileReport:
    """Compile a kernel or a built-in operation with AWS's SDK, which needs no device.

    An argument may be a `Spec`. A kernel that the compiler refuses gives a report, but a fault
    of the set-up raises.
    """
    dispatch.report_clashes(kernel, args, target=target, lnc=lnc)
    settings = dispatch.settings_for(kernel, "emulator", target, lnc)
    if settings.nki_version == LEGACY:
        raise ValueError(
            "`neuronxcc.nki` has no public way to compile without a device: use "
            "runner='hardware', or port the kernel with `workbench port`"
        )
    sdk = require_sdk("compile")
    settings = replace(settings, nki_version=sdk.nki_version)
    if sdk.find_tool(COMPILER) is None:
        raise ValueError(sdk.device_problem())
    function, given, named = _kernel_call(kernel, args, kernel_kwargs, settings)
    arguments = _with_zeros((tuple(given), dict(named)))
    options = kernel_options(kernel)
    job = SdkJob(function, sdk, replace(settings, runner="compiler", kernel_options=options))
    with contextlib.closing(job):
        faults = []
        try:
            job.pack(*arguments)
            job.run()
        except KernelError as error:
            if any(finding.code in SET_UP_FAULTS for finding in error.findings):
                raise
            emulated = _emulators_errors(function, given, named, settings)
            faults = explained_by(error.findings, emulated)
        name = kernel_name(kernel if dispatch.is_operation(kernel) else function)
        about = name, settings.target.name, settings.lnc
        return CompileReport(*about, not faults, Findings(faults), _estimate_ns(job), _opcodes(job))


def _kernel_call(kernel: Any, args: Any, kwargs: Any, settings: Settings) -> tuple[Any, Any, Any]:
    """For a built-in operation, the launch that it plans for these shapes."""
    if not dispatch.is_operation(kernel):
        return dispatch.plain_call(kernel, args, kwargs)
    calls: list[Any] = []
    planning = replace(settings, computes=False, on_launch=lambda *call: calls.append(call))
    dispatch.launch(kernel, args, kwargs, planning)
    if not calls:
        raise ValueError("this call launches no kernel, so there is nothing to compile")
    return calls[0]


def _with_zeros(arguments: Any) -> Any:
    if any(isinstance(value, PerRank) for value in (*arguments[0], *arguments[1].values())):
        raise ValueError("compile takes no PerRank argument: pass one rank's")
    specs = (value for _, value in leaves(arguments) if isinstance(value, Spec))
    nbytes = sum(math.prod(spec.shape) * as_dtype(spec.dtype).itemsize for spec in specs)
    if nbytes > max_bytes():
        raise ValueError(
            f"the compiler needs real arrays, and these would take {text.size(nbytes)}: "
            f"raise {MAX_BYTES_VARIABLE}"
        )
    return map_leaves(
        lambda x, _: np.zeros(x.shape, as_dtype(x.dtype).storage) if isinstance(x, Spec) else x,
        arguments,
    )


def _emulators_errors(kernel: Any, args: Any, kwargs: Any, settings: Settings) -> list[Finding]:
    try:
        timeline = dispatch.launch(kernel, args, kwargs, replace(settings, computes=False)).timeline
        findings = timeline.findings if timeline else []
    except KernelError as error:
        findings = error.findings
    except Exception:  # the kernel's own, which the SDK has met and reported too
        findings = []
    return [finding for finding in findings if finding.severity == ERROR]


def _estimate_ns(job: SdkJob) -> float | None:
    """The log has one for each core."""
    logs = (log.read_text(errors="replace") for log in job.compiler_logs)
    return max((float(ns) for log in logs for ns in _ESTIMATE.findall(log)), default=None)


def _opcodes(job: SdkJob) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for table in sorted(job.folder.rglob("sg*/instruction_stats.txt")):
        for name, count in _OPCODE_ROW.findall(table.read_text("utf-8", errors="replace")):
            counts[name] += int(count.replace(",", ""))
    return dict(counts.most_common())
