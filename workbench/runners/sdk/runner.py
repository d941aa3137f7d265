"""The `simulator` and `hardware` runners: check, ship, run, compare."""

import contextlib
import functools
import io
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from workbench.analysis.lnc import check_lnc
from workbench.core.findings import ERROR, WARNING, Finding, KernelError, Stack
from workbench.core.platform.capabilities import LEGACY, is_newer
from workbench.core.platform.environment import find_devices, switch, timeout_seconds, variable
from workbench.core.platform.installed_sdk import Sdk, find_sdk, require_sdk
from workbench.core.platform.ops import OPS
from workbench.core.platform.targets import find_target
from workbench.core.process.frames import users_frames, warn_the_caller
from workbench.core.process.user_code import home_of, kernel_name, package_of, place_of
from workbench.core.rules import RULES
from workbench.core.trace import Instruction, Trace
from workbench.core.values import nested
from workbench.core.values.arrays import as_array, as_torch, is_torch
from workbench.core.values.comparing import first_difference
from workbench.emulator.frontends.nki.compiler import CONFIGS
from workbench.emulator.machine.sdk_values import SdkValue
from workbench.runners.emulate import Settings, emulate, log_launch, steps_digest
from workbench.runners.rebind import for_emulator
from workbench.runners.run import Run
from workbench.runners.sdk.job import MEASURE_VARIABLE, SdkJob, measure
from workbench.runners.sdk.process import explained_by
from workbench.runners.sdk.worker import Reader

# Of a tensor's largest value. The Scalar engine's tables are reported to err by up to about 1e-4.
_LEAST_TOLERANCE = 1e-3
_ROUNDINGS = 4  # steps of the narrowest float, by which a changed last bit may grow

_APPROXIMATED = frozenset({"divide", "power", "rsqrt", "reciprocal"})
_UNDEFINED_VALUES = ("uninitialized-read", "unwritten-output")


def differences(
    run: Run, expected: Mapping[str, Any], actual: Mapping[str, Any]
) -> Iterator[Finding]:
    """A finding for the first difference, among outputs and arguments by the same names."""
    trace = run.trace
    # AWS does not document the bits of the hardware's generators.
    if trace is None or _draws(trace):
        return
    tolerance = _tolerance(trace)
    has_undefined = any(finding.code in _UNDEFINED_VALUES for finding in run.findings)
    wanted, found = _arrays(expected), _arrays(actual)
    for name, want in wanted.items():
        got, atol = found.get(name), 0.0
        is_integer = want.dtype.kind in "biu"
        if (is_integer and has_undefined) or (got is not None and got.dtype.type is np.void):
            continue
        if not is_integer and got is not None and got.shape == want.shape:
            # NaN is also what the emulator gives for memory that nothing wrote.
            with np.errstate(invalid="ignore"):
                want = np.where(np.isnan(want), got.astype(want.dtype), want)
                largest = float(np.abs(want[np.isfinite(want)]).astype(float).max(initial=0))
            atol = max(tolerance * largest, float(np.finfo(np.float32).tiny))
        if difference := first_difference(want, got, 0.0, atol, name):
            beyond = f"by more than {atol:.3g}" if tolerance and atol else "in exact arithmetic"
            message = (
                f"The {run.runner} runner and the emulator differ {beyond}: the former's "
                f"{difference}"
            )
            yield RULES["device-differs"].warning(message, [(trace.file, trace.line)])
            return


