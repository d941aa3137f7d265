"""The sequencers' registers, which hold loop bounds and run-time offsets."""

from __future__ import annotations

import linecache
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.values import dtypes
from workbench.emulator.machine import cores, objects
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.control_flow import OpenBody, Register, WhileLoop
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.rules import operands

__all__ = ["NkiScalar", "VirtualRegister", "register_alloc", "scalar_alu", "scalar_load"]


def require_parser(what: str, instead: str) -> None:
    if not capabilities.uses_parser(cores.current_core().settings.nki_version):
        cores.report("parser-only-loop", f"{what} does not compile from NKI 0.7", f"Use {instead}")
    else:
        cores.deprecated(capabilities.DEPRECATED_PARSER_LOOPS, what, instead)


_NO_VALUE_YET = "a register has no value until the device runs, so Python cannot compute with it"
_WHILE_STATEMENT = re.compile(r"\s*while\b")
_ELEMENT = operands.Tile(operands.DMA_REACH, placed=False)
_SCALAR_ELEMENT = operands.Tile(operands.DMA_REACH, (*dtypes.WORDS, dtypes.int64), placed=False)
SEQUENCERS = ("gpsimd", "vector", "scalar", "tensor", "sync")


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


_Operations = dict[str, Callable[[int, int], int]]
_OF_ANY_WIDTH: _Operations = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
}
_COMPARISONS: _Operations = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}
_DIVISIONS: _Operations = {"divide": _truncated, "fmod": lambda a, b: a - b * _truncated(a, b)}
_ALU: _Operations = {**_OF_ANY_WIDTH, **_COMPARISONS, **_DIVISIONS, "maximum": max, "minimum": min}
_UNLISTED: _Operations = {"//": operator.floordiv, "%": operator.mod}


def _arithmetic(op: str, reverse: bool = False) -> Callable[..., Any]:
    def method(self: VirtualRegister, other: Any) -> Any:
        if not isinstance(other, Register | int | np.integer):
            return NotImplemented
        return _apply(op, *((other, self) if reverse else (self, other)))

    return method


class VirtualRegister(Register):
    """A run-time integer."""

    def __bool__(self) -> bool:
        """`while register:` shows itself only as two tests of a register at one line."""
        require_parser("a register as a Python condition", "nl.while_loop or nl.if_else")
        body, stack = cores.current_core().open_body, cores.user_stack()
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
            cores.stop("register-in-python", _NO_VALUE_YET)
        cores.report("register-in-python", _NO_VALUE_YET)
        return value

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", True)
    __sub__, __rsub__ = _arithmetic("subtract"), _arithmetic("subtract", True)
    __mul__, __rmul__ = _arithmetic("multiply"), _arithmetic("multiply", True)
    __mod__, __rmod__ = _arithmetic("%"), _arithmetic("%", True)
    __floordiv__, __rfloordiv__ = _arithmetic("//"), _arithmetic("//", True)
    __lt__, __le__ = _arithmetic("less"), _arithmetic("less_equal")
    __gt__, __ge__ = _arithmetic("greater"), _arithmetic("greater_equal")
    __eq__, __ne__ = _arithmetic("equal"), _arithmetic("not_equal")
    __hash__ = object.__hash__

    def __neg__(self) -> NkiScalar:
        return _apply("subtract", 0, self)


class NkiScalar(VirtualRegister):
    """An int32, uint32 or int64 on the device. Arithmetic, which wraps, gives another."""

    def __init__(self, state: int | None = None, dtype: Any = None, engine: Any = None) -> None:
        super().__init__(state, frozen=True)
        self.dtype = dtypes.as_dtype(dtype or dtypes.int32)
        self.engine = engine  # whose sequencer alone holds it
        self._is_comparison = False

    def __bool__(self) -> bool:
        return self.__index__() != 0

    def expect_number(self, of_32_bits: str = "") -> None:
        if self._is_comparison:
            cores.require(capabilities.SCALAR_ALU, "using the result of a comparison")
        if of_32_bits and self.dtype is dtypes.int64:
            cores.report("misused-scalar", f"{of_32_bits} cannot be int64", "Load an int32")


def scalar_alu(
    data1: NkiScalar | int, data2: NkiScalar | int, op: Any, name: str | None = None
) -> NkiScalar | int:
    cores.require(capabilities.SCALAR_ALU, "nisa.scalar_alu", "+, - and * on scalars")
    if (chosen := getattr(op, "__name__", repr(op))) not in _ALU:
        cores.stop(
            cores.OPERAND, f"scalar_alu: op must be one of nl's {', '.join(_ALU)}, not {chosen}"
        )
    for operand in (data1, data2):
        if not isinstance(operand, Register | int | np.integer):
            cores.stop(cores.OPERAND, f"scalar_alu: it takes scalars and integers, not {operand!r}")
    if isinstance(data1, Register) or isinstance(data2, Register):
        return _apply(chosen, data1, data2, name)
    return _compute(chosen, int(data1), int(data2))


