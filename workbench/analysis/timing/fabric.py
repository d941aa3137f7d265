"""The modelled time of collectives, from a SimPy simulation of the messages between chips."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.analysis.timing.topology import (
    CREDIT_BYTES,
    DEFAULT_SLOTS,
    Link,
    Tier,
    Topology,
    Torus,
    preset,
    route,
    tour,
)
from workbench.core.platform.targets import INSTANCES, Target, find_target
from workbench.core.trace import Instruction

if TYPE_CHECKING:
    from simpy import Event

Process = Generator["Event", Any, Any]


@dataclass(slots=True)
class Wire:
    """One direction of a link. Messages take turns on it in the order in which they come."""

    link: Link
    free_at: float = 0.0
    busy_ns: float = 0.0
    queued_ns: float = 0.0

    def carry(self, now: float, nbytes: int) -> float:
        """When the message's last byte arrives. The wire is free again while that byte flies."""
        start, duration = max(now, self.free_at), nbytes / self.link.gb_per_s
        self.free_at = start + duration
        self.busy_ns += duration
        self.queued_ns += start - now
        return self.free_at + self.link.latency_ns


@dataclass(slots=True)
class _Tokens:
    """A count that one process waits on. Unlike SimPy's Container, it needs no event to give."""

    count: int
    waiter: Event | None = None

    def give(self, _: Event) -> None:
        self.count += 1
        if self.waiter is not None:
            self.waiter.succeed()
            self.waiter = None


class Channel:
    """From one rank to another, in order, through slots that the receiver keeps for this sender."""

    def __init__(self, network: Network, there: list[Wire], back: list[Wire]) -> None:
        self._network = network
        self._env = network.env
        self._there, self._back = there, back
        self._credits, self._filled = _Tokens(network.slots), _Tokens(0)
        self._payloads: deque[Any] = deque()
        self._written_at = 0.0

    def send(self, payload: Any) -> Process:
        """Wait for a credit, then post the payload. The sender does not wait for it to arrive."""
        if not self._credits.count:
            since = self._env.now
            self._credits.waiter = self._env.event()
            yield self._credits.waiter
            self._network.stalled_ns += self._env.now - since
        self._credits.count -= 1
        self._network.messages += 1
        self._payloads.append(payload)
        self._cross(self._there, 0, bytes_of(payload), self._write_slot)

    def receive(self) -> Process:
        """Wait for the next payload, read it from its slot, and send the slot's credit back."""
        if not self._filled.count:
            self._filled.waiter = self._env.event()
            yield self._filled.waiter
        self._filled.count -= 1
        payload = self._payloads.popleft()
        yield self._env.timeout(self._network.tier.access_ns(bytes_of(payload)))
        self._cross(self._back, 0, CREDIT_BYTES, self._return_credit)
        return payload

    def _cross(
        self, wires: list[Wire], hop: int, nbytes: int, land: Callable[[float, int], None]
    ) -> None:
        """Store and forward: a message queues for each wire once it has crossed the one before."""
        arrival = wires[hop].carry(self._env.now, nbytes)
        if hop + 1 == len(wires):
            land(arrival, nbytes)
        else:
            self._at(arrival, lambda _: self._cross(wires, hop + 1, nbytes, land))

    def _write_slot(self, arrival: float, nbytes: int) -> None:
        self._written_at = max(arrival, self._written_at) + self._network.tier.access_ns(nbytes)
        self._at(self._written_at, self._filled.give)

    def _return_credit(self, arrival: float, _: int) -> None:
        self._at(arrival, self._credits.give)

    def _at(self, time: float, action: Callable[[Event], None]) -> None:
        self._env.timeout(time - self._env.now).callbacks.append(action)