def _arrays(values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    found = (pair for name, value in values.items() for pair in nested.arrays_in(value, name))
    return {name: as_array(tensor) for name, tensor in found}


def _tolerance(trace: Trace) -> float:
    """Copies and elementwise arithmetic are reported to give the same bits, and the rest not."""
    rounds_at_random = variable("NEURON_RT_STOCHASTIC_ROUNDING_EN") not in (None, "0")
    if not rounds_at_random and all(map(_is_exact, trace)):
        return 0.0
    names = {
        region.dtype.removesuffix("_x4") for instruction in trace for region in instruction.writes
    }
    narrow = (getattr(ml_dtypes, n, np.float16) for n in names - {"float32"} if "float" in n)
    steps = (_ROUNDINGS * float(ml_dtypes.finfo(dtype).eps) for dtype in narrow)
    return max([_LEAST_TOLERANCE, *(min(step, 0.25) for step in steps)])


def _is_exact(instruction: Instruction) -> bool:
    op = OPS[instruction.op]
    if op.uses_table or op.divides or op.may_discard_dst:  # a function's table, or a reduction
        return False
    if op.flow in ("same", "select"):
        return _APPROXIMATED.isdisjoint(instruction.operators)
    return op.transposes or op.gathers or not (instruction.reads and instruction.writes)


PRECHECK_VARIABLE = "WORKBENCH_PRECHECK"

_EMULATORS_OWN = ("emulator-limit", "not-emulated")
_STOPPED = "The emulator stopped here, so the kernel is not fully checked, nor its output compared"

Arguments = dict[str, Any]  # "args" and "kwargs"


def obstacle(settings: Settings) -> str:
    """Why the SDK cannot run this here. A runner that the user named may try a doubtful set-up."""
    if settings.automatic and settings.runner == "hardware" and not find_devices().chips:
        return "this machine has no Neuron device"
    if mismatch := _mismatch(settings):
        return mismatch
    sdk = find_sdk(settings.nki_version)
    if sdk is None:
        package = "neuronxcc.nki" if settings.nki_version == LEGACY else "nki"
        return f"no usable SDK has `{package}`"
    if settings.runner == "simulator" or not settings.automatic:
        return ""
    return sdk.device_problem(settings.nki_version)


def _mismatch(settings: Settings) -> str:
    """How the call itself asks for something other than what is here."""
    sdk, present = find_sdk(), find_devices().target
    if sdk and settings.nki_version not in (LEGACY, sdk.nki_version):
        return (
            f"nki_version is {settings.nki_version}, but the SDK has NKI {sdk.version}. "
            "Leave it unset"
        )
    other_chip = present and find_target(present).generation != settings.target.generation
    if settings.runner == "hardware" and other_chip:
        return (
            f"the target is {settings.target.name}, but this machine has {present}. "
            "Pass that instead"
        )
    return ""


def warn_of_idle_device(settings: Settings, reason: str) -> None:
    """Whoever rents a chip expects `auto` to use it."""
    if find_devices().chips and not _mismatch(replace(settings, runner="hardware")):
        warn_once(f"this machine has a Neuron device, but runner='auto' emulates, since {reason}")


warn_once = functools.cache(warn_the_caller)


def check_variables() -> None:
    """Refuse a bad value before the checks and the compile have taken their time."""
    timeout_seconds()
    switch(PRECHECK_VARIABLE)
    switch(MEASURE_VARIABLE)


def run_on_sdk(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], settings: Settings
) -> Run:
    sdk = require_sdk(f"the {settings.runner} runner", settings.nki_version)
    check_variables()
    arguments = {"args": tuple(args), "kwargs": dict(kwargs)}
    if is_newer(settings.nki_version):
        warn_once(sdk.newer_notice)
    job = SdkJob(function, sdk, settings)
    with contextlib.ExitStack() as folder:
        folder.callback(job.close)
        job.pack(args, kwargs)  # first, as the kernel's Python may change what it reads
        run, expected = _precheck(job, arguments)
        try:
            result = job.run(_traced(run, sdk))
        except KernelError as error:
            raise KernelError(explained_by(error.findings, run.findings)) from None
        output = _with_dtypes_of(run.output, Reader(job.folder, result["binary"]["output"]).load())
        names = {id(tensor): name for name, tensor in nested.arrays_in(arguments)}
        changed = Reader(job.folder, result["changed"]).load()
        written = [job.bundle.arrays[file] for file in changed]
        labels = (names.get(id(tensor), "a global") for tensor in written)
        nested.write_back(list(map(nested.Written, labels, written, changed.values())))
        if settings.runner == "hardware" and switch(MEASURE_VARIABLE, default=True):
            folder.pop_all()
            del job.bundle  # which holds the user's arrays
            run.measured = functools.partial(measure, job, result, run.findings)
    for difference in differences(run, expected or {}, {"output": output, **arguments}):
        run.findings.append(difference)
        log_launch(None, [difference])
    if any(is_torch(array) for _, array in nested.arrays_in(arguments)):
        output = nested.map_leaves(
            lambda x, _: as_torch(x) if isinstance(x, np.ndarray) else x, output
        )
    nested.refuse_gradients(run.kernel, arguments, [output, written])
    run.output = output
    print(result["printed"], end="")
    return run


