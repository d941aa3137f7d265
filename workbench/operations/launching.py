"""What built-in operations share: reading the caller's arrays, and running kernel or reference."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from workbench.core.findings import KernelError
from workbench.core.platform.capabilities import LEGACY
from workbench.core.platform.environment import MAX_INSTRUCTIONS_VARIABLE, max_instructions, switch
from workbench.core.process.frames import brief_interrupts, warn_the_caller
from workbench.core.rules import RULES
from workbench.core.trace import Trace
from workbench.core.values.arrays import Spec, as_array
from workbench.runners.dispatch import RUNNERS, launch
from workbench.runners.emulate import Settings
from workbench.runners.run import Run


class KernelCall(NamedTuple):
    kernel: Any
    args: Sequence[Any]
    finish: Callable[[Any], Any]  # from the kernel's output to the operation's


def run_operation(
    name: str,
    settings: Settings,
    plan: Callable[[], KernelCall],
    reference: Callable[[], Any],
    conservative: str = "",
    is_empty: bool = False,
) -> Run:
    """`conservative` is an argument to suggest if the device fails, such as `method="x"`."""
    if settings.nki_version == LEGACY:
        raise ValueError(f"{name} is written for `nki`, so nki_version cannot be 'legacy'")
    with brief_interrupts():
        if is_empty or settings.runner == "reference":
            run = _bare(name, reference() if settings.computes else None, settings.runner, settings)
            if settings.runner == "emulator":
                run.trace = Trace(name, run.target, run.lnc, run.nki_version)
            return run
        kernel, args, finish = plan()
        guarded = settings.automatic and RUNNERS[settings.runner].uses_sdk
        try:
            run = launch(kernel, args, {}, settings)
            if guarded and (wrong := [f for f in run.findings if f.code == "device-differs"]):
                raise KernelError(wrong)
        except KernelError as error:
            # A degree that the target lacks is the caller's mistake, and no failure of the SDK.
            is_sdks = guarded and settings.lnc <= settings.target.max_lnc
            if not is_sdks or switch("WORKBENCH_REQUIRE_NKI") or switch("TRNRAND_REQUIRE_NKI"):
                raise
            run = _bare(name, reference(), "reference", settings)
            return _as_fallback(run, settings.runner, error, conservative)
    run.kernel = name
    if run.trace is not None:
        run.trace.kernel = name
    if settings.computes:
        run.output = finish(run.output)
    return run


def _as_fallback(run: Run, runner: str, error: KernelError, conservative: str) -> Run:
    advice = f"Try {conservative}, which keeps to forms known to work. " if conservative else ""
    message = (
        f"{run.kernel} failed on the {runner} runner, so this is its NumPy reference's "
        f"result. {advice}{RULES['fallback'].cure}. The failure: {error.findings[0]}"
    )
    warn_the_caller(message)
    run.findings.append(RULES["fallback"].warning(message, cure=""))
    run.findings.extend(f for f in error.findings if f.code == "device-differs")
    return run


def _bare(name: str, output: Any, runner: str, settings: Settings) -> Run:
    return Run(name, output, runner, settings.target.name, settings.lnc, settings.nki_version)


Operand = np.ndarray | Spec

FLOAT32 = np.dtype(np.float32)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DEVICE_FLOATS = (FLOAT32, BFLOAT16, np.dtype(np.float16))


def read_operand(name: str, given: Any) -> Operand:
    """A `Spec` as it is. A list, a tensor or a `Run`'s output as an array in native byte order."""
    if isinstance(given, Run):
        given = given.output
    if isinstance(given, Spec):
        return given
    if np.ma.is_masked(given):
        raise TypeError(f"{name} has masked elements: fill them first, with .filled()")
    try:
        array = np.asarray(as_array(given))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def read_reals(name: str, given: Any) -> Operand:
    operand = read_operand(name, given)
    dtype = dtype_of(operand)
    if not (is_whole(dtype) or is_float(dtype)):
        raise TypeError(f"{name} must hold real numbers of up to 64 bits, not {dtype}")
    return operand


def read_dtype(given: Any) -> np.dtype[Any]:
    """A NumPy, NKI or torch type, or its name."""
    spelt = str(given)
    try:
        return np.dtype(spelt.removeprefix("torch.") if spelt.startswith("torch.") else given)
    except TypeError:
        raise TypeError(f"dtype must be a NumPy type or its name, not {given!r}") from None


def read_device_float(given: Any) -> np.dtype[Any]:
    if (dtype := read_dtype(given)) not in DEVICE_FLOATS:
        raise TypeError(
            f"dtype must be float32, bfloat16 or float16, which the chip has, not {dtype}"
        )
    return dtype


def expect_data(settings: Settings, *operands: Any) -> None:
    if settings.computes and any(isinstance(x, Spec) for x in operands):
        raise TypeError("a Spec has no data: pass an array, or use wb.estimate")


def expect_within_limit(what: str, steps: int) -> None:
    if steps > max_instructions():
        problem = (
            f"{what} takes at least {steps:,} instructions and allocations, past the limit of "
            f"{max_instructions():,}. If that is meant, raise {MAX_INSTRUCTIONS_VARIABLE}"
        )
        raise RULES["emulator-limit"].fatal(problem)


def dtype_of(operand: Operand) -> np.dtype[Any]:
    return np.dtype(operand.dtype)


def is_whole(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu"


def is_float(dtype: np.dtype[Any]) -> bool:
    """NumPy's up to float64, and those of ml_dtypes, which NumPy does not count as floats."""
    return dtype.name.startswith(("float", "bfloat")) and dtype.itemsize <= 8


def convert(name: str, operand: Operand, dtype: np.dtype[Any]) -> Operand:
    """In a float type of the device. It rounds, but no finite value may become infinite."""
    if isinstance(operand, Spec):
        return Spec(operand.shape, dtype)
    try:
        with np.errstate(over="raise"):
            return operand.astype(dtype, copy=False)
    except FloatingPointError:
        largest = np.abs(operand[np.isfinite(operand)]).max()
        raise ValueError(
            f"{name} holds a magnitude of {largest:.3g}, past {dtype}'s "
            f"{float(ml_dtypes.finfo(dtype).max):.3g}, and the device has no wider type"
        ) from None
