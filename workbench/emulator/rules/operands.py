"""An instruction's table of operands and limits, and the rules that many instructions share."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from workbench.core.findings import ERROR, WARNING, KernelError
from workbench.core.platform.capabilities import Scope
from workbench.core.platform.ops import OPS
from workbench.core.rules import EVERYWHERE, RULES
from workbench.core.text import counted
from workbench.core.trace import ON_CHIP
from workbench.core.values import dtypes
from workbench.core.values.dtypes import DType
from workbench.emulator.machine import objects
from workbench.emulator.machine.call import Call, NkiInstruction, instruction
from workbench.emulator.machine.cores import OPERAND, current_core, report, require, user_stack
from workbench.emulator.machine.layout import broadcast_shape
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.rules import placement

E = TypeVar("E", bound=Enum)

SBUF = ("sbuf",)
PSUM = ("psum",)
HBM = ("private_hbm", "shared_hbm")
DMA_REACH = SBUF + HBM

INT32_MAX = 2**31 - 1


_BARE_VALUES_WORK = (objects.dge_mode, objects.matmul_perf_mode)

_MOVE_TO = {
    "sbuf": "Copy it to SBUF first, from PSUM with tensor_copy",
    "psum": "Allocate it with buffer=nl.psum",
}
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


def claim_name(rule: str, name: str) -> None:
    """As Python gives it, so that the body of a device loop, even an unrolled one, counts once."""
    lines = current_core().state.setdefault(rule, {})
    if name in lines:
        report(rule, f"the name {name!r} must be unique, but line {lines[name]} gave it before")
    lines.setdefault(name, user_stack()[0][1])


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
            call.broke("operand-memory", problem, cure)


def expect_one_in_sbuf(call: Call, **pair: Any) -> None:
    first, second = pair.values()
    if isinstance(first, Tensor) and first._space == second._space == "psum":
        problem = f"{' and '.join(pair)} are both in PSUM, which has one read port (NCC_IBVF027)"
        call.broke("two-inputs-in-psum", problem)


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
            placement.report_partition_broadcast(call, f"{label}, of shape {shape},", dst.shape[0])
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
        if tile.dtype is dtypes.int64:
            call.stop(
                "operand-dtype", f"{label} is int64, which only feeds device scalars", "Use int32"
            )
        call.broke("operand-dtype", f"{label} is {tile.dtype} but must be {' or '.join(allowed)}")


def expect_float32_column(call: Call, label: str, column: Tensor) -> None:
    if column.dtype.is_integer:
        call.broke(
            "integer-column",
            f"{label} is a (P, 1) tile of {column.dtype}, but arithmetic with a (P, 1) operand is "
            "float32 only",
        )
    elif column.dtype is not dtypes.float32:
        call.broke("narrow-column", f"{label} is {column.dtype} but must be float32")


def expect_same_dtype(call: Call, dst: Tensor, **tiles: Tensor) -> None:
    for label, tile in tiles.items():
        if tile.dtype is not dst.dtype:
            problem = f"{label} is {tile.dtype} and dst {dst.dtype}, but this does not convert"
            call.broke("operand-dtype", problem, "Give both one dtype")


def expect_bitvec(call: Call, dst: Tensor, **tiles: Tensor) -> None:
    """Bitvec operators take integer tiles of one dtype."""
    for label, tile in {**tiles, "dst": dst}.items():
        if not tile.dtype.is_integer:
            problem = f"{label} is {tile.dtype}, but bitvec operators take integers"
            call.broke(
                "operand-dtype", problem, f"Pass its .view(nl.uint{8 * tile.dtype.itemsize})"
            )
            return
    for label, tile in tiles.items():
        if tile.dtype.storage != dst.dtype.storage:
            call.broke(
                "bitvec-conversion",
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
        call.broke("bare-enum-value", problem, f"Pass nisa.{enumeration.__name__}.{member.name}")
    return member


def choose_engine(call: Call, engine: Any, allowed: tuple[str, ...]) -> str:
    """The engine that the kernel chose, or else the first of those allowed."""
    if engine is objects.engine.unknown:
        return allowed[0]
    name = expect_member(call, objects.engine, "engine", engine).name
    if name not in (*allowed, "unknown"):
        call.broke(
            "unsuitable-engine",
            f"with these operands it runs on {' or '.join(allowed)}, not {name}",
        )
    return name if name in allowed else allowed[0]


def expect_number(call: Call, label: str, value: Any) -> None:
    if not isinstance(value, dtypes.NUMBERS):
        call.stop(OPERAND, f"{label} must be a number, not {value!r}")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        call.stop(OPERAND, f"{label} has {value.bit_length()} bits, and fits no dtype")
    if isinstance(value, int) and value > INT32_MAX:
        problem = f"{label} is {value:#x}, and this NKI refuses an immediate above 2^31 - 1"
        call.broke("large-immediate", f"{problem} (NCC_IBCG901)")


def expect_int32(call: Call, label: str, value: Any) -> None:
    if not isinstance(value, int | np.integer):
        call.stop(OPERAND, f"{label} must be an integer, not {value!r}")
    if not -INT32_MAX - 1 <= value <= INT32_MAX:
        tell = call.broke if abs(int(value)) < 2**32 else call.stop
        tell(OPERAND, f"{label} is {value}, but must fit in int32")


P = ParamSpec("P")

ANY_DTYPE = dtypes.ALL  # where an instruction only moves bits, the packed MX types too

_HAS_RULES = re.compile(r"workbench\.emulator\.(isa|rules|numerics\.operators)")
_MEMORIES = {"sbuf": "SBUF", "psum": "PSUM", "private_hbm": "HBM", "shared_hbm": "HBM"}
_COSTS = {
    "matmul": "About one Tensor engine cycle for each element in a partition of moving",
    "dma": "A fixed latency, then the bytes over one DMA engine for each 8 partitions",
    "collective": "The bytes over NeuronLink, and a latency for each hop",
    "barrier": "The wait for the other core",
    "register": "A few cycles of the sequencer",
}


def _check_scope(call: Call, label: str, tile: Tensor) -> None:
    place, _ = tile._region.buffer.loops[-1]
    loop = call.core.machine.trace.loops[place]
    # The cores share a tensor in shared HBM, which bears the loops of the first to make it.
    own = (loop.rank, loop.core) == (call.core.rank, call.core.index)
    if own and loop.kind.endswith("_loop") and place not in dict(call.core.loops):
        call.broke(
            "tensor-outlives-loop", f"{label} was made inside the loop at line {loop.stack[0][1]}"
        )


def _either(choices: Iterable[str]) -> str:
    *others, last = dict.fromkeys(choices)
    return f"{', '.join(others)} or {last}" if others else last


def _of(allowed: Collection[DType]) -> str:
    return "" if dtypes.UNPACKED.issubset(allowed) else f", of {_either(allowed)}"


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
    depth: int = 0  # the free dimensions that it may step through, if not the instruction's

    def check(self, call: Call, label: str, given: Mapping[str, Any]) -> None:
        tile = given[label]
        if not isinstance(tile, Tensor):
            if self.or_number:
                expect_number(call, label, tile)
            elif not (self.optional and tile is None):
                call.stop(OPERAND, not_a_tensor(label, tile))
            return
        if tile._fault is not None:
            raise KernelError([tile._fault])
        if tile._region.buffer.loops:
            _check_scope(call, label, tile)
        if tile._space not in self.spaces:
            expect_in(call, self.spaces, **{label: tile})
        elif tile._storage.follows_psum and "psum" not in self.spaces:
            call.broke("result-stays-in-psum", f"an nl function made {label} from a tile in PSUM")
        if self.placed and not placement.is_plain(tile, self.depth):
            placement.check_placement(call, label, given, self.depth)
        if self.like and tile.shape != given[self.like].shape:
            expect_alike(call, given[self.like], **{label: tile})
        if tile.dtype not in self.dtypes:
            expect_dtype(call, self.dtypes, **{label: tile})
        if self.dtype_of:
            expect_same_dtype(call, given[self.dtype_of], **{label: tile})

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
                placement.report_partition_broadcast(call, label, partitions)
            else:
                expect_shape(call, partitions, 1, **{label: operand})
            if self.immediate:
                expect_float32_column(call, label, operand)
            else:
                expect_dtype(call, self.dtypes, **{label: operand})
        elif operand is not None:
            expect_number(call, label, operand)
        elif not self.optional:
            call.stop(OPERAND, f"{label} must be a number or a (P, 1) tile, not None")

    def __str__(self) -> str:
        return f"a number, or a (P, 1) tile in SBUF or PSUM{_of(self.dtypes)}"


@dataclass(frozen=True, slots=True)
class Number:
    int32: bool = False

    def check(self, call: Call, label: str, given: Mapping[str, Any]) -> None:
        (expect_int32 if self.int32 else expect_number)(call, label, given[label])

    def __str__(self) -> str:
        return "an integer that fits in int32" if self.int32 else "a number"


_ANY_TILE = Tile(depth=placement.FREE_DIMENSIONS)
LIKE_DST = Tile(like="dst")
FLOAT32_COLUMN = Column((dtypes.float32,), immediate=True)
INT32 = Number(int32=True)


def takes(
    *, needs: Scope | None = None, op: str = "", named: bool = True,
    depth: int = placement.FREE_DIMENSIONS, **table: Tile | Column | Number,
) -> Callable[[Callable[Concatenate[Call, P], None]], Callable[P, NkiInstruction]]:  # fmt: skip
    """Make an instruction whose body runs once its operands have been checked against `table`.

    `needs` are the chips and NKI versions that have it, and `depth` is that of its tiles.
    """
    table |= {k: replace(v, depth=v.depth or depth) for k, v in table.items() if type(v) is Tile}

    def define(body: Callable[Concatenate[Call, P], None]) -> Callable[P, NkiInstruction]:
        parameters = list(inspect.signature(body).parameters.values())[1:]
        known = frozenset(parameter.name for parameter in parameters)
        required = frozenset(p.name for p in parameters if p.default is p.empty)
        checks = tuple((label, operand.check) for label, operand in table.items())

        def check(call: Call, given: dict[str, Any]) -> None:
            if given.keys() >= required and known.issuperset(given):  # or else the body raises
                if call.name and not call.core.pinned_stack:  # a `LateView` is checked each time
                    claim_name("repeated-instruction-name", call.name)
                if needs is not None:
                    expect_available(call, needs, "this instruction")
                for label, check_operand in checks:
                    if label in given:
                        check_operand(call, label, given)

        parts = [inspect.getdoc(body), f"Available on: {needs}." * (needs is not None)]
        parts += [_section("Operands", [f"{label}: {kind}" for label, kind in table.items()])]
        parts += [_section("Cost", _costs(op or body.__name__))]
        body.__doc__ = "\n\n".join(filter(None, parts))
        return instruction(body, op, check, named)

    return define


def _section(title: str, lines: Sequence[str]) -> str:
    return "\n".join([f"{title}:", *(f"    {line}." for line in lines)]) * bool(lines)


def document_faults(instruction: Any) -> None:
    """Add the rules that its body and their helpers name. Its module must be complete by now."""
    words = _section("Faults", list(map(_limit_in_words, _rules_in(instruction.__wrapped__))))
    instruction.__doc__ = f"{instruction.__doc__}\n\n{words}".rstrip()


@functools.cache
def _rules_in(function: FunctionType) -> dict[str, None]:
    """By names alone: disassembling would slow every import."""
    names, scope = function.__code__.co_names, function.__globals__
    modules = [vars(scope[name]) for name in names if type(scope.get(name)) is ModuleType]
    found = dict.fromkeys(text for text in function.__code__.co_consts if text in RULES)
    for value in (home.get(name) for name in names for home in (scope, *modules)):
        if type(value) is FunctionType and _HAS_RULES.match(value.__module__):
            found |= {} if value is function else _rules_in(value)
    return found


@functools.cache
def _limit_in_words(rule: str) -> str:
    return f"{RULES[rule].fault} ({RULES[rule].where(ERROR, WARNING)})".removesuffix(
        f" ({EVERYWHERE})"
    )


def _costs(op: str) -> list[str]:
    described = OPS[op]
    rates = {"its Vector or Scalar engine": described.rate, "GpSimd": described.gpsimd_rate}
    return [
        f"On {engine}, {rate.cycles:.3g} cycle{'s' * (rate.cycles != 1)} for each element in a "
        f"partition ({rate.basis}), however many partitions there are"
        for engine, rate in rates.items()
        if rate is not None
    ] or [_COSTS[described.kind]]
