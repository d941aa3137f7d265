"""Copies and fills within SBUF and PSUM."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.rules import Rule
from workbench.core.values import dtypes
from workbench.emulator.machine.calls import enums
from workbench.emulator.machine.calls.call import Call
from workbench.emulator.machine.cores.availability import has
from workbench.emulator.machine.cores.faults import OPERAND, UNDEFINED
from workbench.emulator.machine.memory.psum_history import record_zeroing
from workbench.emulator.machine.memory.tensor import Tensor
from workbench.emulator.numerics import casts
from workbench.emulator.numerics.operand_values import read_like
from workbench.emulator.rules.operands import (
    TWO_IN_PSUM,
    choose_engine,
    expect_one_in_sbuf,
    tiles_among,
)
from workbench.emulator.rules.placement import check_scalar_scatter, gathers
from workbench.emulator.rules.signature import ANY_DTYPE, Number, Tile, takes

__all__ = ["memset", "tensor_copy", "tensor_copy_predicated"]


SCALAR_COPY = Rule(
    "copy-on-scalar-engine",
    "invalid-operand",
    "tensor_copy is given the Scalar engine",
    "Use the Vector engine, or nisa.activation with nl.copy, which goes through float32",
)
FLOAT_INTO_INTEGERS = Rule(
    "memset-float-into-integers",
    "wont-compile",
    "memset fills an integer tile with a float. From NKI 0.7 a whole number such as 2.0 will do",
    "Pass an int",
)
NARROW_PSUM_FILL = Rule(
    "narrow-psum-fill",
    "NCC_IBIR441",
    "memset fills a PSUM tile whose elements are narrower than 4 bytes",
    "Leave it out: a transpose, or a matmul with accumulate=False, overwrites the tile",
)

_ANY = Tile(dtypes=ANY_DTYPE)


@takes(SCALAR_COPY, dst=_ANY, src=Tile(dtypes=ANY_DTYPE, like="dst"))
def tensor_copy(
    call: Call,
    dst: Tensor,
    src: Tensor,
    engine: enums.engine = enums.engine.unknown,
    name: str | None = None,
) -> None:
    """Copy a tile: bit for bit between equal dtypes, otherwise through float32."""
    allowed: tuple[str, ...] = ("vector", "scalar")
    if "psum" not in (dst._space, src._space) and not gathers(dst, src):
        allowed += ("gpsimd",)
    chosen = choose_engine(call, engine, allowed)
    bit_exact = chosen != "scalar" or capabilities.BIT_EXACT_SCALAR_COPY.on(call.core.target)
    if not bit_exact:
        call.broke(SCALAR_COPY, f"the Scalar engine of {call.core.target.name} has no tensor_copy")
    elif chosen == "scalar":
        check_scalar_scatter(call, dst)
    if call.issue(chosen, (src,), (dst,), name):
        values = read_like(call, src, dst)
        call.write(dst, casts.convert(call, values, src.dtype, dst.dtype, bit_exact))


@takes(FLOAT_INTO_INTEGERS, NARROW_PSUM_FILL, dst=_ANY, value=Number())
def memset(
    call: Call,
    dst: Tensor,
    value: float,
    engine: enums.engine = enums.engine.unknown,
    name: str | None = None,
) -> None:
    """Fill a tile with a constant of its own kind."""
    allowed = ("vector",) if dst._space == "psum" else ("vector", "gpsimd")
    chosen = choose_engine(call, engine, allowed)
    if dst.dtype.is_packed and value != 0:
        call.stop(OPERAND, f"a {dst.dtype} tile can be set only to 0, not to {value}")
    is_float = not isinstance(value, int | np.integer | np.bool_)
    if dst.dtype.is_integer and is_float:
        if float(value).is_integer() and has(capabilities.WHOLE_FLOAT_MEMSET):
            value = int(value)
        else:
            call.broke(FLOAT_INTO_INTEGERS, f"value is the float {value} and dst is {dst.dtype}")
    if dst._space == "psum" and dst.dtype.itemsize < 4:
        call.broke(NARROW_PSUM_FILL, f"dst is a {dst.dtype} tile in PSUM")
    if dst._space == "psum" and value == 0:
        record_zeroing(call.core, dst)
    if call.issue(chosen, (), (dst,), name, zero=bool(value == 0)):
        call.write(dst, _constant(call, value, dst.dtype))


def _constant(call: Call, value: Any, dtype: dtypes.DType) -> np.ndarray:
    if dtype.is_packed:
        return np.zeros((), dtype.storage)
    if not (dtype.is_integer and isinstance(value, int | np.integer)):
        return casts.from_number(call, value, dtype)
    if not dtype.low <= value <= dtype.high:
        call.broke(
            UNDEFINED,
            f"{value} is outside {dtype}, {dtype.low} to {dtype.high}. The docs do not say whether "
            "it wraps or saturates; the emulator keeps its low bits. Pass a value in range",
        )
    return np.array(int(value) % 2**32).astype(dtype.storage)


@takes(
    TWO_IN_PSUM,
    dst=_ANY,
    src=Tile(dtypes=ANY_DTYPE, like="dst", dtype_of="dst", or_number=True),
    predicate=Tile(dtypes=dtypes.PREDICATES, like="dst"),
)
def tensor_copy_predicated(
    call: Call,
    dst: Tensor,
    src: float | Tensor,
    predicate: Tensor,
    reverse_pred: bool = False,
    name: str | None = None,
) -> None:
    """Copy `src`, a tile or a constant, where `predicate` is not zero. The rest of `dst` stays."""
    expect_one_in_sbuf(call, src=src, predicate=predicate)
    if not call.issue("vector", tiles_among(src, predicate), (dst,), name):
        return
    chosen = (read_like(call, predicate, dst) != 0) != bool(reverse_pred)
    if isinstance(src, Tensor):
        values = casts.convert(call, read_like(call, src, dst), src.dtype, dst.dtype)
    else:
        values = _constant(call, src, dst.dtype)
    call.write(dst, np.where(chosen, values, call.read(dst)))
