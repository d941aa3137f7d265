"""What the built-in adds on the host: any kind of array, exact integer sums, and the reference."""

from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from workbench.core.arguments import integer
from workbench.core.platform.targets import PARTITIONS
from workbench.core.values.arrays import PerRank, Spec
from workbench.kernels.segment_sum.shared import HALF
from workbench.operations.frameworks import padded
from workbench.operations.launching import (
    BFLOAT16,
    DEVICE_FLOATS,
    FLOAT32,
    Operand,
    convert,
    dtype_of,
    is_whole,
    read_dtype,
    read_reals,
)
from workbench.operations.segment_sum import arrays
from workbench.operations.segment_sum.configs import FLOAT32_WHOLE, Presorted
from workbench.operations.segment_sum.plan import Plan
from workbench.operations.segment_sum.request import Arguments, Request, check_indices, read_request

MAX_SHARDS = 128

# The 8-bit floats that every target computes with. Any other is widened to bfloat16.
PORTABLE_FLOAT8 = (np.dtype(ml_dtypes.float8_e4m3), np.dtype(ml_dtypes.float8_e5m2))


@dataclass(frozen=True, eq=False)
class Job:
    """A valid call on NumPy arrays. A `Spec` has become an array that takes no memory."""

    request: Request
    dtype: np.dtype[Any]
    largest: float  # of the values' magnitudes
    weight: int | float = 1  # of each point that is counted

    def operands(self, plan: Plan, computes: bool) -> Any:
        """Those of every rank. In an estimate, one rank stands for all."""
        if not computes:
            return _specs(self.request, plan)
        ranks = [_operands(self.request, plan, rank) for rank in range(self.request.shards)]
        each = zip(*ranks, strict=True)
        return [x[0] if len(x) == 1 or x[0] is None else PerRank(x) for x in each]

    def result(self, output: Any, plan: Plan) -> np.ndarray:
        return _finish(_totals(output, plan), self)

    def reference(self) -> np.ndarray:
        return _finish(_totals_by_numpy(self.request), self)


def read_job(op: str, given: Arguments) -> Job:
    shards = integer("shards", given.shards, 1, MAX_SHARDS)
    indices = _read_places("indices", given.indices)
    take = None if given.take is None else _read_places("take", given.take)
    asked = None if given.dtype is None else _read_dtype(given.dtype)
    operand: Any = read_reals("values", given.values)
    weight: int | float = 1
    if isinstance(operand, Spec) and not operand.shape:
        operand = np.ones((), dtype_of(operand))
    if op == "sum" and not operand.shape:
        weight, result = _read_weight(operand, not hasattr(given.values, "dtype"), asked)
        operand = None
    elif op == "sum" and is_whole(dtype_of(operand)):
        result = _default_dtype(dtype_of(operand)) if asked is None else asked
    else:
        operand, result = _fit_floats(op, operand, asked), FLOAT32 if asked is None else asked
    largest = largest_of(operand)
    if operand is not None and not operand.shape and take is None:
        operand = np.broadcast_to(operand, indices.shape)
    initial = None if given.initial is None else _read_initial(given.initial, result)
    read = {"values": operand, "indices": indices, "take": take, "initial": initial}
    request = read_request(op, replace(given, **{name: _blank(x) for name, x in read.items()}))
    if not isinstance(indices, Spec) and not isinstance(take, Spec):
        check_indices(request, indices.shape)
    accumulator = result.name if result in DEVICE_FLOATS else "float32"
    return Job(replace(request, shards=shards, accumulator=accumulator), result, largest, weight)


def largest_of(values: Operand | None) -> float:
    if not isinstance(values, np.ndarray) or is_whole(values.dtype) or not values.size:
        return 0.0
    with np.errstate(invalid="ignore"):  # NaN has no place in the order
        return float(np.abs(np.array([values.min(), values.max()], np.float64)).max())


def _blank(operand: Operand | None) -> Any:
    if isinstance(operand, Spec):
        return np.broadcast_to(np.zeros((), dtype_of(operand)), operand.shape)
    return operand


