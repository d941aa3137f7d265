"""Times that others measured on devices, each with a kernel that does the same work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from tests.studies.validation.kernels import additions, mamba, matmuls, threefry
from workbench.analysis.timing import Timeline
from workbench.core.values.arrays import Spec
from workbench.runners.dispatch import estimate

US, MS = 1e3, 1e6
# The model's figures, and its times for these cases, when the validation's table was last stored.
STAMP = Path(__file__).with_name("stamp.json")

# A calibration row set a figure or prompted a mechanism. A check row did neither, but was studied
# while the model or its kernel was designed. A held-out row changed nothing.
CALIBRATION, CHECK, HELD_OUT = "calibration", "check", "held out"

_OPTIMIZATION = "AWS, NKI kernel optimization tutorial"
_MATMUL = "AWS, NKI matrix multiplication tutorial (legacy API)"
_MAMBA = "AWS, NKI fused Mamba tutorial (legacy API)"
_GUIDE = "AWS, NKI performance guide"
_DMA = "AWS, NKI DMA overview"
_STUDENT = "xaviergonzalez/asst4-trainium2 (legacy API)"
_TRNRAND = "trnsci/trnsci, 'trnrand: the 2x floor of bit-identical Threefry'"


@dataclass(frozen=True)
class Case:
    name: str
    family: str  # variants of one kernel at one size share it; empty for a single instruction
    target: str
    measured_ns: float
    role: str
    source: str
    # From the target and the turns of each of the kernel's outer loops, to nanoseconds.
    model: Callable[..., float]
    turns: tuple[int, ...] = ()
    sample_turns: int = 1  # enough to reach a steady pace


def extrapolated(model, turns, sample):
    """Each long loop from two lengths, so that the launch and the pipeline's filling count once."""
    if not turns:
        return model()

    def with_outer(count):
        return extrapolated(partial(model, count), turns[1:], sample)

    if turns[0] <= 3 * sample:
        return with_outer(turns[0])
    first_ns = with_outer(sample)
    return first_ns + (with_outer(2 * sample) - first_ns) * (turns[0] - sample) / sample


@cache
def modelled_ns(case: Case) -> float:
    return extrapolated(partial(case.model, case.target), case.turns, case.sample_turns)


