"""The probes, one small launch for each thing that we assume, and how their answers are judged."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from workbench.analysis.timing import schedule
from workbench.analysis.timing.calibration import PROBED_LARGE_WIDTH
from workbench.core.findings import ERROR, KernelError
from workbench.core.platform.installed_sdk import require_sdk
from workbench.core.release import __version__
from workbench.core.text import duration
from workbench.core.values.comparing import first_difference
from workbench.runners.dispatch import choose_settings, launch
from workbench.runners.emulate import Settings
from workbench.runners.run import Run
from workbench.studies.probes import (
    AGREES,
    DIFFERS,
    FAILED,
    ProbeReport,
    ProbeResult,
    kernels,
    load_report,
    select,
)

VALUES, ACTIVATIONS, COMPILER, COSTS = "values", "activations", "compiler", "costs"


class Probe(NamedTuple):
    name: str
    group: str
    assumption: str
    kernel: Any
    args: tuple[Any, ...]
    repeats: bool = False  # whether the kernel takes a count of steps after `args`


def all_probes() -> list[Probe]:
    return [*_integers(), *_floats(), *_memory(), *_activations(), *_compiler(), *_costs()]


def _row(dtype: Any, *values: float) -> np.ndarray:
    return np.array([values], dtype)


def _value(name: str, assumption: str, kernel: Any, *args: Any) -> Probe:
    return Probe(name, VALUES, assumption, kernel, args)


def _integers() -> Iterator[Probe]:
    def on(engine: str, op: str, a: np.ndarray, b: np.ndarray) -> tuple[Any, ...]:
        return kernels.pairwise, a, b, op, engine

    words = _row(np.uint32, 0xFFFFFFFF, 0xD2511F53, 0x10000)
    signed = _row(np.int32, 2**31 - 1, -(2**31), 0x10001)
    yield _value(
        "multiply-overflow",
        "A uint32 product on GpSimd keeps its low 32 bits",
        *on("gpsimd", "multiply", words, words),
    )
    yield _value(
        "signed-overflow",
        "An int32 product on GpSimd keeps its low 32 bits",
        *on("gpsimd", "multiply", signed, signed),
    )
    yield _value("add-overflow", "A uint32 sum on GpSimd wraps", *on("gpsimd", "add", words, words))
    yield _value(
        "subtract-underflow",
        "A uint32 difference on GpSimd wraps",
        *on("gpsimd", "subtract", _row(np.uint32, 0, 1, 2), words),
    )
    yield _value(
        "mixed-signs",
        "GpSimd adds an int32 to a uint32 by its bits",
        *on("gpsimd", "add", words, _row(np.int32, -1, -2, -3)),
    )
    yield _value(
        "mixed-comparison",
        "An int32 and a uint32 are compared by their values",
        *on("gpsimd", "greater", words, _row(np.int32, -1, -2, -3)),
    )
    yield _value(
        "exact-comparison",
        "GpSimd compares integers above 2^24 exactly",
        *on("gpsimd", "greater", _row(np.int32, 2**24 + 1, 2**24), _row(np.int32, 2**24, 2**24)),
    )
    yield _value(
        "vector-multiply",
        "An integer product on Vector is rounded to float32",
        *on("vector", "multiply", _row(np.uint32, 0xFFFF, 3), _row(np.uint32, 0xD251, 5)),
    )
    for op in ("left_shift", "right_shift"):
        yield _value(
            f"wide-{op.replace('_', '-')}",
            "A shift by 32 or more gives 0",
            *on("vector", op, words, _row(np.uint32, 31, 32, 33)),
        )
    yield _value(
        "narrow-overflow",
        "A uint8 sum saturates",
        *on("vector", "add", _row(np.uint8, 200, 100), _row(np.uint8, 100, 100)),
    )
    yield _value(
        "unsigned-to-signed",
        "A cast from uint32 to int32 saturates",
        *(kernels.cast, words, "int32", "int32"),
    )
    yield _value("iota-overflow", "An iota past 2^31 - 1 wraps", kernels.count_up, 2**31 - 2, 4)
    yield _value("memset-overflow", "A memset keeps the low bits", kernels.filled, 300, "uint8")


def _floats() -> Iterator[Probe]:
    def floats(*values: float) -> np.ndarray:
        return _row(np.float32, *values)

    casts = {
        "float-to-int": ("Ties go to even, and ends saturate", "int32", (0.5, 1.5, -2.5, 3e9)),
        "nan-to-int": (
            "NaN becomes 0, and infinities saturate",
            "int32",
            (np.nan, np.inf, -np.inf),
        ),
        "bfloat16-ties": ("Ties go to even", "bfloat16", (1 + 2**-8, 1 + 3 * 2**-8)),
        "float16-range": ("Overflow gives infinity; subnormals stay", "float16", (7e4, 2**-24)),
        "float8-range": ("Overflow of e5m2 gives infinity", "float8_e5m2", (1e5, 2**-16)),
    }
    for name, (assumption, dtype, values) in casts.items():
        result = dtype if dtype == "int32" else "float32"
        yield _value(name, assumption, kernels.cast, floats(*values), dtype, result)
    tiny = floats(2**-126, 2**-140)
    yield _value("vector-subnormals", "Vector keeps subnormals", kernels.halved, tiny)
    yield _value(
        "scalar-subnormals",
        "Scalar turns a subnormal product into 0",
        *(kernels.activate, tiny, "copy", 0.5, 0.0),
    )
    yield _value(
        "scale-and-bias",
        "Scalar rounds scale * x + bias once",
        *(kernels.activate, floats(1 + 2**-12), "copy", 1 + 2**-12, -1.0),
    )
    yield _value(
        "nan-maximum",
        "The maximum of NaN and a number is NaN",
        *(kernels.pairwise, floats(np.nan, 1), floats(1, np.nan), "maximum", "vector"),
    )
    yield _value(
        "vector-reciprocal",
        "nisa.reciprocal is correctly rounded",
        *(kernels.invert, floats(3, 7, 1e-30, 0)),
    )
    yield _value(
        "reduction-order",
        "A sum along a partition adds pairwise, in float32",
        *(kernels.row_total, floats(2**24, *[1] * 31), "add"),
    )
    yield _value(
        "subtract-reduction",
        "A subtract reduction is the first less the others",
        *(kernels.row_total, floats(16, 1, 2, 4), "subtract"),
    )
    yield _value(
        "prelu-slope",
        "prelu has slope 0 in activation",
        *(kernels.activate, floats(-2, 3), "prelu", 1.0, 0.0),
    )
    yield _value(
        "sin-out-of-range",
        "Beyond pi, sin carries on along its last cubic",
        *(kernels.activate, floats(4, 9, -9), "sin", 1.0, 0.0),
    )


def _memory() -> Iterator[Probe]:
    counting = np.arange(1, 7, dtype=np.float32).reshape(3, 2)
    fine = _row(np.float32, 1 + 2**-20, 1 / 3)
    yield _value(
        "matmul-precision",
        "A float32 product on Tensor is correctly rounded",
        *(kernels.product, fine, fine, False, False),
    )
    yield _value(
        "zeroed-psum",
        "A matmul adds onto PSUM that memset zeroed",
        *(kernels.product, counting, counting, True, False),
    )
    yield _value(
        "onezero-hint",
        "A wrong is_stationary_onezero is ignored",
        *(kernels.product, fine, fine, False, True),
    )
    yield _value(
        "transpose-nan",
        "A transpose on Tensor does not spread NaN or infinity",
        *(kernels.transposed, _row(np.float32, np.nan, 1, 2, np.inf).reshape(2, 2)),
    )
    yield _value(
        "zero-stride",
        "Of values copied to one place, the last stays",
        *(kernels.copied_to_one_place, _row(np.float32, 1, 2, 3)),
    )
    yield _value(
        "stride-of-a-part",
        "In .ap() on half a tile, a stride of the half's width is one partition",
        *(kernels.half_by_its_own_stride, np.arange(8, dtype=np.float32).reshape(2, 2, 2)),
    )
    for name, assumption, indices in (
        ("duplicate-scatter", "Of rows scattered to one index, the last stays", (0, 0, 1)),
        ("negative-index", "oob_mode.skip drops a negative index", (0, -1, 1)),
    ):
        yield _value(name, assumption, kernels.scatter, counting, _row(np.int32, *indices).T)


def _activations() -> Iterator[Probe]:
    ranges = {
        "exp": (-20, 20),
        "log": (0.01, 100),
        "sqrt": (0.01, 100),
        "rsqrt": (0.01, 100),
        "reciprocal": (0.01, 100),
        "sin": (-3, 3),
        "arctan": (-1.5, 1.5),
        "tanh": (-5, 5),
        "sigmoid": (-10, 10),
        "gelu": (-4, 4),
    }
    for op, (low, high) in ranges.items():
        points = np.linspace(low, high, 1024).astype(np.float32)[None]
        assumption = f"{op} is as exact as float32 on [{low}, {high}]"
        yield Probe(op, ACTIVATIONS, assumption, kernels.activate, (points, op, 1.0, 0.0))


def _compiler() -> Iterator[Probe]:
    ones = np.ones((2, 2), np.float32)
    division = ones, ones, "divide", "vector"
    yield Probe("divide", COMPILER, "tensor_tensor cannot divide", kernels.pairwise, division)
    assumption = "A log with a constant bias compiles only from trn2 on"
    yield Probe("log-bias", COMPILER, assumption, kernels.biased, (ones, "log", 1.0, False))
    assumption = "A copy with a tile as its bias fails only on trn1, under NKI 0.6"
    yield Probe("copy-bias", COMPILER, assumption, kernels.biased, (ones, "copy", 2.0, True))
    assumption = "A float sum on GpSimd fails only on trn1, under NKI 0.6"
    yield Probe(
        "gpsimd-floats", COMPILER, assumption, kernels.pairwise, (ones, ones, "add", "gpsimd")
    )
    assumption = "From trn2 on, dma_transpose may write from byte 8 of a tile"
    rows = (np.ones((16, 128), ml_dtypes.bfloat16),)
    yield Probe("transpose-start", COMPILER, assumption, kernels.transposed_to_byte_8, rows)


def _costs() -> Iterator[Probe]:
    def tile(dtype: Any = np.float32, width: int = 512) -> np.ndarray:
        return np.ones((128, width), dtype)

    def step(name: str, what: str, kernel: Any, *args: Any) -> Probe:
        return Probe(name, COSTS, what, kernel, args, repeats=True)

    on_tile, round_trip = kernels.repeat_on_tile, kernels.repeat_round_trip
    yield Probe("launch", COSTS, "A kernel that copies one word", round_trip, (_row("f4", 1), 1))
    for data in (tile(), tile(ml_dtypes.bfloat16)):
        kind = data.dtype.name
        yield step(f"vector-{kind}", "A tensor_tensor of (128, 512)", on_tile, data, "vector")
        yield step(f"matmul-{kind}", "A matmul of 128 x 128 x 512", kernels.repeat_matmul, data)
    yield step("gpsimd-add", "A uint32 add of (128, 512)", on_tile, tile(np.uint32), "gpsimd")
    for call in ("tensor_scalar", "reciprocal", "activation"):
        yield step(
            f"{call.replace('_', '-')}-cost",
            f"A float32 {call} of (128, 512)",
            on_tile,
            tile(),
            call,
        )
    yield step("handover", "From Scalar to Vector and back", on_tile, tile(width=1), "handover")
    yield step("dma-small", "A load and a store of 512 bytes", round_trip, tile(width=1))
    large = tile(width=PROBED_LARGE_WIDTH)
    yield step("dma-large", "A load and a store of 1 MiB", round_trip, large)
    yield step("dma-issue", "One of many loads of 512 bytes", kernels.repeat_load, tile())
    yield step("dma-gather", "A gather of 128 words", kernels.repeat_gather, tile(np.int32, 1))


ACTIVATION_RTOL, ACTIVATION_ATOL = 1e-5, 1e-7
COST_TOLERANCE = 0.25
# A step's cost is the slope between these counts, so that the launch drops out.
FEW_STEPS, MANY_STEPS = 8, 40

# Faults of the machine, which every later probe would meet too.
_BROKEN_SET_UP = ("device-busy", "missing-tool", "no-device", "no-runtime")
_COMPILERS_CODES = ("NCC_", "sdk-error", "wont-compile")
_REFUSED, _COMPILES = "refused", "compiles"


def probe(
    runner: str = "auto",
    target: str | None = None,
    only: str | Sequence[str] | None = None,
    *,
    nki_version: str | None = None,
) -> ProbeReport:
    """Run small kernels on the emulator and on `runner`, and report where they disagree.

    `only` names probes or groups: "values", "activations", "compiler" or "costs". Without a
    device the report has the emulator's side alone. `probe.load(path)` opens a saved report.
    """
    settings = replace(choose_settings(runner, target, 1, nki_version), precheck=False)
    if settings.runner == "reference":
        settings = replace(settings, runner="emulator")
    probes = all_probes()
    if only is not None:
        probes = select(probes, only if isinstance(only, list | tuple | set) else [only])
    results = tuple(_ask(chosen, settings, is_first=chosen is probes[0]) for chosen in probes)
    sdk_version = require_sdk("probe").version if settings.runner != "emulator" else ""
    versions = settings.nki_version, sdk_version, __version__
    return ProbeReport(settings.runner, settings.target.name, *versions, results)


probe.load = load_report  # type: ignore[attr-defined]


def _run(chosen: Probe, settings: Settings, *more: int) -> Run:
    return launch(chosen.kernel, (*chosen.args, *more), {}, settings)


def _ask(chosen: Probe, settings: Settings, is_first: bool) -> ProbeResult:
    answer = {COSTS: _cost_ns, COMPILER: _compiles}.get(chosen.group, _output)
    expected = answer(chosen, replace(settings, runner="emulator", computes=chosen.group != COSTS))
    result = _emulators_side(chosen, expected)
    needs_device = chosen.group in (COMPILER, COSTS)
    if settings.runner != "hardware" and (settings.runner != "simulator" or needs_device):
        return result
    try:
        return _judged(result, expected, answer(chosen, settings))
    except KernelError as error:
        code = error.findings[0].code
        if is_first and code in _BROKEN_SET_UP:
            raise
        # Only the code: a message holds paths, and the report is for sharing.
        return replace(result, verdict=FAILED, observed=code)


def _emulators_side(chosen: Probe, answer: Any) -> ProbeResult:
    about = chosen.name, chosen.group, chosen.assumption
    if chosen.group == COSTS:
        return ProbeResult(*about, f"{duration(answer)} modelled", modelled_ns=answer)
    if chosen.group == ACTIVATIONS:
        return ProbeResult(*about, f"{answer[0, 0]:.4g} to {answer[0, -1]:.4g}")
    return ProbeResult(*about, answer if chosen.group == COMPILER else _spell(answer))


def _output(chosen: Probe, settings: Settings) -> np.ndarray:
    return _run(chosen, settings).output


def _cost_ns(chosen: Probe, settings: Settings) -> float:
    def total_ns(*count: int) -> float:
        run = _run(chosen, settings, *count)
        if run.measured is not None:
            return run.measured.device_ns
        if run.timeline is None and run.findings:  # the profiler failed
            raise KernelError(run.findings)
        if run.timeline is None:
            raise ValueError("the probes of costs need the profiler: unset WORKBENCH_MEASURE")
        # With the published figures, which a calibration scales by how far off they are here.
        return schedule(run.timeline.trace, settings.target).total_ns

    if not chosen.repeats:
        return total_ns()
    return (total_ns(MANY_STEPS) - total_ns(FEW_STEPS)) / (MANY_STEPS - FEW_STEPS)


def _compiles(chosen: Probe, settings: Settings) -> str:
    try:
        findings = _run(chosen, settings).findings
    except KernelError as error:
        code = error.findings[0].code
        if settings.runner == "hardware" and not code.startswith(_COMPILERS_CODES):
            raise
        return _REFUSED
    return _REFUSED if any(finding.severity == ERROR for finding in findings) else _COMPILES


def _judged(result: ProbeResult, expected: Any, actual: Any) -> ProbeResult:
    if result.group == COSTS:
        agrees = abs(expected - actual) <= COST_TOLERANCE * actual
        result = replace(result, observed=f"{duration(actual)} measured", measured_ns=actual)
    elif result.group == COMPILER:
        agrees, result = expected == actual, replace(result, observed=actual)
    else:
        difference = first_difference(expected, actual)
        max_ulp = difference.max_ulp if difference else 0
        if result.group == ACTIVATIONS:
            agrees = first_difference(expected, actual, ACTIVATION_RTOL, ACTIVATION_ATOL) is None
            observed = repr(difference) if max_ulp is None else f"at most {max_ulp:,} ULP off"
        else:
            agrees, observed = difference is None, _spell(actual)
        result = replace(result, observed=observed, max_ulp=max_ulp)
    return replace(result, verdict=AGREES if agrees else DIFFERS)


def _spell(values: np.ndarray) -> str:
    form = "#x" if values.dtype == np.uint32 else "d" if values.dtype.kind in "iu" else ".9g"
    return ", ".join(format(value, form) for value in values.ravel().tolist())