def _read_places(name: str, given: Any) -> Any:
    if isinstance(given, list | tuple | range) and len(given) == 0:
        return np.zeros(0, np.int32)
    return read_reals(name, given)


def _read_initial(given: Any, result: np.dtype[Any]) -> Operand:
    initial = read_reals("initial", given)
    if is_whole(dtype_of(initial)):
        return initial
    if is_whole(result):
        raise TypeError(f"initial is {initial.dtype}, but the sums are {result}: use a float dtype")
    return convert("initial", initial, FLOAT32) if result in DEVICE_FLOATS else initial


def _read_dtype(given: Any) -> np.dtype[Any]:
    dtype = read_dtype(given)
    if dtype.kind not in "iu" and dtype not in (*DEVICE_FLOATS, np.float64):
        raise TypeError(
            f"dtype must be an integer type, float16, bfloat16, float32 or float64, not {dtype}"
        )
    return dtype


def _default_dtype(values: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"{'u' if values.kind == 'u' else 'i'}{max(4, values.itemsize)}")


def _read_weight(
    scalar: np.ndarray, plain_python: bool, asked: np.dtype[Any] | None
) -> tuple[int | float, np.dtype[Any]]:
    """The weight, as an int where the sums must be exact, and the result's dtype."""
    if is_whole(scalar.dtype):
        small = plain_python and abs(int(scalar)) < 2**31
        default = np.dtype(np.int32) if small else _default_dtype(scalar.dtype)
        return int(scalar), default if asked is None else asked
    weight, result = float(scalar), FLOAT32 if asked is None else asked
    if is_whole(result) and not weight.is_integer():
        raise TypeError(f"a weight of {weight} cannot be summed in {result}: use a float dtype")
    if result in DEVICE_FLOATS:
        convert("values", scalar, FLOAT32)  # refuses a weight that would become infinite
    return int(weight) if weight == 1 or is_whole(result) else weight, result


def _fit_floats(op: str, values: Operand, asked: np.dtype[Any] | None) -> Operand:
    """Values in a float type of the device. Only float64 and a mean's integers lose bits."""
    dtype = dtype_of(values)
    if asked is not None and asked not in DEVICE_FLOATS:
        raise TypeError(
            f"the {op} of {dtype} values cannot be taken in {asked}: the device works in float32. "
            "Use dtype=np.float32, bfloat16 or float16. Only a sum of integers has other types"
        )
    if dtype in DEVICE_FLOATS + PORTABLE_FLOAT8:
        return values
    if is_whole(dtype) and op != "mean" and isinstance(values, np.ndarray):
        farthest = max(int(values.min(initial=0)), int(values.max(initial=0)), key=abs)
        if abs(farthest) > FLOAT32_WHOLE:
            raise ValueError(
                f"values holds {farthest}, and the device compares in float32, which is exact only "
                "up to 2^24. If it may round, pass the values as float32"
            )
    return convert("values", values, BFLOAT16 if dtype.itemsize == 1 else FLOAT32)


def _operands(request: Request, plan: Plan, rank: int) -> tuple[Any, Any, Any]:
    """Whole numbers go as their bytes, which lie along the last axis."""
    own = np.s_[..., rank * plan.points : (rank + 1) * plan.points]
    shared = "indices", "values" if request.take is None else "take"
    share = {x: array[own] for x in shared if (array := getattr(request, x)) is not None}
    indices, values, take = arrays.operands(replace(request, **share), plan)
    if values is not None and is_whole(values.dtype):
        data = np.ascontiguousarray(values).view(np.uint8)
        values = np.minimum(data, 1) if values.dtype == bool else data  # any nonzero byte is True
    return indices, values, take


