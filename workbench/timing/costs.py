"""The steps of each instruction in a trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from workbench.targets import Target
from workbench.timing import compute_costs
from workbench.timing.dma_costs import DMA_OPS, dma_steps
from workbench.timing.steps import COLLECTIVE, SEQUENCERS, SYNC, Step
from workbench.trace import Instruction, Trace

_BY_ENGINE = {
    "tensor": compute_costs.tensor_step,
    "vector": compute_costs.vector_step,
    "scalar": compute_costs.scalar_step,
    "gpsimd": compute_costs.gpsimd_step,
}
_SEQUENCER_OPS = (
    "register_alloc",
    "register_load",
    "register_move",
    "register_store",
    "scalar_load",
    "scalar_store",
)
_ACTIVATIONS = ("activation", "activation_reduce", "activate2")
# These need no polynomial, so they are taken to run with whichever table is loaded.
_IN_EVERY_TABLE = ("copy", "identity", "square", "abs", "sign", "relu", "prelu", "bypass")


def steps_of(trace: Trace, target: Target) -> Iterator[tuple[Step, ...]]:
    """Each instruction's steps, with the costs that depend on other instructions."""
    loaded_tables: dict[tuple[int, int], str] = {}
    side_by_side = _matmuls_side_by_side(trace)
    for instruction in trace:
        steps = steps_alone(instruction, target, trace.lnc)
        if table := activation_table(instruction):
            core = instruction.rank, instruction.core
            if loaded_tables.get(core) != table:
                loaded_tables[core] = table
                steps = (steps[0]._replace(busy_ns=steps[0].busy_ns + target.activation_table_ns),)
        elif side_by_side and (size := instruction.attrs.get("tile_size")):
            steps = (steps[0]._replace(busy_ns=steps[0].busy_ns / side_by_side[tuple(size)]),)
        yield steps


def steps_alone(instruction: Instruction, target: Target, lnc: int) -> tuple[Step, ...]:
    if instruction.engine == "collective":
        from workbench.timing.fabric import collective_ns

        return (Step("collective", COLLECTIVE, collective_ns(instruction, target, lnc)),)
    if instruction.op in DMA_OPS:
        return dma_steps(instruction, target)
    if instruction.op == "core_barrier":
        # The cores signal each other as a DMA signals an engine.
        return (Step("sync", SYNC, target.semaphore_ns, target.dma_latency_ns - target.swdge_ns),)
    if instruction.op in _SEQUENCER_OPS:
        lane = instruction.engine if instruction.engine in SEQUENCERS else "sync"
        return (Step(lane, SEQUENCERS[lane], target.min_cycles / target.scalar_ghz),)
    if instruction.engine not in _BY_ENGINE:
        raise compute_costs.no_cost(instruction)
    return (_BY_ENGINE[instruction.engine](instruction, target),)


def activation_table(instruction: Instruction) -> str:
    """The function whose table the Scalar engine must hold for this instruction, if any."""
    if instruction.op not in _ACTIVATIONS or instruction.engine != "scalar":
        return ""
    function = instruction.attrs.get("function") or instruction.attrs["ops"][0]
    return "" if function in _IN_EVERY_TABLE else function


def _matmuls_side_by_side(trace: Trace) -> dict[tuple[int, ...], int]:
    """For each `tile_size`, how many places in the array the kernel uses. They run in parallel."""
    places = defaultdict(set)
    for instruction in trace:
        if instruction.engine == "tensor" and (size := instruction.attrs.get("tile_size")):
            places[tuple(size)].add(tuple(instruction.attrs.get("tile_position", ())))
    return {size: len(used) for size, used in places.items()}
