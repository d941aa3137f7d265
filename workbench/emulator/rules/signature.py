"""An instruction's table of operands and limits, which both checks it and documents it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, Protocol

from workbench.core.findings import ERROR, WARNING, KernelError
from workbench.core.platform.capabilities import Scope
from workbench.core.platform.ops import OPS
from workbench.core.rules import EVERYWHERE, Rule
from workbench.core.trace import ON_CHIP
from workbench.core.values import dtypes
from workbench.core.values.dtypes import DType
from workbench.emulator.machine.calls.call import Call, NkiInstruction, instruction
from workbench.emulator.machine.cores.faults import OPERAND
from workbench.emulator.machine.memory.tensor import Tensor
from workbench.emulator.rules import operands as expect
from workbench.emulator.rules.placement import check_placement, is_plain, report_partition_broadcast

P = ParamSpec("P")

ANY_DTYPE = dtypes.ALL  # where an instruction only moves bits, the packed MX types too

_MEMORIES = {"sbuf": "SBUF", "psum": "PSUM", "private_hbm": "HBM", "shared_hbm": "HBM"}
_COSTS = {
    "matmul": "About one Tensor engine cycle for each element in a partition of moving",
    "dma": "A fixed latency, then the bytes over one DMA engine for each 8 partitions",
    "collective": "The bytes over NeuronLink, and a latency for each hop",
    "barrier": "The wait for the other core",
    "register": "A few cycles of the sequencer",
}


OUTLIVES_LOOP = Rule(
    "tensor-outlives-loop",
    "wont-compile",
    "A tensor that was made in the body of nl.fori_loop or nl.while_loop is used outside it",
    "Allocate it before the loop",
)


class Operand(Protocol):
    def check(self, call: Call, label: str, given: Mapping[str, Any]) -> None: ...


def _check_scope(call: Call, label: str, tile: Tensor) -> None:
    place, _ = tile._region.buffer.loops[-1]
    loop = call.core.machine.trace.loops[place]
    # The cores share a tensor in shared HBM, which bears the loops of the first to make it.
    own = (loop.rank, loop.core) == (call.core.rank, call.core.index)
    if own and loop.kind.endswith("_loop") and place not in dict(call.core.loops):
        call.broke(OUTLIVES_LOOP, f"{label} was made inside the loop at line {loop.stack[0][1]}")


def _either(choices: Iterable[str]) -> str:
    *others, last = dict.fromkeys(choices)
    return f"{', '.join(others)} or {last}" if others else last


def _of(allowed: Collection[DType]) -> str:
    return "" if allowed in (dtypes.UNPACKED, ANY_DTYPE) else f", of {_either(allowed)}"


@dataclass(frozen=True, slots=True)
class Tile:
    """A tensor operand. `like` and `dtype_of` name an operand that comes earlier in the table."""

    spaces: tuple[str, ...] = ON_CHIP
    dtypes: Collection[DType] = dtypes.UNPACKED
    like: str = ""  # it has as many partitions, and as many elements in each
    dtype_of: str = ""
    optional: bool = False
    or_number: bool = False
    placed: bool = True  # False where no compute engine has to reach it, as in a DMA

    def check(self, call: Call, label: str, given: Mapping[str, Any]) -> None:
        tile = given[label]
        if not isinstance(tile, Tensor):
            if self.or_number:
                expect.expect_number(call, label, tile)
            elif not (self.optional and tile is None):
                call.stop(OPERAND, expect.not_a_tensor(label, tile))
            return
        if tile._fault is not None:
            raise KernelError([tile._fault])
        if tile._region.buffer.loops:
            _check_scope(call, label, tile)
        if tile._space not in self.spaces:
            expect.expect_in(call, self.spaces, **{label: tile})
        if self.placed and not is_plain(tile):
            check_placement(call, label, given)
        if self.like and tile.shape != given[self.like].shape:
            expect.expect_alike(call, given[self.like], **{label: tile})
        if tile.dtype not in self.dtypes:
            expect.expect_dtype(call, self.dtypes, **{label: tile})
        if self.dtype_of:
            expect.expect_same_dtype(call, given[self.dtype_of], **{label: tile})

    def __str__(self) -> str:
        words = f"a tensor in {_either(_MEMORIES[space] for space in self.spaces)}"
        words += _of(self.dtypes)
        words += f", as large as {self.like}" * bool(self.like)
        words += f", in the dtype of {self.dtype_of}" * bool(self.dtype_of)
        return words + "; or a number" * self.or_number + "; or None" * self.optional


@dataclass(frozen=True, slots=True)
class Column:
    """A constant, or a tile with one value for each partition of dst."""

    dtypes: Collection[DType] = dtypes.UNPACKED
    optional: bool = True
    immediate: bool = False  # arithmetic takes it in float32, which has rules of its own

    def check(self, call: Call, label: str, given: Mapping[str, Any]) -> None:
        operand, partitions = given[label], given["dst"].shape[0]
        if isinstance(operand, Tensor):
            _ANY_TILE.check(call, label, given)
            if operand.size == 1 < partitions:
                report_partition_broadcast(call, label, partitions)
            else:
                expect.expect_shape(call, partitions, 1, **{label: operand})
            if self.immediate:
                expect.expect_float32_column(call, label, operand)
            else:
                expect.expect_dtype(call, self.dtypes, **{label: operand})
        elif operand is not None:
            expect.expect_number(call, label, operand)
        elif not self.optional:
            call.stop(OPERAND, f"{label} must be a number or a (P, 1) tile, not None")

    def __str__(self) -> str:
        return f"a number, or a (P, 1) tile in SBUF or PSUM{_of(self.dtypes)}"


@dataclass(frozen=True, slots=True)
class Number:
    int32: bool = False

    def check(self, call: Call, label: str, given: Mapping[str, Any]) -> None:
        (expect.expect_int32 if self.int32 else expect.expect_number)(call, label, given[label])

    def __str__(self) -> str:
        return "an integer that fits in int32" if self.int32 else "a number"


_ANY_TILE = Tile()
LIKE_DST = Tile(like="dst")
FLOAT32_COLUMN = Column((dtypes.float32,), immediate=True)
INT32 = Number(int32=True)


def takes(
    *limits: Rule, needs: Scope | None = None, op: str = "", **table: Operand
) -> Callable[[Callable[Concatenate[Call, P], None]], Callable[P, NkiInstruction]]:
    """Make an instruction whose body runs once its operands have been checked against `table`.

    `limits` are the further rules that the body applies, and `needs` the chips and NKI versions
    that have the instruction.
    """

    def define(body: Callable[Concatenate[Call, P], None]) -> Callable[P, NkiInstruction]:
        parameters = list(inspect.signature(body).parameters.values())[1:]
        known = frozenset(parameter.name for parameter in parameters)
        required = frozenset(p.name for p in parameters if p.default is p.empty)
        checks = tuple((label, operand.check) for label, operand in table.items())

        def check(call: Call, given: dict[str, Any]) -> None:
            if given.keys() >= required and known.issuperset(given):  # or else the body raises
                if needs is not None:
                    expect.expect_available(call, needs, "this instruction")
                for label, check_operand in checks:
                    if label in given:
                        check_operand(call, label, given)

        body.__doc__ = _document(body, op or body.__name__, needs, table, limits)
        return instruction(body, op, check)

    return define


def _document(
    body: Callable[..., Any],
    op: str,
    needs: Scope | None,
    table: Mapping[str, Operand],
    limits: Sequence[Rule],
) -> str:
    sections = {
        "Operands": [f"{label}: {operand}" for label, operand in table.items()],
        "Faults": list(map(_limit_in_words, limits)),
        "Cost": _costs(op),
    }
    parts = [inspect.getdoc(body) or "", f"Available on: {needs}." * (needs is not None)]
    for title, lines in sections.items():
        parts += ["\n".join([f"{title}:", *(f"    {line}." for line in lines)])] * bool(lines)
    return "\n\n".join(filter(None, parts))


@functools.cache
def _limit_in_words(rule: Rule) -> str:
    return f"{rule.fault} ({rule.where(ERROR, WARNING)})".removesuffix(f" ({EVERYWHERE})")


def _costs(op: str) -> list[str]:
    described = OPS[op]
    rates = {"its Vector or Scalar engine": described.rate, "GpSimd": described.gpsimd_rate}
    return [
        f"On {engine}, {rate.cycles:.3g} cycle{'s' * (rate.cycles != 1)} for each element in a "
        f"partition ({rate.basis}), however many partitions there are"
        for engine, rate in rates.items()
        if rate is not None
    ] or [_COSTS[described.kind]]