def _specs(request: Request, plan: Plan) -> tuple[Any, Any, Any]:
    problem, values = plan.problem, request.values
    if values is not None:
        shape = [request.rows, problem.groups * plan.sources][:: -1 if plan.by_point else 1]
        shape[1] *= problem.planes if problem.largest_term else 1
        values = Spec(shape, np.uint8 if problem.largest_term else values.dtype)
    if isinstance(plan.config, Presorted):
        steps, columns = (PARTITIONS, plan.parts * problem.cores), plan.part_points // PARTITIONS
        indices, take = Spec((*steps, columns + 3), "int32"), Spec((*steps, columns), "int32")
    else:
        indices = Spec(problem.groups * plan.points, arrays.INDEX_TYPES[problem.index_bytes])
        take = Spec(plan.points, "int32")
    return indices, values, take if problem.sources else None


def _totals(output: Any, plan: Plan) -> np.ndarray:
    """(groups, rows, bins): each row's totals from those of its planes."""
    problem = plan.problem
    output = output[0] if problem.shards > 1 else output
    halves = arrays.planes_of(output[0] if isinstance(output, tuple) else output, plan)
    if not problem.largest_term:
        return np.asarray(arrays.float_totals(halves))
    planes = sum(half.astype(np.int64) * int(HALF) ** place for place, half in enumerate(halves))
    digits = np.asarray(planes, object if problem.planes == 8 else np.int64)
    return np.asarray(sum(digits[:, :, byte] << 8 * byte for byte in range(problem.planes)))


def _totals_by_numpy(request: Request) -> np.ndarray:
    """It adds whole numbers exactly and others in float64."""
    values = request.values
    if values is None:
        values = np.ones_like(request.indices, np.int8)[:, None]
    if request.take is not None:
        values = values[:, :, request.take[0]]
    wide = (object if values.itemsize == 8 else np.int64) if is_whole(values.dtype) else np.float64
    values = padded(values, 1, request.rows, 1)
    totals = np.full((*values.shape[:2], request.bins + 1), request.identity or 0, wide)
    combine = {"sum": np.add, "max": np.maximum, "min": np.minimum}[request.kernel_op]
    with np.errstate(invalid="ignore"):  # inf - inf is NaN, as it should be
        for own, terms, places in zip(totals, values, arrays.bins_of(request), strict=True):
            combine.at(own.T, places, terms.T.astype(wide))
    return totals[..., :-1]


def _finish(totals: np.ndarray, job: Job) -> np.ndarray:
    """(groups, rows, length) in the job's dtype. The work is per bin, never per point."""
    request, exact = job.request, totals.dtype == object or is_whole(totals.dtype)
    if exact:
        totals = padded(totals, 2, request.length, 0)
    with np.errstate(over="ignore", invalid="ignore"):
        if isinstance(job.weight, float):
            totals, exact = np.where(totals > 0, totals * job.weight, 0.0), False
        elif job.weight != 1:
            totals = totals.astype(object) * job.weight
        if exact and request.initial is not None and not is_whole(request.initial.dtype):
            totals, exact = totals.astype(np.float64), False
        if not exact:
            return np.asarray(arrays.finish(totals, request), job.dtype)
        if request.initial is not None:
            totals = totals.astype(object) + request.initial.astype(object)
        return _cast_exactly(totals, job.dtype, request.start)


def _cast_exactly(sums: np.ndarray, dtype: np.dtype[Any], start: int) -> np.ndarray:
    if is_whole(dtype):
        lost = (sums < np.iinfo(dtype).min) | (sums > np.iinfo(dtype).max)
    else:
        rounded = sums.astype(np.float64).astype(dtype).astype(np.float64)
        lost = rounded.astype(object) != sums.astype(object)  # Python compares them exactly
    if lost.any():
        place = tuple(np.argwhere(lost)[0])
        wider = np.abs(sums.astype(object)).max() < 2**63
        raise ValueError(
            f"the sum in bin {start + place[-1]} is {sums[place]}, which {dtype} cannot "
            f"hold exactly. {'Pass dtype=np.int64' if wider else 'Sum fewer or smaller values'}"
        )
    return (sums if is_whole(dtype) else rounded).astype(dtype)
