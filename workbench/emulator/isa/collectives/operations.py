"""The collectives whose sizes are fixed."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from workbench.emulator.isa.collectives.exchange import (
    MAX_CHANNELS,
    ReplicaGroup,
    Tensors,
    exchange,
    expect_shape,
    find_reduction,
    own_group,
    reduce,
    tensor_lists,
)
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.rules.operands import HBM, SBUF, takes


@takes()
def all_reduce(
    call: Call,
    srcs: list[Tensor],
    dsts: list[Tensor],
    replica_group: ReplicaGroup,
    op: Any,
    priority: int | None = None,
) -> None:
    """Give every rank the sum, minimum or maximum of the group's tensors."""
    group, sources, results = _operands(call, SBUF + HBM, srcs, dsts, replica_group)
    reduction = find_reduction(call, op)
    for src, dst in zip(sources, results, strict=True):
        expect_shape(call, src, dst, src.shape)

    combine = partial(_reduce_each, call, reduction, results)
    exchange(call, group, sources, results, combine, priority, share=np.asarray, ops=(reduction,))


@takes()
def all_gather(
    call: Call,
    srcs: list[Tensor],
    dsts: list[Tensor],
    replica_group: ReplicaGroup,
    collective_dim: int,
    priority: int | None = None,
) -> None:
    """Give every rank the group's tensors, joined along `collective_dim` in the group's order."""
    group, sources, results = _operands(call, SBUF + HBM, srcs, dsts, replica_group)
    _expect_dim(call, collective_dim, (0, 1) if sources[0]._space == "sbuf" else (0,))
    for src, dst in zip(sources, results, strict=True):
        shape = list(src.shape)
        shape[collective_dim] *= len(group)
        expect_shape(call, src, dst, tuple(shape))

    def combine(sent: list[list[np.ndarray]]) -> list[np.ndarray]:
        return [np.concatenate(parts, collective_dim) for parts in zip(*sent, strict=True)]

    exchange(
        call,
        group,
        sources,
        results,
        combine,
        priority,
        share=np.asarray,
        collective_dim=collective_dim,
    )


@takes()
def reduce_scatter(
    call: Call,
    srcs: list[Tensor],
    dsts: list[Tensor],
    replica_group: ReplicaGroup,
    collective_dim: int,
    op: Any,
    priority: int | None = None,
) -> None:
    """Reduce the group's tensors, and give the group's ith rank the ith block of rows."""
    group, sources, results = _operands(call, SBUF + HBM, srcs, dsts, replica_group)
    _expect_dim(call, collective_dim, (0,))
    reduction = find_reduction(call, op)
    for src, dst in zip(sources, results, strict=True):
        expect_shape(call, src, dst, (_block_rows(call, src, group), *src.shape[1:]))

    combine, own = partial(_reduce_each, call, reduction, results), partial(_own_block, call, group)
    exchange(call, group, sources, results, combine, priority, share=own, ops=(reduction,))


@takes()
def all_to_all(
    call: Call,
    srcs: list[Tensor],
    dsts: list[Tensor],
    replica_group: ReplicaGroup,
    collective_dim: int,
    priority: int | None = None,
) -> None:
    """Give the group's ith rank the ith block of rows from every rank, in the group's order."""
    group, sources, results = _operands(call, HBM, srcs, dsts, replica_group)
    _expect_dim(call, collective_dim, (0,))
    for src, dst in zip(sources, results, strict=True):
        _block_rows(call, src, group)
        expect_shape(call, src, dst, src.shape)

    def combine(sent: list[list[np.ndarray]]) -> list[np.ndarray]:
        return [np.stack(parts, axis=1) for parts in zip(*sent, strict=True)]

    def own(stacked: np.ndarray) -> np.ndarray:
        return _own_block(call, group, stacked).swapaxes(0, 1)

    exchange(call, group, sources, results, combine, priority, share=own)


def _operands(
    call: Call, spaces: tuple[str, ...], srcs: Any, dsts: Any, replica_group: Any
) -> tuple[tuple[int, ...], Tensors, Tensors]:
    sources, results = tensor_lists(call, spaces, srcs=srcs, dsts=dsts)
    if len(sources) > 1 and sources[0]._space == "sbuf":
        call.broke(
            "collective-in-mixed-memories",
            f"{len(sources)} tensors in one call must be in HBM",
            "In SBUF, make a call for each",
        )
    return own_group(call.core, call.op, replica_group), sources, results


def _expect_dim(call: Call, dim: Any, allowed: tuple[int, ...]) -> None:
    if not isinstance(dim, int | np.integer) or dim not in allowed:
        choices = " or ".join(map(str, allowed))
        call.stop(OPERAND, f"collective_dim must be {choices} here, not {dim!r}")


def _block_rows(call: Call, src: Tensor, group: tuple[int, ...]) -> int:
    rows, left = divmod(src.shape[0], len(group))
    if left:
        call.stop(
            OPERAND,
            f"src has {src.shape[0]} rows, which {len(group)} ranks cannot share equally. Pad it",
        )
    return rows


