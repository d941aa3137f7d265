"""The kernel's arguments: its checked epilogue, and the tiles that fit SBUF."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.core.arguments import one_of
from workbench.core.platform.capabilities import TRANSPOSE_MODE
from workbench.core.platform.targets import Target
from workbench.kernels.gemm.tiled import AHEAD, CHUNK, COLUMNS, TILE
from workbench.operations.frameworks import FLOAT_BYTES

Entry = Mapping[str, Any]  # as the user writes it, with its scope filled in
TensorReader = Callable[[str, Any], Any]  # from a field's name and value to an array

SCOPES = ("k_tile", "output_tile", "kernel")  # in the order in which they run
FIELDS = {
    "bias": ("bias",),
    "relu": (),
    "gelu": (),
    "sigmoid": (),
    "scale": ("factor",),
    "clamp": ("lo", "hi"),
    "add": ("other",),
    "dequant": ("scale",),
}
WITH_TENSOR = ("bias", "add", "dequant")  # in the order of the kernel's arguments

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def parse(epilogue: Any, m: int, n: int, k: int, read: TensorReader) -> list[Entry]:
    """The entries with their scopes filled in, and their operands as the chip will hold them."""
    if epilogue is None:
        return []
    if not isinstance(epilogue, list | tuple):
        raise TypeError(
            "epilogue must be a list of entries, such as [{'op': 'relu'}], "
            f"not {type(epilogue).__name__}"
        )
    entries: list[Entry] = []
    for position, given in enumerate(epilogue):
        try:
            entry = _parse_entry(given, m, n, k, read)
            if entries and SCOPES.index(entry["scope"]) < SCOPES.index(entries[-1]["scope"]):
                raise ValueError(
                    f"scope {entry['scope']!r} runs before {entries[-1]['scope']!r}, so this entry "
                    f"cannot follow epilogue[{position - 1}] ({entries[-1]['op']}). "
                    "Reorder them, or change a scope"
                )
            entries.append(entry)
        except (TypeError, ValueError) as error:
            op = given.get("op") if isinstance(given, Mapping) else None
            name = f"epilogue[{position}]" + (f" ({op})" if isinstance(op, str) else "")
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{name}: {error}") from None
    return entries


def _parse_entry(given: Any, m: int, n: int, k: int, read: TensorReader) -> Entry:
    if not isinstance(given, Mapping):
        raise TypeError(f"an entry must be a dict, such as {{'op': 'relu'}}, not {given!r}")
    if "op" not in given:
        raise ValueError(f"the field 'op' is missing; the entry has {list(given)}")
    op = one_of("op", given["op"], FIELDS)
    for field in given:
        one_of("each field", field, ("op", *FIELDS[op], "scope"))
    default_scope = "k_tile" if op == "dequant" else "output_tile"
    scope = one_of("scope", given.get("scope", default_scope), SCOPES)
    entry: dict[str, Any] = {"op": op, "scope": scope}
    k_tiles = math.ceil(k / TILE)
    shapes = {
        "bias": ((n,), "one value for each column"),
        "other": ((m, n), "the shape of the result"),
        "scale": ((k_tiles,), f"one value for each {TILE} of K = {k}"),
    }
    for field in FIELDS[op]:
        if field not in given:
            raise ValueError(f"the field {field!r} is missing")
        if field in shapes:
            shape, meaning = shapes[field]
            entry[field] = read(field, given[field])
            if (found := tuple(entry[field].shape)) != shape:
                raise ValueError(f"{field} must have shape {shape}, {meaning}, not {found}")
        else:
            entry[field] = _number(field, given[field])
    if op == "clamp" and entry["lo"] > entry["hi"]:
        raise ValueError(f"lo must not be above hi, but they are {given['lo']} and {given['hi']}")
    if op == "dequant" and scope != "k_tile" and k_tiles != 1:
        raise ValueError(
            f"scope {scope!r} runs after the {k_tiles} K tiles are summed, too late to "
            "give each its own scale. Use scope 'k_tile', or the op 'scale' for one factor"
        )
    return entry


def _number(field: str, value: Any) -> float:
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(f"{field} must be one real number, not {value!r}")
    open_end = {"lo": -math.inf, "hi": math.inf}.get(field)
    if not (abs(number) <= _FLOAT32_MAX or number == open_end):
        raise ValueError(f"{field} must be a finite float32 number, not {value}")
    return float(np.float32(number))


METHODS = ("auto", "simple")

_TILE_BYTES = COLUMNS * 4  # of a float32 output tile, in each partition
_SCRATCH_TILES = 4  # results on their way from one operation to the next, or to HBM
# Half of PSUM's banks, so that a block accumulates while the one before it leaves.
_TILES_IN_A_BLOCK = (4, 2, 1)


def sizes_of(a: Any, b: Any) -> tuple[int, int, int]:
    """M, N and K."""
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"a and b must have shapes (M, K) and (K, N), not {a.shape} and {b.shape}")
    return a.shape[0], b.shape[1], a.shape[1]


def kernel_arguments(
    a: Any,
    b: Any,
    entries: Sequence[Entry],
    dtype: str,
    target: Target,
    method: str,
    is_finite: Callable[[], bool],
    stack: Callable[[list[Any]], Any],
) -> tuple[Any, ...]:
    """`is_finite` tells of `a`, and `stack` joins the operands of one op."""
    tensors: dict[str, list[Any]] = {op: [] for op in WITH_TENSOR}
    epilogue = []
    for entry in entries:
        op, fields = entry["op"], tuple(entry[field] for field in FIELDS[entry["op"]])
        if op in tensors:
            epilogue.append((op, entry["scope"], len(tensors[op]), ()))
            tensors[op] += fields
        else:
            epilogue.append((op, entry["scope"], 0, fields))
    stacks = (stack(own) if own else None for own in tensors.values())
    transposer = "tensor" if method == "simple" else "fastest"
    if not (TRANSPOSE_MODE.on(target) or is_finite()):
        transposer = "dma"  # a transpose that is a matmul would spread an inf or NaN to other rows
    itemsize = FLOAT_BYTES[str(a.dtype).removeprefix("torch.")]
    blocking = _blocking(*sizes_of(a, b), itemsize, entries, target)
    return a, b, *stacks, tuple(epilogue), dtype, *blocking, transposer


def _blocking(
    m: int, n: int, k: int, itemsize: int, entries: Sequence[Entry], target: Target
) -> tuple[int, int, bool]:
    """The kernel's `block_rows`, `band` and `split_rows`."""
    k_tiles = math.ceil(k / TILE)
    for tiles in _TILES_IN_A_BLOCK:
        a_tile, b_tile = tiles * TILE * itemsize, COLUMNS * itemsize
        # Rows of `a` may have to wait for the Tensor engine to transpose them.
        beside = _operand_bytes(tiles, k_tiles, entries) + _held(0) * a_tile
        needed = beside + _held(0) * (a_tile + b_tile)
        if needed <= target.sbuf_usable_bytes:
            band = _band(target.sbuf_usable_bytes - beside, k_tiles, a_tile, b_tile)
            return tiles * TILE, band, _halves_by_rows(m, n)
    raise ValueError(
        f"the epilogue's operands take {needed:,} bytes of each SBUF partition, and {target.name} "
        f"has {target.sbuf_usable_bytes:,}. Use fewer 'bias', 'add' and 'dequant' entries"
    )


