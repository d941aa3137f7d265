"""What all collectives share: their groups, their operand rules, and how values change hands."""

from __future__ import annotations

import functools
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core.arguments import integer
from workbench.core.platform import capabilities
from workbench.core.platform.ops import OPS
from workbench.core.text import size
from workbench.core.values.dtypes import DType
from workbench.emulator.isa.dma import check_priority
from workbench.emulator.isa.registers import NkiScalar, VirtualRegister, device_value
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND, Core, Meeting, current_core, require, stop
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.machine.objects import NKIObject
from workbench.emulator.machine.sdk_values import NkiEnum
from workbench.emulator.numerics import casts
from workbench.emulator.rules.operands import HBM, expect_available, expect_in

__all__ = [
    "ReplicaGroup", "collective_permute_implicit_current_processing_rank_id", "rank_id",
    "rg_partition_op", "self_index_in_replica_group",
]  # fmt: skip

REDUCTIONS = {"add": np.add, "minimum": np.minimum, "maximum": np.maximum}

_LARGEST_SBUF_GATHER = 2**20


Tensors = tuple[Tensor, ...]
# From the values that each rank of the group sent, in its order, to this rank's results.
Combine = Callable[[list[list[np.ndarray]]], Sequence[np.ndarray]]


def tensor_lists(call: Call, spaces: tuple[str, ...], **lists: Any) -> list[Tensors]:
    """Equally long lists whose tensors share a memory and, position by position, a dtype."""
    for label, tensors in lists.items():
        if not isinstance(tensors, list | tuple) or not tensors:
            call.stop(OPERAND, f"{label} must be a list of tensors, not {tensors!r}")
        expect_in(call, spaces, **{f"{label}[{i}]": tensor for i, tensor in enumerate(tensors)})
    labels = " and ".join(lists)
    if len(lengths := {len(tensors) for tensors in lists.values()}) > 1:
        call.stop(OPERAND, f"{labels} must be equally long, not {sorted(lengths)}")
    for tensors in zip(*lists.values(), strict=True):
        if len(found := sorted({tensor.dtype for tensor in tensors})) > 1:
            call.stop(OPERAND, f"{labels} need one dtype, not {' and '.join(found)}")
    everything = [tensor for tensors in lists.values() for tensor in tensors]
    if len({tensor._space == "sbuf" for tensor in everything}) > 1:
        call.broke("collective-in-mixed-memories", f"{labels} mix SBUF and HBM")
    elif everything[0]._space == "sbuf":
        call.broke(
            "collective-in-sbuf", f"{labels} are in SBUF, which collectives reach from trn2 on"
        )
    for label, tensors in lists.items():
        if {tensor._space for tensor in tensors} >= set(HBM):
            call.broke("collective-list-in-mixed-hbm", f"{label} mixes shared_hbm and private_hbm")
    for tensor in everything:
        if tensor._region.buffer.role == "input":
            problem = f"a collective cannot use the kernel's input {tensor.name} directly"
            call.broke("collective-on-input", f"{problem} (NCC_INLA001)")
    return [tuple(tensors) for tensors in lists.values()]


def expect_shape(call: Call, src: Tensor, dst: Tensor, shape: tuple[int, ...]) -> None:
    """`dst` has `shape`, or is the same elements with other axes split or merged."""
    rows, wanted = dst.shape[0], shape[0]
    regrouped = dst._space != "sbuf" and min(rows, wanted) > 0 and (
        dst.ndim > len(shape) if wanted % rows == 0 else dst.ndim < len(shape)
    )  # fmt: skip
    if dst.size != np.prod(shape) or not (rows == wanted or regrouped):
        call.stop(
            OPERAND,
            f"a src of shape {src.shape} gives a result of shape {shape}, but dst has {dst.shape}",
        )


def find_reduction(call: Call, op: Any) -> str:
    name = getattr(op, "__name__", repr(op))
    if name not in REDUCTIONS:
        call.stop(OPERAND, f"op must be nl.add, nl.minimum or nl.maximum, not {name}")
    return name


