"""Every hardware figure, once, with how it is known and where it comes from."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, fields
from typing import Any

KIB = 1024
GIB = 1024**3

DOCUMENTED = "documented"
CALIBRATED = "calibrated"
ASSUMED = "assumed"

PARTITIONS = 128
NKI_VERSIONS = ("0.3", "0.4", "0.5", "0.6", "0.7")

_ARCHITECTURE = "NKI architecture guides"
_INSTANCES = "Trn1, Trn2 and Inf2 architecture pages"
_ISA = "nki.isa reference"


def _figure(basis: str, source: str, *values: Any) -> Any:
    """A figure with one value for every generation, or one each for NeuronCore v2, v3 and v4."""
    by_generation = dict(zip((2, 3, 4), values * 3 if len(values) == 1 else values, strict=True))
    return field(metadata={"basis": basis, "source": source, "values": by_generation})


@dataclass(frozen=True, repr=False)
class Target:
    """One kind of chip. Figures are per physical NeuronCore unless their name says otherwise."""

    name: str
    generation: int

    cores_per_chip: int = _figure(DOCUMENTED, _ARCHITECTURE, 2, 8, 8)
    max_lnc: int = _figure(DOCUMENTED, "Logical NeuronCore configuration", 1, 2, 2)
    hbm_bytes_per_chip: int = _figure(DOCUMENTED, _ARCHITECTURE, 32 * GIB, 96 * GIB, 144 * GIB)
    sbuf_partition_bytes: int = _figure(DOCUMENTED, _ARCHITECTURE, 192 * KIB, 224 * KIB, 256 * KIB)
    sbuf_reserved_bytes: int = _figure(
        ASSUMED, "Direct allocation guide of SDK 2.26, taken to hold for later chips", 16 * KIB
    )
    psum_banks: int = _figure(DOCUMENTED, _ARCHITECTURE, 8)
    psum_bank_bytes: int = _figure(DOCUMENTED, _ARCHITECTURE, 2 * KIB)
    matmul_stationary_max: int = _figure(DOCUMENTED, _ISA, 128)
    matmul_moving_max: int = _figure(DOCUMENTED, _ISA, 512, 512, 4096)

    @property
    def sbuf_usable_bytes(self) -> int:
        """What a kernel may use of one SBUF partition."""
        return self.sbuf_partition_bytes - self.sbuf_reserved_bytes

    @property
    def psum_partition_bytes(self) -> int:
        return self.psum_banks * self.psum_bank_bytes

    def __repr__(self) -> str:
        return f"Target({self.name})"


def _build(name: str, generation: int) -> Target:
    figures = {f.name: f.metadata["values"][generation] for f in fields(Target) if f.metadata}
    return Target(name, generation, **figures)


TARGETS = {
    name: _build(name, generation)
    for name, generation in (("trn1", 2), ("inf2", 2), ("trn2", 3), ("trn3", 4))
}


@dataclass(frozen=True)
class Instance:
    """The NeuronLink fabric of one instance type."""

    target: str
    grid: tuple[int, int] = field(metadata={"basis": DOCUMENTED, "source": _INSTANCES})
    links_per_chip: int = field(metadata={"basis": DOCUMENTED, "source": _INSTANCES})
    chip_gb_per_s: float = field(metadata={"basis": DOCUMENTED, "source": _INSTANCES})
    hop_ns: float = field(
        default=1500.0,
        metadata={"basis": ASSUMED, "source": "Intra-node collectives guide: 1 to 2 us a hop"},
    )


# Each grid wraps around: a torus, or a ring where its height is 1.
INSTANCES = {
    "trn1.32xlarge": Instance("trn1", (4, 4), 4, 384.0),
    "trn2.48xlarge": Instance("trn2", (4, 4), 4, 1024.0),
    "inf2.48xlarge": Instance("inf2", (12, 1), 2, 192 * GIB / 1e9),
}

_ALIASES = {
    "trn1n": "trn1",
    "trn2n": "trn2",
    "trn2u": "trn2",
    "trn3u": "trn3",
    "gen2": "trn1",
    "gen3": "trn2",
    "gen4": "trn3",
}
_INSTANCE_TYPE = re.compile(r"(?:ml\.)?(\w+)\.\d*xlarge")


def find_target(name: str | Target) -> Target:
    """The target for a chip name, an alias or an instance type, in any letter case."""
    if isinstance(name, Target):
        return name
    if not isinstance(name, str):
        raise TypeError(f"target must be a name such as 'trn2', not {type(name).__name__}")
    key = name.strip().lower()
    if instance := _INSTANCE_TYPE.fullmatch(key):
        key = instance[1]
    key = _ALIASES.get(key, key)
    if key not in TARGETS:
        raise ValueError(
            f"unknown target {name!r}: use {', '.join(TARGETS)}, gen2 to gen4, "
            "or an instance type such as trn2.48xlarge"
        )
    return TARGETS[key]


def older(nki_version: str, than: str) -> bool:
    return NKI_VERSIONS.index(nki_version) < NKI_VERSIONS.index(than)
