"""Which ranks take part in a collective, and which rank this is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from workbench.core.arguments import integer
from workbench.emulator.isa.registers import VirtualRegister
from workbench.emulator.machine.cores.faults import OPERAND
from workbench.emulator.machine.cores.objects import NKIObject
from workbench.emulator.machine.cores.running import Core, current_core, stop

__all__ = ["ReplicaGroup", "collective_permute_implicit_current_processing_rank_id", "rank_id"]

MAX_CHANNELS = 4


@dataclass(init=False, unsafe_hash=True)
class ReplicaGroup(NKIObject):
    """Disjoint lists of ranks. The ranks of each list run a collective among themselves."""

    value: tuple[tuple[int, ...], ...]

    def __init__(self, value: Iterable[Iterable[int]]) -> None:
        try:
            lists = [list(ranks) for ranks in value]
        except TypeError:
            raise TypeError(
                f"ReplicaGroup takes lists of ranks, such as [[0, 1], [2, 3]], not {value!r}"
            ) from None
        self.value = tuple(tuple(integer("each rank", rank) for rank in ranks) for ranks in lists)
        if not lists or not all(lists):
            raise ValueError(f"ReplicaGroup needs at least one rank in each list, not {lists}")
        rank, uses = Counter(rank for ranks in self.value for rank in ranks).most_common(1)[0]
        if uses > 1:
            raise ValueError(f"ReplicaGroup lists rank {rank} {uses} times; lists must not overlap")


def own_group(core: Core, op: str, replica_group: Any) -> tuple[int, ...]:
    """The list that holds this core's rank."""
    if not isinstance(replica_group, ReplicaGroup):
        stop(
            OPERAND,
            f"{op}: replica_group must be a ReplicaGroup([[0, 1, ...]]), not {replica_group!r}",
        )
    for ranks in replica_group.value:
        if core.rank in ranks:
            return ranks
    stop(OPERAND, f"{op}: rank {core.rank} is in no list of {replica_group}. Add it")


def rank_id(name: str | None = None) -> VirtualRegister:
    """This rank's number, in a register: use it as a `scalar_offset`."""
    return VirtualRegister(current_core().rank)


def collective_permute_implicit_current_processing_rank_id(
    iteration_id: int, replica_group: ReplicaGroup, channel_id: int = 0, name: str | None = None
) -> VirtualRegister:
    """In a register, the place in the ring of the rank whose data is here after so many steps."""
    core = current_core()
    ring = own_group(core, "collective_permute_implicit_current_processing_rank_id", replica_group)
    integer("channel_id", channel_id, 0, MAX_CHANNELS - 1)
    steps = integer("iteration_id", iteration_id)
    return VirtualRegister((ring.index(core.rank) - steps) % len(ring))
