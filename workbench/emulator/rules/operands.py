"""Operand rules that many instructions share."""

from __future__ import annotations

import sys
from collections.abc import Collection
from enum import Enum
from typing import Any, TypeVar

import numpy as np

from workbench.core.platform.capabilities import Scope
from workbench.core.rules import Rule
from workbench.core.text import counted
from workbench.core.values import dtypes
from workbench.core.values.dtypes import DType
from workbench.emulator.machine.calls import enums
from workbench.emulator.machine.calls.call import Call
from workbench.emulator.machine.cores.availability import require
from workbench.emulator.machine.cores.faults import OPERAND
from workbench.emulator.machine.memory.layout import broadcast_shape
from workbench.emulator.machine.memory.tensor import Tensor
from workbench.emulator.rules.placement import report_partition_broadcast

E = TypeVar("E", bound=Enum)

SBUF = ("sbuf",)
PSUM = ("psum",)
HBM = ("private_hbm", "shared_hbm")
DMA_REACH = SBUF + HBM

INT32_MAX = 2**31 - 1


MEMORY = Rule(
    "operand-memory",
    "invalid-operand",
    "An operand is in a memory that the instruction's engine does not reach",
)
ENGINE = Rule(
    "unsuitable-engine",
    "invalid-operand",
    "The chosen engine cannot run the instruction with these operands",
)
DTYPE = Rule(
    "operand-dtype",
    "invalid-operand",
    "An operand has a dtype that the instruction does not take",
    "Convert it with tensor_copy, or allocate it so",
)
TWO_IN_PSUM = Rule(
    "two-inputs-in-psum",
    "invalid-operand",
    "Both input tiles are in PSUM, which has one read port (NCC_IBVF027)",
    "Copy one to SBUF",
)
BITVEC_CONVERSION = Rule(
    "bitvec-conversion",
    "wont-compile",
    "A bitvec operator's input and output differ in dtype",
    "Use .view() to give both one dtype",
)
INTEGER_COLUMN = Rule(
    "integer-column",
    "wont-compile",
    "Arithmetic has a (P, 1) operand of integers, where the engine takes float32",
    "For integers use tensor_tensor with the operand's .broadcast(); otherwise convert it to "
    "float32",
)
NARROW_COLUMN = Rule(
    "narrow-column",
    "invalid-operand",
    "Arithmetic has a (P, 1) operand of narrow floats, where the engine takes float32",
    DTYPE.cure,
)
LARGE_IMMEDIATE = Rule(
    "large-immediate",
    "wont-compile",
    "An integer constant is above 2^31 - 1 (NCC_IBCG901)",
    "Pass it in a tile, or build it from 16-bit halves",
)
BARE_ENUM_VALUE = Rule(
    "bare-enum-value",
    "wont-compile",
    "An option other than dge_mode and perf_mode is a bare value, not a member of its enumeration",
)
_BARE_VALUES_WORK = (enums.dge_mode, enums.matmul_perf_mode)

_MOVE_TO = {"sbuf": "Copy it to SBUF first", "psum": "Allocate it with buffer=nl.psum"}
NO_RESULT = "Instructions return no tile: allocate one with nl.ndarray and pass it as dst"
# By the name of the type that stands where a tensor should.
_MISTAKEN_FOR_TENSORS = {
    "NkiInstruction": NO_RESULT,
    "ndarray": "Pass the array to the kernel as an argument, or use nl.shared_constant",
    "bool": "On tensors, == and != do not compare the values: use nl.equal and nl.not_equal",
}


def not_a_tensor(label: str, value: Any, wanted: str = "a tensor") -> str:
    kind = type(value).__name__
    advice = f". {_MISTAKEN_FOR_TENSORS[kind]}" if kind in _MISTAKEN_FOR_TENSORS else ""
    return f"{label} must be {wanted}, not {kind}{advice}"


def tiles_among(*operands: Any) -> tuple[Tensor, ...]:
    return tuple([operand for operand in operands if isinstance(operand, Tensor)])


def expect_available(call: Call, capability: Scope, what: str, instead: str = "") -> None:
    require(capability, what, instead, call.broke)


def expect_in(call: Call, spaces: tuple[str, ...], **tensors: Any) -> None:
    for label, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            call.stop(OPERAND, not_a_tensor(label, tensor))
        if tensor._space not in spaces:
            cure = _MOVE_TO.get(spaces[0], "Copy it there first")
            if label.endswith("dst") and spaces[0] == "sbuf":
                cure = "Write to an SBUF tile, and copy from there"
            problem = f"{label} is in {tensor._space} but must be in {' or '.join(spaces)}"
            call.broke(MEMORY, problem, cure)


def expect_one_in_sbuf(call: Call, **pair: Any) -> None:
    first, second = pair.values()
    if isinstance(first, Tensor) and first._space == second._space == "psum":
        problem = f"{' and '.join(pair)} are both in PSUM, which has one read port (NCC_IBVF027)"
        call.broke(TWO_IN_PSUM, problem)


