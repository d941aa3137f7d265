"""What each chip and NKI version can do, by name.

Ask `HWDGE.on(target)`, `FORI_LOOP.in_nki(version)` or `ACTIVATE2.covers(target, version)`.
Nothing else compares generations or versions. An NKI newer than the emulator goes by its own
number, such as "0.9", and is within each scope that has no end.
"""

import functools
import re
from collections.abc import Sequence

from workbench.core.arguments import one_of
from workbench.core.platform.environment import variable
from workbench.core.platform.targets import Target, find_target

NKI_VERSIONS = ("0.3", "0.4", "0.5", "0.6", "0.7", "0.8")  # of the `nki` package
LEGACY = "legacy"  # `neuronxcc.nki`, which came before them
ALL_VERSIONS = (LEGACY, *NKI_VERSIONS)


CHIPS = ("trn1", "trn2", "trn3")  # one for each generation of NeuronCore: inf2 counts as trn1


def _number(nki_version: str) -> tuple[int, ...]:
    is_number = isinstance(nki_version, str) and re.fullmatch(r"\d+\.\d+", nki_version)
    return tuple(map(int, nki_version.split("."))) if is_number else ()


@functools.cache
def is_newer(nki_version: str, than: str = NKI_VERSIONS[-1]) -> bool:
    """By default, than any that the emulator knows. Legacy NKI stands outside the order."""
    return () < _number(than) < _number(nki_version)


def checked_version(label: str, nki_version: str, known: Sequence[str] = ALL_VERSIONS) -> str:
    is_later = isinstance(nki_version, str) and is_newer(nki_version)
    return nki_version if is_later else one_of(label, nki_version, known)


def _expand(spans: str, ordered: Sequence[str]) -> tuple[str, ...]:
    chosen: list[str] = []
    for span in spans.split():
        first, _, last = span.replace("+", f"-{ordered[-1]}").partition("-")
        chosen += ordered[ordered.index(first) : ordered.index(last or first) + 1]
    return tuple(chosen or ordered)


def _spell(chosen: Sequence[str], ordered: Sequence[str]) -> str:
    start = ordered.index(chosen[0])
    if len(chosen) < 2 or tuple(chosen) != tuple(ordered[start : start + len(chosen)]):
        return ", ".join(chosen)
    if chosen[-1] == ordered[-1]:
        return f"{chosen[0]} and later"
    return f"{chosen[0]} {'and' if len(chosen) == 2 else 'to'} {chosen[-1]}"


class Scope:
    """Written as in `Scope("trn2+", "0.3-0.5 0.7")`. An empty string means all, legacy included."""

    def __init__(self, chips: str = "", nki: str = "") -> None:
        self.chips = _expand(chips, CHIPS)
        self.versions = _expand(nki, ALL_VERSIONS)
        self._has_end = bool(nki) and not nki.endswith("+")
        self._generations = {find_target(chip).generation for chip in self.chips}

    def on(self, target: Target | str) -> bool:
        return find_target(target).generation in self._generations

    def in_nki(self, nki_version: str) -> bool:
        if nki_version in ALL_VERSIONS:
            return nki_version in self.versions
        return not self._has_end and is_newer(nki_version)

    def covers(self, target: Target | str, nki_version: str) -> bool:
        return self.in_nki(nki_version) and self.on(target)

    @property
    def chips_in_words(self) -> str:
        return "every chip" if self.chips == CHIPS else _spell(self.chips, CHIPS)

    def __str__(self) -> str:
        """What narrows it: nothing, if it covers everything."""
        parts = [] if self.chips == CHIPS else [self.chips_in_words]
        if self.versions != ALL_VERSIONS:
            words = _spell(self.versions, ALL_VERSIONS)
            parts.append("legacy NKI" if words == LEGACY else f"NKI {words}")
        return ", ".join(parts)


# The Tensor engine
DOUBLE_ROW = Scope("trn2+")
QUARTER_ROW_TILES = Scope("trn2+")
TRANSPOSE_MODE = Scope("trn2+")  # before it, a transpose is a matmul with the identity
FLOAT8_E4M3FN_MATMUL = Scope("trn3", "0.4+")
BFLOAT16_PSUM = Scope("trn3")
DOUBLE_WIDTH_BFLOAT16_MATMUL = Scope("trn3", "0.5+")
PSUM_PRELOAD = Scope("trn3")  # a matmul can add onto what another engine wrote
MICROSCALING = Scope("trn3")
E8M0_SCALES = Scope(nki="0.5+")
MX_SCALE_HEADROOM = Scope(nki="0.5+")

