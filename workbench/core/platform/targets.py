"""Every hardware figure, once, with how it is known and where it comes from."""

import re
from dataclasses import dataclass, field, fields
from typing import Any

KIB = 1024
GIB = 1024**3

DOCUMENTED = "documented"
CALIBRATED = "calibrated"
ASSUMED = "assumed"

PARTITIONS = 128
QUADRANT = 32  # the partitions of one bank of the Vector engine
SHUFFLE_KEEPS = 255  # in a shuffle mask, leaves the partition as it is

_ARCHITECTURE = "NKI architecture guides"
_INSTANCES = "Trn1, Trn2 and Inf2 architecture pages"
_ISA = "nki.isa reference"
COST_TABLES = "nki.isa reference of SDK 2.26, the last with cost tables"
TRN1_GUIDE = "Trainium and Inferentia2 architecture guide"
_TRN2_GUIDE = "Trainium2 architecture guide"
TRN3_GUIDE = "Trainium3 architecture guide"
_DMA_OVERVIEW = "NKI DMA overview"
_DMA_GUIDE = "NKI DMA bandwidth guide"
TRNRAND = "trnrand's trn2 profile"
_NKIBENCH = "NKIBench's profiles on trn1, and kda-for-trainium's on trn2"
_THROTTLING = "Neuron Explorer's guide to throttling"
_TILEBENCH = "Tilebench's kernels on trn2"
_VECTOR_ADDS = "the vector additions on trn2"