class Network:
    """One simulation. Wires and channels are made when first used."""

    def __init__(self, topology: Topology, tier: Tier, slots: int) -> None:
        import simpy  # here, so that `import workbench` does not wait for it

        self.env = simpy.Environment()
        self.topology = topology
        self.tier = tier
        self.slots = slots
        self.messages = 0
        self.stalled_ns = 0.0
        self.wires: dict[Hashable, Wire] = {}  # by Hop, or by the two ranks if on one chip
        self._channels: dict[tuple[int, int], Channel] = {}

    def channel(self, sender: int, receiver: int) -> Channel:
        if (sender, receiver) not in self._channels:
            per_chip = self.topology.ranks_per_chip
            hops = route(self.topology, sender // per_chip, receiver // per_chip)
            there = self._wires(hops, (sender, receiver))
            back = self._wires([hop.back() for hop in hops[::-1]], (receiver, sender))
            self._channels[sender, receiver] = Channel(self, there, back)
        return self._channels[sender, receiver]

    def _wires(self, hops: Sequence[Hashable], ranks: tuple[int, int]) -> list[Wire]:
        link = self.topology.link if hops else self.topology.on_chip
        return [self.wires.setdefault(key, Wire(link)) for key in hops or [ranks]]

    def run(self, programs: Iterable[Process]) -> tuple[list[Any], list[float]]:
        """What each program returns, and when."""

        def timed(program: Process) -> Process:
            result = yield from program
            return result, float(self.env.now)

        processes = [self.env.process(timed(program)) for program in programs]
        self.env.run()
        ends: list[Any] = [process.value for process in processes]
        return [result for result, _ in ends], [time for _, time in ends]


Payloads = Mapping[int, np.ndarray]  # by rank: flat arrays, or blanks. No algorithm alters them


def blank(size: int, itemsize: int = 1) -> np.ndarray:
    """Stands in for a flat array where only the time is wanted. Its rows hold nothing."""
    return np.empty((size, 0), f"u{itemsize}")


def bytes_of(payload: np.ndarray) -> int:
    return len(payload) * payload.itemsize


def ring_order(topology: Topology, ranks: Iterable[int]) -> list[int]:
    place = {chip: position for position, chip in enumerate(tour(topology))}
    return sorted(ranks, key=lambda rank: (place[rank // topology.ranks_per_chip], rank))


def ring(network: Network, payloads: Payloads) -> list[Process]:
    """Reduce-scatter, then all-gather: 2(n - 1) steps that each move an nth of the payload."""
    order = ring_order(network.topology, payloads)
    count = len(order)
    size = len(payloads[order[0]])
    chunks = [slice(i * size // count, (i + 1) * size // count) for i in range(count)]

    def program(rank: int) -> Process:
        place = order.index(rank)
        own = payloads[rank]
        inbox = network.channel(order[place - 1], rank)
        outbox = network.channel(rank, order[(place + 1) % count])
        result = own.copy()
        carried = own[chunks[place]]
        for step in range(1, 2 * count - 1):
            chunk = chunks[(place - step) % count]
            yield from outbox.send(carried)
            carried = yield from inbox.receive()
            if step < count:
                carried = carried + own[chunk]
            result[chunk] = carried
        return result

    return [program(rank) for rank in payloads]


def hierarchical(network: Network, payloads: Payloads) -> list[Process]:
    """Reduce within each chip, exchange whole payloads across the grid, then broadcast.

    A whole torus exchanges round its rows, then round its columns. Anything else, such as a mesh,
    sums along each row toward its centre, then along the centre column, and retraces that tree.
    """
    topology = network.topology
    chips = _split(sorted(payloads), topology.ranks_per_chip)
    tree = [(rank, ranks[0]) for ranks in chips for rank in ranks[1:]]
    rows = _split([ranks[0] for ranks in chips], topology.ranks_per_chip * topology.width)
    circles: dict[int, list[Sequence[int]]] = {rank: [] for rank in payloads}
    if topology.wraps and len(chips) == topology.chips:
        for circle in (*rows, *zip(*rows, strict=True)):
            for rank in circle:
                circles[rank].append(circle)
    else:
        for line in (*rows, [row[len(row) // 2] for row in rows]):
            tree += _toward_centre(line)
    parents = dict(tree)
    children: dict[int, list[int]] = {rank: [] for rank in payloads}
    for child, parent in tree:
        children[parent].append(child)

    def program(rank: int) -> Process:
        total = payloads[rank]
        for child in children[rank]:
            total = total + (yield from network.channel(child, rank).receive())
        for circle in circles[rank]:
            first, *rest = yield from _circle(network, circle, rank, total)
            total = sum(rest, first)
        if rank in parents:
            yield from network.channel(rank, parents[rank]).send(total)
            total = yield from network.channel(parents[rank], rank).receive()
        for child in children[rank]:
            yield from network.channel(rank, child).send(total)
        return total.copy()

    return [program(rank) for rank in payloads]


def ring_gather(network: Network, payloads: Payloads) -> list[Process]:
    """Pass whole payloads round the ring until every rank has seen them all."""
    order = ring_order(network.topology, payloads)
    return [_circle(network, order, rank, payload) for rank, payload in payloads.items()]


def direct(network: Network, payloads: Payloads, pairs: Iterable[tuple[int, int]]) -> list[Process]:
    """Send each pair's first rank's payload to its second, all at once, by the shortest routes."""
    targets: dict[int, list[int]] = {rank: [] for rank in payloads}
    sources: dict[int, list[int]] = {rank: [] for rank in payloads}
    for source, target in pairs:
        targets[source].append(target)
        sources[target].append(source)

    def program(rank: int) -> Process:
        for target in targets[rank]:
            yield from network.channel(rank, target).send(payloads[rank])
        for source in sources[rank]:
            yield from network.channel(source, rank).receive()

    return [program(rank) for rank in payloads]


def _circle(network: Network, circle: Sequence[int], rank: int, payload: Any) -> Process:
    """Every member's payload, in the circle's order, so that all ranks round their sums alike."""
    count, place = len(circle), circle.index(rank)
    inbox = network.channel(circle[place - 1], rank)
    outbox = network.channel(rank, circle[(place + 1) % count])
    seen = [payload] * count
    for step in range(1, count):
        yield from outbox.send(payload)
        payload = seen[place - step] = yield from inbox.receive()
    return seen


def _split(ranks: list[int], span: int) -> list[list[int]]:
    return [list(group) for _, group in groupby(ranks, lambda rank: rank // span)]


def _toward_centre(line: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs of child and parent. The arm that is never longer comes first, and so is read first."""
    centre = len(line) // 2
    after = [(line[i], line[i - 1]) for i in range(centre + 1, len(line))]
    return after + [(line[i], line[i + 1]) for i in range(centre)]


# Trn3's switched fabric has no settled public figures, so it borrows trn2's torus.
_STAND_IN = "trn2.48xlarge"
# Algorithms that send n^2 messages take seconds to simulate past this many ranks.
_MOST_RANKS_FOR_A_CHOICE = 128
_MOST_RANKS = 1024
_MOST_RANKS_BY_TRAFFIC = {"gather": 256, "scatter": 256, "exchange": 256}

Pairs = tuple[tuple[int, int], ...]


def collective_ns(instruction: Instruction, target: Target | str, lnc: int) -> float:
    """The time from when the group's last rank is ready until all have their results."""
    group = tuple(instruction.group)
    traffic = instruction.traits.traffic
    most = _MOST_RANKS_BY_TRAFFIC.get(traffic, _MOST_RANKS)
    if len(group) > most or max(group) >= _MOST_RANKS:
        raise ValueError(
            f"the latency model times {instruction.op} in groups of up to {most:,} of the first "
            f"{_MOST_RANKS:,} ranks, not of {len(group):,} that reach rank {max(group):,}"
        )
    regions = instruction.writes or instruction.reads
    nbytes = sum(region.nbytes for region in regions)
    if regions[0].buffer.space != "shared_hbm":
        nbytes *= lnc  # each core of a rank sends its own tensor, over the same links
    pairs = tuple((source, to) for source, to in instruction.pairs)
    return _simulate(traffic, group, pairs, nbytes, find_target(target), lnc)


@functools.lru_cache(maxsize=256)
def _simulate(
    traffic: str, group: tuple[int, ...], pairs: Pairs, result_bytes: int, target: Target, lnc: int
) -> float:
    """The time of the best algorithm, as the runtime too chooses one by size."""
    topology = _fabric(target, lnc, max(group) + 1)
    # A hop's documented latency is from HBM to HBM, so a slot adds only its transfer.
    tier = Tier(target.dma_gb_per_s * lnc)
    from_each = traffic in ("gather", "exchange")
    each = math.ceil(result_bytes / len(group)) if from_each else result_bytes
    payloads = dict.fromkeys(group, blank(each))

    def total_ns(algorithm: Callable[..., list[Process]]) -> float:
        network = Network(topology, tier, DEFAULT_SLOTS)
        return max(network.run(algorithm(network, payloads))[1])

    return min(map(total_ns, _candidates(traffic, ring_order(topology, group), pairs)))


def _candidates(traffic: str, order: list[int], pairs: Pairs) -> list[Callable[..., list[Process]]]:
    few = len(order) <= _MOST_RANKS_FOR_A_CHOICE
    if traffic == "reduce":
        return [hierarchical, ring] if few else [hierarchical]
    if traffic == "pairs":
        return [functools.partial(direct, pairs=pairs)]
    turns = range(1, 2 if traffic == "ring" else len(order))
    routed = [
        (rank, order[(i + turn) % len(order)]) for turn in turns for i, rank in enumerate(order)
    ]
    routed_directly = functools.partial(direct, pairs=routed)
    if traffic in ("gather", "scatter"):
        # A ring's reduce-scatter moves the same messages as its all-gather.
        return [ring_gather, routed_directly] if few else [ring_gather]
    return [routed_directly]


def _fabric(target: Target, lnc: int, ranks: int) -> Topology:
    """The target's largest instance, with more rows of chips if the ranks need them."""
    names = (name for name, instance in INSTANCES.items() if instance.target == target.name)
    fabric = preset(next(names, _STAND_IN), max(target.cores_per_chip // lnc, 1))
    rows = max(fabric.height, math.ceil(ranks / (fabric.width * fabric.ranks_per_chip)))
    return Torus(**dict[str, Any](vars(fabric), height=rows))