def _compute(op: str, a: int, b: int) -> int:
    if b == 0 and (op in _DIVISIONS or op in _UNLISTED):
        cores.stop(cores.OPERAND, "a device scalar is divided by 0")
    return (_ALU.get(op) or _UNLISTED[op])(a, b)


def _apply(op: str, data1: Any, data2: Any, name: str | None = None) -> NkiScalar:
    scalars = [operand for operand in (data1, data2) if isinstance(operand, NkiScalar)]
    dtype = scalars[0].dtype if scalars else dtypes.int32
    for operand in (data1, data2):
        if isinstance(operand, NkiScalar):
            operand.expect_number("" if op in _OF_ANY_WIDTH else f"an operand of {op}")
            if operand.dtype is not dtype:
                cores.report(
                    "misused-scalar", f"one scalar is {dtype} and the other {operand.dtype}"
                )
        elif isinstance(operand, Register):
            cores.report("register-in-python", _NO_VALUE_YET)
        elif not dtype.low <= operand <= dtype.high:
            cores.report("misused-scalar", f"{operand} does not fit the other operand's {dtype}")
    if op in _UNLISTED and scalars:
        problem = f"AWS lists no {op} among the operators of scalars; the emulator's is Python's"
        cores.report(
            "undocumented-result", problem, "Use nisa.scalar_alu with nl.divide or nl.fmod"
        )
    engine = next((scalar.engine for scalar in scalars if scalar.engine), None)
    result = NkiScalar(None, dtypes.int32 if op in _COMPARISONS else dtype, engine)
    result._is_comparison = op in _COMPARISONS
    _scalar_alu(result, data1, data2, op, name)
    return result


@operands.takes(op="scalar_alu")
def _scalar_alu(
    call: Call, dst: NkiScalar, data1: Any, data2: Any, op: str, name: str | None = None
) -> None:
    """`data1 <op> data2`. nl.divide rounds toward 0, and a comparison gives an int32 0 or 1."""
    a, b = (call.use(x) if isinstance(x, Register) else int(x) for x in (data1, data2))
    call.issue("sync", (), ())
    low, span = dst.dtype.low, 256**dst.dtype.itemsize
    _assign(call, dst, None if a is None or b is None else (_compute(op, a, b) - low) % span + low)


def _superseded(name: str, instead: str) -> None:
    cores.deprecated(capabilities.SCALAR_ALU, f"nisa.{name}", instead)


def register_alloc(x: int | None = None) -> VirtualRegister:
    """A new register, which holds `x` if that is given."""
    _superseded("register_alloc", "nisa.scalar_load")
    return VirtualRegister(None if x is None else _constant("register_alloc", x))


@operands.takes(named=False)
def register_move(call: Call, dst: VirtualRegister, src: int | VirtualRegister) -> None:
    """Put a constant, or another register's value, in a register."""
    _superseded(call.op, "arithmetic on scalars")
    _expect_writable(call, dst)
    value = call.use(src) if isinstance(src, VirtualRegister) else _constant(call.op, src)
    call.issue("sync", (), ())
    _assign(call, dst, value)


@operands.takes(named=False, src=_ELEMENT)
def register_load(call: Call, dst: VirtualRegister, src: Tensor) -> None:
    """Put a tensor's one element in a register."""
    _superseded(call.op, "nisa.scalar_load")
    _expect_writable(call, dst)
    _load(call, dst, src)


@operands.takes(named=False, dst=_ELEMENT)
def register_store(call: Call, dst: Tensor, src: VirtualRegister) -> None:
    """Write a register's value to a tensor of one element."""
    _superseded(call.op, "nisa.scalar_store")
    _store(call, dst, src)


def scalar_load(src: Tensor, engine: objects.engine | None = None) -> NkiScalar:
    dtype = getattr(src, "dtype", None)
    scalar = NkiScalar(None, dtype if dtype in _SCALAR_ELEMENT.dtypes else None, engine)
    _scalar_load(scalar, src, engine)
    return scalar


