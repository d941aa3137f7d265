"""The tasks of each instruction in a trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from workbench.analysis.timing.costs import compute
from workbench.analysis.timing.costs.dma import accumulates, dma_tasks, hbm_bytes
from workbench.analysis.timing.tasks import COLLECTIVE, SEQUENCERS, SYNC, Task
from workbench.core.platform.ops import OPS
from workbench.core.platform.targets import Target
from workbench.core.trace import ON_CHIP, Instruction, Trace

_BY_ENGINE = {
    "tensor": compute.tensor_task,
    "vector": compute.vector_task,
    "scalar": compute.scalar_task,
    "gpsimd": compute.gpsimd_task,
}
# These need no polynomial, so they are taken to run with whichever table is loaded.
_IN_EVERY_TABLE = ("copy", "identity", "square", "abs", "sign", "relu", "prelu", "bypass")


def tasks_of(trace: Trace, target: Target) -> list[tuple[Task, ...]]:
    """Each instruction's tasks, with the costs that depend on other instructions."""
    known: dict[Hashable, tuple[Task, ...]] = {}
    costs = []
    for instruction in trace.instructions:
        tasks = known.get(form := _form(instruction))
        if tasks is None:
            tasks = known[form] = tasks_alone(instruction, target, trace.lnc)
        costs.append(tasks)
    for position in table_loads(trace):
        (task,) = costs[position]
        costs[position] = (replace(task, busy_ns=task.busy_ns + target.activation_table_ns),)
    for position, places in _matmuls_side_by_side(trace):
        (task,) = costs[position]
        costs[position] = (replace(task, busy_ns=task.busy_ns / places),)
    return costs


def _form(instruction: Instruction) -> Hashable:
    """All that a cost depends on. A loop repeats a few forms, so each is costed once."""
    attrs, is_dma = instruction.attrs, instruction.engine == "dma"
    regions = instruction.reads + instruction.writes
    if is_dma and instruction.skipped_rows:
        attrs = {**attrs, "skipped": 0}
    form: list[object] = [instruction.op, instruction.engine, *attrs, *attrs.values()]
    for buffer, dtype, itemsize, shape, strides, offset, indirect, _ in regions:
        form += buffer.space, dtype, shape, strides, indirect
        if is_dma and buffer.space in ON_CHIP:  # its partitions decide which DMA engines move it
            form += buffer.address, buffer.row_bytes, offset * itemsize // (buffer.row_bytes or 1)
    if is_dma and len(regions) > 2:
        form.append(accumulates(instruction))
    return tuple(form)


def tasks_alone(instruction: Instruction, target: Target, lnc: int) -> tuple[Task, ...]:
    if instruction.op not in OPS:
        raise compute.no_cost(instruction)
    if instruction.traits.kind == "dma":
        issue, move = dma_tasks(instruction, target)  # a DMA's latency includes its signal
        return issue, replace(move, hbm_bytes=hbm_bytes(instruction))
    task = _only_task(instruction, target, lnc)
    return (replace(task, signal_ns=target.semaphore_ns, hbm_bytes=hbm_bytes(instruction)),)


def _only_task(instruction: Instruction, target: Target, lnc: int) -> Task:
    kind = instruction.traits.kind
    if kind == "collective":
        from workbench.analysis.timing.fabric import collective_ns

        return Task("collective", COLLECTIVE, collective_ns(instruction, target, lnc))
    if kind == "barrier":
        # The cores signal each other as a DMA signals an engine.
        return Task("sync", SYNC, target.semaphore_ns, target.dma_latency_ns - target.swdge_ns)
    if kind == "register":
        lane = instruction.engine if instruction.engine in SEQUENCERS else "sync"
        return Task(lane, SEQUENCERS[lane], target.min_cycles / target.scalar_ghz)
    if instruction.engine not in _BY_ENGINE:
        raise compute.no_cost(instruction)
    return _BY_ENGINE[instruction.engine](instruction, target)


def table_loads(trace: Trace) -> Iterator[int]:
    """The activations before which the Scalar engine must load another function's table."""
    loaded: dict[tuple[int, int], str] = {}
    for position, instruction in enumerate(trace):
        if instruction.engine == "scalar" and instruction.traits.uses_table:
            function = instruction.table_function or instruction.operators[0]
            core = instruction.rank, instruction.core
            if function not in _IN_EVERY_TABLE and loaded.get(core) != function:
                loaded[core] = function
                yield position


def _matmuls_side_by_side(trace: Trace) -> list[tuple[int, int]]:
    """Each tiled matmul, with how many places in the array its size uses. Those run in parallel."""
    tiled = [(p, i) for p, i in enumerate(trace) if i.engine == "tensor" and i.tile_size]
    places = defaultdict(set)
    for _, matmul in tiled:
        places[matmul.tile_size].add(matmul.tile_position)
    return [(position, len(places[matmul.tile_size])) for position, matmul in tiled]
