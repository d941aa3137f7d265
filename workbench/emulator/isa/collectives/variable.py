"""The collectives whose sizes stand in a tensor of metadata, whole and split in two phases."""

import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.rules import RULES
from workbench.core.values.dtypes import uint32
from workbench.emulator.isa.collectives import exchange
from workbench.emulator.machine.call import Call, NkiInstruction
from workbench.emulator.machine.cores import OPERAND, current_core, stop, user_stack
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.rules.operands import DMA_REACH, HBM, Tile, takes

__all__ = ["all_gather_v_trigger", "all_to_all_v_trigger"]

_RECEIVED, _PLACES = 2, 3  # rows of the metadata, after the counts to send and their starts
Public = Callable[..., NkiInstruction]
Group = tuple[int, ...]
Chunk = tuple[int, int]  # its first element, and how many


def _instruction(kind: str, phase: str, needs: capabilities.Scope | None) -> Public:
    def collective(
        call: Call,
        srcs: list[Tensor],
        dsts: list[Tensor],
        replica_group: exchange.ReplicaGroup,
        metadata_tensor: Tensor,
        recv_counts_known: bool = False,
        has_rdispls: bool = False,
        priority: int | None = None,
    ) -> None:
        """Exchange chunks of flat tensors. The metadata has a column for each rank of the group.

        Its rows are how many elements to send to that rank, where in src they start, how many came
        from it, which is written unless `recv_counts_known`, and with `has_rdispls` where in dst
        they go. Else each rank has an equal slot there. A gather sends all ranks the first chunk.
        A prepare only reads the metadata, and its trigger moves the data.
        """
        core, metadata = call.core, metadata_tensor
        group = exchange.own_group(core, call.op, replica_group)
        src, dst = _ends(call, srcs, dsts, metadata, has_rdispls, len(group))
        rows: exchange.Tensors = (metadata[..., :_RECEIVED, : 1 if kind == "all_gather" else None],)
        rows += (metadata[..., _PLACES:, :],) if has_rdispls else ()
        if phase != "_trigger":
            _check_group(call, kind, group, has_rdispls)
        if phase == "_prepare":
            call.broke("split-collective-on-switches", "this chip's UltraServers cannot split it")
            if call.issue("sync", rows, ()):
                core.state["metadata"] = _table(call, rows, len(group))
            return
        writes_counts = not recv_counts_known and metadata.shape[-2] > _RECEIVED
        counts = (metadata[..., _RECEIVED:_PLACES, :],) if writes_counts else ()
        sync, meet = exchange.assemble(call, group, (src,), (dst, metadata), priority, {})
        issue = functools.partial(call.issue, "collective", sync=sync, group=group)
        if not core.computes:
            problem = "an estimate has no counts, so all of src and dst are taken to be exchanged"
            call.broke("check-left-out", f"{problem}, and gaps in dst were not checked")
            issue((src, *rows), (dst, *counts))
            return
        table = core.state.pop("metadata", None) if phase else _table(call, rows, len(group))
        if table is None:
            call.stop("unpaired-collective", "the device has not come past its prepare")
        own = group.index(core.rank)
        sizes = [theirs[0][own] for theirs in meet(table)]
        sent = _sent(call, src, group, list(zip(table[1], table[0], strict=True)))
        received = _received(call, dst, group, sizes, table[2] if has_rdispls else None)
        issue((*{id(t): t for t in sent.values()}.values(), *rows), (*received.values(), *counts))
        # All read before any writes, and all write before any goes on: src may be dst too.
        arrived = meet({at: call.read(chunk).copy() for at, chunk in sent.items()})
        for at, chunk in received.items():
            call.write(chunk, arrived[at][own])
        for row in counts:
            call.write(row, np.array(sizes, np.uint32))
        meet(None)

    collective.__name__ = collective.__qualname__ = f"{kind}_v{phase}"
    return takes(needs=needs, metadata_tensor=Tile(DMA_REACH, (uint32,), placed=False))(collective)


def _ends(
    call: Call, srcs: Any, dsts: Any, metadata: Tensor, has_places: bool, ranks: int
) -> tuple[Tensor, Tensor]:
    (src, *others), (dst, *_) = exchange.tensor_lists(call, HBM, srcs=srcs, dsts=dsts)
    if others:
        call.stop(OPERAND, f"srcs must hold one tensor, not {len(srcs)}")
    if any(t.is_indirect() or not t.is_contiguous() or t._space not in HBM for t in (src, dst)):
        call.stop("not-emulated", "the emulator takes src and dst only as contiguous views of HBM")
    partition = (1,) if metadata._space == "sbuf" else ()
    shapes = [(*partition, rows, ranks) for rows in ((4,) if has_places else (3, 4, 2))]
    problem = f"metadata_tensor must be contiguous with shape {shapes[0]}, not {metadata.shape}"
    if metadata.shape not in shapes or metadata.is_indirect() or not metadata.is_contiguous():
        call.stop(OPERAND, problem)
    if metadata.shape[-2] <= _RECEIVED:
        call.broke("metadata-without-counts", problem)
    return src, dst


