"""Grids of chips, the links between them, and the routes across them."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import ClassVar, NamedTuple

from workbench.core.arguments import finite_amount, integer, one_of, real
from workbench.core.platform.targets import INSTANCES, find_target

CREDIT_BYTES = 16


def _expect_rate(name: str, value: object) -> None:
    if not real(name, value) > 0:
        raise ValueError(f"{name} must be above 0, not {value}")


@dataclass(frozen=True)
class Link:
    """A cable. Each direction carries one message at a time; 1 GB/s is one byte a nanosecond."""

    gb_per_s: float
    latency_ns: float

    def __post_init__(self) -> None:
        _expect_rate("gb_per_s", self.gb_per_s)
        finite_amount("latency_ns", self.latency_ns)


@dataclass(frozen=True)
class Tier:
    """The memory in which a receiver's slots live. `hop_gb_per_s` is None if no hop leads to it."""

    slot_gb_per_s: float
    overhead_ns: float = 0.0
    hop_gb_per_s: float | None = None

    def __post_init__(self) -> None:
        _expect_rate("slot_gb_per_s", self.slot_gb_per_s)
        finite_amount("overhead_ns", self.overhead_ns)
        if self.hop_gb_per_s is not None:
            _expect_rate("hop_gb_per_s", self.hop_gb_per_s)

    def access_ns(self, nbytes: int) -> float:
        """The time of one write, or one read, of a slot."""
        hop_ns = 0.0 if self.hop_gb_per_s is None else nbytes / self.hop_gb_per_s
        return self.overhead_ns + nbytes / self.slot_gb_per_s + hop_ns


# These describe a generic accelerator, not Trainium.
BETWEEN_CHIPS = Link(100, 200)
ON_CHIP = Link(400, 20)
TIERS = MappingProxyType({"tcm": Tier(512, 0), "sram": Tier(512, 2, 128), "hbm": Tier(256, 6, 256)})
DEFAULT_SLOTS = 4


class Hop(NamedTuple):
    """One direction of a cable between neighbouring chips.

    A wrapped row of two chips has two cables, so the ends alone do not name one.
    """

    start: int
    end: int
    step: int  # +1 toward higher coordinates, -1 toward lower

    def back(self) -> Hop:
        return Hop(self.end, self.start, -self.step)


@dataclass(frozen=True, repr=False)
class Topology:
    """Chips numbered row by row. Rank r is on chip `r // ranks_per_chip`."""

    wraps: ClassVar[bool]

    width: int
    height: int = None  # type: ignore[assignment]  # then `width` counts the chips of a square
    _: KW_ONLY
    ranks_per_chip: int = 1
    link: Link = BETWEEN_CHIPS
    on_chip: Link = ON_CHIP

    def __post_init__(self) -> None:
        if self.height is None:
            side = _side_of_square(type(self).__name__, self.width)
            vars(self).update(width=side, height=side)
        for name in ("link", "on_chip"):
            if not isinstance(given := getattr(self, name), Link):
                raise TypeError(f"{name} must be a Link(gb_per_s, latency_ns), not {given!r}")
        for name in ("width", "height", "ranks_per_chip"):
            vars(self)[name] = integer(name, getattr(self, name), 1)

    @property
    def chips(self) -> int:
        return self.width * self.height

    @property
    def ranks(self) -> int:
        return self.chips * self.ranks_per_chip

    def __repr__(self) -> str:
        parts = [str(self.width)] if isinstance(self, Ring) else [f"{self.width}, {self.height}"]
        defaults = {"ranks_per_chip": 1, "link": BETWEEN_CHIPS, "on_chip": ON_CHIP}
        parts += [f"{k}={getattr(self, k)}" for k, v in defaults.items() if getattr(self, k) != v]
        return f"{type(self).__name__}({', '.join(parts)})"


class Mesh(Topology):
    """`width` x `height` chips, each linked to its neighbours. One number is a count of chips."""

    wraps = False


class Torus(Topology):
    """A mesh whose rows and columns wrap round. One number is a count of chips."""

    wraps = True


class Ring(Topology):
    """`n` chips in a circle."""

    wraps = True

    def __init__(
        self,
        n: int,
        *,
        ranks_per_chip: int = 1,
        link: Link = BETWEEN_CHIPS,
        on_chip: Link = ON_CHIP,
    ) -> None:
        chips = integer("n", n, 1)
        super().__init__(chips, 1, ranks_per_chip=ranks_per_chip, link=link, on_chip=on_chip)


def _side_of_square(kind: str, count: int) -> int:
    count = integer("the number of chips", count, 1)
    side = math.isqrt(count)
    if side * side != count:
        raise ValueError(
            f"{count} chips make no square grid. Give the shape: {kind}(width, height), "
            f"or Ring({count})"
        )
    return side


def preset(instance: str, ranks_per_chip: int = 1) -> Topology:
    """The NeuronLink fabric of an instance type, with its chips' cores shared among the ranks."""
    figures = INSTANCES[one_of("instance", instance, INSTANCES)]
    target = find_target(figures.target)
    ranks_per_chip = integer("ranks_per_chip", ranks_per_chip, 1, target.cores_per_chip)
    link = Link(figures.chip_gb_per_s / figures.links_per_chip, figures.hop_ns)
    # Ranks of one chip reach each other through HBM, at the speed of one core's DMA engines.
    on_chip = Link(target.dma_gb_per_s, figures.hop_ns)
    width, height = figures.grid
    if height == 1:
        return Ring(width, ranks_per_chip=ranks_per_chip, link=link, on_chip=on_chip)
    return Torus(width, height, ranks_per_chip=ranks_per_chip, link=link, on_chip=on_chip)


def cables(topology: Topology) -> list[Hop]:
    """Every link between chips, in its direction toward higher coordinates."""
    hops = []
    for chip in range(topology.chips):
        for stride, extent in ((1, topology.width), (topology.width, topology.height)):
            here = chip // stride % extent
            if here + 1 < extent or (topology.wraps and extent > 1):
                hops.append(Hop(chip, chip + ((here + 1) % extent - here) * stride, 1))
    return hops


def route(topology: Topology, start: int, end: int) -> list[Hop]:
    """A shortest way between two chips: along the row, then along the column."""
    hops = []
    for stride, extent in ((1, topology.width), (topology.width, topology.height)):
        here = start // stride % extent
        distance = end // stride % extent - here
        if topology.wraps:
            distance %= extent
            if distance > extent // 2:
                distance -= extent
        step = 1 if distance > 0 else -1
        for _ in range(abs(distance)):
            there = (here + step) % extent
            hops.append(Hop(start, start + (there - here) * stride, step))
            start, here = hops[-1].end, there
    return hops


def tour(topology: Topology) -> list[int]:
    """Every chip once, in a cycle of neighbours wherever the grid has such a cycle.

    It snakes through all columns but the first, and returns along that one.
    """
    columns, rows = topology.width, topology.height
    across, down = 1, columns
    if columns == 1 or (rows > 1 and rows % 2 and columns % 2 == 0):
        columns, rows, across, down = rows, columns, down, across
    chips = [0]
    for row in range(rows):
        snake = range(columns - 1, 0, -1) if row % 2 else range(1, columns)
        chips += [row * down + column * across for column in snake]
    return chips + [row * down for row in range(rows - 1, 0, -1)]
