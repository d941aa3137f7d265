"""Integers that exist only while the device runs."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from workbench.core.platform.capabilities import uses_parser
from workbench.core.rules import Rule
from workbench.emulator.machine.cores.device_loops import follow_while_statement
from workbench.emulator.machine.cores.faults import NOT_EMULATED, UNWRITTEN_REGISTER
from workbench.emulator.machine.cores.objects import NKIObject
from workbench.emulator.machine.cores.running import current_core, report, stop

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
    if not uses_parser(current_core().options.nki_version):
        cure = f"Use {instead}, or set NKI_COMPILER_FRONTEND=custom"
        report(PARSER_ONLY, f"{what} does not compile from NKI 0.7", cure)


def wrap_int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def _arithmetic(apply: Callable[[int, int], int], reverse: bool = False) -> Callable[..., Any]:
    def method(self: VirtualRegister, other: Any) -> Any:
        if not isinstance(other, VirtualRegister) and not hasattr(other, "__index__"):
            return NotImplemented
        return self._combine(apply, *((other, self) if reverse else (self, other)))

    return method


class VirtualRegister(NKIObject):
    """A run-time integer. `value` is None where it comes from data that the run skipped."""

    def __init__(self, state: int | None = None, frozen: bool = False) -> None:
        self.value = state
        self.frozen = frozen
        self.written = True  # False from a bare `register_alloc()` until something is put in it
        self.after: tuple[int, ...] = ()  # positions of the instructions that gave it its value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'unknown' if self.value is None else self.value})"

    def read(self) -> int | None:
        if not self.written:
            stop(
                UNWRITTEN_REGISTER,
                "this register holds nothing yet. Give register_alloc a value, or fill it with "
                "register_load or register_move first",
            )
        return self.value

    def known(self) -> int:
        """The value, for control flow, which cannot go on without it."""
        value = self.read()
        if value is None:
            stop(
                NOT_EMULATED,
                "this control flow depends on a tensor's data, which an estimate from shapes does "
                "not have. Run the kernel on real inputs and read run.timeline instead",
            )
        return value

    def __bool__(self) -> bool:
        require_parser("a register as a Python condition", "nl.while_loop")
        current_core().machine.step_while()
        goes_on = self.known() != 0
        follow_while_statement(goes_on)
        return goes_on

    def __index__(self) -> int:
        _note_python_use()
        return self.known()

    def _combine(self, apply: Callable[[int, int], int], left: Any, right: Any) -> Any:
        _note_python_use()
        return apply(*(x.known() if isinstance(x, VirtualRegister) else x for x in (left, right)))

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

    def _combine(self, apply: Callable[[int, int], int], left: Any, right: Any) -> NkiScalar:
        a, b = (x.read() if isinstance(x, VirtualRegister) else int(x) for x in (left, right))
        result = NkiScalar(None if a is None or b is None else wrap_int32(int(apply(a, b))), True)
        result.after = tuple({*getattr(left, "after", ()), *getattr(right, "after", ())})
        return result


def _note_python_use() -> None:
    current_core().state["computed_with_register"] = True
    problem = "a register has no value until the device runs, so Python cannot compute with it"
    report(REGISTER_IN_PYTHON, problem)


def back_in_register(offset: Any) -> Any:
    """An integer that Python made of a register is reported already: it gets no second error."""
    follows = isinstance(offset, int) and "computed_with_register" in current_core().state
    return VirtualRegister(offset) if follows else offset
