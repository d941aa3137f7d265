"""The strategies that a reduction takes as its `method`."""

from dataclasses import dataclass

import numpy as np

from workbench.core.arguments import integer, one_of
from workbench.core.platform.targets import PARTITIONS

FLOAT32_WHOLE = 2**24  # float32 holds every whole number up to here
MAX_SIZE = 2**24 - 1  # bins are compared in float32
MAX_BATCHES = 2**16
MAX_BLOCKS = 2**12
MAX_RADIX = 512
MAX_GROUP = 8192
MAX_WINDOW = 1024  # fills PSUM
ONE_HOT_METHODS = ("matmul", "multiply", "scatter_set", "select")


@dataclass(frozen=True)
class Batched:
    """Scatter-add by DMA. Each batch of points has private accumulators, summed at the end.

    num_batches: None or 1 is unbatched, which moves one point at a time.
    batches_inner: the accumulators are laid out (bins, batches), or else (batches, bins).
    contiguous: a batch is a stretch of points, or else point i is in batch i % num_batches.
    """

    num_batches: int | None = None
    batches_inner: bool = True
    contiguous: bool = False

    def __post_init__(self) -> None:
        if self.num_batches is not None:
            _check_integer(self, "num_batches", 1, MAX_BATCHES)
        _check_flag(self, "batches_inner")
        _check_flag(self, "contiguous")


@dataclass(frozen=True)
class OneHot:
    """A plain one-hot over all bins.

    method: "matmul" contracts it with the values on the Tensor engine, "multiply" multiplies and
        reduces on the Vector engine, and "scatter_set" writes the values into it by DMA and sums.
        "select" takes a maximum or a minimum instead, one bin at a time.
    points_inner: it is laid out (bins, points), or else (points, bins).
    """

    method: str = "matmul"
    points_inner: bool = True

    def __post_init__(self) -> None:
        one_of("method", self.method, ONE_HOT_METHODS)
        _check_flag(self, "points_inner")


@dataclass(frozen=True)
class Blocked:
    """A one-hot of two digits, built and contracted block by block without leaving the chip.

    block_size: the most points on chip at a time, a multiple of 128.
    num_blocks: separately accumulated stretches of points on each core, summed at the end.
    radix: the low digit's range, a power of two; 1 keeps the bin whole, None takes the cheapest.
    """

    block_size: int = 8192
    num_blocks: int = 1
    radix: int | None = None

    def __post_init__(self) -> None:
        _check_multiple(self, "block_size", PARTITIONS)
        _check_integer(self, "num_blocks", 1, MAX_BLOCKS)
        if self.radix is not None and _check_integer(self, "radix", 1, MAX_RADIX).bit_count() > 1:
            raise ValueError(f"radix must be a power of two, not {self.radix}")


@dataclass(frozen=True)
class Sorted:
    """Sorts the points on chip, and writes each bin's row once. For wide rows and many bins.

    It takes float values whose points come first, as with `axis=0`.

    group_size: points that are sorted together, a multiple of 256.
    """

    group_size: int = MAX_GROUP

    def __post_init__(self) -> None:
        _check_multiple(self, "group_size", 2 * PARTITIONS, MAX_GROUP)


@dataclass(frozen=True)
class Presorted:
    """Sums sorted points into one window of bins after another, as for the edges of a graph.

    It takes float values whose points come first, and `indices_are_sorted=True`.

    block_size: points on chip at a time, a multiple of 128.
    window: bins on chip at a time, a multiple of 128.
    """

    block_size: int = 512
    window: int = 256

    def __post_init__(self) -> None:
        _check_multiple(self, "block_size", PARTITIONS, MAX_GROUP)
        _check_multiple(self, "window", PARTITIONS, MAX_WINDOW)


@dataclass(frozen=True)
class AutoBatched:
    """The cheapest `Batched` with 2^k batches of at least `min_batch_size` points."""

    min_batch_size: int = 4

    def __post_init__(self) -> None:
        _check_integer(self, "min_batch_size", 1)


@dataclass(frozen=True)
class AutoOneHot:
    """The cheapest `OneHot`."""


@dataclass(frozen=True)
class AutoBlocked:
    """The cheapest `Blocked`."""


@dataclass(frozen=True)
class AutoSorted:
    """The cheapest `Sorted` or `Presorted`."""


@dataclass(frozen=True)
class Auto:
    """The cheapest of the four automatic forms."""


Config = Batched | OneHot | Blocked | Sorted | Presorted
Method = Config | AutoBatched | AutoOneHot | AutoBlocked | AutoSorted | Auto


def find_method(method: object) -> Method:
    if isinstance(method, Method):
        return method
    if isinstance(method, type) and issubclass(method, Method):
        raise TypeError(f"method must be an instance: write {method.__name__}(), with brackets")
    named: dict[str, Method] = {
        "auto": Auto(),
        "batched": AutoBatched(),
        "onehot": AutoOneHot(),
        "blocked": AutoBlocked(),
        "sorted": AutoSorted(),
    }
    return named[one_of("method, unless it is a config such as Blocked(),", method, named)]


def _check_integer(config: object, name: str, low: int, high: int | None = None) -> int:
    value = integer(name, getattr(config, name), low, high)
    object.__setattr__(config, name, value)
    return value


def _check_multiple(config: object, name: str, unit: int, high: int | None = None) -> None:
    if (value := _check_integer(config, name, 1, high)) % unit:
        raise ValueError(f"{name} must be a multiple of {unit}, not {value}")


def _check_flag(config: object, name: str) -> None:
    value = getattr(config, name)
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    object.__setattr__(config, name, bool(value))
