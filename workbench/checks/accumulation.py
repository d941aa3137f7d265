"""Matmuls that add onto PSUM which no matmul has started."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from workbench.checks.elements import ElementMaps, describe, locate
from workbench.checks.tally import Tally
from workbench.lifetimes import Lifetime
from workbench.targets import Target
from workbench.trace import WARNING, Finding, Instruction, Region, Trace

# What last wrote an element. Adding is defined only onto the highest.
_NOTHING, _OTHER_ENGINE, _MATMUL = range(3)
# From NeuronCore-v4 a matmul may add onto values that another engine put there.
_PRELOAD_GENERATION = 4


def check_accumulation(trace: Trace, target: Target, lives: Sequence[Lifetime]) -> list[Finding]:
    last_use = {life.buffer: life.last for life in lives if life.buffer.space == "psum"}
    if not last_use:
        return []
    other_engine = _MATMUL if target.generation >= _PRELOAD_GENERATION else _OTHER_ENGINE
    writers, found = ElementMaps(target, np.uint8), Tally()
    for position, instruction in enumerate(trace.instructions):
        for region in instruction.writes:
            buffer = region.buffer
            if buffer.space != "psum":
                continue
            if instruction.attrs.get("adds"):
                cells = writers[buffer].get(region)
                if not cells.size or cells.min() == _MATMUL:
                    continue
                # Left to itself, the compiler overwrites what has not been written.
                inferred = instruction.attrs.get("accumulate") is None
                undefined = cells == _OTHER_ENGINE if inferred else cells != _MATMUL
                if undefined.any() and found.is_new("psum-accumulate", WARNING, instruction):
                    found.explain(_explain(instruction, region, cells, undefined, target))
            writers[buffer].set(region, _MATMUL if instruction.engine == "tensor" else other_engine)
        for region in instruction.reads:
            if last_use.get(region.buffer) == position:
                writers.release(region.buffer)
    return found.findings()


def _explain(
    instruction: Instruction,
    region: Region,
    cells: np.ndarray,
    undefined: np.ndarray,
    target: Target,
) -> str:
    start = f"{instruction.op} adds onto {describe(region.buffer)} where"
    where = locate(region, undefined)
    cure = "Start the sum with accumulate=False, as in accumulate=(k > 0)"
    if (cells[undefined] == _NOTHING).any():
        return f"{start} nothing has written ({where}), which is undefined. {cure}"
    return (
        f"{start} the last write was not a matmul ({where}), which is undefined on {target.name}. "
        f"{cure}, and add any initial values afterwards"
    )