def reduce(call: Call, op: str, parts: Sequence[np.ndarray], dtype: DType) -> np.ndarray:
    """Reduce in float32, in the order given: collectives have no integer datapath."""
    result = functools.reduce(REDUCTIONS[op], map(casts.to_float32, parts))
    if dtype.is_integer:
        exact = functools.reduce(REDUCTIONS[op], (part.astype(np.int64) for part in parts))
        got = result.astype(np.int64)
        if (lost := exact != got).any():
            advice = "Reduce the high and the low 16 bits separately"
            first = int(exact[lost][0]), int(got[lost][0])
            casts.report_lost_bits(call, *first, int(lost.sum()), advice)
    return casts.from_float32(call, result, dtype)


def exchange(
    call: Call,
    group: tuple[int, ...],
    srcs: Tensors,
    dsts: Tensors,
    combine: Combine,
    priority: int | None,
    sends: bool = True,
    receives: bool = True,
    share: Callable[[np.ndarray], np.ndarray] | None = None,
    **attrs: Any,
) -> None:
    """Meet the group's other ranks, record the instruction, and write what `combine` returns.

    With `share`, one rank combines for the whole group, and each takes its share of that.
    """
    core, known = call.core, call.core.machine.shared
    if srcs[0]._space == "sbuf":
        _check_tile_size(call, srcs[0], len(group))
    sync, meet = assemble(call, group, srcs, dsts, priority, attrs)
    reads, writes = srcs if sends else (), dsts if receives else ()
    computes = call.issue("collective", reads, writes, sync=sync, group=group, **attrs)
    # All read before any writes, and all write before any goes on: a src may be a dst too.
    sent = meet([call.read(src).copy() for src in reads] if computes else None)
    if computes:
        if share is not None:
            place = ("combined", sync, core.index)
            if place not in known:
                known[place] = combine(sent)
            results = list(map(share, known[place]))
        else:
            results = list(combine(sent)) if receives else []
        for dst, values in zip(writes, results, strict=True):
            call.write(dst, values)
        meet(None)
        known.pop(("combined", sync, core.index), None)


def assemble(
    call: Call,
    group: tuple[int, ...],
    srcs: Tensors,
    dsts: Tensors,
    priority: int | None,
    attrs: dict[str, Any],
) -> tuple[int, Callable[[Any], list[Any]]]:
    """Wait for the group, which must agree on the call. Gives that meeting's id, and a function
    to meet again, which takes what this rank brings and gives what each rank did.

    At LNC 2 each core exchanges with the same core of the other ranks. On shared HBM both cores
    of each rank meet as well, because either may have written part of the source.
    """
    core = call.core
    check_priority(call, priority)
    if call.name:
        expect_available(call, capabilities.NAMED_COLLECTIVES, "name= of a collective")
    shared = any(tensor._space == "shared_hbm" for tensor in srcs + dsts)
    lanes = tuple(range(core.settings.lnc)) if shared else (core.index,)
    key, known = ("collective", group, lanes), core.machine.shared
    if key not in known:
        known[key] = [core.machine.core(rank, i) for rank in _running(call, group) for i in lanes]

    def meet(payload: Any, meeting: Meeting | None = None) -> list[Any]:
        brought = core.meet(meeting or core.meeting(key), known[key], payload, call.op)
        return brought[lanes.index(core.index) :: len(lanes)]

    first = core.meeting(key)
    _expect_agreement(call, group, meet(_describe(call.op, srcs, attrs), first))
    return first.id, meet


def _running(call: Call, group: tuple[int, ...]) -> tuple[int, ...]:
    """The ranks to wait for. In an estimate, a lone rank stands for all of its group."""
    core = call.core
    if core.machine.ranks == 1 and not core.computes:
        return (core.rank,)
    if max(group) >= core.machine.ranks:
        call.stop(
            OPERAND,
            f"the group names rank {max(group)}, but this launch has {core.machine.ranks}. "
            f"Pass an argument as wb.PerRank([...]) with {max(group) + 1} values, one a rank",
        )
    return group