def _matmul(
    kernel: Callable[..., object], dtype: str, rows: int, columns: int, *options: int
) -> tuple[Callable[..., float], tuple[int, int]]:
    """The model and the turns of a kernel that makes the (4096, 8192) product in such blocks."""

    def model(target: str, down: int, across: int) -> float:
        def first_turns(left: Any, right: Any) -> object:
            return kernel(left[:, : down * rows], right[:, : across * columns], *options)

        matrices = Spec((8192, 4096), dtype), Spec((8192, 8192), dtype)
        return estimate(first_turns, *matrices, target=target, lnc=1).total_ns

    return model, (4096 // rows, 8192 // columns)


def _matmul_cases(
    dtype: str, target: str, source: str, *published: tuple[float, str]
) -> list[Case]:
    variants = (
        ("reloading both tiles", _matmul(matmuls.matmul_reloading, dtype, 128, 512)),
        # By whole rows: in a short one the left strip's load, not Tensor, would set the pace.
        ("left strip hoisted", _matmul(matmuls.matmul_strips, dtype, 128, 8192, 1)),
        ("blocked in M and N", _matmul(matmuls.matmul_strips, dtype, 256, 1024, 2)),
        ("fully blocked", _matmul(matmuls.matmul_blocked, dtype, 4096, 1024, 16, 2, 8)),
    )
    family = f"{dtype} matmul"
    return [
        Case(f"{family}, {name}", family, target, ms * MS, role, source, model, turns)
        for (name, (model, turns)), (ms, role) in zip(variants, published, strict=True)
    ]


def _addition(rows: int, width: int, us: float) -> Case:
    def model(target: str, turns: int) -> float:
        vector = Spec((rows, turns * width), "float32")
        return estimate(additions.vector_add, vector, vector, width, target=target, lnc=1).total_ns

    name, turns = f"vector add of 25,600, ({rows}, {width}) tiles", 25_600 // (rows * width)
    return Case(name, "vector add", "trn2", us * US, CALIBRATION, _STUDENT, model, (turns,), 50)


def _mamba(version: int, channels: int, length: int, ms: float, role: str) -> Case:
    def model(target: str, turns: int) -> float:
        shapes = [(128 * turns, length)] * 2 + [(128 * turns, 16)] + [(16, length)] * 2
        inputs = [Spec(shape, "float32") for shape in shapes]
        options = version == 1, 512 if version == 3 else length
        return estimate(mamba.mamba_scan, *inputs, *options, target=target, lnc=1).total_ns

    size = f"{channels} channels, length {length}"
    name = f"Mamba v{version}, {size}"
    return Case(name, f"Mamba, {size}", "trn1", ms * MS, role, _MAMBA, model, (channels // 128,))


def _threefry(target: str, turns: int) -> float:
    keys = Spec((128, 24), "uint32")
    return estimate(threefry.threefry_normals, keys, 2 * turns, target=target, lnc=2).total_ns


KERNELS = (
    *_matmul_cases(
        "float32",
        "trn2",
        _OPTIMIZATION,
        (39.89, CHECK),
        (28.20, HELD_OUT),
        (28.41, CALIBRATION),
        (28.30, CHECK),
    ),
    *_matmul_cases(
        "bfloat16",
        "trn1",
        _MATMUL,
        (51.80, CALIBRATION),
        (42.96, CALIBRATION),
        (22.07, CALIBRATION),
        (6.97, CHECK),
    ),
    _addition(1, 1, 37_318),
    _addition(128, 1, 378),
    _addition(128, 2, 186),
    _addition(128, 200, 15),
    _mamba(1, 256, 512, 0.17293, CHECK),
    _mamba(1, 4096, 512, 2.34, CHECK),
    _mamba(3, 4096, 512, 1.6, CHECK),
    _mamba(2, 4096, 2048, 8.9, CHECK),
    _mamba(3, 4096, 2048, 6.6, CHECK),
    _mamba(2, 4096, 4096, 17.6, CHECK),
    _mamba(3, 4096, 4096, 13.3, CHECK),
    _mamba(2, 4096, 8192, 52.2, CHECK),
    _mamba(3, 4096, 8192, 27.8, CHECK),
    Case(
        "Threefry, 4,194,304 normals at LNC 2",
        "Threefry",
        "trn2",
        2.20 * MS,
        CHECK,
        _TRNRAND,
        _threefry,
        turns=(8,),
        sample_turns=2,
    ),
    Case(
        "Threefry, the same with each core doing all",
        "Threefry",
        "trn2",
        4.56 * MS,
        HELD_OUT,
        _TRNRAND,
        _threefry,
        turns=(16,),
        sample_turns=2,
    ),
)


def _last_latency(timeline: Timeline) -> float:
    """From the start of the last instruction until its result can be read, as a profile shows."""
    return timeline.total_ns - timeline.start_ns[-1]


def _last_task(timeline: Timeline) -> float:
    last = timeline.critical_path[-1]
    return last.end_ns - last.start_ns


def _last_gap(timeline: Timeline) -> float:
    return timeline.start_ns[-1] - timeline.start_ns[-2]


def _from_first_to_last(timeline: Timeline) -> float:
    return timeline.total_ns - timeline.start_ns[1]


def _single(
    name: str,
    target: str,
    measured_ns: float,
    role: str,
    source: str,
    kernel: Callable[..., object],
    tile: Spec,
    reading: Callable[[Timeline], float] = _last_latency,
) -> Case:
    def model(target: str) -> float:
        return float(reading(estimate(kernel, tile, target=target, lnc=1)))

    return Case(name, "", target, measured_ns, role, source, model)


def _load(x: object) -> None:
    additions.load(x)


_WORDS = Spec((128, 512), "uint32")
_ADD = partial(additions.combine, op="add")

# fmt: off
INSTRUCTIONS = (
    _single("Vector float32 add, (64, 8192)", "trn1", 14_968, CHECK, _GUIDE,
            _ADD, Spec((64, 8192), "float32")),
    _single("dependent one-element Scalar instructions", "trn1", 189, CALIBRATION, _GUIDE,
            partial(additions.activate, op="copy", times=3), Spec((128, 1), "float32"), _last_gap),
    _single("bfloat16 matmul, 128 columns", "trn1", 188, CALIBRATION, _GUIDE,
            additions.multiply, Spec((128, 128), "bfloat16")),
    _single("DMA of 4 MiB", "trn1", 16_955, CHECK, _GUIDE, _load, Spec((128, 8192), "float32")),
    _single("DMA of (4, 4096) bfloat16, transfer only", "trn2", 1416, CHECK, _DMA,
            _load, Spec((4, 4096), "bfloat16"), _last_task),
    _single("DMA of (128, 128) bfloat16, transfer only", "trn2", 97, CALIBRATION, _DMA,
            _load, Spec((128, 128), "bfloat16"), _last_task),
    _single("issuing a hardware-descriptor DMA", "trn2", 600, CALIBRATION, "AWS, NKI DGE reference",
            additions.load_by_hardware, _WORDS, _last_gap),
    _single("GpSimd 32-bit add, (128, 512)", "trn2", 2900, CALIBRATION, _TRNRAND, _ADD, _WORDS),
    _single("Vector shift, (128, 512)", "trn2", 410, CALIBRATION, _TRNRAND,
            additions.shift, _WORDS),
    _single("Vector xor, (128, 512)", "trn2", 690, CALIBRATION, _TRNRAND,
            partial(additions.combine, op="bitwise_xor"), _WORDS),
    _single("Vector xor beside a GpSimd add", "trn2", 2950, CHECK, _TRNRAND,
            additions.xor_beside_add, _WORDS, _from_first_to_last),
)
# fmt: on