def _check_group(call: Call, kind: str, group: Group, has_places: bool) -> None:
    core = call.core
    on_a_chip, lnc = core.target.cores_per_chip // core.settings.lnc, core.settings.lnc
    chips = Counter(rank // on_a_chip for rank in group)
    are_whole = set(chips.values()) == {on_a_chip}
    ranks = f"the group has {len(group)} ranks on {len(chips)} of the chips, at LNC {lnc}"
    if kind == "all_gather":
        if has_places:
            call.broke("variable-gather-form", "has_rdispls=True is not supported")
        if len(chips) == 1 and not are_whole:
            call.broke("variable-gather-form", f"{ranks}, and a chip has {on_a_chip}")
        elif len(chips) > 1 or lnc == 1:
            call.broke("variable-gather-beyond-a-chip", ranks)
        return
    if lnc == 1 or len(chips) == 1 or not are_whole:
        call.broke("variable-exchange-on-switches", ranks)
    # Ranks of one chip share an instance, whichever instance it is.
    if len(chips) < len(group):
        call.broke("variable-exchange-in-an-instance", ranks)
        if has_places:
            call.broke("placed-exchange-in-an-instance", ranks)


def _table(call: Call, rows: exchange.Tensors, ranks: int) -> list[list[int]]:
    """The counts to send, their starts, and any places in dst: each with a value for each rank."""
    read = (call.read(part).reshape(-1, part.shape[-1]) for part in rows)
    return [np.broadcast_to(row, ranks).tolist() for part in read for row in part]


def _view(call: Call, tensor: Tensor, chunk: Chunk, end: int, what: str) -> Tensor:
    start, count = chunk
    if start + count > end:
        problem = f"{what} takes elements {start:,} to {start + count - 1:,}"
        call.stop("access-out-of-bounds", f"{problem}, but may reach {end - 1:,}. Fix the metadata")
    return tensor._restride((count,), (1,), tensor.offset + start)


def _sent(call: Call, src: Tensor, group: Group, chunks: list[Chunk]) -> dict[int, Tensor]:
    """By the receiver's place in the group, without the empty ones. Equal chunks are one view."""
    views = {
        chunk: _view(call, src, chunk, src.size, f"in src, the chunk for rank {rank}")
        for rank, chunk in zip(group, chunks, strict=True)
        if chunk[1]
    }
    return {at: views[chunk] for at, chunk in enumerate(chunks) if chunk in views}


def _received(
    call: Call, dst: Tensor, group: Group, sizes: list[int], places: list[int] | None
) -> dict[int, Tensor]:
    """By the sender's place in the group, without the empty ones."""
    slot, views = dst.size // len(group), {}
    for at, count in enumerate(sizes):
        start, end = (places[at], dst.size) if places else (at * slot, (at + 1) * slot)
        if count:
            what = f"in dst, the chunk from rank {group[at]}"
            views[at] = _view(call, dst, (start, count), end, what)
    spans = sorted(view._region.span() for view in views.values())
    if any(start < end for (_, end), (start, _) in itertools.pairwise(spans)):
        problem = "chunks overlap in dst, and the docs do not say which stays"
        call.broke("undocumented-result", problem, "Give each chunk a place of its own")
    return views


def _split(kind: str) -> tuple[Public, Public]:
    """The compiler pairs the phases as they are traced, and a trigger has its prepare's tensors."""
    first = _instruction(kind, "_prepare", capabilities.SPLIT_COLLECTIVES)
    second = _instruction(kind, "_trigger", None)

    @functools.wraps(first)
    def prepare(*args: Any, **kwargs: Any) -> NkiInstruction:
        core = current_core()
        if "trigger" in core.owed:
            stop("unpaired-collective", f"{first.__name__}: an earlier prepare has no trigger yet")
        issued = first(*args, **kwargs)
        core.state["prepare"] = issued, kind, inspect.signature(first).bind(*args, **kwargs)
        problem = f"{first.__name__}: no {second.__name__} follows"
        core.owed["trigger"] = RULES["unpaired-collective"].finding(problem, user_stack())
        return issued

    def trigger(prepare_instr: NkiInstruction, name: str | None = None) -> NkiInstruction:
        core = current_core()
        issued, prepared, given = core.state.pop("prepare", (None, None, None))
        if prepare_instr is not issued or prepared != kind:
            problem = f"prepare_instr must be what the latest {first.__name__} returned, used once"
            stop("unpaired-collective", f"{second.__name__}: {problem}")
        del core.owed["trigger"]
        return second(**given.arguments | {"name": name}).depends_on(issued)

    trigger.__name__, trigger.__doc__ = second.__name__, second.__doc__
    return prepare, trigger


all_gather_v = _instruction("all_gather", "", capabilities.VARIABLE_GATHER)
all_to_all_v = _instruction("all_to_all", "", None)
all_gather_v_prepare, all_gather_v_trigger = _split("all_gather")
all_to_all_v_prepare, all_to_all_v_trigger = _split("all_to_all")