def _check_tile_size(call: Call, tile: Tensor, ranks: int) -> None:
    region = tile._region
    if region.free_size < max(2, ranks):
        call.broke(
            "narrow-collective-tile", f"src has shape {tile.shape}, and the group {ranks} ranks"
        )
    if OPS[call.op].traffic == "gather" and ranks >= 4 and region.nbytes >= _LARGEST_SBUF_GATHER:
        call.broke(
            "large-sbuf-all-gather", f"{ranks} ranks gather {size(region.nbytes)} each in SBUF"
        )


def _describe(op: str, srcs: Tensors, attrs: dict[str, Any]) -> str:
    tensors = [f"{src.dtype}{list(src.shape)}" for src in srcs]
    return f"{op}({', '.join(tensors + [f'{key}={value}' for key, value in attrs.items()])})"


def _expect_agreement(call: Call, group: tuple[int, ...], requests: list[str]) -> None:
    if requests.count(requests[0]) == len(requests):
        return
    for rank, request in zip(group, requests, strict=False):
        if request != requests[0]:
            call.stop(
                OPERAND,
                f"rank {group[0]} calls {requests[0]} where rank {rank} calls {request}. "
                "The ranks of a group must make the same calls in the same order",
            )


MAX_CHANNELS = 4


class rg_partition_op(NkiEnum):
    div = "div"
    mod = "mod"
    bitwise_and = "and"


_PARTITIONS = {"div": operator.floordiv, "mod": operator.mod, "and": operator.and_}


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

    @staticmethod
    def from_partition_op(world_size: int, op: rg_partition_op, operand: int) -> ReplicaGroup:
        """The ranks with an equal `op(rank, operand)` share a list."""
        lists: dict[int, list[int]] = {}
        for rank in range(world_size):
            key = _PARTITIONS[rg_partition_op(op).value](rank, operand)
            lists.setdefault(key, []).append(rank)
        return ReplicaGroup(lists.values())


def own_rank(core: Core) -> int:
    """AWS's simulator takes it from torch's process group, where 0 would be wrong in silence."""
    world: Any = sys.modules.get("torch.distributed")
    is_joined = world is not None and world.is_available() and world.is_initialized()
    if is_joined and core.computes and core.machine.ranks == 1 < world.get_world_size():
        problem = "the emulator does not take its ranks from torch.distributed"
        stop("not-emulated", problem, "Run all ranks in one process, with nki.multi_rank_simulate")
    return core.rank


def own_group(core: Core, op: str, replica_group: Any) -> tuple[int, ...]:
    """The list that holds this core's rank."""
    if not isinstance(replica_group, ReplicaGroup):
        stop(
            OPERAND,
            f"{op}: replica_group must be a ReplicaGroup([[0, 1, ...]]), not {replica_group!r}",
        )
    for ranks in replica_group.value:
        if own_rank(core) in ranks:
            return ranks
    stop(OPERAND, f"{op}: rank {core.rank} is in no list of {replica_group}. Add it")


def rank_id(name: str | None = None) -> VirtualRegister:
    """This rank's number, in a register: use it as a `scalar_offset`."""
    return device_value(own_rank(current_core()))


def self_index_in_replica_group(replica_group: ReplicaGroup, name: str | None = None) -> NkiScalar:
    """This rank's place in its own list of the group."""
    require(capabilities.DEVICE_SCALARS, "self_index_in_replica_group")
    core = current_core()
    return NkiScalar(own_group(core, "self_index_in_replica_group", replica_group).index(core.rank))


def collective_permute_implicit_current_processing_rank_id(
    iteration_id: int, replica_group: ReplicaGroup, channel_id: int = 0, name: str | None = None
) -> VirtualRegister:
    """In a register, the place in the ring of the rank whose data is here after so many steps."""
    core = current_core()
    ring = own_group(core, "collective_permute_implicit_current_processing_rank_id", replica_group)
    integer("channel_id", channel_id, 0, MAX_CHANNELS - 1)
    steps = integer("iteration_id", iteration_id)
    return device_value((ring.index(core.rank) - steps) % len(ring))
