"""The engines' random number generators.

AWS publishes no stream for them, so only the distribution is emulated. The values are the same
on every run, but they are not the device's.
"""

from __future__ import annotations

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.platform.targets import PARTITIONS
from workbench.core.values import dtypes
from workbench.emulator.machine import objects
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.numerics import arithmetic, casts
from workbench.emulator.rules import operands
from workbench.emulator.rules.placement import first_partition

_STATE_WORDS = {"gpsimd": 6, "vector": 24}
_STATE_ON = {"gpsimd": capabilities.GPSIMD_GENERATOR, "vector": capabilities.VECTOR_GENERATOR_STATE}
_BOUND = operands.Column((dtypes.float32,), optional=False)
_RAND2_DTYPES = [d for d in (*dtypes.FLOATS, *dtypes.INTEGERS) if d is not dtypes.float8_e4m3fn]


@operands.takes(dst=operands.Tile(dtypes=dtypes.INTEGERS))
def rng(call: Call, dst: Tensor, engine: objects.engine = objects.engine.vector) -> None:
    """Uniform random bits. Only their distribution is the device's."""
    chosen = operands.choose_engine(call, engine, ("vector", "gpsimd"))
    if chosen == "gpsimd":
        operands.expect_available(call, capabilities.GPSIMD_GENERATOR, "GpSimd's generator")
        operands.expect_in(call, operands.SBUF, dst=dst)
    if call.issue(chosen, (), (dst,)):
        arithmetic.store_bits(call, dst, _draw(call, chosen, dst))


@operands.takes(
    needs=capabilities.RAND2,
    dst=operands.Tile(dtypes=_RAND2_DTYPES, depth=3),
    min=_BOUND,
    max=_BOUND,
)
def rand2(call: Call, dst: Tensor, min: float | Tensor, max: float | Tensor) -> None:
    """Uniform values from `min` to `max`. Only their distribution is the device's."""
    if not isinstance(min, Tensor) and not isinstance(max, Tensor) and not min < max:
        call.broke(OPERAND, f"min is {min} and max is {max}, but min must be less")
    if call.issue("vector", operands.tiles_among(min, max), (dst,)):
        low, high = (np.float64(arithmetic.read_per_partition(call, bound)) for bound in (min, max))
        casts.store(call, dst, (low + (high - low) * _uniform(call, dst)).astype(np.float32))


@operands.takes(
    depth=3,
    dst=operands.Tile(),
    data=operands.Tile(like="dst", dtype_of="dst"),
    prob=operands.Column(optional=False),
)
def dropout(call: Call, dst: Tensor, data: Tensor, prob: float | Tensor) -> None:
    """Zero each element with probability `prob`, and leave the others unscaled."""
    operands.expect_dtype(
        call, (dtypes.float32,) if data.dtype.is_integer else dtypes.FLOATS, prob=prob
    )
    if not isinstance(prob, Tensor) and not 0 <= prob <= 1:
        call.broke(OPERAND, f"prob is {prob}, but must be from 0 to 1")
    if call.issue("vector", operands.tiles_among(data, prob), (dst,)):
        kept = _uniform(call, dst) >= casts.to_float32(arithmetic.read_per_partition(call, prob))
        values = arithmetic.as_rows(arithmetic.read_like(call, data, dst))
        values = np.where(kept, values, np.zeros((), values.dtype))
        call.write(dst, casts.convert(call, values, data.dtype, dst.dtype))


@operands.takes(src_seeds=operands.Tile(dtypes=(*dtypes.WORDS, dtypes.float32)))
def set_rng_seed(call: Call, src_seeds: Tensor) -> None:
    """Seed the Vector engine's generator from one 32-bit value."""
    operands.expect_shape(call, 1, 1, src_seeds=src_seeds)
    if call.issue("vector", (src_seeds,), ()):
        seed = int(arithmetic.bits(arithmetic.read_rows(call, src_seeds), 4)[0, 0])
        _state(call, "vector")[:] = _seeded("vector", seed)


@operands.takes(src_seeds=operands.Tile(operands.SBUF, (dtypes.uint32,)))
def rand_set_state(
    call: Call, src_seeds: Tensor, engine: objects.engine = objects.engine.gpsimd
) -> None:
    """Load each partition's generator state: 6 words on GpSimd, 24 on Vector."""
    chosen = _state_engine(call, engine, "src_seeds", src_seeds)
    if call.issue(chosen, (src_seeds,), ()):
        _state(call, chosen)[_lanes(src_seeds)] = arithmetic.bits(
            arithmetic.read_rows(call, src_seeds), 4
        )


@operands.takes(dst=operands.Tile(dtypes=(dtypes.uint32,)))
def rand_get_state(call: Call, dst: Tensor, engine: objects.engine = objects.engine.gpsimd) -> None:
    """Store each partition's generator state, from which `rand_set_state` resumes."""
    chosen = _state_engine(call, engine, "dst", dst)
    if chosen == "gpsimd":
        operands.expect_in(call, operands.SBUF, dst=dst)
    if call.issue(chosen, (), (dst,)):
        arithmetic.store_bits(call, dst, _state(call, chosen)[_lanes(dst)])


def _state_engine(call: Call, engine: objects.engine, label: str, tile: Tensor) -> str:
    chosen = operands.choose_engine(call, engine, ("gpsimd", "vector"))
    operands.expect_available(call, _STATE_ON[chosen], f"the state of the {chosen} generator")
    operands.expect_shape(call, tile.shape[0], _STATE_WORDS[chosen], **{label: tile})
    return chosen


def _lanes(tile: Tensor) -> np.ndarray:
    return (first_partition(tile) + np.arange(tile.shape[0])) % PARTITIONS


def _seeded(engine: str, *seed: int) -> np.ndarray:
    words = np.random.SeedSequence(seed).generate_state(PARTITIONS * _STATE_WORDS[engine])
    return words.reshape(PARTITIONS, -1)


def _state(call: Call, engine: str) -> np.ndarray:
    core, key = call.core, f"{engine}_generator"
    if key not in core.state:
        core.state[key] = _seeded(engine, _STATE_WORDS[engine], core.rank, core.index, 1)
    return core.state[key]


def _draw(call: Call, engine: str, dst: Tensor) -> np.ndarray:
    """A word for each element. A lane's last state word counts its draws; the rest are its key."""
    state, lanes, count = _state(call, engine), _lanes(dst), dst._region.free_size
    keys = np.zeros(len(lanes), np.uint64)
    for word in state[lanes, :-1].T:
        keys = _mix(keys + word)
    counters = state[lanes, -1:] + np.arange(count, dtype=np.uint32)
    state[lanes, -1] += np.uint32(count)
    return (_mix(keys[:, None] ^ _mix(counters.astype(np.uint64))) >> 32).astype(np.uint32)


def _mix(words: np.ndarray) -> np.ndarray:
    """One step of SplitMix64 (Steele, Lea and Flood, 2014)."""
    words = words + 0x9E3779B97F4A7C15
    words = (words ^ (words >> 30)) * 0xBF58476D1CE4E5B9
    words = (words ^ (words >> 27)) * 0x94D049BB133111EB
    return words ^ (words >> 31)


def _uniform(call: Call, dst: Tensor) -> np.ndarray:
    return (_draw(call, "vector", dst) >> 8).astype(np.float32) * np.float32(2**-24)