def _traced(run: Run, sdk: Sdk) -> str:
    """What the kernel's Python did, whatever it read to do so. Empty if its NEFF is not reused."""
    trace = run.trace
    # A NEFF is tried once before it is kept, which would advance the hardware's generators.
    if not (trace and run.runner == "hardware" and sdk.needs_nrtpy) or _draws(trace):
        return ""
    return steps_digest(trace)


def _draws(trace: Trace) -> bool:
    return any(instruction.traits.draws for instruction in trace)


def _precheck(job: SdkJob, arguments: Arguments) -> tuple[Run, dict[str, Any] | None]:
    """The run so far, and the emulator's output and arguments after it, if it ran to its end."""
    function, settings, unemulated = job.function, job.settings, job.bundle.unemulated
    where = settings.target.name, settings.lnc, settings.nki_version
    run, expected = Run(kernel_name(function), None, settings.runner, *where), None
    if not (settings.precheck and switch(PRECHECK_VARIABLE, default=True)):
        return run, None
    lnc = check_lnc(settings.target, settings.lnc, job.environment, nki_version=where[2])
    if not lnc.ok:
        _refuse(lnc.findings)

    simulated, given = settings.runner == "simulator", settings.kernel_options
    may_know_less = is_newer(settings.nki_version) or unemulated
    options = {name: value for name, value in given.items() if not isinstance(value, SdkValue)}
    settings = replace(settings, kernel_options=options)
    function, copies = for_emulator((function, nested.copy_arrays(arguments)))
    stack: Stack = (place_of(job.function),)
    try:
        # The simulator will print for itself.
        with contextlib.redirect_stdout(io.StringIO()) if simulated else contextlib.nullcontext():
            run = emulate(function, copies["args"], copies["kwargs"], settings)
        run.runner, expected = settings.runner, {"output": run.output, **copies}
        others = () if settings.nki_version == LEGACY else given.keys() - {*CONFIGS, "mode"}
        names = ", ".join(sorted([*unemulated, *(f"nki.jit's {name}" for name in others)]))
        gap = names and f"The emulator lacks {names}, so its checks and times leave that out"
    except KernelError as error:
        run.findings.extend(error.findings)
        stack, gap = error.findings[0].stack, _STOPPED
    except Exception as error:
        if not (may_know_less or _is_missing_name(error)):
            raise
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        stack = users_frames(frame, {}) or stack
        gap = f"{_STOPPED}, after {type(error).__name__}: {error}".rstrip(".")
    # The emulator's own limits are no fault of the kernel, and a newer NKI may allow more.
    run.findings[:] = [
        replace(f, severity=WARNING) if may_know_less or f.code in _EMULATORS_OWN else f
        for f in run.findings
    ]
    # The simulator compiles nothing, so an error costs no time there, and it may judge otherwise.
    if not simulated and any(f.severity == ERROR and not f.accepted for f in run.findings):
        _refuse(sorted(run.findings, key=lambda finding: finding.severity != ERROR))
    if gap:
        run.findings.append(RULES["check-left-out"].warning(gap, stack, cure=""))
        log_launch(None, run.findings[-1:])
    return run, expected


def _is_missing_name(error: Exception) -> bool:
    """A module, a member or a keyword, which the SDK may have even at a version that we know."""
    if isinstance(error, AttributeError):
        return package_of(home_of(error.obj)) in ("nki", "workbench")
    sign = r"\bnki\b" if isinstance(error, ImportError) else r"unknown keyword|Nki\w+\.\w+\(\) got"
    return isinstance(error, ImportError | TypeError) and bool(re.search(sign, str(error)))


def _refuse(findings: Sequence[Finding]) -> None:
    error = KernelError(findings)
    error.add_note(f"Found before compiling. Set {PRECHECK_VARIABLE}=0 to go ahead regardless.")
    raise error


def _with_dtypes_of(emulated: Any, output: Any) -> Any:
    """The runtime may hand back untyped bytes. The emulator's output tells what they are."""
    twins = dict(nested.leaves(emulated))

    def typed(array: Any, name: str) -> Any:
        twin = as_array(twins.get(name))
        known = isinstance(array, np.ndarray) and isinstance(twin, np.ndarray)
        untyped = known and array.dtype.type is np.void and array.itemsize == twin.itemsize
        return array.view(twin.dtype) if untyped else array

    return nested.map_leaves(typed, output)
