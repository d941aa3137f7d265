"""The sequencers' registers, which hold loop bounds and run-time offsets."""

from __future__ import annotations

import linecache
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.rules import Rule
from workbench.core.values import dtypes
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.control_flow import OpenBody, Register, WhileLoop
from workbench.emulator.machine.cores import current_core, report, stop, user_stack
from workbench.emulator.machine.faults import OPERAND, UNDEFINED
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.rules.operands import DMA_REACH, Tile, takes
from workbench.emulator.rules.placement import COMPUTE_AT_RUN_TIME_OFFSET

__all__ = [
    "NkiScalar",
    "VirtualRegister",
    "register_alloc",
    "register_load",
    "register_move",
    "register_store",
    "scalar_load",
    "scalar_store",
]


READ_ONLY = Rule(
    "read-only-register",
    "wont-compile",
    "An instruction writes to a loop's index, or to another read-only register",
    "Allocate another with nisa.register_alloc",
)
STORE_ON_CHIP = Rule(
    "register-store-to-sbuf",
    "NCC_IXCG832",
    "A register is stored to SBUF, which a fault in the hardware forbids",
    "Store it to a tensor in HBM, and load that with nisa.dma_copy",
)

REGISTER_IN_PYTHON = Rule(
    "register-in-python",
    "wont-compile",
    "Python computes with a register, such as a device loop's index",
    "Give the loop a step and use its index as a scalar_offset, or store the register to a tile "
    "with nisa.register_store, on trn1 by way of HBM, and compute there",
)
PARSER_ONLY = Rule(
    "parser-only-loop",
    "wont-compile",
    "The kernel has nl.dynamic_range or `while register:`, without NKI_COMPILER_FRONTEND=custom",
    "Use nl.fori_loop or nl.while_loop",
)


def require_parser(what: str, instead: str) -> None:
    if not capabilities.uses_parser(current_core().settings.nki_version):
        cure = f"Use {instead}, or set NKI_COMPILER_FRONTEND=custom"
        report(PARSER_ONLY, f"{what} does not compile from NKI 0.7", cure)


_NO_VALUE_YET = "a register has no value until the device runs, so Python cannot compute with it"
_WHILE_STATEMENT = re.compile(r"\s*while\b")
_ELEMENT = Tile(DMA_REACH, placed=False)
_INT32_ELEMENT = Tile(DMA_REACH, (dtypes.int32,), placed=False)


def _arithmetic(apply: Callable[[int, int], int], reverse: bool = False) -> Callable[..., Any]:
    def method(self: VirtualRegister, other: Any) -> Any:
        if not isinstance(other, Register | int | np.integer):
            return NotImplemented
        if not isinstance(self, NkiScalar):
            report(REGISTER_IN_PYTHON, _NO_VALUE_YET)
        result = NkiScalar()
        _scalar_alu(result, *((other, self) if reverse else (self, other)), apply)
        return result

    return method


class VirtualRegister(Register):
    """A run-time integer."""

    def __bool__(self) -> bool:
        """`while register:` shows itself only as two tests of a register at one line."""
        require_parser("a register as a Python condition", "nl.while_loop")
        body, stack = current_core().open_body, user_stack()
        if not _WHILE_STATEMENT.match(linecache.getline(*stack[0])):
            return bool(self.known(bool))
        if body is None or body.loop.stack != stack:
            OpenBody(WhileLoop("while", self, Register(), self))
            return True
        body.loop.later = self
        body.close()
        return False

    def __index__(self) -> int:
        if (value := self.read()) is None:
            stop(REGISTER_IN_PYTHON, _NO_VALUE_YET)
        report(REGISTER_IN_PYTHON, _NO_VALUE_YET)
        return value

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)
    __lt__, __le__ = _arithmetic(operator.lt), _arithmetic(operator.le)
    __gt__, __ge__ = _arithmetic(operator.gt), _arithmetic(operator.ge)
    __ne__ = _arithmetic(operator.ne)
    __eq__ = _arithmetic(operator.eq)
    __hash__ = object.__hash__


class NkiScalar(VirtualRegister):
    """An int32 on the device. Arithmetic and comparisons on it give another."""

    dtype = "int32"

    def __bool__(self) -> bool:
        return self.__index__() != 0


def _on_scalars(call: Call, dst: NkiScalar, data1: Any, data2: Any, op: Any) -> None:
    a, b = (call.use(x) if isinstance(x, Register) else int(x) for x in (data1, data2))
    dst.frozen = True
    call.issue("sync", (), (), None)
    if b == 0 and op in (operator.floordiv, operator.mod):
        call.stop(OPERAND, "a device scalar is divided by 0")
    _assign(call, dst, None if a is None or b is None else (op(a, b) + 2**31) % 2**32 - 2**31)


