"""The modelled time of a kernel's collectives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from workbench.analysis.timing.fabric import algorithms
from workbench.analysis.timing.fabric.algorithms import Blank
from workbench.analysis.timing.fabric.network import Network, Process
from workbench.analysis.timing.fabric.parts import DEFAULT_SLOTS, Tier
from workbench.analysis.timing.fabric.topology import Topology, Torus, preset
from workbench.core.platform.targets import INSTANCES, Target, find_target
from workbench.core.trace import Instruction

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
    blank = Blank(math.ceil(result_bytes / len(group)) if from_each else result_bytes)
    payloads = dict.fromkeys(group, blank)

    def total_ns(algorithm: Callable[..., list[Process]]) -> float:
        network = Network(topology, tier, DEFAULT_SLOTS)
        return max(network.run(algorithm(network, payloads))[1])

    return min(map(total_ns, _candidates(traffic, algorithms.ring_order(topology, group), pairs)))


def _candidates(traffic: str, order: list[int], pairs: Pairs) -> list[Callable[..., list[Process]]]:
    few = len(order) <= _MOST_RANKS_FOR_A_CHOICE
    if traffic == "reduce":
        return [algorithms.hierarchical, algorithms.ring] if few else [algorithms.hierarchical]
    if traffic == "pairs":
        return [functools.partial(algorithms.direct, pairs=pairs)]
    turns = range(1, 2 if traffic == "ring" else len(order))
    routed = [
        (rank, order[(i + turn) % len(order)]) for turn in turns for i, rank in enumerate(order)
    ]
    routed_directly = functools.partial(algorithms.direct, pairs=routed)
    if traffic in ("gather", "scatter"):
        # A ring's reduce-scatter moves the same messages as its all-gather.
        return [algorithms.ring_gather, routed_directly] if few else [algorithms.ring_gather]
    return [routed_directly]


def _fabric(target: Target, lnc: int, ranks: int) -> Topology:
    """The target's largest instance, with more rows of chips if the ranks need them."""
    name = next(
        (n for n, instance in INSTANCES.items() if instance.target == target.name), _STAND_IN
    )
    fabric = preset(name, max(target.cores_per_chip // lnc, 1))
    rows = max(fabric.height, math.ceil(ranks / (fabric.width * fabric.ranks_per_chip)))
    return Torus(
        fabric.width,
        rows,
        ranks_per_chip=fabric.ranks_per_chip,
        link=fabric.link,
        on_chip=fabric.on_chip,
    )
