"""`NkiTensor`: indexing, views, and what Python's operators meet on it."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn, TypeVar, cast

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.platform.capabilities import Scope
from workbench.core.trace import ON_CHIP
from workbench.core.values.dtypes import NUMBERS, as_dtype
from workbench.emulator.frontends.nki.late_views import late_view
from workbench.emulator.frontends.nki.lowering import assign, reshape_across_partitions
from workbench.emulator.frontends.nki.namespaces import submodule
from workbench.emulator.isa.registers import VirtualRegister
from workbench.emulator.machine import layout
from workbench.emulator.machine.cores import OPERAND, inside_kernel, report, require, stop
from workbench.emulator.machine.layout import LayoutError, dimension, whole_number, whole_numbers
from workbench.emulator.machine.memory import Indirection, Tensor
from workbench.emulator.machine.objects import INPUT_HBM, DynamicSlice, MemoryRegion, NKIObject
from workbench.emulator.rules import view_rules


def _operator(name: str, reverse: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        report(
            "python-on-tensor",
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
        cure = "Pass it as an operand or a scalar_offset, or load it with nisa.scalar_load"
        if self.size != 1 or not self._has_values() or (kind is int and not self.dtype.is_integer):
            stop("values-in-python", problem, cure)
        report("values-in-python", problem, cure)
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
                "values-in-python", problem, "Call nl.equal or nl.not_equal, and choose by nl.where"
            )
        elif isinstance(other, PythonOperators) and other is not self and inside_kernel():
            report("tensor-as-condition", "two tensors are never equal, whatever their values")
        return self is other

    def __bool__(self) -> bool:
        if self.size == 1 and inside_kernel():
            report("tensor-as-condition", "a tensor is always true, whatever its value")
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
        stop("python-on-tensor", "Python's // does not work on tensors", advice)

    def __array_ufunc__(self, ufunc: np.ufunc, *args: Any, **kwargs: Any) -> NoReturn:
        problem = f"NumPy's {ufunc.__name__} cannot compute on a tensor of the device"
        stop("python-on-tensor", problem)

    T = transpose = _absent("nl.transpose(x) on chip, or nl.load_transpose2d(x) from HBM")
    astype = to = _absent("nl.copy(x, dtype=...) to convert, or x.view(dtype) to keep the bits")
    broadcast_to = expand = _absent("nl.broadcast_to(x, shape), or x.broadcast(dim, size)")
    sum = mean = max = min = _absent("the function of nki.language, as in nl.sum(x, axis=1)")


F = TypeVar("F", bound=Callable[..., Any])

_MEMORY_REGIONS = {region.value: region for region in MemoryRegion}
_ALL = slice(None)


def _view_method(needs: Scope | None = None) -> Callable[[F], F]:
    """Turns a `LayoutError` into a finding, and notes a method that this NKI version lacks."""

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def view(self: NkiTensor, *args: Any, **kwargs: Any) -> Any:
            if needs and inside_kernel():
                require(needs, f".{method.__name__}()", "indexing or .ap()")
            try:
                return method(self, *args, **kwargs)
            except LayoutError as error:
                problem = str(error)
            stop(OPERAND, f".{method.__name__}() of {self._describe()}: {problem}")

        return cast(F, view)

    return decorate


class NkiTensor(Tensor, PythonOperators):
    """A view of SBUF, PSUM or HBM. On chip, dimension 0 runs across partitions."""

    @property
    def buffer(self) -> MemoryRegion:
        if self._region.buffer.role == "input" and self._storage.machine.settings.lnc == 1:
            return INPUT_HBM
        return _MEMORY_REGIONS[self._space]

    @property
    def data(self) -> NkiTensor:
        """The tensor itself, so that it can stand where a grid of tiles does."""
        return self

    def __repr__(self) -> str:
        return f"NkiTensor(shape={self.shape}, dtype={self.dtype}, buffer={self._space})"

    def __str__(self) -> str:
        return f"{self!r}\n{self._elements()}" if self._has_values() else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """A copy of the present values, for a debugger. The device has nothing like it."""
        problem = f"NumPy is given {self._describe()}, which has no values until the device runs"
        if not self._has_values():
            stop("values-in-python", problem)
        if inside_kernel():
            report("values-in-python", problem)
        return np.array(self._elements(), dtype)

    def _first_is_fixed(self) -> bool:
        if self._region.indirect == "free":
            raise LayoutError("a view made by .indirect() can only be passed to an instruction")
        return self._space in ON_CHIP or self._region.indirect == "vector"

    def _free_dim(self, dim: Any, extra: int = 0) -> int:
        """`dim` counted from the front, which must not be the partition dimension."""
        index = dimension(dim, self.ndim + extra)
        if self._first_is_fixed() and index == 0:
            raise LayoutError(view_rules.PARTITIONS_STAY)
        return index

    def get_pattern(self) -> list[list[int]]:
        """The `[stride, count]` pairs that `ap` takes."""
        return [[stride, count] for stride, count in zip(self.strides, self.shape, strict=True)]

    def __getitem__(self, key: Any) -> NkiTensor:
        keys = key if type(key) is tuple else (key,)
        old_shape, old_strides, offset = self.shape, self._region.strides, self._region.offset
        on_chip = self._space in ON_CHIP
        if len(keys) > len(old_shape) or self._indirection is not None:
            keys = view_rules.full_keys(self, keys)
        shape, strides, indirection, empty = [], [], None, None
        for dim, part in enumerate(keys):
            extent, stride = old_shape[dim], old_strides[dim]
            if type(part) is builtins.slice:
                start = 0 if part.start is None else part.start
                stop = extent if part.stop is None else part.stop
                plain = part.step is None and type(start) is int and type(stop) is int
                if plain and 0 <= start < stop <= extent:
                    count, step = stop - start, 1
                else:
                    start, count, step = view_rules.slice_bounds(self, dim, part)
            elif type(part) is range and part.step > 0 and part.start >= 0:  # nl.affine_range's
                part = builtins.slice(part.start, max(part.stop, 0), part.step)
                return self[(*keys[:dim], part, *keys[dim + 1 :])]
            elif part is Ellipsis:
                return self[view_rules.full_keys(self, keys)]
            else:
                window = type(part) is DynamicSlice
                start, count, step = (part.start, part.size, 1) if window else (part, 1, 1)
                if isinstance(start, NkiTensor | VirtualRegister):
                    what, instead = "a run-time index in []", ".ap(scalar_offset=...)"
                    require(capabilities.RUN_TIME_SUBSCRIPTS, what, instead)
                    indirection, start = self._run_time_index(dim, start, count, indirection), 0
                elif not (
                    type(start) is type(count) is int and 0 <= start < start + count <= extent
                ):
                    start, count = view_rules.index_bounds(self, dim, part)
                if not (window or (on_chip and dim == 0)):
                    offset += start * stride
                    continue
            offset += start * stride
            if not count:
                empty = dim
            shape.append(count)
            strides.append(stride * step)
        shape += old_shape[len(keys) :]
        strides += old_strides[len(keys) :]
        view = self._restride(shape, strides, offset, None, indirection)
        if empty is not None and view._fault is None:
            view._fault = view_rules.emptiness(self, empty, keys[empty])
        return view

    def __setitem__(self, key: Any, value: Any) -> None:
        assign(self[key], value)

    def _run_time_index(
        self, dim: int, index: Any, count: int, earlier: Indirection | None = None
    ) -> Indirection:
        if earlier or self._indirection:
            self._refuse(view_rules.ONE_INDEX)
        if dim == 0 and self._space in ON_CHIP:
            self._refuse("a run-time index cannot choose partitions. Index a free dimension")
        if not 1 <= count <= self.shape[dim]:
            problem = f"a window of {count} does not fit dimension {dim}"
            stop("access-out-of-bounds", f"{problem}, of size {self.shape[dim]}")
        view_rules.check_index(self, "scalar", index, dim)
        return Indirection("scalar", index, self.strides[dim], self.shape[dim] - count)

    @_view_method(capabilities.VIEW_METHODS)
    def slice(self, dim: int, start: int, end: int, step: int = 1) -> NkiTensor:
        """Elements `start` up to `end` of one dimension."""
        start, end, step = whole_numbers("(start, end, step)", (start, end, step))
        if step < 1:
            raise LayoutError(f"step must be at least 1, not {step}")
        if start < 0 or end < 0:
            stop(
                "access-out-of-bounds", f".slice() takes no negative bounds, such as {start}:{end}"
            )
        return self[(_ALL,) * dimension(dim, self.ndim) + (builtins.slice(start, end, step),)]

    @_view_method(capabilities.VIEW_METHODS)
    def select(self, dim: int, index: int | NkiTensor | VirtualRegister) -> NkiTensor:
        """One element of a dimension, which is removed. `index` may be a (1, 1) tile."""
        dim = dimension(dim, self.ndim)
        if isinstance(index, NkiTensor | VirtualRegister):
            indirection = self._run_time_index(dim, index, 1)
            return self._restride(*self._layout.splice(dim, dim + 1, (), ()), None, indirection)
        if whole_number("index", index) < 0:
            stop("access-out-of-bounds", f".select() takes no negative index, such as {index}")
        return self[(_ALL,) * dim + (index,)]

    @_view_method(capabilities.VIEW_METHODS)
    def permute(self, dims: tuple[int, ...]) -> NkiTensor:
        """The dimensions in the order `dims`."""
        order = whole_numbers("dims", dims)
        result = layout.permute(self._layout, order)
        if self._first_is_fixed() and order[0] != 0:
            raise LayoutError(view_rules.PARTITIONS_STAY)
        return self._restride(*result)

    @_view_method(capabilities.VIEW_METHODS)
    def broadcast(self, dim: int, size: int) -> NkiTensor:
        """A dimension of size 1, repeated `size` times."""
        dim, size = self._free_dim(dim), whole_number("size", size)
        if self.shape[dim] != 1 or size < 1:
            raise LayoutError(f"dimension {dim} must have size 1 to be repeated {size} times")
        view = self._restride(*self._layout.splice(dim, dim + 1, (size,), (0,)))
        self._storage.check_view_size(view._region)
        return view

    @_view_method(capabilities.VIEW_METHODS)
    def expand_dim(self, dim: int) -> NkiTensor:
        """With a new dimension of size 1 at `dim`."""
        return self._expand(self._free_dim(dim, 1))

    def _expand(self, dim: int) -> NkiTensor:
        stride = self.strides[dim] * self.shape[dim] if dim < self.ndim else 1
        return self._restride(*self._layout.splice(dim, dim, (1,), (stride,)))

    @_view_method(capabilities.VIEW_METHODS)
    def squeeze_dim(self, dim: int) -> NkiTensor:
        """Without dimension `dim`, which has size 1."""
        dim = self._free_dim(dim)
        if self.shape[dim] != 1:
            raise LayoutError(f"dimension {dim} has size {self.shape[dim]}, not 1")
        return self._restride(*self._layout.splice(dim, dim + 1, (), ()))

    @_view_method(capabilities.VIEW_METHODS)
    def reshape_dim(self, dim: int, shape: tuple[int, ...]) -> NkiTensor:
        """With dimension `dim` split into `shape`, of which one size may be -1."""
        sizes = whole_numbers("shape", shape)
        dim = dimension(dim, self.ndim) if len(sizes) == 1 else self._free_dim(dim)
        return self._restride(*layout.split(self._layout, dim, sizes))

    @_view_method(capabilities.VIEW_METHODS)
    def flatten_dims(self, start_dim: int, end_dim: int) -> NkiTensor:
        """With dimensions `start_dim` to `end_dim`, both included, merged into one."""
        first, last = self._free_dim(start_dim), dimension(end_dim, self.ndim)
        return self._restride(*layout.merge(self._layout, first, last))

    @_view_method()
    def reshape(self, shape: tuple[int, ...]) -> NkiTensor:
        """The same elements in a new shape, where that needs no copy."""
        sizes = layout.infer(whole_numbers("shape", shape), self.size)
        kept = self._first_is_fixed()
        if kept and sizes[0] != self.shape[0]:
            return reshape_across_partitions(self, sizes)
        return self._restride(*layout.reshape(self._layout, sizes, kept))

    @_view_method(capabilities.VIEW_METHODS)
    def rearrange(
        self,
        src_pattern: tuple[Any, ...],
        dst_pattern: tuple[Any, ...],
        fixed_sizes: dict[str, int] | None = None,
    ) -> NkiTensor:
        """Split, reorder and merge dimensions by name. A tuple of names is one dimension."""
        result = layout.rearrange(self._layout, src_pattern, dst_pattern, fixed_sizes or {})
        first = (self.shape[0], self.strides[0])
        if self._first_is_fixed() and (result.shape[0], result.strides[0]) != first:
            raise LayoutError(view_rules.PARTITIONS_STAY)
        return self._restride(*result)

    @_view_method()
    def view(self, dtype: Any) -> NkiTensor:
        """The same bits as another dtype. The last dimension scales with the element size."""
        new = as_dtype(dtype)
        if self._indirection is not None:
            raise LayoutError("an indirect view cannot change its dtype. Take the view first")
        return self._restride(
            *layout.reinterpret(self._layout, self.dtype.itemsize, new.itemsize), new
        )

    reinterpret_cast = view

    @_view_method(capabilities.VIEW_METHODS)
    def vector_select(self, dim: int, vector_offset: NkiTensor) -> NkiTensor:
        """The rows of an HBM tensor that `vector_offset` names, one for each partition."""
        view_rules.check_index(self, "vector", vector_offset, dim)
        if self.dtype != (stored := self._region.buffer.dtype):
            report("gather-from-recast-view", f"this view of a {stored} tensor is {self.dtype}")
        rows = self._layout.splice(0, 1, (vector_offset.size,), (0,))
        indirection = Indirection("vector", vector_offset, self.strides[0], self.shape[0] - 1)
        return self._restride(*rows, None, indirection)

    @_view_method(capabilities.VIEW_METHODS)
    def indirect(self, index: NkiTensor, num_elem: int | None = None) -> NkiTensor:
        """The columns of a tile at the offsets in `index`, to gather from or scatter to (trn3)."""
        view_rules.check_index(self, "free", index)
        count = index.size if num_elem is None else whole_number("num_elem", num_elem)
        if count < 1:
            raise LayoutError(f"num_elem must be at least 1, not {count}")
        columns = layout.merge(self._layout, 1, self.ndim - 1)
        indirection = Indirection("free", index, columns.strides[1], columns.shape[1] - 1)
        return self._restride(*columns.splice(1, 2, (count,), (0,)), None, indirection)

    @_view_method()
    def ap(
        self,
        pattern: list[list[int]],
        offset: int | None = None,
        scalar_offset: NkiTensor | VirtualRegister | None = None,
        vector_offset: NkiTensor | None = None,
        indirect_dim: int = 0,
        dtype: Any = None,
        partition_axes: Any = None,
    ) -> NkiTensor:
        """Any `[stride, count]` pattern over the buffer, `offset` elements into this view.

        From NKI 0.8 a stride or a count may be a scalar, and `partition_axes` may number several
        rows that step across partitions.
        """
        new = self.dtype if dtype is None else as_dtype(dtype)
        rows = layout.pattern_rows(pattern, VirtualRegister)
        indices = scalar_offset, vector_offset, indirect_dim
        if (late := late_view(self, rows, offset or 0, indices, new, partition_axes)) is not None:
            return cast(NkiTensor, late)
        sizes = (self.dtype.itemsize, new.itemsize)
        start = layout.rescale(self.offset, *sizes, "the view's offset")
        result = layout.from_pattern(rows, start + whole_number("offset", offset or 0))
        indirection = None
        if scalar_offset is not None and vector_offset is not None:
            raise LayoutError("pass scalar_offset or vector_offset, not both")
        if (index := scalar_offset if vector_offset is None else vector_offset) is not None:
            kind = "scalar" if vector_offset is None else "vector"
            dim = dimension(indirect_dim, self.ndim)
            view_rules.check_index(self, kind, index, dim)
            step = layout.rescale(self.strides[dim], *sizes, f"the stride of dimension {dim}")
            indirection = Indirection(kind, index, step)
            if result.offset < 0:
                report("negative-offset", f".ap() has a constant offset of {result.offset}")
        elif self._indirection is not None:
            indirection = replace(self._indirection, last=None)
        if indirection is not None and indirection.kind == "vector":
            result = result.splice(0, 1, result.shape[:1], (0,))
        if self._space in ON_CHIP:
            result = view_rules.partition_pattern(self, result, new)
        view = self._restride(*result, new, indirection)
        view._fault = view_rules.overrun(view, pattern)
        if view._fault is None:
            self._storage.check_view_size(view._region)
        return view