def _reduce_each(
    call: Call, reduction: str, results: Tensors, sent: list[list[np.ndarray]]
) -> list[np.ndarray]:
    by_tensor = zip(results, *sent, strict=True)
    return [reduce(call, reduction, parts, dst.dtype) for dst, *parts in by_tensor]


def _own_block(call: Call, group: tuple[int, ...], whole: np.ndarray) -> np.ndarray:
    rows = len(whole) // len(group)
    first = group.index(call.core.rank) * rows
    return whole[first : first + rows]


@takes()
def collective_permute(
    call: Call,
    srcs: list[Tensor],
    dsts: list[Tensor],
    source_target_pairs: list[tuple[int, int]],
    priority: int | None = None,
) -> None:
    """Send each source rank's tensor to its target. A rank that is no target keeps its `dst`."""
    sources, results = tensor_lists(call, HBM, srcs=srcs, dsts=dsts)
    if len(sources) != 1:
        call.stop(OPERAND, f"srcs must hold one tensor, not {len(sources)}")
    expect_shape(call, sources[0], results[0], sources[0].shape)
    pairs = _pairs(call, source_target_pairs)
    group = tuple(sorted({rank for pair in pairs for rank in pair}))
    source_of = {target: source for source, target in pairs}
    rank = call.core.rank
    if rank in group:
        exchange(
            call, group, sources, results, lambda sent: sent[group.index(source_of[rank])],
            priority, rank in source_of.values(), rank in source_of, pairs=pairs,
        )  # fmt: skip


@takes()
def collective_permute_implicit(
    call: Call,
    srcs_by_channel: list[list[Tensor]],
    dsts_by_channel: list[list[Tensor]],
    replica_group: ReplicaGroup,
    channel_ids: list[int] = [0],  # noqa: B006 (the documented default; never altered)
    priority: int | None = None,
) -> None:
    """One step round a ring, in the group's order: each rank receives from the one before it."""
    sources, results = _by_channel(
        call, channel_ids, srcs_by_channel=srcs_by_channel, dsts_by_channel=dsts_by_channel
    )
    ring = own_group(call.core, call.op, replica_group)
    before = ring.index(call.core.rank) - 1
    exchange(call, ring, sources, results, lambda sent: sent[before], priority)


@takes()
def collective_permute_implicit_reduce(
    call: Call,
    srcs0_by_channel: list[list[Tensor]],
    srcs1_by_channel: list[list[Tensor]],
    dsts_by_channel: list[list[Tensor]],
    replica_group: ReplicaGroup,
    op: Any,
    channel_ids: list[int] = [0],  # noqa: B006 (the documented default; never altered)
    priority: int | None = None,
) -> None:
    """One step round a ring: each rank receives `op(src0, src1)` from the one before it."""
    lefts, rights, results = _by_channel(
        call,
        channel_ids,
        srcs0_by_channel=srcs0_by_channel,
        srcs1_by_channel=srcs1_by_channel,
        dsts_by_channel=dsts_by_channel,
    )
    reduction = find_reduction(call, op)
    ring = own_group(call.core, call.op, replica_group)

    def combine(sent: list[list[np.ndarray]]) -> list[np.ndarray]:
        parts = [part.reshape(-1) for part in sent[ring.index(call.core.rank) - 1]]
        return [
            reduce(call, reduction, parts[channel :: len(results)], dst.dtype)
            for channel, dst in enumerate(results)
        ]

    exchange(call, ring, lefts + rights, results, combine, priority, ops=(reduction,))


def _pairs(call: Call, given: Any) -> tuple[tuple[int, int], ...]:
    try:
        pairs = tuple((source.__index__(), target.__index__()) for source, target in given)
    except (AttributeError, TypeError, ValueError):
        pairs = ()
    if not pairs or min(map(min, pairs)) < 0:
        call.stop(
            OPERAND,
            f"source_target_pairs must be pairs of ranks, such as [(0, 1), (1, 0)], not {given!r}",
        )
    for role, ranks in zip(("source", "target"), zip(*pairs, strict=True), strict=True):
        if len(set(ranks)) < len(ranks):
            call.stop(OPERAND, f"a rank may be a {role} only once, but they are {ranks}")
    return pairs


def _by_channel(call: Call, channel_ids: Any, **lists: Any) -> list[Tensors]:
    """Each list's one tensor for each channel. The last list holds the destinations."""
    count = len(channel_ids) if isinstance(channel_ids, list | tuple) else 0
    if not 0 < count <= MAX_CHANNELS or list(channel_ids) != list(range(count)):
        call.stop(
            OPERAND,
            f"channel_ids must count up from 0 to at most {MAX_CHANNELS - 1}, not {channel_ids!r}",
        )
    flat = {}
    for label, channels in lists.items():
        if not isinstance(channels, list | tuple) or len(channels) != count or not all(
            isinstance(tensors, list | tuple) and len(tensors) == 1 for tensors in channels
        ):  # fmt: skip
            call.stop(
                OPERAND,
                f"{label} needs a list of one tensor for each of channel_ids {list(channel_ids)}",
            )
        flat[label] = [tensors[0] for tensors in channels]
    operands = tensor_lists(call, SBUF + HBM, **flat)
    for *sources, dst in zip(*operands, strict=True):
        for src in sources:
            expect_shape(call, src, dst, src.shape)
    return operands
