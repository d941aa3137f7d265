"""Counter-based random numbers as NKI kernels, and the parts that they are made of."""

from typing import TYPE_CHECKING, Any

from workbench.operations.random.blocks import box_muller, mulhilo32, philox4x32, threefry4x32
from workbench.operations.random.generator import Generator
from workbench.operations.random.sequences import halton, sobol
from workbench.operations.random.states import state
from workbench.operations.random.stream import bits, normal, uniform

if TYPE_CHECKING:
    from workbench.studies.assessment import assess

__all__ = [
    "Generator",
    "assess",
    "bits",
    "box_muller",
    "halton",
    "mulhilo32",
    "normal",
    "philox4x32",
    "sobol",
    "state",
    "threefry4x32",
    "uniform",
]


def __getattr__(name: str) -> Any:
    """`assess` is loaded on first use, as it needs SciPy."""
    if name != "assess":
        raise AttributeError(f"module 'workbench.random' has no attribute {name!r}")
    from workbench.studies.assessment import assess

    return assess
