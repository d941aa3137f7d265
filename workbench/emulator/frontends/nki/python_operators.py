"""What Python's operators and NumPy's habits meet on a tensor. NKI has none of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from workbench.core.rules import Rule
from workbench.core.values.dtypes import NUMBERS
from workbench.emulator.frontends.nki.namespaces import submodule
from workbench.emulator.machine.cores.faults import VALUES_IN_PYTHON
from workbench.emulator.machine.cores.objects import NKIObject
from workbench.emulator.machine.cores.running import inside_kernel, report, stop

PYTHON_ON_TENSOR = Rule(
    "python-on-tensor",
    "wont-compile",
    "Python's operators or NumPy's functions work on a tensor",
    "Call the function of nki.language, or an instruction of nki.isa",
)
TENSOR_AS_CONDITION = Rule(
    "tensor-as-condition",
    "value-test",
    "Python tests the truth of a tensor of one element, or compares two tensors by `==`",
    "To test for an argument, write `is None`. To choose by a value, use nl.where or a device loop",
    inherent="Python looks at the object and not at its values, which the device has not yet",
    runs=True,
)


def _operator(name: str, reverse: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        report(
            PYTHON_ON_TENSOR,
            "Python's operators do not work on tensors",
            f"Call nl.{name}, or an instruction of nki.isa. To choose by a tensor's values, use "
            "nl.where or a device loop",
        )
        # That module is built on the tensor, so it is looked up only now.
        function = getattr(submodule("nki.language"), name)
        return function(*(operands[::-1] if reverse else operands))

    return method


def _both_ways(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), _operator(name, reverse=True)


def _conversion(kind: type) -> Callable[..., Any]:
    def method(self: Any) -> Any:
        problem = (
            f"a tensor has no value until the device runs, so it cannot be a Python {kind.__name__}"
        )
        cure = "Pass it as an operand or a scalar_offset, or load it with nisa.register_load"
        if self.size != 1 or not self._has_values() or (kind is int and not self.dtype.is_integer):
            stop(VALUES_IN_PYTHON, problem, cure)
        report(VALUES_IN_PYTHON, problem, cure)
        return kind(self._elements().item())

    return method


def _absent(advice: str) -> Any:
    def explain(self: Any) -> NoReturn:
        raise AttributeError(f"an NKI tensor is not a NumPy array or a torch tensor. Use {advice}")

    return property(explain)


class PythonOperators(NKIObject):
    """`==` and truth keep Python's meaning, as kernels use them to test optional arguments."""

    size: Any
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, (*NUMBERS, np.ndarray)) and inside_kernel():
            problem = "this compares the tensor itself and not its values, so they are never equal"
            report(
                VALUES_IN_PYTHON, problem, "Call nl.equal or nl.not_equal, and choose by nl.where"
            )
        elif isinstance(other, PythonOperators) and other is not self and inside_kernel():
            report(TENSOR_AS_CONDITION, "two tensors are never equal, whatever their values")
        return self is other

    def __bool__(self) -> bool:
        if self.size == 1 and inside_kernel():
            report(TENSOR_AS_CONDITION, "a tensor is always true, whatever its value")
        return True

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __mod__, __rmod__ = _both_ways("mod")
    __pow__, __rpow__ = _both_ways("power")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("left_shift")
    __rshift__, __rrshift__ = _both_ways("right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("invert")
    __matmul__ = _operator("matmul")
    __index__, __float__ = _conversion(int), _conversion(float)
    __iter__ = None

    def __floordiv__(self, divisor: Any) -> NoReturn:
        advice = "Use nl.right_shift for a power of two, or nl.floor of a product in float32"
        stop(PYTHON_ON_TENSOR, "Python's // does not work on tensors", advice)

    def __array_ufunc__(self, ufunc: np.ufunc, *args: Any, **kwargs: Any) -> NoReturn:
        problem = f"NumPy's {ufunc.__name__} cannot compute on a tensor of the device"
        stop(PYTHON_ON_TENSOR, problem)

    T = transpose = _absent("nl.transpose(x) on chip, or nl.load_transpose2d(x) from HBM")
    astype = to = _absent("nl.copy(x, dtype=...) to convert, or x.view(dtype) to keep the bits")
    broadcast_to = expand = _absent("nl.broadcast_to(x, shape), or x.broadcast(dim, size)")
    sum = mean = max = min = _absent("the function of nki.language, as in nl.sum(x, axis=1)")