# The Vector, Scalar and GpSimd engines
BIT_EXACT_SCALAR_COPY = Scope("trn2+")
GPSIMD_TENSOR_SCALAR = Scope("trn2", "0.7+")  # beyond rsqrt: undocumented, but trnsci measured it
WHOLE_FLOAT_MEMSET = Scope(nki="0.7+")  # 2.0 fills an integer tile with 2
SCALAR_BIAS = Scope("trn2+")  # every activation takes a constant as its bias, or a tile
RANGE_SELECT = Scope("trn2+")
NONZERO_WITH_COUNT = Scope("trn2+")
GPSIMD_GENERATOR = Scope("trn2+")
VECTOR_GENERATOR_STATE = Scope("trn3")
RAND2 = Scope("trn3")
EXPONENTIAL = Scope("trn3")
INDIRECT_VIEWS = Scope("trn3")
ACTIVATE2 = Scope("trn3", "0.4+")
TRN3_OPERATORS = Scope("trn3", "0.4+")  # abs_max and abs_min; square and relu on Vector
GPSIMD_ACTIVATION = Scope("trn3", "0.7+")
TRN2_GPSIMD_ACTIVATION = Scope("trn2+", "0.8+")
GPSIMD_REDUCE = Scope(nki="0.8+")
BITVEC_ONLY_ON_VECTOR = Scope(nki="0.8+")  # another engine is ignored, and will be refused
COUNTED_LOCAL_GATHER = Scope(nki="0.8+")  # without num_valid_indices, its result is undefined
NARROWED_CONSTANT = Scope(nki="0.8+")  # tensor_copy_predicated keeps an integer's low bits
CHAINED_REDUCE = Scope(nki="0.4+")  # tensor_scalar_reduce takes a reduce_cmd
REDUCE_WITHOUT_RESULT = Scope(nki="0.6+")  # and it can negate one
TOPK = Scope("trn2+", "0.6+")
BITVEC_SCALAR_TENSOR_TENSOR = Scope(nki="0.8+")
REDUCING_SCALAR_TENSOR_TENSOR = Scope(nki="0.7+")
SORTED_TOPK = Scope(nki="0.7+")

# DMA
HWDGE = Scope("trn2+")
GATHER_TRANSPOSE = Scope("trn2+")
DMA_PRIORITY = Scope("trn3", "0.4+")
PADDED_TRANSPOSE = Scope(nki="legacy-0.3")  # dst may have any shape with the right partitions
DMA_COMPUTE_SKIPS = Scope(nki="0.4+")
SMALL_HWDGE_TRANSPOSE = Scope(nki="0.6+")
SKIPPING_TRANSPOSE = Scope(nki="0.5+")  # oob_mode.skip with a scalar_offset
SENDRECV_COMPUTE = Scope(nki="0.7+")
NAMED_COLLECTIVES = Scope(nki="0.5+")
VARIABLE_GATHER = Scope(nki="0.6+")
SPLIT_COLLECTIVES = Scope(nki="0.7+")  # into a prepare and a trigger
BARRIER_AT_LNC_1 = Scope("trn2+", "0.7+")
LNC_MODULE = Scope(nki="0.8+")  # nki.lnc, in place of the same instructions of nki.isa
DMA_HINTS = Scope(nki="0.8+")  # dma_engines= and prefetch=
INDEX_COLUMNS = Scope(nki="0.7+")  # a vector_offset of more than one column

# The language
TILE_SIZE_IN_BYTES = Scope(nki="0.4+")
PSUM_BANK_COUNT = Scope(nki="0.5+")
VECTOR_COPY = Scope(nki="0.6+")  # nl.copy is bit-exact, and can leave PSUM
DEVICE_SCALARS = Scope(nki="0.7+")
SCALAR_ALU = Scope(nki="0.8+")  # also uint32 scalars, usable comparisons, and their engines
SCALAR_CONDITIONS = Scope(nki="0.8+")  # if_else, and scalars as while_loop's condition
GPSIMD_RSQRT = Scope(nki="0.5+")  # nl.rsqrt takes the precise, slower engine
VIEW_METHODS = Scope(nki="0.5+")
STRUCTURED_LOOPS = Scope(nki="0.6+")  # fori_loop and while_loop
UNROLLED_LOOPS = Scope(nki="0.8+")
SHARDS_AND_STREAMS = Scope(nki="0.8+")
TILE_GRIDS = Scope(nki="0.7+")
RUN_TIME_SUBSCRIPTS = Scope(nki="0.7+")
RUN_TIME_PATTERNS = Scope(nki="0.7+")  # strides and counts in registers
SCALAR_PATTERNS = Scope(nki="0.8+")  # or in scalars; and partition_axes
PARTITION_MEAN = Scope(nki="0.7+")
PROFILER_REGIONS = Scope(nki="0.7+")
CONFIGURATIONS = Scope(nki="0.7+")  # those of nki.compiler
OWN_ALLOCATION = Scope(nki="0.8+")  # and the other options that came with it
STANDALONE_LAUNCHERS = Scope(nki="0.8+")  # nki.execute, and those for several ranks
LNC_VARIABLE_SETS_KERNEL = Scope(nki="0.7+")

DEPRECATED_PARSER_LOOPS = Scope(nki="0.6-0.7")
PARSER = Scope(nki="0.3-0.6")  # reads the kernel; after it, Python runs the kernel
PARSER_ON_REQUEST = Scope(nki="0.7")


def uses_parser(nki_version: str) -> bool:
    """Whether NKI's own parser reads the kernel, as a variable can still ask of the tracer."""
    asked = variable("NKI_COMPILER_FRONTEND") == "custom"
    return PARSER.in_nki(nki_version) or (asked and PARSER_ON_REQUEST.in_nki(nki_version))
