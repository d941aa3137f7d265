"""Counter-based random numbers as NKI kernels, and the parts that they are made of."""

import base64
from typing import TYPE_CHECKING, Any

from workbench.display.cards import image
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
    from workbench.studies import assessment

    assessment.picture_html.register(assessment.Assessment, _picture)
    return assessment.assess


def _picture(report: Any) -> object:
    from workbench.display.plots.studies import draw_assessment  # late, as it loads matplotlib

    picture = draw_assessment(report)
    return image(base64.b64encode(picture._repr_png_()).decode(), picture.description)