_scalar_alu: Callable[..., Any] = takes(op="scalar_alu")(_on_scalars)


def register_alloc(x: int | None = None) -> VirtualRegister:
    """A new register, which holds `x` if that is given."""
    return VirtualRegister(None if x is None else _constant("register_alloc", x))


@takes(READ_ONLY)
def register_move(call: Call, dst: VirtualRegister, src: int | VirtualRegister) -> None:
    """Put a constant, or another register's value, in a register."""
    _expect_writable(call, dst)
    value = call.use(src) if isinstance(src, VirtualRegister) else _constant(call.op, src)
    call.issue("sync", (), (), None)
    _assign(call, dst, value)


@takes(READ_ONLY, COMPUTE_AT_RUN_TIME_OFFSET, src=_ELEMENT)
def register_load(call: Call, dst: VirtualRegister, src: Tensor) -> None:
    """Put a tensor's one element in a register."""
    _expect_writable(call, dst)
    if src._space == "sbuf" and src._region.indirect == "scalar":
        call.broke(COMPUTE_AT_RUN_TIME_OFFSET, "src lies at a run-time offset in SBUF")
    _load(call, dst, src)


@takes(STORE_ON_CHIP, dst=_ELEMENT)
def register_store(call: Call, dst: Tensor, src: VirtualRegister) -> None:
    """Write a register's value to a tensor of one element."""
    if dst._space == "sbuf":
        call.broke(STORE_ON_CHIP, "dst is in SBUF, but this chip stores registers only to HBM")
    _store(call, dst, src)


def scalar_load(src: Tensor) -> NkiScalar:
    scalar = NkiScalar(frozen=True)
    _scalar_load(scalar, src)
    return scalar


@takes(needs=capabilities.DEVICE_SCALARS, op="scalar_load", src=_INT32_ELEMENT)
def _scalar_load(call: Call, dst: NkiScalar, src: Tensor) -> None:
    """An int32 tensor's one element, as a value that takes arithmetic on the device."""
    _load(call, dst, src)


scalar_load.__doc__ = _scalar_load.__doc__


@takes(needs=capabilities.DEVICE_SCALARS, dst=_INT32_ELEMENT)
def scalar_store(call: Call, dst: Tensor, value: NkiScalar) -> None:
    """Write a device scalar to an int32 tensor of one element."""
    if not isinstance(value, NkiScalar):
        problem = f"value must come from nisa.scalar_load, not be {value!r}"
        call.stop(OPERAND, f"{problem}. Write a constant with nisa.memset")
    _store(call, dst, value)


def _constant(op: str, value: Any) -> int:
    if not isinstance(value, int | np.integer) or not -(2**31) <= value < 2**32:
        stop(OPERAND, f"{op}: a register takes a 32-bit integer, not {value!r}")
    return int(value)


def _expect_writable(call: Call, register: Any) -> None:
    if not isinstance(register, VirtualRegister):
        call.stop(OPERAND, f"dst must come from nisa.register_alloc, not be {register!r}")
    if register.frozen:
        call.broke(READ_ONLY, "dst is read-only, as a loop's index is")


def _expect_one_element(call: Call, **tensors: Tensor) -> None:
    for label, tensor in tensors.items():
        if tensor.size != 1:
            call.stop(OPERAND, f"{label} must have one element, not shape {tensor.shape}")
        if not tensor.dtype.is_integer:
            call.broke(
                UNDEFINED,
                f"{label} is {tensor.dtype}, and the docs do not say whether a register converts "
                "it. The emulator moves the bits. Go through an int32 tile",
            )


def _bits(values: np.ndarray) -> np.ndarray:
    return values if values.dtype.kind in "iu" else values.view(f"i{values.itemsize}")


def _assign(call: Call, register: VirtualRegister, value: int | None) -> None:
    register.assign(value, (call._position,))


def _load(call: Call, dst: VirtualRegister, src: Tensor) -> None:
    _expect_one_element(call, src=src)
    computes = call.issue("sync", (src,), (), None)
    _assign(call, dst, _bits(call.read(src)).item() if computes else None)


def _store(call: Call, dst: Tensor, src: Any) -> None:
    _expect_one_element(call, dst=dst)
    if not isinstance(src, VirtualRegister):
        call.stop(OPERAND, f"src must be a register, not {src!r}")
    value = call.use(src)
    if call.issue("sync", (), (dst,), None, value=value):
        low_bits = np.array(value, np.int64).astype(f"i{dst.dtype.itemsize}")
        call.write(dst, low_bits.view(dst.dtype.storage))