def _figure(basis: str, source: str, *values: Any, **by_name: Any) -> Any:
    """A figure with one value for every generation, or one each for NeuronCore v2, v3 and v4.

    A chip that differs from its generation is given by name.
    """
    by_generation = dict(zip((2, 3, 4), values * 3 if len(values) == 1 else values, strict=True))
    return field(metadata={"basis": basis, "source": source, "values": by_generation | by_name})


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

    tensor_ghz: float = _figure(DOCUMENTED, _ARCHITECTURE, 2.8, 2.4, 2.4)
    vector_ghz: float = _figure(DOCUMENTED, _ARCHITECTURE, 1.12, 0.96, 1.2)
    scalar_ghz: float = _figure(DOCUMENTED, _ARCHITECTURE, 1.4, 1.2, 1.2)
    gpsimd_ghz: float = _figure(DOCUMENTED, _ARCHITECTURE, 1.4, 1.2, 1.2)
    launch_ns: float = _figure(CALIBRATED, "The one-tile vector addition on trn2", 10_000.0)
    second_core_launch_ns: float = _figure(CALIBRATED, f"The smallest of {_TILEBENCH}", 3000.0)
    semaphore_ns: float = _figure(ASSUMED, "A signal from one engine to another", 100.0)

    min_cycles: int = _figure(DOCUMENTED, f"{COST_TABLES}: MIN_II", 64)
    vector_start_cycles: int = _figure(CALIBRATED, f"{TRN1_GUIDE}; {_NKIBENCH}", 60, 100, 100)
    vector_psum_start_cycles: int = _figure(CALIBRATED, _NKIBENCH, 120, 145, 145)
    scalar_start_cycles: int = _figure(CALIBRATED, _NKIBENCH, 130, 190, 190)
    scalar_psum_start_cycles: int = _figure(CALIBRATED, _NKIBENCH, 60, 180, 180)
    reciprocal_cycles: float = _figure(CALIBRATED, f"{_NKIBENCH}: an element", 2.6, 6.4, 6.4)
    stationary_load_cycles: float = _figure(
        CALIBRATED, f"A column. {COST_TABLES} (v2); 53 ns for 128 on trn2", 0.5, 1.0, 1.0
    )
    fast_stride_bytes: int = _figure(DOCUMENTED, f"{TRN1_GUIDE}: wider strides halve the rate", 16)
    runtime_offset_cycles: int = _figure(DOCUMENTED, COST_TABLES, 600)
    gpsimd_start_cycles: int = _figure(DOCUMENTED, f"{COST_TABLES}: iota, affine_select", 150)
    # From an engine's being free again until another instruction can read the result.
    tensor_result_cycles: int = _figure(CALIBRATED, "NKI performance guide: a lone matmul", 400)
    vector_result_cycles: int = _figure(CALIBRATED, f"{TRNRAND}: lone shift and xor", 85, 45, 45)
    scalar_result_cycles: int = _figure(
        CALIBRATED, f"NKI performance guide (v2); profiles in the {_DMA_OVERVIEW}", 70, 160, 160
    )
    vector_sbuf_ports: int = _figure(
        DOCUMENTED, f"{_ARCHITECTURE}: 128 or 256 elements a cycle; {TRNRAND} agrees", 1, 2, 2
    )
    vector_16_bit_speedup: int = _figure(DOCUMENTED, f"{_TRN2_GUIDE}: performance mode", 1, 2, 2)
    scalar_16_bit_speedup: int = _figure(DOCUMENTED, TRN3_GUIDE, 1, 1, 2)
    float32_matmul_passes: float = _figure(DOCUMENTED, TRN1_GUIDE, 4)
    float32_transpose_passes: int = _figure(DOCUMENTED, f"{_TRN2_GUIDE}: transpose mode", 4, 2, 2)
    tensor_sustained_share: float = _figure(
        CALIBRATED, "A third party's dense matmuls on inf2, against trn1", 1.0, inf2=0.72
    )
    throttled_share: float = _figure(DOCUMENTED, _THROTTLING, 1.0, 0.5, 0.5)
    throttle_window_ns: float = _figure(DOCUMENTED, _THROTTLING, 3000.0)
    activation_table_ns: float = _figure(CALIBRATED, f"Profiles in the {_DMA_OVERVIEW}", 1300.0)
    vector_blocks_gpsimd: bool = _figure(DOCUMENTED, f"{TRN1_GUIDE}; {TRNRAND}", True)
    vector_blocks_scalar_on_psum: bool = _figure(DOCUMENTED, _ARCHITECTURE, True, False, False)

    dma_engines: int = _figure(DOCUMENTED, _DMA_OVERVIEW, 16)
    dma_bytes_per_ns: float = _figure(
        CALIBRATED,
        f"Per engine. {_DMA_GUIDE}; kda-for-trainium on trn2",
        17.0,
        25.0,
        33.0,
    )
    hbm_bytes_per_ns: float = _figure(
        CALIBRATED,
        f"Two cores share one stack. {_TILEBENCH}: 94% of its peak",
        820.0,
        675.0,
        1100.0,
    )
    dma_latency_ns: float = _figure(DOCUMENTED, f"{_DMA_GUIDE}: issue included", 1300.0)
    dma_descriptor_ns: float = _figure(CALIBRATED, f"{_DMA_OVERVIEW}: 8 short rows in 97 ns", 12.0)
    dma_efficient_bytes: int = _figure(DOCUMENTED, f"{_DMA_GUIDE}: least advised row", 2 * KIB)
    dma_saturating_bytes: int = _figure(DOCUMENTED, f"{_DMA_GUIDE}: row at full rate", 4 * KIB)
    # The rate over the first `dma_efficient_bytes` of each row, when rows under
    # `dma_saturating_bytes` lie apart in HBM.
    dma_strided_bytes_per_ns: float = _figure(
        CALIBRATED, "The matmuls on trn1, which all move 104 GB/s; peak elsewhere", 6.5, 25.0, 33.0
    )
    dma_transpose_share: float = _figure(DOCUMENTED, f"{_TRN2_GUIDE}: from HBM", 0.9)
    dma_wide_transpose_share: float = _figure(CALIBRATED, "Of 4 bytes. Tilebench's transpose", 0.35)
    dma_element_ns: float = _figure(ASSUMED, "An element of a `dma_copy` that transposes", 3.0)
    dma_sbuf_transpose_share: float = _figure(DOCUMENTED, f"{_TRN2_GUIDE}: within SBUF", 0.5)
    dma_accumulate_share: float = _figure(DOCUMENTED, TRN3_GUIDE, 0.5, 0.5, 1.0)
    gpsimd_dma_bytes_per_ns: float = _figure(DOCUMENTED, _TRN2_GUIDE, 153.0)
    swdge_ns: float = _figure(CALIBRATED, f"Tiles of one row in {_VECTOR_ADDS}", 485.0)
    swdge_descriptor_ns: float = _figure(CALIBRATED, f"Tiles of 128 rows in {_VECTOR_ADDS}", 0.9)
    swdge_index_ns: float = _figure(ASSUMED, "Reading and checking one index of a gather", 4.0)
    scatter_ns: float = _figure(CALIBRATED, "Until it has landed. Tilebench's histogram", 1800.0)
    hwdge_ns: float = _figure(DOCUMENTED, "NKI descriptor generation reference", 600.0)
    static_dma_ns: float = _figure(ASSUMED, "Triggering descriptors that the host built", 200.0)

    # What the compiler does.
    static_dmas: bool = _figure(DOCUMENTED, "Only with --disable-dge in NEURON_CC_FLAGS", False)
    sinks_fills: bool = _figure(CALIBRATED, "The bytes that the tutorial's matmul spills", True)
    folds_zeroing: bool = _figure(CALIBRATED, "nki-autotune's best matmul", True)
    broadcasts_on_tensor: bool = _figure(CALIBRATED, "The Mamba tutorial: legacy NKI", True)
    rotating_buffers: int = _figure(
        CALIBRATED, "The tutorial's matmuls on trn2: the fewest for one line's tiles", 3
    )
    spill_headroom_share: float = _figure(
        ASSUMED, "Kept free in a memory that overflows, so that reloads can run ahead", 0.1
    )
    reuse_distance_bytes: int = _figure(
        CALIBRATED, f"{_NKIBENCH}: the most loaded in a partition between two uses", 48 * KIB
    )
    copies_on_scalar: bool = _figure(CALIBRATED, f"{_NKIBENCH}: legacy NKI", True, False, False)
    engine_balance_cycles: int = _figure(
        ASSUMED, "How much past work counts when a copy goes to the less busy engine", 4096
    )

    calibration: str = ""  # where the user's own figures came from, if they replace these

    @property
    def sbuf_usable_bytes(self) -> int:
        """What a kernel may use of one SBUF partition."""
        return self.sbuf_partition_bytes - self.sbuf_reserved_bytes

    @property
    def psum_partition_bytes(self) -> int:
        return self.psum_banks * self.psum_bank_bytes

    @property
    def dma_gb_per_s(self) -> float:
        """All of a core's DMA engines together."""
        return self.dma_engines * self.dma_bytes_per_ns

    def __repr__(self) -> str:
        return f"Target({self.name})"


def _build(name: str, generation: int) -> Target:
    values = {f.name: f.metadata["values"] for f in fields(Target) if f.metadata}
    figures = {figure: own.get(name, own[generation]) for figure, own in values.items()}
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