def _operand_bytes(tiles: int, k_tiles: int, entries: Sequence[Entry]) -> int:
    """What each partition holds at most for the epilogue."""
    ops = Counter(entry["op"] for entry in entries)
    loaded = (AHEAD + 1) * (ops["bias"] + ops["add"] * tiles)
    return (loaded + tiles + _SCRATCH_TILES) * _TILE_BYTES + ops["dequant"] * k_tiles * 4


def _held(kept: int) -> int:
    """The most K tiles of one matrix in SBUF at once, if `kept` of them stay for later steps."""
    return max(kept + CHUNK, (AHEAD + 1) * CHUNK)


def _band(room: int, k_tiles: int, a_tile: int, b_tile: int) -> int:
    """How many blocks' rows of `a` can stay. From two on, a block's columns of `b` stay too."""
    band = ((room - _held(k_tiles) * b_tile) // a_tile - CHUNK) // k_tiles
    if band >= 2:
        return band
    return int(_held(k_tiles) * a_tile + _held(0) * b_tile <= room)


def _halves_by_rows(m: int, n: int) -> bool:
    """A matmul's time goes by whole tiles of rows, but by single columns."""
    row_tiles = math.ceil(m / TILE)
    return math.ceil(row_tiles / 2) * n <= row_tiles * math.ceil(n / 2) and row_tiles > 1
