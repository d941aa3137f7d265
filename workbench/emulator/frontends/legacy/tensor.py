"""The tensor that legacy kernels see: subscripts, assignment, operators and a few methods."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np

from workbench.emulator.frontends.legacy.grid import current_program, flushed_program
from workbench.emulator.frontends.legacy.language import creation, elementwise
from workbench.emulator.frontends.legacy.language.creation import parse_shape
from workbench.emulator.frontends.legacy.language.elementwise import combine
from workbench.emulator.frontends.legacy.tensors import results
from workbench.emulator.frontends.legacy.tensors.indices import Index, Mask
from workbench.emulator.frontends.legacy.tensors.operands import operator_of, tile_of
from workbench.emulator.frontends.legacy.tensors.subscripts import ShiftedTile, subscript
from workbench.emulator.frontends.legacy.tensors.view import View, machine_dtype, numpy_dtype
from workbench.emulator.frontends.nki.lowering import is_number
from workbench.emulator.machine import layout
from workbench.emulator.machine.cores import OPERAND, stop
from workbench.emulator.machine.objects import INPUT_HBM, MemoryRegion
from workbench.emulator.numerics.operators import name_of


def _operator(name: str, reverse: bool = False) -> Callable[..., Any]:
    def method(self: Tensor, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        x, y = (other, self) if reverse else (self, other)
        return combine(name, x, y, across_partitions=False)

    return method


def _operators(name: str) -> tuple[Callable[..., Any], ...]:
    """The operator with the tensor on the left, on the right, and updated in place."""

    def in_place(self: Tensor, other: Any) -> Tensor:
        held = current_program().held
        if not (name == "add" and held and held.take(self, other, adds=True)):
            self._assign(combine(name, self, other, across_partitions=False), is_ours=True)
        return self

    return _operator(name), _operator(name, reverse=True), in_place


class Tensor(View):
    """A tensor in HBM, or a tile or blocks of tiles on chip."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"tensor(shape={self.shape}, dtype={self._dtype}, buffer={self._memory.space})"

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self._dtype)

    @property
    def itemsize(self) -> int:
        return self._dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def name(self) -> str:
        return self._memory.name

    @property
    def buffer(self) -> MemoryRegion:
        space = self._memory.space
        return INPUT_HBM if space == "shared_hbm" else MemoryRegion[space]

    def __len__(self) -> int:
        return self.shape[0]

    __iter__ = None

    def __bool__(self) -> NoReturn:
        stop("legacy-branch-on-tensor", f"this tests the truth of {self._describe()}")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """The machine's tile reports this, as a kernel's Python has no values on a device."""
        flushed_program()
        return np.array(self._as_tile()._read(), dtype).reshape(self.shape)

    def __getitem__(self, key: Any) -> Self:
        if not isinstance(key, Mask | bool | np.bool_):
            return subscript(self, key)
        view = subscript(self, ...)
        mask: Any = key
        view._mask = mask if self._mask is None else mask & self._mask
        return view

    def __setitem__(self, key: Any, value: Any) -> None:
        dst = subscript(self, key)
        if not dst._is_same_view(value):  # as after `t[i] += x`, which has done the work
            dst._assign(value)

    def _assign(self, value: Any, is_ours: bool = False) -> None:
        if is_number(value):
            flushed_program()
            results.fill(self, value)
        elif not ((held := current_program().held) and held.take(self, value, is_ours=is_ours)):
            tile = tile_of(value, "the value")
            flushed_program()
            results.copy(self._as_tile(), tile)

    def assert_shape(self, shape: Any) -> Self:
        assert self.shape == tuple(shape), f"the tensor has shape {self.shape}, not {tuple(shape)}"
        return self

    as_tile = View._as_tile
    broadcast_to, expand_dims = creation.broadcast_to, creation.expand_dims

    def astype(self, dtype: Any) -> View:
        """A copy in another dtype."""
        return creation.copy(self, dtype=dtype)

    def reshape(self, shape: Any, *more: int) -> Self:
        """The same elements in a new shape. On chip, the partition dimension stays as it is."""
        try:
            sizes = layout.infer(parse_shape((shape, *more) if more else shape)[0], self.size)
        except layout.LayoutError as error:
            stop(OPERAND, f"{self._describe()} cannot be reshaped: {error}")
        view = self._reshaped(sizes)
        if view is None:
            stop(OPERAND, f"{self._describe()} cannot take shape {sizes} without a copy")
        if self._on_chip:
            blocks = math.prod(self.shape[: self._partition_axis])
            partitions = self.shape[self._partition_axis]
            axes = [
                a for a, n in enumerate(sizes) if (math.prod(sizes[:a]), n) == (blocks, partitions)
            ]
            if not axes:
                stop(OPERAND, f"shape {sizes} does not keep the {partitions} partitions of a tile")
            view._partition_axis = axes[0]
        return view

    def view(self, dtype: Any) -> Self:
        """The same bits as another dtype. The last dimension scales with the element size."""
        new = machine_dtype(dtype)
        view = subscript(self, ...)
        view._dtype = new
        if new.itemsize != self._dtype.itemsize:
            if self._overhangs or self._gather:
                stop(
                    "not-emulated",
                    "a view that overhangs, or has a tile as index, changes its dtype",
                )
            old = layout.Layout(self.shape, self._strides, self._offset)
            try:
                view.shape, view._strides, view._offset = layout.reinterpret(
                    old, self._dtype.itemsize, new.itemsize
                )
            except layout.LayoutError as error:
                stop(OPERAND, f"{self._describe()} cannot be viewed as {new}: {error}")
        return view

    _add, _, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("mod")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __invert__ = elementwise.negative, elementwise.invert
    __abs__, __matmul__ = vars(elementwise)["abs"], creation.matmul
    __hash__ = object.__hash__

    def __add__(self, other: Any) -> Any:
        if type(other) is Index and self._dtype.is_integer:
            return ShiftedTile(self, other)
        return self._add(other)

    __radd__ = __add__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        """`np.exp(tile)` is `nl.exp(tile)`. This also serves `np.float32(2) * tile`."""
        name = name_of(operator_of(ufunc))
        if name == "floor_divide":
            return combine(name, *args)
        if method != "__call__" or name not in elementwise.__all__:
            stop(OPERAND, f"NumPy's {ufunc.__name__} cannot compute on a tensor. Use nl or nisa")
        function = getattr(elementwise, name)
        return function(*(a[()] if type(a) is np.ndarray else a for a in args), **kwargs)