@operands.takes(needs=capabilities.DEVICE_SCALARS, op="scalar_load", src=_SCALAR_ELEMENT)
def _scalar_load(call: Call, dst: NkiScalar, src: Tensor, engine: objects.engine | None) -> None:
    """A tensor's one element, as a scalar. With `engine`, only that engine's sequencer holds it."""
    _check_scalar_access(call, src, engine)
    _load(call, dst, src)


scalar_alu.__doc__, scalar_load.__doc__ = _scalar_alu.__doc__, _scalar_load.__doc__


@operands.takes(needs=capabilities.DEVICE_SCALARS, named=False, dst=_SCALAR_ELEMENT)
def scalar_store(
    call: Call, dst: Tensor, value: NkiScalar, engine: objects.engine | None = None
) -> None:
    """Write a scalar to a tensor of one element, of the scalar's dtype."""
    if not isinstance(value, NkiScalar):
        problem = f"value must come from nisa.scalar_load, not be {value!r}"
        call.stop(cores.OPERAND, f"{problem}. Write a constant with nisa.memset")
    _check_scalar_access(call, dst, engine)
    if not call.core.pinned_stack:  # once, and not for each iteration
        value.expect_number()
    if value.dtype is not dst.dtype:
        call.broke(
            "misused-scalar", f"value is {value.dtype} and dst {dst.dtype}", "Give both one dtype"
        )
    if value.engine not in (None, engine):
        call.broke("misused-scalar", f"only {value.engine} holds value", "Pass that as engine")
    _store(call, dst, value)


def _check_scalar_access(call: Call, tensor: Tensor, engine: Any) -> None:
    if capabilities.uses_parser(call.core.settings.nki_version):
        call.broke("misused-scalar", "NKI_COMPILER_FRONTEND=custom has no scalars", "Unset it")
    if engine is not None or tensor.dtype is dtypes.uint32:
        operands.expect_available(
            call, capabilities.SCALAR_ALU, "engine=" if engine else "a uint32 scalar"
        )
    if engine is not None:
        operands.choose_engine(call, engine, SEQUENCERS)


def device_value(value: int) -> VirtualRegister:
    """For what the device knows by itself. NKI 0.7 announced that these would become scalars."""
    return NkiScalar(value) if cores.has(capabilities.SCALAR_ALU) else VirtualRegister(value)


def _constant(op: str, value: Any) -> int:
    if not isinstance(value, int | np.integer) or not -(2**31) <= value < 2**32:
        cores.stop(cores.OPERAND, f"{op}: a register takes a 32-bit integer, not {value!r}")
    return int(value)


def _expect_writable(call: Call, register: Any) -> None:
    if not isinstance(register, VirtualRegister):
        problem = f"dst must come from nisa.register_alloc, not be {register!r}"
        call.stop(cores.OPERAND, f"{problem}. From NKI 0.7, use nisa.scalar_load instead")
    if register.frozen:
        call.broke("read-only-register", "dst is read-only, as a loop's index is")


def _expect_one_element(call: Call, **tensors: Tensor) -> None:
    for label, tensor in tensors.items():
        if tensor.size != 1:
            call.stop(cores.OPERAND, f"{label} must have one element, not shape {tensor.shape}")
        if not tensor.dtype.is_integer:
            call.broke(
                "undocumented-result",
                f"{label} is {tensor.dtype}, and the docs do not say whether a register converts "
                "it. The emulator moves the bits. Go through an int32 tile",
            )


def _bits(values: np.ndarray) -> np.ndarray:
    return values if values.dtype.kind in "iu" else values.view(f"i{values.itemsize}")


def _assign(call: Call, register: VirtualRegister, value: int | None) -> None:
    register.assign(value, (call._position,))


def _load(call: Call, dst: VirtualRegister, src: Tensor) -> None:
    _expect_one_element(call, src=src)
    if src._space == "sbuf" and src._region.indirect == "scalar":
        call.broke("compute-at-run-time-offset", "src lies at a run-time offset in SBUF")
    computes = call.issue("sync", (src,), ())
    _assign(call, dst, _bits(call.read(src)).item() if computes else None)


def _store(call: Call, dst: Tensor, src: Any) -> None:
    _expect_one_element(call, dst=dst)
    if dst._space == "sbuf":
        call.broke(
            "register-store-to-sbuf", "dst is in SBUF, but this chip stores registers only to HBM"
        )
    if not isinstance(src, VirtualRegister):
        call.stop(cores.OPERAND, f"src must be a register, not {src!r}")
    value = call.use(src)
    if call.issue("sync", (), (dst,), value=value):
        low_bits = np.array(value, np.int64).astype(f"i{dst.dtype.itemsize}")
        call.write(dst, low_bits.view(dst.dtype.storage))