def expect_alike(call: Call, dst: Tensor, **tensors: Tensor) -> None:
    """Each tensor has `dst`'s partitions, and as many elements in each.

    One that NumPy would broadcast is a fault that the emulator carries on from.
    """
    for label, tensor in tensors.items():
        shape = tensor.shape
        if shape[0] == dst.shape[0] and tensor.size == dst.size:
            continue
        problem = (
            f"{label} has shape {shape} and dst {dst.shape}. They need the same number of "
            "partitions and of elements in each"
        )
        if broadcast_shape(shape, dst.shape) is None:
            call.stop(OPERAND, problem)
        if shape[0] != dst.shape[0]:
            report_partition_broadcast(call, f"{label}, of shape {shape},", dst.shape[0])
        else:
            call.broke(OPERAND, problem, "Use .broadcast(), or tensor_scalar for a (P, 1) operand")


def expect_shape(call: Call, partitions: int, elements: int, **tiles: Tensor) -> None:
    for label, tile in tiles.items():
        if tile.shape[0] != partitions or tile.size != partitions * elements:
            call.stop(
                OPERAND,
                f"{label} has shape {tile.shape}, but needs {partitions} partitions with "
                f"{counted(elements, 'element')} in each",
            )


def expect_dtype(call: Call, allowed: Collection[DType], **tiles: Any) -> None:
    """A constant or None in place of a tile passes."""
    for label, tile in tiles.items():
        if not isinstance(tile, Tensor) or tile.dtype in allowed:
            continue
        if tile.dtype.is_packed and not any(dtype.is_packed for dtype in allowed):
            problem = f"it cannot compute on {tile.dtype}, which packs four values for nc_matmul_mx"
            call.stop(OPERAND, problem)
        call.broke(DTYPE, f"{label} is {tile.dtype} but must be {' or '.join(allowed)}")


def expect_float32_column(call: Call, label: str, column: Tensor) -> None:
    if column.dtype.is_integer:
        call.broke(
            INTEGER_COLUMN,
            f"{label} is a (P, 1) tile of {column.dtype}, but arithmetic with a (P, 1) operand is "
            "float32 only",
        )
    elif column.dtype is not dtypes.float32:
        call.broke(NARROW_COLUMN, f"{label} is {column.dtype} but must be float32")


def expect_same_dtype(call: Call, dst: Tensor, **tiles: Tensor) -> None:
    for label, tile in tiles.items():
        if tile.dtype is not dst.dtype:
            problem = f"{label} is {tile.dtype} and dst {dst.dtype}, but this does not convert"
            call.broke(DTYPE, problem, "Give both one dtype")


def expect_bitvec(call: Call, dst: Tensor, **tiles: Tensor) -> None:
    """Bitvec operators take integer tiles of one dtype."""
    for label, tile in {**tiles, "dst": dst}.items():
        if not tile.dtype.is_integer:
            problem = f"{label} is {tile.dtype}, but bitvec operators take integers"
            call.broke(DTYPE, problem, f"Pass its .view(nl.uint{8 * tile.dtype.itemsize})")
            return
    for label, tile in tiles.items():
        if tile.dtype.storage != dst.dtype.storage:
            call.broke(
                BITVEC_CONVERSION,
                f"a bitvec operator cannot go from {tile.dtype} ({label}) into {dst.dtype} (dst). "
                "That simulates, but the compiler's verifier refuses it",
            )
            return


def expect_member(call: Call, enumeration: type[E], label: str, value: Any) -> E:
    """The member, for itself or for its bare value."""
    if isinstance(value, enumeration):
        return value
    problem = f"{label} must be a member of nisa.{enumeration.__name__}, not {value!r}"
    if type(value) not in (int, str) or value not in [member.value for member in enumeration]:
        call.stop(OPERAND, problem)
    member = enumeration(value)
    if enumeration not in _BARE_VALUES_WORK:
        call.broke(BARE_ENUM_VALUE, problem, f"Pass nisa.{enumeration.__name__}.{member.name}")
    return member


def choose_engine(call: Call, engine: Any, allowed: tuple[str, ...]) -> str:
    """The engine that the kernel chose, or else the first of those allowed."""
    if engine is enums.engine.unknown:
        return allowed[0]
    name = expect_member(call, enums.engine, "engine", engine).name
    if name not in (*allowed, "unknown"):
        call.broke(ENGINE, f"with these operands it runs on {' or '.join(allowed)}, not {name}")
    return name if name in allowed else allowed[0]


def expect_number(call: Call, label: str, value: Any) -> None:
    if not isinstance(value, dtypes.NUMBERS):
        call.stop(OPERAND, f"{label} must be a number, not {value!r}")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        call.stop(OPERAND, f"{label} has {value.bit_length()} bits, and fits no dtype")
    if isinstance(value, int) and value > INT32_MAX:
        problem = f"{label} is {value:#x}, and this NKI refuses an immediate above 2^31 - 1"
        call.broke(LARGE_IMMEDIATE, f"{problem} (NCC_IBCG901)")


def expect_int32(call: Call, label: str, value: Any) -> None:
    if not isinstance(value, int | np.integer):
        call.stop(OPERAND, f"{label} must be an integer, not {value!r}")
    if not -INT32_MAX - 1 <= value <= INT32_MAX:
        report = call.broke if abs(int(value)) < 2**32 else call.stop
        report(OPERAND, f"{label} is {value}, but must fit in int32")
