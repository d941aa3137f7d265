"""Compares what the SDK computed with what the emulator computed for the same call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from workbench.core.findings import Finding
from workbench.core.platform.environment import variable
from workbench.core.platform.ops import OPS
from workbench.core.trace import Instruction, Trace
from workbench.core.values.arrays import as_array
from workbench.core.values.comparing import first_difference
from workbench.core.values.nested import arrays_in
from workbench.runners.run import Run
from workbench.runners.sdk.failures import DEVICE_DIFFERS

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
    if trace is None or any(OPS[instruction.op].draws for instruction in trace):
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
            yield DEVICE_DIFFERS.warning(message, [(trace.file, trace.line)])
            return


def _arrays(values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    found = (pair for name, value in values.items() for pair in arrays_in(value, name))
    return {name: as_array(tensor) for name, tensor in found}


def _tolerance(trace: Trace) -> float:
    """Copies and elementwise arithmetic are reported to give the same bits, and the rest not."""
    rounds_at_random = variable("NEURON_RT_STOCHASTIC_ROUNDING_EN") not in (None, "0")
    if not rounds_at_random and all(map(_is_exact, trace)):
        return 0.0
    names = {
        region.dtype.removesuffix("_x4") for instruction in trace for region in instruction.writes
    }
    narrow = (getattr(ml_dtypes, name, np.float16) for name in names if _is_narrow_float(name))
    steps = (_ROUNDINGS * float(ml_dtypes.finfo(dtype).eps) for dtype in narrow)
    return max([_LEAST_TOLERANCE, *(min(step, 0.25) for step in steps)])


def _is_narrow_float(dtype: str) -> bool:
    return "float" in dtype and dtype != "float32"


def _is_exact(instruction: Instruction) -> bool:
    op = OPS[instruction.op]
    if op.uses_table or op.divides or op.may_discard_dst:  # a function's table, or a reduction
        return False
    if op.flow in ("same", "select"):
        return _APPROXIMATED.isdisjoint(instruction.operators)
    return op.transposes or op.gathers or not (instruction.reads and instruction.writes)
