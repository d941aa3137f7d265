"""What a message pays for: the links that it crosses, and the slot that it lands in."""

from __future__ import annotations

from dataclasses import dataclass
from types import MappingProxyType

from workbench.core.arguments import finite_amount, real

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
